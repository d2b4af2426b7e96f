"""OpenAI chat and completions: stream frames, whole responses, and deltas that a runner has parsed."""

from __future__ import annotations

from typing import Any

import msgspec

from aggregator.streams.reply import Choice, Reply


class Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class CallDelta(Function, gc=False):
    index: int | None = None
    id: str | None = None
    function: Function | None = None


class Delta(msgspec.Struct, gc=False):
    content: str | list[dict[str, Any]] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[CallDelta] | None = None
    function_call: Function | None = None
    refusal: str | None = None


class FrameChoice(msgspec.Struct, gc=False):
    index: int | None = 0
    delta: Delta | None = None
    finish_reason: str | None = None
    logprobs: Any = None
    text: str | None = None
    token_ids: Any = None
    message: Delta | None = None


class Frame(msgspec.Struct, gc=False):
    choices: list[FrameChoice] | None = None
    usage: Any = None
    error: Any = None
    message: Any = None  # beside `"object": "error"`, from vLLM and SGLang
    type: Any = None


def add_frame(reply: Reply, time: int, frame: Frame) -> None:
    if frame.error or (frame.choices is None and isinstance(frame.message, str)):
        reply.fail(frame.error or frame.message)
    grew = False
    if frame.usage:
        before = reply.usage.output
        reply.usage.update(frame.usage)
        if before is None:
            # Usage that first shows up after text closes the stream; it is not per-chunk usage.
            grew = bool(reply.usage.output) and not any(choice.chunks()[0] for choice in reply.choices.values())
        else:
            grew = (reply.usage.output or 0) > before
    for item in frame.choices or ():
        choice = reply.choices[item.index or 0]
        delta = item.delta or item.message
        if item.text and not (delta and delta.content):
            choice.content.add(time, item.text)
        elif not (delta and add_delta(choice, time, delta)) and not item.finish_reason:
            # With a finish reason, the token proved is the end-of-sequence token, which no client count has.
            has_logprobs = isinstance(item.logprobs, dict) and any(item.logprobs.values())
            if item.token_ids or has_logprobs or (grew and not reply.ended):
                choice.proofs.append(time)
        if item.finish_reason:
            reply.finish(item.finish_reason)


def add_delta(choice: Choice, time: int, delta: Delta) -> bool:
    """Tell whether the delta carried any text."""
    content, reasoning = delta.content or delta.refusal, delta.reasoning_content or delta.reasoning
    if isinstance(content, list):
        thoughts = [inner for part in content for inner in part.get("thinking") or ()]
        reasoning = reasoning or "".join(part if isinstance(part, str) else part.get("text", "") for part in thoughts)
        content = "".join(part.get("text") or "" for part in content)
    if content:
        choice.content.add(time, content)
    if reasoning:
        choice.reasoning.add(time, reasoning)
    carried = bool(content or reasoning)
    for call in delta.tool_calls or ():
        function = call.function or call
        key: Any = call.index
        if key is None:
            # Without an index, an id or a name starts a call, and a bare fragment continues the last.
            key = call.id or (len(choice.calls) if function.name else next(reversed(choice.calls), 0))
        carried |= choice.add_call(time, key, function.name, function.arguments)
    if delta.function_call:
        carried |= choice.add_call(time, 0, delta.function_call.name, delta.function_call.arguments)
    return carried
