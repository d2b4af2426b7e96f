"""What the commands share: their options, their exit statuses, and how they print."""

from __future__ import annotations

import functools
import inspect
import json
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from aggregator.model import options as settings
from aggregator.render import terminal

GATE_FAILED, BAD_USAGE, INCOMPLETE = 1, 2, 3
Options = dict[str, Any]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def flag(kind: Any, names: str, metavar: str | None, text: str) -> Any:
    """Values are checked where keywords and the environment's are, so that all three say the same."""
    return Annotated[kind | None, typer.Option(*names.split(), metavar=metavar, help=text, show_default=False)]


TOKENIZER = {
    "tokenizer": flag(str, "--tokenizer -t", "TOKENIZER", "A Hub id, folder, tokenizer.json or tiktoken encoding."),
}
COUNTING = {
    "backend": flag(str, "--backend", "NAME", "auto (default), fastokens, basetenkenizer or reference."),
    "loader": flag(str, "--loader", "NAME", "file (default), or transformers to count as AutoTokenizer does."),
    "special_tokens": flag(str, "--special-tokens", "POLICY", "recognize (default) or literal."),
    "trust_remote_code": flag(bool, "--trust-remote-code", None, "Let the model's own code run."),
    "revision": flag(str, "--revision", "REVISION", "The Hub branch, tag or commit."),
    "chat_template": flag(str, "--chat-template", "FILE", "A Jinja template to use in place of the model's."),
    "date": flag(str, "--date", "YYYY-MM-DD", "What a template takes as today. Default: the run's first day."),
    "no_cache": flag(bool, "--no-cache", None, "Turn the prefix cache off."),
    "config": flag(Path, "--config", "FILE", "A JSON object of options. TOKENLANE_* and flags beat it."),
}
SHARDS = {
    "shards": flag(int, "--shards", "N", "Worker processes; 0 counts in this one. Default: by the job's size."),
    "cores_per_shard": flag(int, "--cores-per-shard", "N", "Physical cores for each shard. Default: 1."),
    "cpus": flag(str, "--cpus", "LIST", "The CPUs to pin shards to, like 4-7,12."),
}
REPORTING = {
    "counts": flag(str, "--counts", "WHOSE", "client (default), or server, which needs no tokenizer."),
    "definition": flag(str, "--definition", "NAME", "default, mlperf, aiperf, vllm, guidellm, inference-perf or all."),
    "slo": flag(list[str], "--slo", "METRIC:MS", "A limit for goodput, like ttft_ms:500. May be repeated."),
    "by": flag(list[str], "--by", "TAG", "Report on each value of a tag, or of source. May be repeated."),
    "where": flag(list[str], "--where", "CONDITION", "Keep requests by TAG=VALUE or by SQL. May be repeated."),
    "warmup": flag(str, "--warmup", "AMOUNT", "Leave out the first requests: a time, like 30s, or a number."),
    "percentiles": flag(str, "--percentiles", "LIST", "Default: 50,90,95,99."),
    "slice": flag(str, "--slice", "TIME", "List time slices of this width, like 10s."),
}


def with_options(*groups: dict[str, Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add flags to a command, which gets all that the user has set, in any way, as `options`."""
    flags = {name: kind for group in groups for name, kind in group.items()}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            given = {name: arguments.pop(name) for name in flags}
            config = given.pop("config", None)
            command(options=settings.chosen(given, config), **arguments)

        own = [p for p in inspect.signature(command, eval_str=True).parameters.values() if p.name != "options"]
        keyword = inspect.Parameter.KEYWORD_ONLY
        added = [inspect.Parameter(name, keyword, default=None, annotation=kind) for name, kind in flags.items()]
        run.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
        return run

    return decorate


def say(line: str) -> None:
    print(terminal.printable(line), file=sys.stderr, flush=True)


class Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"warning: {record.getMessage()}")


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def print_report(data: dict[str, Any], as_json: bool) -> None:
    """Print a report, and leave with its exit status."""
    if as_json:
        print_json(data)
    else:
        terminal.show(terminal.render(data))
    sys.stdout.flush()
    for line in terminal.warning_lines(data):
        say(line)
    raise typer.Exit(0 if data["complete"] else INCOMPLETE)
