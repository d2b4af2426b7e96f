"""One request in GuideLLM's file, in the shape of release 0.3 or of those from 0.4 on."""

import ast
import re
from typing import Any

import msgspec

from aggregator.model.record import clearly_more
from aggregator.model.reply import under
from aggregator.readers import base
from shards.text import Json

# Prose and code have three to five.
_FEWEST_BYTES_A_TOKEN = 2
# A role, an error and [DONE], each with the blank line that some releases count.
_MOST_LINES_OF_AN_ERROR = 6
_LIMIT = re.compile(r"""['"]max_(?:completion_|output_)?tokens['"]: ?(\d+)""")
_CHAT = re.compile(r"""['"]messages['"]:""")


class Timings(msgspec.Struct):
    targeted_start: float | None = None
    resolve_start: float | None = None
    request_start: float | None = None
    first_token_iteration: float | None = None
    first_output_token_iteration: float | None = None
    last_token_iteration: float | None = None
    request_end: float | None = None
    resolve_end: float | None = None
    request_iterations: base.Count | None = None
    token_iterations: base.Count = 0

    def span(self) -> tuple[float, float] | None:
        end = self.resolve_end if self.request_end is None else self.request_end
        starts = (time for time in (self.request_start, self.resolve_start) if time is not None)
        return None if end is None else (next(starts, end), end)


class _Info(msgspec.Struct):
    timings: Timings
    error: str | None = None
    conversation_id: str | None = None
    turn_index: int | None = None


class _Tokens(msgspec.Struct, frozen=True):
    total_tokens: base.Count | None = None
    text_tokens: base.Count | None = None
    cached_tokens: base.Count | None = None
    text_characters: base.Count | None = None

    @property
    def count(self) -> int | None:
        return self.text_tokens if self.total_tokens is None else self.total_tokens


class Request(msgspec.Struct):
    info: _Info
    request_id: str | None = None
    request_type: str | None = None
    request_args: str | None = None
    prompt: str | None = None  # in 0.3, which has no `request_args`
    output: str | None = None
    reasoning_output: str | None = None
    tool_calls: list[Json] | None = None
    input_metrics: _Tokens = _Tokens()
    output_metrics: _Tokens = _Tokens()

    def likely_tokens(self) -> int | None:
        """Return the number of chunks, if the text is far too short for its count."""
        text = (self.reasoning_output or "") + (self.output or "")
        chunks = self.info.timings.token_iterations
        size = len(base.utf8(text)) or self.output_metrics.text_characters
        short = size and size < _FEWEST_BYTES_A_TOKEN * (self.output_metrics.count or 0)
        return chunks if short and chunks and not self.tool_calls else None

    def fell_short(self) -> bool:
        """Tell whether both its text and its chunks are too few for its count."""
        likely = self.likely_tokens()
        return likely is not None and clearly_more(self.output_metrics.count or 0, likely)

    def is_chat(self) -> bool:
        return self.request_type == "chat_completions" or bool(_CHAT.search(self.request_args or ""))

    def shows_usage(self) -> bool:
        """Tell whether it has a count that cannot be one that was asked for."""
        if self.input_metrics.cached_tokens is not None:
            return True
        if self.request_args is None or self.output_metrics.count is None:
            return False
        return str(self.output_metrics.count) not in _LIMIT.findall(self.request_args)

    def is_only_an_error(self) -> bool:
        """GuideLLM passes over an error inside a stream. It then lists a success, with the length that it asked for."""
        lines = self.info.timings.request_iterations
        has_output = self.info.timings.token_iterations or self.output or self.reasoning_output or self.tool_calls
        if lines is None or has_output:
            return False
        if self.shows_usage() or not (lines or under(self.body(), "stream")):
            return False
        # A reply that ends at its first token has as few lines, but a count to match.
        written = self.output_metrics.count
        if written is None:
            return lines <= 2
        return lines < written and lines <= _MOST_LINES_OF_AN_ERROR

    def body(self) -> Any:
        """Return what was sent, or None where the file does not have it."""
        if self.prompt is not None:
            return (
                {"messages": [{"role": "user", "content": self.prompt}]} if self.is_chat() else {"prompt": self.prompt}
            )
        text = self.request_args or ""
        if not text.startswith(("{'", "method=")):
            return (base.embedded("request_args", text) or {}).get("body")
        # 0.4 and 0.5 print Python objects. Those of a request that got no response are no literals.
        try:
            return ast.literal_eval(text).get("body")
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None


def _nested(flat: Json) -> Json:
    """Give a request of release 0.3 the later shape."""
    start, end = base.numbers("start_time and end_time", [flat["start_time"], flat.get("end_time")])
    times = {
        "targeted_start": under(flat, "scheduler_info", "targeted_start_time"),
        "request_start": start,
        "first_token_iteration": flat.get("first_token_time"),
        "last_token_iteration": flat.get("last_token_time"),
        "request_end": end,
    }
    timings = {name: time for name, time in times.items() if time not in (-1, 0)}  # those never happened
    return flat | {
        "info": {"timings": timings, "error": flat.get("error")},
        "input_metrics": {"total_tokens": flat.get("prompt_tokens")},
        "output_metrics": {"total_tokens": flat.get("output_tokens")},
    }


def decode(entry: Json) -> Request:
    is_flat = "start_time" in entry and "info" not in entry
    return msgspec.convert(_nested(entry) if is_flat else entry, Request, strict=False)
