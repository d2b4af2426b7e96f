"""Random kills. Short by default; `make soak` runs them in full, and SOAK_SEED chooses other moments."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import count

import psutil

from tests.aggregator.runs import Sabotage, facts, send_units, undisturbed
from tests.models import ROOT
from tests.processes import running, script, shards_of, started, until
from tests.support import COMMAND, codes
from tokenlane import Aggregator, open_run

FULL = bool(os.environ.get("SOAK"))
SEED = int(os.environ.get("SOAK_SEED", "0"))


def test_shards_and_drains_are_killed_and_the_rows_are_the_same(tiny, tmp_path, monkeypatch):
    rng, run, kills = random.Random(SEED), tmp_path / "run", Counter()
    Sabotage(tmp_path, monkeypatch)
    numbers, texts, seen = count(), {}, set()
    with ExitStack() as stack, (tmp_path / "errors").open("w") as errors:

        def start():
            command = [*COMMAND, "drain", run, "--follow", "--shards", rng.choice([1, 2])]
            return stack.enter_context(started(*command, stdout=subprocess.DEVNULL, stderr=errors))

        def waiting():
            return len(texts) - open_run(run).query("select count(*) n from requests")[0]["n"]

        with Aggregator(tiny, run, live="off", drain_on_exit=False, keep_text=SEED % 2 == 1) as agg:
            drains = [start(), start()]
            while kills.total() < (200 if FULL else 8):
                # A kill comes only while there is a backlog and it is being counted.
                new = [next(numbers) for _ in range(max(0, 400 - waiting()))]
                texts |= dict.fromkeys(new, "SLOW")
                send_units(agg, new, rng.randrange(3, 20), texts)
                before = waiting()
                until(lambda before=before: waiting() < before)
                time.sleep(rng.random() * 0.2)
                at = rng.randrange(2)
                assert drains[at].poll() is None, (tmp_path / "errors").read_text()
                seen.update(shards := shards_of(drains[at].pid))
                if rng.random() < 0.3:
                    drains[at].kill()
                    drains[at], kills["drains"] = start(), kills["drains"] + 1
                elif shards:
                    with suppress(psutil.NoSuchProcess):
                        rng.choice(shards).send_signal(rng.choice([signal.SIGKILL, signal.SIGTERM]))
                        kills["shards"] += 1
        assert [process.wait(300) for process in drains] == [0, 0], (tmp_path / "errors").read_text()
    assert "Traceback" not in (tmp_path / "errors").read_text() and not any(map(running, seen))
    assert facts(run) == undisturbed(tiny, texts, texts)[0]
    print(f"\nkilled {kills['shards']} shards and {kills['drains']} drains over {len(texts):,} requests")


RUNNER = """
    from tokenlane import Aggregator
    from tests.aggregator.runs import send
    tokenizer, run, live, first, diary = sys.argv[1:]
    with Aggregator(tokenizer, run, live=live) as agg, open(diary, "w", buffering=1) as file:
        print(flush=True)
        for number in range(int(first), int(first) + 10**6):
            send(agg, number)
            file.write(f"{number} {time.monotonic()}\\n")
            time.sleep(0.002)
"""


def test_runners_are_killed_and_nothing_older_than_a_second_is_lost(tiny, tmp_path):
    rng, run, command = random.Random(SEED), tmp_path / "run", script(tmp_path, RUNNER)
    total, at_once = (200, 4) if FULL else (3, 3)
    ages = {}  # of each ended request, when its runner was killed
    for batch in range(0, total, at_once):
        with ExitStack() as stack:
            runners = {}
            for n in range(batch, batch + at_once):
                live, diary = ("thread", "shard", "off")[n % 3], tmp_path / f"{n}.diary"
                runners[diary] = stack.enter_context(started(*command, tiny, run, live, n * 10**6, diary))
            assert all(runner.stdout.readline() for runner in runners.values())
            time.sleep(1)
            for diary, runner in runners.items():
                time.sleep(rng.random() * 0.4)
                killed = time.monotonic()
                runner.kill()
                runner.wait()
                for line in diary.read_text().split("\n")[:-1]:
                    ages[int(line.split()[0])] = killed - float(line.split()[1])
    data, rows = open_run(run).report().to_dict(), facts(run)
    kept = {int(row["id"][1:]) for row in rows}
    oldest = max((ages[number] for number in ages.keys() - kept), default=0)
    assert oldest < 1 < max(ages.values())
    assert rows == undisturbed(tiny, kept)[0]
    assert not data["complete"] and "writer_died" in codes(data) and data["requests"]["uncounted"] == 0
    print(f"\nkilled {total} runners over {len(ages):,} requests; the oldest one lost had ended {oldest:.2f} s before")


def test_every_ended_request_has_one_right_row_or_is_reported_as_lost(tiny, tmp_path):
    first, rounds = SEED * 10**6, 2000 if FULL else 40
    command = [sys.executable, "-m", "tests.aggregator.chaos", tiny, tmp_path, str(first), str(first + rounds)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    totals = json.loads(done.stdout)
    assert 0 < totals["incomplete"] < totals["rounds"] == rounds
    print(f"\n{totals}")
