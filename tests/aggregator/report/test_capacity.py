"""Capacity, peak and gates, on sweeps whose answer is known and on real ones."""

import csv
import io
import json

import pytest

from tests.fixtures import fixture
from tests.models import shared
from tests.support import record, report, tokenlane, write_lines
from tokenlane import Aggregator, SetupError, compare, open_run

SLO = "ttft_ms:200"


def level(users, late=0, failed=0, each=100, tag="concurrency", tpot_ms=100, **tags):
    """Each user sends requests of one second and ten tokens, back to back. The first few are late, or fail."""
    lines = []
    for n in range(users * each):
        ttft, pace = (550, 50) if n < late else (100, tpot_ms)
        fields = {"status": 503} if late <= n < late + failed else {}
        start = users * 1e6 + n // users * (100 + 9 * tpot_ms)
        lines.append(record(f"{users}-{n}", start, ttft, pace, 10, tags={tag: users, **tags}, **fields))
    return lines


def sweep():
    """Level 4 is exactly at 99%, and level 8 just under it."""
    return level(1) + level(2) + level(4, late=4) + level(8, late=7, failed=2) + level(16, late=900, failed=600)


def test_capacity_is_the_highest_level_that_meets_the_limits(run_of):
    run = run_of(sweep())
    found = run.report(slo=SLO, gpus=8)
    capacity = found.capacity
    assert (capacity.verdict, capacity.tags, capacity.attainment) == ("found", {"concurrency": "4"}, 0.99)
    assert (capacity.output_tokens_per_s, capacity.output_tokens_per_s_per_gpu) == (40, 5)
    assert capacity.total_tokens_per_s == 40 + 4 * run.get("1-0").isl
    assert capacity.next.tags == {"concurrency": "8"} == found.failures_begin.tags
    assert capacity.next.missed == {"ttft_ms": 7, "failed": 2, "unfinished": 0}
    assert capacity.too_few == capacity.missed_below == []
    assert str(found).splitlines()[2].startswith("Capacity        concurrency=4: 40.00 tokens/s out (5.00 per GPU")
    for share in ("98%", 98, 0.98):
        assert run.report(slo=SLO, attainment=share, by=["concurrency"]).capacity.tags == {"concurrency": "8"}
    assert run.report(slo=SLO, attainment="100%").capacity.tags == {"concurrency": "2"}


def test_without_limits_the_peak_leads(run_of):
    found = run_of(level(1) + level(8) + level(16, failed=1200)).report()
    assert (found.capacity, found.peak.tags, found.peak.output_tokens_per_s) == (None, {"concurrency": "8"}, 80)
    assert not found.peak.at_highest_load and found.failures_begin.error_rate == 0.75
    assert str(found).splitlines()[2].startswith("Peak")


@pytest.mark.parametrize(
    ("lines", "verdict", "users", "words"),
    [
        (level(1, late=5) + level(2, late=9), "none_passes", None, "at no level do 99%"),
        (level(1) + level(2), "highest_passes", "2", "the highest level tried still passes"),
        (
            level(1) + level(2, each=10) + level(4, late=90),
            "found",
            "2",
            "too few requests to tell 99% at concurrency=2;",
        ),
        (level(1) + level(2, each=10, late=1), "found", "1", "too few requests to tell 99% at concurrency=2;"),
        (level(1, late=5) + level(2) + level(4, late=9), "found", "2", "though a higher one passes: concurrency=1"),
    ],
)
def test_it_says_where_the_answer_is_open(run_of, lines, verdict, users, words):
    found = run_of(lines).report(slo=SLO)
    assert (found.capacity.verdict, found.capacity.tags) == (verdict, users and {"concurrency": users})
    assert words in " ".join(str(found).split())


def test_levels_are_in_order_of_load_and_not_of_name(run_of):
    names = {1: "sync", 16: "max", 4: "steady"}
    lines = [it | {"tags": {"stage": names[n]}} for n in names for it in level(n, late=(n == 16) * 99)]
    capacity = run_of(lines).report(slo=SLO).capacity
    assert (capacity.tags, capacity.next.tags) == ({"stage": "steady"}, {"stage": "max"})


def test_requests_that_a_levels_end_cut_short_are_no_misses_unless_they_were_late(run_of):
    def cut(users, ttft_ms):
        start = users * 1e6 + 100_000
        return [record(f"x{n}", start, ttft_ms, tags={"concurrency": users}, cancelled=True) for n in range(8)]

    found = run_of(level(1) + cut(1, 100) + level(2) + cut(2, 900)).report(slo=SLO)
    assert (found.capacity.tags, found.capacity.next.missed["unfinished"]) == ({"concurrency": "1"}, 8)
    assert (found.levels[0].goodput.cut_short, found.levels[0].goodput.share) == (8, 100 / 108)


def test_what_is_not_one_sweep_has_no_capacity(run_of, report_of):
    assert run_of(level(4)).report(slo=SLO).peak is None
    both = [it for model in "ab" for n in (1, 2) for it in level(n, model=model)]
    apart = [it for n in (1, 2, 4, 8) for it in level(n, model=n > 2)]
    lopsided = [it for n in (1, 2, 4) for it in level(n, model=n > 2)]
    for lines in (both, apart, lopsided):
        data = report_of(lines, slo=SLO, by=["model", "concurrency"])
        assert (data["capacity"], data["peak"], len(data["sweeps"])) == (None, None, 2)


def engines(tag="concurrency", loads=(1, 2, 4, 8), **limits):
    """Each engine is late at the loads past its limit. They run an hour apart."""
    lines = []
    for hour, (engine, most) in enumerate(limits.items()):
        for line in (it for n in loads for it in level(n, late=10 * (n > most), each=20, tag=tag, engine=engine)):
            for timed in (line, *line["chunks"]):
                timed |= {key: value + hour * 36 * 10**12 for key, value in timed.items() if key.endswith("_ns")}
            line["request"] = line["request"] | {"model": f"org/{engine}"}
            lines.append(line)
    return lines


@pytest.mark.parametrize(
    ("tag", "by", "names"),
    [
        ("concurrency", ["engine", "concurrency"], ["engine", "concurrency"]),
        ("concurrency", ["concurrency", "engine"], ["engine", "concurrency"]),
        ("concurrency", ["model", "concurrency"], ["model", "concurrency"]),
        ("concurrency", [], ["engine", "concurrency"]),
        ("step", ["engine", "step"], ["engine", "step"]),
        ("step", ["engine", "measured_concurrency"], ["engine", "measured_concurrency"]),
    ],
)
def test_three_configurations_at_four_loads_have_three_capacities(run_of, tag, by, names):
    found = run_of(engines(tag, a=2, b=8, c=4)).report(slo=SLO, by=by, require="capacity.output_tokens_per_s>=30")
    which, load = names
    assert [(it.tags[which][-1], it.capacity.tags[load], it.capacity.verdict) for it in found.sweeps] == [
        ("b", "8", "highest_passes"),
        ("c", "4", "found"),
        ("a", "2", "found"),
    ]
    assert [it.capacity.output_tokens_per_s for it in found.sweeps] == [80, 40, 20]
    assert {it.peak.tags[load] for it in found.sweeps} == {"8"} and found.capacity is None
    assert [(gate.tags[which][-1], gate.result) for gate in found.gates] == [
        ("b", "passed"),
        ("c", "passed"),
        ("a", "failed"),
    ]
    assert set(found.unpooled.by) >= set(names)
    text = str(found)
    assert text.index("rank") < text.index("Capacity") < text.index("flight") < text.index("All levels")


def test_sweeps_are_ranked_by_peak_without_limits_and_last_with_no_capacity(run_of, tmp_path):
    run = run_of(engines(a=0, b=1) + engines(loads=[16], _=0, __=0, c=16)[640:])
    by = ["engine", "concurrency"]
    assert run.report(by=by).sweeps[0].tags == {"engine": "c"}
    found = run.report(slo=SLO, by=by, require="capacity.concurrency>=1")
    assert [it.tags["engine"] for it in found.sweeps] == ["c", "b", "a"]
    assert (found.gates[-1].result, found.gates[-1].reason) == ("failed", "no level meets the limits")


def test_a_file_for_each_configuration_is_a_sweep_each(tmp_path, tiny):
    lines = engines(a=2, b=4)
    files = [write_lines(tmp_path / name, [it for it in lines if it["tags"]["engine"] == name]) for name in "ab"]
    found = open_run(*files, tokenizer=tiny).report(slo=SLO, by=["source", "concurrency"])
    assert [(it.tags["source"][-1], it.capacity.tags["concurrency"]) for it in found.sweeps] == [("b", "4"), ("a", "2")]


def test_by_takes_a_column_unless_a_tag_has_its_name(run_of):
    lines = [record("a", status=500), record("b", 1, tokens=3), record("c", 2, tags={"osl": "mine"})]
    run = run_of(lines)
    assert [(it.tags["status"], it.requests.total) for it in run.report(by=["status"]).groups] == [
        ("failed", 1),
        ("ok", 2),
    ]
    assert [it.tags["osl"] for it in run.report(by=["osl"]).groups] == ["mine", None]


def test_a_price_gives_the_cost_of_tokens_at_every_level(run_of):
    run = run_of(sweep())
    found = run.report(slo=SLO, cost_per_hour=3.6, require="capacity.cost_per_million_output_tokens<=25")
    assert found.passed and found.capacity.cost_per_million_output_tokens == pytest.approx(1000 / 40)
    for rates in (level.throughput for level in found.levels):
        assert rates.cost_per_million_total_tokens == pytest.approx(1000 / rates.total_tokens_per_s)
    assert found.throughput.cost_per_million_output_tokens is None  # a sweep has no rate in common
    assert "25.00 for a million tokens out" in " ".join(str(found).split())
    assert run.report().levels[0].throughput.cost_per_million_output_tokens is None
    with pytest.raises(SetupError, match="--cost-per-hour"):
        run.report(require="cost_per_million_total_tokens<1")


def test_a_user_s_speed_is_shown_at_its_slow_end(run_of):
    found = run_of([record(str(n), n, tpot_ms=100 if n < 20 else 10) for n in range(100)]).report()
    speed = found.metrics.tokens_per_s_per_user
    assert (speed.p1, speed.p10, speed.p50, speed.p99) == pytest.approx((10, 10, 100, 100))
    assert "Speed per user  p50 100.0, p10 10.00, p1 10.00 tokens/s; p1 is the slow end" in str(found)


def test_the_real_sweep_of_vllms_rust_client():
    folder = fixture("runs/vllm-rust/sweep")
    data = report(folder, "--counts", "server", "--slo", "tpot_ms:150", "--attainment", "75%", "--gpus", 2)
    (stated,) = (it for it in data["levels"] if it["tags"] == {"max_concurrency": "2"})
    capacity = data["capacity"]
    assert capacity["tags"] == data["peak"]["tags"] == stated["tags"] and capacity["next"]["missed"]["tpot_ms"] == 4
    assert capacity["output_tokens_per_s_per_gpu"] == pytest.approx(20.28 / 2, abs=0.01)
    done = tokenlane("report", folder, "--counts", "server", "--require", "error_rate<30%", status=1)
    assert done.stderr.count("gate failed") == 1 and "max_concurrency=1 is 50.00%, and must be under 30%" in done.stderr


def test_the_real_sweep_of_guidellm():
    run = open_run(shared("public/guidellm-0.6-dev.json.gz"), counts="server")
    good = "count(*) filter (status = 'ok' and ttft_ms <= 1000 and coalesce(tpot_ms, 0) <= 100) / count(*)"
    shares = {
        it["run"]: it["share"] for it in run.query(f"select tags['run'] run, {good} as share from requests group by 1")
    }
    assert [name for name in sorted(shares) if shares[name] >= 0.99] == ["1", "4"]
    found = run.report(slo="ttft_ms:1000,tpot_ms:100", require=["capacity.output_tokens_per_s>80", "error_rate<3%"])
    assert (found.capacity.tags, found.capacity.next.tags, found.peak.tags) == tuple({"run": n} for n in "452")
    assert [(gate.figure, gate.tags) for gate in found.gates if gate.result == "failed"] == [
        ("error_rate", {"run": "5"})
    ]


@pytest.mark.parametrize(
    ("gate", "failed"),
    [
        ("ttft_ms.p50<=100", ["16"]),
        ("ttft_ms.p99.5 <= 100", ["4", "8", "16"]),
        ("metrics.ttft_ms.max<100", ["1", "2", "4", "8", "16"]),
        ("error_rate<1%", ["16"]),
        ("error_rate==0", ["8", "16"]),
        ("output_tokens_per_s>=20", ["1"]),
        ("goodput.share>=0.99", ["8", "16"]),
        ("capacity.output_tokens_per_s_per_gpu>=20", []),
        ("peak.output_tokens_per_s>1e3", [None]),
    ],
)
def test_a_gate_judges_each_level(run_of, gate, failed):
    found = run_of(sweep()).report(require=gate, slo=SLO, gpus=2)
    assert [it.tags.get("concurrency") for it in found.gates if it.result == "failed"] == failed
    assert found.passed == (not failed)


def test_a_null_figure_fails_its_gate_and_says_why(tiny, tmp_path):
    with Aggregator(tiny, tmp_path, require="tpot_ms.p50<=50") as aggregator:
        aggregator.request({"prompt": "a"}).fail("down")
        assert not aggregator.drain().passed
    done = tokenlane("drain", tmp_path, "--require", "tpot_ms.p50<=50", "--json", status=1)
    assert "has no value: no request succeeded" in done.stderr and not json.loads(done.stdout)["passed"]
    assert "Gate passed" in tokenlane("drain", tmp_path, "--require", "requests.failed<2").stdout


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"require": "ttft_ms.p99"}, "in quotes"),
        ({"require": "ttft.p99<5"}, "did you mean 'ttft_ms'"),
        ({"require": "ttft_ms<5"}, "name a percentile"),
        ({"require": "ttft_ms.p101<5"}, "name a percentile"),
        ({"require": "ttft_ms.p99<5%"}, "no share"),
        ({"require": "error_rate<5"}, "like 5%"),
        ({"require": "error_rate<1"}, "like 5%"),
        ({"require": "goodput.share>0.9"}, "--slo"),
        ({"require": "output_tokens_per_s_per_gpu>1"}, "--gpus"),
        ({"attainment": "101%"}, "like 99%"),
        ({"attainment": "most"}, "like 99%"),
        ({"gpus": 0}, "gpus"),
    ],
)
def test_a_mistake_is_refused_before_the_test(tiny, options, words):
    with pytest.raises(SetupError, match=words):
        Aggregator(tiny, **options)


def test_compare_pairs_the_levels_of_two_sweeps(run_of):
    a, b = run_of(level(1) + level(2) + level(4)), run_of(level(1) + level(2) + level(4, tpot_ms=150))
    found = compare(a, b, fail_on="output_tokens_per_s:5%", slo="tpot_ms:120")
    assert [(it.tags["concurrency"], it.result) for it in found.gates] == [
        ("1", "passed"),
        ("2", "passed"),
        ("4", "failed"),
    ]
    assert "Capacity of A   at least concurrency=4" in str(found) and "Capacity of B   concurrency=2" in str(found)
    assert compare(a, run_of(level(2))).to_dict()["groups"] == []
    assert compare(b, a, require="tpot_ms.max<120").passed and not compare(a, b, require="tpot_ms.max<120").passed


def test_compare_gates_on_the_error_rate(tiny, tmp_path):
    a, b = (write_lines(tmp_path / str(n), level(4, failed=n)) for n in (0, 20))
    done = tokenlane("compare", a, b, "-t", tiny, "--fail-on", "error_rate", status=1)
    assert "Failed requests" in done.stdout and "rose from 0% to 5.00%" in done.stderr
    assert compare(a, b, tokenizer=tiny, fail_on="error_rate:6%").passed
    better = compare(b, a, tokenizer=tiny, fail_on="error_rate")
    assert better.passed and better.changes["error_rate"].verdict == "better"


def test_csv_has_a_row_for_each_group_and_no_formula(tiny, tmp_path):
    names = ["=cmd|' /C calc'!A0", '@a,"b"\nc', "-1"]
    path = write_lines(tmp_path / "in", [record(str(n), tags={"+t": name}) for n, name in enumerate(names)])
    rows = list(
        csv.DictReader(io.StringIO(tokenlane("report", path, "-t", tiny, "--by", "+t", "--format", "csv").stdout))
    )
    assert sorted(row["'+t"] for row in rows) == sorted("'" + name.replace("\n", "\\n") for name in names)
    assert {(row["ttft_ms.p50"], row["requests.ok"], row["cache_hit_rate"]) for row in rows} == {("100.0", "1", "")}
    assert len(open_run(path, tokenizer=tiny).report().to_csv().splitlines()) == 2
    assert "not both" in tokenlane("report", path, "-t", tiny, "--json", "--format", "csv", status=2).stderr


def test_markdown_and_a_notebook_keep_users_text_as_text(run_of):
    from markdown_it import MarkdownIt

    name = "a|b\\|*c* _d_ `e` [f](g) <img src=x> &amp; $h$ ![i](j)"
    found = run_of(level(1, tag="users", x=name) + level(2, tag="users", x=name)).report(slo=SLO, by=["x", "users"])
    escaped = name.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    for page in (MarkdownIt().enable("table").render(found.to_markdown()), found._repr_html_()):
        assert f"<td>{escaped} 2</td>" in page and "Capacity:" in page
        assert not any(tag in page for tag in ("<img", "<em", "<code", "<a "))


def test_a_level_that_the_warm_up_empties_does_not_pass(run_of):
    run = run_of(level(1, each=110) + level(2, each=110) + level(64, late=320, each=5))
    for by in ([], ["concurrency"]):
        found = run.report(slo=SLO, warmup="10s", require="ttft_ms.p99<=200", by=by)
        assert (found.capacity.verdict, found.capacity.too_few) == ("found", [{"concurrency": "64"}])
        assert [it.tags for it in found.gates if it.result == "failed"] == [{"concurrency": "64"}]
        assert "leaves no request of concurrency=64" in str(found)
    assert not run.report(warmup="10s", where="concurrency!=2", require="ttft_ms.p99<=200").passed


def test_a_sweep_that_comes_back_to_a_level_is_two_tests_of_it(run_of):
    loads = [1, 2, 4, 2, 1]
    lines = [
        record(f"{step}-{n}", (step * 20 + n // users) * 1000, 100, 100, 10, tags={"users": users})
        for step, users in enumerate(loads)
        for n in range(20 * users)
    ]
    levels = run_of(lines).report().levels
    assert [it.throughput.output_tokens_per_s for it in levels] == [10 * users for users in sorted(loads)]
    assert run_of(lines).report(by="users").groups[0].throughput.output_tokens_per_s is None


def test_a_request_that_hung_until_the_end_misses_the_limits(run_of):
    hung = [record(f"x{n}", 2e6 + 70_000, tags={"concurrency": 2}, cancelled=True) for n in range(8)]
    hung = [it | {"end_ns": it["start_ns"] + 30 * 10**9} for it in hung]
    capacity = run_of(level(1) + level(2) + hung).report(slo="tpot_ms:200").capacity
    assert (capacity.tags, capacity.next.missed["unfinished"]) == ({"concurrency": "1"}, 8)


def test_a_level_that_fails_at_once_and_untagged_requests_do_not_upset_the_order(run_of):
    down = [it | {"end_ns": it["start_ns"] + 10**6, "chunks": []} for it in level(8, failed=800, tag="stage")]
    burst = [it | {"tags": {}} for it in level(32, each=5)]
    found = run_of(level(1, tag="stage") + level(2, tag="stage") + down + burst).report(slo=SLO)
    assert (found.capacity.tags, found.capacity.next.tags) == ({"stage": "2"}, {"stage": "8"})
    assert "160 requests with no tag that names the load" in str(found)


def test_numbered_levels_go_by_the_load_that_they_state(run_of):
    def runs(*rates):
        return run_of(
            [it for n, rate in enumerate(rates, 1) for it in level(n, late=9 * (n == 1), tag="run", rate=rate)]
        )

    found = runs(30, 10, 20).report(slo=SLO, by="run")
    assert (found.capacity.load, found.capacity.next.tags) == ({"rate": "20"}, {"run": "1"})
    assert "run=3, rate=20:" in str(found)
    assert "run=2 has rate=10 in A and rate=15 in B" in str(compare(runs(30, 10), runs(30, 15), by="run"))
