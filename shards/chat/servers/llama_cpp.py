"""llama.cpp's server, b9222, with its default flags. Its own rules are in `common/chat.cpp` and `tools/server/`."""

import functools
import operator
import os
import re
from collections.abc import Callable
from itertools import dropwhile, groupby
from typing import Any
from unicodedata import is_normalized

from shards.chat import bodies
from shards.chat.bodies import Body
from shards.chat.messages import Message, as_json, checked, is_plain, parsed, text_parts, texts, with_role, without_role
from shards.chat.servers.default import Rules, template_arguments
from shards.chat.servers.llama_cpp_jinja import LlamaCppJinja
from shards.chat.servers.llama_cpp_template import ProbedTemplate
from shards.inputs import DROPPED, Note, Prompt, check_depth, checked_ids
from shards.text import Json
from shards.tokenizers.pieces import SentencePieces
from shards.tokenizers.vocabulary import NFC

_CHATML = (  # for a file with no template
    "{% for it in messages %}{{ '<|im_start|>' + it.role + '\\n' + it.content + '<|im_end|>\\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
_STAMP = re.compile(r"\A(x-anthropic-billing-header:.*?cch=).{5};")  # Claude Code's, which changes with each request
_FIRST_ONLY = Note(DROPPED, "llama.cpp runs every prompt of a list, but its usage counts only the first")


class LlamaCpp(Rules):
    name = "llama.cpp"

    @functools.cached_property
    def _probed(self) -> Callable[[str], ProbedTemplate]:
        return functools.cache(functools.partial(ProbedTemplate, LlamaCppJinja(self.model.date)))

    @functools.cached_property
    def _variables(self) -> Json:
        date = self.model.date
        tokens = {name: self.binding.variables.get(name, "") for name in ("bos_token", "eos_token")}
        return tokens | {"datetime": f"{date:%b %d %Y}", "date_string": f"{date:%d %b %Y}"}

    def completions(self, body: Body) -> list[Prompt]:
        given = body["prompt"]
        several = given if isinstance(given, list) and given and int not in map(type, given) else [given]
        prompts = [self._mixed(prompt if isinstance(prompt, list) else [prompt]) for prompt in several]
        if len(prompts) == 1:
            return prompts
        if body.get("stream"):  # each prompt then has a usage of its own
            for prompt in prompts:
                prompt.notes += self.estimate("a streamed list of prompts")
            return prompts
        prompts[0].notes += (_FIRST_ONLY,)
        return prompts[:1]

    def _mixed(self, items: list[Any]) -> Prompt:
        """A prompt may mix ids and texts. It gets a BOS if it starts with a text."""
        binding = self.binding
        prompt = Prompt([])
        for is_text, some in groupby(items, lambda item: isinstance(item, str)):
            if is_text:
                prompt.segments += [(text, True) for text in some]
            else:
                prompt.add_ids(checked_ids(list(some)))
        if items and isinstance(items[0], str):
            prompt.tokens += binding.framing
        # A GGUF file says whether to add one. DeepSeek's do, though its tokenizer.json does not.
        may_add_bos = not binding.leading and "bos_token" in binding.templates.get("default", "")
        if prompt.segments and may_add_bos and binding.family != "gguf":
            prompt.notes += self.estimate("a completion's BOS, without the GGUF file,")
            return prompt
        return self._as_converted(prompt)

    def _as_converted(self, prompt: Prompt) -> Prompt:
        """llama.cpp normalizes no text, and gives a SentencePiece model a space after each special token."""
        vocabulary = self.binding.vocabulary
        by_library = self.binding.family == "sentencepiece" and isinstance(vocabulary, SentencePieces)
        adds_spaces = by_library or vocabulary.splits_by("Metaspace")
        normalizes = NFC in vocabulary.normalizers
        if any(adds_spaces or (normalizes and not is_normalized("NFC", text)) for text, _ in prompt.segments):
            prompt.notes += self.estimate("this text, without the GGUF file,")
        return prompt

    def chat(self, body: Body) -> Prompt:
        binding = self.binding
        arguments = template_arguments(body)
        if not binding.templates and binding.family != "gguf":  # whoever converts the model chooses its template
            prompt = super().chat(body)
            prompt.notes += self.estimate("a model that publishes no chat template")
            return prompt
        if body.get("tools"):
            arguments.setdefault("tools", [_tool(tool["function"]) for tool in body["tools"]])
        check_depth(arguments)
        default = binding.templates.get("default")
        for_tools = binding.templates.get("tool_use")
        template = self._probed((body.get("tools") and for_tools) or default or for_tools or _CHATML)
        messages = list(body["messages"]) if is_plain(body["messages"]) else checked(body["messages"])
        opens = body.get("add_generation_prompt") is not False
        last = None
        continues = body.get("continue_final_message")
        if messages[-1]["role"] == "assistant" or continues in (True, "content", "reasoning_content"):
            last = messages.pop()
            opens = False
        messages = _prepared(messages, template)
        variables = {"messages": messages, "enable_thinking": template.thinks, **self._variables, **arguments}
        text = self._render(template, variables, opens)
        if last and not any(map(last.get, ("content", "reasoning_content", "tool_calls", "name"))):
            last = None  # with nothing to continue, it does not even open a reply
        if template.handler == "gpt-oss" and not opens:
            text = "<|end|>".join(text.rsplit("<|return|>", 1))
        elif template.handler.endswith("gemma-4") and (opens or last) and text.endswith("<turn|>\n"):
            text += "<|turn>model\n"
        if last:
            text += self._prefill(template, variables, text, last, continues)
        prompt = self.model.prompt(text)
        prompt.tokens += binding.framing
        return self._as_converted(prompt)

    def _render(self, template: ProbedTemplate, variables: Json, opens: bool) -> str:
        """Where the tokenizer adds a BOS or an EOS, the template's own is removed."""
        text = template.render(variables | {"add_generation_prompt": True} if opens else variables)
        text = text.removeprefix(self._variables["bos_token"]) if self.binding.leading else text
        return text.removesuffix(self._variables["eos_token"]) if self.binding.trailing else text

    def _prefill(self, template: ProbedTemplate, variables: Json, before: str, last: Message, asked: Any) -> str:
        """Return the start of a reply that continues `last`. llama.cpp writes it itself, and leaves out its calls."""
        start, end = template.tags
        thought = last.get("reasoning_content", "")
        said = _joined(last.get("content"), "\n\n")
        mid_thought = asked == "reasoning_content" or (asked != "content" and thought and not last.get("content"))
        if template.handler and not end:
            return start + said
        if not template.handler:
            opened = self._render(template, variables, True)
            shared = os.path.commonprefix([before, opened])  # noqa: RUF071
            opening = opened[len(shared) :]
            if not start:
                return opening if mid_thought else opening + said
            start = opening.partition(start)[0] + start
        return f"{start}{thought}" if mid_thought else f"{start}{thought}{end}{said}"

    def from_responses(self, body: Body) -> Body:
        tools = [tool for tool in body.get("tools") or () if tool.get("type") == "function"]  # it skips the others
        chat = bodies.from_responses({**body, "tools": tools}, lambda texts, _: next(iter(texts), None))
        messages: list[Message] = [{"role": "system", "content": ""}] if not body.get("instructions", True) else []
        # How many messages at the start came as plain texts, and stay so.
        as_text = len(chat["messages"]) if isinstance(body.get("input"), str) else bool(body.get("instructions"))
        for place, message in enumerate(chat["messages"]):
            if place >= as_text and message["role"] != "tool" and "content" in message:
                message["content"] = text_parts(message["content"])
            if messages and message["role"] == messages[-1]["role"] == "assistant":
                lists = {key: messages[-1].get(key, []) + message.get(key, []) for key in ("content", "tool_calls")}
                messages[-1] |= message | lists
            else:
                messages.append(message)
        return chat | {"messages": messages}

    def from_messages(self, body: Body) -> Body:
        def system(blocks: list[str]) -> str:
            return "".join(_STAMP.sub(r"\1fffff;", block) for block in blocks)

        chat = bodies.from_messages({**body, "messages": []}, system)
        for message in body["messages"]:
            turns = bodies.from_messages({"messages": [message]}, system, ("redacted_thinking",))["messages"]
            # A message's text goes before its tool results.
            chat["messages"] += [turn for turn in without_role(turns, "tool") if len(turn) > 1]
            chat["messages"] += [it | {"content": "".join(texts(it["content"]))} for it in with_role(turns, "tool")]
        return chat


def _tool(function: Body) -> Body:
    fields = {"description": function.get("description", ""), "parameters": function.get("parameters", {})}
    return {"type": "function", "function": {"name": function["name"], **fields}}


def _joined(content: str | list[Any] | None, glue: str = "\n") -> str:
    """Empty parts at the start get no glue, unless all are empty."""
    parts = texts(content)
    return glue.join(list(dropwhile(operator.not_, parts)) or parts)


def _prepared(given: list[Message], template: ProbedTemplate) -> list[Message]:
    messages = [_message(message, template) for message in given]
    if not template.takes_system and with_role(messages[:1], "system"):
        system, *messages = messages
        if messages:
            messages[0]["content"] = f"{_joined(system['content'])}\n{_joined(messages[0]['content'])}"
    return _with_results(messages) if template.handler == "early-gemma-4" else messages


def _message(given: Message, template: ProbedTemplate) -> Message:
    role = given["role"]
    content = given.get("content") or ""
    if isinstance(content, list):
        content = _joined(content) if template.takes_text and not template.takes_parts else text_parts(content)
    elif template.takes_parts and not template.takes_text:
        content = text_parts(content)
    message = {"role": "system" if role == "developer" and template.handler != "gpt-oss" else role, "content": content}
    message |= {key: given[key] for key in ("reasoning_content", "name", "tool_call_id") if given.get(key)}
    if calls := given.get("tool_calls"):
        message["tool_calls"] = [_call(call, template.takes_objects) for call in calls]
    if template.handler == "gpt-oss" and "reasoning_content" in message:
        message["thinking"] = message["reasoning_content"]
        if "tool_calls" in message:
            del message["content"]
    elif template.handler == "ministral" and message["role"] in ("system", "assistant"):
        thought = message.pop("reasoning_content", None)
        message["content"] = ([{"type": "thinking", "thinking": thought}] if thought else []) + text_parts(content)
    return message


def _call(call: Body, parse: bool) -> Body:
    arguments = call["function"]["arguments"]
    arguments = parsed(arguments) if parse else as_json(arguments, (",", ":"))
    made = {"type": "function", "function": {"name": call["function"]["name"], "arguments": arguments}}
    return made | {"id": call["id"]} if call.get("id") else made


def _with_results(messages: list[Message]) -> list[Message]:
    """Gemma 4's first templates take calls, their results and the answer as one message."""
    turns: list[Message] = []
    for message in messages:
        is_open = bool(turns) and "tool_calls" in turns[-1] and "content" not in turns[-1]
        if is_open and message["role"] == "tool":
            results = turns[-1].setdefault("tool_responses", [])
            response = message["content"]
            call = turns[-1]["tool_calls"][len(results) :]
            name = call[0]["function"]["name"] if call else message.get("tool_call_id", "")
            results.append({"name": name, "response": response and parsed(response)})
        elif "tool_calls" in message:
            turns.append({key: value for key, value in message.items() if key != "content"})
        elif is_open and message["role"] == "assistant" and message["content"]:
            turns[-1]["content"] = message["content"]
        else:
            turns.append(message)
    return turns
