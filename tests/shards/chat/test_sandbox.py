"""The sandbox renders as transformers does, and a runaway template costs one request."""

import datetime
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from shards.chat import budget
from shards.chat.sandbox import Sandbox
from shards.tokenizers.folder import Folder
from tests.models import model
from tests.shards.folders import HI, counter, outcomes, rendered

CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich <&>", "days": [1, 2.5]}}}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Où"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "It's <b>", "parameters": SCHEMA}}]
TURNS = [{"role": "system", "content": " Be brief. "}, *HI, {"role": "assistant", "content": "<think>a</think>b"}, *HI]
CALLS = [*HI, {"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "rain"}]


def both(source, messages, tools=None, **variables):
    variables |= {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True}
    render = Sandbox(datetime.date.today()).load(source)
    ours = render({"messages": messages, "tools": tools, "documents": None, **variables})
    return ours, render_jinja_template([messages], tools=tools, chat_template=source, **variables)[0][0]


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "deepseek-v3", "llama-3.1", "gpt-oss", "gemma-3", "kimi-k2"])
def test_real_templates_render_as_in_transformers(name):
    folder = Path(model(name))
    source = Folder(folder).templates["default"]
    chats = [(HI, None), (TURNS, None), (TURNS, TOOLS), (TURNS[1:3] * 300 + HI, None)]
    for messages, tools in chats + ([] if name == "gemma-3" else [(CALLS, TOOLS)]):
        ours, theirs = both(source, messages, tools)
        assert ours == theirs


@pytest.mark.parametrize(
    "source",
    [
        "  {% for m in messages %}\n  {{ loop.index }}{{ loop.last }}{{ loop.previtem is defined }}\n{% endfor %}\n",
        "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.role }}{% break %}{% endfor %}",
        "{% for m in messages if m.role == 'user' %}{{ loop.length }}{% else %}none{% endfor %}",
        "{% for c in 'abc' %}{{ c }}{% endfor %}{% for c in absent %}{{ c }}{% endfor %}",
        "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}",
        "{% for k, v in messages[0].items() %}{{ k }}={{ v.strip().split(' ')[-1] }}{% endfor %}",
        "{{ messages | map(attribute='role') | join(', ') }}{{ messages | selectattr('name') | list }}",
        "{{ '-'.join(messages | map(attribute='role')) }}{{ '-'.join(messages[0].keys()) }}",
        "{% set n = namespace(a=0) %}{% for m in messages %}{% set n.a = n.a + 1 %}{% endfor %}{{ n.a }}{{ n.b }}",
        "{% macro f(x, y=2) %}{{ x * y }}{% endmacro %}{{ f('a') }}{{ f(3, y=1.5) }}{{ 2 ** 5 % 7 }}",
        "{{ '%s=%03d' % ('a', 7) }}{{ '{}!'.format(1) }}{{ '%s' | format('b') }}{{ 'a\nb' | indent(2) }}",
        "{{ tools | tojson(indent=2) }}{{ tools | tojson(separators=(',', ':'), sort_keys=true) }}",
        "{{ messages[0].absent }}{{ messages[0].get('absent', 'd') }}{{ none }}{{ messages[0]['role'] | upper }}",
        "{% generation %}{{ messages[2].content | replace('a', 'b') }}{% endgeneration %}",
        "{% set text %}a{{ 1 }}{% endset %}{% set a, b = 1, 2 %}{{ text }}{{ a ~ b }}{{ strftime_now('%Y') }}",
    ],
)
def test_jinja_features_render_as_in_transformers(source):
    ours, theirs = both(source, TURNS, TOOLS)
    assert ours == theirs


@pytest.mark.parametrize(
    "source", ["{{ messages.append(1) }}", "{{ messages[0].pop('role') }}", "{{ ''.__class__.x }}", "{% include 'a' %}"]
)
def test_a_template_cannot_change_the_request_or_reach_past_it(source):
    messages = [dict(HI[0])]
    assert outcomes(counter("tiny"), [{"messages": messages, "chat_template": source}]) == ["template_error"]
    assert messages == HI


RUNAWAYS = {
    "loops": "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "literal text": "{% for a in range(99999) %}" + "x" * 20_000 + "{% endfor %}",
    "repeats": "{{ 'x' * 10 ** 10 }}",
    "doubles": "{% set n = namespace(s='x') %}{% for a in range(40) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
    "recurses": "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "pads": "{{ 'x'.ljust(10 ** 10) }}",
    "centers": "{{ 'x' | center(10 ** 10) }}",
    "formats": "{{ '%9999999999s' % 'x' }}",
    "replaces": "{{ ('x' * 99999).replace('x', 'y' * 99999) }}",
    "joins": "{{ range(99999) | join('y' * 99999) }}",
    "joins a generator": "{{ ('y' * 99999).join(range(99999) | map('string')) }}",
    "powers": "{{ 9 ** (9 ** 9) }}",
}


@pytest.mark.parametrize("name", RUNAWAYS)
def test_a_runaway_template_costs_one_request(name, monkeypatch):
    if name == "recurses":  # the whole budget takes seconds to spend in calls
        monkeypatch.setattr(budget, "BASE", budget.BASE // 32)
    loaded, good = counter("tiny"), {"messages": HI}
    (count,) = loaded.count([good])
    assert outcomes(loaded, [good, {**good, "chat_template": RUNAWAYS[name]}, good]) == [count, "template_limit", count]


def test_endless_recursion_costs_one_request():
    body = {"messages": HI, "chat_template": "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"}
    assert outcomes(counter("tiny"), [body, "Hi"]) == ["template_error", 1]


@pytest.mark.parametrize("name", ["qwen3", "smollm2"])
def test_a_ten_million_token_history_is_within_the_budget(name):
    messages = [{"role": role, "content": "word " * 500} for role in ("user", "assistant")] * 10_000
    assert len(rendered(counter(name), {"messages": messages})) > 50_000_000
