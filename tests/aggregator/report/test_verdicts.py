"""Inputs that once gave a wrong rate or verdict, and verdicts that must not pass by accident."""

import asyncio

import pytest
from pytest import approx

from tests.aggregator.counting.test_faults import opened, reported
from tests.aggregator.report.records import closed_loop, message
from tests.fixtures import fixture
from tests.models import model
from tests.support import MS, codes, read_lines, record, report, tokenlane, write_lines
from tokenlane import Aggregator, compare, open_run


def fault(name):
    return fixture(f"faults/{name}.jsonl")


@pytest.mark.parametrize(("name", "wrong"), [("hidden", "r300"), ("blamed", "r100")])
def test_the_audit_blames_only_the_request_that_differs(name, wrong):
    data = reported(f"audit-sample-{name}")
    causes = {cause["cause"]: cause for cause in data["audit"]["isl"]["causes"]}
    assert (causes["server_rules"]["requests"], causes["unexplained"]["examples"]) == (399, [wrong])
    assert wrong in message(data, "count_mismatch") and "these requests alone" in message(data, "count_mismatch")


@pytest.mark.parametrize("tag", ["level", "stage"])
def test_interleaved_tags_are_no_sweep(tmp_path, tag):
    lines = [line | {"tags": {tag: line["tags"]["level"]}} for line in read_lines(fault("interleaved-level"))]
    run = open_run(write_lines(tmp_path / "r.jsonl", lines), tokenizer=model("smollm2"), shards=0)
    for found in (run.report(), run.report(by=tag)):
        assert (found.throughput.output_tokens_per_s, found.peak) == (approx(165.5, abs=0.05), None)


def test_a_sweep_with_no_tags_comes_out_as_its_levels():
    found = opened("untagged-sweep").report()
    assert found.throughput.output_tokens_per_s is None
    assert {
        level.tags["measured_concurrency"]: level.throughput.output_tokens_per_s for level in found.levels
    } == approx({"1": 42.1, "4": 133.1, "16": 346.7}, abs=0.05)


@pytest.mark.parametrize("warmup", [None, 0, "0", "0s"])
def test_a_warmup_of_nothing_changes_nothing(warmup):
    data = reported("sglang-result", warmup=warmup)
    assert data["throughput"]["output_tokens_per_s"] == 40 and "name a tokenizer" not in str(data["warnings"]).lower()


def test_levels_pair_however_their_numbers_are_written():
    files = fault("compare-levels-a"), fault("compare-levels-b")
    tokenlane("compare", *files, "-t", model("smollm2"), "--fail-on", "output_tokens_per_s:5%", status=1)


def test_runs_of_two_servers_keep_their_own_rules(tmp_path):
    runs = [tmp_path / name for name in ("vllm", "sglang")]
    for run in runs:
        report(fault(f"two-servers-{run.name}"), "-t", model("smollm2"), "--server", run.name, "--out", run)
    groups = open_run(*runs, shards=0).report(by="source").groups
    assert [group.metrics.isl.mean for group in groups] == [32, 33]
    for options in ({}, {"tokenizer": model("smollm2"), "recount": True}):
        data = compare(*runs, shards=0, **options).to_dict()
        assert [data[side]["metrics"]["isl"]["mean"] for side in "ab"] == [33, 32]
        assert "tokenizers_differ" not in codes(data)


def test_a_tpot_that_is_not_known_meets_no_limit():
    data = reported("slo-without-tpot", slo="tpot_ms:50", require="goodput.share>=99%")
    assert (data["goodput"]["share"], data["passed"]) == (0, False)


@pytest.mark.parametrize("gate", ["tpot_ms.p90<=50", "tpot_ms.mean<50", "tokens_per_s_per_user.p10>=20"])
def test_nor_does_it_in_a_gate(run_of, gate):
    def verdict(text):
        whole = record("whole", chunks=[], response={"choices": [{"message": {"content": text}}]})
        return run_of([record("streamed"), whole]).report(require=gate).gates[0]

    assert verdict(" a").result == "passed"
    assert verdict(" a a").result == "failed" and "not measured for 1 request" in verdict(" a a").reason


def test_a_starved_request_fails_a_gate_on_ttft(tiny):
    done = tokenlane("report", fault("starved"), "-t", tiny, "--require", "ttft_ms.p99<=500", status=1)
    assert "10 requests cut short" in " ".join(done.stdout.split())


@pytest.mark.parametrize(("waited_ms", "passed"), [(400, True), (600, False)])
@pytest.mark.parametrize("ending", [{"cancelled": True}, {"error": "ReadTimeout"}])
def test_only_one_that_was_cut_short_after_the_limit_has_missed_it(run_of, waited_ms, passed, ending):
    cut = record("cut", chunks=[], end_ns=waited_ms * MS, tags={"user": "b"}, **ending)
    found = run_of([*closed_loop(1, 5, tags={"user": "b"}), cut]).report(require="ttft_ms.p99<=500", by="user")
    assert [gate.result == "passed" for gate in found.gates] == [passed] * 2


def test_an_input_with_no_requests_passes_no_gate(tiny, tmp_path):
    empty = write_lines(tmp_path / "r.jsonl", [])
    assert not report(empty, "-t", tiny, "--require", "requests.failed==0", status=3)["complete"]


def test_a_timeout_is_an_error_but_the_end_of_the_test_is_none(tiny, tmp_path):
    async def ask(id, wait_s):
        with agg.request({"prompt": "a"}, id=id) as request:
            await asyncio.sleep(wait_s)
            request.chunk(" a")

    async def test():
        for n in range(8):
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.01):
                    await ask(f"late{n}", 9)
        await ask("ok", 0)
        last = [asyncio.create_task(ask(f"cut{n}", 9)) for n in range(3)]
        await asyncio.sleep(0.01)
        for task in last:
            task.cancel()
        await asyncio.wait(last)

    with Aggregator(tiny, tmp_path, live="off", shards=0, require="error_rate<1%") as agg:
        asyncio.run(test())
        own = agg.drain()
        assert [agg.get(id).status for id in ("late0", "cut0")] == ["failed", "unfinished"]
    run = open_run(tmp_path, shards=0)
    for found in (own, run.report(require="error_rate<1%")):
        assert (found.requests.failed, found.requests.unfinished, found.passed) == (8, 3, False)
        assert [error.kind for error in found.errors] == ["timeout"]
    assert run.query("select status, error_code, count(*) n from requests group by all order by n") == [
        {"status": "ok", "error_code": None, "n": 1},
        {"status": "unfinished", "error_code": None, "n": 3},
        {"status": "failed", "error_code": "client_gave_up", "n": 8},
    ]
    assert run.show("cut1").to_dict()["request"]["status"] == run.get("cut1").status == "unfinished"


@pytest.mark.parametrize(("answered_s", "failed"), [(1, 80), (29.9, 0)], ids=["timeouts", "the test's end"])
def test_requests_that_had_hung_fail_though_nothing_follows_them(tiny, answered_s, failed):
    with Aggregator(tiny, live="off", shards=0) as agg:
        for number in range(100):
            request = agg.request({"prompt": "a"}, t_ns=0)
            if number < 20:
                request.finish(t_ns=answered_s * 10**9)
                continue
            if not failed:
                request.chunk(" a", t_ns=29 * 10**9)
            request._stop(30 * 10**9, on_purpose=False)
        assert (agg.drain().requests.failed, agg.drain().requests.unfinished) == (failed, 80 - failed)


@pytest.mark.parametrize(("each_waits", "failed"), [(True, 9), (False, 0)], ids=["timeouts", "the level's end"])
def test_a_queue_that_is_dropped_all_at_once_did_not_time_out(tiny, each_waits, failed):
    """As when GuideLLM ends a level that sent more than the server could begin."""
    with Aggregator(tiny, live="off", shards=0) as agg:
        agg.request({"prompt": "a"}, t_ns=0).finish(t_ns=900 * MS)
        for n in range(1, 10):
            agg.request({"prompt": "a"}, t_ns=500 * n * MS)._stop((9000 + 500 * n * each_waits) * MS, False)
        requests = agg.drain().requests
    assert (requests.failed, requests.unfinished) == (failed, 9 - failed)
