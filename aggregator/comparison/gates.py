"""Which figures can be compared, and the gates that a change must pass."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec

from aggregator.figures import metrics
from aggregator.figures.metrics import METRICS
from aggregator.figures.stats import percentile_name
from aggregator.figures.words import group_name
from shards.errors import BadOption
from shards.options import unknown

JUDGED = [name for name, metric in METRICS.items() if metric.better]
# Each rate's name in a comparison, and its label.
RATES = {f"throughput.{name}": rate.label for name, rate in metrics.RATES.items()} | {
    f"goodput.{name}": f"Good {metrics.RATES[name].label.lower()}" for name in ("requests_per_s", "output_tokens_per_s")
}
ERROR_RATE = "error_rate"  # its gate's limit is in percentage points, and may be left out
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"


class Gate(msgspec.Struct, frozen=True):
    figure: str
    limit_pct: float
    percentile: float | None = None


def parse(texts: str | Iterable[str]) -> list[Gate]:
    """Read gates like `tpot_ms.p50:5%`."""
    return list(dict.fromkeys(map(_gate, [texts] if isinstance(texts, str) else texts)))


def _gate(text: str) -> Gate:
    if str(text).strip() == ERROR_RATE:
        return Gate(ERROR_RATE, 0)
    if not (match := re.fullmatch(rf"\s*([^:\s]+)\s*:\s*{_NUMBER}\s*%\s*", str(text))):
        raise BadOption(f"bad gate {text!r}: give a figure and a percentage, like tpot_ms.p50:5%")
    figure = match[1]
    limit = float(match[2])
    if figure == ERROR_RATE:
        if limit >= 100:
            raise BadOption(f"the gate {text!r} could never fail: an error rate cannot rise by more than 100 points")
        return Gate(figure, limit)
    if f"throughput.{figure}" in RATES:
        figure = f"throughput.{figure}"
    metric, _, statistic = figure.partition(".")
    if figure not in RATES and metric not in JUDGED:
        raise unknown("metric to gate on", figure if "put" in metric else metric, (*JUDGED, *RATES, ERROR_RATE))
    if not _rises_when_worse(figure) and limit >= 100:
        raise BadOption(f"the gate {text!r} could never fail: {metric} cannot fall by more than 100%")
    if figure in RATES or statistic == "mean":
        return Gate(figure, limit)
    if not re.fullmatch(f"p{_NUMBER}", statistic) or not 0 < (percentile := float(statistic[1:])) < 100:
        raise BadOption(f"bad gate {text!r}: give mean or a percentile between 0 and 100, like {metric}.p99:{limit:g}%")
    return Gate(f"{metric}.{percentile_name(percentile)}", limit, percentile)


def _rises_when_worse(figure: str) -> bool:
    return figure not in RATES and METRICS[figure.partition(".")[0]].better == "lower"


def gate_name(gate: dict[str, Any]) -> str:
    return f"{gate['figure']}:{gate['limit_pct']:g}%" + (f" at {group_name(gate['tags'])}" if gate["tags"] else "")


def worsening(figure: str, interval_pct: list[float]) -> tuple[float, float]:
    """Return the least and the most by which a figure may have got worse."""
    low, high = interval_pct
    return (low, high) if _rises_when_worse(figure) else (-high, -low)


def judge(gate: Gate, change: dict[str, Any], failures: dict[str, Any]) -> dict[str, Any]:
    """A gate fails by its figure, or by failures that rose, whatever the figure says."""
    rises = [100 * (kind["b"] - kind["a"]) for kind in failures.values() if kind["rose"]]
    if gate.figure == ERROR_RATE:
        failed_by = ["failures"] * any(points > gate.limit_pct + 1e-7 for points in rises)
    else:
        least = worsening(gate.figure, change["interval_pct"])[0] if change["verdict"] == "worse" else 0
        failed_by = ["figure"] * (least > gate.limit_pct + 1e-7) + ["failures"] * bool(rises)
    result = "failed" if failed_by else "unjudged" if change["verdict"] is None else "passed"
    return {"result": result, "failed_by": failed_by, "failures": failures}
