"""Take Responses and Messages bodies apart into chat messages.

Servers put those messages together in different ways, which their own files have.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

from shards.chat.messages import Message, picked, text_parts, texts, tool_call
from shards.inputs import only_the_server
from shards.text import Json

Body = Mapping[str, Any]


def is_built_in(tool: Body) -> bool:
    return "name" in tool and tool.get("type") not in (None, "custom", "function")


def _chat(body: Body, messages: list[Message], tools: list[Any]) -> Json:
    return {"messages": messages, "tools": tools, **picked(body, "chat_template", "chat_template_kwargs")}


def _tool(tool: Body, schema: str) -> Body:
    function = {
        "name": tool["name"],
        "description": tool.get("description"),
        "parameters": tool.get(schema),
        "strict": tool.get("strict"),
    }
    return {"type": "function", "function": {name: value for name, value in function.items() if value is not None}}


def call_name(name: str, namespace: str | None) -> str:
    """The model calls a tool of a namespace by both names."""
    return f"{namespace}__{name}" if namespace else name


def from_responses(body: Body, thought: Callable[[list[str], list[str]], str | None]) -> Json:
    """Return a chat with a message for each item. `thought` makes reasoning of an item's texts and its summaries."""
    messages: list[Message] = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    given = body.get("input") or []
    items: list[Any] = [{"role": "user", "content": given}] if isinstance(given, str) else given
    for item in items:
        match item.get("type") or ("message" if "role" in item else "item_reference"):
            case "message":
                messages.append({"role": item["role"], "content": item["content"]})
            case "function_call":
                call = tool_call(item.get("call_id"), call_name(item["name"], item.get("namespace")), item["arguments"])
                messages.append({"role": "assistant", "tool_calls": [call]})
            case "function_call_output":
                messages.append({"role": "tool", "content": item["output"], "tool_call_id": item.get("call_id")})
            case kind:
                spelled = ([part["text"] for part in item.get(key) or ()] for key in ("content", "summary"))
                reasoning = thought(*spelled) if kind == "reasoning" else None
                if reasoning is None:
                    raise only_the_server(f"an item of type {kind!r}")
                messages.append({"role": "assistant", "reasoning_content": reasoning})
    tools = body.get("tools") or []
    for tool in tools:
        if tool.get("type") != "function":
            raise only_the_server(f"a tool of type {tool.get('type')!r}")
    chat = _chat(body, messages, [_tool(tool, "parameters") for tool in tools])
    return chat | {"reasoning_effort": (body.get("reasoning") or {}).get("effort") or None}


def joined(messages: list[Message], fits: Callable[[Message, Message], bool]) -> list[Message]:
    """Reasoning, text and calls are separate items of one assistant turn. Join each to the last where it `fits`."""
    turns: list[Message] = []
    for message in messages:
        if not (turns and message["role"] == turns[-1]["role"] == "assistant" and fits(turns[-1], message)):
            turns.append(dict(message))
            continue
        last = turns[-1]
        for key in message.keys() - {"role"}:
            old = last.get(key)
            new = message[key]
            if not (old and new):
                last[key] = old or new
            elif isinstance(old, str) and isinstance(new, str):
                last[key] = old + ("\n\n" if key == "content" else "\n") + new
            elif key == "content":
                last[key] = text_parts(old) + text_parts(new)
            else:
                last[key] = old + new
    return turns


def from_messages(
    body: Body, system: Callable[[list[str]], str], skipped: tuple[str, ...] = (), in_order: bool = False
) -> Json:
    """Return a chat. `system` joins the system prompt's blocks, and blocks of a `skipped` type are left out.

    A message's tool results become turns of their own: before the rest of it, or `in_order` with its text.
    """
    lead = system(texts(body.get("system") or None))
    messages: list[Message] = [{"role": "system", "content": lead}] if lead else []
    for message in body["messages"]:
        messages += _turns(message, skipped, in_order) if isinstance(message["content"], list) else [dict(message)]
    tools = body.get("tools") or []
    for tool in tools:
        if is_built_in(tool):
            raise only_the_server(f"a tool of type {tool['type']!r}")
    if body.get("mcp_servers"):
        raise only_the_server("a tool of type 'mcp'")
    return _chat(body, messages, [tool if "function" in tool else _tool(tool, "input_schema") for tool in tools])


def _turns(message: Message, skipped: tuple[str, ...], in_order: bool) -> list[Message]:
    turns: list[Message] = []
    rest: Message = {}
    for block in message["content"]:
        match block["type"]:
            case kind if kind in skipped:
                pass
            case "text":
                rest.setdefault("content", []).append(block)
            case "thinking":
                rest["reasoning_content"] = rest.get("reasoning_content", "") + block["thinking"]
            case "tool_use":
                rest.setdefault("tool_calls", []).append(tool_call(block.get("id"), block["name"], block["input"]))
            case "tool_result":
                if in_order and "content" in rest:
                    turns.append({"role": message["role"], "content": rest.pop("content")})
                turns.append({"role": "tool", "content": block.get("content"), "tool_call_id": block["tool_use_id"]})
            case kind:
                raise only_the_server(f"a block of type {kind!r}")
    return [*turns, {"role": message["role"], **rest}] if rest or not turns else turns


def write_arguments(messages: list[Message]) -> None:
    """Turn the inputs of a Messages body's calls into JSON, as Python servers do."""
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"] or {})


def tool_choice(body: Body) -> Any:
    """Return a Responses or Messages body's `tool_choice` as a chat spells it."""
    match body.get("tool_choice"):
        case {"name": name}:
            return {"type": "function", "function": {"name": name}}
        case {"type": "any"}:
            return "required"
        case dict(choice):
            return choice.get("type")
        case choice:
            return choice


def function_of(tool: Body) -> Any:
    """Return the function of a chat's tool, for a server that can hold a tool back until the model asks for it."""
    function = tool["function"]
    if tool.get("defer_loading") or function.get("defer_loading"):
        raise only_the_server("a deferred tool")
    return function
