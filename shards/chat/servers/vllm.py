"""vLLM 0.35.0, with its default flags and a tool parser. Its own rules are in `renderers/` and `entrypoints/`."""

import functools
import re

from shards.chat import bodies
from shards.chat.bodies import Body
from shards.chat.encoders import deepseek, mistral
from shards.chat.messages import (
    Message,
    checked,
    is_plain,
    parsed,
    picked,
    text_parts,
    texts,
    with_role,
    with_thinking,
    without_developers,
    without_role,
)
from shards.chat.servers.default import NOTES, Rules, template_arguments
from shards.errors import TokenError
from shards.inputs import DROPPED, Note, Prompt, check_depth
from shards.text import Json
from shards.tokenizers.loading import Loading

_BILLING = "x-anthropic-billing-header"  # Claude Code's, which changes with each request
_BILLING_LINE = re.compile(rf"\A{_BILLING}.*\n?")
_NAME_FIRST = "tokenlane_name_first"  # marks a call of a Responses body, whose keys validation does not reorder
_CHAT_ONLY = ("stream_options", "max_completion_tokens", "reasoning_effort", "response_format", "ignore_eos", "stop")


class Vllm(Rules):
    name = "vllm"
    loading = Loading(auto_tokenizer=True, mistral_beside_weights=True)

    @functools.cached_property
    def encoder(self) -> str | None:
        return None if self.model.encoder == "other" else self.model.encoder

    def completions(self, body: Body) -> list[Prompt]:
        prompts = super().completions(body)
        for prompt in prompts:
            prompt.limit = _limit(body)
        return prompts

    def completion(self, text: str, body: Body) -> Prompt:
        if body.get("suffix") is not None and self.encoder == "deepseek-v4":
            text = f"<｜fim▁begin｜>{text}<｜fim▁hole｜>{body['suffix']}<｜fim▁end｜>"
        added = self.binding.framing if body.get("add_special_tokens", True) else 0
        return Prompt([(text, not self.binding.mistral_file)], added)

    def chat(self, body: Body) -> Prompt:
        model = self.model
        encoder = self.encoder
        arguments = _arguments(body)
        plain = is_plain(body["messages"])
        messages = body["messages"] if plain else checked(body["messages"])
        if encoder == "harmony":  # never truncated
            return model.harmony.render(messages, {**arguments, "reasoning_effort": body.get("reasoning_effort")})
        added = self.binding.framing if body.get("add_special_tokens") else 0
        if encoder == "mistral":
            arguments["response_format"] = body.get("response_format")
            prompt = model.mistral.render(mistral.with_short_ids(messages), arguments)
        elif encoder and not model.only_code:
            messages = [_message(message, encoder == "deepseek-v4") for message in messages]
            prompt = model.prompt(deepseek.encode(encoder, messages, arguments))
            prompt.tokens += added
        elif template := model.template(body.get("chat_template") or None, "tools" in arguments):
            if not plain or template.loops.traced or any(it["content"].startswith(_BILLING) for it in messages):
                messages = [_message(message, template.loops.traced) for message in messages]
            if not template.names_developer:
                messages = without_developers(messages)
            prompt = model.render(template, messages, arguments)
            prompt.tokens += added
        else:
            arguments["response_format"] = body.get("response_format")
            if "tools" in arguments and body.get("tool_choice") not in (None, "auto"):
                arguments["tool_choice"] = body["tool_choice"]
            prompt = model.render(None, [_message(it, True, ()) for it in messages], arguments)
        prompt.limit = _limit(body)
        if model.encoder == "other":
            prompt.notes += self.estimate("this model")
        return prompt

    def from_responses(self, body: Body) -> Body:
        if self.model.encoder == "harmony":  # where each item stays a turn
            return bodies.from_responses(body, lambda texts, _: "\n".join(texts) or None)
        chat = bodies.from_responses(body, lambda texts, summaries: next(iter(texts + summaries), None))
        for message in chat["messages"]:
            for call in message.get("tool_calls", ()):
                call[_NAME_FIRST] = True
            if message["role"] == "assistant" and isinstance(message.get("content"), list):
                message["content"], *rest = texts(message["content"]) or [""]
                if any(rest):
                    chat[NOTES] = (Note(DROPPED, "vllm keeps only the first text part of an assistant message"),)
        chat["messages"] = bodies.joined(
            chat["messages"], lambda last, new: "tool_calls" in new or last.keys() & new.keys() == {"role"}
        )
        last = body["input"][-1] if isinstance(body.get("input"), list) and body["input"] else {}
        unfinished = last.get("status") in ("in_progress", "incomplete")
        chat["continue_final_message"] = unfinished and last.get("type", "message") in ("message", "reasoning")
        return chat | {"add_special_tokens": True, "tool_choice": bodies.tool_choice(body)}

    def is_messages(self, body: Body) -> bool:
        """Only its Messages API reads `thinking` and `output_config`."""
        steers = isinstance(body.get("thinking") or body.get("output_config"), dict)
        return super().is_messages(body) or (steers and "max_tokens" in body and body.keys().isdisjoint(_CHAT_ONLY))

    def from_messages(self, body: Body) -> Body:
        def system(blocks: list[str]) -> str:
            return "".join(block for block in blocks if not block.startswith(_BILLING))

        chat = bodies.from_messages(body, system, ("redacted_thinking",))
        messages = chat["messages"]
        bodies.write_arguments(messages)
        for message in messages:
            found = texts(message.get("content"))
            if message["role"] == "system":
                message["content"] = system(found)
            elif message["role"] == "tool":
                message["content"] = "\n".join(found)
            elif isinstance(message.get("content"), list):
                message["content"] = text_parts(list(filter(None, found))) or None
        messages = [it for it in messages if it["role"] != "user" or it.get("content") is not None]
        if with_role(messages[1:], "system") and not self._keeps_later_system():
            lead = "".join(it["content"] for it in with_role(messages, "system"))
            messages = [{"role": "system", "content": lead}, *without_role(messages, "system")]
        is_off = (body.get("thinking") or {}).get("type") in ("disabled", "between_tools")
        effort = self._least_effort if is_off else (body.get("output_config") or {}).get("effort")
        return chat | {"messages": messages, "reasoning_effort": effort, "tool_choice": bodies.tool_choice(body)}

    def _keeps_later_system(self) -> bool:
        template = None if self.model.encoder else self.model.template(None, False)
        return template.shows_later_system is not None if template else self.model.only_code

    @functools.cached_property
    def _least_effort(self) -> str:
        """`none`, unless the model refuses that or renders it as it does some other effort."""

        def rendered(effort: str) -> Prompt | None:
            try:
                return self.chat({"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": effort})
            except TokenError:
                return None

        others = [None, *map(rendered, ("low", "medium", "high", "xhigh", "max"))]
        return "low" if rendered("none") in others else "none"


def _limit(body: Body) -> int | None:
    """A negative limit is the model's length, which the prompt is taken to fit."""
    limit = body.get("truncate_prompt_tokens")
    return limit if type(limit) is int and limit >= 0 else None


def _arguments(body: Body) -> Json:
    given = template_arguments(body)
    continues = bool(body.get("continue_final_message"))
    arguments = {name: value for name, value in given.items() if value not in (None, "auto")}
    effort = body.get("reasoning_effort")
    if effort is not None:
        arguments["reasoning_effort"] = effort
        if "enable_thinking" not in given:
            arguments["enable_thinking"] = effort != "none"
    if body.get("tools"):
        arguments.setdefault("tools", list(map(_tool, body["tools"])))
    if body.get("documents") is not None:
        arguments["documents"] = body["documents"]
    check_depth(arguments)
    opens = body.get("add_generation_prompt", True) and not continues
    return arguments | {"add_generation_prompt": opens, "continue_final_message": continues}


def _tool(tool: Body) -> Body:
    given = bodies.function_of(tool)
    function = {"name": given["name"], "description": given.get("description"), "parameters": given.get("parameters")}
    if given.get("strict") is not None:
        function["strict"] = given["strict"]
    return {"type": "function", "function": function}


def _message(given: Message, lists: bool, always_text: tuple[str, ...] = ("tool",)) -> Message:
    role = given["role"]
    found = texts(given.get("content") or given.get("refusal") or given.get("content"))
    if role == "system":
        found = [_BILLING_LINE.sub("", text) for text in found if not _BILLING_LINE.fullmatch(text)]
    message = {"role": role, "content": text_parts(found) if lists and role not in always_text else "\n".join(found)}
    if role == "assistant":
        if calls := given.get("tool_calls"):
            message["tool_calls"] = list(map(_call, calls))
        reasoning = given.get("reasoning", given.get("reasoning_content"))
        if reasoning is not None:
            message = with_thinking(message | {"reasoning": reasoning})
    elif role == "tool":
        message |= picked(given, "tool_call_id")
    message |= picked(given, "name", "task")
    return message | {"tools": given.get("tools")} if role == "developer" else message


def _call(call: Body) -> Body:
    arguments = parsed(call["function"].get("arguments"))
    function = {"arguments": arguments if isinstance(arguments, dict) else {}, "name": call["function"]["name"]}
    function = dict(reversed(function.items())) if _NAME_FIRST in call else function
    return {"id": call.get("id"), "function": function, "type": "function"}
