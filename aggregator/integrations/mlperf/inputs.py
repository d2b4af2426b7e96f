"""Count the inputs of MLPerf endpoints' counter as it does, in a batch."""

import functools
import json
import re
from contextlib import suppress
from typing import Any

from shards.counter import TokenCounter
from shards.errors import TokenError, describe
from shards.inputs import ESTIMATE, Note, Noted, Prompt, Verbatim
from shards.text import dumps

# A text, a number of token ids, a chat, or an input's own error.
Item = str | int | Verbatim | Exception
_USER = {"role": "user", "content": ""}
_REPLY = {"add_generation_prompt": False}
_FRAME = Verbatim([_USER, {"role": "assistant", "content": ""}], _REPLY)


def as_item(given: Any) -> Item:
    """Know MLPerf's four kinds of input by their fields."""
    try:
        if hasattr(given, "token_ids"):
            return len(given.token_ids)
        if hasattr(given, "text"):
            return str.__str__(given.text)
        if hasattr(given, "messages"):
            named = {name: getattr(given, name, None) for name in ("tools", "chat_template", "tool_choice")}
            named["tools"] = None if named["tools"] is None else list(named["tools"])
            arguments = dict(given.chat_template_kwargs or {}) | {"add_generation_prompt": True}
            arguments |= {name: value for name, value in named.items() if value is not None}
            return Verbatim(
                list(given.messages), {k: v for k, v in arguments.items() if k not in ("tokenize", "return_dict")}
            )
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


def _with_objects(message: Any) -> Any:
    """Give each call its arguments as an object, where they spell one."""
    if not (isinstance(message, dict) and isinstance(calls := message.get("tool_calls"), list | tuple) and calls):
        return message
    parsed = list(calls)
    for place, call in enumerate(calls):
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            if isinstance(arguments := json.loads(call["function"]["arguments"]), dict):
                parsed[place] = {**call, "function": {**call["function"], "arguments": arguments}}
    return {**message, "tool_calls": parsed}


def _bare(chat: Verbatim, rendered: Verbatim) -> str:
    """Return what MLPerf counts where the template fails."""
    if chat.arguments == _REPLY:
        reply = chat.messages[1]
        calls = reply.get("tool_calls")
        return "\n".join(
            filter(None, (reply["content"], reply.get("reasoning_content"), calls and dumps(calls).decode()))
        )
    tools = chat.arguments.get("tools")
    return dumps({"messages": rendered.messages} | ({} if tools is None else {"tools": tools})).decode()


@functools.lru_cache(4)
def _added_tokens(counter: TokenCounter) -> re.Pattern[str] | None:
    names = sorted(counter.added_tokens(), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, names))) if names else None


def _text(counter: TokenCounter, text: str) -> str | Prompt:
    """MLPerf's keyword sends Kimi's text through transformers, which first cuts it at each token that it has added."""
    if not (added := _added_tokens(counter)) or len(parts := added.split(text)) == 1:
        return text
    return Prompt([(part, True) for part in parts], len(parts) - 1)


def count(counter: TokenCounter, items: list[Item]) -> list[int | Exception]:
    batch = [
        Verbatim(list(map(_with_objects, it.messages)), it.arguments) if isinstance(it, Verbatim) else it
        for it in items
        if isinstance(it, str | Verbatim)
    ]
    frame, *counts = counter.count([_FRAME, *(_text(counter, it) if isinstance(it, str) else it for it in batch)])
    counted = zip(batch, counts, strict=True)
    outcomes: list[int | Exception] = []
    for given in items:
        if not isinstance(given, str | Verbatim):
            outcomes.append(given)
            continue
        rendered, tokens = next(counted)
        if isinstance(given, Verbatim) and isinstance(rendered, Verbatim):
            if isinstance(tokens, TokenError) and tokens.code in ("template_error", "no_template"):
                tokens = _estimate(counter, _bare(given, rendered), tokens)
            elif isinstance(tokens, int) and isinstance(frame, int) and given.arguments == _REPLY:
                tokens = max(0, tokens - frame)
        outcomes.append(tokens)
    return outcomes


def _estimate(counter: TokenCounter, text: str, cause: TokenError) -> int | TokenError:
    if isinstance(tokens := counter.count([_text(counter, text)])[0], TokenError):
        return tokens
    noted = Noted(tokens)
    noted.notes = (Note(ESTIMATE, f"{cause.message}. As in MLPerf endpoints, the bare text is counted instead"),)
    return noted
