"""The fast path: a run of frames that carry only text for one channel, read with no Python statement a frame.

Each shape is a type that refuses any frame to which the general path would do more than append the text. A run starts
only after the general path has read a frame like its own, so whatever such a frame sets is set already.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from operator import attrgetter
from typing import Annotated, Any, Literal

import msgspec

from aggregator.streams import openai, responses
from aggregator.streams.reply import Reply
from shards.text import BAD_JSON

_Text = Annotated[str, msgspec.Meta(min_length=1)]
_NoText = Literal[""] | None
_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 40)]


class Shape(msgspec.Struct, frozen=True):
    decode: Callable[[bytes], Any]
    texts: Callable[[list[Any]], Iterator[str]]
    channel: str
    has_usage: bool = False


class _Usage(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    prompt_tokens: _Count
    completion_tokens: _Count
    total_tokens: Any = None


def _struct(required: dict[str, Any], optional: dict[str, Any]) -> Any:
    rest = [(name, kind, None) for name, kind in optional.items() if name not in required]
    return msgspec.defstruct("Plain", [*required.items(), *rest], gc=False)


@cache
def _chat(field: str, has_usage: bool) -> Shape:
    others = dict.fromkeys(openai.Delta.__struct_fields__, _NoText) | {"function_call": None}
    others["tool_calls"] = tuple[()] | None
    if field == "reasoning_content":
        others["reasoning"] = str | None  # the same text under its other name
    choice = {"index": Literal[0] | None, "finish_reason": _NoText, "text": _NoText, "delta": None, "message": None}
    carrier = {"text": _Text} if field == "text" else {"delta": _struct({field: _Text}, others)}
    required = {"choices": tuple[_struct(carrier, choice)]} | ({"usage": _Usage} if has_usage else {})  # type: ignore[misc]
    choices, text = attrgetter("choices"), attrgetter("text" if field == "text" else f"delta.{field}")
    return Shape(
        msgspec.json.Decoder(_struct(required, {"usage": None, "error": None})).decode,
        lambda frames: map(text, chain.from_iterable(map(choices, frames))),
        "reasoning" if field.startswith("reasoning") else "content",
        has_usage,
    )


@cache
def _event(kind: str, field: str | None, channel: str) -> Shape:
    delta = _struct({"type": Literal[f"{field}_delta"], field: _Text}, {}) if field else _Text
    event = _struct({"type": Literal[kind], "delta": delta}, {"choices": None, "error": None})
    text = attrgetter(f"delta.{field}" if field else "delta")
    return Shape(msgspec.json.Decoder(event).decode, lambda events: map(text, events), channel)


def like_frame(frame: openai.Frame) -> Shape | None:
    """Return the shape of a run that may follow this frame."""
    if not frame.choices or len(frame.choices) > 1 or (choice := frame.choices[0]).index or choice.finish_reason:
        return None
    for field in ("content", "reasoning_content", "reasoning") if choice.delta else ("text",):
        if type(text := getattr(choice.delta or choice, field)) is str and text:
            return _chat(field, bool(frame.usage))
    return None


def like_event(event: dict[str, Any]) -> Shape | None:
    kind, delta = event["type"], event.get("delta")
    if kind == "content_block_delta":
        field = {"text_delta": "text", "thinking_delta": "thinking"}.get(event["delta"]["type"])
        return _event(kind, field, "content" if field == "text" else "reasoning") if field else None
    channel = responses.DELTAS.get(kind)
    return _event(kind, None, channel) if delta and channel in ("content", "reasoning") else None


def add_run(reply: Reply, shape: Shape, times: list[int], data: Iterator[bytes], start: int) -> int:
    """Add frames from `data`, the first of which is number `start`, while they fit. Return how many did.

    This also consumes the first frame that does not fit.
    """
    frames: list[Any] = []
    with suppress(*BAD_JSON):
        frames.extend(map(shape.decode, data))  # what came before an error stays in the list
    if frames:
        channel = getattr(reply.choices[0], shape.channel)
        channel.times += times[start : start + len(frames)]
        channel.texts += shape.texts(frames)
        if shape.has_usage:
            reply.usage.input, reply.usage.output = frames[-1].usage.prompt_tokens, frames[-1].usage.completion_tokens
    return len(frames)
