"""SGLang 1.0.1, with its default flags and a tool parser. Its own rules start in `entrypoints/`'s `serving_chat.py`."""

import functools

from shards.chat import bodies
from shards.chat.bodies import Body
from shards.chat.encoders import deepseek
from shards.chat.messages import Message, checked, is_plain, one_system, parsed, picked, text_parts, texts, with_role
from shards.chat.servers.default import NOTES, Rules, template_arguments
from shards.chat.template import Template
from shards.errors import TokenError
from shards.inputs import Prompt, check_depth, of_ids
from shards.text import Json
from shards.tokenizers.loading import Loading

_MEDIA_WORDS = ("image", "audio", "video", "vision")  # a template that has one anywhere is given lists of parts
_KIMI_STUB = 3  # the tokens that open Kimi K3's reply, which `prompt_tokens` leaves out


class Sglang(Rules):
    name = "sglang"
    loading = Loading(auto_tokenizer=True, repairs=True)

    def completion(self, text: str, body: Body) -> Prompt:
        return Prompt([(text, not self.binding.mistral_file)], self.binding.framing)

    def chat(self, body: Body) -> Prompt:
        if body.get("input_ids") is not None:
            return of_ids(body["input_ids"])
        model = self.model
        messages = body["messages"]
        arguments = _arguments(body)
        encoder = self.encoder
        template = None if encoder else model.template(body.get("chat_template") or None, "tools" in arguments)
        if not is_plain(messages):
            lists = _takes_lists(template) if template else encoder in (None, "mistral")
            messages = [_message(message, lists, not model.only_code) for message in checked(messages)]
        last = messages[-1]
        started = ""
        if last["role"] == "assistant" and isinstance(last["content"], str):
            if body.get("continue_final_message"):
                messages = messages[:-1]
                started = last["content"]
            elif "reasoning_content" not in last and not model.only_code:
                messages = [*messages[:-1], {"role": "user", "content": last["content"]}]
        if template:
            prompt = self._by_template(template, messages, arguments)
        else:
            prompt = self._by_encoder(encoder, messages, arguments, body)
        if started:
            prompt.segments.append((started, encoder != "mistral"))
            prompt.tokens += max(self.binding.leading - 1, 0) + self.binding.trailing
        if model.encoder in ("other", "deepseek-v4"):
            prompt.notes += self.estimate("this model")
        return prompt

    @functools.cached_property
    def encoder(self) -> str | None:
        encoder = self.model.encoder
        has_template = bool(self.binding.templates)
        return None if encoder in ("harmony", "other") or (encoder == "deepseek-v3.2" and has_template) else encoder

    def _by_template(self, template: Template, messages: list[Message], arguments: Json) -> Prompt:
        if arguments.get("reasoning_effort") == "low" and "truncate_history_thinking" in template.source:
            arguments.setdefault("low_effort", True)  # Nemotron's name for it
        try:
            return self.model.render(template, messages, arguments)
        except TokenError as error:
            if error.code != "template_error" or "tools" not in arguments:
                raise
        arguments["tools"] = [tool["function"] for tool in arguments["tools"]]
        return self.model.render(template, messages, arguments)

    def _by_encoder(self, encoder: str | None, messages: list[Message], arguments: Json, body: Body) -> Prompt:
        model = self.model
        thinking = bool(arguments.get("thinking"))
        if encoder == "mistral":
            kept = [it for it in messages if it["role"] != "assistant" or "tool_calls" in it or _has_words(it)]
            return model.mistral.render(kept, arguments | {"response_format": body.get("response_format")})
        if encoder == "deepseek-v4":
            return model.prompt(deepseek.v4(messages, arguments | {"thinking": thinking, "enable_thinking": False}))
        if encoder:
            lead, *rest = messages if messages[0]["role"] == "system" else [{"role": "system"}, *messages]
            lead = lead | {"tools": list(map(_tool, body["tools"]))} if "tools" in arguments else lead
            text = deepseek.v32([lead, *rest], thinking, True, opens=messages[-1]["role"] != "assistant")
            return Prompt([(text, True)], self.binding.framing)
        arguments |= {"tools": body.get("tools") or None, "response_format": body.get("response_format")}
        if self.binding.family == "kimi":
            arguments.pop("enable_thinking", None)  # nothing translates it to the name that the model's code reads
        if body.get("tool_choice") in ("required", "none"):
            arguments["tool_choice"] = body["tool_choice"]
        messages = [it | {"role": "system"} if it["role"] == "developer" else it for it in messages]
        prompt = model.render(None, messages, arguments)
        if self.binding.family == "kimi":
            prompt.tokens -= _KIMI_STUB
        return prompt

    def _keeps_later_system(self) -> bool:
        template = None if self.encoder else self.model.template(None, False)
        return bool(template.shows_later_system) if template else self.model.only_code

    def from_responses(self, body: Body) -> Body:
        chat = bodies.from_responses(body, lambda texts, summaries: "\n".join(summaries or texts) or None)
        for message in chat["messages"]:
            if message["role"] == "tool":
                message["content"] = "".join(texts(message["content"]))
            elif message["role"] == "developer":
                first, *rest = texts(message["content"]) or [""]
                labelled = [f"Developer instructions:\n{first}", *rest]
                content = labelled[0] if isinstance(message["content"], str) else labelled
                message |= {"role": "system", "content": content}
        messages = bodies.joined(chat["messages"], lambda last, new: True)
        systems = with_role(messages, "system")
        if systems and not self._keeps_later_system():
            for message in systems:
                message["content"] = "\n\n".join(texts(message["content"]))
            messages = one_system(messages)
        defaults = {"name": None, "description": None, "parameters": None, "strict": False}
        for tool in chat["tools"]:
            tool["function"] = defaults | tool["function"]
        if self.model.encoder == "harmony":
            chat[NOTES] = self.estimate("gpt-oss's Responses requests")
        return chat | {"messages": messages, "tool_choice": bodies.tool_choice(body)}

    def from_messages(self, body: Body) -> Body:
        """Without a reasoning parser, it leaves out thinking blocks and does not read `thinking`."""
        skipped = () if self.encoder == "deepseek-v3.2" or self.model.only_code else ("thinking",)
        chat = bodies.from_messages(body, lambda blocks: "\n".join(filter(None, blocks)), skipped, in_order=True)
        bodies.write_arguments(chat["messages"])
        for message in chat["messages"]:
            content = message.get("content")
            if isinstance(content, list) and len(content) == 1:
                message["content"] = texts(content)[0]
        if with_role(body["messages"], "system") and not self._keeps_later_system():
            chat[NOTES] = self.estimate("a system message among a Messages request's turns")
        chat["tools"] = [
            {**tool, "function": {**tool["function"], "strict": tool["function"].get("strict", False)}}
            for tool in chat["tools"]
        ]
        effort = (body.get("output_config") or {}).get("effort")
        chat["chat_template_kwargs"] = effort and {"reasoning_effort": "max" if effort == "xhigh" else effort}
        return chat | {"tool_choice": bodies.tool_choice(body)}


def _takes_lists(template: Template) -> bool:
    return template.loops.by_name or any(word in template.source for word in _MEDIA_WORDS)


def _has_words(message: Message) -> bool:
    return any(text.strip() for text in texts(message["content"]))


def _arguments(body: Body) -> Json:
    arguments = template_arguments(body)
    effort = body.get("reasoning_effort")
    thinking = None
    reasoning = body.get("reasoning")
    if isinstance(reasoning, dict):
        effort = reasoning.get("effort") or reasoning.get("reasoning_effort") or effort
        if reasoning.get("enabled", reasoning.get("enable")):
            thinking = True
    switch = body.get("thinking")
    if isinstance(switch, dict):
        effort = switch.get("effort") or effort
        thinking = True
    if effort is not None:
        effort = "none" if effort == "off" else effort
        thinking = effort != "none"
        if arguments.get("reasoning_effort") is None:
            arguments["reasoning_effort"] = effort
    if isinstance(switch, dict) and switch.get("type"):
        thinking = switch["type"] != "disabled"
    if thinking is not None:
        arguments = {"thinking": thinking, "enable_thinking": thinking} | arguments
    choice = body.get("tool_choice")
    if body.get("tools") and choice != "none":
        named = choice["function"]["name"] if isinstance(choice, dict) else None
        arguments["tools"] = [_tool(tool) for tool in body["tools"] if named in (None, tool["function"]["name"])]
    check_depth(arguments)
    return arguments | {"add_generation_prompt": True}


def _tool(tool: Body) -> Body:
    given = bodies.function_of(tool)
    kept = ["description", "name", "parameters"]
    if given.get("strict") is not None:
        kept.append("strict")
    function = {key: given.get(key) for key in (*given, *kept) if key in kept}
    return {"type": tool.get("type", "function"), "function": function}


def _message(given: Message, lists: bool, parse: bool) -> Message:
    role = given["role"].lower()
    content = given.get("content", "")
    if isinstance(content, list):
        content = text_parts(content) if lists and (role != "tool" or not parse) else " ".join(texts(content))
    message = {"role": role, "content": content}
    if role == "user":
        return message
    if role == "assistant" and "reasoning" in given:
        given.setdefault("reasoning_content", given["reasoning"])
    message |= picked(given, "tool_call_id", "name", "phase", "reasoning_content")
    if "tool_calls" in given:
        message["tool_calls"] = [_call(call, parse) for call in given["tool_calls"]]
    if "tools" in given:
        message["tools"] = list(map(_tool, given["tools"]))
    return message


def _call(call: Body, parse: bool) -> Body:
    name = call["function"]["name"]
    arguments = call["function"].get("arguments")
    function = {"name": name, "arguments": parsed(arguments) if parse else arguments}
    return {"id": call.get("id"), "index": call.get("index"), "type": "function", "function": function}
