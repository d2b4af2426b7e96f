"""A report's answers in words, as the terminal, Markdown and the page all give them."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from rich.table import Table

from aggregator.figures.metrics import METRICS, SLOW_END
from aggregator.figures.stats import percentile_name
from aggregator.figures.words import at_group, group_name, listed, number, share, some, values_of
from aggregator.render.layout import Line
from aggregator.render.terminal import new_table, plain
from aggregator.report.capacity import is_untagged
from aggregator.report.requirements import SHARES
from aggregator.report.results import (
    Capacity,
    Figures,
    FirstFailures,
    Level,
    NextLevel,
    ReportData,
    Requirement,
    Sweep,
    Tags,
)

_NAMED = 4
_CACHE = {
    "works": "The cache works: the server reused about what it could, so only other prompts would raise its hit rate.",
    "missed": "The cache missed: the server reused far less than it could, by eviction, routing or having no cache.",
    "warm": "The cache was warm from before: the server reused more than this run gave it, so TTFT is flattered.",
}
_SIGNS = {"<=": "at most", ">=": "at least", "<": "under", ">": "over", "==": "exactly"}


def rate(value: float | None) -> str:
    """A share that is never rounded to none."""
    return "-" if value is None else f"{value * 100:.3g}%"


def limits(slo: dict[str, float]) -> str:
    return " and ".join(f"{METRICS[name].label} within {limit:,.10g} ms" for name, limit in slo.items())


def misses(missed: dict[str, int]) -> str:
    return ", ".join(
        f"{count:,} over the {METRICS[cause].label} limit" if cause in METRICS else f"{count:,} {cause}"
        for cause, count in Counter(missed).most_common()
        if count
    )


def about(report: ReportData) -> list[Line]:
    """Say what was tested, and when."""
    facts = {
        "Title": report.title,
        "Date": report.date,
        "Server": report.server,
        "Models" if report.models[1:] else "Model": listed(report.models, _NAMED),
        "Details": group_name(report.meta),
    }
    return [(label, str(fact)) for label, fact in facts.items() if fact]


def user_speed(data: Figures) -> Iterator[Line]:
    speed = data.metrics.tokens_per_s_per_user
    if speed.count:
        each = ", ".join(f"{name} {number(speed[name])}" for name in map(percentile_name, SLOW_END))
        yield "Speed per user", f"{each} tokens/s; p1 is the slow end"


def cache(data: Figures) -> Iterator[Line]:
    if data.cache_hit_rate is not None:
        yield "Server's cache", f"held {share(data.cache_hit_rate)} of the prompts' tokens"
    if data.reusable_rate or data.cache_verdict:
        yield "Reusable", f"{share(data.reusable_rate)} of the prompts' tokens repeat the start of an earlier request"
    if data.cache_verdict:
        yield "", _CACHE[data.cache_verdict]
    if data.acceptance_rate is not None:
        yield "Speculation", f"{share(data.acceptance_rate)} of the drafted tokens were accepted"


def _name(level: Level | NextLevel | FirstFailures) -> str:
    return group_name((level.tags or {}) | (level.load or {}))


def _names(levels: list[Tags]) -> str:
    return listed(list(map(group_name, levels)), _NAMED, "; ")


def _speed(level: Level, gpus: float | None) -> str:
    found = [f"{number(level.requests_per_s)} requests/s"]
    if level.output_tokens_per_s is not None:
        each = f" ({number(level.output_tokens_per_s_per_gpu)} per GPU, on {gpus:g})" if gpus else ""
        found.insert(0, f"{number(level.output_tokens_per_s)} tokens/s out{each}")
    if level.tokens_per_s_per_user:
        found.append(f"{number(level.tokens_per_s_per_user)} tokens/s per user")
    if cost := level.cost_per_million_output_tokens:
        found.append(f"at a cost of {number(cost)} for a million tokens out")
    return f"{_name(level)}: {', '.join(found)}"


def _why_not(level: NextLevel) -> str:
    if level.attainment is None:
        return "it has no request to judge"
    how_many = f"only {share(level.attainment)}" if level.attainment else "none"
    return f"{how_many} meet the limits ({misses(level.missed)})"


def target(found: Capacity) -> str:
    return f"{found.target * 100:.10g}%"


def _capacity(found: Capacity, slo: str, gpus: float | None) -> Iterator[Line]:
    if found.tags:
        yield "Capacity", ("" if found.next else "at least ") + _speed(found, gpus)
        yield "", f"{share(found.attainment)} of its requests have {slo}; {target(found)} must"
    else:
        yield "Capacity", f"none: at no level do {target(found)} of requests have {slo}"
    if found.next:
        yield "Next level" if found.tags else "Lowest level", f"{_name(found.next)}: {_why_not(found.next)}"
    else:
        yield "Next level", "none: the highest level tried still passes, so try more load"
    if found.missed_below:
        yield "Lower levels", f"these miss the limits, though a higher one passes: {_names(found.missed_below)}"
    if found.too_few:
        needed = some(found.requests_needed)
        yield (
            "Not certain",
            f"too few requests to tell {target(found)} at {_names(found.too_few)}; a level needs {needed}",
        )


def of_sweep(sweep: Sweep, report: ReportData) -> Iterator[Line]:
    if sweep.capacity and report.goodput:
        yield from _capacity(sweep.capacity, limits(report.goodput.slo), report.gpus)
    rising = ". That is the highest load tried" if sweep.peak.at_highest_load else ""
    yield "Peak", _speed(sweep.peak, report.gpus) + rising
    if first := sweep.failures_begin:
        yield "Failures", f"begin at {_name(first)}, where {rate(first.error_rate)} of requests fail"
    else:
        yield "Failures", "none at any level"


def left_out(report: ReportData) -> Iterator[Line]:
    """Name the requests that no sweep's verdict rests on."""
    levels = report.parts if report.sweeps else []
    if cut := sum(level.goodput.cut_short for level in levels if level.goodput):
        yield "Not judged", f"{some(cut)} that a level's end cut short within the limits"
    if left := sum(level.requests.total for level in levels if is_untagged(level)):
        yield "Not a level", f"{some(left)} with no tag that names the load"


def ranking(report: ReportData) -> Table:
    """Set several sweeps side by side, each at its capacity or, without limits, at its peak."""
    rates = {"output_tokens_per_s": "tokens/s\nout", "requests_per_s": "req/s"}
    if report.gpus:
        rates["output_tokens_per_s_per_gpu"] = "out per\nGPU"
    if report.cost_per_hour:
        rates["cost_per_million_output_tokens"] = "cost of\n1M out"
    rates["tokens_per_s_per_user"] = "tokens/s\nper user"
    table = new_table(
        " ".join(report.sweeps[0].tags), "rank", "capacity" if report.goodput else "peak", *rates.values()
    )
    for rank, sweep in enumerate(report.sweeps, 1):
        level = sweep.capacity or sweep.peak
        load = group_name({name: value for name, value in (level.tags or {}).items() if name not in sweep.tags})
        may_be_higher = not sweep.capacity.next if sweep.capacity else sweep.peak.at_highest_load
        at = plain(f"at least {load}" if may_be_higher else load or "none")
        table.add_row(plain(values_of(sweep.tags)), str(rank), at, *(number(getattr(level, name)) for name in rates))
    return table


def _limit(gate: Requirement) -> str:
    amount = f"{gate.limit * 100:.10g}%" if gate.figure in SHARES else f"{gate.limit:,.10g}"
    return f"{_SIGNS[gate.operator]} {amount}"


def gate_line(gate: Requirement) -> str:
    figure = gate.figure + at_group(gate.tags)
    if gate.value is None:
        return f"{figure} must be {_limit(gate)}, and has no value: {gate.reason}"
    scale, unit = (100, "%") if gate.figure in SHARES else (1, "")
    value = gate.value * scale
    # With enough digits to differ from the limit.
    texts = [number(value), f"{value:,.6g}", f"{value:,.12g}"]
    text = next((it for it in texts if float(it.replace(",", "")) != round(gate.limit * scale, 9)), texts[0])
    reason = f": {gate.reason}" if gate.reason else ""
    return f"{figure} is {text}{unit}, and must be {_limit(gate)}{reason}"


def gates(report: ReportData) -> Iterator[tuple[str, str]]:
    """Yield results and their words. Each failure has a line. A gate that holds everywhere has one in all."""
    each = defaultdict(list)
    for gate in report.gates:
        each[f"{gate.figure} is {_limit(gate)}"].append(gate)
    for rule, own in each.items():
        failed = [gate for gate in own if gate.result == "failed"]
        for gate in failed:
            yield "failed", gate_line(gate)
        if not failed:
            yield "passed", gate_line(own[0]) if len(own) == 1 else f"{rule} in every group"
