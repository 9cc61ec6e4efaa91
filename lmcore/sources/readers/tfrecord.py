"""TFRecord files of tf.train.Example, without TensorFlow."""

import functools
import itertools
import re
import struct
from collections.abc import Iterator
from typing import Any

import google_crc32c

from lmcore.base import stopping
from lmcore.sources.readers.records import MAX_RECORD_BYTES, TOO_LARGE, Broken, Record, Request, Unreadable
from lmcore.sources.readers.streams import Content

HEADER_BYTES = 12
FILE_NAME = re.compile(r"\.tfrecords?(-\d+-of-\d+)?$")


def _masked_crc(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _is_header(start: bytes) -> bool:
    return len(start) >= HEADER_BYTES and _masked_crc(start[:8]) == start[8:HEADER_BYTES]


def is_tfrecord(name: str, head: bytes) -> bool:
    return _is_header(head) or FILE_NAME.search(name) is not None


def frame(payload: bytes) -> bytes:
    length = struct.pack("<Q", len(payload))
    return length + _masked_crc(length) + payload + _masked_crc(payload)


@functools.cache
def example_class() -> Any:
    """Return tf.train.Example, declared in a private pool so that it cannot clash with TensorFlow's."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    messages: dict[str, list[tuple[str, Any, bool]]] = {
        "BytesList": [("value", kinds.TYPE_BYTES, True)],
        "FloatList": [("value", kinds.TYPE_FLOAT, True)],
        "Int64List": [("value", kinds.TYPE_INT64, True)],
        "Feature": [(f"{kind.lower()}_list", f"{kind}List", False) for kind in ("Bytes", "Float", "Int64")],
        "Entry": [("key", kinds.TYPE_STRING, False), ("value", "Feature", False)],
        "Features": [("feature", "Entry", True)],
        "Example": [("features", "Features", False)],
    }
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, (field, kind, repeated) in enumerate(fields, 1):
            label = kinds.LABEL_REPEATED if repeated else kinds.LABEL_OPTIONAL
            typed = (
                {"type": kinds.TYPE_MESSAGE, "type_name": kind} if isinstance(kind, str) else {"type": kind}
            )
            message.field.add(name=field, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def read(content: Content, request: Request) -> Iterator[Record | Broken]:
    from google.protobuf.message import DecodeError

    stream = content.stream
    for row in itertools.count(1):
        stopping.check()
        if not (header := stream.read(HEADER_BYTES)):
            return
        if not _is_header(header):
            raise Unreadable("a record's length is cut short or fails its checksum", row)
        (length,) = struct.unpack_from("<Q", header)
        if length > MAX_RECORD_BYTES:
            yield Broken(row, TOO_LARGE)
            stream.seek(length, 1)
        payload = stream.read(length) if length <= MAX_RECORD_BYTES else None
        if len(crc := stream.read(4)) < 4:
            raise Unreadable("the file is cut short. Fetch or make it again", row)
        if payload is None:
            continue
        if crc != _masked_crc(payload):
            yield Broken(row, "the record fails its checksum")
            continue
        try:
            entries = example_class().FromString(payload).features.feature
        except DecodeError:
            yield Broken(row, "the record is not a tf.train.Example")
        else:
            yield Record(row, {entry.key: _values(entry.value) for entry in entries})


def _values(feature: Any) -> Any:
    values = list(feature.bytes_list.value or feature.int64_list.value or feature.float_list.value)
    return values[0] if len(values) == 1 else values
