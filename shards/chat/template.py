"""One compiled chat template."""

import functools

import jinja2

from shards.chat import part_loops
from shards.chat.messages import Message, MessageForm, find_form
from shards.chat.sandbox import Sandbox
from shards.errors import TokenError
from shards.text import Json

_END = "TOKENLANEENDOFMESSAGE"


class Template:
    def __init__(self, sandbox: Sandbox, variables: Json, source: str) -> None:
        self.source = source
        self._sandbox = sandbox
        self._render = sandbox.load(source)
        self._defaults = {**variables, "tools": None, "documents": None}
        self.names_developer = '"developer"' in source or "'developer'" in source

    def render(self, messages: list[Message], arguments: Json) -> str:
        variables = {**self._defaults, **arguments, "messages": messages}
        if variables.get("continue_final_message"):
            del variables["continue_final_message"]
            return self._continued(messages, variables)
        return self._render(variables)

    def _continued(self, messages: list[Message], variables: Json) -> str:
        """Render up to the end of the last message's text, without what the template closes it with."""
        content = messages[-1]["content"] or ""
        mark = f"{_END} "
        if isinstance(content, list):
            content = [*content[:-1], {"type": "text", "text": content[-1]["text"] + mark}]
        else:
            content += mark
        whole = self._render(variables | {"messages": [*messages[:-1], {**messages[-1], "content": content}]})
        text, found, rest = whole.rpartition(_END)
        if not found:
            raise TokenError("template_error", "the chat template drops the final message, so it cannot be continued")
        # A template that trimmed the mark's space would have trimmed the message's own.
        return text if rest.startswith(" ") else text.rstrip()

    @functools.cached_property
    def form(self) -> MessageForm:
        return find_form(lambda messages: self.render(messages, {"add_generation_prompt": False}))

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
        except TokenError:
            return None
