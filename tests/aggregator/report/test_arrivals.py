"""Whatever its shape, one test is never cut, and a sweep with no tags is cut into its levels."""

import numpy as np
import pytest

from aggregator.figures import pauses

SEEDS = range(60)


def latencies(chance, count, mean_s):
    return mean_s * chance.lognormal(0, chance.choice([0, 0.1, 0.5]), count)


def spread(chance, low, high):
    return np.exp(chance.uniform(np.log(low), np.log(high)))


def opened(chance, start, mean_s):
    return start, start + latencies(chance, len(start), mean_s)


def closed(chance, users, each, mean_s, think_s=0.0, ramp_s=0.0):
    took = latencies(chance, (users, each), mean_s)
    step = took + think_s + chance.uniform(0, 0.002, took.shape)
    start = step.cumsum(axis=1) - step + np.linspace(0, ramp_s, users)[:, None]
    return start.ravel(), (start + took).ravel()


def poisson(chance):
    gaps = chance.exponential(spread(chance, 0.001, 3600), int(spread(chance, 5, 2000)))
    return opened(chance, gaps.cumsum(), spread(chance, 0.05, 60))


def gamma(chance):
    gaps = chance.gamma(0.5, 2 * spread(chance, 0.01, 5), int(spread(chance, 20, 2000)))
    return opened(chance, gaps.cumsum(), spread(chance, 0.05, 60))


def paced(chance):
    return opened(chance, np.arange(200) * spread(chance, 0.001, 3600), spread(chance, 0.05, 60))


def bursts(chance, sizes=None):
    every = spread(chance, 2, 900)
    sizes = [chance.integers(2, 60)] * chance.integers(3, 30) if sizes is None else sizes
    start = np.repeat(np.arange(len(sizes)) * every, sizes)
    return opened(chance, start + chance.uniform(0, chance.choice([0, 0.01, 0.1]), len(start)), spread(chance, 0.3, 2))


def uneven_bursts(chance):
    return bursts(chance, chance.integers(1, 30, 12))


def open_ramp(chance):
    start = np.sqrt(chance.exponential(1, 1000).cumsum() / 1000) * spread(chance, 10, 3600)
    return opened(chance, start, spread(chance, 0.05, 10))


def closed_ramp(chance):
    return closed(chance, chance.integers(2, 40), 50, 1, ramp_s=spread(chance, 1, 40))


def thinking(chance):
    return closed(chance, chance.integers(1, 30), 30, spread(chance, 0.1, 2), think_s=spread(chance, 0.1, 30))


def all_at_once(chance):
    return opened(chance, chance.uniform(0, chance.choice([0, 0.1]), 300), spread(chance, 0.5, 600))


def firsts(start_s, end_s):
    order = start_s.argsort(kind="stable")
    start, end = ((times[order] * 1e9).astype(np.int64) for times in (start_s, end_s))
    one = np.zeros(len(start), np.int64)
    return list(pauses.first_requests(pauses.Arrivals(start, end, one, one, one), False, lambda since, _: since < 0))


@pytest.mark.parametrize(
    "shape", [poisson, gamma, paced, bursts, uneven_bursts, open_ramp, closed_ramp, thinking, all_at_once]
)
def test_one_test_is_never_cut(shape):
    assert [seed for seed in SEEDS if firsts(*shape(np.random.default_rng(seed))) != [0]] == []


def closed_levels(chance):
    users = chance.permutation([1, 2, 4, 8, 16, 64])[: chance.integers(2, 7)]
    each, mean_s = chance.integers(10, 40), spread(chance, 0.1, 20)
    return [closed(chance, count, each, mean_s) for count in users], spread(chance, 0.6, 3600)


def open_levels(chance):
    rates = chance.permutation([2, 6, 18, 54])[: chance.integers(2, 5)]
    mean_s = spread(chance, 0.1, 5)
    levels = [opened(chance, chance.exponential(1 / rate, 60 * rate).cumsum(), mean_s) for rate in rates]
    return levels, spread(chance, 5, 3600)


def bursts_in_steps(chance):
    sizes = (8, 16, 32, 64)[:: chance.choice([1, -1])]
    return [opened(chance, np.zeros(size), 5) for size in sizes], spread(chance, 1, 3600)


def like_guidellm(chance):
    """One user, then all at once, then even paces between their rates. Each level is short."""
    mean_s, count = spread(chance, 0.2, 2), chance.integers(10, 30)
    rates = np.linspace(1, 4, chance.integers(3, 8))[1:] / mean_s
    even = [opened(chance, (np.arange(count) + chance.uniform(0, 0.03, count)) / rate, mean_s) for rate in rates]
    return [closed(chance, 1, count, mean_s), closed(chance, 16, 3, 4 * mean_s), *even], spread(chance, 3, 15)


@pytest.mark.parametrize("shape", [closed_levels, open_levels, bursts_in_steps, like_guidellm])
def test_a_sweep_is_cut_into_its_levels(shape):
    wrong = []
    for seed in SEEDS:
        levels, pause_s = shape(np.random.default_rng(seed))
        starts, ends = [], []
        for start, end in levels:
            shift = (ends[-1].max() + pause_s if ends else 0) - start.min()
            starts.append(start + shift)
            ends.append(end + shift)
        if firsts(np.concatenate(starts), np.concatenate(ends)) != [0, *np.cumsum(list(map(len, starts)))[:-1]]:
            wrong.append(seed)
    assert wrong == []
