"""What llama.cpp finds out about a template by rendering samples, in `jinja/caps.cpp` and `chat-diff-analyzer.cpp`."""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from shards.chat.messages import Message, tool_call
from shards.chat.servers.llama_cpp_jinja import LlamaCppJinja
from shards.errors import TokenError
from shards.text import Json


class _Handler(NamedTuple):
    """llama.cpp has code of its own for a template that has all of these `words`, and not the `unless`."""

    words: list[str]
    # What it writes to continue an assistant message: before its reasoning, and between that and its text.
    start: str
    end: str = "</think>"
    unless: str | None = None


# In the order that they are tried.
_HANDLERS = {
    "ministral": _Handler(["[SYSTEM_PROMPT]", "[TOOL_CALLS]", "[ARGS]"], "[THINK]", "[/THINK]", "[CALL_ID]"),
    "gpt-oss": _Handler(
        ["<|channel|>"],
        "<|start|>assistant<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
    "functionary": _Handler(
        [">>>all", ">>>${recipient}"], "<|start_header_id|>assistant<|end_header_id|>\n\n>>>all\n", ""
    ),
    "kimi-k2": _Handler(
        ["<|tool_calls_section_begin|>", "<|tool_call_begin|>"], "<|im_assistant|>assistant<|im_middle|><think>"
    ),
    "lfm2": _Handler(["<|tool_list_start|>", "<|tool_list_end|>"], "<|im_start|>assistant\n<think>"),
    "lfm2.5": _Handler(["List of tools: ["], "<|im_start|>assistant\n<think>", unless="<|tool_list_start|>"),
    "gigachat": _Handler(["<|role_sep|>", "<|message_sep|>"], "assistant<|role_sep|>\n", "", "<|function_call|>"),
    "deepseek-v3.2": _Handler(["dsml_token", "function_calls", "DSML"], "<｜Assistant｜><think>"),
    "gemma-4": _Handler(["'<|tool_call>call:'", "{#- OpenAI Chat Completions:"], "<|channel>thought\n", "<channel|>"),
    "early-gemma-4": _Handler(["'<|tool_call>call:'"], "<|channel>thought\n", "<channel|>"),
}
# It switches off these checks in gpt-oss's and Ministral's templates.
_CHECKS = (
    '"<|channel|>analysis<|message|>" in message.content or "<|channel|>final<|message|>" in message.content',
    "(message['content'] is none or message['content'] == '' or message['content']|length == 0) and "
    "(message['tool_calls'] is not defined or message['tool_calls'] is none or message['tool_calls']|length == 0)",
)
_TAG = r"(?:<[^>]*>|\[[^\]]*\])"
_MARK = "TOKENLANEMARK"
_USER = {"role": "user", "content": "Hello, is anyone here?"}  # as long as its own, since it compares 64 characters
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "find", "description": "Find", "parameters": _SCHEMA}}]


class _Text(str):
    """Notes whether a template takes it for a list. llama.cpp cannot loop over a text."""

    listed = False

    def __iter__(self) -> Iterator[str]:
        self.listed = True
        raise TypeError("a text is not a list")

    def __getitem__(self, index: Any) -> str:
        self.listed |= isinstance(index, int)
        return super().__getitem__(index)


class _Object(Json):
    """Notes which of its keys a template reads."""

    read: frozenset[str] = frozenset()

    def __getitem__(self, key: str) -> Any:
        self.read |= {key}
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def items(self) -> Any:
        self.read |= set(self)
        return super().items()


def _calling(arguments: Any, **fields: Any) -> Message:
    return {"role": "assistant", "tool_calls": [tool_call("call00001", "find", arguments)], **fields}


class ProbedTemplate:
    def __init__(self, engine: LlamaCppJinja, source: str) -> None:
        for check in _CHECKS:
            source = source.replace(f"{{%- if {check} %}}", "{%- if false %}")
        self.render = engine.load(source)
        self.source = source
        self.handler = ""
        for name, handler in _HANDLERS.items():
            ruled_out = handler.unless and handler.unless in source
            if all(word in source for word in handler.words) and not ruled_out:
                self.handler = name
                break
        text = _Text("Hello")
        system = _Object(role="system", content="Be brief")
        self.takes_text = self._sample([{"role": "user", "content": text}], tools=[None]) is not None
        self.takes_parts = text.listed
        self._sample([system, _USER], tools=[])
        self.takes_system = "content" in system.read

    def _sample(self, messages: list[Message], **variables: Any) -> str | None:
        try:
            return self.render(
                {"messages": messages, "bos_token": "", "eos_token": "", "add_generation_prompt": True} | variables
            )
        except TokenError as error:
            if error.code == "template_limit":
                raise
            return None

    @functools.cached_property
    def takes_objects(self) -> bool:
        """Tell whether a call's arguments are parsed for it."""
        arguments = _Object(key="value")
        result = {"role": "tool", "content": "Found", "tool_call_id": "call00001"}
        chat = [_USER, _calling(arguments, content=""), result, {"role": "assistant", "content": "Done"}, _USER]
        return self._sample(chat, tools=_TOOLS) is not None and "key" in arguments.read

    @functools.cached_property
    def thinks(self) -> bool:
        """The default of `enable_thinking`."""
        if self.handler:
            return all(self.tags)
        return "enable_thinking" in self.source and any(self.tags)

    @functools.cached_property
    def tags(self) -> tuple[str, str]:
        """What it takes to stand before and after reasoning."""
        if self.handler:
            handler = _HANDLERS[self.handler]
            return handler.start, handler.end
        if "Write your thoughts between <think></think> and write your response between" in self.source:
            return "<think>", "</think>"  # Granite 3.3
        reply = {"role": "assistant", "content": "Done", "reasoning_content": _MARK}
        whole = functools.partial(self._sample, add_generation_prompt=False, enable_thinking=True)
        start, end = _around(whole([_USER, reply]) or "", r"(\s*")
        off, on = (self._sample([_USER], enable_thinking=switch) for switch in (False, True))
        if off and on:
            start, end = _by_switch(off, on, start, end)
        if _MARK not in (whole([_USER, reply], tools=_TOOLS) or _MARK):
            calling = _calling({"key": "value"}, content=None, reasoning_content=_MARK)
            text = whole([_USER, calling], tools=_TOOLS) or ""
            if _MARK in text:
                before, end = _around(text, r"\s*(")
                start = before or start
        cuts_old_reasoning = "content.split('</think>')" in self.source and "reasoning_content" not in self.source
        if not (start or end) and cuts_old_reasoning and "<SPECIAL_12>" not in self.source:
            return "<think>", "</think>"
        return start, end


def _around(text: str, gap: str) -> tuple[str, str]:
    """Return the tags on each side of the mark. `gap` says whether the spaces after the mark go with the second."""
    if found := re.search(rf"({_TAG}\s*){_MARK}{gap}{_TAG}\s*)", text):
        return found[1], found[2]
    found = re.search(rf"{_MARK}\s*({_TAG}\s*)", text)
    return "", found[1] if found else ""


def _by_switch(off: str, on: str, start: str, end: str) -> tuple[str, str]:
    """Fill in the tags from what `enable_thinking` changes at the end of a prompt."""
    if on.startswith(off):
        opening = on.removeprefix(off)
        return (opening if opening.strip() and not start else start), end
    if off.startswith(on):
        closing = off.removeprefix(on)
        if end or not closing.strip():
            return start, end
        pair = re.search(rf"({_TAG})\s*({_TAG})\Z", off)
        return pair[1] if pair and pair[2] == closing.strip() else start, closing
    for short, long in ((on, off), (off, on)):
        _, found, rest = long.rpartition(short[-64:])
        pair = re.fullmatch(rf"\s*({_TAG})\s*({_TAG})\s*", rest)
        if found and pair:
            return start or pair[1], end or pair[2]
    return start, end
