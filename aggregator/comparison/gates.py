"""Which figures can be compared, and the gates that a change must pass."""

import re
from collections.abc import Iterable, Iterator

import msgspec
from msgspec.structs import asdict, replace

from aggregator.comparison.results import Gate, GroupChanges
from aggregator.figures import metrics
from aggregator.figures.metrics import METRICS
from aggregator.figures.stats import percentile_name
from aggregator.figures.words import at_group
from aggregator.model.codes import Code, Notice
from aggregator.model.options import as_number
from shards.errors import BadOption
from shards.options import unknown

JUDGED = [name for name, metric in METRICS.items() if metric.better]
# Each rate's name in a comparison, and its label.
RATES = {f"throughput.{name}": rate.label for name, rate in metrics.THROUGHPUTS.items()} | {
    f"goodput.{name}": f"Good {metrics.RATES[name].label.lower()}" for name in ("requests_per_s", "output_tokens_per_s")
}
# The figures that have no statistics. More of each is better, unless it is a cost.
PLAIN = RATES | {name: share.label for name, share in metrics.SHARES.items()}
ERROR_RATE = "error_rate"  # its gate's limit is in percentage points, and may be left out
# Sums of floats differ by about this much, in percent, between runs that are the same.
ROUNDING = 1e-7
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"


class Limit(msgspec.Struct, frozen=True):
    """What a gate asks."""

    figure: str
    limit_pct: float
    percentile: float | None = None


def parse(texts: str | Iterable[str]) -> list[Limit]:
    """Read gates like `tpot_ms.p50:5%`."""
    return list(dict.fromkeys(map(_gate, [texts] if isinstance(texts, str) else texts)))


def _gate(text: str) -> Limit:
    if str(text).strip() == ERROR_RATE:
        return Limit(ERROR_RATE, 0)
    match = re.fullmatch(rf"\s*([^:\s]+)\s*:\s*{_NUMBER}\s*%\s*", str(text))
    if not match:
        raise BadOption(f"bad gate {text!r}: give a figure and a percentage, like tpot_ms.p50:5%")
    figure = match[1]
    limit = float(match[2])
    if figure == ERROR_RATE:
        if limit >= 100:
            raise BadOption(f"the gate {text!r} could never fail: an error rate cannot rise by more than 100 points")
        return Limit(figure, limit)
    if f"throughput.{figure}" in RATES:
        figure = f"throughput.{figure}"
    metric, _, statistic = figure.partition(".")
    if figure not in PLAIN and metric not in JUDGED:
        raise unknown("metric to gate on", figure if "put" in metric else metric, (*JUDGED, *PLAIN, ERROR_RATE))
    if not _rises_when_worse(figure) and limit >= 100:
        raise BadOption(f"the gate {text!r} could never fail: {metric} cannot fall by more than 100%")
    if figure in PLAIN or statistic == "mean":
        return Limit(figure, limit)
    percentile = as_number(statistic[1:])
    if not (statistic.startswith("p") and 0 < percentile < 100):
        raise BadOption(f"bad gate {text!r}: give mean or a percentile between 0 and 100, like {metric}.p99:{limit:g}%")
    return Limit(f"{metric}.{percentile_name(percentile)}", limit, percentile)


def _rises_when_worse(figure: str) -> bool:
    if figure in PLAIN:
        return figure.endswith(tuple(metrics.COSTS))
    return METRICS[figure.partition(".")[0]].better == "lower"


def worsening(figure: str, interval_pct: tuple[float, float]) -> tuple[float, float]:
    """Return the least and the most by which a figure may have got worse."""
    low, high = interval_pct
    return (low, high) if _rises_when_worse(figure) else (-high, -low)


def judge(limit: Limit, group: GroupChanges) -> Gate:
    """A gate fails by its figure, or by failures that rose, whatever the figure says."""
    change = group.changes[limit.figure]
    allowed = limit.limit_pct + ROUNDING
    rises = [after - before for before, after in group.failures.rises().values()]
    failed_by = []
    if change.interval_pct and worsening(limit.figure, change.interval_pct)[0] > allowed:
        failed_by.append("figure")
    if rises and (limit.figure != ERROR_RATE or max(rises) > allowed):
        failed_by.append("failures")
    gate = Gate(limit.figure, limit.limit_pct, group.tags, "failed", failed_by, group.failures, **asdict(change))
    return gate if failed_by else replace(gate, result="passed" if change.verdict else "unjudged")


def notices(judged: list[Gate], grouped: bool) -> Iterator[Notice]:
    for gate in judged:
        if gate.result == "unjudged":
            yield Code.GATE_UNJUDGED(gate=f"{gate.figure}:{gate.limit_pct:g}%{at_group(gate.tags)}", why=gate.reason)
        # Where there are groups, theirs are the intervals that tell.
        elif gate.result == "passed" and gate.interval_pct and (gate.tags or not grouped):
            _, most = worsening(gate.figure, gate.interval_pct)
            if most > gate.limit_pct + ROUNDING:
                yield Code.GATE_INCONCLUSIVE(figure=gate.figure + at_group(gate.tags), most=most, limit=gate.limit_pct)
