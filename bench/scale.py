"""How memory and time grow with a run, and whether a fast runner drops requests. Exits 1 past a limit.

python -m bench.scale [--tokenizer TOKENIZER] [--dir FOLDER]

Each measurement has a process of its own. FOLDER needs about 3 GB.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import random
import resource
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from tokenlane import Aggregator

SIZES = (100_000, 1_000_000)
GROWTH_MB, REPORT_MB = 50, 500
# Tenfold, with room for a noisy machine. Start-up makes the true ratio smaller.
TIME_RATIO = 13
RATE, REQUEST_BYTES, RATE_S = 10_000, 10_000, 20
_CHUNKS = 20


def prompts(length: int) -> Iterator[str]:
    """No two start alike, so that neither the prefix cache nor the journal saves any work."""
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 8))) for _ in range(5000)]
    text = " ".join(rng.choices(words, k=200_000))
    for number in range(sys.maxsize):
        start = rng.randrange(len(text) - length)
        yield f"{number} {text[start : start + length]}"


def send(agg: Aggregator, prompt: str) -> None:
    request = agg.request({"messages": [{"role": "user", "content": prompt}]})
    for start in range(0, 5 * _CHUNKS, 5):
        request.chunk(prompt[start : start + 5])
    request.finish(finish_reason="stop")


def megabytes(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def runner(tokenizer: str, run: str, requests: int) -> tuple[float, float, float]:
    """Record as fast as Python can beside the default lane, then drain and report.

    Return the seconds, and the peak MB before and after the drain: the second alone could hide growth in the first.
    """
    texts = prompts(1000)
    with Aggregator(tokenizer, run) as agg:
        start = time.monotonic()
        for _ in range(requests):
            send(agg, next(texts))
        recording = megabytes(resource.getrusage(resource.RUSAGE_SELF))
        check(agg.drain().to_dict(), requests)
    return time.monotonic() - start, recording, megabytes(resource.getrusage(resource.RUSAGE_SELF))


def reporter(run: str, requests: int) -> tuple[float, float]:
    start = time.monotonic()
    done = subprocess.run([sys.executable, "-m", "tokenlane", "report", run, "--json"], capture_output=True)
    seconds = time.monotonic() - start
    check(json.loads(done.stdout), requests)
    return seconds, megabytes(resource.getrusage(resource.RUSAGE_CHILDREN))


def check(report: dict[str, Any], requests: int) -> None:
    if not report["complete"] or report["metrics"]["osl"]["count"] != requests:
        raise RuntimeError(f"not all {requests:,} requests were counted: {report['warnings']}")


def paced(tokenizer: str, run: str) -> tuple[float, int]:
    """Return the requests a second that reached the journal, and how many were dropped."""
    texts = prompts(REQUEST_BYTES)
    with Aggregator(tokenizer, run, drain_on_exit=False) as agg:
        start = time.monotonic()
        for number in range(RATE * RATE_S):
            if (early := start + number / RATE - time.monotonic()) > 0.001:
                time.sleep(early)
            send(agg, next(texts))
        # The queue could hide a journal that is a little too slow, so the clock runs until it is empty.
        assert agg._recorder
        agg._recorder.flush()
        return RATE * RATE_S / (time.monotonic() - start), agg.snapshot()["dropped"]


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dir", help="where to write the runs; default: the temporary directory")
    given = parser.parse_args()
    print(f"{given.tokenizer}, {os.cpu_count()} CPUs")
    measured = []
    for size in SIZES:
        with tempfile.TemporaryDirectory(dir=given.dir) as run:
            measured.append((*alone(runner, given.tokenizer, run, size), *alone(reporter, run, size)))
        line = "{:>9,} requests: runner {:.1f} s, {:.0f} MB recording, {:.0f} MB in all; report {:.1f} s, {:.0f} MB"
        print(line.format(size, *measured[-1]), flush=True)
    with tempfile.TemporaryDirectory(dir=given.dir) as run:
        rate, dropped = alone(paced, given.tokenizer, run)
    print(f"paced: {rate:,.0f} requests and {rate * REQUEST_BYTES / 1e6:.0f} MB a second for {RATE_S} s")
    small, large = measured
    limits = [
        ("growth while recording, MB", large[1] - small[1], GROWTH_MB),
        ("growth of the runner's peak, MB", large[2] - small[2], GROWTH_MB),
        ("the report's peak, MB", large[4], REPORT_MB),
        ("ratio of the runner's times", large[0] / small[0], TIME_RATIO),
        ("ratio of the report's times", large[3] / small[3], TIME_RATIO),
        ("requests dropped", dropped, 0),
        ("shortfall of the paced rate, %", 100 * (1 - rate / RATE), 2),
    ]
    for name, value, limit in limits:
        print(f"{name:<34}{value:>9,.1f}  at most {limit:<6,}{'ok' if value <= limit else 'FAILED'}")
    return int(any(value > limit for _, value, limit in limits))


if __name__ == "__main__":
    sys.exit(main())
