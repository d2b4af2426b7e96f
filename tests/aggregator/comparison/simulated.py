"""Runs whose truth is known."""

import heapq

import numpy as np
from scipy import signal

from tests.support import record, write_lines


def latencies(random, count, spread, likeness=0.0, median=20.0):
    """Log-normal values, where each one's logarithm has correlation `likeness` with the one before."""
    scores = signal.lfilter([np.sqrt(1 - likeness**2)], [1, -likeness], random.standard_normal(count + 300))
    return median * np.exp(spread * scores[300:])


def closed_loop(lives, users):
    free, starts = [0.0] * users, []
    for life in lives:
        starts.append(heapq.heappop(free))
        heapq.heappush(free, starts[-1] + life)
    return np.array(starts)


def records(seed, count=300, slower=1.0, users=4, tokens=5, begin_ms=0, **fields):
    random = np.random.default_rng(seed)
    ttft, tpot = latencies(random, count, 0.1, median=50), slower * latencies(random, count, 0.05, 0.5)
    starts = begin_ms + closed_loop(ttft + (tokens - 1) * tpot, users)
    return [record(f"r{seed}-{n}", starts[n], ttft[n], tpot[n], tokens, **fields) for n in range(count)]


def run(path, seed, **options):
    return write_lines(path, records(seed, **options))
