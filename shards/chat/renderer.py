"""Choose a chat body's template and variables, and render it."""

import datetime
import functools
import json
import re
from collections.abc import Mapping
from typing import Any

from shards.chat import code
from shards.chat.messages import Dialect, Message, find_dialect, is_plain, prepare
from shards.chat.sandbox import Sandbox
from shards.errors import BadTokenizer, TokenError, describe
from shards.inputs import Segment, check_depth
from shards.tokenizers import kimi_cuts
from shards.tokenizers.binding import Binding

# Fields of the body that servers hand to the template. `chat_template_kwargs` overrides them.
_PASSED = frozenset(
    {"tools", "documents", "reasoning_effort", "add_generation_prompt", "continue_final_message", "chat_template"}
)
_PASSED_TO_CODE = _PASSED | {"tool_choice", "response_format"}
_END = "TOKENLANEENDOFMESSAGE"


class _Template:
    def __init__(self, sandbox: Sandbox, variables: dict[str, Any], source: str) -> None:
        self.source = source
        self._render = sandbox.load(source)
        self._defaults = {**variables, "tools": None, "documents": None}

    def render(self, messages: list[Message], arguments: dict[str, Any]) -> str:
        return self._render({**self._defaults, **arguments, "messages": messages})

    @functools.cached_property
    def dialect(self) -> Dialect:
        return find_dialect(lambda messages: self.render(messages, {"add_generation_prompt": False}))


class Renderer:
    def __init__(self, binding: Binding, date: datetime.date) -> None:
        self._binding = binding
        self._compile = functools.lru_cache(32)(functools.partial(_Template, Sandbox(date), binding.variables))
        names = sorted(binding.named, key=len, reverse=True)
        self._named = re.compile(f"({'|'.join(map(re.escape, names))})") if names else None

    def check(self, path: str) -> None:
        """Refuse a template file that the user named, before a load test is spent on it."""
        try:
            self._compile(self._binding.templates["default"])
        except Exception as error:
            raise BadTokenizer(f"the chat template {path} is not valid Jinja ({describe(error)})") from None

    def render(self, body: Mapping[str, Any]) -> list[Segment] | int:
        try:
            rendered = self._render(body)
        except TokenError:
            raise
        except Exception as error:
            raise TokenError("template_error", f"the chat template failed: {describe(error)}") from None
        if not isinstance(rendered, str):
            return rendered
        # Kimi's cuts start afresh after each named token, which matters only to a text that would be cut.
        if self._named and len(kimi_cuts.cut(rendered)) > 1:
            return [(part, True) for part in self._named.split(rendered)]
        return [(rendered, True)]

    def _render(self, body: Mapping[str, Any]) -> list[Segment] | str | int:
        binding, messages = self._binding, body["messages"]
        plain = is_plain(messages)
        arguments = _arguments(body, _PASSED if binding.code is None else _PASSED_TO_CODE)
        if binding.code is not None:
            return self._through_code(messages, plain, arguments)
        template = self._template(arguments.pop("chat_template", None), "tools" in arguments)
        if not plain:
            messages = prepare(messages, template.dialect)
        if binding.family == "kimi" and "tools" in arguments:
            if "tools_ts_str" in template.source and "tools_ts_str" not in arguments:
                raise self._needs_code("tools")
            arguments["tools"] = json.loads(json.dumps(arguments["tools"], sort_keys=True))
        if arguments.pop("continue_final_message", False):
            return _continued(template, messages, arguments)
        return template.render(messages, arguments)

    def _through_code(self, messages: list[Any], plain: bool, arguments: dict[str, Any]) -> list[Segment] | str | int:
        binding = self._binding
        dialect = Dialect(takes_parts=frozenset({"system", "user", "assistant"} if binding.family == "kimi" else ()))
        if source := binding.templates.get("default"):
            arguments.setdefault("chat_template", source)
            dialect = dialect if plain else self._compile(source).dialect
        elif arguments.get("continue_final_message"):
            raise TokenError("unsupported", "this model's code has no way to continue the final message")
        return code.render(binding.code, prepare(messages, dialect), arguments, binding.family == "kimi")

    def _template(self, asked: Any, has_tools: bool) -> _Template:
        templates = self._binding.templates
        if asked is not None:
            if not isinstance(asked, str) or ("{" not in asked and asked not in templates):
                known = ", ".join(templates) or "none"
                raise TokenError("no_template", f"chat_template is neither Jinja nor a template's name ({known})")
            return self._compile(templates.get(asked, asked))
        if self._binding.renders_in_python:
            raise self._needs_code("chats")
        source = (has_tools and templates.get("tool_use")) or templates.get("default")
        if not source:
            raise TokenError(
                "no_template",
                f"{self._binding.name} has no default chat template; pass --chat-template FILE, "
                "use the tokenizer of the chat model, or report the server's counts with --counts server",
            )
        return self._compile(source)

    def _needs_code(self, what: str) -> TokenError:
        return TokenError(
            "needs_model_code",
            f"{self._binding.name} renders {what} in its own Python code; "
            "pass --trust-remote-code, with that code beside the tokenizer's files",
        )


def _arguments(body: Mapping[str, Any], passed: frozenset[str]) -> dict[str, Any]:
    if passed.isdisjoint(body) and "chat_template_kwargs" not in body:
        return {"add_generation_prompt": True}
    arguments = {key: body[key] for key in passed if body.get(key) not in (None, [], "")}
    extra = body.get("chat_template_kwargs") or {}
    if not isinstance(extra, dict) or not isinstance(arguments.get("tools", []), list):
        raise TokenError("invalid_input", "tools must be a list, and chat_template_kwargs an object")
    arguments |= extra
    check_depth(arguments)
    continues = bool(arguments.get("continue_final_message"))
    if arguments.setdefault("add_generation_prompt", not continues) and continues:
        raise TokenError("invalid_input", "add_generation_prompt and continue_final_message exclude each other")
    return arguments


def _continued(template: _Template, messages: list[Message], arguments: dict[str, Any]) -> str:
    """Render up to the end of the last message's text, without what the template closes it with."""
    content, mark = messages[-1]["content"] or "", f"{_END} "
    if isinstance(content, list):
        content = [*content[:-1], {"type": "text", "text": content[-1]["text"] + mark}]
    else:
        content += mark
    text, found, rest = template.render([*messages[:-1], {**messages[-1], "content": content}], arguments).rpartition(
        _END
    )
    if not found:
        raise TokenError("template_error", "the chat template drops the final message, so it cannot be continued")
    # A template that trimmed the mark's space would have trimmed the message's own.
    return text if rest.startswith(" ") else text.rstrip()
