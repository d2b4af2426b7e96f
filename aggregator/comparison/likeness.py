"""Warn where two runs differ in more than the server's speed."""

from collections.abc import Iterator
from itertools import islice

from aggregator.comparison.results import Change
from aggregator.figures.metrics import ratio
from aggregator.figures.words import group_name, listed, number
from aggregator.model.codes import Code, Notice
from aggregator.report.results import ReportData
from aggregator.store.manifest import CountedWith

# Below these, a difference explains little: of a mean length in percent, and of loads and sizes as a ratio.
_LENGTH_PCT = 5
_LOAD = 1.25
_SIZE = 2
_MOVED = 1.1
_FAILURES = 0.01
_LISTED = 5


def notices(a: ReportData, b: ReportData, lengths: dict[str, Change], alone: list[str]) -> Iterator[Notice]:
    """`lengths` has the changes of mean ISL and OSL, and `alone` the groups that only one side has."""
    # `--server` is no part of it: each side's ISL is rightly what its own server made of the prompts.
    are_alike = a.tokenizer.is_same_tokenizer(b.tokenizer) and not a.tokenizer.other_rules(b.tokenizer)
    if not are_alike and a.counts == "client":
        flags = a.tokenizer.recount_flags(b.tokenizer)
        yield Code.TOKENIZERS_DIFFER(a=_named(a.tokenizer), b=_named(b.tokenizer), flags=flags)
    if differences := [*_lengths(lengths), *_loads(a, b), *islice(_levels(a, b), _LISTED)]:
        yield Code.WORKLOADS_DIFFER(differences="; ".join(differences))
    shares = [1 - side.requests.ok / side.requests.total for side in (a, b) if side.requests.total]
    if len(shares) == 2 and abs(shares[0] - shares[1]) >= _FAILURES:
        yield Code.FAILURES_DIFFER(a=shares[0], b=shares[1])
    if alone:
        yield Code.GROUPS_DIFFER(groups=listed(alone, _LISTED, "; "))


def _named(facts: CountedWith) -> str:
    return f"{facts.name} ({facts.digest!s:.12}, loader {facts.loader}, special tokens {facts.special_tokens})"


def _lengths(lengths: dict[str, Change]) -> Iterator[str]:
    for name, change in lengths.items():
        if change.verdict != "within noise" and abs(change.change_pct or 0) > _LENGTH_PCT:
            yield f"mean {name.upper()} is {number(change.a)} in A and {number(change.b)} in B"


def _apart(a: float | None, b: float | None, times: float) -> bool:
    return bool(a and b and max(a / b, b / a) >= times)


def _loads(a: ReportData, b: ReportData) -> Iterator[str]:
    # A test holds one of each pair, and the server's speed moves the other. Only both together show another test.
    if _apart(a.throughput.concurrency, b.throughput.concurrency, _LOAD) and _apart(_rate(a), _rate(b), _MOVED):
        yield f"the load is {_load(a)} in A and {_load(b)} in B"
    times_differ = _apart(a.throughput.duration_s, b.throughput.duration_s, _MOVED)
    if times_differ and _apart(a.requests.total, b.requests.total, _SIZE):
        yield f"A has {a.requests.total:,} requests and B has {b.requests.total:,}"


def _rate(side: ReportData) -> float | None:
    return ratio(side.requests.total, side.throughput.duration_s)


def _load(side: ReportData) -> str:
    return f"{number(side.throughput.concurrency)} in flight at {number(_rate(side))} requests/s"


def _levels(a: ReportData, b: ReportData) -> Iterator[str]:
    """Levels that are paired by their number may have been run at different rates."""
    loads = {group_name(level.tags): level.load for level in a.parts}
    for level in b.parts:
        name = group_name(level.tags)
        load = loads.get(name)
        if load and level.load and load != level.load:
            yield f"{name} has {group_name(load)} in A and {group_name(level.load)} in B"
