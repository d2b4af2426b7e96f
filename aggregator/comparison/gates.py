"""Which figures can be compared, and the gates that a change must pass."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import msgspec

from shards.errors import SetupError
from shards.options import unknown

LATENCIES = ("ttft_ms", "tpot_ms", "e2e_ms", "chunk_gap_ms", "first_answer_ms", "scheduled_ttft_ms", "scheduled_e2e_ms")
METRICS = (*LATENCIES, "tokens_per_s_per_user")
RATES = (
    "throughput.requests_per_s",
    "throughput.input_tokens_per_s",
    "throughput.output_tokens_per_s",
    "goodput.requests_per_s",
    "goodput.output_tokens_per_s",
)
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"


class Gate(msgspec.Struct, frozen=True):
    figure: str
    limit_pct: float
    percentile: float | None = None


def parse(texts: str | Iterable[str]) -> list[Gate]:
    """Read gates like `tpot_ms.p50:5%`."""
    return list(dict.fromkeys(map(_gate, [texts] if isinstance(texts, str) else texts)))


def _gate(text: str) -> Gate:
    from aggregator.model.stats import percentile_name

    if not (match := re.fullmatch(rf"\s*([^:\s]+)\s*:\s*{_NUMBER}\s*%\s*", str(text))):
        raise SetupError(f"bad gate {text!r}: give a figure and a percentage, like tpot_ms.p50:5%")
    figure, limit = match[1], float(match[2])
    if f"throughput.{figure}" in RATES:
        figure = f"throughput.{figure}"
    metric, _, statistic = figure.partition(".")
    if figure not in RATES and metric not in METRICS:
        raise unknown("metric to gate on", figure if "put" in metric else metric, (*METRICS, *RATES))
    if metric not in LATENCIES and limit >= 100:
        raise SetupError(f"the gate {text!r} could never fail: {metric} cannot fall by more than 100%")
    if figure in RATES or statistic == "mean":
        return Gate(figure, limit)
    if not re.fullmatch(f"p{_NUMBER}", statistic) or not 0 < (percentile := float(statistic[1:])) < 100:
        raise SetupError(
            f"bad gate {text!r}: give mean or a percentile between 0 and 100, like {metric}.p99:{limit:g}%"
        )
    return Gate(f"{metric}.{percentile_name(percentile)}", limit, percentile)


def worsening(figure: str, interval_pct: list[float]) -> tuple[float, float]:
    """Return the least and the most by which a figure may have got worse."""
    low, high = interval_pct
    return (low, high) if figure.partition(".")[0] in LATENCIES else (-high, -low)


def judge(gate: Gate, change: dict[str, Any]) -> str:
    if change["verdict"] is None:
        return "unjudged"
    least, _ = worsening(gate.figure, change["interval_pct"])
    return "failed" if change["verdict"] == "worse" and least > gate.limit_pct + 1e-7 else "passed"
