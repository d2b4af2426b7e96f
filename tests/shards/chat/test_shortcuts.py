"""The compiled shortcuts agree with Jinja's own sandbox."""

import datetime
import itertools

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shards.chat.sandbox import Sandbox, failed
from tokenlane import TokenError

SUBJECTS = ["data", "text", "number", "rows", "nothing", "absent", "ns", "loop", "data.role", "{'role': absent}"]
NAMES = ["role", "absent", "items", "get", "pop", "upper", "title", "format", "index", "last", "_hidden", "__class__"]
USES = ["S.N is defined", "S.N is string", "S['N'] == S.N", "S.N.role", "S.N() is string"]
USES += ["S.N is none", "('a' + S.N + 'b') is string", "(S + S + text) | length", "1 }}{% if S.N %}y{% endif %}{{ 2"]
TEMPLATE = "{% set ns = namespace(role=1, _hidden=2, get=3) %}{% for _ in 'ab' %}{{ EXPRESSION }}{% endfor %}"
VARIABLES = {
    "data": {"role": "user", "items": "own", "title": "Dr", "_hidden": "kept", "index": None},
    "text": "text",
    "number": 7,
    "rows": [1],
    "nothing": None,
}


def outcome(render):
    try:
        return render(dict(VARIABLES))
    except TokenError as error:
        return error.message
    except Exception as error:
        return failed(error).message


@pytest.mark.parametrize("use", USES)
def test_every_access_gives_what_jinja_gives(use):
    ours, theirs = Sandbox(datetime.date.min), ImmutableSandboxedEnvironment()
    for subject, name in itertools.product(SUBJECTS, NAMES):
        expression = use.replace("S", subject).replace("N", name)
        source = TEMPLATE.replace("EXPRESSION", expression)
        assert outcome(ours.load(source)) == outcome(theirs.from_string(source).render), expression
