"""`tokenlane report`"""

from typing import Annotated

import typer

from aggregator.cli import common, page, progress
from aggregator.model.options import Chosen, ReportOptions, ShardOptions, TokenizerOption
from shards.options import CountOptions

_INPUTS = "Files, tools' output folders and run directories; - is stdin."


@common.with_options(TokenizerOption, ReportOptions, CountOptions, ShardOptions)
def report(
    options: Chosen,
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT", help=_INPUTS)],
    out: common.Out = None,
    as_json: common.Json = False,
    form: page.Format = None,
    html: page.Html = None,
    recount: common.Recount = False,
) -> None:
    """Count files and runs, and report on their union."""
    from aggregator.api.sources import Sources

    printed = page.form_of(form, as_json)
    page.check(html, inputs, out)
    with progress.working("reading"):
        sources = Sources(inputs, options, out, recount)
    progress.count(sources)
    page.publish(sources, printed, html)
