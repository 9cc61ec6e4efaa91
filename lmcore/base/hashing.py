"""The hashes behind keys, ids and checksums."""

import json
from typing import IO

import xxhash

READ_BYTES = 1 << 20


def digest(*values: object) -> str:
    """Return a 128-bit hash of JSON values. The order of a mapping's keys does not matter."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True).encode())


def checksum(file: IO[bytes]) -> str:
    hasher = xxhash.xxh3_128()
    while chunk := file.read(READ_BYTES):
        hasher.update(chunk)
    return hasher.hexdigest()
