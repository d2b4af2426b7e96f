"""Check a chat's messages, and put them into the form that a template takes."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from shards.errors import TokenError
from shards.inputs import check_depth, too_deep

Message = dict[str, Any]
_REASONING = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


class Dialect(msgspec.Struct, frozen=True):
    """How a template wants what templates disagree on."""

    no_content: str | None = ""  # the content of a turn that only calls tools
    parse_arguments: bool = True
    takes_parts: frozenset[str] = frozenset()  # the roles whose content may stay a list
    needs_parts: frozenset[str] = frozenset()  # and those whose content it ignores unless it is a list


def find_dialect(render: Callable[[list[Message]], str]) -> Dialect:
    """Ask the template itself: render samples, and see which come out whole."""

    def shows(messages: list[Message], *marks: str) -> bool:
        try:
            text = render(messages)
        except Exception:
            return False
        # A quoted key is Python's repr of an object that the template took for a string.
        return all(mark in text for mark in marks) and "'qkey'" not in text and "'text':" not in text

    user = {"role": "user", "content": "hi"}
    parts = [{"type": "text", "text": "qone"}, {"type": "text", "text": "qtwo"}]

    def sample(role: str, content: Any) -> list[Message]:
        message = {"role": role, "content": content}
        return {"system": [message, user], "user": [message], "assistant": [user, message]}[role]

    roles = frozenset(role for role in ("system", "user", "assistant") if shows(sample(role, parts), "qone", "qtwo"))
    needy = frozenset(role for role in roles if not shows(sample(role, "qone"), "qone"))
    call = {"id": "a" * 9, "type": "function", "function": {"name": "qname", "arguments": '{"qkey": "qvalue"}'}}
    for parse_arguments in (True, False):
        for no_content in ("", None):
            dialect = Dialect(no_content, parse_arguments, roles, needy)
            if shows(prepare([user, {"role": "assistant", "tool_calls": [call]}], dialect), "qname", "qvalue"):
                return dialect
    return Dialect(takes_parts=roles, needs_parts=needy)


def is_plain(messages: list[Any]) -> bool:
    """Tell whether every message is just a role and a text, which all templates take as it is."""
    try:
        for message in messages:
            if len(message) != 2 or type(message["content"]) is not str or type(message["role"]) is not str:
                return False
    except (TypeError, KeyError):
        return False
    return True


def prepare(messages: list[Any], dialect: Dialect) -> list[Message]:
    check_depth(messages)
    return [_message(message, dialect) for message in messages]


def checked(given: Any) -> Message:
    """Return a message without its null fields, or raise if it is not one."""
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise TokenError("invalid_input", "each message must be an object with a role")
    message = {key: value for key, value in given.items() if value is not None}
    if "audio" in message:
        raise TokenError("not_text", "a message has audio, which only the server can count")
    if (calls := message.get("tool_calls")) and not (
        isinstance(calls, list) and all(isinstance(call, dict) for call in calls)
    ):
        raise TokenError("invalid_input", "tool_calls must be a list of objects")
    if not isinstance(message.get("content", ""), str | list):
        raise TokenError("invalid_input", "a message's content must be text, a list of parts or null")
    return message


def _message(given: Any, dialect: Dialect) -> Message:
    message = checked(given)
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_call(call, dialect) for call in calls]
    content = message.setdefault("content", dialect.no_content if calls else "")
    if isinstance(content, list) or (content and message["role"] in dialect.needs_parts):
        keep = message["role"] in dialect.takes_parts
        message["content"] = text_parts(content) if keep else "\n".join(texts(content))
    return with_thinking(message)


def with_thinking(message: Message) -> Message:
    """transformers gives a message's reasoning to a template under both of the names that templates read."""
    if (reasoning := next((message[key] for key in _REASONING if key in message), None)) is None:
        return message
    return {"thinking": reasoning, **message, "reasoning_content": reasoning}


def texts(content: str | list[Any] | None) -> list[str]:
    return [content] if isinstance(content, str) else [_text(part) for part in content or ()]


def text_parts(content: str | list[Any] | None) -> list[Any]:
    return [{"type": "text", "text": text} for text in texts(content)]


def _text(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text" if "text" in part else "media") if isinstance(part, dict) else None
    if isinstance(kind, str) and kind not in _TEXT_PARTS:
        raise TokenError("not_text", f"a message has a part of type {kind!r}, which only the server can count")
    text = part.get(_TEXT_PARTS[kind]) if isinstance(kind, str) else None
    if not isinstance(text, str):
        raise TokenError("invalid_input", "a text part must be an object with a text")
    return text


def one_system(messages: list[Message]) -> list[Message]:
    """Join the system and developer messages into one system message, which goes first."""
    leading = [message for message in messages if message["role"] in ("system", "developer")]
    rest = [message for message in messages if message["role"] not in ("system", "developer")]
    if len(leading) == 1 and leading[0] is messages[0]:
        return [{key: value for key, value in leading[0].items() if key != "tools"} | {"role": "system"}, *rest]
    each = ("\n".join(texts(message.get("content"))) for message in leading)
    return [{"role": "system", "content": "\n\n".join(filter(None, each))}, *rest]


def has_developer(messages: list[Message]) -> bool:
    return "developer" in [message["role"] for message in messages]


def parsed(arguments: Any) -> Any:
    """Return a call's arguments as an object. Those of a call that was cut short stay text."""
    if isinstance(arguments := arguments or {}, str):
        try:
            with suppress(ValueError):
                arguments = json.loads(arguments)
        except RecursionError:
            raise too_deep() from None
        check_depth(arguments)
    return arguments


def _call(call: dict[str, Any], dialect: Dialect) -> dict[str, Any]:
    function = call.get("function")
    if not isinstance(function, dict):
        return call
    arguments = function.get("arguments") or {}
    if dialect.parse_arguments:
        arguments = parsed(arguments)
    elif not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return {"type": "function", **call, "function": {**function, "arguments": arguments}}
