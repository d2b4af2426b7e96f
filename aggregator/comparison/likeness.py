"""Warn where two runs differ in more than the server's speed."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from aggregator.render.terminal import number

Data = dict[str, Any]
# Below these, a difference explains little: of a mean length in percent, and of loads and sizes as a ratio.
_LENGTH_PCT, _LOAD, _SIZE = 5, 1.25, 2
_FAILURES = 0.01
_LISTED = 5


def warnings(a: Data, b: Data, lengths: dict[str, Data], alone: list[str]) -> Iterator[tuple[str, str]]:
    """Yield codes and messages. `lengths` has the changes of mean ISL and OSL; `alone`, the groups on one side only."""
    if _tokenizer(a) != _tokenizer(b) and a["counts"] == "client":
        both = f"A is counted with {_tokenizer(a, named=True)} and B with {_tokenizer(b, named=True)}"
        advice = "to count both with one, pass -t TOKENIZER --recount"
        yield "tokenizers_differ", f"{both}, so TPOT and tokens/s are in different units; {advice}"
    if differences := [*_lengths(lengths), *_loads(a, b)]:
        yield "workloads_differ", f"{'; '.join(differences)}: a change may come from the workload, not the server"
    shares = [1 - side["requests"]["ok"] / side["requests"]["total"] for side in (a, b) if side["requests"]["total"]]
    if len(shares) == 2 and abs(shares[0] - shares[1]) >= _FAILURES:
        both = f"{shares[0]:.1%} of A's requests failed or were unfinished, and {shares[1]:.1%} of B's"
        yield "failures_differ", f"{both}; latencies leave them out, so compare goodput too, with --slo"
    if alone:
        listed = "; ".join(alone[:_LISTED]) + ("; …" if len(alone) > _LISTED else "")
        yield "groups_differ", f"only one side has {listed}; group by a tag whose values both runs share"


def _tokenizer(side: Data, named: bool = False) -> str:
    facts = side["tokenizer"]
    settings = f"{str(facts['digest'])[:12]}, loader {facts['loader']}, special tokens {facts['special_tokens']}"
    return f"{facts['name']} ({settings})" if named else settings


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
