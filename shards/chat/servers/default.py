"""The rules where no server is named: give the model what its template or encoder can take, and add nothing."""

import functools
from typing import ClassVar

from shards.chat import bodies
from shards.chat.bodies import Body
from shards.chat.encoders import deepseek, mistral
from shards.chat.messages import MessageForm, checked, is_plain, prepare, with_role, without_developers
from shards.chat.model import Model
from shards.errors import TokenError
from shards.inputs import ESTIMATE, MESSAGES, Note, Prompt, check_depth, of_ids
from shards.text import Json
from shards.tokenizers.loading import AS_PUBLISHED, Loading

# Fields of the body that are handed to the template. `chat_template_kwargs` overrides them.
_PASSED = frozenset(
    {"tools", "documents", "reasoning_effort", "add_generation_prompt", "continue_final_message", "chat_template"}
)
_PASSED_TO_CODE = _PASSED | {"tool_choice", "response_format"}
_WITH_PARTS = MessageForm(takes_parts=frozenset({"system", "user", "assistant"}))
_MESSAGES_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")
# A key of a chat that was made from another API's body: the notes of that step.
NOTES = "tokenlane_notes"


class Rules:
    """A server is a subclass, in a file of its own."""

    name: ClassVar[str] = "none"
    loading: ClassVar[Loading] = AS_PUBLISHED

    def __init__(self, model: Model, recognize: bool) -> None:
        self.model = model
        self.binding = model.binding
        self._recognize = recognize

    @functools.cached_property
    def encoder(self) -> str | None:
        """The encoder that renders chats in place of a template."""
        return None if self.model.encoder == "other" or self.binding.templates else self.model.encoder

    def completions(self, body: Body) -> list[Prompt]:
        """The prompt is a text, a list of ids, or a list of those."""
        given = body["prompt"]
        is_several = isinstance(given, list) and given and isinstance(given[0], str | list)
        return [
            self.completion(prompt, body) if isinstance(prompt, str) else of_ids(prompt)
            for prompt in (given if is_several else [given])
        ]

    def completion(self, text: str, body: Body) -> Prompt:
        return Prompt([(text, self._recognize)])

    def chat(self, body: Body) -> Prompt:
        if not self.encoder or body.get("chat_template"):
            return self.by_template(body)
        arguments = _arguments(body, _PASSED)
        messages = checked(body["messages"])
        if self.encoder == "harmony":
            return self.model.harmony.render(messages, arguments)
        messages = without_developers(messages)
        if self.encoder == "mistral":
            return self.model.mistral.render(mistral.with_short_ids(messages), arguments)
        return self.model.prompt(deepseek.encode(self.encoder, prepare(messages, _WITH_PARTS), arguments))

    def by_template(self, body: Body) -> Prompt:
        messages = body["messages"]
        has_code = self.binding.code is not None
        arguments = _arguments(body, _PASSED_TO_CODE if has_code else _PASSED)
        template = self.model.template(arguments.pop("chat_template", None), "tools" in arguments)
        for_code = _WITH_PARTS if self.binding.family == "kimi" else MessageForm()
        form = template.form if template else for_code
        if has_code or form.needs_parts or not is_plain(messages):
            messages = prepare(messages, form)
        if not (template and template.names_developer):
            messages = without_developers(messages)
        return self.model.render(template, messages, arguments)

    def is_messages(self, body: Body) -> bool:
        """A Messages request with none of these marks is a chat request as well."""
        if MESSAGES in body or body.get("system"):
            return True
        try:
            if any("input_schema" in tool or bodies.is_built_in(tool) for tool in body.get("tools") or ()):
                return True
            lists = [message["content"] for message in body["messages"] if type(message.get("content")) is list]
            return any(block.get("type") in _MESSAGES_BLOCKS for content in lists for block in content)
        except (TypeError, AttributeError):
            return False  # rendering says what is wrong with it

    def from_responses(self, body: Body) -> Body:
        chat = bodies.from_responses(body, lambda texts, _: "".join(texts) if texts else None)
        for message in with_role(chat["messages"], "developer"):
            message["role"] = "system"
        chat["messages"] = bodies.joined(
            chat["messages"], lambda last, new: "tool_calls" in new or ("content" in new and "content" not in last)
        )
        return chat

    def from_messages(self, body: Body) -> Body:
        chat = bodies.from_messages(body, "".join)
        if with_role(chat["messages"][-1:], "assistant"):
            chat["continue_final_message"] = True
        return chat

    def estimate(self, what: str) -> tuple[Note]:
        """Return the notes of a prompt that may not be the server's."""
        return (Note(ESTIMATE, f"{self.name} renders {what} in a way that Tokenlane does not follow exactly"),)


def template_arguments(body: Body) -> Json:
    """Return a copy of `chat_template_kwargs`."""
    extra = body.get("chat_template_kwargs") or {}
    if not isinstance(extra, dict) or not isinstance(body.get("tools") or [], list):
        raise TokenError("invalid_input", "tools must be a list, and chat_template_kwargs an object")
    return dict(extra)


def _arguments(body: Body, passed: frozenset[str]) -> Json:
    arguments = {key: body[key] for key in passed.intersection(body) if body[key] not in (None, [], "")}
    arguments |= template_arguments(body)
    if arguments:
        check_depth(arguments)
    continues = bool(arguments.get("continue_final_message"))
    if arguments.setdefault("add_generation_prompt", not continues) and continues:
        raise TokenError("invalid_input", "add_generation_prompt and continue_final_message exclude each other")
    return arguments
