"""SIGTERM and SIGHUP lose no ended request, still end the process, and are the runner's to handle if it wants."""

import os
import signal
import subprocess
import textwrap

import pytest

from tests.processes import script
from tokenlane import open_run

both = pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=["TERM", "HUP"])
GREEN = "from gevent import monkey; monkey.patch_all(); import gevent"
START = """
import asyncio, hashlib, multiprocessing, signal, threading
from tokenlane import Aggregator
tokenizer, run, number = sys.argv[1], sys.argv[2], int(sys.argv[3])

def send(agg, count=200):
    for _ in range(count):
        agg.request({"prompt": "a"}).finish()

def kill():
    os.kill(os.getpid(), number)
"""


@pytest.fixture
def play(tiny, tmp_path):
    def play(source, number=signal.SIGTERM, status=None, first=""):
        """Run a runner, which the signal must end unless a status is given, and return what it printed."""
        command = [*script(tmp_path, first + START + textwrap.dedent(source)), tiny, tmp_path / "run", str(int(number))]
        environment = os.environ | {"PYTHONUNBUFFERED": "1"}
        done = subprocess.run(command, capture_output=True, text=True, timeout=100, env=environment)
        assert (done.returncode, done.stderr) == (-number if status is None else status, "")
        return done.stdout

    return play


def kept(tmp_path):
    report = open_run(tmp_path / "run", shards=0).report()
    assert report.complete, report.warnings
    return report.requests.ok, report.requests.unfinished


@both
def test_no_ended_request_is_lost(play, tmp_path, number):
    source = """
        agg = Aggregator(tokenizer, run)
        agg.request({"prompt": "open"})
        send(agg)
        kill()
        time.sleep(200)
    """
    play(source, number)
    assert kept(tmp_path) == (200, 1)


@both
def test_while_the_main_thread_is_in_a_long_call(play, tmp_path, number):
    source = """
        agg = Aggregator(tokenizer, run)
        threading.Timer(0.2, lambda: (send(agg), kill())).start()
        hashlib.pbkdf2_hmac("sha256", b"a", b"b", 2**31 - 1)
    """
    play(source, number)
    assert kept(tmp_path) == (200, 0)


@pytest.mark.parametrize(
    "where", ["gevent.spawn(os._exit, 9); kill()", "gevent.get_hub().loop.run_callback(kill); time.sleep(200)"]
)
def test_under_gevent_no_other_greenlet_changes_the_status(play, tmp_path, where):
    source = f"""
        agg = Aggregator(tokenizer, run, live="off")
        send(agg)
        {where}
    """
    play(source, first=GREEN)
    assert kept(tmp_path) == (200, 0)


def test_at_any_line_of_recording(play, tmp_path):
    source = """
        def child(lines):
            def trace(frame, event, argument):
                nonlocal lines
                if "/aggregator/live/" in frame.f_code.co_filename:
                    lines -= 1
                    if not lines:
                        kill()
                    return trace

            send(agg, 3)
            sys.settrace(trace)
            send(agg, 100)

        with Aggregator(tokenizer, run, live="off", drain_on_exit=False) as agg:
            for lines in range(1, 100):
                process = multiprocessing.get_context("fork").Process(target=child, args=[lines])
                process.start()
                process.join(20)
                assert process.exitcode == -number, lines
    """
    play(source, status=0)
    assert kept(tmp_path)[0] >= 3 * 99


def test_busy_threads_see_no_error_and_a_second_signal_loses_nothing(play, tmp_path):
    source = """
        def work():
            while True:
                send(agg, 1)
                time.sleep(0.0005)

        agg = Aggregator(tokenizer, run, live="off")
        for _ in range(4):
            threading.Thread(target=work).start()
        time.sleep(0.3)
        sync = os.fsync
        os.fsync = lambda descriptor: (kill(), time.sleep(0.02), sync(descriptor))
        print(agg.snapshot()["ended"])
        kill()
    """
    ended = int(play(source))
    assert kept(tmp_path)[0] >= ended > 0


@pytest.mark.parametrize("then", ["pass", "agg.close()", "threading.Thread(target=agg.drain).start()"])
def test_a_temporary_run_is_removed(tiny, tmp_path, then):
    source = f"""
        import signal, threading
        from tokenlane import Aggregator
        agg = Aggregator(sys.argv[1])
        print(agg.run_dir, flush=True)
        for _ in range(2000):
            agg.request({{"prompt": "a"}}).finish()
        {then}
        os.kill(os.getpid(), signal.SIGHUP)
    """
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run([*script(tmp_path, source), tiny], capture_output=True, text=True, env=environment)
    assert done.returncode == -signal.SIGHUP and done.stdout.startswith(str(tmp_path / "tokenlane-"))
    assert not list(tmp_path.glob("tokenlane-*"))


HANDLERS = {
    "plain": "signal.signal(number, heard)",
    "ignored": "signal.signal(number, signal.SIG_IGN); heard()",
    "asyncio": "loop.add_signal_handler(number, heard)",
    "gevent": "watcher = gevent.signal_handler(number, heard)",
    "only for the default": "signal.getsignal(number) == signal.SIG_DFL and signal.signal(number, heard)",
    "chained": "old = signal.signal(number, lambda *given: old(*given) if callable(old) else heard())",
}


@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize("kind", HANDLERS)
def test_the_runners_own_handler_is_left_alone(play, tmp_path, kind, before):
    source = f"""
        def heard(*_):
            print("heard")

        def child():
            send(agg, 1)
            assert signal.getsignal(number) is theirs

        loop = asyncio.new_event_loop()
        {HANDLERS[kind] if before else ""}
        with Aggregator(tokenizer, run, live="off") as agg:
            {"" if before else HANDLERS[kind]}
            theirs = signal.getsignal(number)
            kill()
            loop.run_until_complete(asyncio.sleep(0.6))
            process = multiprocessing.get_context("fork").Process(target=child)
            process.start()
            process.join()
            send(agg)
        assert signal.getsignal(number) is theirs
        kill()
        loop.close()
    """
    assert "heard" in play(source, status=0, first=GREEN * (kind == "gevent"))
    assert kept(tmp_path) == (201, 0)


def test_a_child_that_is_ended_as_it_starts_dies_alone(play, tmp_path):
    source = """
        with Aggregator(tokenizer, run, live="off") as agg:
            for _ in range(20):
                if not (child := os.fork()):
                    time.sleep(20)
                    os._exit(0)
                os.kill(child, number)
                assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -number
            time.sleep(0.5)
            send(agg)
    """
    play(source, status=0, first="os.register_at_fork(after_in_child=lambda: time.sleep(0.02))")
    assert kept(tmp_path) == (200, 0)


def test_closing_gives_the_signals_back(play):
    source = """
        def caught():
            mask = open("/proc/self/status").read().split("SigCgt:")[1].split()[0]
            return int(mask, 16) >> number - 1 & 1

        with Aggregator(tokenizer, run, live="off"):
            Aggregator(tokenizer, run, live="off").close()
            print(caught())
        print(caught(), signal.set_wakeup_fd(-1))
    """
    if not os.path.exists("/proc/self/status"):
        pytest.skip("this needs Linux")
    assert play(source, status=0).split() == ["1", "0", "-1"]


def test_made_off_the_main_thread_it_is_killed_and_the_report_says_so(play, tmp_path):
    source = """
        made = []
        thread = threading.Thread(target=lambda: made.append(Aggregator(tokenizer, run)))
        thread.start()
        thread.join()
        send(*made)
        kill()
    """
    play(source)
    assert "writer_died" in [warning.code for warning in open_run(tmp_path / "run").report().warnings]
