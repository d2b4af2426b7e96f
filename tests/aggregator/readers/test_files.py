"""Every format as people really save it, cut it short, and hand it over."""

import codecs
import gzip
import json

import pytest

from aggregator.readers import formats, inputs
from tests.aggregator.readers import samples
from tests.aggregator.readers.samples import SAMPLES, lines, load, rows
from tests.support import codes, report, tokenlane
from tokenlane import SetupError, open_run

SAVED = {
    "bom": lambda entries: codecs.BOM_UTF8 + lines(entries),
    "crlf": lambda entries: lines(entries).replace(b"\n", b"\r\n"),
    "blank lines": lambda entries: b"\n" + lines(entries).replace(b"\n", b"\n \n"),
    "no last newline": lambda entries: lines(entries).rstrip(),
    "array": lambda entries: json.dumps(entries).encode(),
    "array of lines": lambda entries: b"[\n" + b",\n".join(lines(entries).splitlines()) + b"\n]",
    "pretty array": lambda entries: codecs.BOM_UTF8 + json.dumps(entries, indent=2).encode(),
    "pretty": lambda entries: "\n".join(json.dumps(entry, indent=2) for entry in entries).encode(),
    "sorted keys": lambda entries: "\n".join(json.dumps(entry, sort_keys=True) for entry in entries).encode(),
    "gzip": lambda entries: gzip.compress(lines(entries)),
}
every_format = pytest.mark.parametrize("name", SAMPLES)


def read(folder, content):
    (folder / "input").write_bytes(content)
    (found,) = inputs.find({"input": folder / "input"}, counting=True)
    return list(found.read())


def test_every_format_has_a_sample(tmp_path):
    found = [formats.survey(samples.evalscope(tmp_path / "database", [samples.evalscope_row(0)])).known]
    for entries in SAMPLES.values():
        (tmp_path / "input").write_bytes(lines(entries))
        found.append(formats.survey(tmp_path / "input").known)
    assert set(found) == set(formats.FORMATS)


@every_format
def test_the_same_requests_give_the_same_figures(tmp_path, tiny, name):
    run = load(tmp_path, SAMPLES[name], tiny)
    close = pytest.approx((5, 100, 10), rel=1e-4)
    assert rows(run, "osl, ttft_ms, tpot_ms") == [close] * 3
    data = run.report(definition="all").to_dict()
    assert data["complete"] and data["requests"]["ok"] == 3 and data["throughput"]["output_tokens_per_s"]


@every_format
@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_it_is_saved_gives_the_same_records(tmp_path, name, how):
    assert read(tmp_path, SAVED[how](SAMPLES[name])) == read(tmp_path, lines(SAMPLES[name]))


@pytest.mark.parametrize("how", SAVED)
def test_records_are_counted_in_place_where_they_are_lines(tmp_path, tiny, how):
    run = load(tmp_path, SAVED[how](SAMPLES["records"]), tiny)
    assert rows(run, "id, osl") == [("r0", 5), ("r1", 5), ("r2", 5)] and run.report().complete
    copied = list(run._sources.parts()[0].run.glob("writers/*/*.seg"))
    assert bool(copied) == any(word in how for word in ("array", "pretty", "gzip"))


@every_format
@pytest.mark.parametrize("first", [b"[INFO] starting\n", b'ns": 5, "x": {}}\n', b'{"a": "cut\n', b"{}\n", b"\xff\n"])
def test_a_bad_first_line_costs_only_itself(tmp_path, name, first):
    bad, *rest = read(tmp_path, first + lines(SAMPLES[name]))
    assert (bad.unreadable or "line 1").startswith("line 1")
    good = [record for record in (bad, *rest) if not record.unreadable]
    assert good == read(tmp_path, lines(SAMPLES[name]))


@every_format
@pytest.mark.parametrize("how", ["crlf", "pretty array", "gzip"])
def test_a_cut_file_gives_its_whole_records_and_says_so(tmp_path, name, how):
    data, most = SAVED[how](SAMPLES[name]), 0
    whole = {record.start_ns: record for record in read(tmp_path, data)}
    for cut in range(len(data) // 3, len(data) - 2, 17):
        try:
            found = read(tmp_path, data[:cut])
        except SetupError as error:
            assert "cut short" in str(error) and not most
            continue
        good = [record for record in found if not (record.unreadable or record.cancelled)]
        between_lines = how == "crlf" and data[cut - 1 : cut + 1].strip(b"}") in (b"\r", b"\r\n", b"\n{")
        assert between_lines or any("cut short" in (record.unreadable or "") for record in found), cut
        assert name in ("vllm", "sglang", "genai-bench") or all(whole[record.start_ns] == record for record in good)
        most = max(most, len(good))
    assert most >= 2


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_file_exits_with_3(tmp_path, pack):
    (tmp_path / "cut").write_bytes(pack(lines(map(samples.aiperf, range(200))))[:-100])
    data = report(tmp_path / "cut", status=3)
    assert 100 < data["requests"]["ok"] < 200 and "unreadable" in codes(data)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lines(SAMPLES["records"]).decode().encode("utf-16"), "UTF-16"),
        (lines(SAMPLES["vllm"]).decode().encode("utf-16-le"), "UTF-16"),
        (b'{"a": 1}', "unknown format.*MLPerf.*AIPerf.*GuideLLM.*inference-perf.*SGLang.*vLLM"),
        (b"id,ttft\n1,2\n", "unknown format"),
        (b"ok", "unknown format"),
        (b"[" * 100_000, "unknown format"),
        (bytes(range(256)), "unknown format"),
        (b'{"model_id": "m", "completed": 1, "latencies": [1.0]}', "summary.*--save-detailed"),
        (b'{"request_rate": Infinity, "total_output_tokens_retokenized": 5}', "summary.*--output-details"),
        (b'{"aggregated_metrics": {"num_requests": 6}}', "summary.*individual_request_metrics"),
        (b'{"benchmarks": [{"request_totals": {"total": 9}, "requests": {"successful": []}}]}', "summary.*sample_size"),
        (b'{"benchmarks": [{"metrics": {"request_totals": {"total": 9}}}]}', "summary.*--sample-requests"),
        (lines(SAMPLES["mlperf"]), "a tokenizer is needed"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_refusal_names_the_cause(tmp_path, content, message):
    with pytest.raises(SetupError, match=message):
        load(tmp_path, content)


@pytest.mark.parametrize(
    "content",
    [b"", codecs.BOM_UTF8 + b"\r\n", b"[]", gzip.compress(b""), lines([samples.aiperf(0, benchmark_phase="warmup")])],
    ids=["nothing", "blank", "array", "gzip", "warm-up"],
)
def test_a_file_without_requests_gives_nulls_and_says_so(tmp_path, content):
    data = load(tmp_path, content).report().to_dict()
    assert data["requests"]["total"] == 0 and data["metrics"]["osl"]["mean"] is None
    assert not data["complete"] and [warning["code"] for warning in data["warnings"]] == ["no_requests"]


@every_format
def test_a_lone_surrogate_is_counted(tmp_path, tiny, name):
    data = lines(SAMPLES[name]).replace(b"Hi", b"\\ud83d").replace(b' a"', b' a\\ud83d"')
    assert load(tmp_path, data, tiny).report().complete


def test_a_folder_gives_each_request_once(tmp_path, tiny, caplog):
    for path, entries in {
        "a/x_raw.jsonl": SAMPLES["aiperf-raw"],
        "a/x.jsonl": SAMPLES["aiperf"],
        "a/y.jsonl": [samples.aiperf(7)],
        "a/summary.json": [{"aiperf_version": "1"}],
        "b/one.json": SAMPLES["vllm"],
        "b/short.json": [{"model_id": "m", "completed": 1}],
        "config.json": [{"a": 1}],
    }.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_bytes(lines(entries))
    (tmp_path / "b/one.json.gz").write_bytes(gzip.compress(lines(SAMPLES["vllm"])))
    data = open_run(tmp_path, tokenizer=tiny).report().to_dict()
    assert data["sources"] == [str(tmp_path / path) for path in ("a/x_raw.jsonl", "a/y.jsonl", "b/one.json")]
    assert data["requests"]["total"] == 7
    assert len(caplog.messages) == 1 and "short.json" in caplog.text
    both = open_run(tmp_path / "a/x.jsonl", tmp_path / "a/x_raw.jsonl", tokenizer=tiny)
    assert len(rows(both, "id")) == 3 and "the same requests" in caplog.text


SESSION = {"session_id": "s", "stage_id": 0, "start_time": 0.0, "end_time": 9.0, "num_events": 3, "error": None}
AGGREGATE = {"schema_version": "1.0", "aiperf_version": "0.13.0", "metadata": {"num_profile_runs": 2}, "metrics": {}}


@pytest.mark.parametrize(("name", "companion"), [("inference-perf", [SESSION]), ("aiperf", AGGREGATE)])
def test_a_companion_file_with_a_requests_keys_adds_no_request(tmp_path, tiny, name, companion):
    (tmp_path / "requests.json").write_bytes(lines(SAMPLES[name]))
    (tmp_path / "companion.json").write_text(json.dumps(companion, indent=2))
    data = open_run(tmp_path, tokenizer=tiny).report().to_dict()
    assert data["complete"] and data["requests"]["total"] == 3
    with pytest.raises(SetupError, match="is a summary by"):
        open_run(tmp_path / "companion.json", tokenizer=tiny)


def test_a_folder_without_requests_is_refused(tmp_path):
    with pytest.raises(SetupError, match="no file of a known format"):
        open_run(tmp_path)
    (tmp_path / "summary.json").write_text('{"successes": {}, "failures": {}}')
    with pytest.raises(SetupError, match="per_request: true"):
        open_run(tmp_path)


def test_out_keeps_the_records_without_headers(tmp_path, tiny):
    secret = {"headers": {"Authorization": "Bearer hunter2"}}
    own = [entry | {"request": entry["request"] | secret} for entry in SAMPLES["records"]]
    (tmp_path / "in").mkdir()
    for name, entries in (SAMPLES | {"records": own}).items():
        (tmp_path / f"in/{name}.json").write_bytes(lines(entries))
    first = report(tmp_path / "in", "-t", tiny, "--out", tmp_path / "run")
    expected = open_run(tmp_path / "in", tokenizer=tiny, definition="mlperf").report().to_dict()
    for path in (tmp_path / "in").iterdir():
        path.unlink()
    run = open_run(tmp_path / "run")
    assert run.report().to_dict()["metrics"] == first["metrics"]
    assert run.report(definition="mlperf").to_dict()["metrics"] == expected["metrics"]
    assert not any(b"hunter2" in path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())


def test_a_pipe_is_read():
    done = tokenlane("report", "-", "--json", input=lines(SAMPLES["sglang"]).decode())
    assert json.loads(done.stdout)["metrics"]["osl"]["total"] == 18
