"""Seeded rounds of faults: `python -m tests.aggregator.chaos TOKENIZER FOLDER FIRST STOP`.

Each round forks a runner, which forks workers. They note in shared memory each request that they have ended, and meet
kills, SIGTERM, signal handlers, and limits on descriptors and file sizes. Then the run may be damaged, and is drained.
"""

import faulthandler
import json
import logging
import mmap
import os
import random
import resource
import shutil
import signal
import sys
import time
import traceback
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.aggregator.runs import send
from tokenlane import Aggregator, SetupError, open_run

REQUESTS, PROCESSES = 24, 3
BEGUN, ENDED = 1, 2
HARMLESS = ("descriptors", "drain", "get", "interrupt", "pause", "handler", "terminate")
HARMFUL = ("file size", "kill")


def forked(function, *arguments):
    if not (pid := os.fork()):
        faulthandler.register(signal.SIGVTALRM)
        try:
            function(*arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return pid


def wait(pid):
    deadline = time.monotonic() + 90
    while not (found := os.waitpid(pid, os.WNOHANG))[0]:
        if time.monotonic() > deadline:
            os.kill(pid, signal.SIGVTALRM)  # prints where it is
            time.sleep(0.2)
            os.kill(pid, signal.SIGKILL)
            raise AssertionError("it hangs")
        time.sleep(0.001)
    assert os.waitstatus_to_exitcode(found[1]) in (0, -signal.SIGKILL, -signal.SIGTERM)


@contextmanager
def limit(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def work(agg, diary, first, faults, seed):
    rng, numbers = random.Random(seed), iter(range(first, first + REQUESTS))

    def some():
        for _, number in zip(range(rng.randrange(1, 6)), numbers, strict=False):
            diary[number] = BEGUN
            try:
                send(agg, number)
            except RuntimeError:
                assert agg._closed
                return
            diary[number] = BEGUN if agg._closed else ENDED

    for fault in faults:
        if fault in ("descriptors", "file size"):
            with limit(
                *(resource.RLIMIT_NOFILE, 3)
                if fault == "descriptors"
                else (resource.RLIMIT_FSIZE, rng.choice([0, 500, 3000]))
            ):
                some()
                agg._last and agg._last.flush(0.03)
            continue
        if fault == "handler":
            signal.signal(signal.SIGALRM, lambda *_: agg.close())
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-3))
        some()
        if fault == "interrupt":
            with suppress(KeyboardInterrupt):
                signal.signal(signal.SIGALRM, signal.default_int_handler)
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 2e-2))
                agg.drain()
                signal.setitimer(signal.ITIMER_REAL, 0)
            assert agg.snapshot()["counted"] <= agg.snapshot()["ended"]
        elif fault in ("drain", "handler"):
            agg.drain(rng.choice([0, None]))
            signal.setitimer(signal.ITIMER_REAL, 0)
        elif fault == "get" and diary[first] == ENDED and not agg.snapshot()["dropped"]:
            assert agg.get(f"r{first}")
        elif fault == "pause":
            agg._last and agg._last.flush()
        elif fault == "kill" or (fault == "terminate" and first):
            os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGTERM)
    if first:
        agg.close()


def runner(tokenizer, run, diary, plans, seed):
    rng = random.Random(seed)
    options = {
        "live": rng.choice(["thread", "off"]),
        "keep_text": rng.random() < 0.7,
        "drain_on_exit": rng.random() < 0.3,
    }
    with Aggregator(tokenizer, run, shards=0, **options) as agg:
        send(agg, last := PROCESSES * REQUESTS)
        diary[last] = ENDED
        for pid in [forked(work, agg, diary, n * REQUESTS, plans[n], seed + n) for n in range(1, len(plans))]:
            wait(pid)
        work(agg, diary, 0, plans[0], seed)


def damage(run, rng):
    paths = [
        path for path in sorted(run.rglob("*")) if path.is_file() and path.stat().st_size and path.name != "run.json"
    ]
    path, how = rng.choice(paths), rng.choice(["flip", "flip", "cut", "delete", "writer"])
    data = bytearray(path.read_bytes())
    data[at := rng.randrange(len(data))] ^= (how == "flip") << rng.randrange(8)
    path.write_bytes(data[:at] if how == "cut" else data)
    if how == "delete":
        path.unlink()
    elif how == "writer":
        shutil.rmtree(rng.choice(sorted(run.glob("writers/[0-9a-f]*"))))


def rows(run):
    opened = open_run(run, shards=0)
    result, index = opened.report(), opened._index
    index.refresh()
    found = [row for table in index._tables for row in table.to_pylist() if row["status"] != "unreadable"]
    return result, [
        (row["id"], [row[name] for name in ("status", "isl", "osl", "ttft_ms", "tpot_ms")]) for row in found
    ]


def play(tokenizer, run, right, seed):
    rng, diary = random.Random(seed), mmap.mmap(-1, PROCESSES * REQUESTS + 1)
    kinds = HARMLESS + HARMFUL * rng.randrange(2)
    plans = [rng.choices(kinds, k=rng.randrange(1, 4)) for _ in range(rng.randrange(1, PROCESSES + 1))]
    wait(forked(runner, tokenizer, run, diary, plans, seed))
    if damaged := rng.random() < 0.3:
        damage(run, rng)
    result, found = rows(run)
    ended, begun = ({f"r{n}" for n, state in enumerate(diary[:]) if state >= least} for least in (ENDED, BEGUN))
    assert len(dict(found)) == len(found) and dict(found).keys() <= begun
    assert all(row == right[id] for id, row in found if id in ended)
    missing, said = len(ended - dict(found).keys()), result.requests
    assert not (missing and result.complete) and not said.pending
    if not {"writer_died", "writer_damaged"} & {warning.code for warning in result.warnings}:
        assert missing <= said.dropped + said.lost + said.unreadable <= missing + len(begun - ended), (missing, said)
    if not damaged and not any(fault in HARMFUL for plan in plans for fault in plan):
        assert result.complete, result.warnings
    return {"rounds": 1, "ended": len(ended), "reported as lost": missing, "incomplete": not result.complete}


def main(tokenizer, folder, first, stop):
    logging.getLogger("tokenlane").addHandler(logging.NullHandler())
    with Aggregator(tokenizer, Path(folder, "right"), live="off") as agg:
        for number in range(PROCESSES * REQUESTS + 1):
            send(agg, number)
    right, totals = dict(rows(agg.run_dir)[1]), Counter()
    for seed in range(int(first), int(stop)):
        try:
            totals.update(play(tokenizer, run := Path(folder, str(seed)), right, seed))
        except (AssertionError, SetupError) as error:
            error.add_note(f"in round {seed}")
            raise
        shutil.rmtree(run)
    print(json.dumps(totals))


if __name__ == "__main__":
    main(*sys.argv[1:])
