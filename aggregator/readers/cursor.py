"""Walk a JSON file of any size a value at a time: lines, one array, or documents, plain or gzipped.

Values are decoded by the standard library, which alone takes all that Python tools write: a bare `Infinity`, integers
of any size and lone surrogates.
"""

from __future__ import annotations

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from shards.errors import BadFile, describe
from shards.inputs import MAX_BYTES

T = TypeVar("T")

GZIP_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile)
_HEAD_BYTES = 1 << 16
_BLOCK = 1 << 18
_LARGEST_BLOCK = 1 << 26
_DECODE = json.JSONDecoder().raw_decode
_NOT_SPACE = re.compile(r"[^ \t\r\n\ufeff]")
_ARRAY = re.compile(r"\[\s*(?:[{\]]|$)")  # and not a log line's "[INFO]"
_ARRAY_LEAD = 64
_ENTRY = re.compile(r"[\r\n][{[]")
# What is left where the end of the text has cut a word, a number or an escape.
_WORD_TO_END = re.compile(r"[\w.+\\-]{0,12}\Z")
_NOT_UTF8 = re.compile("[\udc80-\udcff]")  # as "surrogateescape" leaves a bad byte


class Damage(Exception):
    """The text here is no JSON. The message says where and why."""

    def __init__(self, message: str, cut: bool) -> None:
        super().__init__(message)
        self.cut = cut  # the file ends here


def is_gzip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedIOBase]:
    try:
        file = gzip.open(path) if is_gzip(path) else path.open("rb")  # noqa: SIM115
    except OSError as error:
        raise BadFile(f"cannot read {path}: {error.strerror}") from None
    with file:
        yield file


def head(path: Path) -> bytes:
    """Return the first bytes of a file's content, which a damaged file has too."""
    with opened(path) as file, suppress(*GZIP_ERRORS):
        return file.read1(_HEAD_BYTES)
    return b""


class Cursor:
    """Holds a block of text, or the value being read if that is longer."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file = file
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._text = ""
        self._at = 0
        self._dropped = 0
        self._line = 1
        self._counted = 0
        self._fault: str | None = None  # why a gzip stream ended early
        self._ended = False

    @property
    def line(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def _more(self) -> bool:
        """Read on, at least doubling what waits, so that a long value is parsed only a few times."""
        blocks = []
        wanted = min(max(_BLOCK, len(self._text) - self._at), _LARGEST_BLOCK)
        while wanted > 0 and not self._ended:
            try:
                block = self._file.read1(wanted)
            except GZIP_ERRORS as error:
                block = b""
                self._fault = f"the gzip file is cut short or damaged ({describe(error)})"
            blocks.append(block)
            self._ended = not block
            wanted -= len(block)
        text = self._decoder.decode(b"".join(blocks))
        if not text:
            return not self._ended  # else it was part of a character
        self._line = self.line
        drop = max(0, self._at - 1)  # one is kept, to tell a line's start
        kept = self._text[drop:]
        self._text = ""
        kept += text  # in place, as nothing else refers to it
        self._text = kept
        self._dropped += drop
        self._at = self._counted = self._at - drop
        return True

    def peek(self) -> str:
        """Pass white space, and return the next character, or nothing at the end."""
        while True:
            if found := _NOT_SPACE.search(self._text, self._at):
                self._at = found.start()
                return found[0]
            self._at = len(self._text)
            if not self._more():
                return ""

    def _damage(self, cause: str, at_end: bool) -> Damage:
        if at_end:
            cause = self._fault or "the file is cut short"
            self._fault = None
        return Damage(f"line {self.line}: {cause}", at_end)

    def value(self) -> Any:
        """Raises Damage, or ValueError for a whole value that is not UTF-8, after which reading can go on."""
        self.peek()
        while True:
            try:
                value, end = _DECODE(self._text, self._at)
            except json.JSONDecodeError as error:
                at_end = error.msg.startswith("Unterminated") or bool(_WORD_TO_END.match(self._text, error.pos))
                cause = f"not JSON ({error.msg.removesuffix(' at')})"
            except (RecursionError, ValueError, MemoryError) as error:
                raise self._damage(describe(error), False) from None
            else:
                at_end = type(value) in (int, float) and bool(_WORD_TO_END.match(self._text, end))  # it may go on
                if not at_end:
                    break
                cause = ""
            # This is outside the handler, whose error holds the text.
            if at_end and len(self._text) - self._at > MAX_BYTES:
                raise self._damage(f"it is longer than the limit of {MAX_BYTES:,} bytes", False)
            if not (at_end and self._more()):
                raise self._damage(cause, at_end)
        start = self._at
        self._at = end
        if not self._text.isascii() and _NOT_UTF8.search(self._text, start, end):
            raise ValueError("it is not UTF-8 text; save the file as UTF-8")
        return value

    def _take(self, *expected: str) -> str:
        found = self.peek()
        if found not in expected:
            raise self._damage(f"not JSON (expected {' or '.join(expected)})", not found)
        self._at += 1
        return found

    def _members(self, opener: str, closer: str) -> Iterator[None]:
        self._take(opener)
        while self.peek() != closer:
            yield
            if self._take(",", closer) == closer:
                return
        self._at += 1

    def items(self) -> Iterator[None]:
        """Stop before each item of an array, which the caller then reads. A null has none."""
        if self.peek() == "n":
            self.value()
        else:
            yield from self._members("[", "]")

    def fields(self) -> Iterator[str]:
        """Yield each key of an object. The caller reads its value."""
        for _ in self._members("{", "}"):
            key = self.value()
            self._take(":")
            yield str(key)

    def entries(self, read: Callable[[Cursor], Iterator[T]]) -> Iterator[T | Damage]:
        """Read each value of the file, or each item where that is an array. Go on after damage, at a later line."""
        while self.peek():
            start = self._dropped + self._at
            try:
                while len(self._text) - self._at < _ARRAY_LEAD and self._more():
                    pass
                places = self.items() if _ARRAY.match(self._text, self._at) else [None]
                for _ in places:
                    yield from read(self)
                if self.peek() == ",":
                    self._at += 1
            except (Damage, ValueError) as error:
                damage = error if isinstance(error, Damage) else self._damage(str(error), False)
                if start == self._dropped + self._at:
                    self._at += 1
                yield Damage(f"{damage}{self._skip()}", damage.cut)
        if self._fault:
            yield self._damage("", True)

    def _skip(self) -> str:
        """Go to the next line that opens an object or an array, and name the lines passed if they are several."""
        first = self.line
        while True:
            entry = _ENTRY.search(self._text, max(self._at - 1, 0))
            self._at = entry.end() - 1 if entry else len(self._text)
            if entry or not self._more():
                break
        return f"; skipped up to line {self.line}" if self.line > first + 1 else ""
