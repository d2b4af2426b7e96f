"""The OpenAI Responses API: stream events and whole responses."""

from typing import Any

import msgspec

from aggregator.model.reply import Choice, text_of
from aggregator.streams import plain
from aggregator.streams.dialect import Dialect
from aggregator.streams.unread import layout
from shards.chat.bodies import call_name
from shards.text import Json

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
    limit_fields = (("max_output_tokens",),)
    fields = layout("*", item=_ITEM, output=_ITEM)

    _streamed: set[str] = msgspec.field(default_factory=set)  # the channels that have had a delta
    _items_done: bool = False
    # By each name of the call: its place in the output, and its ids.
    _calls: dict[Any, int] = msgspec.field(default_factory=dict)

    @staticmethod
    def owns(frame: Json) -> bool:
        return str(frame.get("type")).startswith("response.") or isinstance(frame.get("output"), list)

    def add(self, time: int, event: Json) -> plain.Shape | None:
        choice = self.reply.choices[0]
        kind = str(event.get("type"))
        step = kind.removeprefix("response.")
        if step == kind:
            self._whole(choice, time, event)
        elif kind.endswith(".delta"):
            return self._delta(choice, time, kind, event)
        elif step == "created":
            self.reply.begin()
        elif step == "output_item.added":
            item = event["item"]
            if _is_call(item):
                key = self._call(choice, event.get("output_index"), item)
                choice.add_call(time, key, _name(item), None, item.get("call_id"))
        elif step == "output_item.done":
            self._items_done = True
            self._item(choice, time, event.get("output_index"), event["item"])
        elif step in _ENDINGS:
            self._whole(choice, time, (event.get("response") or {}) | {"status": step})
        return None

    def _whole(self, choice: Choice, time: int, response: Json) -> None:
        reply = self.reply
        status = text_of(response, "status") or "completed"
        if status not in _ENDINGS:
            raise ValueError(f"it is still {status}")
        if not self._items_done:
            for index, item in enumerate(response.get("output") or ()):
                self._item(choice, time, index, item)
        reply.usage.update(response.get("usage"))
        if response.get("error") or status in ("failed", "cancelled"):
            reply.fail(response.get("error") or f"the response's status is {status!r}")
        reply.finish_choice(choice, time, text_of(response.get("incomplete_details") or {}, "reason") or status)
        reply.close()

    def _delta(self, choice: Choice, time: int, kind: str, event: Json) -> plain.Shape | None:
        channel = DELTAS.get(kind)
        if channel is None:
            raise ValueError(f"a delta of the unknown type {kind!r}")
        if channel == "tool output":
            return None
        text = text_of(event, "delta")
        if not text:
            if event.get("logprobs"):
                choice.silent_tokens.append(time)
            elif "delta" not in event:
                raise ValueError(f"an event of the type {kind!r} has no delta")
        elif channel == "call":
            index = event.get("output_index")
            last = next(reversed(choice.calls), None)
            key = self._calls.get(event.get("item_id"), self._calls.get(index, last))
            if key is None:
                key = self._call(choice, index, {"id": event.get("item_id")})
            choice.add_call(time, key, None, text)
        elif channel == "audio":
            self.reply.add_audio(choice, time)
        elif channel != "summary":
            self._streamed.add(channel)
            getattr(choice, channel).add(time, text)
            return plain.event(kind, None, channel)
        elif self.reply.summary_ns is None:
            self.reply.summary_ns = time
        return None

    def _item(self, choice: Choice, time: int, index: int | None, item: Json) -> None:
        """Take what no delta has brought."""
        channel = {"message": "content", "reasoning": "reasoning"}.get(item["type"])
        if _is_call(item):
            key = self._call(choice, index, item)
            if key not in choice.calls or not choice.calls[key].arguments.texts:
                arguments = next(filter(None, map(item.get, _ARGUMENTS)), None)
                choice.add_call(time, key, _name(item), arguments, item.get("call_id"))
        elif channel and channel not in self._streamed:
            parts = item["content"] if channel == "content" else item.get("content")
            for part in parts or ():
                getattr(choice, channel).add(time, text_of(part, "text") or text_of(part, "refusal"))

    def _call(self, choice: Choice, index: int | None, item: Json) -> int:
        # Servers differ in which of these they send with which event.
        names = [name for name in (item.get("call_id"), item.get("id"), index) if name not in (None, "")]
        key = next((self._calls[name] for name in names if name in self._calls), len(choice.calls))
        self._calls |= dict.fromkeys(names, key)
        return key


def _is_call(item: Json) -> bool:
    return bool(item["type"].endswith("_call") or item["type"] in ("program", "mcp_approval_request"))


def _name(item: Json) -> str:
    name = text_of(item, "name") or text_of(item, "type").removesuffix("_call")
    return call_name(name, text_of(item, "namespace"))
