"""Start, watch and stop real processes."""

import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress

import psutil

from tests.models import ROOT


def until(condition, patience_s=60):
    """Wait for a true value, and return it."""
    deadline = time.monotonic() + patience_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def shards_of(pid=None):
    found = []
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(pid).children():
            with suppress(psutil.NoSuchProcess):
                found += [child] * any("shards.pool.worker" in word for word in child.cmdline())
    return found


@contextmanager
def started(*command, **keywords):
    """Run a command for the length of a block at most."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(list(map(str, command)), text=True, **pipes | keywords) as process:
        try:
            yield process
        finally:
            process.kill()


def script(folder, source):
    """Return the command that runs `source` as a file, which can import from `tests`."""
    path = folder / f"script{len(list(folder.glob('script*.py')))}.py"
    path.write_text(f"import os, sys, time\nsys.path.insert(0, {str(ROOT)!r})\n{textwrap.dedent(source)}")
    return [sys.executable, str(path)]


def output(*command, status=0, **keywords):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **keywords)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done.stdout
