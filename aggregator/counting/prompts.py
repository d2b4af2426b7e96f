"""What a request's body asks the counter to count."""

from __future__ import annotations

from typing import Any

from aggregator.model.record import as_sent
from aggregator.model.reply import whole_number
from aggregator.streams.as_chat import as_chat
from shards.errors import TokenError, describe
from shards.text import ANY, BAD_JSON, loads

# The codes of prompts that no client can count, for which the server's figure stands in.
ONLY_THE_SERVER = frozenset({"not_text", "held_by_server", "not_kept"})


def decode(request: Any) -> dict[str, Any]:
    if request is None:
        raise TokenError("not_kept", "the input has no prompt text")
    if type(request) is bytes:
        try:
            request = loads(request, ANY)
        except BAD_JSON as error:
            raise TokenError("invalid_input", f"the request's body is not JSON ({describe(error)})") from None
    if type(request) is not dict:
        raise TokenError("invalid_input", "the request's body is not a JSON object")
    return as_sent(request)


def inputs(body: dict[str, Any]) -> list[Any]:
    """Return the counter's inputs whose counts add up to the ISL."""
    if body.get("previous_response_id") or body.get("conversation"):
        raise TokenError("held_by_server", "the server holds this request's history")
    if body.get("messages") is not None:
        return [as_chat(body)]
    prompt = body.get("prompt")
    if isinstance(prompt, dict):
        raise TokenError("held_by_server", "the server holds this request's prompt template")
    if prompt is None and (body.get("input") or body.get("instructions")):
        return [as_chat(body)]
    if isinstance(prompt, str):
        return [prompt]
    if not isinstance(prompt, list):
        raise TokenError("not_kept", "the request has neither messages nor a prompt")
    several = prompt if prompt and isinstance(prompt[0], str | list) else [prompt]
    return [item if isinstance(item, str) else {"token_ids": item} for item in several]


def max_tokens(body: dict[str, Any]) -> int | None:
    asked = body.get("max_completion_tokens") or body.get("max_tokens") or body.get("max_output_tokens")
    return None if asked is None else whole_number(asked)
