"""`tokenlane compare`"""

from typing import Annotated

import typer

from aggregator.cli import common, output, progress
from aggregator.model.options import Chosen, ReportOptions, ShardOptions, TokenizerOption
from shards.options import CountOptions

_FAIL_ON = "Exit 1 if a figure is confidently worse by more than this, like tpot_ms.p50:5%, or error_rate. Repeatable."


@common.with_options(TokenizerOption, ReportOptions, CountOptions, ShardOptions)
def compare(
    options: Chosen,
    a: Annotated[str, typer.Argument(metavar="A", help="The baseline: a run directory or a file.")],
    b: Annotated[str, typer.Argument(metavar="B", help="What to judge against it.")],
    fail_on: Annotated[list[str] | None, typer.Option("--fail-on", metavar="FIGURE:PERCENT", help=_FAIL_ON)] = None,
    as_json: common.AsJson = False,
    html: output.Html = None,
    recount: common.Recount = False,
) -> None:
    """Show how B differs from A, with confidence intervals.

    Exits 1 if a gate fails, and otherwise 3 if a gate cannot be judged or a side is incomplete.
    """
    from aggregator.api.comparison import Comparison
    from aggregator.api.sides import Sides
    from aggregator.render import comparison_text, conclusions

    output.check(html, (a, b))
    with progress.working("reading"):
        sides = Sides(a, b, options, fail_on or (), recount)
    for sources in sides.sources:
        progress.count(sources)
    with progress.working("comparing"):
        comparison = Comparison(**sides.compare())
    common.print_result(comparison, as_json, comparison_text.render, comparison_text.warning_lines(comparison))
    output.write(comparison, html)
    failed = [comparison_text.gate_line(gate) for gate in comparison.gates if gate.result == "failed"]
    failed += [f"in B, {conclusions.gate_line(gate)}" for gate in comparison.b.gates if gate.result == "failed"]
    common.exit_if_failed(failed, output.form_of(None, as_json))
    raise typer.Exit(0 if comparison.passed and comparison.complete else common.INCOMPLETE)
