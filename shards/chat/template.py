"""One compiled chat template."""

import functools
from typing import Any

import jinja2

from shards.chat import part_loops
from shards.chat.messages import Dialect, Message, find_dialect
from shards.chat.sandbox import Sandbox
from shards.errors import TokenError, describe

_END = "TOKENLANEENDOFMESSAGE"


class Template:
    def __init__(self, sandbox: Sandbox, variables: dict[str, Any], source: str) -> None:
        self.source = source
        self._sandbox = sandbox
        try:
            self._render = sandbox.load(source)
        except Exception as error:
            raise failed(error) from None
        self._defaults = {**variables, "tools": None, "documents": None}
        self.names_developer = '"developer"' in source or "'developer'" in source

    def render(self, messages: list[Message], arguments: dict[str, Any]) -> str:
        if arguments.get("continue_final_message"):
            return self._continued(messages, {k: v for k, v in arguments.items() if k != "continue_final_message"})
        try:
            return self._render({**self._defaults, **arguments, "messages": messages})
        except Exception as error:
            raise failed(error) from None

    def _continued(self, messages: list[Message], arguments: dict[str, Any]) -> str:
        """Render up to the end of the last message's text, without what the template closes it with."""
        content = messages[-1]["content"] or ""
        mark = f"{_END} "
        if isinstance(content, list):
            content = [*content[:-1], {"type": "text", "text": content[-1]["text"] + mark}]
        else:
            content += mark
        whole = self.render([*messages[:-1], {**messages[-1], "content": content}], arguments)
        text, found, rest = whole.rpartition(_END)
        if not found:
            raise TokenError("template_error", "the chat template drops the final message, so it cannot be continued")
        # A template that trimmed the mark's space would have trimmed the message's own.
        return text if rest.startswith(" ") else text.rstrip()

    @functools.cached_property
    def dialect(self) -> Dialect:
        return find_dialect(lambda messages: self.render(messages, {"add_generation_prompt": False}))

    @functools.cached_property
    def loops(self) -> part_loops.Loops:
        return part_loops.find(self._sandbox.parse(self.source))

    @functools.cached_property
    def shows_later_system(self) -> bool | None:
        """Tell whether a system message in mid-chat is rendered; None if the template refuses it.

        Servers ask this of plain Jinja, which has no date and no special tokens.
        """
        turns = ("system", "t"), ("user", "t"), ("system", _END), ("user", "t")
        messages = [{"role": role, "content": text} for role, text in turns]
        variables = {"messages": messages, "add_generation_prompt": False, "strftime_now": jinja2.Undefined()}
        try:
            return None if "endgeneration" in self.source else _END in self._render(variables)
        except Exception:
            return None


def failed(error: Exception) -> TokenError:
    if isinstance(error, TokenError):
        return error
    return TokenError("template_error", f"the chat template failed: {describe(error)}")
