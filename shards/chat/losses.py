"""Find what a rendering leaves out of a chat.

A template may trim, quote or escape a text, so the text itself cannot be searched for. The chat is rendered once more
with a mark in place of each text. The answer then holds for every chat of the same shape.
"""

import re
from collections.abc import Callable, Hashable
from typing import Any

import msgspec

from shards.chat.bodies import Body
from shards.chat.messages import Message, picked
from shards.errors import TokenError
from shards.inputs import Prompt

_STEERING = frozenset(
    {"chat_template", "chat_template_kwargs", "reasoning_effort", "tool_choice"}
    | {"add_generation_prompt", "continue_final_message"}
)
_MARK = re.compile(r"zq(\d+)qz", re.IGNORECASE)
_SHAPES = 4096


class Loss(msgspec.Struct, frozen=True):
    what: str  # such as "a developer message"
    whole: bool  # a message among others, and not just a call or the text beside one


class LossFinder:
    def __init__(self, render: Callable[[Body], Prompt]) -> None:
        self._render = render
        self._known: dict[int, Loss | None] = {}

    def find(self, body: Body) -> Loss | None:
        """`body` has been rendered, so it is well formed."""
        steering = None if _STEERING.isdisjoint(body) else repr(picked(body, *_STEERING))
        key = hash((*map(_shape, body["messages"]), not body.get("tools"), steering))
        if key not in self._known:
            if len(self._known) >= _SHAPES:
                self._known.clear()
            self._known[key] = self._try(body)
        return self._known[key]

    def _try(self, body: Body) -> Loss | None:
        marks: list[Loss] = []

        def mark(loss: Loss) -> str:
            marks.append(loss)
            return f"zq{len(marks) - 1}qz"

        try:
            prompt = self._render({**body, "messages": [_marked(message, mark) for message in body["messages"]]})
        except TokenError:
            return None  # it reads the texts themselves, as when it needs JSON in one
        if not prompt.segments:  # the model's code has given only ids
            return None
        found = {int(number) for text, _ in prompt.segments for number in _MARK.findall(text)}
        lost = [loss for number, loss in enumerate(marks) if number not in found]
        if lost and not found:  # such a template is not meant to show a chat, so its count is what the user wants
            return Loss("every message", False)
        return max(lost, key=lambda loss: loss.whole, default=None)


def _has_text(part: Any) -> bool:
    return bool(part.get("text") if isinstance(part, dict) else part)


def _with_text(part: Any, text: str) -> Any:
    return {**part, "text": text} if isinstance(part, dict) else text


def _shape(message: Message) -> Hashable:
    content = message.get("content")
    if len(message) == 2 and type(content) is str:  # as nearly all of a long history's are
        return message["role"], not content
    texts = tuple(map(_has_text, content)) if isinstance(content, list) else bool(content)
    return message["role"], texts, content is None, len(message.get("tool_calls") or ()), *message


def _marked(message: Message, mark: Callable[[Loss], str]) -> Message:
    role = message["role"]
    content = message.get("content")
    calls = message.get("tool_calls")
    named = f"{'an' if role == 'assistant' else 'a'} {role:.20} message"
    text = Loss("the text beside a tool call", False) if calls else Loss(named, True)
    marked = dict(message)
    if isinstance(content, list):
        if len(content) > 1:
            text = Loss(f"a text part of {named}", not calls)
        marked["content"] = [_with_text(part, mark(text)) if _has_text(part) else part for part in content]
    elif content:
        marked["content"] = mark(text)
    if calls:
        marked["tool_calls"] = [
            {**call, "function": {**call["function"], "name": mark(Loss("a tool call", False))}}
            if isinstance(call.get("function"), dict)
            else call
            for call in calls
        ]
    return marked
