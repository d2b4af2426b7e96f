"""Anthropic Messages: stream events and whole messages."""

from aggregator.model.reply import Reply, text_of
from aggregator.streams import plain
from aggregator.streams.dialect import Dialect, Json, inner
from aggregator.streams.unread import layout
from shards.inputs import MESSAGES

_EVENTS = frozenset(
    {"message_start", "message_delta", "message_stop"}
    | {"content_block_start", "content_block_delta", "content_block_stop"}
)
# A signature and a citation are the server's additions, and a compaction is billed apart from the reply.
_NO_TOKENS = frozenset({"signature_delta", "citations_delta", "compaction_delta"})
_PROMPT = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
# `content` is a tool's result or a compaction, and `data` is reasoning that was encrypted.
_BLOCK = layout("text thinking partial_json name server_name input content encrypted_content data")


class Messages(Dialect):
    name = "messages"
    paths = ("/messages",)
    endings = (b'"message_stop"}\n\n',)
    fields = layout(
        "*",
        delta=_BLOCK | layout("stop_sequence stop_details container"),
        content_block=_BLOCK,
        content=_BLOCK,
        message=layout("*", content=_BLOCK),
    )

    @classmethod
    def is_sent_to(cls, path: str, body: bytes | None) -> bool:
        """Threads and inboxes have such paths too."""
        return path.endswith(cls.paths) and (body is None or b'"messages"' in body)

    @staticmethod
    def prompt(body: Json, answered: bool) -> Json | None:
        return body | {MESSAGES: True} if answered and "messages" in body else None

    @staticmethod
    def owns(frame: Json) -> bool:
        return frame.get("type") in _EVENTS or (isinstance(frame.get("content"), list) and "object" not in frame)

    def __init__(self, reply: Reply, body: Json) -> None:
        super().__init__(reply, body)
        reply.summarized = inner(body, "thinking").get("display") == "summarized"
        self._choice = reply.choices[0]
        self._usage: Json = {}

    def add(self, time: int, event: Json) -> plain.Shape | None:
        match event.get("type"):
            case kind if kind not in _EVENTS:
                self._whole(time, event)
            case "content_block_delta":
                return self._delta(time, event.get("index"), event["delta"])
            case "content_block_start":
                self._block(time, event.get("index"), event["content_block"])
            case "message_start":
                self._reply.begin()
                for index, block in enumerate(event["message"].get("content") or ()):
                    self._block(time, index, block)
                # Its `output_tokens` is a placeholder, sent before any token.
                self._add_usage((event["message"].get("usage") or {}) | {"output_tokens": None})
            case "message_delta":
                self._add_usage(event.get("usage") or {})
                self._stop(time, event.get("delta") or {})
            case "message_stop":
                self._reply.close()
        return None

    def _whole(self, time: int, message: Json) -> None:
        for index, block in enumerate(message["content"]):
            self._block(time, index, block)
        self._add_usage(message.get("usage") or {})
        self._stop(time, message)

    def _block(self, time: int, index: int | None, block: Json) -> None:
        if block["type"].endswith("tool_use"):
            # A stream opens a call with an empty input, and sends the real one in deltas.
            arguments = block.get("input") or (None if self._reply.streamed else block.get("input"))
            self._choice.add_call(time, index, text_of(block, "name"), arguments)
        elif block["type"] in ("text", "thinking"):
            self._text(time, block["type"], block)

    def _delta(self, time: int, index: int | None, delta: Json) -> plain.Shape | None:
        kind = delta["type"]
        if kind in ("text_delta", "thinking_delta"):
            self._text(time, field := kind.removesuffix("_delta"), delta)
            channel = "content" if field == "text" else "reasoning"
            return plain.event("content_block_delta", field, channel) if delta.get(field) else None
        if kind == "input_json_delta":
            self._choice.add_call(time, index, None, text_of(delta, "partial_json"))
        elif kind not in _NO_TOKENS:
            raise ValueError(f"a delta of the unknown type {kind!r}")
        return None

    def _text(self, time: int, field: str, holder: Json) -> None:
        if text := text_of(holder, field):
            (self._choice.content if field == "text" else self._choice.reasoning).add(time, text)
        elif holder["type"] == "text_delta":
            self._choice.empty_chunks.append(time)

    def _add_usage(self, usage: Json) -> None:
        # The prompt is the sum of three figures, and an event may repeat only some of them.
        keeps = _PROMPT if not any(map(usage.get, _PROMPT)) and any(map(self._usage.get, _PROMPT)) else ()
        cached = sum(usage.get(name) or 0 for name in _PROMPT[1:])
        if cached and usage.get("input_tokens") is None and self._usage.keys() & _PROMPT == {"input_tokens"}:
            # A gateway that knew of no cache at the start has counted the whole prompt there.
            self._usage["input_tokens"] = max(self._usage["input_tokens"] - cached, 0)
        self._usage |= {name: value for name, value in usage.items() if value is not None and name not in keeps}
        self._reply.usage.update(self._usage)

    def _stop(self, time: int, holder: Json) -> None:
        if reason := text_of(holder, "stop_reason"):
            self._choice.finished = True
            self._choice.finish_ns = time
            self._reply.finish(reason)
