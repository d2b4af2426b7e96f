"""SGLang's own `/generate`. Each frame has all the text so far, unless the server was told to send only what is new."""

import msgspec

from aggregator.model.reply import Choice, text_of
from aggregator.model.usage import count_of
from aggregator.streams.dialect import Dialect, choices_of_a_prompt, total
from aggregator.streams.unread import layout
from shards.inputs import only_the_server
from shards.text import Json


class _Step(msgspec.Struct, gc=False):
    time: int
    grows: bool  # its text begins with that of the step before
    text: str  # without that beginning
    tokens: int  # so far
    ids: int | None  # how many the frame has
    finishes: bool


class Generate(Dialect):
    name = "sglang"
    paths = ("/generate",)
    body_marks = (b'"text"', b'"input_ids"')  # many services have such a path
    limit_fields = (("sampling_params", "max_new_tokens"),)
    fields = layout("error text meta_info")

    _steps: dict[int, list[_Step]] = msgspec.field(default_factory=dict)
    _latest: dict[int, Json] = msgspec.field(default_factory=dict)  # each choice's frame

    @staticmethod
    def prompt(body: Json, answered: bool) -> Json | None:
        prompt = body.get("input_ids") or body.get("text")
        is_its = answered or body.keys().isdisjoint(("messages", "prompt", "input"))
        if not (is_its and isinstance(prompt, str | list)):
            return None
        if any(map(body.get, ("image_data", "audio_data", "video_data", "session_params"))):
            raise only_the_server("media or a stored session")
        return {"prompt": prompt}

    @staticmethod
    def owns(frame: Json) -> bool:
        return isinstance(frame.get("meta_info"), dict)

    def add(self, time: int, frame: Json) -> None:
        reply = self.reply
        facts = frame["meta_info"]
        index = count_of(frame, "index") if reply.streamed else len(self._steps)
        choice = reply.choices[index]
        reason = facts.get("finish_reason")
        ids = frame.get("output_ids")
        text = text_of(frame, "text")
        before = text_of(self._latest.get(index, {}), "text")
        tokens = count_of(facts, "completion_tokens")
        step = _Step(time, text.startswith(before), text.removeprefix(before), tokens, ids and len(ids), bool(reason))
        self._steps.setdefault(index, []).append(step)
        self._latest[index] = frame
        if reason:
            reason = reason if isinstance(reason, dict) else {"type": reason}
            if reason["type"] == "abort":
                reply.fail(reason.get("message") or "the server aborted the request")
            reply.finish_choice(choice, time, text_of(reason, "type"))

    def close(self) -> None:
        reply = self.reply
        latest = [frame["meta_info"] for frame in self._latest.values()]
        for index, steps in self._steps.items():
            _fill(reply.choices[index], steps)
        reply.by_choice = len(latest) > 1
        copies = min(choices_of_a_prompt(self.body), len(latest)) or 1  # each repeats the prompt's length
        reply.usage.take(
            total(latest, "prompt_tokens") // copies,
            total(latest, "completion_tokens"),
            total(latest, "reasoning_tokens") or None,
            total(latest, "cached_tokens") // copies,
        )


def _is_cumulative(steps: list[_Step]) -> bool:
    later = [step for step in steps[1:] if not step.finishes] or steps[1:]  # the last may have lost a stop string
    if not all(step.grows for step in later):
        return False
    return any(step.text for step in later) or steps[-1].ids == steps[-1].tokens


def _fill(choice: Choice, steps: list[_Step]) -> None:
    cumulative = _is_cumulative(steps)
    sent = 0  # characters
    tokens = 0
    whole = ""
    for step in steps:
        text = whole = whole + step.text if step.grows else step.text
        if cumulative:
            text = text[sent:]
            sent += len(text)
        if text:
            choice.content.add(step.time, text)
        elif step.tokens > tokens and not step.finishes:
            choice.silent_tokens.append(step.time)
        if step.ids and step.tokens > tokens:
            choice.ids[step.time] += step.tokens - tokens
        choice.running = tokens = max(tokens, step.tokens)
        if text or not step.finishes:
            choice.shown = tokens
