"""The ways in which one model can render a chat: its templates, its own code, or its maker's encoder."""

import datetime
import functools
import json
from typing import Any

from shards.chat.encoders import code
from shards.chat.encoders.harmony import Harmony
from shards.chat.encoders.mistral import Mistral
from shards.chat.messages import Message
from shards.chat.sandbox import Sandbox, failed
from shards.chat.template import Template
from shards.errors import TokenError
from shards.inputs import Prompt
from shards.text import Json
from shards.tokenizers import kimi_cuts
from shards.tokenizers.binding import Binding
from shards.tokenizers.vocabulary import finder

# By how the architecture in config.json begins. `other` is for those that servers render in code that Tokenlane lacks.
_ENCODERS = {
    "DeepseekV41": "other",
    "DeepseekV4": "deepseek-v4",
    "DeepseekV32": "deepseek-v3.2",
    "GptOss": "harmony",
    "Inkling": "other",
    "HYV4VL": "other",
    "Ergo": "other",
    "Qwen4Moe": "other",
    "Alpamayo2Super": "other",
    "MoonshotKimia": "other",
    "Ernie5_5": "other",
}


def _encoder(binding: Binding) -> str | None:
    if binding.mistral_file:
        return "mistral"
    if binding.model_type == "gpt_oss":
        return "harmony"
    for start, name in _ENCODERS.items():
        if binding.architecture.startswith(start):
            return name
    if binding.architecture.startswith("DeepseekV3") and not binding.templates:
        return "deepseek-v3.2"
    if binding.architecture and binding.family != "gguf":
        return None
    # With no config.json, the tokens that only an encoder writes give it away.
    added = binding.vocabulary.added.keys()
    if {"<|channel|>", "<|constrain|>", "<|call|>"} <= added:
        return "harmony"
    if "｜DSML｜" in added and not binding.templates:
        return "deepseek-v4" if "<｜latest_reminder｜>" in added else "deepseek-v3.2"
    return None


class Model:
    def __init__(self, binding: Binding, date: datetime.date, own_template: bool) -> None:
        """`own_template` says that the user named one, which then replaces an encoder too."""
        self.binding = binding
        self.date = date
        self.encoder = None if own_template else _encoder(binding)
        self.harmony = Harmony(binding.vocabulary, date)
        self.mistral = Mistral(binding.mistral_file or "")
        self.compile = functools.lru_cache(32)(functools.partial(Template, Sandbox(date), binding.variables))

    def template(self, asked: Any, has_tools: bool) -> Template | None:
        """`asked` is the request's `chat_template`. There is none if the model has `only_code`."""
        if self.only_code:
            return None
        templates = self.binding.templates
        if asked is not None:
            if not isinstance(asked, str) or ("{" not in asked and asked not in templates):
                known = ", ".join(templates) or "none"
                raise TokenError("no_template", f"chat_template is neither Jinja nor a template's name ({known})")
            return self.compile(templates.get(asked, asked))
        if self.binding.renders_in_python and self.binding.code is None:
            raise self._needs_code("chats")
        source = (has_tools and templates.get("tool_use")) or templates.get("default")
        if not source:
            raise TokenError(
                "no_template",
                f"{self.binding.name} has no default chat template; pass --chat-template FILE, "
                "use the tokenizer of the chat model, or report the server's counts with --counts server",
            )
        return self.compile(source)

    @property
    def only_code(self) -> bool:
        """Tell whether the model's code runs and has no template, as for Kimi K3."""
        return self.binding.code is not None and not self.binding.templates

    def render(
        self, template: Template | None, messages: list[Message], arguments: Json, verbatim: bool = False
    ) -> Prompt:
        """Do what the model's `apply_chat_template` does. Only its own code can do without a template.

        Unless `verbatim`, arguments are passed under the names that the model's code has for them.
        """
        binding = self.binding
        if binding.code is not None or template is None:
            if template:
                arguments = {**arguments, "chat_template": template.source}
            elif arguments.get("continue_final_message"):
                raise TokenError("unsupported", "this model's code has no way to continue the final message")
            try:
                rendered = code.render(binding.code, messages, arguments, binding.family == "kimi", verbatim)
            except Exception as error:
                raise failed(error) from None
            return self.prompt(rendered) if isinstance(rendered, str) else rendered
        if binding.family == "kimi" and arguments.get("tools"):
            if "tools_ts_str" in template.source and "tools_ts_str" not in arguments:
                raise self._needs_code("tools")
            arguments = {**arguments, "tools": json.loads(json.dumps(arguments["tools"], sort_keys=True))}
        return self.prompt(template.render(messages, arguments))

    def verbatim(self, messages: list[Message], arguments: Json) -> Prompt:
        arguments = dict(arguments)
        template = self.template(arguments.pop("chat_template", None), arguments.get("tools") is not None)
        return self.render(template, messages, arguments, verbatim=self.only_code)

    def prompt(self, text: str) -> Prompt:
        # Kimi's cuts start afresh after each named token, which matters only to a text that would be cut.
        if self.binding.named and len(kimi_cuts.cut(text)) > 1:
            return Prompt([(part, True) for part in finder(self.binding.named).split(text)])
        return Prompt([(text, True)])

    def _needs_code(self, what: str) -> TokenError:
        way = "pass --trust-remote-code, with that code beside the tokenizer's files"
        return TokenError(
            "needs_model_code",
            f"{self.binding.name} renders {what} in its own Python code; {self.binding.code_error or way}",
        )
