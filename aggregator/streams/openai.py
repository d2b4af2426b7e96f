"""OpenAI chat and completions: stream frames, whole responses, and deltas that a runner has parsed."""

from typing import Any

import msgspec

from aggregator.model.reply import Choice, Reply
from aggregator.streams import plain
from aggregator.streams.dialect import Dialect, Json


class Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: Any = None
    input: str | None = None  # a custom tool's


class CallDelta(Function, gc=False):
    index: int | None = None
    id: str | None = None
    function: Function | None = None
    custom: Function | None = None


class Delta(msgspec.Struct, gc=False):
    content: str | list[dict[str, Any]] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[CallDelta] | None = None
    function_call: Function | None = None
    refusal: str | None = None
    audio: Any = None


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


class Chat(Dialect):
    """Its frames are by far the commonest, so the parser decodes them straight into a `Frame`, and calls `frame`."""

    paths, endings = ("/completions",), (b"[DONE]\n\n",)

    @staticmethod
    def token_limit(body: Json) -> Any:
        return body.get("max_completion_tokens") or body.get("max_tokens")

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        # Usage that shows up after text which had none closes the stream; it is not per-chunk usage.
        self._usage_by_chunk = True
        self._call_ids: dict[tuple[Choice, int], list[str]] = {}

    def frame(self, time: int, frame: Frame) -> None:
        reply, grew = self._reply, False
        if frame.error:
            reply.fail(frame.error)
        if frame.usage:
            before = reply.usage.output or 0
            reply.usage.update(frame.usage)
            grew = self._usage_by_chunk and not reply.ended and (reply.usage.output or 0) > before
        for item in frame.choices or ():
            choice = reply.choices[item.index or 0]
            # Some streams end with their whole message again.
            delta = item.delta or (None if item.message and choice.has_output() else item.message)
            carried = bool(delta and self.delta(choice, time, delta))
            if item.text and not carried:  # beside a delta, it is a copy
                choice.content.add(time, item.text)
                carried = True
            if carried:
                self._usage_by_chunk = bool(frame.usage)
            elif not item.finish_reason:
                # With a finish reason, the token proved is the end-of-sequence token, which no client count has.
                has_logprobs = isinstance(item.logprobs, dict) and any(item.logprobs.values())
                if item.token_ids or has_logprobs or grew:
                    choice.proofs.append(time)
            if item.finish_reason:
                choice.finished = True
                reply.finish(item.finish_reason)

    def delta(self, choice: Choice, time: int, delta: Delta) -> bool:
        """Tell whether the delta carried any output."""
        content, reasoning = delta.content or delta.refusal, delta.reasoning_content or delta.reasoning
        if isinstance(content, list):  # Mistral's reasoning models
            thoughts = [inner for part in content for inner in part.get("thinking") or ()]
            reasoning = reasoning or "".join(it if isinstance(it, str) else it.get("text", "") for it in thoughts)
            content = "".join(part.get("text") or "" for part in content)
        if content:
            choice.content.add(time, content)
        if reasoning:
            choice.reasoning.add(time, reasoning)
        if delta.audio:
            self._reply.add_audio(choice, time)
        carried = bool(content or reasoning or delta.audio)
        for call in delta.tool_calls or ():
            function = call.function or call.custom or call
            arguments = function.arguments if function.input is None else function.input
            carried |= choice.add_call(time, self._key(choice, call, function), function.name, arguments)
        if delta.function_call:
            carried |= choice.add_call(time, 0, delta.function_call.name, delta.function_call.arguments)
        return carried

    def _key(self, choice: Choice, call: CallDelta, function: Function) -> Any:
        if call.index is None:
            # Without an index, an id or a name starts a call, and a bare fragment continues the last.
            return call.id or (len(choice.calls) if function.name else next(reversed(choice.calls), 0))
        ids = self._call_ids.setdefault((choice, call.index), [])
        # Some servers give every call the index 0, so a name with another id starts another call.
        if call.id and function.name and call.id not in ids[-1:]:
            ids.append(call.id)
        return call.index, max(len(ids), 1)


def shape(frame: Frame) -> plain.Shape | None:
    """Return the shape of a run that may follow this frame."""
    if not frame.choices or len(frame.choices) > 1 or (choice := frame.choices[0]).index or choice.finish_reason:
        return None
    for field in ("content", "reasoning_content", "reasoning") if choice.delta else ("text",):
        if type(text := getattr(choice.delta or choice, field)) is str and text:
            return plain.chat(field, bool(frame.usage), Delta.__struct_fields__)
    return None
