"""Chat bodies, rendered as a server renders them."""

import json

import pytest
import transformers

from tests.models import model
from tests.shards.folders import HI, counter, outcomes, rendered, variant
from tokenlane import SetupError, TokenCounter

ARGUMENTS = {"city": "Zürich"}


def history(arguments, **assistant):
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [*HI, {"role": "assistant", "tool_calls": [call], **assistant}, {"role": "tool", "content": "rain"}]


@pytest.fixture(scope="module", params=["qwen3", "llama-3.1", "gpt-oss", "deepseek-v3", "small-nfc", "small-fallback"])
def with_tools(request):
    return TokenCounter(model(request.param))


@pytest.mark.parametrize("assistant", [{}, {"content": None}])
@pytest.mark.parametrize("arguments", [ARGUMENTS, json.dumps(ARGUMENTS, ensure_ascii=False)])
def test_each_template_gets_the_call_that_it_takes(with_tools, arguments, assistant):
    body = {"messages": history(arguments, **assistant)}
    text = rendered(with_tools, body)
    assert "weather" in text
    assert '{"city": "Zürich"}' in text
    assert with_tools.count([body]) == with_tools.count([text])


def test_text_parts_are_joined_by_newlines(with_tools):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    texts = [rendered(with_tools, {"messages": [{"role": "user", "content": c}]}) for c in (parts, "one\ntwo")]
    assert texts[0] == texts[1]


@pytest.mark.parametrize("name", ["small-nfc", "small-fallback"], ids=["keeps spaces", "trims"])
def test_a_continued_message_ends_as_in_transformers(name):
    messages = [*HI, {"role": "assistant", "content": "It is  "}]
    library = transformers.AutoTokenizer.from_pretrained(model(name))
    expected = library.apply_chat_template(messages, tokenize=False, continue_final_message=True)
    assert rendered(counter(name), {"messages": messages, "continue_final_message": True}) == expected


def test_a_template_that_takes_parts_gets_them():
    template = "{% for m in messages %}{% for p in m.content %}[{{ p.text }}]{% endfor %}{% endfor %}"
    messages = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    assert rendered(counter("tiny"), {"messages": messages, "chat_template": template}) == "[a][b]"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"),
        ({"add_generation_prompt": False}, "<|im_start|>user\nHi<|im_end|>\n"),
        ({"continue_final_message": True}, "<|im_start|>user\nHi"),
        ({"chat_template": "{{ messages[0].content }}{{ eos_token }}"}, "Hi<|im_end|>"),
        ({"chat_template": "{{ documents[0].text }}", "documents": [{"text": "page"}]}, "page"),
        ({"chat_template": "{{ reasoning_effort }}", "reasoning_effort": "low"}, "low"),
        ({"chat_template": "{{ mood }}", "chat_template_kwargs": {"mood": "calm"}}, "calm"),
        ({"chat_template": "{{ tools | tojson }}", "tools": [{"b": "<é>", "a": 1}]}, '[{"b": "<é>", "a": 1}]'),
    ],
)
def test_the_request_steers_the_template(fields, expected):
    assert rendered(counter("tiny"), {"messages": HI, **fields}) == expected


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, "not_text"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}]}, "not_text"),
        ({"messages": [{"role": "user", "content": [{"type": "file", "file": {"file_id": "f"}}]}]}, "not_text"),
        ({"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "not_text"),
        ({"messages": []}, "invalid_input"),
        ({"messages": "Hi"}, "invalid_input"),
        ({"messages": ["Hi"]}, "invalid_input"),
        ({"messages": [{"content": "Hi"}]}, "invalid_input"),
        ({"messages": [{"role": "user", "content": 7}]}, "invalid_input"),
        ({"messages": [{"role": "assistant", "tool_calls": "f"}]}, "invalid_input"),
        ({"messages": HI, "tools": "f"}, "invalid_input"),
        ({"messages": HI, "add_generation_prompt": True, "continue_final_message": True}, "invalid_input"),
        ({"messages": HI, "chat_template": "nameless"}, "no_template"),
        ({"messages": HI, "chat_template": "{% if %}"}, "template_error"),
        ({"messages": HI, "chat_template": "{{ raise_exception('no') }}"}, "template_error"),
    ],
)
def test_a_chat_that_cannot_be_counted_costs_only_itself(body, code):
    assert outcomes(counter("tiny"), ["Hi", body, "Hi"]) == [1, code, 1]


def test_a_tokenizer_without_a_template_names_the_ways_out():
    (error,) = counter("gpt2").count([{"messages": HI}])
    assert error.code == "no_template"
    assert "--chat-template" in error.message
    assert "--counts server" in error.message


def test_markers_of_a_template_are_recognized_under_the_literal_policy():
    inputs = [{"messages": HI}, "<|im_end|>"]
    recognized, literal = counter("tiny").count(inputs), counter("tiny", special_tokens="literal").count(inputs)
    assert recognized[0] == literal[0]
    assert recognized[1] == 1 < literal[1]


NAMED = [{"name": name, "template": name} for name in ("default", "tool_use", "rag")]


@pytest.mark.parametrize(
    ("declared", "files", "fields", "expected"),
    [
        ("config", {}, {}, "config"),
        ("config", {"chat_template.jinja": "file"}, {}, "file"),
        (None, {"chat_template.json": '{"chat_template": "json"}'}, {}, "json"),
        (NAMED, {}, {}, "default"),
        (NAMED, {}, {"tools": [{}]}, "tool_use"),
        (NAMED, {}, {"chat_template": "rag"}, "rag"),
        (None, {"additional_chat_templates/rag.jinja": "more"}, {"chat_template": "rag"}, "more"),
    ],
)
def test_template_sources(tmp_path, declared, files, fields, expected):
    folder = variant(tmp_path, config={"chat_template": declared}, files=files)
    assert rendered(TokenCounter(folder), {"messages": HI, **fields}) == expected


def test_a_template_file_beats_the_model_and_the_request_beats_both(tmp_path, tiny):
    (tmp_path / "mine.jinja").write_text("mine")
    loaded = TokenCounter(tiny, chat_template=tmp_path / "mine.jinja")
    assert rendered(loaded, {"messages": HI}) == "mine"
    assert rendered(loaded, {"messages": HI, "chat_template": "{{ 1 }}"}) == "1"


@pytest.mark.parametrize(("name", "cause"), [("bad", "not valid Jinja"), ("empty", "is empty"), ("no", "cannot read")])
def test_an_unusable_template_file_fails_at_the_start(tmp_path, tiny, name, cause):
    (tmp_path / "bad").write_text("{% for %}")
    (tmp_path / "empty").write_text("\n")
    with pytest.raises(SetupError, match=cause):
        TokenCounter(tiny, chat_template=tmp_path / name)


def test_the_date_comes_from_the_option(tiny):
    body = {"messages": HI, "chat_template": "{{ strftime_now('%d %b %Y %H:%M') }}"}
    assert rendered(TokenCounter(tiny, date="2024-02-29"), body) == "29 Feb 2024 00:00"
