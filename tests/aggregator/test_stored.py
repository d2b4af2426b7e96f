"""Every release opens the runs of every earlier one, and refuses those of a later format."""

import json
import shutil
from pathlib import Path

import pytest

from aggregator import Aggregator, SetupError, open_run
from aggregator.store.manifest import FORMAT
from tests.aggregator.runs import backlog, contents, facts
from tests.support import tokenlane


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_run_is_read_finished_and_recounted(version, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / f"stored/format-{version}", tmp_path / "stored")
    run, expected = folder / "run", json.loads((folder / "expected.json").read_text())
    assert facts(run) == expected["rows"][: expected["counted"]] != expected["rows"]
    assert open_run(run).get("r1").isl == expected["rows"][1]["isl"]
    for recount in (False, True):
        data = open_run(run, tokenizer=folder / "tokenizer", recount=recount).report().to_dict()
        assert data["complete"] and data["throughput"].items() >= expected["throughput"].items()
    assert facts(run) == expected["rows"]


def test_a_newer_format_is_refused_and_left_alone(tiny, tmp_path):
    (backlog(tiny, tmp_path, range(3)) / "run.json").write_text(json.dumps({"format": FORMAT + 1}))
    before = contents(tmp_path)
    for attempt in (lambda: open_run(tmp_path), lambda: Aggregator(tiny, tmp_path)):
        with pytest.raises(SetupError, match=f"format {FORMAT + 1}, newer .* upgrade"):
            attempt()
    assert tokenlane("drain", tmp_path, "--recount", status=2).stderr.count("\n") == 1
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["run.json", "writers/*/writer.json"])
def test_a_damaged_file_is_named(tiny, tmp_path, name):
    (path,) = backlog(tiny, tmp_path, range(3)).glob(name)
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(SetupError, match=path.name):
        open_run(tmp_path).report()
