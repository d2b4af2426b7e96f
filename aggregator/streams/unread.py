"""Look for text in the fields of a reply that no dialect reads, so that a count is never short in silence."""

import re
from typing import Any

import msgspec

from aggregator.model.reply import Channel, Reply
from shards.text import mend

# The fields of an object that a dialect knows. Each has the layout of what it holds, or None if that is all known.
Layout = dict[str, "Layout | None"]
OTHERS = "*"  # in a layout: its other fields are an envelope, and hold no output

# How the names end of fields that are about the output, and no part of it.
_ABOUT = (
    *("id", "ids", "type", "role", "channel", "status", "reason", "model", "version", "time", "_at", "url", "stop"),
    *("signature", "logprobs", "annotations", "citation", "citations", "results", "metadata", "ratings", "usage"),
)
_LABEL = re.compile(r"[!-~]*")
_PATH_LENGTH = 80


def layout(known: str = "", **nested: Layout) -> Layout:
    return {**dict.fromkeys(known.split()), **nested}


def is_about_output(name: str) -> bool:
    return name.lower().endswith(_ABOUT)


class Unread(msgspec.Struct):
    """A field holds text if its value changes from frame to frame, or is more than one plain word."""

    _reply: Reply
    _labels: dict[str, tuple[str, int]] = {}  # each field's first value, and its time

    def check(self, time: int, value: Any, known: Layout, path: str = "") -> None:
        """Call this once the frame has been read, since a copy of what was read is accounted for."""
        if type(value) is list:
            for item in value:
                self.check(time, item, known, path)
        elif type(value) is dict:
            for name, item in value.items():
                if not item:
                    continue
                if inner := known.get(name):
                    self.check(time, item, inner, f"{path}.{name}")
                elif not (name in known or OTHERS in known or is_about_output(name)):
                    self.check(time, item, {}, f"{path}.{name}")
        elif type(value) is str and not known and not self._reply.problem:
            first, since = self._labels.setdefault(path, (value, time))
            is_label = value == first and _LABEL.fullmatch(value)
            if not (is_label or self._is_copy(time, value)):
                self._give_up(since, path)

    def close(self) -> None:
        """An answer of one word may be in such a field."""
        if self._labels and not any(it.content.texts or it.calls for it in self._reply.choices.values()):
            path, (_, since) = next(iter(self._labels.items()))
            self._give_up(since, path)

    def _give_up(self, since: int, path: str) -> None:
        field = mend(path[1:_PATH_LENGTH])
        self._reply.cannot_read(since, f"not all text is accounted for: Tokenlane does not read the field {field}")

    def _is_copy(self, time: int, text: str) -> bool:
        """A frame may repeat its own text under another name, and a last frame most of what came before."""
        channels = [part for choice in self._reply.choices.values() for part in choice.channels()]
        if any(part.times[-1] == time and part.texts[-1].endswith(text) for part in channels):
            return True
        return any(text in whole and 2 * len(text) > len(whole) for whole in map(Channel.joined, channels))
