"""`tokenlane report`"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from aggregator.cli import common, progress


@common.with_options(common.TOKENIZER, common.REPORTING, common.COUNTING, common.SHARDS)
def report(
    options: common.Options,
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help="Files and run directories; - is stdin.")],
    out: Annotated[Path | None, typer.Option(metavar="RUN", help="Keep the records and rows as a run.")] = None,
    as_json: common.Json = False,
    recount: Annotated[bool, typer.Option("--recount", help="Count runs again, and leave them as they are.")] = False,
) -> None:
    """Count files and runs, and report on their union."""
    from aggregator.report import build
    from aggregator.sources import Sources

    sources = Sources(inputs, options, out, recount)
    progress.count(sources)
    common.print_report(build.here(sources.order(), sources).to_dict(), as_json)
