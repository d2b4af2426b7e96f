"""The OpenAI Responses API: stream events and whole responses."""

from typing import Any

from aggregator.model.reply import Reply, text_of
from aggregator.streams import plain
from aggregator.streams.dialect import Dialect, Json
from aggregator.streams.unread import layout
from shards.chat.bodies import call_name

# What each delta adds to. A type that is missing here makes the reply uncounted, never short.
DELTAS = {
    "response.output_text.delta": "content",
    "response.refusal.delta": "content",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning.delta": "reasoning",  # the Open Responses name
    "response.reasoning_summary_text.delta": "summary",
    "response.function_call_arguments.delta": "call",
    "response.custom_tool_call_input.delta": "call",
    "response.mcp_call_arguments.delta": "call",
    "response.code_interpreter_call_code.delta": "call",
    "response.apply_patch_call_operation_diff.delta": "call",
    "response.shell_call_command.delta": "call",
    "response.shell_call_output_content.delta": "tool output",
    "response.audio.delta": "audio",
    "response.audio.transcript.delta": "audio",
}
_ENDINGS = frozenset({"completed", "incomplete", "failed", "cancelled"})
# Where each kind of call keeps what the model wrote.
_ARGUMENTS = ("arguments", "input", "code", "action", "actions", "operation", "queries", "revised_prompt")
_ITEM = layout("*", content=layout("text refusal"))


class Responses(Dialect):
    """The stream says everything up to four times: a delta counts, or else the whole item."""

    name = "responses"
    paths = ("/responses",)
    fields = layout("*", item=_ITEM, output=_ITEM)

    @staticmethod
    def token_limit(body: Json) -> Any:
        return body.get("max_output_tokens")

    @staticmethod
    def owns(frame: Json) -> bool:
        return str(frame.get("type")).startswith("response.") or isinstance(frame.get("output"), list)

    def __init__(self, reply: Reply, body: Json) -> None:
        super().__init__(reply, body)
        self._choice = reply.choices[0]
        self._streamed: set[str] = set()  # the channels that have had a delta
        self._items_done = False
        self._calls: dict[Any, int] = {}  # by each name of the call: its place in the output, and its ids

    def add(self, time: int, event: Json) -> plain.Shape | None:
        if not (kind := str(event.get("type"))).startswith("response."):
            self._whole(time, event)
        elif kind.endswith(".delta"):
            self._delta(time, event)
            if event.get("delta") and DELTAS[kind] in ("content", "reasoning"):
                return plain.event(kind, None, DELTAS[kind])
        elif kind == "response.created":
            self._reply.begin()
        elif kind == "response.output_item.added":
            if _is_call(item := event["item"]):
                self._choice.add_call(time, self._call(event.get("output_index"), item), _name(item), None)
        elif kind == "response.output_item.done":
            self._items_done = True
            self._item(time, event.get("output_index"), event["item"])
        elif (status := kind.removeprefix("response.")) in _ENDINGS:
            self._whole(time, (event.get("response") or {}) | {"status": status})
        return None

    def _whole(self, time: int, response: Json) -> None:
        reply = self._reply
        status = text_of(response, "status") or "completed"
        if status not in _ENDINGS:
            raise ValueError(f"it is still {status}")
        if not self._items_done:
            for index, item in enumerate(response.get("output") or ()):
                self._item(time, index, item)
        reply.usage.update(response.get("usage"))
        if response.get("error") or status in ("failed", "cancelled"):
            reply.fail(response.get("error") or f"the response's status is {status!r}")
        self._choice.finish_ns = time
        reply.finish(text_of(response.get("incomplete_details") or {}, "reason") or status)
        reply.close()

    def _delta(self, time: int, event: Json) -> None:
        reply = self._reply
        choice = self._choice
        channel = DELTAS.get(event["type"])
        if channel is None:
            raise ValueError(f"a delta of the unknown type {event['type']!r}")
        if channel == "tool output":
            return
        if "delta" not in event and not event.get("logprobs"):
            raise ValueError(f"an event of the type {event['type']!r} has no delta")
        if not (text := text_of(event, "delta")):
            if event.get("logprobs"):
                choice.silent_tokens.append(time)
        elif channel == "call":
            known = (self._calls.get(event.get(name)) for name in ("item_id", "output_index"))
            key = next((key for key in known if key is not None), next(reversed(choice.calls), None))
            if key is None:
                key = self._call(event.get("output_index"), {"id": event.get("item_id")})
            choice.add_call(time, key, None, text)
        elif channel == "audio":
            reply.add_audio(choice, time)
        elif channel == "summary":
            reply.summary_ns = time if reply.summary_ns is None else reply.summary_ns
        else:
            self._streamed.add(channel)
            getattr(choice, channel).add(time, text)

    def _item(self, time: int, index: int | None, item: Json) -> None:
        """Take what no delta has brought."""
        choice = self._choice
        channel = {"message": "content", "reasoning": "reasoning"}.get(item["type"])
        if _is_call(item):
            key = self._call(index, item)
            if key not in choice.calls or not choice.calls[key].arguments.texts:
                choice.add_call(time, key, _name(item), next(filter(None, map(item.get, _ARGUMENTS)), None))
        elif channel and channel not in self._streamed:
            parts = item["content"] if channel == "content" else item.get("content")
            for part in parts or ():
                if text := text_of(part, "text") or text_of(part, "refusal"):
                    getattr(choice, channel).add(time, text)

    def _call(self, index: int | None, item: Json) -> int:
        # Servers differ in which of these they send with which event.
        names = [name for name in (item.get("call_id"), item.get("id"), index) if name not in (None, "")]
        key = next((self._calls[name] for name in names if name in self._calls), len(self._choice.calls))
        self._calls |= dict.fromkeys(names, key)
        return key


def _is_call(item: Json) -> bool:
    return bool(item["type"].endswith("_call") or item["type"] in ("program", "mcp_approval_request"))


def _name(item: Json) -> str:
    name = text_of(item, "name") or text_of(item, "type").removesuffix("_call")
    return call_name(name, text_of(item, "namespace"))
