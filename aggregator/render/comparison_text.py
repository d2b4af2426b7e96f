"""A comparison in words, and as a terminal shows it."""

from collections.abc import Iterator, Sequence

from rich.table import Table
from rich.text import Text

from aggregator.comparison.estimates import NOT_POOLED
from aggregator.comparison.gates import ERROR_RATE, PLAIN, RATES
from aggregator.comparison.noise import CONFIDENCE
from aggregator.comparison.results import Change, ComparisonData, Gate, GroupChanges
from aggregator.figures.metrics import LATENCIES, METRICS, SHARES
from aggregator.figures.words import at_group, group_name, number, percent
from aggregator.model.codes import Notice
from aggregator.render import conclusions, report_text, terminal
from aggregator.render.layout import Line, Section
from aggregator.render.terminal import plain
from aggregator.report.results import ReportData, Tags

Comparisons = Sequence[ComparisonData]  # with one baseline
Row = tuple[str, str, Change]  # a figure, and the name of the run whose change it is
_NO_VERDICT: dict[str | None, str] = {"too_few": "too few", NOT_POOLED: "not pooled"}
_NO_CHANGE = Change(a=None, b=None)
_STYLES = {"better": "green", "passed": "green", "worse": "red", "failed": "bold red", "unjudged": "bold yellow"}


def label(figure: str) -> tuple[str, str]:
    """Return a figure's metric and its statistic."""
    metric, _, statistic = figure.partition(".")
    if figure == ERROR_RATE:
        return "Failed requests", ""
    return (PLAIN[figure], "") if figure in PLAIN else (METRICS[metric].heading, statistic)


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
    return figure in RATES and "input" not in figure and "million_total" not in figure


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
        found = f"{found}, and {said}" if gate.interval_pct else said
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


def tables(each: Comparisons) -> Iterator[tuple[Tags, list[Row]]]:
    """Yield the changes of the whole and of each group, by figure and then by run."""
    found: dict[tuple[tuple[str, str | None], ...], dict[str, list[Row]]] = {}
    for data in each:
        whole = [] if by_level(data) else [GroupChanges({}, data.changes, data.failures)]
        for group in whole + data.groups:
            figures = found.setdefault(tuple(group.tags.items()), {})
            for figure, change in shown(group.changes, data.gates, brief=bool(group.tags or each[1:])).items():
                figures.setdefault(figure, []).append((figure, data.names["b"], change))
    for key, figures in found.items():
        yield dict(key), [row for rows in figures.values() for row in rows]


def _table(rows: list[Row], several: bool) -> Table:
    runs = ["run"] if several else []
    table = terminal.new_table("", "", *runs, "A", "B", "change", f"{CONFIDENCE:.0%} interval", "")
    table.columns[1].justify = table.columns[-1].justify = "left"
    previous = None
    for figure, name, change in rows:
        metric, statistic = label(figure)
        run = [plain(name)] if several else []
        cells = value(figure, change.a), value(figure, change.b), percent(change.change_pct), interval(change)
        said = Text(verdict(change), _STYLES.get(verdict(change), "dim"))
        table.add_row("" if metric == previous else metric, statistic, *run, *cells, said)
        previous = metric
    return table


def sides(each: Comparisons) -> list[tuple[str, str, ReportData]]:
    """Return each run's letter, name and report. Every run but the baseline is a B."""
    return [("A", each[0].names["a"], each[0].a), *(("B", data.names["b"], data.b) for data in each)]


def whose(data: ComparisonData, each: Comparisons) -> str:
    """Among several comparisons, return the words that say which one a line is of."""
    return f"with {data.names['b']} as B, " if each[1:] else ""


def answers(each: Comparisons) -> Iterator[Line]:
    """Yield the limits, and each sweep's capacity or peak."""
    report = each[0].a
    if report.goodput:
        needed = [f"; a level passes if {conclusions.target(it.capacity)} do" for it in report.sweeps if it.capacity]
        yield "Limits", f"requests should have {conclusions.limits(report.goodput.slo)}{''.join(needed[:1])}"
    for letter, name, report in sides(each):
        for sweep in report.sweeps:
            what, text = next(conclusions.of_sweep(sweep, report))
            run = f"{name}, " if each[1:] else ""
            configuration = "" if (sweep.capacity or sweep.peak).tags else at_group(sweep.tags)
            yield f"{what} of {letter}", run + text + configuration


def all_gates(each: Comparisons) -> Iterator[tuple[str, str]]:
    """Yield the result and the words of each gate on a change, and then of those that hold a B to a fixed limit."""
    for data in each:
        for result, text in gate_lines(data.gates):
            yield result, whose(data, each) + text
        for result, text in conclusions.gates(data.b):
            yield result, f"{whose(data, each)}in B, {text}"


def sections(each: Comparisons) -> list[Section]:
    runs: list[Line] = []
    headings = {}
    for letter, name, report in sides(each):
        runs.append((letter, f"{name}: {report.requests.ok:,} of {report.requests.total:,} requests ok"))
        runs += [("", f"{fact}: {text}") for fact, text in conclusions.about(report)]
        heading = report_text.heading(report)
        headings[heading.plain] = heading
    parts: list[Section] = [*headings.values(), runs, [*answers(each)]]
    for tags, rows in tables(each):
        table = _table(rows, len(each) > 1) if rows else Text("Neither side has a figure to compare.")
        parts += [plain(group_name(tags), "bold"), table]
    parts.append([terminal.wrapped(f"Gate {it}: {text}", style=_STYLES[it]) for it, text in all_gates(each)])
    if not all(data.complete for data in each):
        parts.append(Text("INCOMPLETE: see the warnings", "bold red"))
    return parts


def warnings(each: Comparisons) -> list[Notice]:
    found = []
    for data in each:
        for notice in data.warnings:
            whose_own = f"{data.names[notice.side] if each[1:] else notice.side.upper()}: " if notice.side else ""
            found.append(Notice(notice.code, (whose_own or whose(data, each)) + notice.message))
    return list(dict.fromkeys(found))
