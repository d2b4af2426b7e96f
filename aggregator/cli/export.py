"""`tokenlane export`"""

from typing import Annotated, Literal

import msgspec
import typer

from aggregator.cli import common
from aggregator.figures.words import some
from aggregator.model.options import Chosen, ShardOptions, TokenizerOption
from shards.options import CountOptions


@common.with_options(TokenizerOption, CountOptions, ShardOptions)
def export(
    options: Chosen,
    run: common.RunOrFile,
    form: Annotated[Literal["mooncake"], typer.Option("--format", help="The trace's format.")] = "mooncake",
    block: Annotated[int, typer.Option(metavar="TOKENS", min=1, max=1 << 30, help="Tokens for each hash id.")] = 512,
) -> None:
    """Print a run's traffic as a trace with no text, to share or replay."""
    from aggregator.api.sources import Sources
    from aggregator.figures.given_up import open_members
    from aggregator.report.mooncake import Trace

    sources = Sources([run], options)
    sources.count(temporary=True)
    members = open_members(sources.parts())
    trace = Trace(members, block)
    for line in trace.lines():
        print(msgspec.json.encode(line).decode())
    lacking = sum(member.account.waiting + member.account.lost for member in members) + trace.left_out
    warnings = []
    if lacking:
        warnings.append(f"{some(lacking)} left out: unreadable, not counted yet, or with no start or no ISL")
    if trace.unshared:
        why = "only the server could count them, or the run needs: tokenlane drain RUN --recount"
        warnings.append(f"the prompts of {some(trace.unshared)} share no id with any other, since {why}")
    common.print_warnings([f"warning: {warning}" for warning in warnings])
    raise typer.Exit(common.INCOMPLETE if warnings else 0)
