"""No message is lost in silence: its text is in the prompt, or the result says why not."""

import json
import random

import pytest

from tests.fixtures import fixture
from tests.models import model, more
from tests.shards.folders import HI, counter, rendered
from tests.support import codes, read_lines, record, report, tokenlane, write_lines
from tokenlane import Noted, TokenCounter, TokenError

SERVERS = [None, "vllm", "sglang", "llama.cpp"]
TOOLS = [
    {
        "type": "function",
        "function": {"name": "find", "description": "Find.", "parameters": {"type": "object", "properties": {}}},
    }
]
ONLY_USERS = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"


def conversation(rng):
    """Return a chat, and the words of its messages, each of which is in no other."""
    words = []

    def text():
        words.append(f"word{len(words)}x{rng.randrange(10**6)}")
        return f"Say {words[-1]}."

    def message(role, **fields):
        parts = [{"type": "text", "text": text()} for _ in range(rng.choice([0, 0, 0, 1, 2]))]
        return {"role": role, "content": parts or text(), **fields}

    messages = [message(role) for role in rng.choice([[], ["system"], ["developer"], ["system", "developer"]])]
    messages.append(message("user"))
    for step in rng.choices(["answer", "call", "system", "developer"], [3, 3, 1, 1], k=rng.randrange(3)):
        if step == "call":
            call = {"id": "abcdefghi", "type": "function", "function": {"name": "find", "arguments": "{}"}}
            said = message("assistant") if rng.random() < 0.5 else {"role": "assistant", "content": None}
            messages += [said | {"tool_calls": [call]}, message("tool", tool_call_id="abcdefghi")]
        else:
            messages += [message("assistant"), *([] if step == "answer" else [message(step)]), message("user")]
    return {"messages": messages} | ({"tools": TOOLS} if rng.random() < 0.5 else {}), words


@pytest.mark.parametrize("server", SERVERS)
def test_every_template_renders_each_text_or_says_so(tiny, server):
    loaded, rng = TokenCounter(tiny, server=server), random.Random(11)
    sources = sorted({path.read_text() for path in more("templates").rglob("*.jinja")})
    if server:  # a template is slow to compile, so the servers take a third each
        sources = sources[SERVERS.index(server) - 1 :: 3]
    seen = {"whole": 0, "said": 0}
    for source in sources:
        for _ in range(6):
            body, words = conversation(rng)
            [result] = loaded.count([body := body | {"chat_template": source}])
            if isinstance(result, TokenError):
                seen["said"] += result.code == "message_dropped"
                continue
            text = rendered(loaded, body)
            whole = all(word in text for word in words)
            said = [note.message for note in getattr(result, "notes", ()) if note.code == "message_dropped"]
            assert whole or said, (body["messages"], source)
            assert not whole or all("tool call" in message for message in said), (body["messages"], source)
            seen["whole" if whole else "said"] += 1
    assert len(sources) >= 50 and seen["whole"] > 2.5 * len(sources)
    assert seen["said"] > len(sources) / 15 or server == "llama.cpp"  # it drops none


def test_a_developer_message_becomes_the_system_prompt():
    path = fixture("faults/developer.jsonl")
    counts = counter("qwen3").count([line["request"] for line in read_lines(path)])
    assert counts == [line["tags"]["right_isl"] for line in read_lines(path)]


def test_system_and_developer_messages_are_joined_and_go_first():
    messages = [{"role": "system", "content": "one"}, *HI, {"role": "developer", "content": "two"}]
    assert rendered(counter("tiny"), {"messages": messages}).startswith("<|im_start|>system\none\n\ntwo<|im_end|>\n")


def test_a_dropped_message_has_no_count_without_a_server_and_a_note_with_one(tiny):
    body = {"messages": [{"role": "system", "content": "Hi"}, *HI], "chat_template": ONLY_USERS}
    [error], [count] = counter("tiny").count([body]), counter("tiny", server="vllm").count([body])
    assert error.code == "message_dropped" and "a system message" in error.message
    assert isinstance(count, Noted) and count == 1
    done = tokenlane("count", "-t", tiny, "--server", "vllm", input=json.dumps(body))
    note = {"code": "message_dropped", "message": "vllm leaves a system message out of the prompt"}
    assert json.loads(done.stdout) == {"tokens": 1, "notes": [note]}
    assert "1 of 1 counts come with a note" in done.stderr


def test_a_report_warns_of_what_the_server_drops(tmp_path):
    data = report(fixture("faults/developer.jsonl"), "-t", model("qwen3"), "--server", "sglang")
    [warning] = [each["message"] for each in data["warnings"] if each["code"] == "message_dropped"]
    assert "d1" in warning and "sglang leaves a developer message out" in warning
    assert data["complete"] and data["metrics"]["isl"]["min"] == 14


def test_old_reasoning_may_be_dropped(tmp_path, tiny):
    messages = [*HI, {"role": "assistant", "content": "Hi", "reasoning_content": "Hm"}, *HI]
    path = write_lines(tmp_path / "r.jsonl", [record("a", request={"messages": messages})])
    assert "message_dropped" not in codes(report(path, "-t", tiny, "--server", "vllm"))
