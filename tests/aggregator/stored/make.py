"""Make the stored run of the present format: `python -m tests.aggregator.stored.make`.

A released format's folder is never made again: it stands for the runs that users have.
"""

import json
import os
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

from aggregator.store import seal
from aggregator.store.manifest import FORMAT
from tests.aggregator.runs import facts, send_units, undisturbed
from tests.models import model
from tokenlane import Aggregator, open_run

HISTORY = " one two three" * 1500


def patch(path, change):
    fields = json.loads(path.read_text())
    change(fields)
    del fields["check"]
    path.write_bytes(seal.sealed_json(fields))


def everything(folder):
    """Finish the run in a copy of a stored folder, and return its whole report and every column of its rows."""
    with chdir(folder):
        report = open_run("run", tokenizer="tokenizer").report().to_dict()
        return {"report": report, "rows": open_run("run").query("select * from requests order by start_ns")}


def main():
    folder = Path(__file__).with_name(f"format-{FORMAT}")
    shutil.rmtree(folder, ignore_errors=True)
    tokenizer, run = shutil.copytree(model("tiny"), folder / "tokenizer"), folder / "run"
    texts = dict.fromkeys((26, 27, 28), HISTORY)  # a long prompt that is sent again
    with Aggregator(tokenizer, run, live="off", drain_on_exit=False, date="2026-01-01") as agg:
        send_units(agg, range(20), unit=20)
        agg.drain()
        send_units(agg, range(20, 40), 7, texts)  # its units part the three
    rows, report = undisturbed(tokenizer, range(40), texts)
    assert facts(run) == rows[:20]
    expected = {"counted": 20, "rows": rows, "throughput": report["throughput"]}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")

    patch(run / "run.json", lambda fields: fields["tokenizer"].update(name="tokenizer", location="tokenizer"))
    for origin in (*run.glob("writers/*/writer.json"), *run.glob("roster/*")):
        patch(origin, lambda it: it.update(host="host", pid=1, clock="clock", wall_offset_ns=1767225600 * 10**9))
    with tempfile.TemporaryDirectory() as scratch:
        released = everything(shutil.copytree(folder, Path(scratch) / "copy"))
    (folder / "released.json").write_text(json.dumps(released, separators=(",", ":")) + "\n")
    for path in folder.rglob("*"):
        assert path.is_dir() or os.fsencode(folder.parent) not in path.read_bytes(), path


if __name__ == "__main__":
    main()
