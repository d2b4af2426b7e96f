"""`tokenlane drain`"""

from __future__ import annotations

import math
import time
from pathlib import Path
from typing import Annotated

import typer

from aggregator.cli import common, progress
from shards.errors import SetupError

_DASK = {"dask": common.flag(str, "--dask", "ADDRESS", "Count on this Dask scheduler's workers.")}


@common.with_options(_DASK, common.TOKENIZER, common.REPORTING, common.COUNTING, common.SHARDS)
def drain(
    options: common.Options,
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run directory.")],
    follow: Annotated[bool, typer.Option("--follow", help="Go on until every writer has closed or died.")] = False,
    timeout: Annotated[float | None, typer.Option(metavar="SECONDS", min=0, help="Stop then, and report.")] = None,
    recount: Annotated[bool, typer.Option("--recount", help="Count all again, as a new generation of rows.")] = False,
    as_json: common.Json = False,
) -> None:
    """Count a run's backlog, and report. Any number of drains may share a run."""
    from aggregator import setup
    from aggregator.report import build
    from aggregator.settings import Settings
    from aggregator.sources import Sources
    from aggregator.store import manifest

    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    build.check(Settings(**options))
    if follow and not manifest.exists(run):
        common.say(f"waiting for a writer in {run}")
        while not manifest.exists(run):
            if time.monotonic() >= deadline:
                raise SetupError(f"no writer has made a run in {run} within the timeout; check the path")
            time.sleep(0.05)
    manifest.read(run)
    loaded = setup.recount(run, options).loaded if recount else None
    sources = Sources([run], options, loaded=loaded)
    progress.count(sources, lambda: time.monotonic() >= deadline, follow)
    common.print_report(build.here(sources.order(), sources).to_dict(), as_json)
