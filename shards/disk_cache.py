"""Results that are slow to make, kept in files that every process maps. A bad cache costs time, and nothing else.

A file is replaced and never overwritten, since running processes have it mapped.
"""

import functools
import logging
import mmap
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from xxhash import xxh3_128_digest, xxh3_128_hexdigest

log = logging.getLogger("tokenlane")

_SUM = 16  # a file is the checksum of its name and its contents, and then those contents
_MOST_BYTES = 1 << 30


def fingerprint(*parts: object) -> str:
    return xxh3_128_hexdigest(msgspec.msgpack.encode(parts))


@functools.cache
def _code() -> str:
    """Any change to the code that makes or reads an entry gives every entry a new name, so no format needs a number."""
    root = Path(__file__).parent
    paths = [*root.glob("_native*.so"), *root.glob("engines/**/*.py"), *root.glob("tokenizers/*.py")]
    return fingerprint(*(path.read_bytes() for path in sorted(paths)))


def _checksum(path: Path, contents: bytes | memoryview) -> bytes:
    return xxh3_128_digest(path.name.encode() + xxh3_128_digest(contents))


def remembered(kind: str, key: str, make: Callable[[], bytes]) -> memoryview:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.environ.get("TOKENLANE_CACHE_DIR") or Path(home, "tokenlane")
    path = Path(folder, f"{kind}-{fingerprint(_code(), key)}")
    if found := _read(path):
        return found
    made = make()
    try:
        _write(path, made)
    except OSError as error:
        log.info("%s cannot be kept (%s), so each process makes its own", path, error.strerror)
    return _read(path) or memoryview(made)


def remembered_value(kind: str, key: str, make: Callable[[], object]) -> Any:
    """As `remembered`, for plain data."""
    return msgspec.msgpack.decode(remembered(kind, key, lambda: msgspec.msgpack.encode(make())))


def _read(path: Path) -> memoryview | None:
    with suppress(OSError, ValueError), path.open("rb") as file:
        mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        if mapped[:_SUM] == _checksum(path, mapped[_SUM:]):
            return mapped[_SUM:]
    return None


def _write(path: Path, contents: bytes) -> None:
    """The oldest files make room. A process that has one mapped keeps it."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    # Named like an entry, so that one left by a killed process makes room in its turn.
    descriptor, scratch = tempfile.mkstemp(f"-{path.name}", "unfinished-", path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.writelines([_checksum(path, contents), contents])
        os.replace(scratch, path)
    finally:
        Path(scratch).unlink(missing_ok=True)
    ours = [(each.stat(), each) for each in path.parent.glob("*-" + "[0-9a-f]" * 32)]
    room = _MOST_BYTES
    for stat, each in sorted(ours, key=lambda pair: -pair[0].st_mtime):
        room -= stat.st_size
        if room < 0:
            each.unlink()
