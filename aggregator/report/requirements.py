"""`--require`: gates that hold a report's figures to fixed limits."""

import operator
import re

import msgspec
import numpy as np

from aggregator.figures import metrics
from aggregator.figures.metrics import METRICS, USER_SPEED
from aggregator.figures.stats import percentile_name, summarize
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
from aggregator.store.columns import is_ok
from shards.errors import BadOption
from shards.options import unknown

_SIGNS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt, "==": operator.eq}
_FORM = re.compile(r"\s*([\w.]+)\s*(<=|>=|==?|<|>)\s*((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?)\s*(%?)\s*", re.A)
_STATISTICS = ("count", "total", "mean", "std", "min", "max")
_OF_SUMS = Totals.__struct_fields__
_OF_LEVELS = [name for name in Level.__struct_fields__ if name not in ("tags", "load")]
_ENDLESS = 1e100  # stands for infinity, between which and a number nothing can be interpolated
SHARES = ("error_rate", *metrics.SHARES, "goodput.share", "goodput.attainment")
_OF_THE_WHOLE = [f"requests.{name}" for name in ("pending", "dropped", "lost", "unreadable")]
_OF_SWEEPS = [f"{part}.{name}" for part in ("capacity", "peak") for name in _OF_LEVELS]
_FIGURES = (
    *SHARES,
    *_OF_THE_WHOLE,
    *_OF_SWEEPS,
    *(f"requests.{name}" for name in Requests.__struct_fields__),
    *(f"throughput.{name}" for name in _OF_SUMS),
    *(f"steady_state.{name}" for name in Throughput.__struct_fields__),
    *(f"goodput.{name}" for name in ("good", "requests_per_s", "output_tokens_per_s")),
)


class Rule(msgspec.Struct, frozen=True):
    """What a gate asks."""

    figure: str
    operator: str
    limit: float
    percentile: float | None = None


def _one(text: str, settings: Settings) -> Rule:
    match = _FORM.fullmatch(text)
    if not match:
        raise BadOption(
            f"bad gate {text!r}: give a figure, a sign and a bare number, in quotes, like 'ttft_ms.p99<=1500'"
        )
    figure = match[1].removeprefix("metrics.")
    limit = float(match[3])
    percentile = None
    figure = f"throughput.{figure}" if figure in _OF_SUMS else figure
    metric, _, statistic = figure.partition(".")
    if metric not in METRICS and figure not in _FIGURES:
        near = metric if statistic[:1] == "p" and statistic[1:2].isdigit() else figure
        raise unknown("figure to gate on", near, [*METRICS, *_FIGURES])
    if metric in METRICS and statistic not in _STATISTICS:
        if not re.fullmatch(r"p\d+(\.\d+)?", statistic) or float(statistic[1:]) > 100:
            raise BadOption(f"bad gate {text!r}: name a percentile, like {metric}.p99, or {', '.join(_STATISTICS)}")
        percentile = float(statistic[1:])
        figure = f"{metric}.{percentile_name(percentile)}"
    if match[4] and figure not in SHARES:
        raise BadOption(f"bad gate {text!r}: {figure} is no share; leave out the %")
    limit = round(limit / 100, 12) if match[4] else limit
    if figure in SHARES and (limit > 1 or (limit == 1 and "<" in match[2] and not match[4])):
        raise BadOption(f"bad gate {text!r}: {figure} is a share; write it like 5% or 0.05")
    if metric in ("goodput", "capacity") and not goodput.limits(settings):
        raise BadOption(f"a gate on {figure} needs limits to meet; add them, like --slo ttft_ms:500")
    if figure.endswith("per_gpu") and not settings["gpus"]:
        raise BadOption(f"a gate on {figure} needs the number of GPUs; add it, like --gpus 8")
    metrics.check_price(figure, settings["cost_per_hour"])
    return Rule(figure, "==" if match[2] == "=" else match[2], limit, percentile)


def parse(settings: Settings) -> list[Rule]:
    texts = settings["require"].split(",") if isinstance(settings["require"], str) else settings["require"]
    return list(dict.fromkeys(_one(text, settings) for text in texts))


def with_percentiles(settings: Settings) -> Settings:
    """Add those that only a gate names."""
    more = {it.percentile for it in parse(settings) if it.percentile is not None}.difference(settings["percentiles"])
    return settings | {"percentiles": tuple(sorted([*settings["percentiles"], *more]))} if more else settings


def _value(part: Figures, figure: str) -> float | None:
    section, _, name = figure.partition(".")
    holder = getattr(part.metrics if section in METRICS else part, section)
    value: float | None = getattr(holder, name) if name and holder else holder
    return value


def _why_null(part: Figures, figure: str) -> str:
    section = figure.partition(".")[0]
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
    metric, _, statistic = gate.figure.partition(".")
    is_speed = metric == USER_SPEED  # a limit on it is one on TPOT
    column = "tpot_ms" if is_speed else metric
    held = goodput.judged(rows, column)
    is_unknown = np.isinf(held)
    ok = is_ok(rows.table)
    held = 1000 / held.clip(1 / _ENDLESS) if is_speed else held.clip(max=_ENDLESS)
    values = rows.values(metric)
    missed = np.isnan(values) & ~_SIGNS[gate.operator](held, gate.limit) & (ok | ~is_unknown)
    if not missed.any():
        return None
    percentiles = [] if gate.percentile is None else [gate.percentile]
    value = summarize(np.where(missed, held, values), percentiles, rows.definition.percentiles)[statistic]
    if _holds(gate, value):
        return None
    if unknown := int((missed & is_unknown).sum()):
        advice = f"to judge only the others, pass --where '{column} is not null'"
        return None, f"it was not measured for {some(unknown)}, and so meets no limit; {advice}"
    return value, f"that includes {some(int(missed.sum()))} cut short or not streamed, with the time waited"


def _limits_a_latency(gate: Rule) -> bool:
    metric, _, statistic = gate.figure.partition(".")
    if statistic in ("count", "total", "std"):
        return False
    if metric == USER_SPEED:
        return ">" in gate.operator
    return "<" in gate.operator and metric in goodput.LIMITED


def _verdict(gate: Rule, tags: Tags, part: Figures, rows: RowSet) -> Requirement:
    value = _value(part, gate.figure)
    reason = None
    if value is None:
        reason = _why_null(part, gate.figure)
    elif _holds(gate, value) and _limits_a_latency(gate):
        value, reason = _with_misses(gate, rows) or (value, None)
    return _result(gate, tags, value, reason)


def _result(gate: Rule, tags: Tags, value: float | None, reason: str | None) -> Requirement:
    return Requirement(
        gate.figure, gate.operator, gate.limit, tags, value, "passed" if _holds(gate, value) else "failed", reason
    )


def _of_sweep(gate: Rule, sweep: Sweep) -> Requirement:
    section, _, name = gate.figure.partition(".")
    level = getattr(sweep, section)
    value = getattr(level, name)
    reason = "that level lacks this figure" if level.tags else "no level meets the limits"
    return _result(gate, sweep.tags, value, reason if value is None else None)


def judge(whole: ReportData, groups: list[Group], rows: RowSet) -> list[Requirement]:
    """Judge the whole and each group. Separate tests have no whole, and are judged one by one."""
    gates = parse(rows.settings)
    by = list(groups[0].tags) if groups and gates else []
    places = rows.places(by)
    found = []
    for gate in gates:
        if gate.figure in _OF_SWEEPS:
            each = [_of_sweep(gate, sweep) for sweep in whole.sweeps]
            found += each or [_result(gate, {}, None, "the requests are not one sweep")]
            continue
        if gate.figure in _OF_THE_WHOLE or not (whole.unpooled and groups):
            found.append(_verdict(gate, {}, whole, rows))
        for group in () if gate.figure in _OF_THE_WHOLE else groups:
            at = places.get(tuple(group.tags.values()), np.zeros(0, int))
            found.append(_verdict(gate, group.tags, group, rows.take(at)))
    return found
