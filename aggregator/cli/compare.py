"""`tokenlane compare`"""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from aggregator.cli import common, page, progress

_FAIL_ON = "Exit 1 if a figure is confidently worse by more than this, like tpot_ms.p50:5%. Repeatable."


@common.with_options(common.TOKENIZER, common.REPORTING, common.COUNTING, common.SHARDS)
def compare(
    options: common.Options,
    a: Annotated[str, typer.Argument(metavar="A", help="The baseline: a run directory or a file.")],
    b: Annotated[str, typer.Argument(metavar="B", help="What to judge against it.")],
    fail_on: Annotated[list[str] | None, typer.Option("--fail-on", metavar="FIGURE:PERCENT", help=_FAIL_ON)] = None,
    as_json: common.Json = False,
    html: page.Html = None,
    recount: Annotated[bool, typer.Option("--recount", help="Count runs again, and leave them as they are.")] = False,
) -> None:
    """Show how B differs from A, with confidence intervals.

    Exits 1 if a gate fails, and otherwise 3 if a gate cannot be judged or a side is incomplete.
    """
    from aggregator.api import sides
    from aggregator.api.comparison import Comparison
    from aggregator.comparison import build, gates
    from aggregator.render import comparison_text
    from aggregator.render.terminal import show

    wanted = gates.parse(fail_on or ())
    page.check(html, (a, b))
    with progress.working("reading"):
        opened = sides.prepare(a, b, options, wanted, recount)
    first, second = (sides.counted(*side, options, progress.count) for side in zip((a, b), opened, strict=True))
    with progress.working("comparing"):
        comparison = Comparison(*build.compute(first, second, wanted))
    data = comparison.to_dict()
    if as_json:
        common.print_json(data)
    else:
        show(comparison_text.render(data))
    sys.stdout.flush()
    for line in comparison_text.warning_lines(data):
        common.say(line)
    page.write(comparison, html)
    if failed := [gate for gate in data["gates"] if gate["result"] == "failed"]:
        for gate in failed if as_json or not sys.stdout.isatty() else ():
            common.say(f"tokenlane: gate {comparison_text.gate_line(gate)}")
        raise typer.Exit(common.GATE_FAILED)
    raise typer.Exit(0 if comparison.passed and comparison.complete else common.INCOMPLETE)
