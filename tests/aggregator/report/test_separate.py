"""Rates of separate tests are never added or averaged."""

import itertools

import pytest

from aggregator.live.snapshot import Running
from aggregator.model.options import with_defaults
from aggregator.store.ledger import Ledger
from tests.aggregator.report.records import closed_loop, message
from tests.aggregator.report.test_snapshot import replay
from tests.models import model
from tests.support import codes, write_lines
from tokenlane import Aggregator, SetupError, compare, open_run

HOUR = 3_600_000


def sweep(levels=(1, 2, 4), step_ms=10_000, tag="concurrency"):
    return [line for n, users in enumerate(levels) for line in closed_loop(users, 10, n * step_ms, tags={tag: users})]


def speeds(parts):
    return [part.throughput.requests_per_s for part in parts]


def has_no_rate(data):
    return set(data["throughput"].values()) == {None} and not (data.get("slices") or data.get("steady_state"))


@pytest.mark.parametrize("step_ms", [0, 10_000, HOUR], ids=["own clocks", "back to back", "apart"])
def test_a_sweep_has_rates_only_for_its_levels(run_of, step_ms):
    run = run_of(sweep(step_ms=step_ms), percentiles=[50])
    report = run.report(slo="ttft_ms:500", definition="all", slice="5s")
    data = report.to_dict()
    assert has_no_rate(data) and all(map(has_no_rate, data["definitions"].values()))
    assert (report.goodput.requests_per_s, report.goodput.output_tokens_per_s, report.goodput.share) == (None, None, 1)
    assert (report.unpooled.by, speeds(report.levels), report.groups) == (["concurrency"], [1, 2, 4], [])
    assert codes(data) == [report.unpooled.code] == ["several_load_levels"] and report.complete
    assert "Throughput      none for a sweep" in str(report) and "no pooled throughput" in repr(report)
    grouped = run.report(by="concurrency")
    assert grouped.unpooled and not grouped.warnings and speeds(grouped.groups) == [1, 2, 4]
    assert speeds([run.report(where="concurrency=2")]) == [2]


def test_a_group_that_is_a_sweep_has_no_rate(run_of):
    lines = [line | {"tags": line["tags"] | {"model": model}} for model in "ab" for line in sweep()]
    report = run_of(lines).report(by="model")
    assert speeds(report.groups) == [None, None]
    assert message(report.to_dict(), "several_load_levels").startswith("in model=a, ")
    assert report.groups[0].unpooled.by == ["model", "concurrency"]


def test_a_level_that_is_run_twice_is_two_tests(run_of):
    report = run_of(sweep((1, 2, 1), HOUR)).report()
    assert (report.unpooled.by, speeds(report.levels)) == (["concurrency", "test_number"], [1, 1, 2])


def test_pages_show_no_pooled_rate_or_timeline(run_of, tmp_path):
    many, few = run_of(sweep(range(1, 9))).report(), run_of(closed_loop(1, 9) + closed_loop(2, 9, HOUR)).report()
    for result, timeline in ((many, True), (compare(many, many), False), (few, True)):
        result.write_html(tmp_path / "page")
        page = (tmp_path / "page").read_text()
        assert ("Requests in flight" in page) == timeline and "Overall" not in page
        assert ("no throughput or timeline in common" in page) == timeline  # sweeps are compared level by level


def test_a_sweep_s_rates_are_compared_level_by_level(run_of):
    run = run_of(sweep())
    for by in ((), "concurrency"):
        comparison = compare(run, run, fail_on="requests_per_s:5%", by=by)
        assert comparison.passed and [gate.a for gate in comparison.gates] == [1, 2, 4]


def test_two_tests_in_one_file(run_of):
    run = run_of(closed_loop(2, 10) + closed_loop(2, 10, 70_000))
    report = run.report()
    assert has_no_rate(report.to_dict()) and report.peak is None
    assert speeds(report.levels) == speeds(run.report(by="test_number").groups) == [2, 2]
    assert "60.0 s between them" in message(report.to_dict(), "separate_runs")
    assert run.report(where="test_number=2", warmup=4).requests.ok == 16
    with pytest.raises(SetupError, match="give it alone"):
        run.report(where="test_number::int > 1")


def test_a_short_stall_does_not_part_a_test(report_of):
    assert report_of(closed_loop(2, 10) + closed_loop(2, 10, 15_000))["throughput"]["requests_per_s"] == 1.6


def test_a_sweep_with_no_tags_is_named_by_the_load_measured(run_of):
    run = run_of([line for n, users in enumerate((4, 1, 16)) for line in closed_loop(users, 10, n * 11_000)])
    report = run.report(slo="ttft_ms:500")
    assert [level.tags for level in report.levels] == [{"measured_concurrency": it} for it in ("1", "4", "16")]
    assert report.unpooled.code == "several_load_levels" and report.capacity.tags == {"measured_concurrency": "16"}
    assert speeds(report.levels) == speeds(run.report(by="measured_concurrency", warmup="2s").groups) == [1, 4, 16]
    assert speeds([run.report(where="measured_concurrency=4")]) == [4]
    assert [gate.a for gate in compare(run, run, fail_on="requests_per_s:5%").gates] == [1, 4, 16]


def test_an_untagged_level_that_comes_again_is_numbered(run_of):
    report = run_of([line for n, users in enumerate((1, 4, 1)) for line in closed_loop(users, 10, n * 11_000)]).report()
    assert (report.unpooled.by, speeds(report.levels)) == (["measured_concurrency", "test_number"], [1, 1, 4])


@pytest.mark.parametrize("tag", ["level", "stage", "run"])
def test_a_tag_that_states_no_load_names_levels_only_if_they_ran_in_turn(run_of, tag):
    mixed = [line | {"tags": {tag: n % 2}} for n, line in enumerate(closed_loop(4, 10))]
    assert speeds([run_of(mixed).report()]) == [4]
    assert speeds(run_of(sweep(tag=tag)).report().levels) == [1, 2, 4]


def test_a_choice_of_requests_makes_no_pause(run_of):
    lines = [line | {"tags": {"late": 5 <= n < 55}} for n, line in enumerate(closed_loop(1, 60))]
    assert run_of(lines).report(where="late=false").throughput.duration_s == 60


@pytest.mark.parametrize(
    ("users", "begin_ms", "rate"),
    [(3, 0, 5), (2, 10_000, 2), (8, 10_000, None), (2, 15_000, None)],
    ids=["together", "a rotated log", "the next level", "a later test"],
)
def test_inputs(tiny, tmp_path, users, begin_ms, rate):
    paths = (
        write_lines(tmp_path / "a", closed_loop(2, 10)),
        write_lines(tmp_path / "b", closed_loop(users, 10, begin_ms)),
    )
    report = open_run(*paths, tokenizer=tiny, shards=0).report()
    assert report.throughput.requests_per_s == rate
    assert rate or (report.unpooled.by, speeds(report.levels)) == (["source"], [2, users])


@pytest.mark.parametrize(("begin_ms", "rate"), [(0, 4), (10_000, None), (HOUR, None)])
def test_a_run_directory_that_is_used_twice(tiny, tmp_path, begin_ms, rate):
    for begin in (0, begin_ms):
        with Aggregator(tiny, tmp_path, live="off", shards=0) as agg:
            replay(agg, *closed_loop(2, 10, begin))
        assert agg.snapshot()["throughput"]["requests_per_s"] == 2  # of its own test
    run = open_run(tmp_path, shards=0)
    data, followed, ledger = run.report().to_dict(), Running(with_defaults({})), Ledger(*run._sources.parts())
    ledger.refresh()
    followed.update(ledger)
    assert data["throughput"]["requests_per_s"] == followed.figures["throughput"]["requests_per_s"] == rate
    assert data["unpooled"] == followed.figures["unpooled"] and followed.figures["tokens"]["output"] == 400


def test_a_runner_s_snapshot_of_a_sweep(tiny):
    with Aggregator(tiny, live="off", shards=0) as agg:
        for users in (1, 2):
            agg.request({"prompt": "a"}, tags={"users": users}).finish()
        assert agg.drain().to_dict()["unpooled"] == agg.snapshot()["unpooled"]
        assert has_no_rate(agg.snapshot()) and codes(agg.snapshot()) == ["several_load_levels"]


def test_a_snapshot_remembers_a_cut_that_has_passed_out_of_view(tiny):
    with Aggregator(tiny, live="off", shards=0) as agg:
        for users, begin_s in ((2, 0), (4, 1001)):
            for second, _ in itertools.product(range(begin_s, begin_s + 1000 * users // 2), range(users)):
                agg.request({"prompt": "a"}, t_ns=second * 10**9).finish(t_ns=(second + 1) * 10**9)
            assert agg.drain().to_dict()["unpooled"] == agg.snapshot()["unpooled"]
        assert codes(agg.snapshot()) == ["several_load_levels"]


def test_bursts_are_one_test_until_they_are_half_an_hour_apart(run_of):
    def tests(*starts_s):
        return len(run_of([line for at in starts_s for line in closed_loop(30, 1, at * 1000)]).report().levels) or 1

    assert [tests(0, every_s, 2 * every_s) for every_s in (20, 900, 3600)] == [1, 1, 3]
    assert [tests(0, 5), tests(0, 120), tests(0, 180, 600)] == [1, 2, 3]


@pytest.mark.parametrize(("levels", "warned"), [((1, 2), False), ((1, 2, 2), True), ((2, 2), True)])
def test_files_without_wall_times_are_warned_of_only_if_a_rate_joins_them(tmp_path, levels, warned):
    files = [
        write_lines(tmp_path / f"{n}.jsonl", closed_loop(users, 10, n, tags={"users": users}))
        for n, users in enumerate(levels)
    ]
    report = open_run(*files, tokenizer=model("smollm2")).report()
    assert ("no_clock_anchor" in codes(report.to_dict())) == warned


@pytest.mark.parametrize("levels", [range(20, 33, 2), range(8, 13)])
def test_a_sweep_in_small_steps_is_not_joined_step_by_step(run_of, levels):
    run = run_of([line for n, users in enumerate(levels) for line in closed_loop(users, 5, n * 8000)])
    assert speeds(run.report().levels) == list(levels)
