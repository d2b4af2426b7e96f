"""`tokenlane show`"""

from typing import Annotated

import typer

from aggregator.cli import common
from aggregator.model.options import Chosen, ShardOptions, TokenizerOption
from shards.errors import BadQuery
from shards.options import CountOptions


@common.with_options(TokenizerOption, CountOptions, ShardOptions)
def show(
    options: Chosen,
    run: common.RunOrFile,
    wanted: Annotated[str, typer.Argument(metavar="ID", help="The request's id.")],
    attempt: Annotated[int | None, typer.Option(metavar="N", help="Which attempt. Default: the last to end.")] = None,
    full: Annotated[bool, typer.Option("--full", help="Show all of the text, and every chunk.")] = False,
    as_json: common.AsJson = False,
) -> None:
    """Explain one request: its text, chunks, counts and attempts."""
    from aggregator.api.run import Run
    from aggregator.api.sources import Sources
    from aggregator.render import terminal, trace_text

    sources = Sources([run], options)
    sources.count(temporary=True)
    try:
        trace = Run(sources).show(wanted, attempt=attempt, full=full)
    except KeyError as error:
        raise BadQuery(error.args[0]) from None
    if as_json:
        common.print_json(trace._data)
    else:
        terminal.show(trace_text.render(trace._data))
