"""Put a request's messages into the form that a template takes, as a server does before it renders."""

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
    samples: dict[str, list[Message]] = {
        "system": [{"role": "system", "content": parts}, user],
        "user": [{"role": "user", "content": parts}],
        "assistant": [user, {"role": "assistant", "content": parts}],
    }
    roles = frozenset(role for role, sample in samples.items() if shows(sample, "qone", "qtwo"))
    call = {"id": "a" * 9, "type": "function", "function": {"name": "qname", "arguments": '{"qkey": "qvalue"}'}}
    for parse_arguments in (True, False):
        for no_content in ("", None):
            dialect = Dialect(no_content, parse_arguments, roles)
            if shows(prepare([user, {"role": "assistant", "tool_calls": [call]}], dialect), "qname", "qvalue"):
                return dialect
    return Dialect(takes_parts=roles)


def is_plain(messages: Any) -> bool:
    """Tell whether every message is just a role and a text, which all templates take as it is."""
    if type(messages) is not list or not messages:
        raise TokenError("invalid_input", "messages must be a list of at least one message")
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


def _message(given: Any, dialect: Dialect) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise TokenError("invalid_input", "each message must be an object with a role")
    message = {key: value for key, value in given.items() if value is not None}
    if "audio" in message:
        raise TokenError("not_text", "a message has audio, which only the server can count")
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
            raise TokenError("invalid_input", "tool_calls must be a list of objects")
        message["tool_calls"] = [_call(call, dialect) for call in calls]
    content = message.setdefault("content", dialect.no_content if calls else "")
    if isinstance(content, list):
        texts = [_text(part) for part in content]
        keep = message["role"] in dialect.takes_parts
        # vLLM and llama.cpp join parts with a newline.
        message["content"] = [{"type": "text", "text": text} for text in texts] if keep else "\n".join(texts)
    elif content is not None and not isinstance(content, str):
        raise TokenError("invalid_input", "a message's content must be text, a list of parts or null")
    if (reasoning := next((message[key] for key in _REASONING if key in message), None)) is not None:
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return message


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


def _call(call: dict[str, Any], dialect: Dialect) -> dict[str, Any]:
    function = call.get("function")
    if not isinstance(function, dict):
        return call
    arguments = function.get("arguments") or {}
    if dialect.parse_arguments and isinstance(arguments, str):
        try:
            with suppress(ValueError):  # a call that was cut short stays text
                arguments = json.loads(arguments)
        except RecursionError:
            raise too_deep() from None
        check_depth(arguments)
    elif not dialect.parse_arguments and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return {"type": "function", **call, "function": {**function, "arguments": arguments}}
