"""Put a comparison together. One side's rows are in memory at a time."""

import re
from collections.abc import Iterator

from aggregator.comparison import estimates, failures, gates, likeness, noise
from aggregator.comparison.estimates import NOT_POOLED, Estimates, NoInterval
from aggregator.comparison.failures import Count
from aggregator.comparison.gates import ROUNDING, Limit
from aggregator.comparison.noise import Estimate
from aggregator.comparison.results import Change, ComparisonData, Failures, Gate, GroupChanges, SideNotice, Verdict
from aggregator.figures.words import group_name
from aggregator.model.codes import Code, Notice
from aggregator.report import build
from aggregator.report.results import Figures, Tags
from shards.errors import SetupError

FORMAT = 1
# A run drifts if it is worth fewer independent requests than this, and has this many times more.
_DRIFTING = 20
_POINT_ZERO = re.compile(r"^(\d+)\.0+$")
_ABSENT = None, NoInterval("absent", "no request is in this group")

_Key = tuple[tuple[str, str | None], ...]  # a group's tags, or none for the whole


def _keys(groups: list[Tags]) -> list[_Key]:
    """Tools spell one level 2 or 2.0. Where one side has both, as with versions, each stays as it is."""
    as_given = [tuple(tags.items()) for tags in groups]
    plain = [tuple((name, value and _POINT_ZERO.sub(r"\1", value)) for name, value in key) for key in as_given]
    return plain if len(set(plain)) == len(plain) else as_given


class Side:
    """One of the runs: its report, and the estimates and failures of the whole and of each group."""

    def __init__(self, name: str, order: build.Order) -> None:
        self.name = name
        try:
            rows = build.load(order)
            self.report = report = build.compute(order, rows)
        except SetupError as error:
            raise type(error)(f"{name}: {error}") from None
        # The tags by which a sweep's levels can be paired with another's. No two share the names of files.
        is_sweep = report.unpooled and report.unpooled.is_sweep
        tags = list(report.levels[0].tags) if is_sweep and report.levels else []
        self.level_tags = [] if "source" in tags else tags
        by = report.selection.by or self.level_tags
        groups = report.parts if by else []
        parts = [rows, *(part for _, part in rows.parts(by))]
        figures: list[Figures] = [report, *groups]
        keys = _keys([{}, *(group.tags for group in groups)])
        self.estimates = dict(zip(keys, estimates.each(parts, figures), strict=True))
        self.failures = dict(zip(keys, map(failures.counts, parts, figures), strict=True))


def change(figure: str, a: Estimates, b: Estimates) -> Change:
    before, first = a.get(figure, _ABSENT)
    after, second = b.get(figure, _ABSENT)
    percent = (after / before - 1) * 100 if before and before > 0 and after is not None else None
    if not (isinstance(first, Estimate) and isinstance(second, Estimate)):
        lacks = {name: why for name, why in (("A", first), ("B", second)) if isinstance(why, NoInterval)}
        both = "; ".join(f"{name}: {why.reason}" for name, why in lacks.items())
        code = max((why.code for why in lacks.values()), key=lambda code: (code == NOT_POOLED, code == "too_few"))
        reason = lacks["A"].reason if first == second else both
        return Change(a=before, b=after, change_pct=percent, reason=reason, reason_code=code)
    if first.value <= 0:
        return Change(
            a=before, b=after, reason="A's figure is 0, so a change is no percentage of it", reason_code="zero"
        )
    low, high = noise.change(first, second)
    interval = low * 100, high * 100
    least, most = gates.worsening(figure, interval)
    verdict: Verdict = "within noise"
    if least > ROUNDING:
        verdict = "worse"
    elif most < -ROUNDING:
        verdict = "better"
    return Change(a=before, b=after, change_pct=percent, interval_pct=interval, verdict=verdict)


def _group(key: _Key, a: Side, b: Side, limits: list[Limit]) -> GroupChanges:
    before = a.estimates.get(key, {})
    after = b.estimates.get(key, {})
    gated = {limit.figure for limit in limits}
    changes = {}
    for name in before | after:
        found = change(name, before, after)
        is_there = (found.a, found.b) != (None, None) or found.reason_code == NOT_POOLED
        if (is_there or name in gated) and not name.startswith(("isl.", "osl.")):
            changes[name] = found
    failed, cancelled = zip(*(side.failures.get(key, [Count()] * 2) for side in (a, b)), strict=True)
    changes[gates.ERROR_RATE] = failures.error_rate(*failed)
    return GroupChanges(dict(key), changes, Failures(failures.share(*failed), failures.share(*cancelled)))


def _gates(limits: list[Limit], whole: GroupChanges, groups: list[GroupChanges]) -> Iterator[Gate]:
    for limit in limits:
        gate = gates.judge(limit, whole)
        # A sweep's rates are judged in its groups alone.
        if gate.failed_by or gate.reason_code != NOT_POOLED or not groups:
            yield gate
        for group in groups:
            yield gates.judge(limit, group)


def _drift(name: str, side: Side) -> Iterator[Notice]:
    for metric in ("tpot_ms", "ttft_ms", "e2e_ms"):
        _, estimate = side.estimates[()][f"{metric}.mean"]
        count = side.report.metrics[metric].count
        if isinstance(estimate, Estimate) and estimate.worth < min(_DRIFTING, count / _DRIFTING):
            yield Code.DRIFT(side=name, metric=metric)
            return


def compute(a: Side, b: Side, limits: list[Limit]) -> ComparisonData:
    paired = bool(a.level_tags) and a.level_tags == b.level_tags
    keys = list(a.estimates | b.estimates) if paired or a.report.selection.by else [()]
    whole, *groups = (_group(key, a, b, limits) for key in keys)
    judged = list(_gates(limits, whole, groups))
    lengths = {name: change(f"{name}.mean", a.estimates[()], b.estimates[()]) for name in ("isl", "osl")}
    alone = [group_name(dict(key)) for key in keys if (key in a.estimates) != (key in b.estimates)]
    notices = list(likeness.notices(a.report, b.report, lengths, alone))
    if not groups:
        notices += [*_drift("A", a), *_drift("B", b)]
    notices += gates.notices(judged, bool(groups))
    warnings = [
        SideNotice(notice.code, notice.message, side)
        for side, own in {None: notices, "a": a.report.warnings, "b": b.report.warnings}.items()
        for notice in own
        if not (paired and notice.code == Code.SEVERAL_LOAD_LEVELS)
    ]
    return ComparisonData(
        format=FORMAT,
        complete=a.report.complete and b.report.complete,
        passed=all(gate.result == "passed" for gate in judged) and b.report.passed,
        confidence=noise.CONFIDENCE,
        definition=a.report.definition,
        counts=a.report.counts,
        names={"a": a.name, "b": b.name},
        changes=whole.changes,
        failures=whole.failures,
        groups=groups,
        gates=judged,
        warnings=warnings,
        a=a.report,
        b=b.report,
    )
