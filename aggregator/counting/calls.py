"""The tokens of a tool call: what the template adds for it alone to an empty assistant turn."""

from typing import Any

from shards.errors import TokenError


def turn(**message: Any) -> dict[str, Any]:
    """Return a chat body that ends in this assistant turn."""
    messages = [{"role": "user", "content": "."}, {"role": "assistant", **message}]
    return {"messages": messages, "add_generation_prompt": False}


def inputs(name: str, arguments: str, body: dict[str, Any]) -> list[Any]:
    """Return the three things to count for `tokens`."""
    # Mistral's templates refuse an id that is not nine characters long.
    call = {"id": "call00000", "type": "function", "function": {"name": name, "arguments": arguments}}
    template = {key: body[key] for key in ("chat_template", "chat_template_kwargs") if key in body}
    return [turn(tool_calls=[call]) | template, turn(content="") | template, name + arguments]


def tokens(called: int | TokenError, empty: int | TokenError, bare: int | TokenError) -> int | TokenError:
    if isinstance(called, int) and isinstance(empty, int) and called > empty:
        return called - empty
    return bare
