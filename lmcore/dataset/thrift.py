"""Thrift's compact encoding, in which Parquet keeps its page headers and its footer. It only writes."""

from collections.abc import Sequence

_TRUE, _FALSE, _BYTE, _I32, _I64, _BINARY, _LIST, _STRUCT = 1, 2, 3, 5, 6, 8, 9, 12
Value = tuple[int, bytes]  # the type's code, and the encoded value


def varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def boolean(truth: bool) -> Value:
    return _TRUE if truth else _FALSE, b""


def i8(number: int) -> Value:
    return _BYTE, bytes([number])


def i32(number: int) -> Value:
    return _I32, varint(number << 1 ^ number >> 31)


def i64(number: int) -> Value:
    return _I64, varint(number << 1 ^ number >> 63)


def string(text: str) -> Value:
    utf8 = text.encode()
    return _BINARY, varint(len(utf8)) + utf8


def list_of(items: Sequence[Value]) -> Value:
    kind, count = items[0][0], len(items)
    head = bytes([count << 4 | kind]) if count < 15 else bytes([0xF0 | kind]) + varint(count)
    return _LIST, head + b"".join(encoded for _, encoded in items)


def struct(fields: dict[int, Value]) -> Value:
    """`fields` are by number, rising in steps of at most 15."""
    encoded, previous = bytearray(), 0
    for number, (kind, value) in fields.items():
        encoded.append((number - previous) << 4 | kind)
        encoded += value
        previous = number
    encoded.append(0)
    return _STRUCT, bytes(encoded)
