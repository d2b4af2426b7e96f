"""The public face: the names that were released, their types, their reprs, and the codes that programs decide by."""

import re
import subprocess
import sys

import pytest

from aggregator.model.codes import Code, Kind
from tests.models import ROOT
from tests.support import record, write_lines
from tokenlane import Aggregator, SetupError, TokenCounter, compare, open_run

# What the manual of release 0.1.0 imports.
RELEASED = {
    "tokenlane": "Aggregator Comparison Control Noted Options Report Request Row Run SetupError TokenCounter "
    "TokenError compare instrument label open_run",
    "aggregator.integrations.mlperf": "BatchTokenizer",
    "aggregator.integrations.prometheus": "Collector Server serve",
}


def python(*arguments, **keywords):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **keywords)


@pytest.mark.parametrize("module", RELEASED)
def test_a_released_name_stays_where_it_was(module):
    found = {}
    exec(f"from {module} import *", found)
    assert [name for name in RELEASED[module].split() if name not in found] == []


def test_the_command_runs_as_a_module(tiny):
    done = python("-m", "tokenlane", "count", "-t", tiny, input='{"text": "Hi a"}')
    assert (done.returncode, done.stdout) == (0, '{"tokens": 2}\n'), done.stderr


def test_the_differ_runs_as_a_module(tiny):
    done = python("-m", "shards.differ", tiny)
    assert done.returncode == 0 and "fastokens" in done.stdout, done.stderr


TYPED = """\
from typing import assert_type

from tokenlane import Aggregator, TokenCounter, compare, open_run

report = Aggregator("x", live_budget=0.5, live="shard").drain()
assert_type(report.metrics.tpot_ms.p50, float | None)
assert_type(report.throughput.output_tokens_per_s, float | None)
assert_type(open_run("a", shards=0).report(slo=["ttft_ms:500"]).requests.ok, int)
assert_type(compare("a", "b").passed, bool)
Aggregator("x", live_bugdet=0.5)  # call-arg
Aggregator("x", live_budget="half")  # arg-type
Aggregator("x", live="sometimes")  # arg-type
TokenCounter("x", bakend="reference")  # call-arg
open_run("a").report(shards=2)  # call-arg
report.metrics.tpot.p50  # attr-defined
report.metrics.tpot_ms.p50 + 1  # operator
"""


def test_mypy_finds_each_mistake_and_nothing_else(tmp_path):
    (tmp_path / "runner.py").write_text(TYPED)
    done = python("-m", "mypy", "--no-color-output", tmp_path / "runner.py", cwd=ROOT)
    found = re.findall(r"runner\.py:(\d+): error: .*\[([a-z-]+)\]$", done.stdout, re.M)
    marked = [(str(n), line.partition("# ")[2]) for n, line in enumerate(TYPED.splitlines(), 1) if "# " in line]
    assert found == marked, done.stdout + done.stderr


def test_a_repr_says_what_the_object_holds(tiny, tmp_path):
    def opened(name, tpot_ms, *more):
        lines = [*(record(str(n), 1000 * n, tpot_ms=tpot_ms) for n in range(60)), *more]
        return open_run(write_lines(tmp_path / name, lines), tokenizer=tiny, shards=0)

    fast, slow = opened("fast.jsonl", 10, record("bad", status=500)), opened("slow.jsonl", 20)
    assert re.fullmatch(r"<Run of \S*fast\.jsonl>", repr(fast))
    assert re.fullmatch(
        r"<Report, complete: 60 of 61 requests ok, 5\.07 tokens/s out, mean TTFT 100(\.0+)? ms, "
        r"mean TPOT 10(\.0+)? ms, warnings \['few_requests'\]>",
        repr(fast.report()),
    )
    assert "INCOMPLETE" in repr(opened("part.jsonl", 10, record("no prompt", request={})).report())
    said = repr(compare(fast, slow, fail_on="tpot_ms.p50:5%"))
    assert re.fullmatch(r"<Comparison: passed=False, complete=True, worse=\[.*'tpot_ms.p50'.*\]>", said)
    assert "ttft_ms" not in said


def test_a_report_of_nothing_has_a_repr(tiny):
    with Aggregator(tiny, live="off") as agg:
        assert "0 of 0 requests ok" in repr(agg.drain())


def setup_codes():
    return {kind.code for kind in SetupError.__subclasses__()}


def _without_dask(tiny, file, patch):
    patch.setitem(sys.modules, "distributed", None)
    open_run(file, tokenizer=tiny, dask="tcp://127.0.0.1:1")


def _without_an_interpreter(tiny, file, patch):
    patch.setattr(sys, "executable", str(file.with_name("absent")))
    open_run(file, tokenizer=tiny, shards=1)


# Each takes a tokenizer, a file of requests and `monkeypatch`.
MISTAKES = [
    ("bad_option", lambda tiny, file, _: Aggregator(tiny, live_bugdet=0.5)),
    ("bad_option", lambda tiny, file, _: TokenCounter(tiny, backend="fast")),
    ("bad_option", lambda tiny, file, _: compare(file, file, tokenizer=tiny, fail_on="tpot")),
    ("bad_tokenizer", lambda tiny, file, _: TokenCounter(file.with_name("absent"))),
    ("bad_tokenizer", lambda tiny, file, _: TokenCounter(file.parent)),
    ("bad_file", lambda tiny, file, _: open_run(file.with_name("absent.jsonl"), tokenizer=tiny)),
    ("bad_run", lambda tiny, file, _: open_run(write_lines(file.with_name("run.json"), [{"format": 1}]).parent)),
    ("bad_query", lambda tiny, file, _: open_run(file, tokenizer=tiny).query("select absent from requests")),
    ("bad_query", lambda tiny, file, _: open_run(file, tokenizer=tiny).query("drop view requests")),
    ("cannot_write", lambda tiny, file, _: Aggregator(tiny, file / "run")),
    ("cannot_write", lambda tiny, file, _: open_run(file, tokenizer=tiny).report().write_html(file / "page.html")),
    ("missing_package", _without_dask),
    ("worker_failed", _without_an_interpreter),
]


@pytest.mark.parametrize(("code", "mistake"), MISTAKES, ids=[code for code, _ in MISTAKES])
def test_a_mistake_has_its_code(tiny, tmp_path, monkeypatch, code, mistake):
    with pytest.raises(SetupError) as caught:
        mistake(tiny, write_lines(tmp_path / "requests.jsonl", [record("a")]), monkeypatch)
    assert caught.value.code == code, caught.value


def test_every_setup_code_has_its_mistake():
    assert {code for code, _ in MISTAKES} == setup_codes()


def test_the_manual_lists_every_code_and_no_other():
    listed = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/reference/codes.md").read_text(), re.M)
    assert set(listed) == set(Code) | setup_codes()


def test_the_manual_says_which_codes_make_a_report_incomplete():
    section = (ROOT / "docs/reference/codes.md").read_text().split("## Incomplete")[1].split("\n## ")[0]
    assert set(re.findall(r"^\| `(\w+)` \|", section, re.M)) == {code for code in Code if code.kind is Kind.INCOMPLETE}
