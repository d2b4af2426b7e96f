"""Read the metadata at the start of a GGUF file, and nothing after it.

The gguf package maps the whole file and makes an array for each string, which takes seconds and needs a local file.
"""

import codecs
import struct
from collections.abc import Callable
from typing import Any

from shards.errors import BadTokenizer
from shards.text import Json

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
        self.values: Json = {}
        if self._take(4) != b"GGUF":
            start = "a byte order mark" if self.data.startswith(codecs.BOM_UTF8) else repr(bytes(self.data[:16]))
            raise BadTokenizer(f"{name} is not a GGUF file, since it starts with {start}; download it again")
        version = self._number("I")
        if not version & 0xFFFF:
            self._order = ">"
            version >>= 24
        if version not in (2, 3):
            raise BadTokenizer(f"{name} has GGUF version {version}, not 2 or 3; give the model's tokenizer.json")
        self._number("Q")  # of tensors
        for _ in range(self._bounded(self._number("Q"))):
            key = self._value(_STRING)
            if not key:
                raise self._damaged("a key is empty")
            self.values[key] = self._value(self._number("I"))
        del self.data[self._at :]

    def _value(self, kind: int, depth: int = 0) -> Any:
        if kind == _STRING:
            return self._take(self._number("Q")).decode(errors="replace")
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind != _ARRAY:
            raise self._damaged(f"a value has the unknown type {kind}")
        if depth >= _DEPTH:
            raise self._damaged("its arrays are nested too deeply")
        kind = self._number("I")
        count = self._number("Q")
        self._bounded(count * struct.calcsize(_NUMBERS.get(kind, "Q")))  # the least that they can take
        return [self._value(kind, depth + 1) for _ in range(count)]

    def _number(self, code: str) -> Any:
        return struct.unpack(self._order + code, self._take(struct.calcsize(code)))[0]

    def _take(self, size: int) -> bytearray:
        self._at += size
        if self._at > len(self.data):
            lacking = self._bounded(self._at) - len(self.data)
            self.data += self._read(len(self.data), max(lacking, _BLOCK))
            if self._at > len(self.data):
                raise BadTokenizer(f"{self._name} is cut short within its metadata; download it again")
        return self.data[self._at - size : self._at]

    def _bounded(self, size: int) -> int:
        if size > _LIMIT:
            raise self._damaged(f"its metadata claims to be over {_LIMIT >> 20} MB")
        return size

    def _damaged(self, why: str) -> BadTokenizer:
        return BadTokenizer(f"{self._name} is damaged: {why}; download it again")
