"""Anthropic Messages: stream events and whole messages."""

from __future__ import annotations

from typing import Any

from aggregator.model.reply import Reply, text_of

EVENTS = frozenset(
    {"message_start", "message_delta", "message_stop"}
    | {"content_block_start", "content_block_delta", "content_block_stop"}
)
# A signature and a citation are the server's additions, and a compaction is billed apart from the reply.
_NO_TOKENS = frozenset({"signature_delta", "citations_delta", "compaction_delta"})


class Messages:
    """Adds events to a reply."""

    def __init__(self, reply: Reply) -> None:
        self._reply, self._choice = reply, reply.choices[0]
        self._usage: dict[str, Any] = {}

    def event(self, time: int, event: dict[str, Any]) -> None:
        match event["type"]:
            case "content_block_delta":
                self._delta(time, event.get("index"), event["delta"])
            case "content_block_start":
                self._block(time, event.get("index"), event["content_block"])
            case "message_start":
                # Its `output_tokens` is a placeholder, sent before any token.
                self._add_usage((event["message"].get("usage") or {}) | {"output_tokens": None})
            case "message_delta":
                self._add_usage(event.get("usage") or {})
                self._stop(event.get("delta") or {})
            case "message_stop":
                self._reply.close()

    def whole(self, time: int, message: dict[str, Any]) -> None:
        for index, block in enumerate(message["content"]):
            self._block(time, index, block)
        self._add_usage(message.get("usage") or {})
        self._stop(message)

    def _block(self, time: int, index: int | None, block: dict[str, Any]) -> None:
        if block["type"].endswith("tool_use"):
            # A stream opens a call with an empty input, and sends the real one in deltas.
            arguments = block.get("input") or (None if self._reply.streamed else block.get("input"))
            self._choice.add_call(time, index, text_of(block, "name"), arguments)
        elif block["type"] in ("text", "thinking"):
            self._text(time, block["type"], block)

    def _delta(self, time: int, index: int | None, delta: dict[str, Any]) -> None:
        kind = delta["type"]
        if kind in ("text_delta", "thinking_delta"):
            self._text(time, kind.removesuffix("_delta"), delta)
        elif kind == "input_json_delta":
            self._choice.add_call(time, index, None, text_of(delta, "partial_json"))
        elif kind not in _NO_TOKENS:
            raise ValueError(f"a delta of the unknown type {kind!r}")

    def _text(self, time: int, field: str, holder: dict[str, Any]) -> None:
        if text := text_of(holder, field):
            (self._choice.content if field == "text" else self._choice.reasoning).add(time, text)

    def _add_usage(self, usage: dict[str, Any]) -> None:
        # The prompt is the sum of three figures, and an event may repeat only some of them.
        self._usage |= {name: value for name, value in usage.items() if value is not None}
        self._reply.usage.update(self._usage)

    def _stop(self, holder: dict[str, Any]) -> None:
        if reason := text_of(holder, "stop_reason"):
            self._choice.finished = True
            self._reply.finish(reason)
