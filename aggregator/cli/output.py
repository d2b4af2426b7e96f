"""Where a report goes: `--format` and `--html FILE`."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from aggregator.api.report import Report
from aggregator.cli import common, progress
from shards.errors import BadOption, CannotWrite

if TYPE_CHECKING:
    from aggregator.api.comparison import Comparison
    from aggregator.api.sources import Sources

Html = Annotated[
    Path | None,
    typer.Option(
        "--html", metavar="FILE", help="Write a page too, which works offline.", rich_help_panel=common.OUTPUT
    ),
]
Format = Annotated[
    Literal["table", "json", "markdown", "csv"] | None,
    typer.Option("--format", help="How to print. Default: table.", rich_help_panel=common.OUTPUT),
]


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


def write(result: Report | Comparison, path: Path | None) -> None:
    if path:
        with progress.working("drawing"):
            result.write_html(path)


def form_of(form: str | None, as_json: bool) -> str:
    if as_json and form not in (None, "json"):
        raise BadOption(f"give --json or --format {form}, not both")
    return form or ("json" if as_json else "table")


def publish(sources: Sources, form: str, path: Path | None) -> None:
    """Print a report, write its page, and leave with its exit status. A page that fails loses no figures."""
    from aggregator.render import conclusions, report_text, terminal
    from aggregator.report import build

    with progress.working("reporting"):
        order = sources.order().pinned()
        report = Report._of(build.in_this_process(order), order, sources)
    warnings = terminal.warning_lines(report.warnings)
    if form in ("markdown", "csv"):
        print(report.to_markdown() if form == "markdown" else report.to_csv(), end="")
        common.print_warnings(warnings)
    else:
        common.print_result(report, form == "json", report_text.render, warnings)
    write(report, path)
    common.exit_if_failed([conclusions.gate_line(gate) for gate in report.gates if gate.result == "failed"], form)
    raise typer.Exit(0 if report.complete else common.INCOMPLETE)
