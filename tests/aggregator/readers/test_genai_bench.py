"""genai-bench's figures for each request."""

import pytest
from pytest import approx

from tests.aggregator.readers.samples import genai_bench, lines, load, rows
from tests.support import codes


def with_request(**fields):
    document = genai_bench(2)
    first, second = document["individual_request_metrics"]
    return document | {"individual_request_metrics": [first | fields, second]}


@pytest.mark.parametrize("counts", ["client", "server"])
@pytest.mark.parametrize("unit", ["s", "ms"])
def test_either_unit_gives_the_same_figures(tmp_path, unit, counts):
    run = load(tmp_path, [genai_bench(1, unit)], counts=counts)
    tags = {"run": "1", "scenario": "D(30,5)", "concurrency": "2"}
    assert rows(run, "osl_source, server_osl, tpot_source, tags") == [("file", None, "estimate", tags)]
    data = run.report().to_dict()
    assert [data["metrics"][name]["mean"] for name in ("isl", "osl", "ttft_ms", "tpot_ms")] == approx([30, 5, 100, 10])
    assert data["complete"] and data["throughput"]["duration_s"] == 2.5 and "summary_differs" not in codes(data)


@pytest.mark.parametrize("unit", ["s", "ms"])
def test_a_cut_file_has_lost_its_unit_and_its_rate(tmp_path, unit):
    run = load(tmp_path, lines([genai_bench(3, unit)])[:-60])
    assert rows(run, "ttft_ms") == [(approx(100),)] * 2
    assert not run.report().complete and run.report().throughput.requests_per_s is None


def test_an_unknown_unit_is_not_guessed(tmp_path):
    result = load(tmp_path, [genai_bench(1, _time_unit="us")]).report()
    assert not result.complete and "only s and ms are known" in result.warnings[0].message


@pytest.mark.parametrize(("code", "kind"), [(503, "http_error"), (-1, "client_error"), ("overloaded", "client_error")])
def test_a_failure_has_no_figures(tmp_path, code, kind):
    nothing = dict.fromkeys(["ttft", "e2e_latency", "num_input_tokens", "num_output_tokens"])
    run = load(tmp_path, [with_request(**nothing, error_code=code, error_message="busy")])
    assert rows(run, "status, error_code, e2e_ms")[0] == ("failed", kind, None) and run.report().complete


def test_embeddings_have_no_osl(tmp_path):
    run = load(tmp_path, [with_request(ttft=0.14, num_output_tokens=0)])
    assert rows(run, "status, osl, ttft_ms, e2e_ms")[0] == ("ok", None, None, approx(140)) and run.report().complete


@pytest.mark.parametrize("bad", [{"ttft": None}, {"ttft": 9.0}, {"ttft": float("nan")}, {"num_output_tokens": -1}])
def test_a_bad_request_costs_only_itself(tmp_path, bad):
    result = load(tmp_path, [with_request(**bad)]).report()
    assert not result.complete and result.requests.ok == 1


@pytest.mark.parametrize("duration", [None, "N/A", float("nan"), -1])
def test_a_bad_duration_costs_only_the_rates(tmp_path, duration):
    data = load(tmp_path, [genai_bench(aggregated_metrics={"run_duration": duration})]).report().to_dict()
    assert data["requests"]["ok"] == 3 and data["throughput"]["requests_per_s"] is None and "no_duration" in codes(data)
