"""Check a chat's messages, and put them into the form that a template takes."""

import itertools
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from shards.errors import TokenError
from shards.inputs import check_depth, too_deep
from shards.text import Json

Message = Json
_REASONING = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


class MessageForm(msgspec.Struct, frozen=True):
    """How a template wants what templates disagree on."""

    no_content: str | None = ""  # the content of a turn that only calls tools
    parse_arguments: bool = True
    takes_parts: frozenset[str] = frozenset()  # the roles whose content may stay a list
    needs_parts: frozenset[str] = frozenset()  # and those whose content it ignores unless it is a list


def find_form(render: Callable[[list[Message]], str]) -> MessageForm:
    """Ask the template itself: render samples, and see which come out whole."""

    def shows(messages: list[Message], *marks: str) -> bool:
        try:
            text = render(messages)
        except Exception:
            return False
        # A quoted key is Python's repr of an object that the template took for a string.
        return all(mark in text for mark in marks) and "'qkey'" not in text and "'text':" not in text

    user = {"role": "user", "content": "hi"}
    parts = text_parts(["qone", "qtwo"])

    def sample(role: str, content: Any) -> list[Message]:
        message = {"role": role, "content": content}
        return {"system": [message, user], "user": [message], "assistant": [user, message]}[role]

    roles = frozenset(role for role in ("system", "user", "assistant") if shows(sample(role, parts), "qone", "qtwo"))
    needy = frozenset(role for role in roles if not shows(sample(role, "qone"), "qone"))
    call = tool_call("aaaaaaaaa", "qname", '{"qkey": "qvalue"}')
    for parse_arguments, no_content in itertools.product((True, False), ("", None)):
        form = MessageForm(no_content, parse_arguments, roles, needy)
        if shows(prepare([user, {"role": "assistant", "tool_calls": [call]}], form), "qname", "qvalue"):
            return form
    return MessageForm(takes_parts=roles, needs_parts=needy)


def is_plain(messages: list[Any]) -> bool:
    """Tell whether every message is just a role and a text, which all templates take as it is."""
    try:
        for message in messages:
            if len(message) != 2 or type(message["content"]) is not str or type(message["role"]) is not str:
                return False
    except (TypeError, KeyError):
        return False
    return True


def prepare(messages: list[Any], form: MessageForm) -> list[Message]:
    return [_message(message, form) for message in checked(messages)]


def checked(messages: list[Any]) -> list[Message]:
    """Return copies of the messages without their null fields, or raise if one is not a message."""
    check_depth(messages)
    return list(map(_checked, messages))


def _checked(given: Any) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise TokenError("invalid_input", "each message must be an object with a role")
    message = {key: value for key, value in given.items() if value is not None}
    if "audio" in message:
        raise TokenError("not_text", "a message has audio, which only the server can count")
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise TokenError("invalid_input", "tool_calls must be a list of objects")
    if not isinstance(message.get("content", ""), str | list):
        raise TokenError("invalid_input", "a message's content must be text, a list of parts or null")
    return message


def _message(message: Message, form: MessageForm) -> Message:
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_call(call, form) for call in calls]
    content = message.setdefault("content", form.no_content if calls else "")
    if isinstance(content, list) or (content and message["role"] in form.needs_parts):
        keep = message["role"] in form.takes_parts
        message["content"] = text_parts(content) if keep else "\n".join(texts(content))
    return with_thinking(message)


def with_thinking(message: Message) -> Message:
    """transformers gives a message's reasoning to a template under both of the names that templates read."""
    for key in _REASONING:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def picked(source: Mapping[str, Any], *keys: str) -> Json:
    """Return the items that `source` has of these keys."""
    return {key: source[key] for key in keys if key in source}


def texts(content: str | list[Any] | None) -> list[str]:
    return [content] if isinstance(content, str) else [_text(part) for part in content or ()]


def text_parts(content: str | list[Any] | None) -> list[Any]:
    return [{"type": "text", "text": text} for text in texts(content)]


def _text(part: Any) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, dict):
        kind = part.get("type", "text" if "text" in part else "media")
        if isinstance(kind, str):
            if kind not in _TEXT_PARTS:
                raise TokenError("not_text", f"a message has a part of type {kind!r}, which only the server can count")
            text = part.get(_TEXT_PARTS[kind])
            if isinstance(text, str):
                return text
    raise TokenError("invalid_input", "a text part must be an object with a text")


def with_role(messages: list[Message], *roles: str) -> list[Message]:
    return [message for message in messages if message["role"] in roles]


def without_role(messages: list[Message], *roles: str) -> list[Message]:
    return [message for message in messages if message["role"] not in roles]


def one_system(messages: list[Message]) -> list[Message]:
    """Join the system and developer messages into one system message, which goes first."""
    leading = with_role(messages, "system", "developer")
    if len(leading) == 1 and leading[0] is messages[0]:
        system = {key: value for key, value in leading[0].items() if key != "tools"} | {"role": "system"}
    else:
        each = ("\n".join(texts(message.get("content"))) for message in leading)
        system = {"role": "system", "content": "\n\n".join(filter(None, each))}
    return [system, *without_role(messages, "system", "developer")]


def without_developers(messages: list[Message]) -> list[Message]:
    """For a model that lacks that role."""
    return one_system(messages) if with_role(messages, "developer") else messages


def tool_call(id: object, name: str, arguments: Any) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def parsed(arguments: Any) -> Any:
    """Return a call's arguments as an object. Those of a call that was cut short stay text."""
    arguments = arguments or {}
    if isinstance(arguments, str):
        try:
            with suppress(ValueError):
                arguments = json.loads(arguments)
        except RecursionError:
            raise too_deep() from None
        check_depth(arguments)
    return arguments


def as_json(value: Any, separators: tuple[str, str] | None = None) -> str:
    """Return a value as JSON, unless it is a text already."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=separators)


def _call(call: Json, form: MessageForm) -> Json:
    function = call.get("function")
    if not isinstance(function, dict):
        return call
    arguments = function.get("arguments") or {}
    arguments = parsed(arguments) if form.parse_arguments else as_json(arguments)
    return {"type": "function", **call, "function": {**function, "arguments": arguments}}
