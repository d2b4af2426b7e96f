"""Decode a long prompt without reading again the start that it shares with an earlier one.

The known start is cut out of the JSON and a mark left in its place. If the rest decodes, and the mark comes out
inside one of the request's strings, the known text goes back in. Otherwise the JSON is decoded whole.
"""

import json
import threading
import uuid
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from aggregator.model.record import Record
from shards.text import ANY, BAD_JSON, Json, loads

# Below this, decoding costs less than the rest of a request.
LONG = 1 << 17
# Each is held as JSON and as text, so they take at most about five times this many bytes.
_HELD_CHARS = 3 << 20
_HEAD = 64
_WITHIN = 1 << 15
_MARK = f" {uuid.uuid4().hex}"

Decode = Callable[[bytes | memoryview], Record | None]


class _Start(msgspec.Struct):
    text: str
    # As JSON, with its opening quote, once two prompts have shared it. Empty if its writer's way is unknown.
    spelled: bytes | None = None

    def decode_around(self, head: bytes, data: memoryview, decode: Decode) -> Record | None:
        """Return None unless `data`, which begins with `head`, has this start."""
        spelled = self.spelled
        if not spelled:
            return None
        at = head.find(spelled[:_HEAD])
        stop = at + len(spelled)
        if at < 0 or stop > len(data) or not spelled.startswith(data[at:stop]):
            return None
        record = decode(b"".join([data[: at + 1], _MARK.encode(), data[stop:]]))
        for holder, key in _strings(record and record.request):
            if holder[key].startswith(_MARK):
                holder[key] = self.text + holder[key].removeprefix(_MARK)
                return record
        return None


def _strings(request: Any) -> Iterator[tuple[Json, str]]:
    """Yield the places where a prompt's text may be."""
    holders = [request]
    for holder in holders:
        for key in ("messages", "content", "text", "prompt") if type(holder) is dict else ():
            value = holder.get(key)
            if type(value) is str:
                yield holder, key
            elif type(value) is list and value and type(value[0]) is dict:
                holders += value


def _body(data: bytes | memoryview) -> Record | None:
    with suppress(*BAD_JSON):
        body = loads(data, ANY)
        if type(body) is dict:
            return Record(request=body)
    return None


class SharedPrefixes(threading.local):
    """Each thread has its own, since the lane and a drain may meet here."""

    def __init__(self) -> None:
        self._starts: dict[str, _Start] = {}  # by their heads, the least recently used first

    def decode(self, data: bytes | memoryview, decode: Decode) -> Record | None:
        """Return `decode(data)`."""
        head = bytes(data[:_WITHIN])
        for key, start in self._starts.items():
            if record := start.decode_around(head, memoryview(data), decode):
                self._starts[key] = self._starts.pop(key)
                return record
        if record := decode(data):
            self._learn(record.request, data)
        return record

    def decode_body(self, record: Record) -> None:
        """Decode a long body that is still JSON. A bad one stays as it is, to be reported."""
        if type(record.request) is bytes and len(record.request) >= LONG:
            record.request = (self.decode(record.request, _body) or record).request

    def _learn(self, request: Any, data: bytes | memoryview) -> None:
        text = max((holder[key] for holder, key in _strings(request)), key=len, default="")
        if not LONG // 4 <= len(text) <= _HELD_CHARS:
            return
        start = _Start(text)
        if earlier := self._starts.pop(text[:_HEAD], None):
            steps = range(0, len(earlier.text), 1024)
            shared = steps[bisect_left(steps, True, key=lambda stop: not text.startswith(earlier.text[:stop])) - 1]
            if earlier.spelled is not None and shared == steps[-1]:
                start = earlier
            elif shared >= LONG // 4:
                start = _Start(text[:shared], _spelling(text[:shared], bytes(data)))
        self._starts[text[:_HEAD]] = start
        while sum(len(start.text) for start in self._starts.values()) > _HELD_CHARS:
            del self._starts[next(iter(self._starts))]


def _spelling(text: str, data: bytes) -> bytes:
    """Writers leave characters past ASCII as they are, or escape them all."""
    with suppress(UnicodeEncodeError):  # half of a surrogate pair may not be parted from the other
        for spelled in (msgspec.json.encode(text)[:-1], json.dumps(text)[:-1].encode()):
            if spelled in data:
                return spelled
    return b""
