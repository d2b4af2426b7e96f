"""OpenAI chat and completions: stream frames, whole responses, and deltas that a runner has parsed."""

from typing import Any

import msgspec

from aggregator.model import finish_reasons
from aggregator.model.reply import Choice, under
from aggregator.model.usage import whole_number
from aggregator.streams import plain
from aggregator.streams.dialect import Dialect
from aggregator.streams.unread import layout
from shards.text import Json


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
    content: str | list[Json] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_text: str | None = None
    tool_calls: list[CallDelta] | None = None
    function_call: Function | None = None
    refusal: str | None = None
    audio: Any = None
    reasoning_details: list[Json] | None = None  # OpenRouter's
    executed_tools: list[Json] | None = None  # those that Groq runs itself
    role: Any = None


class FrameChoice(msgspec.Struct, gc=False):
    index: int | None = 0
    delta: Delta | None = None
    finish_reason: str | None = None
    logprobs: Any = None
    text: str | None = None
    token_ids: Any = None
    message: Delta | None = None
    prompt_token_ids: Any = None
    usage: Any = None  # Moonshot's
    error: Any = None  # OpenRouter's
    native_finish_reason: Any = None  # and that of the provider behind it


class Frame(msgspec.Struct, gc=False):
    choices: list[FrameChoice] | None = None
    usage: Any = None
    error: Any = None
    modality: Any = None  # vLLM-Omni sends speech and pictures as base64 in `content`
    prompt_token_ids: Any = None
    x_groq: Any = None
    timings: Any = None  # llama.cpp's
    base_resp: Any = None  # MiniMax's

    @property
    def is_text(self) -> bool:
        return self.modality in (None, "text")


_FUNCTION = layout("name arguments input")
DELTA_FIELDS = layout(
    " ".join(Delta.__struct_fields__),
    content=layout("text", thinking=layout("text")),
    tool_calls=_FUNCTION | layout(function=_FUNCTION, custom=_FUNCTION),
    function_call=_FUNCTION,
    reasoning_details=layout("text summary data format"),
)
_CHOICE_FIELDS = layout(" ".join(FrameChoice.__struct_fields__), delta=DELTA_FIELDS, message=DELTA_FIELDS)


class Chat(Dialect):
    """Its frames are by far the commonest, so the parser tries it first, and calls `frame`."""

    name = "chat"
    paths = ("/completions",)
    limit_fields = (("max_completion_tokens",), ("max_tokens",))
    endings = (b"[DONE]\n\n",)
    fields = layout("*", choices=_CHOICE_FIELDS)

    # Usage that shows up after text which had none closes the stream; it is not per-chunk usage.
    _usage_by_chunk: bool = True
    _has_usage: bool = False
    _ends_with_usage: bool = False
    _call_ids: dict[tuple[Choice, int], list[str]] = msgspec.field(default_factory=dict)
    _media: list[tuple[Choice, int]] = msgspec.field(default_factory=list)

    def frame(self, time: int, frame: Frame) -> None:
        reply = self.reply
        items = frame.choices or ()
        before = reply.usage.output
        usage = self._vendors(frame, items[0] if len(items) == 1 else FrameChoice())
        self._ends_with_usage = bool(usage and reply.choices and not items)
        if usage:
            self._has_usage = True
            reply.usage.update(usage)
            reply.by_choice &= bool(items)
        running = whole_number(under(usage, "completion_tokens"))
        for item in items:
            choice = reply.choices[item.index or 0]
            carried = frame.is_text and self._output(choice, time, item)
            if not frame.is_text:
                self._media.append((choice, time))
            elif carried:
                self._usage_by_chunk = bool(usage)
            elif not item.finish_reason:
                # With a finish reason, the token proved is the end-of-sequence token, which no client count has.
                so_far = choice.running if len(items) == 1 else before
                grew = self._usage_by_chunk and not reply.ended and (running or 0) > (so_far or 0)
                has_logprobs = isinstance(item.logprobs, dict) and any(item.logprobs.values())
                opens = item.delta and item.delta.role
                if item.token_ids or grew or has_logprobs:
                    choice.silent_tokens.append(time)
                elif running is None and choice.finish_ns is None and not opens:
                    choice.empty_chunks.append(time)
            if running and len(items) == 1:
                reply.run_to(item.index or 0, running, carried or choice.silent_tokens[-1:] == [time])
            if item.token_ids:
                self._ids(choice, time, item, frame)
            if item.error:
                reply.fail(item.error)
            reply.finish_choice(choice, time, item.finish_reason)
            native = item.native_finish_reason
            if isinstance(native, str) and finish_reasons.is_broken_off(native):
                reply.finish(native)

    def _vendors(self, frame: Frame, only: FrameChoice) -> Any:
        """Take the errors and counts that vendors put in fields of their own, and return the frame's usage."""
        reply = self.reply
        groq = frame.x_groq or {}
        if error := frame.error or groq.get("error"):
            reply.fail(error)
        if has_failed(frame):
            reply.fail(frame.base_resp.get("status_msg"))
        timings = frame.timings
        if timings and not self._has_usage and "prompt_n" in timings:
            cached = timings.get("cache_n")
            reply.usage.take(timings["prompt_n"] + max(cached or 0, 0), timings.get("predicted_n"), None, cached)
        ids = frame.prompt_token_ids or only.prompt_token_ids
        if ids and not reply.choices:
            reply.usage.take(len(ids), None)
        return frame.usage or groq.get("usage") or only.usage

    def _output(self, choice: Choice, time: int, item: FrameChoice) -> bool:
        """Tell whether it carried any output."""
        delta = item.delta
        if not (delta or choice.has_output()):  # some streams end with their whole message again
            delta = item.message
        if delta and self.delta(choice, time, delta):
            return True  # any `text` beside it is a copy
        choice.content.add(time, item.text)
        return bool(item.text)

    def _ids(self, choice: Choice, time: int, item: FrameChoice, frame: Frame) -> None:
        ids = item.token_ids
        prompt = item.prompt_token_ids or frame.prompt_token_ids
        if prompt and self.body.get("echo") and ids[: len(prompt)] == prompt:
            ids = ids[len(prompt) :]
        if ids and isinstance(ids, list):
            choice.ids[time] += len(ids)

    def close(self) -> None:
        self.reply.ended |= self._ends_with_usage  # some gateways send no other ending
        # Speech beside a text is made from that text, afterwards. Alone, it is the output.
        if not self.reply.has_output():
            for choice, time in self._media:
                self.reply.add_audio(choice, time)

    def delta(self, choice: Choice, time: int, delta: Delta) -> bool:
        """Tell whether the delta carried any output."""
        content = delta.content or delta.refusal
        reasoning = delta.reasoning_content or delta.reasoning or delta.reasoning_text
        if isinstance(content, list):  # Mistral's reasoning models
            thoughts = [inner for part in content for inner in part.get("thinking") or ()]
            reasoning = reasoning or "".join(it if isinstance(it, str) else it.get("text", "") for it in thoughts)
            content = "".join(part.get("text") or "" for part in content)
        if details := delta.reasoning_details:
            reasoning = reasoning or "".join(part.get("text") or part.get("summary") or "" for part in details)
            self.reply.summarized |= any(part.get("summary") for part in details)
        choice.content.add(time, content)
        choice.reasoning.add(time, reasoning)
        if delta.audio:
            self.reply.add_audio(choice, time)
        carried = bool(content or reasoning or delta.audio)
        for call in delta.tool_calls or ():
            function = call.function or call.custom or call
            arguments = function.arguments if function.input is None else function.input
            carried |= choice.add_call(time, self._key(choice, call, function), function.name, arguments, call.id)
        for tool in delta.executed_tools or ():
            key = "executed", str(tool.get("index"))
            if key not in choice.calls:  # it comes again with its result
                carried |= choice.add_call(time, key, str(tool.get("type")), tool.get("arguments"))
        if delta.function_call:
            carried |= choice.add_call(time, 0, delta.function_call.name, delta.function_call.arguments)
        return carried

    def _key(self, choice: Choice, call: CallDelta, function: Function) -> Any:
        last = next(reversed(choice.calls), 0)
        if call.index is None:
            # Without an index, an id or a name starts a call, and a bare fragment continues the last.
            return call.id or (len(choice.calls) if function.name else last)
        if choice.calls and not (call.id or function.name or (choice, call.index) in self._call_ids):
            return last  # some servers raise the index with each fragment
        ids = self._call_ids.setdefault((choice, call.index), [])
        # Some servers give every call the index 0, so a name with another id starts another call.
        if call.id and function.name and call.id not in ids[-1:]:
            ids.append(call.id)
        return call.index, max(len(ids), 1)


def has_failed(frame: Frame) -> bool:
    return bool(frame.base_resp and frame.base_resp.get("status_code"))


def shape(frame: Frame, value: Json) -> plain.Shape | None:
    """Return the shape of a run that may follow this frame, which is `value` as it was decoded."""
    if not frame.choices or len(frame.choices) > 1 or frame.timings or not frame.is_text:
        return None
    [choice] = frame.choices
    if choice.index or choice.finish_reason or choice.token_ids:
        return None
    fields = ("content", "reasoning_content", "reasoning", "reasoning_text") if choice.delta else ("text",)
    for field in fields:
        text = getattr(choice.delta or choice, field)
        if text and type(text) is str:
            [sent] = value["choices"]
            return plain.chat(field, bool(frame.usage), tuple(sent), tuple(sent.get("delta") or ()))
    return None
