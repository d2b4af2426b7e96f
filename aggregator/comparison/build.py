"""Put a comparison together. One side's rows are in memory at a time."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from aggregator.comparison import estimates, failures, gates, likeness, noise
from aggregator.comparison.estimates import NOT_POOLED, Estimates, NoInterval
from aggregator.comparison.gates import Gate
from aggregator.comparison.noise import Estimate
from aggregator.figures.words import group_name
from aggregator.model.codes import Code, Notice
from aggregator.report import build
from aggregator.store.union import Member
from shards.errors import SetupError

FORMAT = 1
# Sums of floats differ by about this much, in percent, between runs that are the same.
_ROUNDING = 1e-7
# A run drifts if it is worth fewer independent requests than this, and has this many times more.
_DRIFTING = 20
_POINT_ZERO = re.compile(r"^(\d+)\.0+$")


class Side(msgspec.Struct):
    name: str
    order: build.Order
    members: list[Member]


_Key = tuple[tuple[str, str | None], ...]  # a group's tags, or none for the whole


class _Measured(msgspec.Struct):
    data: dict[str, Any]
    overall: Estimates
    groups: dict[_Key, Estimates]
    failures: dict[_Key, dict[str, failures.Count]]


def _level_tags(data: dict[str, Any]) -> list[str]:
    """Return the tags by which a sweep's levels can be paired with another's. No two share the names of files."""
    tags = list(data["levels"][0]["tags"]) if data["levels"] else []
    return tags if tags and data["unpooled"]["code"] == Code.SEVERAL_LOAD_LEVELS and "source" not in tags else []


def _keys(groups: list[dict[str, str | None]]) -> list[_Key]:
    """Tools spell one level 2 or 2.0. Where one side has both, as with versions, each stays as it is."""
    as_given = [tuple(tags.items()) for tags in groups]
    plain = [tuple((name, value and _POINT_ZERO.sub(r"\1", value)) for name, value in key) for key in as_given]
    return plain if len(set(plain)) == len(plain) else as_given


def _measure(side: Side) -> _Measured:
    try:
        frame = build.load(side.order, side.members)
        data = build.compute(side.order, frame)
    except SetupError as error:
        raise type(error)(f"{side.name}: {error}") from None
    groups = data["groups"] or (data["levels"] if _level_tags(data) else [])
    parts = frame.groups(list(groups[0]["tags"])) if groups else []
    frames = [frame, *(part for _, part in parts)]
    figures = [data, *groups]
    keys: list[_Key] = [(), *_keys([group["tags"] for group in groups])]
    found = dict(zip(keys, estimates.each(frames, figures), strict=True))
    counts = [failures.counts(part, not own["unpooled"]) for part, own in zip(frames, figures, strict=True)]
    return _Measured(data, found.pop(()), found, dict(zip(keys, counts, strict=True)))


def change(figure: str, a: Estimates, b: Estimates) -> dict[str, Any]:
    absent = None, NoInterval("absent", "no request is in this group")
    (before, first), (after, second) = a.get(figure, absent), b.get(figure, absent)
    found = {"a": before, "b": after} | dict.fromkeys(
        ("change_pct", "interval_pct", "verdict", "reason", "reason_code")
    )
    if before and before > 0 and after is not None:
        found["change_pct"] = (after / before - 1) * 100
    if not (isinstance(first, Estimate) and isinstance(second, Estimate)):
        lacks = {name: why for name, why in (("A", first), ("B", second)) if isinstance(why, NoInterval)}
        both = "; ".join(f"{name}: {why.reason}" for name, why in lacks.items())
        code = max((why.code for why in lacks.values()), key=lambda code: (code == NOT_POOLED, code == "too_few"))
        return found | {"reason": lacks["A"].reason if first == second else both, "reason_code": code}
    if first.value <= 0:
        return found | {"reason": "A's figure is 0, so a change is no percentage of it", "reason_code": "zero"}
    relative = noise.change(first, second)
    interval = [relative.low * 100, relative.high * 100]
    least, most = gates.worsening(figure, interval)
    verdict = "worse" if least > _ROUNDING else "better" if most < -_ROUNDING else "within noise"
    return found | {"interval_pct": interval, "verdict": verdict}


def _changes(a: Estimates, b: Estimates, wanted: list[Gate]) -> dict[str, dict[str, Any]]:
    gated = {gate.figure for gate in wanted}
    found = {name: change(name, a, b) for name in a | b if not name.startswith(("isl.", "osl."))}
    return {
        name: c
        for name, c in found.items()
        if name in gated or c["a"] is not None or c["b"] is not None or c["reason_code"] == NOT_POOLED
    }


def _scope(key: _Key, a: _Measured, b: _Measured, wanted: list[Gate]) -> dict[str, Any]:
    before, after = (side.groups.get(key, {}) if key else side.overall for side in (a, b))
    counts = a.failures.get(key, {}), b.failures.get(key, {})
    changes = _changes(before, after, wanted) | {gates.ERROR_RATE: failures.as_change(*counts)}
    return {"tags": dict(key), "changes": changes, "failures": failures.change(*counts)}


def _gates(wanted: list[Gate], scopes: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for gate in wanted:
        for scope in scopes:
            found = scope["changes"][gate.figure]
            verdict = gates.judge(gate, found, scope["failures"])
            # A sweep's rates are judged in its groups alone.
            left_to_groups = found["reason_code"] == NOT_POOLED and not scope["tags"] and len(scopes) > 1
            if verdict["failed_by"] or not left_to_groups:
                yield {"figure": gate.figure, "limit_pct": gate.limit_pct, "tags": scope["tags"], **verdict, **found}


def _drift(a: _Measured, b: _Measured) -> Iterator[Notice]:
    for name, side in (("A", a), ("B", b)):
        for metric in ("tpot_ms", "ttft_ms", "e2e_ms"):
            estimate = side.overall[f"{metric}.mean"][1]
            count = side.data["metrics"][metric]["count"]
            if isinstance(estimate, Estimate) and estimate.worth < min(_DRIFTING, count / _DRIFTING):
                yield Code.DRIFT(side=name, metric=metric)
                break


def _gate_warnings(judged: list[dict[str, Any]], grouped: bool) -> Iterator[Notice]:
    for gate in judged:
        if gate["result"] == "unjudged":
            yield Code.GATE_UNJUDGED(gate=gates.gate_name(gate), why=gate["reason"])
        if gate["result"] != "passed" or gate["figure"] == gates.ERROR_RATE:
            continue
        _, most = gates.worsening(gate["figure"], gate["interval_pct"])
        # Where there are groups, theirs are the intervals that tell.
        if most > gate["limit_pct"] + _ROUNDING and (gate["tags"] or not grouped):
            where = f" at {group_name(gate['tags'])}" if gate["tags"] else ""
            yield Code.GATE_INCONCLUSIVE(figure=gate["figure"] + where, most=most, limit=gate["limit_pct"])


def compute(first: Side, second: Side, wanted: list[Gate]) -> dict[str, Any]:
    a = _measure(first)
    b = _measure(second)
    paired = _level_tags(a.data) == _level_tags(b.data) != []
    if not (paired or a.data["selection"]["by"]):
        a.groups = b.groups = {}
    overall, *groups = (_scope(key, a, b, wanted) for key in [(), *(a.groups | b.groups)])
    judged = list(_gates(wanted, [overall, *groups]))
    lengths = {name: change(f"{name}.mean", a.overall, b.overall) for name in ("isl", "osl")}
    alone = [group_name(dict(key)) for key in a.groups | b.groups if (key in a.groups) != (key in b.groups)]
    notices = [
        *likeness.notices(a.data, b.data, lengths, alone),
        *(() if groups else _drift(a, b)),
        *_gate_warnings(judged, bool(groups)),
    ]
    own = [{**w, "side": name} for name, side in (("a", a), ("b", b)) for w in side.data["warnings"]]
    own = [warning for warning in own if not (paired and warning["code"] == Code.SEVERAL_LOAD_LEVELS)]
    return {
        "format": FORMAT,
        "complete": a.data["complete"] and b.data["complete"],
        "passed": all(gate["result"] == "passed" for gate in judged) and b.data["passed"],
        "confidence": noise.CONFIDENCE,
        **{key: a.data[key] for key in ("definition", "counts")},
        "names": {"a": first.name, "b": second.name},
        "changes": overall["changes"],
        "failures": overall["failures"],
        "groups": groups,
        "gates": judged,
        "warnings": [*(msgspec.structs.asdict(notice) | {"side": None} for notice in notices), *own],
        "a": a.data,
        "b": b.data,
    }
