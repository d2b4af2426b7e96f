"""`tokenlane compare`"""

from typing import Annotated, Literal

import typer

from aggregator.cli import common, output, progress
from aggregator.model.options import Chosen, ReportOptions, ShardOptions, TokenizerOption
from shards.options import CountOptions

_FAIL_ON = "Exit 1 if a figure is confidently worse by more than this, like tpot_ms.p50:5%, or error_rate. Repeatable."


@common.with_options(TokenizerOption, ReportOptions, CountOptions, ShardOptions)
def compare(
    options: Chosen,
    base: Annotated[str, typer.Argument(metavar="A", help="The baseline: a run directory or a file.")],
    others: Annotated[list[str], typer.Argument(metavar="B", help="One or more to judge against it.")],
    fail_on: Annotated[list[str] | None, typer.Option("--fail-on", metavar="FIGURE:PERCENT", help=_FAIL_ON)] = None,
    as_json: common.AsJson = False,
    form: Annotated[Literal["table", "json", "markdown"] | None, output.FORMAT] = None,
    html: output.Html = None,
    recount: common.Recount = False,
) -> None:
    """Show how each B differs from A, with confidence intervals.

    Exits 1 if a gate fails, and otherwise 3 if a gate cannot be judged or a side is incomplete.
    """
    from aggregator.api.sides import Sides
    from aggregator.render import comparison_text

    printed = output.form_of(form, as_json)
    output.check(html, [base, *others])
    with progress.working("reading"):
        sides = Sides([base, *others], options, fail_on or (), recount)
    for sources in sides.sources:
        progress.count(sources)
    with progress.working("comparing"):
        each = sides.compare()
    complete = all(data.complete for data in each)
    passed = all(data.passed for data in each)
    several = {"format": each[0].format, "complete": complete, "passed": passed, "comparisons": each}
    result = several if each[1:] else each[0]
    output.show(printed, result, lambda: comparison_text.sections(each), comparison_text.warnings(each))
    if html:
        from aggregator.render.page import html as page

        with progress.working("drawing"):
            page.write(html, page.comparison(each, sides.orders))
    output.leave(
        [text for result, text in comparison_text.all_gates(each) if result == "failed"], printed, passed and complete
    )
