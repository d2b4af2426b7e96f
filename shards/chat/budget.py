"""What one render may spend, so that a template that loops or makes gigabytes costs one request.

Everything is priced in characters made; a loop step or a call costs STEP. The price is the same on every machine.
"""

import re
from collections.abc import Sequence
from typing import Any

from shards.errors import TokenError
from shards.text import Json

STEP = 128
# Two million steps, which is about a second, or 256 MB of text.
BASE = 1 << 28
_SIZED = (str, dict, list, tuple)
_WIDTH = re.compile(r"[%{][^%{}]{0,20}?(\d{7,12})")
# Calls that can make far more than they are given, and so are priced before they run.
PADDING = frozenset({"center", "ljust", "rjust", "zfill", "batch", "slice", "to_bytes"})
REPEATING = frozenset({"indent", "expandtabs", "wordwrap", "replace", "join", "translate", "tojson"})
AMPLIFYING = PADDING | REPEATING | {"format", "format_map"}


def weight(value: Any) -> int:
    """Return about the length of a value when printed."""
    if not issubclass(type(value), _SIZED):  # `isinstance` would ask a namespace for its class, in Python
        return 8
    if isinstance(value, str):
        return len(value) + 2
    if isinstance(value, dict):
        return sum(map(weight, value)) + sum(map(weight, value.values()))
    return 8 + sum(map(weight, value))


class Budget:
    def open(self, context: Json | None) -> None:
        """Begin a render with these variables, or a compilation with none."""
        self.left = BASE
        self._context = context

    def spend(self, amount: int) -> None:
        self.left -= amount
        if self.left < 0 and self._context is not None:
            # A large request is allowed more, once. Real templates pass over a history once for each message.
            turns = len(self._context["messages"])
            self.left += weight(self._context) * (64 + turns) + turns * turns * STEP
            self._context = None
        if self.left < 0:
            raise TokenError("template_limit", "the chat template loops too long or makes too much text")

    def made(self, value: Any) -> Any:
        """Pay for a value, and return it. Every text that a template prints comes here, so most take no second call."""
        self.left -= len(value) if type(value) is str else weight(value)
        if self.left < 0:
            self.spend(0)
        return value

    def operation(self, operator: str, left: Any, right: Any) -> None:
        if operator == "%":
            if isinstance(left, str):
                self.call("format", left, right if isinstance(right, tuple) else [right])
        elif isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * abs(right) if operator == "**" else left.bit_length() + right.bit_length()
            self.spend(bits * bits // 4096)
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            times, repeated = (left, right) if isinstance(left, int) else (right, left)
            if not isinstance(repeated, float):
                self.spend(max(times, 0) * weight(repeated))

    def call(self, name: str, subject: Any, arguments: Sequence[Any]) -> None:
        """Price a method or filter in AMPLIFYING."""
        number = max((abs(value) for value in arguments if isinstance(value, int)), default=0)
        texts = [value for value in arguments if isinstance(value, str)]
        if name in PADDING:
            self.spend(number * 8)
        elif name == "join":
            parts = next((value for value in (subject, *arguments) if isinstance(value, list | tuple | range)), ())
            glue = subject if isinstance(subject, str) else "".join(texts)
            self.spend(len(parts or subject) * len(glue) + weight(parts))
        elif name == "replace" and isinstance(subject, str) and len(texts) > 1:
            self.spend(subject.count(texts[0]) * len(texts[1]))
        elif name in REPEATING:
            each = number + sum(map(len, texts))
            if each > 100:
                self.spend(weight(subject) * each)
        elif isinstance(subject, str):
            self.spend(sum(map(int, _WIDTH.findall(subject))) + (number if "*" in subject else 0))
