"""Lay a report out for a terminal of 80 columns. A line with nothing to say is left out."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

from aggregator.figures.audit import CAUSES
from aggregator.figures.definitions import ALL
from aggregator.figures.metrics import LATENCIES, METRICS, RATES, Metric
from aggregator.figures.stats import middle_and_tail, percentile_names
from aggregator.figures.words import group_name, number, share
from aggregator.model.codes import Code
from aggregator.render import conclusions, conversation_text, terminal
from aggregator.render.conclusions import Line
from aggregator.render.terminal import WIDTH, new_table, plain, wrapped
from aggregator.report.capacity import by_load

Data = dict[str, Any]
Section: TypeAlias = "Table | Text | Sequence[Line | _Bars]"
_LABEL_WIDTH = 16
_TEXT_WIDTH = WIDTH - _LABEL_WIDTH
_ERRORS_SHOWN = 5
_BESIDE_DEFAULT = 4
_FEWEST_BARS = 8
_MOST_BARS = 50
_COUNTED = {"filtered": "left out by --where", "warmup": "left out as warm-up"}


def sections(data: Data) -> list[Section]:
    """Return a report's parts in order, for any layout. The answers lead."""
    codes = {warning["code"] for warning in data["warnings"]}
    parts: list[Section] = [[*conclusions.sweep(data)], [*conclusions.gates(data)]]
    groups = data["groups"] or data["levels"]
    if data["peak"]:
        parts.append(_groups(by_load(groups)))
    if any(summary["count"] for summary in data["metrics"].values()):
        parts.append(metrics_table(_telling(data["metrics"], codes)))
    parts.append([*_totals(data), *_course(data), *_endings(data), *_audit(data)])
    if data["selection"]["slice"] and data["slices"]:
        parts.append(_slices(data["slices"]))
    elif data["selection"]["slice"] and data["unpooled"]:
        for group in filter(lambda group: group["slices"], groups):
            parts += [plain(group_name(group["tags"]), "bold"), _slices(group["slices"])]
    if groups and not data["peak"]:
        parts.append(_groups(groups))
    if data["conversations"]:
        parts += conversation_text.tables(data["conversations"])
    if data["definitions"]:
        parts += _definitions(data["definitions"])
    if Code.COUNT_MISMATCH in codes:
        parts.append(Text("COUNT MISMATCH: the client and the server disagree; see the warning", "bold red"))
    if not data["complete"]:
        parts.append(Text("INCOMPLETE: see the warnings", "bold red"))
    return [part for part in parts if part != []]


def render(data: Data) -> RenderableType:
    parts = (part if isinstance(part, Table | Text) else lines(part) for part in sections(data))
    return Group(heading(data), *(piece for part in parts for piece in ("", part)))


def heading(data: Data) -> Text:
    tokenizer = data["tokenizer"]
    counted = "the server's counts" if data["counts"] == "server" else "the file's counts"
    if data["counts"] == "client" and tokenizer["name"]:
        counted = f"{tokenizer['name']} ({tokenizer['digest'][:12]}, {tokenizer['backend']})"
        counted += f", prompts as {tokenizer['server']} counts them" if tokenizer["server"] else ""
    definition = "default" if data["definition"] == ALL else data["definition"]
    return wrapped(f"{counted}, {definition} definition", style="bold")


def metrics_table(metrics: Data) -> Table:
    columns = ["count", "mean", "min", *percentile_names(metrics["isl"]), "max"]
    table = new_table("", *columns)
    for name, summary in metrics.items():
        values = [summary[column] for column in columns]
        if isinstance(summary["total"], int):
            values = [int(value) if value == int(value) else value for value in values]
        table.add_row(METRICS[name].heading, *map(number, values))
    return table


def per_second(rates: Data) -> str:
    return "{} requests/s, {} tokens/s in, {} tokens/s out".format(*(number(rates[name]) for name in RATES))


def no_rates(data: Data) -> str:
    """Say why figures that are `unpooled` have no throughput, and where to find each test's."""
    why = data["unpooled"]
    what = "a sweep" if why["code"] == Code.SEVERAL_LOAD_LEVELS else "separate tests"
    if any(not part["unpooled"] for part in data.get("groups") or data.get("levels") or ()):
        return f"none for {what} as a whole; the table of levels has each"
    return f"none for {what} as a whole; see each with {' '.join(f'--by {tag}' for tag in why['by'])}"


def _telling(metrics: Data, codes: set[str]) -> Data:
    """Keep the metrics that add something."""

    def tells(total: float | None, metric: Metric) -> bool:
        repeats = metric.twin and total == metrics[metric.twin]["total"]
        return metric.main or bool(total and not repeats and metric.shown_with in (None, *codes))

    return {name: summary for name, summary in metrics.items() if tells(summary["total"], METRICS[name])}


def lines(each: Sequence[Line | _Bars]) -> Group:
    return Group(*(it if isinstance(it, _Bars) else wrapped(it[1], it[0].ljust(_LABEL_WIDTH)) for it in each))


def _totals(data: Data) -> Iterator[Line]:
    requests = data["requests"]
    rates = data["throughput"]
    metrics = data["metrics"]
    chosen = data["selection"]
    counts = [f"{n:,} {_COUNTED.get(name, name)}" for name, n in requests.items() if n or name in ("total", "ok")]
    yield "Requests", ", ".join(counts)
    if len(data["groups"]) > 1:
        yield "Groups", f"{len(data['groups']):,}, taken together here and apart in their own table"
    if chosen["where"]:
        yield "Where", " and ".join(chosen["where"])
    if requests["total"]:
        yield "Tokens", f"{number(metrics['isl']['total'])} in, {number(metrics['osl']['total'])} out"
    if data["cache_hit_rate"] is not None:
        yield "Server's cache", f"held {share(data['cache_hit_rate'])} of the prompts' tokens"
    if data["unpooled"]:
        yield "Throughput", no_rates(data)
    if rates["duration_s"]:
        yield "Duration", f"{number(rates['duration_s'])} s, at a mean concurrency of {number(rates['concurrency'])}"
        yield "Throughput", per_second(rates)
        sums = {"total_tokens_per_s": "in and out together", "output_tokens_per_s_per_gpu": "out per GPU"}
        if more := [f"{number(rates[name])} tokens/s {what}" for name, what in sums.items() if rates[name]]:
            yield "", ", ".join(more)
    if (steady := data["steady_state"]) and requests["ok"]:
        yield "Steady state", per_second(steady)
        since = steady["start_s"]
        until = steady["start_s"] + steady["duration_s"]
        yield "", f"from {since:,.2f} to {until:,.2f} s, at a concurrency of {number(steady['concurrency'])}"
    if (good := data["goodput"]) and requests["total"]:
        limits = ", ".join(f"{name}:{limit:g}" for name, limit in good["slo"].items())
        met = f"{good['good']:,} ({share(good['share'])}) met {limits}"
        speed = f"{number(good['requests_per_s'])} requests/s, {number(good['output_tokens_per_s'])} tokens/s out"
        yield from [("Goodput", met)] if data["unpooled"] else [("Goodput", speed), ("", met)]
        if missed := ", ".join(f"{name} {count:,}" for name, count in good["missed"].items() if count):
            yield "", f"missed: {missed}"


class _Bars:
    """A series as one line of bars, and its peak."""

    def __init__(self, label: str, values: list[float]) -> None:
        step = math.ceil(len(values) / _MOST_BARS)
        self._means = [sum(part := values[at : at + step]) / len(part) for at in range(0, len(values), step)]
        self._label = label
        self._peak = max(values)

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(WIDTH, WIDTH)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        levels = " .:-=+*#@" if options.ascii_only else " ▁▂▃▄▅▆▇█"
        bars = "".join(levels[math.ceil(round(8 * mean / max(self._means), 6))] for mean in self._means)
        yield Text(f"{self._label:{_LABEL_WIDTH}}{bars} peak {number(self._peak)}")


def _course(data: Data) -> Iterator[_Bars]:
    if len(data["slices"]) >= _FEWEST_BARS and not data["selection"]["slice"]:
        for label, name in (("Tokens/s out", "output_tokens_per_s"), ("Concurrency", "concurrency")):
            if any(values := [part[name] or 0.0 for part in data["slices"]]):
                yield _Bars(label, values)


def _endings(data: Data) -> Iterator[Line]:
    if reasons := data["finish_reasons"]:
        yield "Finish reasons", ", ".join(f"{reason} {count:,}" for reason, count in reasons.items())
    for place, error in enumerate(data["errors"][:_ERRORS_SHOWN]):
        kind = error["kind"]
        message = error["message"]
        text = message if kind == "other" or message.startswith(kind) else f"{kind}: {message}"
        text = terminal.printable(f"{error['requests']:,} x {text}")
        yield "" if place else "Errors", text if len(text) <= _TEXT_WIDTH else f"{text[: _TEXT_WIDTH - 3]}..."
    if more := sum(error["requests"] for error in data["errors"][_ERRORS_SHOWN:]):
        yield "", f"{more:,} of other kinds"


def _audit(data: Data) -> Iterator[Line]:
    for name, side in data["audit"].items():
        if side["compared"]:
            yield f"{name.upper()} audit", f"{side['equal']:,} of {side['compared']:,} equal the server's"
        for cause in side["causes"]:
            each = f"{cause['tokens'] / cause['requests']:+,.1f}".removesuffix(".0")
            yield "", f"{cause['requests']:,} off by {each}: {CAUSES[cause['cause']]}"
            if "advice" in cause:
                yield "", cause["advice"]


def _slices(slices: list[Data]) -> Table:
    names = ("requests_per_s", "input_tokens_per_s", "output_tokens_per_s", "concurrency", "failed")
    table = new_table("From (s)", "requests/s", "tokens/s in", "tokens/s out", "concurrency", "failed")
    for part in slices:
        table.add_row(f"{part['start_s']:.9g}", *(number(part[name]) for name in names))
    return table


def _name(group: Data) -> str:
    return " ".join("-" if value is None else value for value in group["tags"].values())


def _groups(groups: list[Data]) -> Table:
    """A sweep's table: load, throughput and latency."""

    def row(group: Data) -> dict[tuple[str, str], str]:
        requests = group["requests"]
        rates = group["throughput"]
        metrics = group["metrics"]
        cells = {("", "ok"): number(requests["ok"])}
        if any(other["requests"]["ok"] < other["requests"]["total"] for other in groups):
            cells["not", "ok"] = number(requests["total"] - requests["ok"])
        cells["in", "flight"] = number(rates["concurrency"])
        cells["", "req/s"] = number(rates["requests_per_s"])
        cells["out", "tok/s"] = number(rates["output_tokens_per_s"])
        for name in ("ttft_ms", "tpot_ms"):
            cells |= {
                (METRICS[name].label, rank): number(metrics[name][rank]) for rank in middle_and_tail(metrics[name])
            }
        if group["goodput"]:
            cells["met", "SLO"] = share(group["goodput"]["attainment"])
        return cells

    rows = list(map(row, groups))
    table = new_table(" ".join(groups[0]["tags"]))
    for heads in rows[0]:
        table.add_column("\n".join(heads), justify="right", no_wrap=True)
    for group, cells in zip(groups, rows, strict=True):
        table.add_row(plain(_name(group)), *cells.values())
    return table


def _side_by_side(title: str, columns: dict[str, Data]) -> Iterator[Table]:
    """As many tables as the width calls for, each with the default first."""
    others = [name for name in columns if name != "default"]
    for at in range(0, len(others), _BESIDE_DEFAULT):
        yield _beside(title, {name: columns[name] for name in ("default", *others[at : at + _BESIDE_DEFAULT])})


def _beside(title: str, columns: dict[str, Data]) -> Table:
    table = new_table(title, *columns)
    entries = columns.values()
    table.add_row("Requests ok", *(number(entry["requests"]["ok"]) for entry in entries))
    ranks = dict.fromkeys(["mean", *middle_and_tail(columns["default"]["metrics"]["isl"])])
    for name in columns["default"]["metrics"]:
        for figure in ranks if name in LATENCIES else ["total"]:
            label = f"{METRICS[name].label} {figure}" + " (ms)" * (name in LATENCIES)
            table.add_row(label, *(number(entry["metrics"][name][figure]) for entry in entries))
    if not columns["default"]["unpooled"]:
        table.add_row("Tokens/s out", *(number(entry["throughput"]["output_tokens_per_s"]) for entry in entries))
    return table


def _definitions(definitions: dict[str, Data]) -> Iterator[Section]:
    yield from _side_by_side("", definitions)
    for place, group in enumerate(definitions["default"]["groups"]):
        yield from _side_by_side(_name(group), {name: entry["groups"][place] for name, entry in definitions.items()})
    yield [(name, entry["why"]) for name, entry in definitions.items()]
