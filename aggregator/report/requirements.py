"""`--require`: gates that hold a report's figures to fixed limits."""

import math
import operator
import re
from collections.abc import Iterator

import msgspec
import numpy as np

from aggregator.figures import metrics
from aggregator.figures.metrics import METRICS, USER_SPEED
from aggregator.figures.stats import percentile_name
from aggregator.figures.words import some
from aggregator.model.options import Settings
from aggregator.report import flow, goodput
from aggregator.report.results import (
    Figures,
    Group,
    Level,
    ReportData,
    Requests,
    Requirement,
    Sweep,
    Tags,
    Throughput,
    Totals,
)
from aggregator.report.row_set import RowSet
from shards.errors import BadOption
from shards.options import unknown

_SIGNS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt, "==": operator.eq}
_FORM = re.compile(r"\s*([\w.]+)\s*(<=|>=|==?|<|>)\s*((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?)\s*(%?)\s*", re.A)
_NO_SWEEP = "the requests are not one sweep, or a group holds several tests; choose with --by or --where"
_STATISTICS = ("count", "total", "mean", "std", "min", "max")
_OF_LEVELS = [name for name in Level.__struct_fields__ if name not in ("tags", "load")]
_ENDLESS = 1e100  # stands for infinity, between which and a number nothing can be interpolated
SHARES = ("error_rate", *metrics.SHARES, "goodput.share", "goodput.attainment")
_OF_THE_WHOLE = ("pending", "dropped", "lost", "unreadable")
_SECTIONS = {
    "requests": (*_OF_THE_WHOLE, *Requests.__struct_fields__),
    "capacity": _OF_LEVELS,
    "peak": _OF_LEVELS,
    "throughput": Totals.__struct_fields__,
    "steady_state": Throughput.__struct_fields__,
    "goodput": ("good", "requests_per_s", "output_tokens_per_s"),
}
_FIGURES = (*SHARES, *(f"{section}.{name}" for section, names in _SECTIONS.items() for name in names))


class Rule(msgspec.Struct, frozen=True):
    """What a gate asks. Its figure is `section.name`, like `ttft_ms.p99`, or a section alone."""

    figure: str
    section: str
    name: str
    operator: str
    limit: float
    percentile: float | None


def _one(text: str, settings: Settings) -> Rule:
    match = _FORM.fullmatch(text)
    if not match:
        raise BadOption(
            f"bad gate {text!r}: give a figure, a sign and a bare number, in quotes, like 'ttft_ms.p99<=1500'"
        )
    figure, sign, number, percent = match.groups()
    figure = figure.removeprefix("metrics.")
    figure = f"throughput.{figure}" if figure in Totals.__struct_fields__ else figure
    section, _, name = figure.partition(".")
    if section not in METRICS and figure not in _FIGURES:
        raise unknown("figure to gate on", section if re.match(r"p\d", name) else figure, [*METRICS, *_FIGURES])
    percentile = None
    if section in METRICS and name not in _STATISTICS:
        percentile = float(name[1:]) if re.fullmatch(r"p\d+(\.\d+)?", name) else math.inf
        if percentile > 100:
            raise BadOption(f"bad gate {text!r}: name a percentile, like {section}.p99, or {', '.join(_STATISTICS)}")
        name = percentile_name(percentile)
        figure = f"{section}.{name}"
    if percent and figure not in SHARES:
        raise BadOption(f"bad gate {text!r}: {figure} is no share; leave out the %")
    limit = round(float(number) / 100, 12) if percent else float(number)
    if figure in SHARES and (limit > 1 or (limit == 1 and "<" in sign and not percent)):
        raise BadOption(f"bad gate {text!r}: {figure} is a share; write it like 5% or 0.05")
    if section in ("goodput", "capacity") and not goodput.limits(settings):
        raise BadOption(f"a gate on {figure} needs limits to meet; add them, like --slo ttft_ms:500")
    if figure.endswith("per_gpu") and not settings["gpus"]:
        raise BadOption(f"a gate on {figure} needs the number of GPUs; add it, like --gpus 8")
    metrics.check_price(figure, settings["cost_per_hour"])
    return Rule(figure, section, name, "==" if sign == "=" else sign, limit, percentile)


def parse(settings: Settings) -> list[Rule]:
    texts = settings["require"].split(",") if isinstance(settings["require"], str) else settings["require"]
    return list(dict.fromkeys(_one(text, settings) for text in texts))


def with_percentiles(settings: Settings) -> Settings:
    """Add those that only a gate names."""
    more = {it.percentile for it in parse(settings) if it.percentile is not None}.difference(settings["percentiles"])
    return settings | {"percentiles": tuple(sorted([*settings["percentiles"], *more]))} if more else settings


def _why_null(part: Figures, section: str) -> str:
    if not part.requests.total:
        return "there is no request, or the warm-up leaves none"
    if not part.requests.ok:
        return "no request succeeded"
    if section in ("cache_hit_rate", "cached_tokens"):
        return "the server reported no cached tokens"
    if section in ("reusable_rate", "reusable_tokens"):
        return "no prompt was counted here, or the run needs --recount"
    if part.unpooled and section in ("throughput", "steady_state", "goodput"):
        return part.unpooled.message
    return "the load never held steady" if section == "steady_state" else "no request has this figure"


def _holds(gate: Rule, value: float | None) -> bool:
    # The last bit of a division must not decide.
    return value is not None and _SIGNS[gate.operator](flow.rounded(value), gate.limit)


def _with_misses(gate: Rule, rows: RowSet) -> tuple[float | None, str] | None:
    """Work a latency out again, with the requests that its statistics leave out though they missed the limit."""
    is_speed = gate.section == USER_SPEED  # a limit on it is one on TPOT
    column = "tpot_ms" if is_speed else gate.section
    is_ceiling = (">" if is_speed else "<") in gate.operator
    if not is_ceiling or column not in goodput.LIMITED or gate.name in ("count", "total", "std"):
        return None
    held = goodput.judged(rows, column)
    is_unknown = np.isinf(held)
    held = 1000 / held.clip(1 / _ENDLESS) if is_speed else held.clip(max=_ENDLESS)
    values = rows.values(gate.section)
    missed = np.isnan(values) & ~_SIGNS[gate.operator](held, gate.limit) & (rows.ok | ~is_unknown)
    value = rows.summarizer()(np.where(missed, held, values))[gate.name]
    if not missed.any() or _holds(gate, value):
        return None
    if unknown := int((missed & is_unknown).sum()):
        advice = f"to judge only the others, pass --where '{column} is not null'"
        return None, f"it was not measured for {some(unknown)}, and so meets no limit; {advice}"
    return value, f"that includes {some(int(missed.sum()))} cut short or not streamed, with the time waited"


def _verdict(gate: Rule, tags: Tags, part: Figures, rows: RowSet) -> Requirement:
    holder = getattr(part.metrics if gate.section in METRICS else part, gate.section)
    value = getattr(holder, gate.name) if gate.name and holder else holder
    reason = _why_null(part, gate.section) if value is None else None
    if _holds(gate, value):
        value, reason = _with_misses(gate, rows) or (value, None)
    return _result(gate, tags, value, reason)


def _result(gate: Rule, tags: Tags, value: float | None, reason: str | None) -> Requirement:
    return Requirement(
        gate.figure, gate.operator, gate.limit, tags, value, "passed" if _holds(gate, value) else "failed", reason
    )


def _of_sweep(gate: Rule, sweep: Sweep) -> Requirement:
    level = getattr(sweep, gate.section)
    value = getattr(level, gate.name)
    reason = "that level lacks this figure" if level.tags else "no level meets the limits"
    return _result(gate, sweep.tags, value, reason if value is None else None)


def judge(whole: ReportData, groups: list[Group], rows: RowSet) -> Iterator[Requirement]:
    """Judge the whole and each group. Separate tests have no whole, and are judged one by one."""
    gates = parse(rows.settings)
    places = rows.places(list(groups[0].tags)) if groups and gates else {}
    for gate in gates:
        if gate.section in ("capacity", "peak"):
            each = [_of_sweep(gate, sweep) for sweep in whole.sweeps]
            yield from each or [_result(gate, {}, None, _NO_SWEEP)]
            continue
        parts = [] if gate.name in _OF_THE_WHOLE else groups
        if not (whole.unpooled and parts):
            yield _verdict(gate, {}, whole, rows)
        for group in parts:
            at = places.get(tuple(group.tags.values()), np.zeros(0, int))
            yield _verdict(gate, group.tags, group, rows.take(at))
