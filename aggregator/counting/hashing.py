"""The hashes that are stored beside a row: of what the request gave the server, and of its messages."""

from array import array
from contextlib import suppress
from itertools import takewhile
from typing import Any

from xxhash import xxh3_64_intdigest

from aggregator.counting.batch import tool_call, turn
from aggregator.model.reply import Choice
from aggregator.model.row import Hashes
from shards.counter import TokenCounter
from shards.engines.prints import chain
from shards.errors import MALFORMED
from shards.inputs import Marked, Request, Turn
from shards.text import Json, dumps

_NO_MEDIA = ("text", "tool_use", "tool_result", "thinking")
_MEDIA = {"type": "text", "text": "\0"}  # in place of the first image or sound, since no text has it
_OF_ASSISTANT = ("function_call", "reasoning")  # items of a Responses request


def as_turn(choice: Choice, body: Json) -> tuple[Turn, Turn] | None:
    """Return a chat that asks for a reply with reasoning or calls, and the same chat once it has that reply."""
    if not (choice.reasoning.texts or choice.calls):
        return None
    message: Json = {"content": choice.content.joined(), "reasoning_content": choice.reasoning.joined() or None}
    if choice.calls:
        message["tool_calls"] = [tool_call(*call.texts(), call.id) for call in choice.calls.values()]
    return turn(".", None, body), turn(".", message, body)


def hashes(body: Json, prompt: Marked | None, opening: bytes, reply: bytes) -> Hashes:
    """`reply` has the prints of the reply as it would follow its prompt in the next turn, after those of `opening`."""
    found = Hashes(message_hashes=_of_messages(body.get("messages") or body.get("input")))
    if prompt and prompt.link:
        tokens, found.prompt_hash, found.marks = prompt.link
        found.cache_scope = _scope(body)
        # A template that opens a reply in one way and writes it in another parts from it at once.
        if reply.startswith(opening):
            found.marks += chain(reply.removeprefix(opening), tokens, found.prompt_hash)[2]
    return found


def _scope(body: Json) -> int:
    return xxh3_64_intdigest(dumps((body.get("model"), body.get("cache_salt"))))


def add_before_media(found: Hashes, body: Json, counter: TokenCounter) -> None:
    """Only the server can count this prompt. Its text before the first image or sound may still serve a later one."""
    with suppress(*MALFORMED):
        for at, message in enumerate(body["messages"]):
            content = message.get("content")
            if isinstance(content, list) and not all(map(_is_no_media, content)):
                cut = message | {"content": [*takewhile(_is_no_media, content), _MEDIA]}
                start = Marked(Request(body | {"messages": [*body["messages"][:at], cut]}))
                counter.count([start])
                found.marks = start.link and start.link[2]
                found.cache_scope = _scope(body)
                return


def _is_no_media(part: Any) -> bool:
    return isinstance(part, str) or part.get("type") in _NO_MEDIA


def _of_messages(messages: Any) -> bytes | None:
    if type(messages) is not list or not messages:
        return None
    found = array("Q")
    so_far = 0
    try:
        for message in messages:
            role = message.get("role")
            if so_far and (role == "assistant" or message.get("type") in _OF_ASSISTANT):
                found.append(so_far)
            so_far = xxh3_64_intdigest(f"{role} {_essence(message)}".encode("utf-8", "surrogatepass"), so_far)
    except MALFORMED:
        return None
    found.append(so_far)
    return found.tobytes()


def _essence(message: Json) -> str:
    """Clients move their `cache_control` with each turn, and make a list of a text to carry it."""
    content = message.get("content")
    if type(content) is str and len(message) == 2:
        return content
    rest = {name: value for name, value in message.items() if value and name not in ("role", "content")}
    parts = [*content, rest] if isinstance(content, list) else [content or "", rest]
    return "".join(map(_part, parts))


def _part(part: Any) -> str:
    if isinstance(part, str):
        return part
    if part.get("type") == "text":
        return str(part["text"])
    kept = sorted(item for item in part.items() if item[0] != "cache_control")
    return dumps(kept).decode() if kept else ""
