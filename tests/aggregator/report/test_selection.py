import json

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from aggregator.store.columns import tag_values
from tests.aggregator.report.records import closed_loop, message
from tests.support import chat, codes, record, report, tokenlane, write_lines
from tokenlane import Aggregator, SetupError, open_run

ODD = "o'd\"d; [red]\x1b[2J"
# Each has a power of two as its OSL, so that a total names a set.
LINES = [
    record("a", tokens=1, tags={"phase": "ramp up", "users": 8}),
    record("b", tokens=2, tags={"phase": "steady", "users": 32, "osl": "long"}, finish_reason="stop"),
    record("c", tokens=4, tags={"phase": "steady", "users": 8, "my tag": "x"}),
    record("d", tokens=8, tags={"phase": ODD}),
    record("e", tokens=16),
]


@pytest.mark.parametrize(
    ("where", "total"),
    [
        ("phase=steady", 6),
        ("phase = 'steady'", 6),
        ("phase=ramp up", 1),
        ("phase!=steady", 25),
        ("my tag=x", 4),
        (f"phase={ODD}", 8),
        ("users=8", 5),
        ("finish_reason=stop", 2),
        ("chunks=4", 4),
        ("osl > 2", 28),
        ("chunks=4 or chunks=8", 12),
        ("isl_source=osl_source", 31),
        ("phase = 'steady' and osl > 2 -- a comment", 4),
        ("phase = 'steady' or phase = 'ramp up'", 7),
        ("users::int > 8", 2),
        ("tags['osl'] = 'long'", 2),
        ("osl > (select avg(osl) from requests)", 24),
        (["phase=steady", "users=8"], 4),
    ],
)
def test_where(report_of, where, total):
    data = report_of(LINES, where=where)
    assert data["metrics"]["osl"]["total"] == total
    assert (data["requests"]["total"], data["requests"]["filtered"]) == (total.bit_count(), 5 - total.bit_count())


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"by": "phaze"}, "unknown tag 'phaze'.*known: my tag, osl, phase, source, users"),
        ({"where": "phaze=steady"}, "unknown tag 'phaze'.*known: my tag, osl, phase, source, users"),
        ({"where": "speed > 1"}, "speed.*known tags: my tag, osl.*known columns: .*tpot_ms"),
        ({"where": "osl=2"}, "ambiguous"),
        ({"where": "true; drop view requests"}, "one SQL condition"),
    ],
)
def test_a_mistake_in_a_selection_says_what_is_known(report_of, options, said):
    with pytest.raises(SetupError, match=said):
        report_of(LINES, **options)


def test_a_condition_reads_no_file(report_of, tmp_path):
    (tmp_path / "ids.csv").write_text("id\na\n")
    with pytest.raises(SetupError, match="disabled"):
        report_of(LINES, where=f"id in (from read_csv('{tmp_path}/ids.csv'))")


def test_a_selection_of_nothing_says_why(run_of):
    run = run_of(LINES[:3])
    for options, said in (
        ({"where": "phase=stedy"}, "known values: ramp up, steady"),
        ({"where": "osl > 99"}, "no request meets --where osl > 99"),
        ({"warmup": "1h"}, "the warm-up cut, 1h, leaves no request"),
    ):
        assert said in message(run.report(**options).to_dict(), "no_requests")


@pytest.mark.parametrize(("warmup", "cut"), [(3, 3), ("3", 3), ("2s", 4), ("2001ms", 6), (0, 0)])
def test_warmup_cuts_the_first_to_start(report_of, warmup, cut):
    data = report_of(closed_loop(2, 5, 7000)[::-1], warmup=warmup)
    assert (data["requests"]["warmup"], data["requests"]["total"]) == (cut, 10 - cut)
    assert data["throughput"]["duration_s"] == 5 - cut // 2


def test_a_sweep_has_a_window_and_a_warmup_for_each_level(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for users in (1, 8, 32):
        write_lines(tmp_path / f"c{users}", closed_loop(users, 8, 100_000 * users))
    run = open_run("c32", "c1", "c8", tokenizer=tiny, shards=0, warmup="2s", slo="ttft_ms:100")
    data = run.report(by="source").to_dict()
    assert [(group["tags"], group["throughput"]["output_tokens_per_s"]) for group in data["groups"]] == [
        ({"source": f"c{users}"}, 10 * users) for users in (1, 8, 32)
    ]
    assert codes(data) == ["few_requests"]
    assert "see each with --by source" in message(run.report(warmup=0).to_dict(), "several_load_levels")
    for group in data["groups"]:
        alone = run.report(where=f"source={group.pop('tags')['source']}").to_dict()
        assert group.pop("load") == {}
        assert group.pop("requests").items() <= alone["requests"].items() and group.items() <= alone.items()
    assert run.report(where="source in ('c1', 'c8')", warmup=0).to_dict()["requests"]["total"] == 72


def test_groups_of_two_tags_keep_requests_without_them(run_of):
    found = run_of(LINES).report(by=["users", "phase"])
    assert [list(group["tags"].values()) for group in found.to_dict()["groups"]] == [
        *(["8", "ramp up"], ["8", "steady"], ["32", "steady"], [None, ODD], [None, None])
    ]
    assert "[red]\\x1b[2J" in str(found) and "\x1b" not in str(found)


def test_too_many_groups_are_refused(report_of):
    with pytest.raises(SetupError, match="1,001 groups"):
        report_of([record("a", tokens=1, tags={"n": n}) for n in range(1001)], by="n")


def test_a_runner_with_a_mistyped_tag_still_gets_its_figures(tiny):
    with Aggregator(tiny, live="off", shards=0, by="phaze") as agg:
        assert codes(agg.drain().to_dict()) == ["no_requests"]
        agg.request(chat(), tags={"phase": "a"}).finish()
        data = agg.drain().to_dict()
    assert data["requests"]["ok"] == 1 and not data["complete"]
    assert "known: phase, source" in message(data, "selection_refused")


def test_options_mean_the_same_however_they_are_given(tiny, tmp_path, monkeypatch):
    path = write_lines(tmp_path / "r.jsonl", [*LINES, *closed_loop(2, 4, tags={"phase": "steady"})])
    options = {"slo": ["ttft_ms:500", "tpot_ms:50"], "by": ["phase", "users"], "where": ["id not in ('a', 'b')"]}
    options |= {"warmup": "1", "percentiles": [50, 99.9], "slice": "2s"}
    expected = open_run(path, tokenizer=tiny, **options).report().to_dict()
    assert expected["goodput"] and expected["groups"] and expected["requests"]["filtered"] == 2

    flags = [f"--{name}={value}" for name in ("slo", "by", "where") for value in options[name]]
    assert report(path, "-t", tiny, *flags, "--warmup=1", "--percentiles=50,99.9", "--slice=2s") == expected
    (tmp_path / "config.json").write_text(json.dumps(options))
    assert open_run(path, tokenizer=tiny, config=tmp_path / "config.json").report().to_dict() == expected
    for name, value in options.items():
        monkeypatch.setenv(f"TOKENLANE_{name.upper()}", value if isinstance(value, str) else ",".join(map(str, value)))
    assert open_run(path, tokenizer=tiny).report().to_dict() == expected
    assert "unknown tag 'nope'" in tokenlane("report", path, "-t", tiny, "--by", "nope", status=2).stderr


def test_a_tag_s_values_are_those_that_arrow_finds():
    tags = pa.array([[("a", "1"), ("b", "2")], [], None, [("b", "3")], [("a", "")]], pa.map_(pa.string(), pa.string()))
    for part in (tags, tags[1:], tags[1:4], tags[:0], pa.array([], tags.type)):
        for name in "abc":
            assert tag_values(part, name) == pc.map_lookup(part, name, "first")
