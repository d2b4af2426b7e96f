"""Turn a Responses or Messages request into the chat request that a server makes of it before it renders."""

from collections.abc import Callable
from typing import Any

from shards.errors import TokenError, describe

Body = dict[str, Any]
_MESSAGES_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")


def converted(convert: Callable[[Body], Body], body: Body) -> Body:
    """Raises TokenError where only the server can count the prompt."""
    try:
        return convert(body)
    except (TypeError, AttributeError, KeyError) as error:
        raise TokenError("not_text", f"the request does not map to chat messages ({describe(error)})") from None


def is_messages(body: Body) -> bool:
    """A Messages request with none of these marks is a chat request as well."""
    try:
        if body.get("system") or any("input_schema" in tool or _is_built_in(tool) for tool in body.get("tools") or ()):
            return True
        lists = [content for message in body["messages"] if type(content := message.get("content")) is list]
        return any(block.get("type") in _MESSAGES_BLOCKS for content in lists for block in content)
    except (TypeError, AttributeError):
        return False  # the renderer says what is wrong with it


def _is_built_in(tool: Body) -> bool:
    return "name" in tool and tool.get("type") not in (None, "custom", "function")


def _only_the_server(what: str, kind: object) -> TokenError:
    return TokenError("not_text", f"the request has {what} of type {kind!r}, which only the server can count")


def _chat(body: Body, messages: list[Body], tools: list[Body]) -> Body:
    kept: Body = {name: body[name] for name in ("chat_template", "chat_template_kwargs") if name in body}
    return {"messages": messages, **kept} | ({"tools": tools} if tools else {})


def _tool(tool: Body, schema: str) -> Body:
    function = {"name": tool["name"], "description": tool.get("description"), "parameters": tool.get(schema)}
    function["strict"] = tool.get("strict")
    return {"type": "function", "function": {name: value for name, value in function.items() if value is not None}}


def _call(id: object, name: str, arguments: Any) -> Body:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def from_responses(body: Body) -> Body:
    messages = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    items = body.get("input") or []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        _add_item(messages, item)
    for tool in (tools := body.get("tools") or []):
        if tool.get("type") != "function":
            raise _only_the_server("a tool", tool.get("type"))
    chat = _chat(body, messages, [_tool(tool, "parameters") for tool in tools])
    if effort := (body.get("reasoning") or {}).get("effort"):
        chat["reasoning_effort"] = effort
    return chat


def _add_item(messages: list[Body], item: Body) -> None:
    kind = item.get("type") or ("message" if "role" in item else "item_reference")
    # Reasoning, text and calls are separate items of what a template takes as one assistant turn.
    last = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
    if kind == "message":
        if item["role"] == "assistant" and last and "content" not in last:
            last["content"] = item["content"]
        else:
            # Most templates know no developer, and would leave the message out.
            role = "system" if item["role"] == "developer" else item["role"]
            messages.append({"role": role, "content": item["content"]})
    elif kind == "function_call":
        if last is None:
            messages.append(last := {"role": "assistant"})
        last.setdefault("tool_calls", []).append(_call(item.get("call_id"), item["name"], item["arguments"]))
    elif kind == "function_call_output":
        messages.append({"role": "tool", "content": item["output"], "tool_call_id": item.get("call_id")})
    elif kind == "reasoning" and item.get("content"):
        messages.append({"role": "assistant", "reasoning_content": "".join(part["text"] for part in item["content"])})
    else:
        raise _only_the_server("an item", kind)


def from_messages(body: Body) -> Body:
    system, messages = body.get("system"), []
    if system:
        text = system if isinstance(system, str) else "".join(block["text"] for block in system)
        messages.append({"role": "system", "content": text})
    for message in body["messages"]:
        messages += _turns(message) if isinstance(message["content"], list) else [message]
    for tool in (tools := body.get("tools") or []):
        if _is_built_in(tool):
            raise _only_the_server("a tool", tool["type"])
    if body.get("mcp_servers"):
        raise _only_the_server("a tool", "mcp")
    chat = _chat(body, messages, [tool if "function" in tool else _tool(tool, "input_schema") for tool in tools])
    if messages and messages[-1]["role"] == "assistant":
        chat["continue_final_message"] = True
    return chat


def _turns(message: Body) -> list[Body]:
    """Return the tool results in a message, each a turn of its own, and then the rest of it."""
    turns: list[Body] = []
    rest: Body = {}
    for block in message["content"]:
        match block["type"]:
            case "text":
                rest.setdefault("content", []).append(block)
            case "thinking":
                rest["reasoning_content"] = rest.get("reasoning_content", "") + block["thinking"]
            case "tool_use":
                rest.setdefault("tool_calls", []).append(_call(block.get("id"), block["name"], block["input"]))
            case "tool_result":
                turns.append({"role": "tool", "content": block.get("content"), "tool_call_id": block["tool_use_id"]})
            case kind:
                raise _only_the_server("a block", kind)
    return [*turns, {"role": message["role"], **rest}] if rest or not turns else turns
