"""Render a chat through the model's own code, and take the text before that code encodes it."""

from collections.abc import Mapping
from typing import Any

from shards.chat.messages import Message
from shards.inputs import Prompt, Segment, of_ids
from shards.text import Json

# Kimi K3 has the levels low, high and max.
_KIMI_EFFORTS = {"minimal": "low", "medium": "high", "xhigh": "max", "ultra": "max"}


def render(tokenizer: Any, messages: list[Message], arguments: Json, kimi: bool, verbatim: bool) -> Prompt | str:
    if hasattr(tokenizer, "_encode_chat_segments") and hasattr(tokenizer, "_encode_text_piece"):
        return Prompt(_segments(tokenizer, messages, arguments if verbatim else _thinking(arguments)))
    if kimi:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **arguments))
    # Unknown code may encode its text in parts, and the joined text would count differently.
    ids = tokenizer.apply_chat_template(messages, tokenize=True, **arguments)
    if isinstance(ids, str):
        return ids
    return of_ids(ids["input_ids"] if isinstance(ids, Mapping) else ids)


def _thinking(given: Json) -> Json:
    """Kimi K3's code reads `thinking` and `thinking_effort`, and requests have other names for them."""
    arguments = dict(given)
    enabled = arguments.pop("enable_thinking", None)
    effort = arguments.pop("reasoning_effort", None)
    if enabled is not None:
        arguments.setdefault("thinking", enabled)
    if effort == "none":
        arguments.setdefault("thinking", False)
    elif effort is not None:
        arguments.setdefault("thinking_effort", _KIMI_EFFORTS.get(effort, effort))
    return arguments


def _segments(tokenizer: Any, messages: list[Message], arguments: Json) -> list[Segment]:
    """Go through `apply_chat_template`, since the defaults that it sets change the count."""
    segments: list[Segment] = []

    def collect(text: str, allow_special_tokens: bool = True) -> list[int]:
        segments.append((text, bool(allow_special_tokens)))
        return []

    tokenizer._encode_text_piece = collect
    try:
        tokenizer.apply_chat_template(messages, tokenize=True, **arguments)
    finally:
        del tokenizer._encode_text_piece
    return segments
