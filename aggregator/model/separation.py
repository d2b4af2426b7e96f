"""When requests are separate tests, whose rates are never added or averaged. Reports and live figures both ask here.

A sweep shows in a tag that names the load. Other tests show in a pause: a time with no request in flight.
"""

from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from aggregator.model import warnings
from aggregator.model.columns import Ints, Mask

LOAD_AMOUNTS = ("concurrency", "max_concurrency", "streams", "users", "rate", "request_rate", "qps", "rps", "load")
LOAD_TAGS = (*LOAD_AMOUNTS, "level", "stage", "run")
# Not stored: a report works it out when `--by` or `--where` names it.
TEST_NUMBER = "test_number"
FEW_LEVELS, MOST_LEVELS = 50, 1000
_A_LEVEL = 10  # requests

_S = 10**9
# A pause is long if it is this many times the one that a quarter of the requests follow. Random arrivals never are.
_LONG, _USUAL_SHARE = 20, 0.75
_BETWEEN_WRITERS, _ALWAYS = 5 * _S, 1800 * _S
# No pause shorter than this changes a verdict.
NEGLIGIBLE_NS = _BETWEEN_WRITERS // _LONG
# A pause stands alone if it takes this share of the time, and bursts do not explain it: too few are a third as long.
_OF_WINDOW, _BURSTS = 0.1, 4
_ALONE_PARTS, _ALONE_WARNS = 300 * _S, 10 * _S
# One input carries on from another, as a rotated log does, if it starts within this time and at about the same load.
_CARRIES_ON, SAME_LOAD = _S, 1.25


class Unpooled(msgspec.Struct, frozen=True):
    """Why some requests have no rate or timeline in common. `by` has the tags that tell their tests apart."""

    code: str
    message: str
    by: list[str]


def _unpooled(kind: warnings.Kind, by: Sequence[str], **values: object) -> Unpooled:
    return Unpooled(kind.code, kind(flags=" ".join(f"--by {tag}" for tag in by), **values).message, list(by))


def sweep(levels: int, by: Sequence[str]) -> Unpooled:
    return _unpooled(warnings.SWEEP, by, levels=levels)


def apart(tests: int, idle_ns: int | None, by: Sequence[str]) -> Unpooled:
    """`idle_ns` is None where an input has no start times."""
    why = "as nothing says when each ran" if idle_ns is None else f"with {idle_ns / _S:,.1f} s between them"
    return _unpooled(warnings.SEPARATE_RUNS, by, tests=tests, why=why)


def is_sweep(values: int, requests: int) -> bool:
    """Judge a load tag by its number of values. One that changes with almost every request names no levels."""
    return 1 < values <= min(max(FEW_LEVELS, requests // _A_LEVEL), MOST_LEVELS)


def pauses(start: Ints, end: Ints) -> tuple[Ints, Ints]:
    """Return when each pause begins and ends, in order."""
    since, until = np.sort(end)[:-1], np.sort(start)[1:]
    return since[until > since], until[until > since]


def spans(owners: Ints, start: Ints, end: Ints) -> tuple[Ints, Ints, Ints]:
    """Return the owners that have a request, with the first start and the last end of each."""
    first, last = (np.full(owners.max(initial=0) + 1, edge) for edge in (end.max(initial=0), start.min(initial=0)))
    np.minimum.at(first, owners, start)
    np.maximum.at(last, owners, end)
    [found] = np.nonzero(np.bincount(owners))
    return found, first[found], last[found]


class Breaks(msgspec.Struct):
    """The pauses that part tests, and the longest of those that might."""

    until: Ints  # when each test but the first begins
    doubtful_ns: int = 0
    idle_ns: int = 0


def _are_long(length: Ints, requests: int) -> Mask:
    longer = requests - 2 - int(_USUAL_SHARE * (requests - 2))
    return length > _LONG * (int(np.sort(length)[-1 - longer]) if longer < len(length) else 0)


def returns(start: Ints, end: Ints, all_starts: Ints) -> Ints:
    """Return when a sweep comes back to one of its levels: after a long pause in it, during which another ran.

    `all_starts` has the starts of the whole sweep, in order.
    """
    since, until = pauses(start, end)
    if not len(until):
        return until
    length, others = until - since, all_starts.searchsorted(until) > all_starts.searchsorted(since)
    least = np.clip(_OF_WINDOW * (end.max() - start.min()), _S, _BETWEEN_WRITERS)
    found: Ints = until[others & _are_long(length, len(start)) & (length >= least)]
    return found


def breaks(start: Ints, end: Ints, requests: int, writers: Callable[[], Ints]) -> Breaks:
    """The times are those of requests, or of stretches of them. `writers` numbers the process that recorded each."""
    since, until = pauses(start, end)
    length = until - since
    if not (length >= _BETWEEN_WRITERS).any():
        return Breaks(until[:0])
    long, alike = _are_long(length, requests), len(length) - np.sort(length).searchsorted(length // 3)
    alone = long & (alike < _BURSTS) & (length > _OF_WINDOW * (end.max() - start.min()))

    _, first, last = spans(writers(), start, end)
    new: Mask = np.isin(until, pauses(first, last)[1])  # no process recorded on both sides of it
    unlike_own = (length > 2 * length[~new].max(initial=0)) & (requests >= 2 * len(first))
    parts = new & (length >= _BETWEEN_WRITERS) & (long | unlike_own)
    parts |= (long & (length >= _ALWAYS)) | (alone & (length >= _ALONE_PARTS))
    doubtful = length[alone & ~parts & (length >= _ALONE_WARNS)]
    return Breaks(until[parts], int(doubtful.max(initial=0)), int(length[parts].sum()))


def input_breaks(inputs: Ints, start: Ints, end: Ints) -> Ints:
    """Return when each input begins that follows all the earlier ones, and does not just carry on from them."""
    _, first, last = spans(inputs, start, end)
    first, last = np.sort(first), np.sort(last)
    follows = (first[1:] >= last[:-1]) & (first[1:] > first[:-1])
    if not follows.any():
        return first[:0]
    since, until = last[:-1][follows], first[1:][follows]
    busy = np.bincount(until.searchsorted(start, "right"), end - start, len(until) + 1)
    load = busy / np.maximum(np.append(since, last[-1]) - np.append(first[0], until), 1)
    changes = np.maximum(load[1:], load[:-1]) > SAME_LOAD * np.minimum(load[1:], load[:-1])
    begun, ended = pauses(start, end)
    own = int((ended - begun)[~np.isin(ended, until)].max(initial=0))
    found: Ints = until[changes | (until - since > max(_CARRIES_ON, 2 * own))]
    return found
