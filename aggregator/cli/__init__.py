"""The `tokenlane` command. Results go to standard output; progress and warnings go to standard error."""

import io
import logging
import os
import signal
import sys
from typing import Annotated

import typer

from aggregator.cli import compare, count, drain, export, inspect, proxy, query, report, show
from aggregator.cli.common import BAD_USAGE, ByTopic, Warnings, say
from shards.errors import SetupError
from shards.pool.processes import OWN_PROCESS

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_OF_RUNS = report.report, drain.drain, proxy.proxy, query.query, show.show, compare.compare, export.export
for command in (*_OF_RUNS, count.count, inspect.inspect):
    app.command(cls=ByTopic)(command)


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"tokenlane {version('tokenlane')}")
        raise typer.Exit


@app.callback()
def _tokenlane(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Exact token counts, TPOT and throughput for LLM load tests.

    Exit status: 0 complete, 1 a gate failed, 2 bad usage or unreadable input, 3 incomplete.
    """


def main() -> None:
    os.environ.update(OWN_PROCESS | os.environ)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logging.getLogger("tokenlane").addHandler(Warnings(logging.WARNING))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="tokenlane")
    except SetupError as error:
        say(f"tokenlane: {error}")
        sys.exit(BAD_USAGE)
    except OSError as error:
        say(f"tokenlane: {f'{error.filename}: ' if error.filename else ''}{error.strerror or error}")
        sys.exit(BAD_USAGE)
