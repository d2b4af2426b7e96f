"""Many writers and drains in one run, and many runs in one report."""

import json
import shutil
import sys
from contextlib import ExitStack

import pytest

from aggregator.drain import backlog as draining
from shards.pool import cores, scheduler
from shards.pool.processes import Pool
from tests.aggregator.runs import Sabotage, backlog, contents, drain, facts, send_units, undisturbed
from tests.models import ROOT, model
from tests.processes import output, script, started, until
from tests.support import COMMAND, chat, codes, report, tokenlane
from tokenlane import Aggregator, SetupError, open_run

SECOND = 10**9


@pytest.fixture
def other(tiny, tmp_path):
    """A tokenizer that counts differently."""
    folder = shutil.copytree(tiny, tmp_path / "other")
    pipeline = json.loads((folder / "tokenizer.json").read_text())
    pipeline["model"]["merges"] = []
    (folder / "tokenizer.json").write_text(json.dumps(pipeline))
    return folder


def test_four_writers_and_two_followers_give_the_rows_of_one_and_one(tiny, tmp_path, monkeypatch):
    sabotage, run, mask = Sabotage(tmp_path, monkeypatch), tmp_path / "run", cores.allowed()
    texts = {5: "WAIT", 105: "WAIT"}
    source = f"""
        from tokenlane import Aggregator
        from tests.aggregator.runs import send_units
        start = int(sys.argv[2])
        with Aggregator({tiny!r}, sys.argv[1], live="off", drain_on_exit=False) as agg:
            send_units(agg, range(start, start + 50), texts={texts})
            print(flush=True)
            sys.stdin.readline()
            send_units(agg, range(start + 50, start + 100))
    """
    with ExitStack() as stack:
        follow = [*COMMAND, "drain", run, "--follow", "--json", "--cpus"]
        drains = [stack.enter_context(started(*follow, cpu)) for cpu in (mask[0], mask[-1])]
        assert all("waiting for a writer" in process.stderr.readline() for process in drains)
        command = script(tmp_path, source)
        writers = [stack.enter_context(started(*command, run, start)) for start in range(0, 400, 100)]
        assert all(writer.stdout.readline() for writer in writers)
        until(lambda: len(sabotage.waiting()) == 2)  # so each drain has taken a unit that the other has not
        sabotage.go()
        until(lambda: len(facts(run)) == 200)
        assert [process.poll() for process in drains] == [None, None]
        assert "writer_open" in codes(open_run(run).report().to_dict())
        for writer in writers:
            writer.communicate("\n", 120)
        reports = [json.loads(process.communicate(timeout=120)[0]) for process in drains]
    rows, expected = undisturbed(tiny, range(400), texts)
    assert facts(run) == rows and [process.returncode for process in drains] == [0, 0]
    for data in reports:
        assert (data["requests"], data["throughput"]) == (expected["requests"], expected["throughput"])


def test_the_example_collects_the_logs_of_its_writers_and_counts_all(tmp_path):
    example = ROOT / "docs/examples/many_writers.py"
    printed = output(sys.executable, example, tmp_path / "run", model("smollm2"), cwd=tmp_path)
    alone = open_run(ROOT / "docs/examples/requests.jsonl", tokenizer=model("smollm2")).report().to_dict()
    data = open_run(tmp_path / "run").report().to_dict()
    assert data["complete"] and len(list((tmp_path / "run/writers").iterdir())) == 4
    assert all(data["metrics"][name] == pytest.approx(alone["metrics"][name]) for name in ("isl", "osl", "tpot_ms"))
    assert printed.count("recorded") == 4 and printed.count(f"{alone['metrics']['osl']['total']} output tokens") == 2


def test_a_follower_gives_up_on_its_deadline(tiny, tmp_path):
    assert "no writer" in tokenlane("drain", tmp_path / "run", "--follow", "--timeout", 0.1, status=2).stderr
    with Aggregator(tiny, tmp_path / "run") as agg:
        send_units(agg, range(10))
        assert "writer_open" in codes(drain(agg.run_dir, "--follow", "--timeout", 0.1, status=3))


@pytest.mark.parametrize(
    ("bytes_a_shard", "follow", "expected"), [(1 << 20, False, []), (1 << 20, True, []), (9000, False, [2])]
)
def test_only_a_large_job_starts_shards(tiny, tmp_path, monkeypatch, bytes_a_shard, follow, expected):
    pools, block = [], cores.Block((cores.allowed()[0],), 1)
    monkeypatch.setattr(scheduler, "_BYTES_A_FAST_SHARD", bytes_a_shard)
    monkeypatch.setattr(scheduler, "_BYTES_A_SLOW_SHARD", bytes_a_shard)
    monkeypatch.setattr(draining, "Pool", lambda blocks, *rest: pools.append(len(blocks)) or Pool(blocks, *rest))
    monkeypatch.setattr(cores, "blocks", lambda *_: [block] * 2)
    open_run(backlog(tiny, tmp_path, range(100)))._sources.count(follow=follow)
    assert pools == expected and len(facts(tmp_path)) == 100


def test_other_settings_are_refused_until_a_recount(tiny, other, tmp_path):
    run = backlog(tiny, tmp_path / "run", range(30))
    before = contents(run)
    for options in ({"tokenizer": other}, {"special_tokens": "literal"}):
        with pytest.raises(SetupError, match="--recount"):
            open_run(run, **options)
    with pytest.raises(SetupError, match="digest"):
        Aggregator(other, run)
    assert "digest" in tokenlane("drain", run, "-t", other, status=2).stderr and contents(run) == before
    first = open_run(run, tokenizer=shutil.copytree(tiny, tmp_path / "moved")).report().to_dict()
    second = drain(run, "-t", other, "--recount")
    assert second["requests"] == first["requests"] and second["tokenizer"]["digest"] != first["tokenizer"]["digest"]
    assert facts(run) == undisturbed(other, range(30))[0] != undisturbed(tiny, range(30))[0]


@pytest.mark.parametrize("shards", [0, 1])
def test_a_tokenizer_that_has_changed_on_disk_is_refused(tiny, other, tmp_path, shards):
    run = backlog(shutil.copytree(tiny, tmp_path / "model"), tmp_path / "run", range(5))
    shutil.copy(other / "tokenizer.json", tmp_path / "model")
    with pytest.raises(SetupError, match="has changed"):
        open_run(run, shards=shards).report()
    assert facts(run) == []


def test_a_merge_gives_the_figures_of_the_union_and_a_run_counts_once(tiny, tmp_path):
    a, b, c = (backlog(tiny, tmp_path / name, range(at * 40, at * 40 + 40)) for at, name in enumerate("abc"))
    data = report(a, b, shutil.copytree(a, tmp_path / "copy"), c, a)
    rows, expected = undisturbed(tiny, range(120))
    assert (data["requests"], data["throughput"]) == (expected["requests"], expected["throughput"])
    assert all(data["metrics"][name] == pytest.approx(figures) for name, figures in expected["metrics"].items())
    assert facts(a, b, c) == rows and open_run(a, b, c).get("r50").source == str(b)


def test_of_two_copies_of_a_writer_the_later_counts(tiny, tmp_path):
    with Aggregator(tiny, tmp_path / "run", live="off") as agg:
        send_units(agg, range(10))
        early = shutil.copytree(agg.run_dir, tmp_path / "early")
        send_units(agg, range(10, 20))
    for inputs in ((early, agg.run_dir), (agg.run_dir, early)):
        data = open_run(*inputs).report().to_dict()
        assert data["complete"] and data["requests"]["total"] == 20


def test_repeated_ids_are_all_kept(tiny, tmp_path):
    runs = [backlog(tiny, tmp_path / name, [1, 1, 2]) for name in "ab"]
    assert open_run(*runs).report().to_dict()["requests"]["total"] == 6
    assert [row["id"] for row in facts(*runs)] == ["r1"] * 4 + ["r2"] * 2


def test_machines_share_a_time_axis(tiny, tmp_path):
    """One has been up for 10 s and the other for 5,000 s when, one second apart, each starts a request of 2 s."""
    for name, uptime, wall in (("a", 10, 1_800_000_000), ("b", 5000, 1_800_000_001)):
        with Aggregator(tiny, tmp_path / name) as agg:
            agg.request(chat(), t_ns=uptime * SECOND).finish(t_ns=(uptime + 2) * SECOND)
        (path,) = agg.run_dir.glob("writers/*/writer.json")
        anchor = {"clock": name, "wall_offset_ns": (wall - uptime) * SECOND}
        path.write_text(json.dumps(json.loads(path.read_text()) | anchor))
    data = open_run(tmp_path / "a", tmp_path / "b").report().to_dict()
    assert data["throughput"]["duration_s"] == 3 and data["complete"] and "clock_skew" in codes(data)


def test_runs_of_different_tokenizers_merge_only_if_recounted(tiny, other, tmp_path):
    a, b = backlog(tiny, tmp_path / "a", range(20)), backlog(other, tmp_path / "b", range(20, 40))
    before = contents(b)
    with pytest.raises(SetupError, match="--recount"):
        open_run(a, b)
    merged = open_run(a, b, tokenizer=tiny, recount=True).report().to_dict()
    assert merged["throughput"] == undisturbed(tiny, range(40))[1]["throughput"] and contents(b) == before
