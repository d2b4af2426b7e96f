"""Read the metadata at the start of a GGUF file, and nothing after it.

The gguf package maps the whole file and makes an array for each string, which takes seconds and needs a local file.
"""

import codecs
import struct
from collections.abc import Callable
from typing import Any

from shards.errors import BadTokenizer

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING = 8
_ARRAY = 9
# The largest real metadata, Gemma 4's, is 16 MB. A damaged length must not make us read the weights.
_LIMIT = 256 << 20
_BLOCK = 4 << 20
_DEPTH = 32  # of arrays within arrays; well short of Python's stack


class Header:
    """`data` is the metadata's bytes, which are a GGUF file that can be read again. `values` has each key's value."""

    def __init__(self, name: str, read: Callable[[int, int], bytes]) -> None:
        """`read(offset, size)` returns fewer bytes only at the end of the file."""
        self._name = name
        self._read = read
        self._at = 0
        self._order = "<"
        self.data = bytearray()
        self.values: dict[str, Any] = {}
        if self._take(4) != b"GGUF":
            start = "a byte order mark" if self.data.startswith(codecs.BOM_UTF8) else repr(bytes(self.data[:16]))
            raise BadTokenizer(f"{name} is not a GGUF file, since it starts with {start}; download it again")
        [version] = self._numbers("I", 1)
        if not version & 0xFFFF:
            self._order = ">"
            version = version >> 24
        if version not in (2, 3):
            raise BadTokenizer(f"{name} has GGUF version {version}, not 2 or 3; give the model's tokenizer.json")
        _tensors, keys = self._numbers("Q", 2)
        for _ in range(self._bounded(keys)):
            [key], [kind] = self._strings(1), self._numbers("I", 1)
            if not key:
                raise self._damaged("a key is empty")
            [self.values[key]] = self._items(kind, 1)
        del self.data[self._at :]

    def _items(self, kind: int, count: int, depth: int = 0) -> list[Any]:
        if kind == _ARRAY:
            return [self._array(depth + 1) for _ in range(self._bounded(count))]
        if kind == _STRING:
            return self._strings(count)
        if kind not in _NUMBERS:
            raise self._damaged(f"a value has the unknown type {kind}")
        return self._numbers(_NUMBERS[kind], count)

    def _array(self, depth: int) -> list[Any]:
        if depth > _DEPTH:
            raise self._damaged("its arrays are nested too deeply")
        [kind], [count] = self._numbers("I", 1), self._numbers("Q", 1)
        return self._items(kind, count, depth)

    def _numbers(self, code: str, count: int) -> list[Any]:
        data = self._take(count * struct.calcsize(code))
        return list(struct.unpack(f"{self._order}{count}{code}", data))

    def _strings(self, count: int) -> list[str]:
        data = self.data
        at = self._at
        length = struct.Struct(f"{self._order}Q").unpack_from
        strings = []
        self._fill(at + 8 * count)
        for _ in range(count):
            start = at + 8
            if start > len(data):
                self._fill(start)
            if (at := start + length(data, at)[0]) > len(data):
                self._fill(at)
            strings.append(data[start:at].decode(errors="replace"))
        self._at = at
        return strings

    def _take(self, size: int) -> bytearray:
        self._at += size
        self._fill(self._at)
        return self.data[self._at - size : self._at]

    def _fill(self, end: int) -> None:
        if (lacking := self._bounded(end) - len(self.data)) > 0:
            self.data += self._read(len(self.data), max(lacking, _BLOCK))
            if end > len(self.data):
                raise BadTokenizer(f"{self._name} is cut short within its metadata; download it again")

    def _bounded(self, size: int) -> int:
        if size > _LIMIT:
            raise self._damaged(f"its metadata claims to be over {_LIMIT >> 20} MB")
        return size

    def _damaged(self, why: str) -> BadTokenizer:
        return BadTokenizer(f"{self._name} is damaged: {why}; download it again")
