"""How memory and time grow with a run, and whether a fast runner drops requests. Exits 1 past a limit.

python -m bench.scale [--tokenizer TOKENIZER] [--dir FOLDER]

Each measurement has a process of its own. FOLDER needs about 3 GB.
"""

from __future__ import annotations

import argparse
import itertools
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

SIZES = {"short": (100_000, 1_000_000), "agent": (20_000, 200_000)}
GROWTH_MB, REPORT_MB = 50, 500
PREFIX_CACHE_MB = 72  # which agents fill only in the larger run
# Tenfold, with room for a noisy machine. Start-up makes the true ratio smaller.
TIME_RATIO = 13
RATE, REQUEST_BYTES, RATE_S = 10_000, 10_000, 20
_CHUNKS, _TURNS, _AGENTS = 20, 25, 40


def prompts(length: int) -> Iterator[str]:
    """No two start alike, so that neither the prefix cache nor the journal saves any work."""
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 8))) for _ in range(5000)]
    text = " ".join(rng.choices(words, k=200_000))
    for number in range(sys.maxsize):
        start = rng.randrange(len(text) - length)
        yield f"{number} {text[start : start + length]}"


def send(agg: Aggregator, prompt: str, history: list[dict[str, str]]) -> None:
    history.append({"role": "user", "content": prompt})
    request = agg.request({"messages": history})
    for start in range(0, 5 * _CHUNKS, 5):
        request.chunk(prompt[start : start + 5])
    request.finish(finish_reason="stop")
    history.append({"role": "assistant", "content": prompt[: 5 * _CHUNKS]})


def histories(kind: str) -> Iterator[list[dict[str, str]]]:
    """Agents take turns, and each goes on with its own history. A short request has none."""
    while True:
        yield from [[] for _ in range(_AGENTS)] * (_TURNS if kind == "agent" else 1)


def megabytes(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def runner(tokenizer: str, run: str, kind: str, requests: int) -> tuple[float, float, float]:
    """Record as fast as Python can beside the default lane, then drain and report.

    Return the seconds, and the peak MB before and after the drain: the second alone could hide growth in the first.
    """
    texts = prompts(3000 if kind == "agent" else 1000)
    with Aggregator(tokenizer, run) as agg:
        start = time.monotonic()
        for history in itertools.islice(histories(kind), requests):
            send(agg, next(texts), history)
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
            send(agg, next(texts), [])
        # The queue could hide a journal that is a little too slow, so the clock runs until it is empty.
        assert agg._recorder
        agg._recorder.flush()
        return RATE * RATE_S / (time.monotonic() - start), agg.snapshot()["dropped"]


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def growth(tokenizer: str, folder: str | None, kind: str) -> list[tuple[str, float, float]]:
    measured = []
    for size in SIZES[kind]:
        with tempfile.TemporaryDirectory(dir=folder) as run:
            measured.append((*alone(runner, tokenizer, run, kind, size), *alone(reporter, run, size)))
        line = "{:>9,} {} requests: runner {:.1f} s, {:.0f} MB recording, {:.0f} MB in all; report {:.1f} s, {:.0f} MB"
        print(line.format(size, kind, *measured[-1]), flush=True)
    small, large = measured
    limits = [
        (f"{kind}: growth while recording, MB", large[1] - small[1], GROWTH_MB + PREFIX_CACHE_MB * (kind == "agent")),
        (f"{kind}: ratio of the runner's times", large[0] / small[0], TIME_RATIO),
        (f"{kind}: ratio of the report's times", large[3] / small[3], TIME_RATIO),
        (f"{kind}: growth of the runner's peak, MB", large[2] - small[2], GROWTH_MB),
    ]
    if kind == "agent":  # its report holds a hash for every 16 distinct tokens
        return [*limits, ("agent: ratio of the report's peaks", large[4] / small[4], 10)]
    return [*limits, ("short: the report's peak, MB", large[4], REPORT_MB)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dir", help="where to write the runs; default: the temporary directory")
    given = parser.parse_args()
    print(f"{given.tokenizer}, {os.cpu_count()} CPUs")
    limits = [limit for kind in SIZES for limit in growth(given.tokenizer, given.dir, kind)]
    with tempfile.TemporaryDirectory(dir=given.dir) as run:
        rate, dropped = alone(paced, given.tokenizer, run)
    print(f"paced: {rate:,.0f} requests and {rate * REQUEST_BYTES / 1e6:.0f} MB a second for {RATE_S} s")
    limits += [("requests dropped", dropped, 0), ("shortfall of the paced rate, %", 100 * (1 - rate / RATE), 2)]
    for name, value, limit in limits:
        print(f"{name:<42}{value:>9,.1f}  at most {limit:<6,}{'ok' if value <= limit else 'FAILED'}")
    return int(any(value > limit for _, value, limit in limits))


if __name__ == "__main__":
    sys.exit(main())
