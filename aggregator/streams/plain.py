"""The fast path: a run of frames that carry only text for one channel, read by one narrow decoder.

Each shape is a type that refuses any frame to which the general path would do more than append the text. A run starts
only after the general path has read a frame like its own, so whatever such a frame sets is set already.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from typing import Annotated, Any, Literal

import msgspec

from aggregator.model.reply import Reply
from aggregator.streams.sse import Frames
from aggregator.streams.unread import is_about_output
from shards.text import BAD_JSON, Json

_Text = Annotated[str, msgspec.Meta(min_length=1)]
_NoText = Literal[""] | None
_Nothing = _NoText | bool | int | float | tuple[()]
_Count = Annotated[int, msgspec.Meta(ge=1, lt=1 << 40)]
# Spelled out, because `attrgetter` takes four times as long.
_TEXTS: dict[str, Callable[[Iterator[Any]], Iterator[str]]] = {
    "content": lambda frames: (it.choices[0].delta.content for it in frames),
    "reasoning": lambda frames: (it.choices[0].delta.reasoning for it in frames),
    "reasoning_content": lambda frames: (it.choices[0].delta.reasoning_content for it in frames),
    "reasoning_text": lambda frames: (it.choices[0].delta.reasoning_text for it in frames),
    "text": lambda frames: (it.choices[0].text for it in frames),
    "delta": lambda events: (it.delta for it in events),
    "text_delta": lambda events: (it.delta.text for it in events),
    "thinking_delta": lambda events: (it.delta.thinking for it in events),
}


class Shape(msgspec.Struct, frozen=True):
    decode: Callable[[bytes], Any]
    texts: Callable[[Iterator[Any]], Iterator[str]]
    channel: str
    key: str  # of the text, in the JSON
    has_usage: bool = False

    @property
    def loose(self) -> str:
        """The keys, each between quotes, whose values change from frame to frame and matter at most in the last."""
        keys = '"id"created"obfuscation"sequence_number"p"'
        if self.has_usage:
            keys += '"prompt_tokens"completion_tokens"total_tokens"'
        if self.key == "reasoning_content":
            keys += '"reasoning"'
        return keys


class _Usage(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    prompt_tokens: _Count
    completion_tokens: _Count
    total_tokens: Any = None


def _struct(required: Json, optional: Json, closed: bool = False) -> Any:
    """`closed` refuses any other field."""
    rest = [(name, kind, None) for name, kind in optional.items() if name not in required]
    return msgspec.defstruct("Plain", [*required.items(), *rest], gc=False, forbid_unknown_fields=closed)


def _without_text(names: tuple[str, ...]) -> Json:
    return {name: Any if is_about_output(name) else _Nothing for name in names if name.isidentifier()}


@lru_cache(256)
def chat(field: str, has_usage: bool, in_choice: tuple[str, ...], in_delta: tuple[str, ...]) -> Shape:
    """`in_choice` and `in_delta` name the fields of the frame before. A frame with any other may hold more text."""
    delta = _without_text(in_delta)
    delta |= dict.fromkeys(("content", "reasoning", "reasoning_content", "reasoning_text", "refusal"), _NoText)
    delta |= dict.fromkeys(("tool_calls", "reasoning_details", "executed_tools"), tuple[()] | None)
    delta |= {"function_call": None, "audio": None}
    if field == "reasoning_content":
        delta["reasoning"] = str | None  # the same text under its other name
    choice = _without_text(in_choice)
    choice |= {"index": Literal[0] | None, "finish_reason": _NoText, "text": _NoText}
    choice |= dict.fromkeys(("delta", "message", "token_ids", "usage", "error", "native_finish_reason"))
    envelope: Json = dict.fromkeys(("usage", "error", "x_groq", "timings", "base_resp"))
    envelope["modality"] = Literal["text"] | None
    carrier = {"text": _Text} if field == "text" else {"delta": _struct({field: _Text}, delta, closed=True)}
    required: Json = {"choices": tuple[_struct(carrier, choice, closed=True)]}  # type: ignore[misc]
    if has_usage:
        required["usage"] = _Usage
    return Shape(
        msgspec.json.Decoder(_struct(required, envelope)).decode,
        _TEXTS[field],
        "reasoning" if field.startswith("reasoning") else "content",
        field,
        has_usage,
    )


@cache
def event(kind: str, field: str | None, channel: str) -> Shape:
    delta = _struct({"type": Literal[f"{field}_delta"], field: _Text}, {}, closed=True) if field else _Text
    frame = _struct({"type": Literal[kind], "delta": delta}, {"choices": None, "error": None})
    return Shape(
        msgspec.json.Decoder(frame).decode, _TEXTS[f"{field}_delta" if field else "delta"], channel, field or "delta"
    )


def add_run(reply: Reply, shape: Shape, frames: Frames, rest: Iterator[bytes], start: int) -> int:
    """Add frames while they fit, and return how many did.

    `rest` yields their data from number `start` on, and loses the first frame that does not fit too.
    """
    texts: list[str] = []
    with suppress(*BAD_JSON):
        texts.extend(shape.texts(map(shape.decode, rest)))  # what came before an error stays in the list
    if texts:
        getattr(reply.choices[0], shape.channel).extend(frames.times[start : start + len(texts)], texts)
        end_run(reply, shape, frames.data[start + len(texts) - 1])
    return len(texts)


def end_run(reply: Reply, shape: Shape, last: bytes) -> None:
    if shape.has_usage:
        usage = shape.decode(last).usage
        reply.usage.update(msgspec.structs.asdict(usage))
        reply.run_to(0, usage.completion_tokens, True)
