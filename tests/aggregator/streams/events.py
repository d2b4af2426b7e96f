"""Responses and Messages streams. Every event passes through its published type, so none is made up."""

import typing

import anthropic.types
import openai.types.responses
from pydantic import TypeAdapter

_RESPONSES = TypeAdapter(openai.types.responses.ResponseStreamEvent)
_MESSAGES = TypeAdapter(anthropic.types.RawMessageStreamEvent)


def published(union):
    """Return the classes in a published union, by their `type`."""
    if hasattr(union, "model_fields"):
        return {typing.get_args(union.model_fields["type"].annotation)[0]: union}
    members = typing.get_args(union)[: 1 if typing.get_origin(union) is typing.Annotated else None]
    return {kind: found for member in members for kind, found in published(member).items()}


def sse(event):
    return f"event: {event.type}\ndata: {event.model_dump_json(by_alias=True, exclude_none=True)}\n\n".encode()


def responses_event(kind, **fields):
    place = {"sequence_number": 1, "item_id": "item0", "output_index": 0, "content_index": 0, "summary_index": 0}
    declared = published(openai.types.responses.ResponseStreamEvent)[kind].model_fields
    defaults = {name: value for name, value in (place | {"logprobs": []}).items() if name in declared}
    return sse(_RESPONSES.validate_python({"type": kind, **defaults, **fields}))


def response(*output, output_tokens=3, reasoning_tokens=0, **fields):
    usage = {
        "input_tokens": 20,
        "input_tokens_details": {"cached_tokens": 16, "cache_write_tokens": 0},
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "total_tokens": 20 + output_tokens,
    }
    head = {"id": "r", "created_at": 1, "model": "m", "object": "response", "status": "completed", "usage": usage}
    tools = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    return openai.types.responses.Response.model_validate(head | tools | {"output": output} | fields)


def output_message(text):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": "item0", "role": "assistant", "status": "completed", "content": content}


def responses_stream(*texts):
    """Return the opening, a frame for each text, and the closing."""
    item = output_message("".join(texts))
    return [
        responses_event("response.created", response=response(status="in_progress", usage=None))
        + responses_event("response.output_item.added", item=output_message("")),
        *(responses_event("response.output_text.delta", delta=text) for text in texts),
        responses_event("response.output_text.done", text="".join(texts))
        + responses_event("response.content_part.done", part=item["content"][0])
        + responses_event("response.output_item.done", item=item)
        + responses_event("response.completed", response=response(item, output_tokens=len(texts))),
    ]


def messages_event(kind, **fields):
    return sse(_MESSAGES.validate_python({"type": kind, **fields}))


def message(*content, **fields):
    usage = {"input_tokens": 4, "cache_read_input_tokens": 10, "cache_creation_input_tokens": 6, "output_tokens": 1}
    head = {"id": "m", "type": "message", "role": "assistant", "model": "m", "usage": usage}
    return anthropic.types.Message.model_validate(head | {"content": content} | fields)


def block(index, **fields):
    return messages_event("content_block_start", index=index, content_block=fields)


def block_delta(index, **fields):
    return messages_event("content_block_delta", index=index, delta=fields)


def message_end(reason="end_turn", **usage):
    return messages_event("message_delta", delta={"stop_reason": reason}, usage=usage) + messages_event("message_stop")


def messages_stream(*texts):
    """Return the opening, a frame for each text, and the closing."""
    return [
        messages_event("message_start", message=message())
        + block(0, type="text", text="")
        + b'event: ping\ndata: {"type": "ping"}\n\n',
        *(block_delta(0, type="text_delta", text=text) for text in texts),
        messages_event("content_block_stop", index=0) + message_end(output_tokens=len(texts)),
    ]
