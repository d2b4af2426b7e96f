"""Every release opens the runs of every earlier one, and refuses those of a later format."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from aggregator.store.manifest import FORMAT
from tests.aggregator.runs import backlog, contents, facts
from tests.aggregator.stored.make import everything
from tests.support import chat, codes, frame, tokenlane
from tokenlane import Aggregator, SetupError, open_run


def stored(version, tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / f"stored/format-{version}", tmp_path / "stored")


def leaves(value, path=()):
    if not (value and isinstance(value, dict | list)):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, item in items for at, leaf in leaves(item, (*path, key)).items()}


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_run_is_read_finished_and_recounted(version, tmp_path):
    folder = stored(version, tmp_path)
    run, expected = folder / "run", json.loads((folder / "expected.json").read_text())
    assert facts(run) == expected["rows"][: expected["counted"]] != expected["rows"]
    assert open_run(run).get("r1").isl == expected["rows"][1]["isl"]
    for recount in (False, True):
        data = open_run(run, tokenizer=folder / "tokenizer", recount=recount).report().to_dict()
        assert data["complete"] and data["throughput"].items() >= expected["throughput"].items()
    assert facts(run) == expected["rows"]


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_run_gives_the_rows_and_report_that_its_release_gave(version, tmp_path):
    """A later release may add columns, figures and engines, and reword a warning."""
    folder = stored(version, tmp_path)
    then, now = json.loads((folder / "released.json").read_text()), everything(folder)
    for data in (then, now):
        data["report"]["warnings"] = codes(data["report"])
        # The backlog is counted by today's best engine.
        del data["report"]["tokenizer"]["backend"]
        for row in data["rows"]:
            del row["backend"]
    assert now["report"]["warnings"] == then["report"]["warnings"] and len(now["rows"]) == len(then["rows"])
    found = leaves(now)
    for path, value in leaves(then).items():
        assert found[path] == (pytest.approx(value, rel=1e-12) if type(value) is float else value), path


def test_a_cut_stream_is_known_in_rows_that_were_stored_without_error_codes(tiny, tmp_path):
    with Aggregator(tiny, tmp_path, live="off", definition="mlperf") as agg:
        with agg.request(chat(), id="cut") as request:
            request.feed(frame(content=" a"))
        agg.request(chat(), id="gone").fail("the stream stopped: peer went away")
    (released,) = Path(__file__).parents[1].glob("stored/format-1/run/rows/*/*/*.parquet")
    for path in tmp_path.glob("rows/*/*/*.parquet"):
        pq.write_table(pq.read_table(path, columns=pq.read_schema(released).names), path)
    run = open_run(tmp_path)
    assert [run.get(id).error_code for id in ("cut", "gone")] == ["stream_cut", None]
    assert run.report(definition="mlperf").requests.failed == 1
    assert {entry.kind for entry in run.report(definition="default").errors} == {"stream cut short", "other"}


@pytest.mark.parametrize("counted", [True, False])
def test_a_run_opens_though_its_backend_is_of_a_later_release(tiny, tmp_path, counted):
    run, plain = (backlog(tiny, tmp_path / name, range(20)) for name in ("later", "plain"))
    if counted:
        open_run(run).report()
    manifest = json.loads((run / "run.json").read_text())
    manifest["backend"] = manifest["tokenizer"]["backend"] = "warp"
    (run / "run.json").write_text(json.dumps(manifest))
    report = open_run(run).report()
    assert report.complete and report.to_dict()["metrics"] == open_run(plain).report().to_dict()["metrics"]
    assert facts(run) == facts(plain)


def test_a_newer_format_is_refused_and_left_alone(tiny, tmp_path):
    (backlog(tiny, tmp_path, range(3)) / "run.json").write_text(json.dumps({"format": FORMAT + 1}))
    before = contents(tmp_path)
    for attempt in (lambda: open_run(tmp_path), lambda: Aggregator(tiny, tmp_path)):
        with pytest.raises(SetupError, match=f"format {FORMAT + 1}, newer .* upgrade"):
            attempt()
    assert tokenlane("drain", tmp_path, "--recount", status=2).stderr.count("\n") == 1
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["run.json"])
def test_a_damaged_file_is_named(tiny, tmp_path, name):
    (path,) = backlog(tiny, tmp_path, range(3)).glob(name)
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(SetupError, match=path.name):
        open_run(tmp_path).report()
