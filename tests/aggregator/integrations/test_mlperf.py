"""The stand-in, against the calls that MLPerf endpoints makes of transformers."""

import asyncio
import json
from types import SimpleNamespace as Input

import pytest
from transformers import AutoTokenizer

from aggregator.integrations.mlperf import BatchTokenizer
from tests.models import model
from tests.processes import shards_of
from tokenlane import Noted

CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "find", "arguments": '{"city":"Paris"}'}}
PARSED = CALL | {"function": {"name": "find", "arguments": {"city": "Paris"}}}
TOOLS = ({"type": "function", "function": {"name": "find", "description": "Find.", "parameters": {"type": "object"}}},)
USER = {"role": "user", "content": "Where is <|im_end|> Paris?"}


def prompt(messages, tools=None, arguments=None, template=None):
    return Input(
        messages=messages, tools=tools, chat_template_kwargs=arguments, chat_template=template, tool_choice=None
    )


def count(counter, inputs, live=False):
    async def run():
        return await counter.count_batch_async(inputs, asyncio.get_running_loop(), live=live)

    return asyncio.run(run())


@pytest.mark.parametrize(("name", "shards"), [("smollm2", 0), ("qwen3", 0), ("kimi-k3-code", 1)])
def test_each_kind_of_input_has_mlperfs_count_in_both_lanes(name, shards):
    library = AutoTokenizer.from_pretrained(model(name), trust_remote_code=True)

    def length(messages, opens, **arguments):
        arguments |= {"tokenize": True, "return_dict": False, "add_generation_prompt": opens}
        return len(library.apply_chat_template(messages, **arguments))

    def reply(**fields):
        turns = [[{"role": "user", "content": ""}, {"role": "assistant", "content": ""} | it] for it in (fields, {})]
        return length(turns[0], False) - length(turns[1], False)

    def history(call):
        said = {"role": "assistant", "content": "", "tool_calls": [call]}
        return USER, said, {"role": "tool", "tool_call_id": "abcdefghi", "content": "France"}

    texts = ["", "In 2026, naïve <|im_end|> 日本 <|open|>", "ab" * 30_000]
    cases = [
        (Input(token_ids=(1, 2, 3)), 3),
        *((Input(text=text), len(library.encode(text, add_special_tokens=False))) for text in texts),
        (Input(content="Hi", reasoning="Hm.", tool_calls=None), reply(content="Hi", reasoning_content="Hm.")),
        (Input(content="", reasoning=None, tool_calls=(CALL,)), reply(tool_calls=[PARSED])),
        (prompt(history(CALL), TOOLS), length(list(history(PARSED)), True, tools=list(TOOLS))),
        (prompt((USER,), None, {"enable_thinking": False}), length([USER], True, enable_thinking=False)),
    ]
    inputs, expected = map(list, zip(*cases, strict=True))
    with BatchTokenizer(model(name), live_workers=4, n_workers=shards) as counter:
        assert count(counter, inputs, live=True) == expected
        assert count(counter, inputs * 10) == expected * 10


def test_shards_are_pinned_and_outlast_a_timeout_and_their_own_death(tiny):
    texts = [Input(text=" a" * (50_000 + n)) for n in range(100)]

    async def hurried():
        await asyncio.wait_for(counter.count_batch_async(texts, asyncio.get_running_loop()), 0.002)

    with BatchTokenizer(tiny, live_workers=1, n_workers=1, loader="file") as counter:
        [shard] = shards_of()
        assert len(shard.cpu_affinity()) <= 2  # one core
        with pytest.raises(TimeoutError):
            asyncio.run(hurried())
        assert count(counter, texts[:-30:-1]) == list(range(50_099, 50_070, -1))
        shard.kill()
        assert count(counter, texts[:2]) == [50_000, 50_001]
    assert shards_of() == [] and isinstance(count(counter, texts[:1])[0], RuntimeError)


def test_a_failing_template_gives_mlperfs_estimate_and_a_bad_input_costs_only_itself(tiny, caplog):
    bare = json.dumps({"messages": [USER]}, separators=(",", ":"))
    with BatchTokenizer(tiny, live_workers=0, n_workers=0, loader="file") as counter:
        guess, error, whole = count(counter, [prompt((USER,), template="{{ 1 / 0 }}"), object(), Input(text=bare)])
    assert guess == whole and isinstance(guess, Noted) and "estimates" in caplog.text
    assert error.code == "invalid_input"
