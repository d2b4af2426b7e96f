"""`tokenlane drain`"""

import math
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from aggregator.cli import common, output, progress
from aggregator.figures.words import some
from aggregator.model.options import Chosen, ClusterOption, ReportOptions, ShardOptions, TokenizerOption, with_defaults
from shards.errors import BadOption, BadRun
from shards.options import CountOptions


@common.with_options(ClusterOption, TokenizerOption, ReportOptions, CountOptions, ShardOptions)
def drain(
    options: Chosen,
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run directory.")],
    follow: Annotated[bool, typer.Option("--follow", help="Go on until every writer has closed or died.")] = False,
    timeout: Annotated[float | None, typer.Option(metavar="SECONDS", min=0, help="Stop then, and report.")] = None,
    recount: Annotated[bool, typer.Option("--recount", help="Count all again, and replace the run's counts.")] = False,
    prometheus: common.Prometheus = None,
    as_json: common.AsJson = False,
    form: output.Format = None,
    html: output.Html = None,
) -> None:
    """Count a run's backlog, and report. Any number of drains may share a run."""
    from aggregator.api.sources import Sources
    from aggregator.cli.follow import Follower
    from aggregator.drain import run_folder
    from aggregator.report import build
    from aggregator.store import manifest

    if timeout is not None and math.isnan(timeout):
        raise BadOption("bad value nan for --timeout; give a number of seconds")
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    build.checked(options)
    printed = output.form_of(form, as_json)
    output.check(html, run=run if follow else None)
    with ExitStack() as stack:
        follower = Follower(str(run), with_defaults(options)) if follow or prometheus else None
        if follower:
            follower.serve(prometheus, stack)
        if follow:
            _await_writer(run, deadline)
        manifest.read(run)
        loaded = run_folder.recount(run, options).loaded if recount else None
        sources = Sources([run], options, loaded=loaded)
        if follower:
            follower.begin(sources.settings)
        progress.count(sources, lambda: time.monotonic() >= deadline, follow, follower)
        if not sources.settings["dask"]:
            only = "" if sources.shards else ", only this process"
            common.say(f"used {some(sources.shards, 'shard')}{only}")
        output.publish(sources, printed, html)


def _await_writer(run: Path, deadline: float) -> None:
    from aggregator.store import manifest

    if not manifest.exists(run) and not run.is_file():
        common.say(f"waiting for a writer in {run}")
        while not manifest.exists(run):
            if time.monotonic() >= deadline:
                raise BadRun(f"no writer has made a run in {run} within the timeout; check the path")
            time.sleep(0.05)
