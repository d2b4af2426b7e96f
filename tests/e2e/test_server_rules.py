"""`server="llama.cpp"` gives a real server's prompt tokens, from the GGUF file alone."""

import json
from pathlib import Path

import gguf
import httpx
import openai
import pytest

from tests.e2e.conftest import serve
from tests.e2e.test_llama import FRESH, USER
from tokenlane import Aggregator, TokenCounter, instrument, label

SCHEMA = {"type": "object", "properties": {"lat": {"type": "number", "minimum": -90.0}}, "required": ["lat"]}
TOOLS = [
    {"type": "function", "function": {"parameters": SCHEMA, "strict": True, "name": "find"}},
    {"type": "function", "function": {"name": "wait", "description": "Wait for the café to open"}},
]
ARGUMENTS = {"lat": 48.856614, "zoom": 2.0}
CALL = {"id": "a", "type": "function", "function": {"name": "find", "arguments": json.dumps(ARGUMENTS)}}
DEVELOPER = {"role": "developer", "content": "Answer in one word."}


def parts(kind="text"):
    return [{"type": kind, "text": text} for text in ("Name a color.", "Be quick.\u00a0")]


CHATS = {
    "developer": {"messages": [{"role": "system", "content": "Be kind."}, USER, DEVELOPER, USER]},
    "parts": {"messages": [DEVELOPER | {"content": parts()}, {"role": "user", "content": parts()}]},
    "tools": {"messages": [DEVELOPER, {"role": "user", "content": parts()}], "tools": TOOLS},
    "tool_choice": {"messages": [USER], "tools": TOOLS, "tool_choice": "none"},
    "call": {
        "messages": [
            USER,
            {"role": "assistant", "content": None, "reasoning_content": "Look it up.", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "a", "content": parts()},
        ],
        "tools": TOOLS,
    },
    "reasoning": {"messages": [USER, {"role": "assistant", "content": "Paris", "reasoning": "Easy."}, USER]},
    "effort": {"messages": [USER], "reasoning_effort": "none"},
    "no_thinking": {"messages": [USER], "chat_template_kwargs": {"enable_thinking": False}},
    "prefill": {"messages": [USER, {"role": "assistant", "content": "It is"}]},
    "no_generation_prompt": {"messages": [USER], "add_generation_prompt": False},
    "response_format": {"messages": [USER], "response_format": {"type": "json_object"}},
}
RESPONSES = {
    "instructions": "Be brief.",
    "input": [
        DEVELOPER,
        {"role": "user", "content": parts("input_text")},
        {"type": "reasoning", "summary": [], "content": parts("reasoning_text")},
        {"type": "function_call", "call_id": "a", **CALL["function"]},
        {"type": "function_call_output", "call_id": "a", "output": "Paris"},
    ],
    "tools": [{"type": "function", **tool["function"]} for tool in TOOLS],
}
MESSAGES = {
    "system": parts(),
    "messages": [
        USER,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "find", "input": ARGUMENTS}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": parts()}, *parts()]},
    ],
    "tools": [{"name": "find", "input_schema": SCHEMA}],
}
REQUESTS = {
    **{name: ("chat/completions", body) for name, body in CHATS.items()},
    "text": ("completions", {"prompt": "<|im_start|>1, 2, 3,"}),
    "ids_and_texts": ("completions", {"prompt": ["1, 2,", 300, " 4"]}),
    "list": ("completions", {"prompt": ["1, 2,", "a, b, c, d,"]}),
    "responses": ("responses", RESPONSES),
    "messages": ("messages", MESSAGES),
}


def _with_tools(weights, path):
    """Copy the model, with a template that renders tools and a tokenizer that adds a BOS."""
    reader, writer = gguf.GGUFReader(weights), gguf.GGUFWriter(path, "llama")
    template = Path(__file__).with_name("tools.jinja").read_text()
    changes = {"tokenizer.chat_template": template, "tokenizer.ggml.add_bos_token": True}
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, changes.get(key) or field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module", params=["own template", "template with tools"])
def served(request, programs, weights, tmp_path_factory):
    """The address of a server, and the file that it serves."""
    if request.param == "own template":
        yield request.getfixturevalue("url"), weights
        return
    folder = tmp_path_factory.mktemp("tools")
    with serve(programs, file := _with_tools(weights, folder / "tools.gguf"), folder / "log") as url:
        yield url, file
    file.unlink()


@pytest.fixture(scope="module")
def counter(served):
    return TokenCounter(served[1], server="llama.cpp")


@pytest.mark.parametrize("name", REQUESTS)
def test_a_count_is_the_servers(served, counter, name):
    path, body = REQUESTS[name]
    body = body | {"max_output_tokens" if path == "responses" else "max_tokens": 1, "temperature": 0}
    reply = httpx.post(f"{served[0]}/v1/{path}", json=body, timeout=120)
    assert reply.is_success, reply.text
    usage = reply.json()["usage"]
    [count] = counter.count([body])
    assert count == sum(usage.get(key, 0) for key in ("prompt_tokens", "input_tokens", "cache_read_input_tokens"))
    assert "estimate" not in [note.code for note in getattr(count, "notes", ())]


def test_a_runs_isl_is_the_servers(served):
    url, file = served
    options = {"model": "smollm2", "max_tokens": 2, "temperature": 0, "stream_options": {"include_usage": True}}
    with Aggregator(file, server="llama.cpp") as agg:
        client = instrument(openai.OpenAI(base_url=url + "/v1", api_key="none", default_headers=FRESH), agg)
        with client, label("tools"):
            chunks = list(client.chat.completions.create(**CHATS["tools"], **options, stream=True))
        row = agg.get("tools")
    assert (row.isl, row.isl_source) == (chunks[-1].usage.prompt_tokens, "client")
