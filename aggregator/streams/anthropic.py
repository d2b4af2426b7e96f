"""Anthropic Messages: stream events and whole messages."""

import msgspec

from aggregator.model.reply import Choice, text_of, under
from aggregator.streams import plain
from aggregator.streams.dialect import Dialect
from aggregator.streams.unread import layout
from shards.inputs import MESSAGES
from shards.text import Json

_EVENTS = frozenset(
    {"message_start", "message_delta", "message_stop"}
    | {"content_block_start", "content_block_delta", "content_block_stop"}
)
# A signature and a citation are the server's additions, and a compaction is billed apart from the reply.
_NO_TOKENS = frozenset({"signature_delta", "citations_delta", "compaction_delta"})
_CHANNELS = {"text": "content", "thinking": "reasoning"}
_PROMPT = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
# `content` is a tool's result or a compaction, and `data` is reasoning that was encrypted.
_BLOCK = layout("text thinking partial_json name server_name input content encrypted_content data")


class Messages(Dialect):
    name = "messages"
    paths = ("/messages",)
    body_marks = (b'"messages"',)  # threads and inboxes have such paths too
    endings = (b'"message_stop"}\n\n',)
    fields = layout(
        "*",
        delta=_BLOCK | layout("stop_sequence stop_details container"),
        content_block=_BLOCK,
        content=_BLOCK,
        message=layout("*", content=_BLOCK),
    )

    _usage: Json = msgspec.field(default_factory=dict)

    @staticmethod
    def prompt(body: Json, answered: bool) -> Json | None:
        return body | {MESSAGES: True} if answered and "messages" in body else None

    @staticmethod
    def owns(frame: Json) -> bool:
        return frame.get("type") in _EVENTS or (isinstance(frame.get("content"), list) and "object" not in frame)

    def add(self, time: int, event: Json) -> plain.Shape | None:
        self.reply.summarized |= under(self.body, "thinking", "display") == "summarized"
        choice = self.reply.choices[0]
        match event.get("type"):
            case "content_block_delta":
                return self._delta(choice, time, event.get("index"), event["delta"])
            case "content_block_start":
                self._block(choice, time, event.get("index"), event["content_block"])
            case "message_start":
                self.reply.begin()
                message = event["message"]
                # Its `output_tokens` is a placeholder, sent before any token.
                self._message(choice, time, message, (message.get("usage") or {}) | {"output_tokens": None})
            case "message_delta":
                self._add_usage(event.get("usage") or {})
                self.reply.finish_choice(choice, time, text_of(event.get("delta") or {}, "stop_reason"))
            case "message_stop":
                self.reply.close()
            case kind if kind not in _EVENTS:
                self._message(choice, time, event, event.get("usage") or {})
                self.reply.finish_choice(choice, time, text_of(event, "stop_reason"))
        return None

    def _message(self, choice: Choice, time: int, message: Json, usage: Json) -> None:
        for index, block in enumerate(message.get("content") or ()):
            self._block(choice, time, index, block)
        self._add_usage(usage)

    def _block(self, choice: Choice, time: int, index: int | None, block: Json) -> None:
        kind = block["type"]
        if kind.endswith("tool_use"):
            arguments = block.get("input")
            if self.reply.streamed:  # it opens a call with an empty input, and sends the real one in deltas
                arguments = arguments or None
            choice.add_call(time, index, text_of(block, "name"), arguments, block.get("id"))
        elif kind in _CHANNELS:
            getattr(choice, _CHANNELS[kind]).add(time, text_of(block, kind))

    def _delta(self, choice: Choice, time: int, index: int | None, delta: Json) -> plain.Shape | None:
        kind = delta["type"]
        if kind in ("text_delta", "thinking_delta"):
            field = kind.removesuffix("_delta")
            if text := text_of(delta, field):
                getattr(choice, _CHANNELS[field]).add(time, text)
                return plain.event("content_block_delta", field, _CHANNELS[field])
            if field == "text":
                choice.empty_chunks.append(time)
        elif kind == "input_json_delta":
            choice.add_call(time, index, None, text_of(delta, "partial_json"))
        elif kind not in _NO_TOKENS:
            raise ValueError(f"a delta of the unknown type {kind!r}")
        return None

    def _add_usage(self, usage: Json) -> None:
        """The prompt is the sum of three figures, and an event may repeat only some of them, or give zeros."""
        known = self._usage
        given = {name: value for name, value in usage.items() if value is not None}
        cached = sum(given.get(name) or 0 for name in _PROMPT[1:])
        if any(map(known.get, _PROMPT)) and not any(map(given.get, _PROMPT)):
            given = {name: given[name] for name in given.keys() - _PROMPT}
        elif cached and "input_tokens" not in given and known.keys() & _PROMPT == {"input_tokens"}:
            # A gateway that knew of no cache at the start has counted the whole prompt there.
            known["input_tokens"] = max(known["input_tokens"] - cached, 0)
        known |= given
        self.reply.usage.update(known)
