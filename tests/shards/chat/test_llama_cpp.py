"""llama.cpp's rules, with no server. tests/e2e holds them to a real one."""

import datetime

import pytest

from shards.chat.model import Model
from shards.chat.renderer import Renderer
from shards.chat.servers.llama_cpp import LlamaCpp
from tests.shards import ggufs
from tests.shards.folders import bound, variant
from tokenlane import TokenCounter, TokenError

PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
THINKING = (
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}<t>\n{{ m.reasoning_content }}\n</t>\n{% endif %}{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ '' if enable_thinking else '<t></t>' }}{% endif %}"
)
PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(arguments):
    return say("assistant", None, tool_calls=[{"type": "function", "function": {"name": "f", "arguments": arguments}}])


HI = say("user", "Hi")


@pytest.fixture
def gguf(tmp_path):
    def write(template, **changes):
        return ggufs.tiny(tmp_path / "model.gguf", changes, **{"tokenizer.chat_template": template})

    return write


@pytest.fixture
def render(gguf):
    def rendered(template, *messages, **body):
        model = Model(bound(gguf(template)), datetime.date(2031, 2, 3), False)
        [prompt] = Renderer(LlamaCpp(model, True)).request({"messages": list(messages), **body} if messages else body)
        return prompt.segments[0][0]

    return rendered


def count(tokenizer, body):
    return TokenCounter(tokenizer, server="llama.cpp", backend="reference").count([body])[0]


def test_a_developer_message_becomes_a_system_message_in_its_place(render):
    assert render(PLAIN, HI, say("developer", "d"), say("user", None)) == "[user]Hi[system]d[user][assistant]"


def test_a_system_message_that_the_template_refuses_joins_the_next(render):
    template = "{{ raise_exception('no') if messages[0].role == 'system' }}" + PLAIN
    assert render(template, say("system", "s"), HI) == "[user]s\nHi[assistant]"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("{{ m.content }}", "Hi;a\nb;"),
        ("{% for p in m.content %}<{{ p.text }}>{% endfor %}", "<Hi>;<a><b>;"),
        # The probe is a text, so it never reaches this loop.
        (
            "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}?{% endfor %}{% endif %}",
            "Hi;a\nb;",
        ),
    ],
)
def test_parts_stay_a_list_only_where_a_text_is_taken_for_one(render, content, expected):
    assert render("{% for m in messages %}" + content + ";{% endfor %}", HI, say("user", PARTS)) == expected


def test_a_tool_has_three_fields_whatever_the_choice(render):
    tools = [{"function": {"strict": True, "name": "f"}, "type": "function"}]
    expected = '[{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}]'
    assert render("{{ tools | tojson }}", HI, tools=tools, tool_choice="none") == expected


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        ("c.function.arguments | tojson", '{"a": 1, "b": 48.8566}'),
        ("'' + c.function.arguments", '{"a":1.0,"b":48.856614}'),
    ],
)
def test_arguments_are_parsed_only_for_a_template_that_reads_them(render, shown, expected):
    template = "{% for m in messages %}{% for c in m.tool_calls %}{{ " + shown + " }}{% endfor %}{% endfor %}"
    assert render(template, HI, calling('{"a":1.0,"b":48.856614}'), HI) == expected


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("none", ""),
        ("[1, 'a']", "1a"),
        ("'a' + none + 1 ~ none", "a1"),
        ("'\u00a0a \n' | trim", "\u00a0a"),
        ("' a\u3000'.strip()", "a\u3000"),
        ("['1.50', 1.50, 1e21, 12] | tojson", '["1.50", 1.5, 1e+21, 12]'),
        ("{'a': 1} is iterable", "False"),
        ("absent.key.other is defined", "False"),
        ("tools is defined", "False"),
        ("date_string", "03 Feb 2031"),
    ],
)
def test_its_own_jinja(render, expression, expected):
    assert render("{{ " + expression + " }}", HI) == expected


def test_only_the_templates_arguments_switch_thinking(render):
    assert render(THINKING, HI, reasoning_effort="none") == "[user]Hi[assistant]"
    assert render(THINKING, HI, chat_template_kwargs={"enable_thinking": False}) == "[user]Hi[assistant]<t></t>"
    assert render("{{ enable_thinking }}", HI) == "False"  # it finds no tags for reasoning


def test_a_final_assistant_message_is_continued(render):
    assert render(PLAIN, HI, say("assistant", "So")) == "[user]Hi[assistant]So"
    assert render(THINKING, HI, say("assistant", "So")) == "[user]Hi[assistant]<t>\n\n</t>\nSo"
    assert render(THINKING, HI, say("assistant", "", reasoning_content="Hm")) == "[user]Hi[assistant]<t>\nHm"


def test_gpt_oss_keeps_its_developer_and_gets_thinking(render):
    template = "{# <|channel|> #}{% for m in messages %}[{{ m.role }}]{{ m.thinking }}{{ m.content }}{% endfor %}"
    call = calling("{}") | {"content": "lost", "reasoning_content": "Hm"}
    assert render(template, say("developer", "d"), call, HI) == "[developer]d[assistant]Hm[user]Hi"


def test_a_file_with_no_template_gets_chatml(render):
    assert render(None, HI) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


def test_the_items_of_a_responses_turn_are_joined(render):
    items = [HI, *({"type": "message", "role": "assistant", "content": text} for text in "ab"), HI]
    text = render(PLAIN, instructions="s", input=items, tools=[{"type": "web_search"}])
    assert text == "[system]s[user]Hi[assistant]a\nb[user]Hi[assistant]"


def test_a_messages_text_goes_before_its_results(render):
    blocks = [{"type": "tool_result", "tool_use_id": "x", "content": PARTS}, {"type": "text", "text": "Go"}]
    text = render(PLAIN, say("user", blocks), system="x-anthropic-billing-header: cch=a5145;")
    assert text == "[system]x-anthropic-billing-header: cch=fffff;[user]Go[tool]ab[assistant]"


@pytest.mark.parametrize("template", ["Hi", "{{ bos_token }}Hi"])
def test_a_chat_has_one_bos(gguf, template):
    assert count(gguf(template, add_bos_token=True), {"messages": [HI]}) == 2


@pytest.mark.parametrize(
    ("prompt", "expected"), [("Hi", 2), ("<|im_start|>Hi", 3), ([5, 6], 2), (["Hi", 5, "Hi"], 4), ([5, "Hi"], 2)]
)
def test_a_completion_that_starts_with_a_text_gets_a_bos(gguf, prompt, expected):
    assert count(gguf(PLAIN, add_bos_token=True), {"prompt": prompt, "add_special_tokens": False}) == expected


def test_of_a_list_of_prompts_its_usage_counts_the_first(gguf):
    counted = count(gguf(PLAIN), {"prompt": ["Hi", "Hi a a"]})
    assert (counted, [note.code for note in counted.notes]) == (1, ["message_dropped"])


def test_without_the_gguf_a_text_that_would_be_normalized_is_an_estimate(tmp_path):
    folder = variant(tmp_path, {"normalizer": {"type": "NFC"}})
    assert type(count(folder, {"messages": [say("user", "\u00e9")]})) is int
    assert [note.code for note in count(folder, {"messages": [say("user", "e\u0301")]}).notes] == ["estimate"]


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [1.5]},
        {"prompt": [{"prompt_string": "Hi"}]},
        {"messages": [7]},
        {"messages": [HI], "tools": [7]},
        {"messages": [HI, say("assistant", None, tool_calls=[{}]), HI]},
        {"input": [7]},
        {"system": "s", "messages": [say("user", [7])]},
    ],
)
def test_a_malformed_body_is_an_error_of_its_own(gguf, body):
    assert isinstance(count(gguf(PLAIN), body), TokenError)
