"""Warn where two runs differ in more than the server's speed."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

from aggregator.figures.words import group_name, listed, number
from aggregator.model.codes import Code, Notice
from aggregator.store.manifest import SHARED_RULES, is_same_tokenizer, recount_flags

Data = dict[str, Any]
# Below these, a difference explains little: of a mean length in percent, and of loads and sizes as a ratio.
_LENGTH_PCT = 5
_LOAD = 1.25
_SIZE = 2
_FAILURES = 0.01
_LISTED = 5


def notices(a: Data, b: Data, lengths: dict[str, Data], alone: list[str]) -> Iterator[Notice]:
    """`lengths` has the changes of mean ISL and OSL, and `alone` the groups that only one side has."""
    if not _count_alike(a["tokenizer"], b["tokenizer"]) and a["counts"] == "client":
        flags = recount_flags(a["tokenizer"], b["tokenizer"])
        yield Code.TOKENIZERS_DIFFER(a=_named(a["tokenizer"]), b=_named(b["tokenizer"]), flags=flags)
    if differences := [*_lengths(lengths), *_loads(a, b), *islice(_levels(a, b), _LISTED)]:
        yield Code.WORKLOADS_DIFFER(differences="; ".join(differences))
    shares = [1 - side["requests"]["ok"] / side["requests"]["total"] for side in (a, b) if side["requests"]["total"]]
    if len(shares) == 2 and abs(shares[0] - shares[1]) >= _FAILURES:
        yield Code.FAILURES_DIFFER(a=shares[0], b=shares[1])
    if alone:
        yield Code.GROUPS_DIFFER(groups=listed(alone, _LISTED, "; "))


def _count_alike(a: Data, b: Data) -> bool:
    """`--server` is no part of it: each side's ISL is rightly what its own server made of the prompts."""
    return is_same_tokenizer(a, b) and all(a[rule] == b[rule] for rule in SHARED_RULES)


def _named(facts: Data) -> str:
    settings = f"{str(facts['digest'])[:12]}, loader {facts['loader']}, special tokens {facts['special_tokens']}"
    return f"{facts['name']} ({settings})"


def _lengths(lengths: dict[str, Data]) -> Iterator[str]:
    for name, change in lengths.items():
        if change["verdict"] != "within noise" and abs(change["change_pct"] or 0) > _LENGTH_PCT:
            yield f"mean {name.upper()} is {number(change['a'])} in A and {number(change['b'])} in B"


def _apart(a: float | None, b: float | None, ratio: float) -> bool:
    return bool(a and b and abs(math.log(a / b)) >= math.log(ratio))


def _loads(a: Data, b: Data) -> Iterator[str]:
    sizes = [side["requests"]["total"] for side in (a, b)]
    flights, durations = ([side["throughput"][name] for side in (a, b)] for name in ("concurrency", "duration_s"))
    if not (all(sizes) and all(durations)):
        return
    rates = [size / seconds for size, seconds in zip(sizes, durations, strict=True)]
    # A test holds one of each pair, and the server's speed moves the other. Only both together show another test.
    if _apart(flights[0], flights[1], _LOAD) and _apart(rates[0], rates[1], 1.1):
        loads = [f"{number(n)} in flight at {number(rate)} requests/s" for n, rate in zip(flights, rates, strict=True)]
        yield f"the load is {loads[0]} in A and {loads[1]} in B"
    if _apart(sizes[0], sizes[1], _SIZE) and _apart(durations[0], durations[1], 1.1):
        yield f"A has {sizes[0]:,} requests and B has {sizes[1]:,}"


def _levels(a: Data, b: Data) -> Iterator[str]:
    """Levels that are paired by their number may have been run at different rates."""
    loads = {group_name(level["tags"]): level["load"] for level in a["groups"] or a["levels"]}
    for level in b["groups"] or b["levels"]:
        if (load := loads.get(name := group_name(level["tags"]))) and level["load"] and load != level["load"]:
            yield f"{name} has {group_name(load)} in A and {group_name(level['load'])} in B"
