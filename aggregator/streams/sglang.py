"""SGLang's own `/generate`. Each frame has all the text so far, unless the server was told to send only what is new."""

from collections import defaultdict
from itertools import pairwise
from typing import Any

import msgspec

from aggregator.model.reply import Choice, Reply, text_of
from aggregator.model.usage import whole_number
from aggregator.streams.dialect import Dialect, Json, choices_of_a_prompt, inner
from aggregator.streams.unread import layout
from shards.inputs import only_the_server


class _Step(msgspec.Struct, gc=False):
    time: int
    text: str
    tokens: int  # so far
    ids: int | None  # how many the frame has
    finishes: bool


class Generate(Dialect):
    name = "sglang"
    paths = ("/generate",)
    fields = layout("error text meta_info")

    @classmethod
    def is_sent_to(cls, path: str, body: bytes | None) -> bool:
        """Many services have such a path."""
        return path.endswith(cls.paths) and (body is None or b'"text"' in body or b'"input_ids"' in body)

    @staticmethod
    def prompt(body: Json, answered: bool) -> Json | None:
        prompt = body.get("input_ids") or body.get("text")
        if not isinstance(prompt, str | list) or not (
            answered or body.keys().isdisjoint(("messages", "prompt", "input"))
        ):
            return None
        if any(body.get(f"{kind}_data") for kind in ("image", "audio", "video")) or body.get("session_params"):
            raise only_the_server("media or a stored session")
        return {"prompt": prompt}

    @staticmethod
    def token_limit(body: Json) -> Any:
        return inner(body, "sampling_params").get("max_new_tokens")

    @staticmethod
    def owns(frame: Json) -> bool:
        return isinstance(frame.get("meta_info"), dict)

    def __init__(self, reply: Reply, body: Json) -> None:
        super().__init__(reply, body)
        self._steps: defaultdict[int, list[_Step]] = defaultdict(list)
        self._latest: dict[int, Json] = {}

    def add(self, time: int, frame: Json) -> None:
        reply = self._reply
        facts = frame["meta_info"]
        index = (whole_number(frame.get("index")) or 0) if reply.streamed else len(self._steps)
        choice = reply.choices[index]
        reason = facts.get("finish_reason")
        ids = frame.get("output_ids")
        tokens = whole_number(facts.get("completion_tokens")) or 0
        self._steps[index].append(_Step(time, text_of(frame, "text"), tokens, ids and len(ids), bool(reason)))
        self._latest[index] = facts
        if reason:
            reason = reason if isinstance(reason, dict) else {"type": reason}
            if reason["type"] == "abort":
                reply.fail(reason.get("message") or "the server aborted the request")
            choice.finished = True
            choice.finish_ns = time
            reply.finish(text_of(reason, "type"))

    def close(self) -> None:
        reply = self._reply
        latest = list(self._latest.values())
        for index, steps in self._steps.items():
            _fill(reply.choices[index], steps)
        reply.by_choice = len(latest) > 1
        # The choices of one prompt each repeat its length.
        copies = choices_of_a_prompt(self._body)

        def total(name: str, among: int = 1) -> int:
            return sum(whole_number(facts.get(name)) or 0 for facts in latest) // min(among, len(latest) or 1)

        prompt = total("prompt_tokens", copies)
        cached = total("cached_tokens", copies)
        reply.usage.take(prompt, total("completion_tokens"), total("reasoning_tokens") or None, cached)


def _is_cumulative(steps: list[_Step]) -> bool:
    texts = [step.text for step in steps if not step.finishes]  # the last may have lost a stop string
    if len(texts) < 2:
        texts = [step.text for step in steps]
    if not all(later.startswith(earlier) for earlier, later in pairwise(texts)):
        return False
    return texts[0] != texts[-1] or steps[-1].ids == steps[-1].tokens


def _fill(choice: Choice, steps: list[_Step]) -> None:
    cumulative = _is_cumulative(steps)
    sent = ""
    tokens = 0
    for step in steps:
        text = step.text
        if cumulative:
            text, sent = text[len(sent) :], text if len(text) > len(sent) else sent
        if text:
            choice.content.add(step.time, text)
        elif step.tokens > tokens and not step.finishes:
            choice.silent_tokens.append(step.time)
        if step.ids and step.tokens > tokens:
            choice.add_ids(step.time, step.tokens - tokens)
        choice.running = tokens = max(tokens, step.tokens)
        choice.shown = tokens if text or not step.finishes else choice.shown
