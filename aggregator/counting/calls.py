"""The tokens of a tool call: what the template adds for it alone to an empty assistant turn."""

from typing import Any

from shards.errors import TokenError
from shards.inputs import Turn


def turn(question: str, fields: dict[str, Any], **message: Any) -> Turn:
    """Return a chat that ends in this assistant turn."""
    messages = [{"role": "user", "content": question}, {"role": "assistant", **message}]
    return Turn({"messages": messages, "add_generation_prompt": False, **fields})


def inputs(name: str, arguments: str, body: dict[str, Any]) -> list[Any]:
    """Return the three things to count for `tokens`."""
    # Mistral's templates refuse an id that is not nine characters long.
    call = {"id": "call00000", "type": "function", "function": {"name": name, "arguments": arguments}}
    template: dict[str, Any] = {key: body[key] for key in ("chat_template", "chat_template_kwargs") if key in body}
    return [turn(".", template, tool_calls=[call]), turn(".", template, content=""), name + arguments]


def tokens(called: int | TokenError, empty: int | TokenError, bare: int | TokenError) -> int | TokenError:
    if isinstance(called, int) and isinstance(empty, int) and called > empty:
        return called - empty
    return bare
