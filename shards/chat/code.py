"""Render a chat through the model's own code, and take the text before that code encodes it."""

from collections.abc import Mapping
from typing import Any

from shards.chat.messages import Message
from shards.inputs import Segment


def render(tokenizer: Any, messages: list[Message], arguments: dict[str, Any], kimi: bool) -> list[Segment] | str | int:
    """Return the segments to count, or the one text, or the count where only the model's code can find it."""
    if hasattr(tokenizer, "_encode_chat_segments") and hasattr(tokenizer, "_encode_text_piece"):
        return _segments(tokenizer, messages, arguments)
    if kimi:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **arguments))
    # Unknown code may encode its text in parts, and the joined text would count differently.
    ids = tokenizer.apply_chat_template(messages, tokenize=True, **arguments)
    if isinstance(ids, str):
        return ids
    return len(ids["input_ids"] if isinstance(ids, Mapping) else ids)


def _segments(tokenizer: Any, messages: list[Message], arguments: dict[str, Any]) -> list[Segment]:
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
