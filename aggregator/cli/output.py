"""Where a report goes: `--format` and `--html FILE`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from msgspec.structs import replace

from aggregator.api.report import Report
from aggregator.cli import common, progress
from aggregator.model.codes import Notice
from aggregator.render import layout, terminal
from aggregator.render.layout import Section
from shards.errors import BadOption, CannotWrite

if TYPE_CHECKING:
    from aggregator.api.sources import Sources

Html = Annotated[
    Path | None,
    typer.Option(
        "--html", metavar="FILE", help="Write a page too, which works offline.", rich_help_panel=common.OUTPUT
    ),
]
FORMAT = typer.Option("--format", help="How to print. Default: table.", rich_help_panel=common.OUTPUT)
Format = Annotated[Literal["table", "json", "markdown", "csv"] | None, FORMAT]


def check(path: Path | None, inputs: Iterable[str] = (), run: Path | None = None) -> None:
    """Fail before the work, and leave an earlier page as it is. `run` is a folder that may be yet to come."""
    if path is None:
        return
    existed = path.exists()
    if existed and any(Path(given).exists() and path.samefile(given) for given in inputs):
        raise BadOption(f"the page {path} would overwrite an input; choose another file for --html")
    try:
        if run and path.parent.resolve() == run.resolve():
            run.mkdir(parents=True, exist_ok=True)
        path.open("a").close()
        if not existed:
            path.resolve().unlink()
    except OSError as error:
        raise CannotWrite(f"cannot write the page {path}: {error.strerror}; choose another file for --html") from None


def form_of(form: str | None, as_json: bool) -> str:
    if as_json and form not in (None, "json"):
        raise BadOption(f"give --json or --format {form}, not both")
    return form or ("json" if as_json else "table")


def show(form: str, result: object, sections: Callable[[], list[Section]], warnings: Sequence[Notice]) -> None:
    if form == "json":
        common.print_json(result)
    elif form == "markdown":
        print(layout.markdown(sections(), warnings), end="")
    elif form == "table":
        terminal.show(layout.render(sections()))
    common.print_warnings(terminal.warning_lines(warnings))


def leave(failed_gates: list[str], form: str, is_whole: bool) -> None:
    """The gates go to standard error too, unless a terminal has just shown them."""
    for line in failed_gates if form != "table" or not sys.stdout.isatty() else ():
        common.say(f"tokenlane: gate failed: {line}")
    if failed_gates:
        raise typer.Exit(common.GATE_FAILED)
    raise typer.Exit(0 if is_whole else common.INCOMPLETE)


def publish(
    sources: Sources, form: str, path: Path | None, of_new_test: bool = False, failures: Sequence[Notice] = ()
) -> None:
    """Print a report, write its page, and leave with its exit status. A page that fails loses no figures."""
    from aggregator.render import conclusions, report_text
    from aggregator.report import build

    with progress.working("reporting"):
        order = replace(sources.order(), of_new_test=of_new_test).pinned()
        data = build.in_this_process(order)
    if failures:
        data = replace(data, complete=False, warnings=[*failures, *data.warnings])
    report = Report._of(data, order, sources)
    if form == "csv":
        print(report.to_csv(), end="")
    show(form, report, lambda: report_text.sections(report), report.warnings)
    if path:
        with progress.working("drawing"):
            report.write_html(path)
    leave([conclusions.gate_line(gate) for gate in report.gates if gate.result == "failed"], form, report.complete)
