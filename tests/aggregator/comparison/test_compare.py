import json

import pytest

from tests.aggregator.comparison.simulated import records, run
from tests.fixtures import fixture
from tests.models import model
from tests.support import MS, chat, codes, record, tokenlane, write_lines
from tokenlane import Aggregator, SetupError, compare, open_run


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    options = {"base": {}, "same": {}, "slow": {"slower": 1.2}}
    return {name: run(folder / f"{name}.jsonl", seed, **own) for seed, (name, own) in enumerate(options.items())}


@pytest.fixture
def against(files, tiny, tmp_path):
    """Compare with the base: a named file, or records."""

    def data(other, base="base", **options):
        a, b = (
            files[side] if isinstance(side, str) else write_lines(tmp_path / name, side)
            for name, side in (("a", base), ("b", other))
        )
        return compare(a, b, **{"tokenizer": tiny} | options).to_dict()

    return data


def results(data):
    return [gate["result"] for gate in data["gates"]]


def stored(folder, tokenizer, tpot_ms=10, **options):
    with Aggregator(tokenizer, folder, live="off", **options) as agg:
        for n in range(20):
            request = agg.request(chat(), t_ns=n * 1000 * MS)
            for token in range(5):
                request.chunk(" a", t_ns=(n * 1000 + 100 + token * tpot_ms) * MS)
            request.finish(usage={"prompt_tokens": 9, "completion_tokens": 5}, t_ns=(n * 1000 + 500) * MS)
        return agg.drain()


def test_verdicts_follow_each_figure_s_direction(against):
    slower, faster = against("slow")["changes"], against("base", "slow")["changes"]
    for figure in ("tpot_ms.p50", "chunk_gap_ms.mean", "tokens_per_s_per_user.p50", "throughput.output_tokens_per_s"):
        assert (slower[figure]["verdict"], faster[figure]["verdict"]) == ("worse", "better")
    assert slower["ttft_ms.p50"]["verdict"] == "within noise"
    low, high = slower["tpot_ms.p50"]["interval_pct"]
    assert 15 < low < 20 < high < 25


def test_a_run_equals_itself_and_its_figures_are_its_report_s(against, files, tiny):
    data = against("base")
    for change in data["changes"].values():  # nothing is a percentage of 0
        assert (change["change_pct"], change["verdict"]) == (0 if change["a"] else None, "within noise")
    assert data["a"] == open_run(files["base"], tokenizer=tiny).report().to_dict()
    assert data["changes"]["tpot_ms.p99"]["a"] == data["a"]["metrics"]["tpot_ms"]["p99"]
    assert data["warnings"] == []


def test_the_order_of_a_file_changes_nothing(against):
    lines = records(5, users=1)
    assert against(lines)["changes"] == against(lines[1::2] + lines[::2])["changes"]


@pytest.mark.parametrize(
    ("gate", "result"),
    [
        ("tpot_ms.p50:5%", "failed"),
        ("tpot_ms.p50:30%", "passed"),
        ("tpot_ms.p75.0:5%", "failed"),
        ("tpot_ms.mean : 0%", "failed"),
        ("ttft_ms.p50:1%", "passed"),
        ("output_tokens_per_s:5%", "failed"),
        ("throughput.requests_per_s:20%", "passed"),
        ("tpot_ms.p99.9:5%", "unjudged"),
        ("scheduled_ttft_ms.p50:5%", "unjudged"),
    ],
)
def test_gates(against, gate, result):
    data = against("slow", fail_on=gate)
    assert results(data) == [result]
    assert data["passed"] == (result == "passed")
    assert ("gate_unjudged" in codes(data)) == (result == "unjudged")


def test_a_gain_fails_no_gate(against):
    assert against("base", "slow", fail_on=["tpot_ms.p50:0%", "requests_per_s:0%"])["passed"]


def test_a_gate_that_may_hide_a_loss_says_so(against):
    data = against("slow", fail_on="tpot_ms.p50:20%")
    assert (results(data), codes(data)) == (["passed"], ["gate_inconclusive"])


def test_a_change_of_exactly_the_limit_passes(against):
    a, b = ([record(str(n), n * 500, tpot_ms=tpot) for n in range(50)] for tpot in (10, 11))
    assert results(against(b, a, fail_on=["tpot_ms.p50:10%", "tpot_ms.p50:9.9%"])) == ["passed", "failed"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fail_on": "tpot.p50:5%"}, "did you mean 'tpot_ms'.*known: .*e2e_ms"),
        ({"fail_on": "throughput.tokens:5%"}, "known: .*throughput.output_tokens_per_s"),
        ({"fail_on": "tpot_ms.p50:5"}, "like tpot_ms.p50:5%"),
        ({"fail_on": "tpot_ms.p50:-5%"}, "like tpot_ms.p50:5%"),
        ({"fail_on": "tpot_ms:5%"}, "mean or a percentile"),
        ({"fail_on": "tpot_ms.p100:5%"}, "between 0 and 100"),
        ({"fail_on": "requests_per_s:100%"}, "could never fail"),
        ({"fail_on": "goodput.requests_per_s:5%"}, "--slo"),
        ({"definition": "all"}, "one definition"),
        ({"by": "colour"}, "base.jsonl: unknown tag 'colour'; known: source"),
    ],
)
def test_mistakes_are_named(against, options, message):
    with pytest.raises(SetupError, match=message):
        against("same", **options)


@pytest.mark.parametrize(("lines", "as_b"), [(records(1, 20, status=500), "failed"), (records(1, 3), "unjudged")])
def test_no_gate_passes_without_evidence(against, lines, as_b):
    for sides, result in (((lines, "base"), as_b), (("base", lines), "unjudged")):
        data = against(*sides, fail_on="tpot_ms.p50:5%")
        assert (results(data), data["passed"]) == ([result], False)
        assert data["changes"]["tpot_ms.p50"]["interval_pct"] is None
        json.dumps(data, allow_nan=False)


def test_an_empty_run_is_compared_with_nulls(tiny, tmp_path, files):
    Aggregator(tiny, tmp_path / "empty").close()
    comparison = compare(files["base"], tmp_path / "empty", fail_on="requests_per_s:5%")
    assert {change["b"] for change in comparison.to_dict()["changes"].values()} == {None}
    assert not comparison.passed and "cannot be judged: B: no request has this figure" in str(comparison)


def test_a_throughput_that_falls_to_nothing_fails_its_gate(against):
    data = against(records(1, status=500), fail_on="requests_per_s:50%")
    assert results(data) == ["failed"]
    assert "failures_differ" in codes(data)


def test_goodput(against):
    data = against("slow", slo="tpot_ms:23", fail_on="goodput.requests_per_s:20%")
    assert results(data) == ["failed"]


def sweep(seed, slower=1.0, levels=(1, 8)):
    return [
        line
        for users in levels
        for line in records(
            seed + users, 200, users * (slower if users == 8 else 1), users, begin_ms=users * 1e5, tags={"c": users}
        )
    ]


def test_each_group_is_judged(against):
    a, b = sweep(10), sweep(20, 1.2)
    data = against(b, a, by="c", fail_on="tpot_ms.p50:5%")
    assert [(gate["tags"], gate["result"]) for gate in data["gates"][1:]] == [
        ({"c": "1"}, "passed"),
        ({"c": "8"}, "failed"),
    ]
    assert against(b, a, where="c=8")["changes"] == data["groups"][1]["changes"]
    assert [group["tags"] for group in against(b, a)["groups"]] == [{"measured_concurrency": it} for it in "18"]


def test_a_run_that_drifts_is_pointed_out(against):
    lines = [record(str(n), 1000 * n, tpot_ms=10 + n / 10) for n in range(500)]
    assert "drift" in codes(against(lines, lines))


def test_a_group_that_one_side_lacks_is_not_passed(against):
    data = against(sweep(20, levels=[1]), sweep(10), by="c", fail_on="tpot_ms.p50:5%")
    assert results(data)[-1] == "unjudged"
    assert "groups_differ" in codes(data)


def test_the_warm_up_cut_and_percentiles_apply_to_both(against):
    data = against("slow", warmup=100, percentiles=[75, 100])
    assert [data[side]["requests"]["total"] for side in "ab"] == [200, 200]
    assert [name for name in data["changes"] if "tpot" in name] == ["tpot_ms.mean", "tpot_ms.p75", "tpot_ms.p100"]
    assert data["changes"]["tpot_ms.p100"]["verdict"] is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokens": 9}, "mean OSL"),
        ({"request": chat("one two three " * 9)}, "mean ISL"),
        ({"users": 16}, "the load is"),
        ({"count": 100}, "A has 300 requests and B has 100"),
    ],
)
def test_another_workload_is_pointed_out(against, options, message):
    [warning] = [w for w in against(records(9, **options))["warnings"] if w["code"] == "workloads_differ"]
    assert message in warning["message"]


def test_a_slower_server_is_no_other_workload(against):
    assert codes(against(records(9, slower=3))) == []


def test_tokenizers_that_differ_are_pointed_out_until_a_recount(tmp_path, tiny):
    a, b = tmp_path / "a", tmp_path / "b"
    stored(a, tiny), stored(b, model("smollm2"))
    assert "tokenizers_differ" in codes(compare(a, b).to_dict())
    assert "tokenizers_differ" not in codes(compare(a, b, tokenizer=tiny, recount=True).to_dict())


def test_a_file_takes_the_run_s_tokenizer(tmp_path, tiny, files):
    stored(tmp_path / "run", tiny)
    data = compare(files["base"], tmp_path / "run").to_dict()
    assert data["a"]["tokenizer"]["digest"] == data["b"]["tokenizer"]["digest"] is not None


def test_a_run_without_a_tokenizer_puts_both_on_the_server_s_counts(tmp_path, tiny):
    stored(tmp_path / "a", tiny), stored(tmp_path / "b", None, counts="server")
    data = compare(tmp_path / "a", tmp_path / "b").to_dict()
    assert data["a"]["counts"] == data["b"]["counts"] == "server"


def test_reports_and_runs_can_be_compared(tiny, tmp_path):
    a, b = stored(None, tiny), stored(tmp_path / "b", tiny, 20)
    for other in (b, open_run(tmp_path / "b")):
        comparison = compare(a, other, fail_on="tpot_ms.p50:5%")
        assert comparison.complete and not comparison.passed
        assert "TPOT (ms) p50 may get at most 5% worse; it changed by +100%" in " ".join(str(comparison).split())
    with pytest.raises(SetupError, match="differ in definition"):
        compare(a, open_run(tmp_path / "b").report(definition="vllm"))


def test_reports_share_their_limits_however_those_are_spelled(files, tiny):
    opened = open_run(files["base"], tokenizer=tiny)
    a, b, other = (opened.report(slo=slo) for slo in ({"ttft_ms": 50}, "ttft_ms:50", "ttft_ms:60"))
    assert compare(a, b).to_dict()["changes"]["goodput.requests_per_s"]["verdict"] == "within noise"
    with pytest.raises(SetupError, match="differ in slo"):
        compare(a, other)


def test_a_burst_that_ends_later_has_less_throughput(against):
    a, b = ([record(str(n), tpot_ms=tpot) for n in range(50)] for tpot in (10, 20))
    assert results(against(b, a, fail_on="output_tokens_per_s:5%")) == ["failed"]


def test_two_parts_of_one_run_can_be_compared(tiny, tmp_path):
    both = open_run(write_lines(tmp_path / "run", sweep(1)), tokenizer=tiny)
    data = compare(both.report(where="c=1"), both.report(where="c=8")).to_dict()
    assert data["changes"]["tpot_ms.p50"]["change_pct"] == pytest.approx(700, rel=0.05)


@pytest.mark.parametrize("definition", ["guidellm", "mlperf"])
def test_two_tools_files_come_under_one_definition(definition):
    paths = fixture("runs/guidellm"), fixture("runs/aiperf")
    options = {"tokenizer": model("smollm2"), "definition": definition}
    change = compare(*paths, **options).to_dict()["changes"]["tpot_ms.p50"]
    own = [open_run(path, **options).report().to_dict()["metrics"]["tpot_ms"]["p50"] for path in paths]
    assert [change["a"], change["b"]] == own
    assert change["interval_pct"][0] < change["change_pct"] < change["interval_pct"][1]


def test_the_command_s_exit_status(files, tiny):
    def command(other, *flags, status):
        return tokenlane("compare", files["base"], files[other], "-t", tiny, *flags, status=status)

    assert "within noise" in command("same", "--fail-on", "tpot_ms.p50:5%", status=0).stdout
    gates = "tpot_ms.p50:5%", "tpot_ms.p99.9:5%"
    done = command("slow", "--fail-on", gates[0], "--fail-on", gates[1], "--json", status=1)
    assert json.loads(done.stdout) == compare(files["base"], files["slow"], tokenizer=tiny, fail_on=gates).to_dict()
    assert "gate failed: TPOT (ms) p50 may get at most 5% worse" in done.stderr
    assert "cannot be judged" in command("slow", "--fail-on", gates[1], status=3).stderr
    assert len(command("slow", "--fail-on", "speed:5%", status=2).stderr.splitlines()) == 1


def test_tags_stay_text_in_the_terminal(tmp_path, tiny):
    path = run(tmp_path / "[bold]a", 1, count=20, tags={"t": "[red]\x1b[2J"})
    text = str(compare(path, path, tokenizer=tiny, by="t", fail_on="tpot_ms.p50:5%"))
    assert "\x1b" not in text and "t=[red]\\x1b[2J" in text and "[bold]a" in text


def test_any_number_of_runs_are_set_against_the_first(tiny, tmp_path):
    for seed, (name, slower) in enumerate({"base": 1, "same": 1, "slow": 1.3, "fa|st": 0.7}.items()):
        run(tmp_path / name, seed, slower=slower)

    def compared(*arguments, status):
        return tokenlane("compare", *arguments, "-t", tiny, "--fail-on", "tpot_ms.p50:5%", cwd=tmp_path, status=status)

    data = json.loads(compared("base", "same", "slow", "fa|st", "--json", status=1).stdout)
    assert (data["passed"], data["complete"]) == (False, True)
    assert [it["changes"]["tpot_ms.p50"]["verdict"] for it in data["comparisons"]] == [
        "within noise",
        "worse",
        "better",
    ]
    assert data["comparisons"][1] == json.loads(compared("base", "slow", "--json", status=1).stdout)
    assert data["comparisons"][2]["changes"]["throughput.total_tokens_per_s"]["verdict"] == "better"
    done = compared("base", "same", "slow", "fa|st", "--format", "markdown", status=1)
    assert done.stdout.count("| --- |") == 1 and done.stdout.count("| fa\\|st |") == done.stdout.count("| slow |") > 6
    assert done.stderr.count("gate failed") == 1 and "with slow as B" in done.stderr
    assert compared("base", "same", "fa|st", status=0).stdout.count("95% interval") == 1


def test_a_cost_is_worse_when_it_rises(tiny, tmp_path):
    a, b = run(tmp_path / "a", 1), run(tmp_path / "b", 2, slower=1.5)
    gate = "cost_per_million_output_tokens:10%"
    found = compare(a, b, tokenizer=tiny, cost_per_hour=2, fail_on=[gate, "total_tokens_per_s:60%"])
    assert [(it.verdict, it.result) for it in found.gates] == [("worse", "failed"), ("worse", "passed")]
    assert found.gates[0].b / found.gates[0].a == pytest.approx(found.gates[1].a / found.gates[1].b)
    assert "| Cost of 1M out |" in found.to_markdown()
    assert compare(b, a, tokenizer=tiny, cost_per_hour=2, fail_on=gate).passed
    assert not any("cost" in figure for figure in compare(a, b, tokenizer=tiny).changes)
    with pytest.raises(SetupError, match="--cost-per-hour"):
        compare(a, b, tokenizer=tiny, fail_on=gate)
