"""Count the inputs of MLPerf endpoints' counter as it does, in a batch."""

import functools
import json
import re
from contextlib import suppress
from typing import Any

from aggregator.model.reply import under
from shards.counter import TokenCounter
from shards.errors import TokenError, describe
from shards.inputs import ESTIMATE, Note, Noted, Prompt, Verbatim
from shards.text import dumps

# A text, a number of token ids, a chat, or an input's own error.
Item = str | int | Verbatim | Exception
_USER = {"role": "user", "content": ""}
_REPLY = {"add_generation_prompt": False}
_EMPTY_REPLY = Verbatim([_USER, {"role": "assistant", "content": ""}], _REPLY)


def as_item(given: Any) -> Item:
    """Know MLPerf's four kinds of input by their fields."""
    try:
        if hasattr(given, "token_ids"):
            return len(given.token_ids)
        if hasattr(given, "text"):
            return str.__str__(given.text)
        if hasattr(given, "messages"):
            named = {name: getattr(given, name, None) for name in ("tools", "chat_template", "tool_choice")}
            if named["tools"] is not None:
                named["tools"] = list(named["tools"])
            arguments = dict(given.chat_template_kwargs or {}) | {"add_generation_prompt": True}
            arguments |= {name: value for name, value in named.items() if value is not None}
            arguments.pop("tokenize", None)
            arguments.pop("return_dict", None)
            return Verbatim(list(given.messages), arguments)
        reply = {"role": "assistant", "content": given.content or ""}
        extras = {"reasoning_content": given.reasoning, "tool_calls": list(given.tool_calls or ())}
        return Verbatim([_USER, reply | {name: value for name, value in extras.items() if value}], _REPLY)
    except (AttributeError, TypeError, ValueError) as error:
        return TokenError("invalid_input", f"a {type(given).__name__} is no input of MLPerf's ({describe(error)})")


def characters(item: Item) -> int:
    """Return about how many characters an item has."""
    if isinstance(item, Verbatim):
        return sum(64 + len(str(it.get("content")) if isinstance(it, dict) else "") for it in item.messages)
    return 64 + (len(item) if isinstance(item, str) else 0)


def _with_object(call: Any) -> Any:
    """Give a call its arguments as an object, where they spell one."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        arguments = json.loads(call["function"]["arguments"])
        if isinstance(arguments, dict):
            return {**call, "function": {**call["function"], "arguments": arguments}}
    return call


def _as_rendered(chat: Verbatim) -> list[Any]:
    messages = []
    for message in chat.messages:
        calls = under(message, "tool_calls")
        if calls and isinstance(calls, list | tuple):
            message = {**message, "tool_calls": list(map(_with_object, calls))}
        messages.append(message)
    return messages


def _bare(chat: Verbatim) -> str:
    """Return what MLPerf counts where the template fails."""
    if chat.arguments == _REPLY:
        reply = chat.messages[1]
        calls = reply.get("tool_calls")
        texts = reply["content"], reply.get("reasoning_content"), calls and dumps(calls).decode()
        return "\n".join(filter(None, texts))
    whole = {"messages": _as_rendered(chat)}
    if chat.arguments.get("tools") is not None:
        whole["tools"] = chat.arguments["tools"]
    return dumps(whole).decode()


@functools.lru_cache(4)
def _added_tokens(counter: TokenCounter) -> re.Pattern[str] | None:
    names = sorted(counter.added_tokens(), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, names))) if names else None


def _input(counter: TokenCounter, item: str | Verbatim) -> str | Prompt | Verbatim:
    """MLPerf's keyword sends Kimi's text through transformers, which first cuts it at each token that it has added."""
    if isinstance(item, Verbatim):
        return Verbatim(_as_rendered(item), item.arguments)
    added = _added_tokens(counter)
    if not (added and added.search(item)):
        return item
    parts = added.split(item)
    return Prompt([(part, True) for part in parts], len(parts) - 1)


def count(counter: TokenCounter, items: list[Item]) -> list[int | Exception]:
    inputs = [_input(counter, item) for item in items if isinstance(item, str | Verbatim)]
    counts = iter(counter.count([_EMPTY_REPLY, *inputs]))
    of_empty_reply = next(counts)
    outcomes: list[int | Exception] = []
    for item in items:
        tokens = next(counts) if isinstance(item, str | Verbatim) else item
        if isinstance(item, Verbatim):
            if isinstance(tokens, TokenError) and tokens.code in ("template_error", "no_template"):
                tokens = _estimate(counter, _bare(item), tokens)
            elif isinstance(tokens, int) and isinstance(of_empty_reply, int) and item.arguments == _REPLY:
                tokens = max(0, tokens - of_empty_reply)
        outcomes.append(tokens)
    return outcomes


def _estimate(counter: TokenCounter, text: str, cause: TokenError) -> int | TokenError:
    [tokens] = counter.count([_input(counter, text)])
    if isinstance(tokens, TokenError):
        return tokens
    noted = Noted(tokens)
    noted.notes = (Note(ESTIMATE, f"{cause.message}. As in MLPerf endpoints, the bare text is counted instead"),)
    return noted
