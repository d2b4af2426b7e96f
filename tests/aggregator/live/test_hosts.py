"""Runners of every make: forked, spawned, daemonic, unguarded, green."""

import json
import sys
import textwrap

import pytest

from tests.aggregator.runs import facts, undisturbed
from tests.processes import output, script
from tokenlane import open_run

IMPORTS = """
import json, logging, multiprocessing
from tokenlane import Aggregator
from tests.aggregator.runs import send_units
tokenizer, run = sys.argv[1:3]
"""


def run_script(tmp_path, tiny, source, *arguments):
    indent = " " * 8
    command = script(tmp_path, IMPORTS.replace("\n", "\n" + indent) + source)
    return output(*command, tiny, tmp_path / "run", *arguments)


@pytest.mark.parametrize("live", ["thread", "shard", "off"])
def test_forked_children_of_a_busy_runner_become_writers(tiny, tmp_path, live):
    source = """
        def child(start):
            inherited.finish()
            assert agg.snapshot()["ended"] == agg.drain().to_dict()["requests"]["total"] == 0
            send_units(agg, range(start, start + 50))
            assert agg.drain().to_dict()["requests"]["total"] == 50  # and leaves without closing

        with Aggregator(tokenizer, run, live=sys.argv[3]) as agg:
            inherited, children = agg.request({"prompt": "a"}, id="inherited", t_ns=10**12), []
            for start in range(0, 400, 100):
                children.append(multiprocessing.get_context("fork").Process(target=child, args=(start,)))
                children[-1].start()
                send_units(agg, range(start + 50, start + 100))
            for process in children:
                process.join()
                assert process.exitcode == 0
    """
    run_script(tmp_path, tiny, source, live)
    *rows, inherited = facts(tmp_path / "run")
    assert rows == undisturbed(tiny, range(400))[0] and inherited["status"] == "unfinished"
    assert open_run(tmp_path / "run").report().complete


def test_spawned_daemonic_writers_create_one_run_and_start_shards(tiny, tmp_path):
    source = """
        def write(start):
            with Aggregator(tokenizer, run, live="off", shards=1) as agg:
                send_units(agg, range(start, start + 30))

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(3) as daemons:
                daemons.map(write, (0, 30, 60), 1)
    """
    run_script(tmp_path, tiny, source)
    assert facts(tmp_path / "run") == undisturbed(tiny, range(90))[0]


def test_a_script_without_a_guard_runs_once_and_its_handlers_get_the_shards_logs(tiny, tmp_path):
    source = """
        import multiprocessing_logging
        print("started")
        logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(process)d %(name)s")
        multiprocessing_logging.install_mp_handler()
        with Aggregator(tokenizer, run, live="off", shards=1) as agg:
            send_units(agg, range(20))
        logging.shutdown()
        print(os.getpid())
    """
    first, *logs, host = run_script(tmp_path, tiny, source).splitlines()
    assert first == "started" and "started" not in logs
    assert [line for line in logs if line.endswith(" tokenlane.shard") and line.split()[0] != host]
    assert len(facts(tmp_path / "run")) == 20


def test_a_runner_that_forgets_to_close_or_raises_leaves_a_closed_journal(tiny, tmp_path):
    source = """
        agg = Aggregator(tokenizer, run)
        send_units(agg, range(25))
        agg.request({"prompt": "a"})
        sys.exit()
    """
    run_script(tmp_path, tiny, source)
    data = open_run(tmp_path / "run").report().to_dict()
    assert data["complete"] and data["requests"]["total"] == 26


def test_under_gevent_the_lane_is_a_shard(tiny, tmp_path):
    pytest.importorskip("gevent")
    source = f"""
        from gevent import monkey
        monkey.patch_all()
        from tokenlane import Aggregator
        from tests.aggregator.runs import json, send_units
        from tests.processes import until
        with Aggregator({tiny!r}) as agg:
            send_units(agg, range(30))
            until(lambda: agg.snapshot()["backlog"] == 0)
            print(json.dumps([agg.snapshot()["live"], agg.drain().complete]))
    """
    assert json.loads(output(*script(tmp_path, source))) == ["shard", True]


def test_under_gevent_a_forked_child_leaves_its_parents_journal_and_shard_alone(tiny, tmp_path):
    source = """
        from gevent import monkey; monkey.patch_all()
        from tokenlane import Aggregator
        from tests.processes import shards_of

        with Aggregator(*sys.argv[1:3]) as agg:
            agg.request({"prompt": "a"}).finish()
            before = shards_of()
            if not (child := os.fork()):
                own = [open(f"{sys.argv[3]}/own{n}", "wb") for n in range(30)]  # these take the freed descriptors
                time.sleep(1)
                os._exit(len(shards_of()))
            assert os.waitpid(child, 0)[1] == 0
            assert shards_of() == before != []
    """
    output(*script(tmp_path, source), tiny, tmp_path / "run", tmp_path)
    assert {path.stat().st_size for path in tmp_path.glob("own*")} == {0}
    assert open_run(tmp_path / "run").report().complete


def test_under_gevent_no_greenlet_of_the_runner_runs_in_a_starting_shard(tiny, tmp_path):
    """gevent starts a process by forking. Greenlets that ran in the fork would share the runner's sockets."""
    source = """
        from gevent import monkey; monkey.patch_all()
        import gevent
        from tokenlane import Aggregator

        def user(runner):
            while os.getpid() == runner:
                gevent.sleep(0)
            open(sys.argv[2], "w").close()

        greenlet = gevent.spawn(user, os.getpid())
        with Aggregator(sys.argv[1]) as agg:
            assert agg.snapshot()["live"] == "shard"
            greenlet.kill()
    """
    output(*script(tmp_path, source), tiny, tmp_path / "ran in the fork")
    assert not (tmp_path / "ran in the fork").exists()


def test_a_child_that_cannot_become_a_writer_drops_requests_until_it_can(tiny, tmp_path):
    source = """
        import resource

        def child():
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
            for _ in range(3):
                agg.request({"prompt": "a"}).finish()
            assert agg.snapshot()["dropped"] == 3
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            agg.request({"prompt": "a"}).finish()

        with Aggregator(tokenizer, run, live="off") as agg:
            (process := multiprocessing.get_context("fork").Process(target=child)).start()
            process.join()
            assert process.exitcode == 0
    """
    run_script(tmp_path, tiny, source)
    requests = open_run(tmp_path / "run").report().to_dict()["requests"]
    assert (requests["ok"], requests["dropped"]) == (1, 3)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_parents_drain_covers_its_children(tiny, tmp_path, method):
    source = """
        def child(start, inherited=None):
            send_units(inherited or Aggregator(tokenizer, run, live="off"), range(start, start + 19))

        if __name__ == "__main__":
            with Aggregator(tokenizer, run, live="off") as earlier:
                send_units(earlier, range(200, 207))
            with Aggregator(tokenizer, run, live="off") as agg, Aggregator(tokenizer, run, live="off") as other:
                context, given = multiprocessing.get_context(sys.argv[3]), [agg] * (sys.argv[3] == "fork")
                children = [context.Process(target=child, args=(19 * n, *given)) for n in range(5)]
                for process in children:
                    process.start()
                for process in children:
                    process.join()
                send_units(agg, range(95, 100))
                send_units(other, range(300, 303))
                report = agg.drain()
                print(report.requests.total, report.complete, agg.snapshot()["counted"])
    """
    assert run_script(tmp_path, tiny, source, method).split() == ["100", "True", "5"]


def test_a_parents_report_is_incomplete_while_a_child_still_records(tiny, tmp_path):
    source = """
        def child():
            send_units(agg, range(10))
            barrier.wait()
            barrier.wait()

        fork = multiprocessing.get_context("fork")
        barrier = fork.Barrier(2)
        with Aggregator(tokenizer, run, live="off") as agg:
            (process := fork.Process(target=child)).start()
            barrier.wait()
            assert "writer_open" in [warning.code for warning in agg.drain().warnings]
            barrier.wait()
            process.join()
            print(agg.drain().requests.total, agg.drain().complete)
    """
    assert run_script(tmp_path, tiny, source).split() == ["10", "True"]


@pytest.mark.parametrize("name", ["aggregator", "shards"])
def test_a_module_of_the_users_that_hides_ours_is_named(tmp_path, name):
    (tmp_path / f"{name}.py").touch()
    source = """
        try:
            from tokenlane import Aggregator
        except ImportError as error:
            print(error)
    """
    (runner := tmp_path / "runner.py").write_text(textwrap.dedent(source))
    assert output(sys.executable, runner).startswith(f"{tmp_path / name}.py hides")


def test_a_handler_may_close_it_while_a_child_becomes_a_writer(tiny, tmp_path):
    source = """
        import os, signal
        from aggregator.api import aggregator

        def interrupted(*arguments, recorder=aggregator.Recorder):
            signal.raise_signal(signal.SIGALRM)
            return recorder(*arguments)

        with Aggregator(tokenizer, run, live="off") as agg:
            send_units(agg, range(3))
            if not os.fork():
                signal.signal(signal.SIGALRM, lambda *_: agg.close())
                aggregator.Recorder = interrupted
                try:
                    agg.request({"prompt": "a"}).finish()
                finally:
                    os.kill(os.getpid(), signal.SIGTERM)
            os.wait()
    """
    run_script(tmp_path, tiny, source)
    report = open_run(tmp_path / "run").report()
    assert (report.complete, report.requests.total) == (True, 3)
