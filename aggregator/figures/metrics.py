"""The table of metrics, and that of rates. Reports, pages, comparisons, SLOs and Prometheus all read them.

A metric is one line of `Metrics`. Its formula takes a table of rows, and returns a value for each request.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Literal, get_args, get_type_hints

import msgspec
import numpy as np
import pyarrow as pa

from aggregator.figures.formulas import first_of, is_all_sent
from aggregator.figures.stats import Summary
from aggregator.store.columns import Floats, Mask, between, equals, is_ok, numbers, present, whole
from shards.errors import BadOption

Formula = Callable[[pa.Table], Floats]
STATUSES = ("ok", "failed", "unfinished")
_SILENT_MS = 1000  # no shorter silence is a hang


class Metric(msgspec.Struct, frozen=True):
    label: str
    unit: Literal["tokens", "ms", "tokens/s"]
    better: Literal["lower", "higher"] | None = None  # None: `compare` does not judge it. A latency takes an SLO too.
    formula: Formula | None = None  # None: the row's column of its name
    of_gaps: bool = False  # it has a value for each gap between chunks, not for each request
    main: bool = False  # it is always shown, is in the snapshot, and is set beside each definition's
    drawn: bool = False  # the page has its distribution, as it has a main one's
    twin: str | None = None  # it is left out of tables where it only repeats this one
    shown_with: str | None = None  # the terminal shows it only with this warning
    stand_ins: tuple[str, ...] = ()  # what an SLO judges a request by, in turn, if the request lacks this one
    per_token: bool = False  # so a reply of one token has none to miss
    prometheus: tuple[str, str] | None = None  # its name and help

    @property
    def heading(self) -> str:
        return f"{self.label} ({self.unit})" if self.main or self.unit == "ms" else self.label


def _hidden_reasoning(rows: pa.Table) -> Floats:
    """The reasoning that the server counted and did not send, or sent only a summary of."""
    counted = numbers(rows, "server_reasoning_tokens")
    seen = whole(rows, "reasoning_tokens")
    return np.where(is_all_sent(counted, seen), 0, counted - seen)


def _requested(rows: pa.Table) -> Floats:
    choices: Floats = np.maximum(whole(rows, "choices"), whole(rows, "requested_choices")).clip(1)
    return numbers(rows, "max_tokens") * choices


def _reusable(rows: pa.Table) -> Floats:
    """It depends on other rows, so only a report has it."""
    if "reusable_tokens" not in rows.column_names:
        return np.full(len(rows), np.nan)
    return np.where(equals(rows, "isl_source", "server"), np.nan, numbers(rows, "reusable_tokens"))


def _user_speed(rows: pa.Table) -> Floats:
    tpot_ms = numbers(rows, "tpot_ms")
    speed: Floats = 1000 / np.where(tpot_ms > 0, tpot_ms, np.nan)
    return speed


def _delay(rows: pa.Table) -> Floats:
    """A request that went early was not held up."""
    return np.maximum(between(rows, "scheduled_ns", "start_ns"), 0)


def _scheduled(label: str, name: str, *stand_ins: str) -> Metric:
    def formula(rows: pa.Table) -> Floats:
        return _delay(rows) + numbers(rows, name)

    return Metric(label, "ms", "lower", formula, twin=name, shown_with="behind_schedule", stand_ins=stand_ins)


_ISL = "request_input_tokens", "Tokens in a prompt."
_OSL = "request_output_tokens", "Tokens in a reply."
_TTFT = "time_to_first_token_seconds", "Time to the first output chunk."
_TPOT = "time_per_output_token_seconds", "Time per output token after the first chunk."
_E2E = "request_duration_seconds", "Time from a request's start to its end."


class Metrics(msgspec.Struct, frozen=True):
    """The summary of each metric, over the requests that succeeded."""

    isl: Annotated[Summary, Metric("ISL", "tokens", main=True, prometheus=_ISL)]
    osl: Annotated[Summary, Metric("OSL", "tokens", main=True, prometheus=_OSL)]
    requested_osl: Annotated[Summary, Metric("Requested OSL", "tokens", None, _requested, twin="osl")]
    reasoning_tokens: Annotated[Summary, Metric("Reasoning tokens", "tokens")]
    hidden_reasoning_tokens: Annotated[Summary, Metric("Hidden reasoning", "tokens", None, _hidden_reasoning)]
    tool_call_tokens: Annotated[Summary, Metric("Tool-call tokens", "tokens")]
    cached_tokens: Annotated[Summary, Metric("Cached tokens", "tokens")]
    reusable_tokens: Annotated[Summary, Metric("Reusable tokens", "tokens", None, _reusable)]
    drafted_tokens: Annotated[Summary, Metric("Drafted tokens", "tokens")]
    accepted_tokens: Annotated[Summary, Metric("Accepted tokens", "tokens")]
    ttft_ms: Annotated[Summary, Metric("TTFT", "ms", "lower", main=True, stand_ins=("e2e_ms",), prometheus=_TTFT)]
    queue_ms: Annotated[Summary, Metric("Server's queue", "ms", "lower")]
    prefill_ms: Annotated[Summary, Metric("Server's prefill", "ms", "lower")]
    first_answer_ms: Annotated[Summary, Metric("First answer", "ms", "lower", twin="ttft_ms", stand_ins=("e2e_ms",))]
    tpot_ms: Annotated[Summary, Metric("TPOT", "ms", "lower", main=True, per_token=True, prometheus=_TPOT)]
    e2e_ms: Annotated[Summary, Metric("E2E", "ms", "lower", main=True, prometheus=_E2E)]
    chunk_gap_ms: Annotated[Summary, Metric("Chunk gap", "ms", "lower", of_gaps=True)]
    tokens_per_s_per_user: Annotated[
        Summary, Metric("Tokens/s per user", "tokens/s", "higher", _user_speed, drawn=True, twin="tpot_ms")
    ]
    send_delay_ms: Annotated[Summary, Metric("Send delay", "ms", None, _delay, shown_with="behind_schedule")]
    scheduled_ttft_ms: Annotated[Summary, _scheduled("Sched. TTFT", "ttft_ms", "scheduled_e2e_ms", "ttft_ms", "e2e_ms")]
    scheduled_e2e_ms: Annotated[Summary, _scheduled("Sched. E2E", "e2e_ms", "e2e_ms")]

    def __getitem__(self, name: str) -> Summary:
        summary: Summary = getattr(self, name)
        return summary


METRICS: dict[str, Metric] = {
    name: get_args(hint)[1] for name, hint in get_type_hints(Metrics, include_extras=True).items()
}
OF_REQUESTS = [name for name, metric in METRICS.items() if not metric.of_gaps]
USER_SPEED = "tokens_per_s_per_user"
SLOW_END = (50, 10, 1)  # its percentiles, which it has whatever others are asked for
MAIN = [name for name, metric in METRICS.items() if metric.main]
LATENCIES = [name for name in MAIN if METRICS[name].unit == "ms"]


class Rate(msgspec.Struct, frozen=True):
    label: str
    amount: Formula  # what each request adds to it, or NaN


def _of(name: str, *statuses: str) -> Formula:
    return lambda rows: np.where(equals(rows, "status", *statuses), numbers(rows, name), np.nan)


RATES = {
    "requests_per_s": Rate("Requests/s", lambda rows: is_ok(rows).astype(float)),
    "input_tokens_per_s": Rate("Input tokens/s", _of("isl", "ok")),
    "output_tokens_per_s": Rate("Output tokens/s", _of("osl", "ok", "unfinished")),
}


def _all_tokens(rows: pa.Table) -> Floats:
    both: Floats = np.nansum([RATES[name].amount(rows) for name in ("input_tokens_per_s", "output_tokens_per_s")], 0)
    return both


COSTS = {
    "cost_per_million_output_tokens": Rate("Cost of 1M out", RATES["output_tokens_per_s"].amount),
    "cost_per_million_total_tokens": Rate("Cost of 1M total", _all_tokens),
}
# With the figures that are worked out from the rates.
THROUGHPUTS = RATES | {"total_tokens_per_s": Rate("Total tokens/s", _all_tokens)} | COSTS


def check_price(figure: str, cost_per_hour: float | None) -> None:
    if figure.endswith(tuple(COSTS)) and not cost_per_hour:
        raise BadOption(f"a gate on {figure} needs the server's price; add it, like --cost-per-hour 2.50")


def total(amounts: Floats) -> float | None:
    return None if np.isnan(amounts).all() else float(np.nansum(amounts))


def ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if whole and part is not None else None


def rates(window_ns: float | None, totals: Mapping[str, float | None]) -> dict[str, float | None]:
    """`totals` are by the names of RATES."""
    seconds = ratio(window_ns, 1e9)
    return {"duration_s": seconds} | {name: ratio(totals.get(name), seconds) for name in RATES}


def tally(rows: pa.Table) -> dict[str, int]:
    """Count the requests of each status, and the ok ones that lack a count."""
    found = {status: int(equals(rows, "status", status).sum()) for status in STATUSES}
    lacking = np.isnan(numbers(rows, "isl") + numbers(rows, "osl")) & is_ok(rows) & present(rows, "problem")
    return {"total": sum(found.values()), **found, "uncounted": int(lacking.sum())}


def prompt_tokens(rows: pa.Table) -> Floats:
    """As the server counted them, where it says."""
    found: Floats = first_of(numbers(rows, "server_isl"), numbers(rows, "isl"))
    return found


class Share(msgspec.Struct, frozen=True):
    """A part of some tokens, over the ok requests that have both figures."""

    label: str
    part: str
    whole: Formula

    def amounts(self, rows: pa.Table) -> tuple[Floats, Floats, Mask]:
        """Return each request's part and whole, and whether it counts."""
        part = numbers(rows, self.part)
        of = self.whole(rows)
        return part, of, is_ok(rows) & (part >= 0) & (of > 0)

    def of(self, rows: pa.Table) -> float | None:
        part, of, known = self.amounts(rows)
        return float(part[known].sum() / of[known].sum()) if known.any() else None


SHARES = {
    "cache_hit_rate": Share("Cache hit rate", "cached_tokens", prompt_tokens),
    "reusable_rate": Share("Reusable rate", "reusable_tokens", partial(numbers, name="stored_isl")),
    "acceptance_rate": Share("Draft acceptance rate", "accepted_tokens", partial(numbers, name="drafted_tokens")),
}


def hung(silent_ms: Floats, ok_ms: Floats) -> Mask:
    """Mark the requests that ended on a silence longer than any that succeeded took in all."""
    return silent_ms > np.nanmax(ok_ms, initial=_SILENT_MS)
