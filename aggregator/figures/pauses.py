"""Find where one test ends and the next begins, from the times of requests alone.

Cut at each unusually long pause, and where one writer ends before the next begins. Then join neighbours again if their
load is the same and the pause is short. docs/reference/reports.md tells the rule.
"""

from __future__ import annotations

from collections.abc import Callable

import msgspec
import numpy as np

from aggregator.store.columns import Floats, Ints, Mask
from shards import gil

_S = 10**9
_PAUSE = _S // 2  # a runner or a server may stall for less
_CHANCE = 1e-6
_SAME = 0.1
_SHORT = 10 * _S
_BETWEEN_BURSTS = 1800 * _S  # at most

_BEATS = 6  # random arrivals give so many gaps within a tenth of each other about once in a million times
_NEIGHBOURS = 32  # more waits than these would hardly tell their pace better
_TICK = 1e6  # a timer is no finer, so a shorter wait is no evidence


class Arrivals(msgspec.Struct):
    """Requests in order of start. The codes are small numbers."""

    start: Ints
    end: Ints
    writer: Ints
    source: Ints
    session: Ints  # 0 if it is not known


class Loads(msgspec.Struct):
    """For each of some stretches, the mean number of requests in flight, and its standard error."""

    mean: Floats
    error: Floats

    def are_same(self, first: Ints, second: Ints) -> Mask:
        chance = 2 * np.hypot(self.error[first], self.error[second])
        allowed = _SAME * np.minimum(self.mean[first], self.mean[second]) + chance
        same: Mask = np.abs(self.mean[first] - self.mean[second]) <= allowed
        return same

    def are_vague(self) -> Mask:
        return self.error > _SAME * self.mean

    def stay_the_same(self) -> Mask:
        """Compare each with the next. Small steps add up, so a series of like ones must also end as it began."""
        before = np.arange(len(self.mean) - 1)
        same = self.are_same(before, before + 1)
        firsts = np.flatnonzero(np.append(True, ~same))
        lasts = np.append(firsts[1:], len(self.mean)) - 1
        holds = self.are_same(firsts, lasts) | self.are_vague()[firsts] | self.are_vague()[lasts]
        kept: Mask = same & holds[firsts.searchsorted(before, "right") - 1]
        return kept


def idle_times(start: Ints, end: Ints) -> Ints:
    """Return how long nothing was in flight before each start, in order of start. It is negative if something was."""
    return np.append(-1, start[1:] - np.maximum.accumulate(end)[:-1])


def _long_pauses(line: Arrivals, idle: Ints) -> Mask:
    """Mark the pauses that random arrivals, at the pace of the requests just before or just after, would not leave.

    If m random waits add up to S, another is longer than P with the chance (1 + P/S)^-m. Ends come as often as starts,
    so a wait is half of the time between two starts.
    """
    long = np.zeros(len(idle), bool)
    at = np.flatnonzero(idle >= _PAUSE)
    if not len(at):
        return long
    # A wait runs from the last start or end to the next start. In a closed loop it is about 0.
    ends = np.append(line.start[0], np.sort(line.end))
    last_end = ends[ends.searchsorted(line.start[1:], "right") - 1]
    waits = line.start[1:] - np.maximum(last_end, line.start[:-1])
    total = np.append(0, waits + _TICK).cumsum()
    for count in gil.sharing(range(1, _NEIGHBOURS + 1)):
        for first in (at - count, at + 1):
            exists = (first > 0) & (first + count <= len(idle))
            pause = at[exists]
            before = first[exists] - 1
            waited = total[before + count] - total[before]
            long[pause] |= (1 + idle[pause] / (2 * waited)) ** -count < _CHANCE
    return long


def _new_paces(line: Arrivals, idle: Ints) -> Mask:
    """Mark the pauses that break an even beat, with another pace on their other side. Few requests show that."""
    found = np.zeros(len(idle), bool)
    at = np.flatnonzero(idle >= _PAUSE)
    if not len(at):
        return found
    gaps = np.pad(np.diff(line.start).astype(float), _BEATS, constant_values=np.nan)
    steps = np.arange(_BEATS)
    sides = np.sort([gaps[at[:, None] - 1 + steps], gaps[at[:, None] + _BEATS + steps]])
    paces = sides[..., _BEATS // 2 - 1]
    is_even = (np.ptp(sides, axis=2) + _TICK < _SAME * paces).any(axis=0)
    differ = np.ptp(paces, axis=0) > _SAME * paces.min(axis=0)
    found[at] = is_even & differ & (gaps[at - 1 + _BEATS] > 1.5 * paces.max(axis=0))
    return found


def _handovers(owners: Ints) -> Mask:
    """Mark each request from which on no earlier owner has another."""
    places = np.arange(len(owners))
    last = np.zeros(owners.max(initial=0) + 1, np.int64)
    np.maximum.at(last, owners, places)
    return np.append(False, np.maximum.accumulate(last[owners])[:-1] < places[1:])


def loads(line: Arrivals, firsts: Ints) -> Loads:
    """Measure the stretches that begin with these requests, each while it was sending, or until its first reply."""
    gil.share()
    begins = line.start[firsts]
    stops = np.maximum(np.maximum.reduceat(line.start, firsts), np.minimum.reduceat(line.end, firsts))
    events = np.append(line.start, line.end)
    order = events.argsort(kind="stable")
    times = events[order]
    in_flight = np.where(order < len(line.start), 1.0, -1.0).cumsum()[:-1]
    stretch = begins.searchsorted(times[:-1], "right") - 1
    lasts = (np.minimum(times[1:], stops[stretch]) - times[:-1]).clip(0)
    weights = lasts / np.maximum(stops - begins, 1)[stretch]
    mean = np.bincount(stretch, weights * in_flight, len(firsts)).astype(float)
    variance = np.bincount(stretch, weights * (in_flight - mean[stretch]) ** 2, len(firsts))
    # The number in flight is new about once in each request's time, which is requests / mean times in all.
    requests = np.diff(firsts, append=len(line.start))
    return Loads(mean, np.sqrt(variance * mean / requests))


def _keep_load(line: Arrivals, firsts: Ints, long: Mask, own_pause: Ints) -> Mask:
    """Mark the cuts between these stretches. A burst is too brief to show a load, so bursts may have any size."""
    measured = loads(line, firsts)
    kept = measured.stay_the_same()
    all_at_once = np.maximum.reduceat(line.start, firsts) <= np.minimum.reduceat(line.end, firsts)
    # That is unless they go in steps: they only grow or only shrink, as a sweep's do. A smaller last batch is no step.
    steps = np.diff(measured.mean.round(3))
    are_steps = all(steps > 0)
    if all_at_once.all():
        are_steps = all(steps >= 0) or (len(steps) > 1 and all(steps < 0))
    if not are_steps:
        is_burst = all_at_once | measured.are_vague()
        on_and_off = is_burst | (own_pause >= _PAUSE)
        kept |= (is_burst[:-1] | is_burst[1:]) & ((on_and_off[:-1] & on_and_off[1:]) | ~long)
    return kept


def _are_regular(pause: Ints, handover: Mask, sending: Ints) -> Mask:
    """A pause between bursts outlasts their sending, and one writer makes another like it."""
    shorter = np.minimum(pause[:-1], pause[1:])
    alike = np.abs(np.diff(pause)) < _SHORT + _SAME * shorter
    alike &= (sending[1:-1] < shorter) & (shorter < _BETWEEN_BURSTS)
    regular: Mask = np.append(alike & ~handover[1:], False) | np.append(False, alike & ~handover[:-1])
    return regular


def first_requests(line: Arrivals, load_is_stated: bool, others_ran: Callable[[Ints, Ints], Mask]) -> Ints:
    """Return the place of each test's first request. `others_ran` tells whether another level ran between two times."""
    gil.share()
    idle = idle_times(line.start, line.end)
    new_pace = _new_paces(line, idle) & (not load_is_stated)
    long = _long_pauses(line, idle) | new_pace
    handover = _handovers(line.writer) & (idle >= 0)
    is_cut = long | handover
    at = np.flatnonzero(is_cut)
    firsts = np.append(0, at)
    if not len(at):
        return firsts

    # For each stretch between the cuts:
    own_pause = np.maximum.reduceat(np.where(is_cut, 0, idle), firsts).clip(0)
    sending = np.maximum.reduceat(line.start, firsts) - line.start[firsts]
    # For each cut:
    pause = idle[at]
    long = long[at]
    handover = handover[at]
    until = line.start[at]

    allowed = own_pause[:-1] + own_pause[1:] + np.where(handover, 0, _SHORT)
    joined = ~long | (pause <= allowed) | _are_regular(pause, handover, sending)
    if not load_is_stated:
        is_usual = long & (pause <= np.minimum(own_pause[:-1], own_pause[1:]))
        joined &= is_usual | _keep_load(line, firsts, long, own_pause)
    reuses_a_run = (line.source[at - 1] == line.source[at]) & (line.session[at - 1] != line.session[at])
    return np.append(0, at[~joined | new_pace[at] | reuses_a_run | others_ran(until - pause, until)])
