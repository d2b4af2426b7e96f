import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from shards.pool import cores
from shards.pool import processes as pool
from shards.pool.cores import Block
from shards.pool.processes import Outcome, Pool
from tests.processes import running, script, shards_of, started, until
from tokenlane import SetupError

TASKS = "tests.shards.tasks"
BLOCK = Block((cores.allowed()[-1],), 1)


@pytest.fixture
def one():
    with closing(Pool([BLOCK], "builtins:str", "state")) as opened:
        yield opened
    assert shards_of() == []


def submit(workers, task, argument=None, limit_s=120, key="key"):
    until(lambda: workers.idle or workers.poll(0.05))
    workers.submit(key, f"{TASKS}:{task}", argument, limit_s)


def call(workers, *task, **keywords):
    submit(workers, *task, **keywords)
    (outcome,) = until(lambda: workers.poll(0.05))
    return outcome


def test_a_task_gets_the_shards_state_and_any_size_of_message(one):
    large = bytes(5 << 20)
    assert call(one, "echo", large) == Outcome("key", ("state", large))


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux pins")
def test_a_shard_is_pinned_with_its_threads_sized_to_its_block():
    for block in (BLOCK, Block(tuple(cores.allowed()), 3)):
        with closing(Pool([block], "builtins:str", "")) as workers:
            assert call(workers, "where").value == (list(block.cpus), str(block.threads), str(block.threads))


def test_a_long_task_holds_up_no_other_shard():
    with closing(Pool([BLOCK, BLOCK], "builtins:str", "")) as workers:
        submit(workers, "spin", key="long")
        assert [call(workers, "divide", number).value for number in (1, 2, 4)] == [1, 0.5, 0.25]


def test_a_task_that_raises_keeps_its_shard(one):
    assert call(one, "divide", 0).error == "ZeroDivisionError: division by zero"
    before = shards_of()
    assert call(one, "divide", 1).value == 1 and shards_of() == before


@pytest.mark.parametrize(
    ("task", "argument", "limit_s", "cause"),
    [
        ("send_itself", signal.SIGKILL, 120, "died (Killed"),
        ("send_itself", signal.SIGSTOP, 120, "hung"),
        ("spin", None, 0.1, "ran past its time limit"),
    ],
)
def test_a_dead_or_hung_shard_is_replaced(one, monkeypatch, caplog, task, argument, limit_s, cause):
    call(one, "echo")
    (old,) = shards_of()
    with monkeypatch.context() as patch:
        patch.setattr(pool, "STALL_S", 1.0)
        assert cause in call(one, task, argument, limit_s).error
    assert not old.is_running() and cause in caplog.text
    assert call(one, "divide", 2).value == 0.5


def test_a_shard_that_stops_in_mid_reply_does_not_stop_the_host(monkeypatch):
    monkeypatch.setattr(pool, "STALL_S", 2.0)
    with closing(Pool([BLOCK], "builtins:str", "")) as workers:
        submit(workers, "stop_in_mid_reply", 50 << 20)
        (shard,) = shards_of()
        until(lambda: shard.status() == psutil.STATUS_STOPPED)
        assert until(lambda: workers.poll(0.05))[0].error == "its shard hung"


@pytest.mark.parametrize(
    ("setup", "argument", "message"),
    [
        (f"{TASKS}:refuse", "no such tokenizer", "cannot start: no such tokenizer"),
        ("absent:setup", None, "cannot start: ModuleNotFoundError"),
        ("os:_exit", 7, "exited with status 7; count in this process"),
    ],
)
def test_shards_that_cannot_start_are_not_tried_for_ever(setup, argument, message):
    with closing(Pool([BLOCK], setup, argument)) as workers, pytest.raises(SetupError, match=message):
        until(lambda: workers.poll(0.05))
    assert shards_of() == []


def test_an_interpreter_that_cannot_be_run_is_an_error(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/absent/python")
    with pytest.raises(SetupError, match="--shards 0"):
        Pool([BLOCK], "builtins:str", "")


def test_logs_reach_the_hosts_handlers_and_prints_stay_out_of_its_output(capfd, caplog):
    with closing(Pool([BLOCK], "builtins:str", "")) as workers:
        call(workers, "chatter")
    assert [record.name for record in caplog.records] == ["py.warnings", "model"]
    assert "KeyError: 'cause'" in caplog.text
    assert capfd.readouterr() == ("", "printed\n")


def test_a_shard_outlives_the_thread_that_started_it():
    def start():
        workers = Pool([BLOCK], "builtins:str", "")
        call(workers, "echo")
        return workers, shards_of()

    with ThreadPoolExecutor(1) as thread:
        workers, before = thread.submit(start).result()
    with closing(workers):
        assert call(workers, "divide", 1).value == 1 and shards_of() == before


@pytest.mark.skipif(not psutil.LINUX, reason="elsewhere a shard first finishes its task")
@pytest.mark.parametrize("stopped", [False, True])
def test_no_shard_outlives_its_host_even_if_a_fork_of_the_host_does(tmp_path, stopped):
    source = """
        from tests.shards.pool.test_pool import BLOCK, Pool, submit
        workers = Pool([BLOCK], "builtins:str", "")
        submit(workers, "spin", sys.argv[1])
        os.fork()
        os.write(1, b"\\n")
        sys.stdin.read()
    """
    with started(*script(tmp_path, source), tmp_path / "spinning") as host:
        host.stdout.readline()
        until((tmp_path / "spinning").exists)
        (shard,) = shards_of(host.pid)
        if stopped:
            shard.suspend()
        host.kill()
        until(lambda: not running(shard))
