"""Lay a report out for a terminal of 80 columns. A line with nothing to say is left out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from msgspec.structs import asdict
from rich.table import Table
from rich.text import Text

from aggregator.figures.audit import CAUSES
from aggregator.figures.definitions import ALL
from aggregator.figures.metrics import LATENCIES, METRICS, RATES, USER_SPEED, Metrics
from aggregator.figures.separation import Unpooled
from aggregator.figures.stats import Summary
from aggregator.figures.words import group_name, number, share, values_of
from aggregator.model.codes import Code
from aggregator.render import conclusions, conversation_text, terminal
from aggregator.render.layout import LABEL_WIDTH, Line, Section
from aggregator.render.terminal import WIDTH, new_table, plain, wrapped
from aggregator.report.capacity import by_load
from aggregator.report.results import Brief, ByDefinition, Group, Period, ReportData, Throughput

_TEXT_WIDTH = WIDTH - LABEL_WIDTH
_ERRORS_SHOWN = 5
_BESIDE_DEFAULT = 4
_FEWEST_BARS = 8
_LITTLE_REUSE = 0.1  # about what a template alone gives
_GATES = {"passed": "Gate passed", "failed": "Gate FAILED"}
_COUNTED = {"filtered": "left out by --where", "warmup": "left out as warm-up"}


def sections(data: ReportData) -> list[Section]:
    """Return a report's parts in order, for any layout. The answers lead."""
    codes = {warning.code for warning in data.warnings}
    groups = by_load(data.parts) if data.sweeps else data.parts
    parts: list[Section] = [heading(data), conclusions.about(data)]
    if data.sweeps[1:]:
        parts.append(conclusions.ranking(data))
    parts += [[*conclusions.of_sweep(sweep, data)] for sweep in data.sweeps]
    parts += [[*conclusions.left_out(data)], [(_GATES[result], text) for result, text in conclusions.gates(data)]]
    if groups and data.unpooled:
        parts.append(_groups(groups))
    if any(data.metrics[name].count for name in METRICS):
        parts.append(metrics_table(_worth_showing(data.metrics, codes), "All levels" if data.unpooled else ""))
    parts.append([*_totals(data), *_course(data), *_endings(data), *_audit(data)])
    if data.selection.slice:
        for tags, slices in [({}, data.slices)] if data.slices else [(group.tags, group.slices) for group in groups]:
            if slices:
                parts += [plain(group_name(tags), "bold"), _slices(slices)]
    if groups and not data.unpooled:
        parts.append(_groups(groups))
    if any(max(group.reusable_rate or 0, group.cache_hit_rate or 0) > _LITTLE_REUSE for group in groups):
        parts.append(_caches(groups))
    if data.conversations:
        parts += conversation_text.tables(data.conversations)
    if data.definitions:
        parts += _definitions(data.definitions)
    if Code.COUNT_MISMATCH in codes:
        parts.append(Text("COUNT MISMATCH: the client and the server disagree; see the warning", "bold red"))
    if not data.complete:
        parts.append(Text("INCOMPLETE: see the warnings", "bold red"))
    return parts


def heading(data: ReportData) -> Text:
    tokenizer = data.tokenizer
    counted = "the server's counts" if data.counts == "server" else "the file's counts"
    if data.counts == "client" and tokenizer.name:
        counted = f"{tokenizer.name} ({tokenizer.digest:.12}, {tokenizer.backend})"
        counted += f", prompts as {tokenizer.server} counts them" if tokenizer.server else ""
    definition = "default" if data.definition == ALL else data.definition
    return wrapped(f"{counted}, {definition} definition", style="bold")


def metrics_table(metrics: dict[str, Summary], title: str = "") -> Table:
    columns = ["count", "mean", "min", *metrics["isl"].percentile_names, "max"]
    table = new_table(title, *columns)
    for name, summary in metrics.items():
        values = [summary[column] for column in columns]
        if isinstance(summary.total, int):
            values = [int(value) if value == int(value) else value for value in values]
        table.add_row(METRICS[name].heading, *map(number, values))
    return table


def per_second(rates: Throughput) -> str:
    return "{} requests/s, {} tokens/s in, {} tokens/s out".format(*(number(getattr(rates, name)) for name in RATES))


def no_rates(why: Unpooled, has_levels: bool = False) -> str:
    """Say why figures have no throughput, and where to find each test's."""
    what = "a sweep" if why.is_sweep else "separate tests"
    where = "the table of levels has each" if has_levels else f"see each with --by {' --by '.join(why.by)}"
    return f"none for {what} as a whole; {where}"


def _worth_showing(metrics: Metrics, codes: set[str]) -> dict[str, Summary]:
    """Keep the metrics that add something. A user's speed has a line of its own, since its slow end is the low one."""
    found = {}
    for name, metric in METRICS.items():
        total = metrics[name].total
        repeats = metric.twin and total == metrics[metric.twin].total
        if metric.main or (total and not repeats and metric.shown_with in (None, *codes) and name != USER_SPEED):
            found[name] = metrics[name]
    return found


def _totals(data: ReportData) -> Iterator[Line]:
    requests = data.requests
    rates = data.throughput
    metrics = data.metrics
    counts = [
        f"{n:,} {_COUNTED.get(name, name)}" for name, n in asdict(requests).items() if n or name in ("total", "ok")
    ]
    yield "Requests", ", ".join(counts)
    if len(data.groups) > 1:
        yield "Groups", f"{len(data.groups):,}, taken together here and apart in their own table"
    if data.selection.where:
        yield "Where", " and ".join(data.selection.where)
    if requests.total:
        yield "Tokens", f"{number(metrics.isl.total)} in, {number(metrics.osl.total)} out"
    yield from conclusions.user_speed(data)
    yield from conclusions.cache(data)
    if data.unpooled:
        yield "Throughput", no_rates(data.unpooled, any(not part.unpooled for part in data.parts))
    if rates.duration_s:
        yield "Duration", f"{number(rates.duration_s)} s, at a mean concurrency of {number(rates.concurrency)}"
        yield "Throughput", per_second(rates)
        sums = {"in and out together": rates.total_tokens_per_s, "out per GPU": rates.output_tokens_per_s_per_gpu}
        if more := [f"{number(rate)} tokens/s {what}" for what, rate in sums.items() if rate]:
            yield "", ", ".join(more)
    if cost := rates.cost_per_million_output_tokens:
        both = number(rates.cost_per_million_total_tokens)
        yield "Cost", f"{number(cost)} for a million tokens out, {both} for a million in and out"
    steady = data.steady_state
    if steady and requests.ok:
        yield "Steady state", per_second(steady)
        until = steady.start_s + (steady.duration_s or 0)
        yield "", f"from {steady.start_s:,.2f} to {until:,.2f} s, at a concurrency of {number(steady.concurrency)}"
    good = data.goodput
    if good and requests.total:
        limits = ", ".join(f"{name}:{limit:g}" for name, limit in good.slo.items())
        met = f"{good.good:,} ({share(good.share)}) met {limits}"
        speed = f"{number(good.requests_per_s)} requests/s, {number(good.output_tokens_per_s)} tokens/s out"
        yield from [("Goodput", met)] if data.unpooled else [("Goodput", speed), ("", met)]
        if missed := ", ".join(f"{name} {count:,}" for name, count in good.missed.items() if count):
            yield "", f"missed: {missed}"


def _course(data: ReportData) -> Iterator[Line]:
    if len(data.slices) >= _FEWEST_BARS and not data.selection.slice:
        for label, name in (("Tokens/s out", "output_tokens_per_s"), ("Concurrency", "concurrency")):
            values = [getattr(part, name) or 0.0 for part in data.slices]
            if any(values):
                yield label, f"{terminal.bars(values)} peak {number(max(values))}"


def _endings(data: ReportData) -> Iterator[Line]:
    if reasons := data.finish_reasons:
        yield "Finish reasons", ", ".join(f"{reason} {count:,}" for reason, count in reasons.items())
    for place, error in enumerate(data.errors[:_ERRORS_SHOWN]):
        is_named = error.kind == "other" or error.message.startswith(error.kind)
        text = error.message if is_named else f"{error.kind}: {error.message}"
        text = terminal.printable(f"{error.requests:,} x {text}")
        yield "" if place else "Errors", text if len(text) <= _TEXT_WIDTH else f"{text[: _TEXT_WIDTH - 3]}..."
    if more := sum(error.requests for error in data.errors[_ERRORS_SHOWN:]):
        yield "", f"{more:,} of other kinds"


def _audit(data: ReportData) -> Iterator[Line]:
    for name, side in data.audit.items():
        if side.compared:
            yield f"{name.upper()} audit", f"{side.equal:,} of {side.compared:,} equal the server's"
        for cause in side.causes:
            each = f"{cause.tokens / cause.requests:+,.1f}".removesuffix(".0")
            yield "", f"{cause.requests:,} off by {each}: {CAUSES[cause.cause]}"
            if cause.advice:
                yield "", cause.advice


def _slices(slices: list[Period]) -> Table:
    names = ("requests_per_s", "input_tokens_per_s", "output_tokens_per_s", "concurrency", "failed")
    table = new_table("From (s)", "requests/s", "tokens/s in", "tokens/s out", "concurrency", "failed")
    for part in slices:
        table.add_row(f"{part.start_s:.9g}", *(number(getattr(part, name)) for name in names))
    return table


def _caches(groups: list[Group]) -> Table:
    table = new_table(" ".join(groups[0].tags), "reusable", "cached", "the cache")
    for group in groups:
        shares = share(group.reusable_rate), share(group.cache_hit_rate)
        table.add_row(plain(values_of(group.tags)), *shares, group.cache_verdict or "-")
    return table


def _groups(groups: list[Group]) -> Table:
    """A sweep's table: load, throughput and latency."""

    def row(group: Group) -> dict[str, str]:
        requests = group.requests
        rates = group.throughput
        metrics = group.metrics
        cells = {"\nok": number(requests.ok)}
        if any(other.requests.ok < other.requests.total for other in groups):
            cells["not\nok"] = number(requests.total - requests.ok)
        cells["in\nflight"] = number(rates.concurrency)
        cells["\nreq/s"] = number(rates.requests_per_s)
        cells["out\ntok/s"] = number(rates.output_tokens_per_s)
        for name in ("ttft_ms", "tpot_ms"):
            for rank in metrics[name].middle_and_tail:
                cells[f"{METRICS[name].label}\n{rank}"] = number(metrics[name][rank])
        if any(other.throughput.cost_per_million_output_tokens for other in groups):
            cells["cost of\n1M out"] = number(rates.cost_per_million_output_tokens)
        if group.goodput:
            cells["met\nSLO"] = share(group.goodput.attainment)
        return cells

    rows = list(map(row, groups))
    table = new_table(" ".join(groups[0].tags), *rows[0])
    for group, cells in zip(groups, rows, strict=True):
        table.add_row(plain(values_of(group.tags)), *cells.values())
    return table


def _side_by_side(title: str, columns: Mapping[str, Brief]) -> Iterator[Table]:
    """As many tables as the width calls for, each with the default first."""
    first, *others = columns
    default = columns[first]
    ranks = dict.fromkeys(["mean", *default.metrics["isl"].middle_and_tail])
    for at in range(0, len(others), _BESIDE_DEFAULT):
        names = [first, *others[at : at + _BESIDE_DEFAULT]]
        entries = [columns[name] for name in names]
        table = new_table(title, *names)
        table.add_row("Requests ok", *(number(entry.requests.ok) for entry in entries))
        for name in default.metrics:
            figures, unit = (ranks, " (ms)") if name in LATENCIES else (["total"], "")
            for figure in figures:
                values = [entry.metrics[name][figure] for entry in entries]
                table.add_row(f"{METRICS[name].label} {figure}{unit}", *map(number, values))
        if not default.unpooled:
            table.add_row("Tokens/s out", *(number(entry.throughput.output_tokens_per_s) for entry in entries))
        yield table


def _definitions(definitions: dict[str, ByDefinition]) -> Iterator[Section]:
    yield from _side_by_side("", definitions)
    for place, group in enumerate(definitions["default"].groups):
        yield from _side_by_side(
            values_of(group.tags), {name: entry.groups[place] for name, entry in definitions.items()}
        )
    yield [(name, entry.why) for name, entry in definitions.items()]
