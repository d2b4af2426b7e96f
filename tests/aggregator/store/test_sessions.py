"""Writers that have a run open together share a session, and a run that is used again gets a new one."""

import signal
from collections import Counter
from pathlib import Path

import pytest

from aggregator.store import roster
from tests.aggregator.live.test_hosts import run_script
from tests.aggregator.runs import backlog
from tests.processes import output, script
from tokenlane import Aggregator


def sizes(run):
    """Count the writers of each session."""
    sessions = Counter(roster.origin(folder).session for folder in run.glob("writers/*"))
    assert all(sessions)
    return sorted(sessions.values())


def test_a_session_lasts_while_any_writer_is_open(tiny, tmp_path):
    first, second = (Aggregator(tiny, tmp_path, live="off") for _ in range(2))
    first.close()
    backlog(tiny, tmp_path, range(3))
    second.close()
    assert sizes(tmp_path) == [3]
    backlog(tiny, tmp_path, range(3))
    assert sizes(tmp_path) == [1, 3]


def test_a_killed_writers_session_is_over(tiny, tmp_path):
    source = "from tokenlane import Aggregator; agg = Aggregator(*sys.argv[1:]); os.kill(os.getpid(), 9)"
    output(*script(tmp_path, source), tiny, tmp_path / "run", status=-signal.SIGKILL)
    assert sizes(backlog(tiny, tmp_path / "run", range(3))) == [1, 1]


def test_writers_that_start_at_once_agree(tiny, tmp_path):
    source = """
        def write():
            barrier.wait()
            with Aggregator(tokenizer, run, live="off"):
                barrier.wait()

        Aggregator(tokenizer, run, live="off").close()
        fork = multiprocessing.get_context("fork")
        barrier = fork.Barrier(6)
        children = [fork.Process(target=write) for _ in range(6)]
        for child in children:
            child.start()
    """
    run_script(tmp_path, tiny, source)
    assert sizes(tmp_path / "run") == [1, 6]


def test_a_forked_child_keeps_its_parents_session_but_holds_it_only_as_a_writer(tiny, tmp_path):
    source = """
        def write():
            go.wait()
            agg.request({"prompt": "a"}).finish()
            Aggregator(tokenizer, run, live="off").close()

        fork = multiprocessing.get_context("fork")
        go = fork.Event()
        with Aggregator(tokenizer, run, live="off") as agg:
            fork.Process(target=write).start()
        Aggregator(tokenizer, run, live="off").close()
        go.set()
    """
    run_script(tmp_path, tiny, source)
    assert sizes(tmp_path / "run") == [1, 3]


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_releases_writers_have_none(version):
    folders = (Path(__file__).parents[1] / f"stored/format-{version}/run").glob("writers/*")
    assert {roster.origin(folder).session for folder in folders} == {None}
