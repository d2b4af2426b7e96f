"""What the commands share: their options, their exit statuses, and how they print."""

import functools
import inspect
import json
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from aggregator.api.report import as_dict
from aggregator.model.options import (
    AboutOptions,
    ChoiceOptions,
    ClusterOption,
    LimitOptions,
    ReportOptions,
    ShardOptions,
    TokenizerOption,
    chosen_options,
)
from aggregator.render import terminal
from shards.errors import BadOption
from shards.options import CountOptions, Option, table

GATE_FAILED = 1
BAD_USAGE = 2
INCOMPLETE = 3
OUTPUT = "Output"
# The headings of --help, in order. A flag goes under the first that has it.
_TOPICS = {
    TokenizerOption: "Counting tokens",
    CountOptions: "Counting tokens",
    ChoiceOptions: "Choosing requests",
    LimitOptions: "Limits and gates",
    AboutOptions: "What was tested",
    ReportOptions: "Figures",
    ShardOptions: "CPUs",
    ClusterOption: "CPUs",
}
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.", rich_help_panel=OUTPUT)]
Out = Annotated[Path | None, typer.Option(metavar="RUN", help="Keep the requests as a run, or add them to one.")]
Recount = Annotated[bool, typer.Option("--recount", help="Count runs again, and leave them as they are.")]
RunOrFile = Annotated[str, typer.Argument(metavar="RUN", help="A run directory, or a file with -t.")]
_PROMETHEUS = "Serve running figures at /metrics meanwhile, on loopback unless a host is given."
Prometheus = Annotated[str | None, typer.Option(metavar="[HOST:]PORT", help=_PROMETHEUS, rich_help_panel=OUTPUT)]
_CONFIG = Option(None, "FILE", "A JSON object of options. TOKENLANE_* and flags beat it.")


class ByTopic(TyperCommand):
    """Typer groups flags only in its boxed layout, which cuts long ones short on a narrow terminal."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[Any]] = {title: [] for title in ("Arguments", "Options", OUTPUT, *_TOPICS.values())}
        for parameter in self.get_params(ctx):
            title = getattr(parameter, "rich_help_panel", None) or f"{parameter.param_type_name.title()}s"
            flags, text = parameter.get_help_record(ctx) or ("", "")
            sections[title].append((parameter.metavar if title == "Arguments" else flags, text))
        for title in filter(sections.get, sections):
            with formatter.section(title):
                formatter.write_dl(sections[title])


def _flag(name: str, option: Option) -> Any:
    """Values stay text, and are checked where keywords and the environment's are, so that all three say the same."""
    kind: Any = str if option.metavar else bool
    text = option.help
    if option.repeats:
        kind = list[str]
        text += " May be repeated."
    flag = name.replace("_", "-")
    names = filter(None, (f"--{flag}/--no-{flag}" if option.default is True else f"--{flag}", option.short))
    topic = next((topic for group, topic in _TOPICS.items() if name in table(group)), None)
    return Annotated[
        kind | None, typer.Option(*names, metavar=option.metavar, help=text, show_default=False, rich_help_panel=topic)
    ]


def with_options(*kinds: type) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add these TypedDicts' flags to a command, which gets all that the user has set, in any way, as `options`."""
    options = {name: option for kind in kinds for name, option in table(kind).items()} | {"config": _CONFIG}
    flags = {name: _flag(name, option) for name, option in options.items()}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            given = {name: arguments.pop(name) for name in flags}
            config = given.pop("config")
            command(options=chosen_options(given, config), **arguments)

        own = [p for p in inspect.signature(command, eval_str=True).parameters.values() if p.name != "options"]
        keyword = inspect.Parameter.KEYWORD_ONLY
        added = [inspect.Parameter(name, keyword, default=None, annotation=kind) for name, kind in flags.items()]
        run.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
        return run

    return decorate


def address(text: str, flag: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise BadOption(f"bad address {text!r} for {flag}; give a port, like 9464, or HOST:PORT")
    return host.strip("[]") or "127.0.0.1", int(port)


def say(line: str) -> None:
    print(terminal.printable(line), file=sys.stderr, flush=True)


class Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"warning: {record.getMessage()}")


def print_json(value: Any) -> None:
    print(json.dumps(as_dict(value), indent=2, allow_nan=False))


def print_warnings(lines: list[str]) -> None:
    sys.stdout.flush()
    for line in lines:
        say(line)
