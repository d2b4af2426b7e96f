"""OpenAI chat and completions: stream frames, whole responses, and deltas that a runner has parsed."""

from typing import Any

import msgspec

from aggregator.model import finish_reasons
from aggregator.model.reply import Choice, Reply
from aggregator.model.usage import whole_number
from aggregator.streams import plain
from aggregator.streams.dialect import Dialect, Json
from aggregator.streams.unread import layout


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
    reasoning_text: str | None = None
    tool_calls: list[CallDelta] | None = None
    function_call: Function | None = None
    refusal: str | None = None
    audio: Any = None
    reasoning_details: list[dict[str, Any]] | None = None  # OpenRouter's
    executed_tools: list[dict[str, Any]] | None = None  # those that Groq runs itself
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
    endings = (b"[DONE]\n\n",)
    fields = layout("*", choices=_CHOICE_FIELDS)

    @staticmethod
    def token_limit(body: Json) -> Any:
        return body.get("max_completion_tokens") or body.get("max_tokens")

    def __init__(self, reply: Reply, body: Json) -> None:
        super().__init__(reply, body)
        # Usage that shows up after text which had none closes the stream; it is not per-chunk usage.
        self._usage_by_chunk = True
        self._has_usage = self._ends_with_usage = False
        self._call_ids: dict[tuple[Choice, int], list[str]] = {}
        self._media: list[tuple[Choice, int]] = []

    def frame(self, time: int, frame: Frame) -> None:
        reply = self._reply
        items = frame.choices or ()
        before = reply.usage.output or 0
        usage = self._vendors(frame, items[0] if len(items) == 1 else None)
        self._ends_with_usage = bool(usage and reply.choices and not items)
        if usage:
            self._has_usage = True
            reply.usage.update(usage)
            reply.by_choice &= bool(items)
        running = whole_number(usage.get("completion_tokens")) if isinstance(usage, dict) else None
        for item in items:
            choice = reply.choices[item.index or 0]
            carried = self._output(choice, time, item, frame.modality in (None, "text"))
            if carried:
                self._usage_by_chunk = bool(usage)
            elif not item.finish_reason and frame.modality in (None, "text"):
                # With a finish reason, the token proved is the end-of-sequence token, which no client count has.
                so_far = (choice.running or 0) if len(items) == 1 else before
                grew = self._usage_by_chunk and not reply.ended and (running or 0) > so_far
                if item.token_ids or grew or (isinstance(item.logprobs, dict) and any(item.logprobs.values())):
                    choice.silent_tokens.append(time)
                elif running is None and not (choice.finished or (item.delta and item.delta.role)):
                    choice.empty_chunks.append(time)
            if running and len(items) == 1:
                reply.run_to(item.index or 0, running, carried or choice.silent_tokens[-1:] == [time])
            if item.token_ids:
                self._ids(choice, time, item, frame)
            if item.error:
                reply.fail(item.error)
            if item.finish_reason:
                choice.finished = True
                choice.finish_ns = time
                reply.finish(item.finish_reason)
            if isinstance(native := item.native_finish_reason, str) and finish_reasons.is_broken_off(native):
                reply.finish(native)

    def _vendors(self, frame: Frame, only: FrameChoice | None) -> Any:
        """Take the errors and counts that vendors put in fields of their own, and return the frame's usage."""
        reply = self._reply
        groq = frame.x_groq or {}
        if error := frame.error or groq.get("error"):
            reply.fail(error)
        if has_failed(frame):
            reply.fail(frame.base_resp.get("status_msg"))
        if (timings := frame.timings) and not self._has_usage and "prompt_n" in timings:
            cached = timings.get("cache_n")
            reply.usage.take(timings["prompt_n"] + max(cached or 0, 0), timings.get("predicted_n"), None, cached)
        if (ids := frame.prompt_token_ids or (only and only.prompt_token_ids)) and not reply.choices:
            reply.usage.take(len(ids), None)
        return frame.usage or groq.get("usage") or (only and only.usage)

    def _output(self, choice: Choice, time: int, item: FrameChoice, is_text: bool) -> bool:
        if not is_text:
            self._media.append((choice, time))
            return False
        # Some streams end with their whole message again.
        delta = item.delta or (None if item.message and choice.has_output() else item.message)
        carried = bool(delta and self.delta(choice, time, delta))
        if item.text and not carried:  # beside a delta, it is a copy
            choice.content.add(time, item.text)
        return carried or bool(item.text)

    def _ids(self, choice: Choice, time: int, item: FrameChoice, frame: Frame) -> None:
        ids = item.token_ids
        prompt = item.prompt_token_ids or frame.prompt_token_ids
        echoed = len(prompt) if prompt and self._body.get("echo") and ids[: len(prompt)] == prompt else 0
        if isinstance(ids, list) and len(ids) > echoed:
            choice.add_ids(time, len(ids) - echoed)

    def close(self) -> None:
        self._reply.ended |= self._ends_with_usage  # some gateways send no other ending
        # Speech beside a text is made from that text, afterwards. Alone, it is the output.
        if not any(choice.has_output() for choice in self._reply.choices.values()):
            for choice, time in self._media:
                self._reply.add_audio(choice, time)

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
            self._reply.summarized |= any(part.get("summary") for part in details)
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
        for tool in delta.executed_tools or ():
            if (key := ("executed", str(tool.get("index")))) not in choice.calls:  # it comes again with its result
                carried |= choice.add_call(time, key, str(tool.get("type")), tool.get("arguments"))
        if delta.function_call:
            carried |= choice.add_call(time, 0, delta.function_call.name, delta.function_call.arguments)
        return carried

    def _key(self, choice: Choice, call: CallDelta, function: Function) -> Any:
        if call.index is None:
            # Without an index, an id or a name starts a call, and a bare fragment continues the last.
            return call.id or (len(choice.calls) if function.name else next(reversed(choice.calls), 0))
        if choice.calls and not (call.id or function.name or (choice, call.index) in self._call_ids):
            return next(reversed(choice.calls))  # some servers raise the index with each fragment
        ids = self._call_ids.setdefault((choice, call.index), [])
        # Some servers give every call the index 0, so a name with another id starts another call.
        if call.id and function.name and call.id not in ids[-1:]:
            ids.append(call.id)
        return call.index, max(len(ids), 1)


def has_failed(frame: Frame) -> bool:
    return bool(frame.base_resp and frame.base_resp.get("status_code"))


def shape(frame: Frame, value: Json) -> plain.Shape | None:
    """Return the shape of a run that may follow this frame, which is `value` as it was decoded."""
    if not frame.choices or len(frame.choices) > 1 or (choice := frame.choices[0]).index or choice.finish_reason:
        return None
    if choice.token_ids or frame.timings or frame.modality not in (None, "text"):
        return None
    for field in ("content", "reasoning_content", "reasoning", "reasoning_text") if choice.delta else ("text",):
        if type(text := getattr(choice.delta or choice, field)) is str and text:
            [sent] = value["choices"]
            return plain.chat(field, bool(frame.usage), tuple(sent), tuple(sent.get("delta") or ()))
    return None
