"""A comparison in words, and as a terminal shows it."""

from collections.abc import Iterator
from itertools import islice

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from aggregator.comparison.estimates import NOT_POOLED
from aggregator.comparison.gates import ERROR_RATE, HIGHER, RATES
from aggregator.comparison.results import Change, ComparisonData, Gate
from aggregator.figures.metrics import LATENCIES, METRICS, SHARES
from aggregator.figures.words import at_group, group_name, number, percent
from aggregator.model.codes import Notice
from aggregator.render import conclusions, report_text, terminal
from aggregator.render.terminal import plain

_NO_VERDICT: dict[str | None, str] = {"too_few": "too few", NOT_POOLED: "not pooled"}
_NO_CHANGE = Change(a=None, b=None)
_STYLES = {"better": "green", "passed": "green", "worse": "red", "failed": "bold red", "unjudged": "bold yellow"}


def label(figure: str) -> tuple[str, str]:
    """Return a figure's metric and its statistic."""
    metric, _, statistic = figure.partition(".")
    if figure == ERROR_RATE:
        return "Failed requests", ""
    return (HIGHER[figure], "") if figure in HIGHER else (METRICS[metric].heading, statistic)


def value(figure: str, amount: float | None) -> str:
    return conclusions.rate(amount) if figure in (ERROR_RATE, *SHARES) else number(amount)


def interval(change: Change) -> str:
    return " to ".join(map(percent, change.interval_pct)) if change.interval_pct else "-"


def verdict(change: Change) -> str:
    return change.verdict or _NO_VERDICT.get(change.reason_code, "not judged")


def shown(changes: dict[str, Change], gates: list[Gate], brief: bool = False) -> dict[str, Change]:
    """Leave out what only repeats another figure and, with `brief`, all but the main ones. A gated one stays."""
    gated = {gate.figure for gate in gates}
    tells = _is_main if brief else _is_news
    return {
        figure: change
        for figure, change in changes.items()
        if figure in gated or (change.a or change.b if figure == ERROR_RATE else tells(figure, changes))
    }


def _is_main(figure: str, changes: dict[str, Change]) -> bool:
    metric = figure.partition(".")[0]
    own = [name for name in changes if name.startswith(f"{metric}.")]
    if metric in LATENCIES:
        return figure in (f"{metric}.p50" if f"{metric}.p50" in own else own[0], own[-1])
    return figure in RATES and "input" not in figure


def _is_news(figure: str, changes: dict[str, Change]) -> bool:
    name = figure.partition(".")[0]
    if figure in SHARES:
        return bool(changes[figure].a or changes[figure].b)
    twin = None if figure in RATES else METRICS[name].twin
    if not twin:
        return True
    mine = changes.get(f"{name}.mean", _NO_CHANGE)
    theirs = changes.get(f"{twin}.mean", _NO_CHANGE)
    # In another unit, it is the same change turned over.
    return METRICS[name].unit == METRICS[twin].unit and (mine.a, mine.b) != (theirs.a, theirs.b)


def _rule(gate: Gate, where: str = "") -> str:
    if gate.figure == ERROR_RATE:
        return f"failures{where} may not rise" + (f" by over {gate.limit_pct:g} points" if gate.limit_pct else "")
    return f"{' '.join(label(gate.figure)).strip()}{where} may get at most {gate.limit_pct:g}% worse"


def gate_line(gate: Gate) -> str:
    """Say what a gate asks, and what happened."""
    if gate.figure == ERROR_RATE:
        found = f"the error rate went from {conclusions.rate(gate.a)} to {conclusions.rate(gate.b)}"
    else:
        found = f"it changed by {percent(gate.change_pct)} ({interval(gate)})"
    if "failures" in gate.failed_by:
        rises = gate.failures.rises().items()
        said = ", and ".join(f"{kind} requests rose from {number(a)}% to {number(b)}%" for kind, (a, b) in rises)
        if gate.figure != ERROR_RATE:
            said += ", which fails any gate"
        found = f"{said}, and {found}" if gate.interval_pct else said
    elif not gate.verdict:
        found = f"it cannot be judged: {gate.reason}"
    return f"{_rule(gate, at_group(gate.tags))}; {found}"


def gate_lines(gates: list[Gate]) -> Iterator[tuple[str, str]]:
    """Yield results and their words. Each failure has a line. A gate that holds in every group has one in all."""
    for rule in dict.fromkeys(map(_rule, gates)):
        own = [gate for gate in gates if _rule(gate) == rule]
        if len(own) > 1:
            own = [gate for gate in own if gate.result != "passed"]
        if not own:
            yield "passed", f"{rule}; that holds in every group"
        yield from ((gate.result, gate_line(gate)) for gate in own)


def by_level(data: ComparisonData) -> bool:
    """Latencies that mix a sweep's levels tell little, so only its levels are shown."""
    return bool(data.groups and (data.a.unpooled or data.b.unpooled))


def _table(changes: dict[str, Change], confidence: float) -> Table:
    table = terminal.new_table("", "", "A", "B", "change", f"{confidence:.0%} interval", "")
    table.columns[1].justify = table.columns[-1].justify = "left"
    previous = None
    for figure, change in changes.items():
        metric, statistic = label(figure)
        cells = value(figure, change.a), value(figure, change.b), percent(change.change_pct), interval(change)
        said = Text(verdict(change), _STYLES.get(verdict(change), "dim"))
        table.add_row("" if metric == previous else metric, statistic, *cells, said)
        previous = metric
    return table


def sweeps(data: ComparisonData) -> Iterator[conclusions.Line]:
    """Yield each side's capacity or peak."""
    for side, report in (("A", data.a), ("B", data.b)):
        for name, text in islice(conclusions.sweep(report), 1):
            yield f"{name} of {side}", text


def render(data: ComparisonData) -> RenderableType:
    parts: list[RenderableType] = []
    for side, name in data.names.items():
        requests = getattr(data, side).requests
        parts.append(plain(f"{side.upper()}  {name}: {requests.ok:,} of {requests.total:,} requests ok"))
    headings = {heading.plain: heading for heading in (report_text.heading(data.a), report_text.heading(data.b))}
    parts += headings.values()
    if answers := [*sweeps(data), *conclusions.gates(data.b)]:
        parts += ["", report_text.lines(answers)]
    if not by_level(data):
        changes = shown(data.changes, data.gates)
        parts += ["", _table(changes, data.confidence) if changes else "Neither side has a figure to compare."]
    for group in data.groups:
        changes = shown(group.changes, data.gates, brief=True)
        parts += ["", plain(group_name(group.tags), "bold"), _table(changes, data.confidence)]
    if data.gates:
        lines = gate_lines(data.gates)
        parts += ["", *(terminal.wrapped(f"Gate {result}: {text}", style=_STYLES[result]) for result, text in lines)]
    if not data.complete:
        parts += ["", Text("INCOMPLETE: see the warnings", "bold red")]
    return Group(*parts)


def warning_lines(data: ComparisonData) -> list[str]:
    return terminal.warning_lines(
        Notice(it.code, f"{it.side.upper()}: {it.message}") if it.side else it for it in data.warnings
    )
