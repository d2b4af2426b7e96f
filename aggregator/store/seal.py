"""A checksum that sits inside the file it covers, where JSON and Parquet readers pass over it.

It also holds the file's length. Damage keeps a length or breaks the format, so a whole file of another length has been
edited on purpose, and is believed.
"""

import re

import msgspec
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

_MARK = b"tokenlane-check:"
BLANK = _MARK + b"0" * 28
_SEAL = re.compile(re.escape(_MARK) + rb"([0-9a-f]{12})([0-9a-f]{16})")


def _sum(data: bytes, at: int) -> bytes:
    view = memoryview(data)
    return xxh3_64_hexdigest(view[at + len(BLANK) :], xxh3_64_intdigest(view[:at])).encode()


def sealed(data: bytes) -> bytes:
    """Fill in the last BLANK."""
    at = data.rindex(BLANK)
    return b"".join([data[:at], _MARK, b"%012x" % len(data), _sum(data, at), data[at + len(BLANK) :]])


def sealed_json(value: object) -> bytes:
    fields = msgspec.to_builtins(value) | {"check": BLANK.decode()}
    return sealed(msgspec.json.format(msgspec.json.encode(fields)) + b"\n")


def is_intact(data: bytes) -> bool | None:
    """Return None if there is no seal to go by."""
    found = _SEAL.match(data, max(data.rfind(_MARK), 0))
    return found[2] == _sum(data, found.start()) if found and int(found[1], 16) == len(data) else None
