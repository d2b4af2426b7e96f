"""A Responses or Messages request has the ISL of the chat request that says the same."""

import pytest
from anthropic.types.message_create_params import MessageCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase
from pydantic import TypeAdapter

from tests.models import model
from tests.support import frame
from tokenlane import Aggregator, TokenCounter

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Look it up.", "parameters": SCHEMA}
ARGUMENTS = '{"city": "Oslo"}'
CHAT = {
    "tools": [{"type": "function", "function": FUNCTION}],
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Rain?"},
        {
            "role": "assistant",
            "reasoning_content": "I should look.",
            "content": "One moment.",
            "tool_calls": [{"id": id, "function": {"name": "weather", "arguments": ARGUMENTS}} for id in "ab"],
        },
        {"role": "tool", "tool_call_id": "a", "content": "wet"},
        {"role": "tool", "tool_call_id": "b", "content": "very wet"},
    ],
}
RESPONSES = {
    "instructions": "Be brief.",
    "tools": [{"type": "function", "strict": None, **FUNCTION}],
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Rain?"}]},
        {
            "type": "reasoning",
            "id": "r",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "I should look."}],
        },
        {"role": "assistant", "content": "One moment."},
        *({"type": "function_call", "call_id": id, "name": "weather", "arguments": ARGUMENTS} for id in "ab"),
        {"type": "function_call_output", "call_id": "a", "output": "wet"},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "very wet"}]},
    ],
}
MESSAGES = {
    "model": "m",
    "max_tokens": 9,
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "tools": [{"name": "weather", "description": "Look it up.", "input_schema": SCHEMA}],
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Rain?"}]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "I should look.", "signature": "s"},
                {"type": "text", "text": "One moment."},
                *({"type": "tool_use", "id": id, "name": "weather", "input": {"city": "Oslo"}} for id in "ab"),
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "a", "content": "wet"},
                {"type": "tool_result", "tool_use_id": "b", "content": [{"type": "text", "text": "very wet"}]},
            ],
        },
    ],
}
SYSTEM, USER, ASSISTANT = ({"role": role, "content": "Hello there"} for role in ("system", "user", "assistant"))
ENDED = (100, frame("stop", {"prompt_tokens": 777}))


def test_tools_calls_results_and_reasoning():
    TypeAdapter(ResponseCreateParamsBase).validate_python(RESPONSES)
    TypeAdapter(MessageCreateParamsBase).validate_python(MESSAGES)
    with Aggregator(model("small-nfc"), live="off", shards=0) as agg:
        for id, body in enumerate((CHAT, RESPONSES, MESSAGES)):
            agg.request(body, id=id).finish()
        chat, *others = ((agg.get(id).isl, agg.get(id).isl_source) for id in range(3))
    assert chat[0] > 150
    assert others == [chat, chat]


@pytest.mark.parametrize(
    ("body", "chat"),
    [
        ({"input": "Hello there"}, {"messages": [USER]}),
        ({"input": "Hello there", "instructions": "Hello there"}, {"messages": [SYSTEM, USER]}),
        ({"input": [SYSTEM | {"role": "developer"}, USER, ASSISTANT]}, {"messages": [SYSTEM, USER, ASSISTANT]}),
        ({"system": "Hello there", "messages": [USER]}, {"messages": [SYSTEM, USER]}),
        (
            {"system": "Hello there", "messages": [USER, ASSISTANT]},
            {"messages": [SYSTEM, USER, ASSISTANT], "continue_final_message": True},
        ),
    ],
)
def test_plain_turns(row_of, tiny, body, chat):
    row = row_of(ENDED, body=body)
    assert ([row.isl], row.isl_source) == (TokenCounter(tiny).count([chat]), "client")


@pytest.mark.parametrize(
    "body",
    [
        {"input": "Hi", "previous_response_id": "r"},
        {"input": "Hi", "conversation": {"id": "c"}},
        {"input": "Hi", "prompt": {"id": "p"}},
        {"input": "Hi", "tools": [{"type": "web_search"}]},
        {"input": [{"id": "item"}]},
        {"input": [{"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "x"}, USER]},
        {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]},
        {"input": [7]},
        {"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]},
        {"messages": [{"role": "user", "content": [{"type": "document", "source": {}}]}], "system": "Hi"},
        {
            "messages": [
                {
                    "role": "user",
                    "content": [{"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image"}]}],
                }
            ]
        },
        {"messages": [USER, {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}]}, USER]},
        {"messages": [USER], "tools": [{"type": "web_search_20250305", "name": "web_search"}]},
    ],
)
def test_what_does_not_map_is_the_servers_to_count(row_of, body):
    row = row_of(ENDED, body=body)
    assert (row.isl, row.isl_source) == (777, "server")
    row = row_of((100, frame("stop")), body=body)
    assert row.isl is None
    assert "the server sent no usage" in row.problem
