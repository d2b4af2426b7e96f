"""Every option but those of counting, which are in `shards.options`. That file says how an option is defined."""

import logging
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict

from msgspec import Meta

from shards import options
from shards.errors import BadOption
from shards.options import CountOptions, Option, StrPath
from shards.pool import cores

log = logging.getLogger("tokenlane")

_UNITS = {"ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}
_TEXTS = tuple[str, ...]
Chosen = dict[str, Any]  # the options that the user has set, and no others


class TokenizerOption(TypedDict, total=False):
    tokenizer: Annotated[
        str | None,
        Option(None, "TOKENIZER", "A Hub id, folder, tokenizer file, GGUF file or tiktoken encoding.", short="-t"),
    ]


class ShardOptions(TypedDict, total=False):
    shards: Annotated[
        Annotated[int, Meta(ge=0, le=1024)] | None,
        Option(None, "N", "Worker processes; 0 counts in this one. Default: by the job's size."),
    ]
    # Two shards count 1.8 times as fast as one. With a fast engine, a second core in one shard adds little.
    cores_per_shard: Annotated[
        int, Option(1, "N", "Physical cores for each shard. Default: 1.", Annotated[int, Meta(ge=1)])
    ]
    cpus: Annotated[
        str | Sequence[int] | None,
        Option(None, "LIST", "The CPUs to pin shards to, like 4-7,12.", str | tuple[int, ...]),
    ]


class ClusterOption(TypedDict, total=False):
    dask: Annotated[str | None, Option(None, "ADDRESS", "Count on this Dask scheduler's workers.")]


class KeepTextOption(TypedDict, total=False):
    keep_text: Annotated[bool, Option(True, None, "Keep prompts and replies after they are counted. Default: keep.")]


class RecordOptions(KeepTextOption, total=False):
    live: Annotated[Literal["thread", "shard", "off"], Option("thread", "MODE", "What counts during the test.")]
    # With a quarter, the lane falls behind 200 agent requests a second.
    live_budget: Annotated[
        float, Option(0.5, "SHARE", "How much of one core the lane may use.", Annotated[float, Meta(gt=0, le=1)])
    ]
    drain_on_exit: Annotated[bool, Option(True, None, "Count the backlog on closing.")]


class ChoiceOptions(TypedDict, total=False):
    by: Annotated[
        Sequence[str],
        Option((), "TAG", "Report on each value of a tag or column, such as source.", _TEXTS, True),
    ]
    where: Annotated[Sequence[str], Option((), "CONDITION", "Keep requests by TAG=VALUE or SQL.", str | _TEXTS, True)]
    warmup: Annotated[
        str | int | None, Option(None, "AMOUNT", "Leave out the first requests: a time, like 30s, or a number.")
    ]


class LimitOptions(TypedDict, total=False):
    slo: Annotated[
        Sequence[str] | Mapping[str, float],
        Option((), "METRIC:MS", "A limit for goodput, like ttft_ms:500.", str | _TEXTS | dict[str, float], True),
    ]
    attainment: Annotated[
        str | float, Option("99%", "SHARE", "How many of a level's requests must meet --slo. Default: 99%.")
    ]
    require: Annotated[
        Sequence[str],
        Option((), "GATE", "Exit 1 unless this holds, like 'ttft_ms.p99<=500' or 'error_rate<1%'.", str | _TEXTS, True),
    ]


class AboutOptions(TypedDict, total=False):
    title: Annotated[str | None, Option(None, "TEXT", "What was tested.")]
    meta: Annotated[
        Sequence[str] | Mapping[str, object],
        Option((), "NAME=VALUE", "A fact about the test, like gpu=H100.", str | _TEXTS | dict[str, Any], True),
    ]


class ReportOptions(ChoiceOptions, LimitOptions, AboutOptions, total=False):
    """These shape a report, and change no row."""

    counts: Annotated[
        Literal["client", "server"], Option("client", "WHOSE", "client (default), or server, which needs no tokenizer.")
    ]
    definition: Annotated[
        str,
        Option(
            "default", "NAME", "default, mlperf, aiperf, vllm, guidellm, inference-perf, evalscope, genai-bench or all."
        ),
    ]
    gpus: Annotated[
        float | None,
        Option(None, "N", "How many GPUs served the test, for tokens/s per GPU.", Annotated[float, Meta(gt=0, le=1e9)]),
    ]
    cost_per_hour: Annotated[
        float | None,
        Option(None, "AMOUNT", "The server's price, for the cost of tokens.", Annotated[float, Meta(gt=0, le=1e12)]),
    ]
    percentiles: Annotated[
        Sequence[float], Option((50.0, 90.0, 95.0, 99.0), "LIST", "Default: 50,90,95,99.", tuple[float, ...])
    ]
    slice: Annotated[str | float | None, Option(None, "TIME", "List time slices of this width, like 10s.")]


class Options(CountOptions, ShardOptions, ClusterOption, RecordOptions, ReportOptions, total=False):
    """The keywords of `Aggregator`, `open_run` and `compare`."""


class Settings(Options, TokenizerOption, total=False):
    """Every option with its value, as `with_defaults` returns them."""


def with_defaults(values: Mapping[str, Any]) -> Settings:
    return options.filled(Settings, values)


def shard_blocks(given: ShardOptions) -> list[cores.Block]:
    return cores.blocks(given["cpus"], given["cores_per_shard"], given["shards"])


def as_number(text: str | None) -> float:
    """Return NaN for what is no number."""
    try:
        return float(text or "nan")
    except ValueError:
        return math.nan


def nanoseconds(text: str) -> int | None:
    """Read a time, like 250ms, 1.5s, 2m or 1h."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+) ?(ms|s|m|h)", text.strip())
    return round(float(match[1]) * _UNITS[match[2]]) if match else None


def chosen_options(given: Mapping[str, Any], config: StrPath | None = None) -> Chosen:
    """Return the options that the user set. A run directory supplies those that it remembers for the rest."""
    values = options.chosen(Settings, given, config or os.environ.get("TOKENLANE_CONFIG"))
    cpus = len(cores.usable(values.get("cpus")))
    if values.get("shards", 0) > cpus:
        log.warning("%d shards are more than there are CPUs (%d), so they will take turns", values["shards"], cpus)
    return values


def for_report(given: Mapping[str, Any]) -> Chosen:
    """Return the options given to a report, where those that count cannot apply."""
    for name in given.keys() - options.table(ReportOptions):
        raise options.unknown("report option", name, options.table(ReportOptions))
    return {name: options.parse(ReportOptions, name, value) for name, value in given.items() if value is not None}


def warmup(settings: Settings) -> tuple[int, int]:
    """Return the requests and the nanoseconds to cut."""
    text = str(settings["warmup"] or 0).strip()
    if text.isdecimal():
        return int(text), 0
    time = nanoseconds(text)
    if time is None:
        raise BadOption(f"bad value {settings['warmup']!r} for warmup: give a time, like 30s, or a number of requests")
    return 0, time


def meta(settings: AboutOptions) -> Mapping[str, object]:
    given = settings["meta"]
    if isinstance(given, Mapping):
        return given
    found = {}
    for pair in given.split(",") if isinstance(given, str) else given:
        name, equals, value = pair.partition("=")
        if not (name and equals):
            raise BadOption(f"bad value {pair!r} for meta: write NAME=VALUE, like gpu=H100")
        found[name] = value
    return found
