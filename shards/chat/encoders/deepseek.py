"""The prompts of DeepSeek V3.2 and V4, whose maker publishes a script for them and no template.

Messages come with their calls' arguments parsed, and any tools on the message that introduces them.
"""

import json
from itertools import groupby
from typing import Any

from shards.chat.encoders import deepseek_texts as fixed
from shards.chat.messages import Message, as_json, picked, texts, with_role, without_role
from shards.errors import TokenError
from shards.inputs import only_the_server
from shards.text import Json

_BOS = "<｜begin▁of▁sentence｜>"
_EOS = "<｜end▁of▁sentence｜>"
_USER = "<｜User｜>"
_ASSISTANT = "<｜Assistant｜>"
_THINK = {True: "<think>", False: "</think>"}  # how an assistant's turn opens, by whether it reasons
_EFFORTS = {"minimal": "", "low": "", "medium": "", "max": fixed.V4_MAX_EFFORT}


def _text(message: Message) -> str:
    return "\n\n".join(texts(message.get("content")))


def _tools(message: Message, frame: str) -> str:
    schemas = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in message.get("tools") or ())
    return schemas and "\n\n" + frame.replace("{tools}", schemas)


def _calls(message: Message, block: str) -> str:
    invokes = "\n".join(_invoke(call["function"]) for call in message.get("tool_calls") or ())
    return invokes and f"\n\n<｜DSML｜{block}>\n{invokes}\n</｜DSML｜{block}>"


def _invoke(function: Json) -> str:
    parameters = "\n".join(
        f'<｜DSML｜parameter name="{key}" string="{as_json(isinstance(value, str))}">'
        f"{as_json(value)}</｜DSML｜parameter>"
        for key, value in function["arguments"].items()
    )
    return f'<｜DSML｜invoke name="{function["name"]}">\n{parameters}\n</｜DSML｜invoke>'


def _last_question(messages: list[Message]) -> int:
    return max((at for at, message in enumerate(messages) if message["role"] in ("user", "developer")), default=-1)


def _without_old_developers(messages: list[Message]) -> list[Message]:
    last = _last_question(messages)
    return without_role(messages[:last], "developer") + messages[last:]


def _refused(role: str) -> TokenError:
    return TokenError("template_error", f"DeepSeek's format has no place for this message with the role {role!r}")


def v32(messages: list[Message], thinking: bool, forget: bool, opens: bool = True, closes: bool = True) -> str:
    """`forget` drops developer messages before the last question. The last turn `opens` the reply, or `closes`."""
    messages = _without_old_developers(messages) if thinking and forget else messages
    question = _last_question(messages)
    final = len(messages) - 1
    out = [_BOS]
    awaited = 0
    given = 0
    for at, message in enumerate(messages):
        role = message["role"]
        text = _text(message)
        if role == "system":
            out += text, _tools(message, fixed.V32_TOOLS)
        elif role in ("user", "developer"):
            lead = "" if role == "user" else _tools(message, fixed.V32_TOOLS) + "\n\n# The user's message is: "
            out += _USER, lead, text
            if at < final or opens:
                out += _ASSISTANT, _THINK[thinking and at == question]
        elif role == "assistant":
            calls = _calls(message, "function_calls")
            ends = at < final or closes
            awaited = len(message.get("tool_calls") or ())
            given = 0
            if thinking and at > question:
                out += message.get("reasoning_content") or "", "</think>" if ends or text or calls else ""
            out += text, calls, _EOS if ends else ""
            if at == final and opens:
                out += _ASSISTANT, _THINK[thinking]
        elif role == "tool" and given < awaited:
            given += 1
            out += "\n\n<function_results>" if given == 1 else "", f"\n<result>{text}</result>"
            if given == awaited:
                out += "\n</function_results>\n\n", _THINK[thinking and at >= question]
        else:
            raise _refused(role)
    return "".join(out)


def _v4_turns(messages: list[Message]) -> list[Message]:
    """Tool results and user messages in a row are one user turn, with the results in the order of their calls."""
    turns: list[Message] = []
    order: dict[Any, int] = {}
    for is_user, group in groupby(messages, lambda message: message["role"] in ("user", "tool")):
        run = [*map(dict, group)]
        for message in run:
            if message.get("task"):
                raise only_the_server("a DeepSeek task")
            if calls := message.get("tool_calls"):
                order = {call.get("id"): at for at, call in enumerate(calls)}
        turns += [_user_turn(run, order)] if is_user else run
    return turns


def _user_turn(messages: list[Message], order: dict[Any, int]) -> Message:
    results = sorted(with_role(messages, "tool"), key=lambda message: order.get(message.get("tool_call_id"), 0))
    content = [
        f"<tool_result>{_text(results.pop(0))}</tool_result>" if message["role"] == "tool" else _text(message)
        for message in messages
    ]
    return {"role": "user", "content": content}


def v4(messages: list[Message], arguments: Json) -> str:
    """It reasons at high effort unless the arguments say otherwise, and always ends by opening a reply to a user."""
    effort = arguments.get("reasoning_effort")
    switches = picked(arguments, "thinking", "enable_thinking").values()
    thinking = effort != "none" and (any(switches) or not switches)
    turns = _v4_turns(messages)
    if tools := arguments.get("tools"):
        if not with_role(turns, "system"):
            turns.insert(0, {"role": "system"})
        with_role(turns, "system")[0]["tools"] = tools
    # With tools, the model keeps all its reasoning.
    forget = arguments.get("drop_thinking", True) and not any(turn.get("tools") for turn in turns)
    turns = _without_old_developers(turns) if thinking and forget else turns
    question = _last_question(turns)
    out = [_BOS, _EFFORTS.get(str(effort), fixed.V4_HIGH_EFFORT) if thinking else ""]
    for at, (turn, following) in enumerate(zip(turns, [*turns[1:], {"role": "assistant"}], strict=True)):
        role = turn["role"]
        reasons = thinking and (not forget or at >= question)
        if role == "assistant":
            thought = (turn.get("reasoning_content") or "") + "</think>" if reasons else ""
            out += thought, _text(turn), _calls(turn, "tool_calls"), _EOS
        elif role in ("system", "user", "developer"):
            out += "" if role == "system" else _USER, _text(turn), _tools(turn, fixed.V4_TOOLS)
            if following["role"] == "assistant":
                out += _ASSISTANT, _THINK[reasons]
        else:
            raise _refused(role)
    return "".join(out)


def encode(encoder: str, messages: list[Message], arguments: Json) -> str:
    """Render either version from a template's arguments."""
    if encoder == "deepseek-v4":
        return v4(messages, arguments)
    thinking = bool(arguments.get("thinking") or arguments.get("enable_thinking"))
    lead = [{"role": "system", "tools": arguments["tools"]}] if arguments.get("tools") else []
    opens = arguments["add_generation_prompt"]
    closes = not arguments.get("continue_final_message")
    return v32([*lead, *messages], thinking, messages[-1]["role"] == "user", opens, closes)
