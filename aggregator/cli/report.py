"""`tokenlane report`"""

from typing import Annotated

import typer

from aggregator.cli import common, output, progress
from aggregator.model.options import Chosen, ReportOptions, ShardOptions, TokenizerOption
from shards.options import CountOptions

_INPUTS = "Files, tools' output folders and run directories; - is stdin."


@common.with_options(TokenizerOption, ReportOptions, CountOptions, ShardOptions)
def report(
    options: Chosen,
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT", help=_INPUTS)],
    out: common.Out = None,
    as_json: common.AsJson = False,
    form: output.Format = None,
    html: output.Html = None,
    recount: common.Recount = False,
) -> None:
    """Count files and runs, and report on them together."""
    from aggregator.api.sources import Sources

    printed = output.form_of(form, as_json)
    output.check(html, inputs, out)
    with progress.working("reading"):
        sources = Sources(inputs, options, out, recount)
    progress.count(sources)
    output.publish(sources, printed, html)
