"""Every option, under the one name that it has as a keyword, in a config file and (upper-cased) in the environment."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta

from shards import options

_UNITS = {"ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}


class Settings(options.CountOptions, frozen=True, kw_only=True):
    tokenizer: str | None = None

    shards: Annotated[int, Meta(ge=0, le=1024)] | None = None  # None: by the size of the job
    cores_per_shard: Annotated[int, Meta(ge=1)] = 1
    cpus: str | tuple[int, ...] | None = None
    dask: str | None = None

    live: Literal["thread", "shard", "off"] = "thread"
    # Of one core. With a quarter, the lane falls behind 200 agent requests a second.
    live_budget: Annotated[float, Meta(gt=0, le=1)] = 0.5
    drain_on_exit: bool = True
    keep_text: bool = True

    # From here on, options shape a report and change no row.
    counts: Literal["client", "server"] = "client"
    definition: str = "default"
    slo: str | tuple[str, ...] | dict[str, float] = ()  # limits, like ttft_ms:500
    by: tuple[str, ...] = ()
    where: str | tuple[str, ...] = ()
    warmup: str | int | None = None  # a time, like 30s, or a number of requests
    percentiles: tuple[float, ...] = (50.0, 90.0, 95.0, 99.0)
    slice: str | float | None = None  # a time, or seconds. None: by the length of the run


def nanoseconds(text: str) -> int | None:
    """Read a time, like 250ms, 1.5s, 2m or 1h."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+) ?(ms|s|m|h)", text.strip())
    return round(float(match[1]) * _UNITS[match[2]]) if match else None


def chosen(given: Mapping[str, Any], config: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """Return the options that the user set. A run directory supplies those that it remembers for the rest."""
    values = options.chosen(Settings, given, config or os.environ.get("TOKENLANE_CONFIG"))
    if "cpus" in values:
        from shards.pool import cores

        cores.usable(values["cpus"])
    return values


def for_report(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options given to a report, where those that count cannot apply."""
    names = Settings.__struct_fields__[Settings.__struct_fields__.index("counts") :]
    for name in given.keys() - names:
        raise options.unknown("report option", name, names)
    return {name: value for name, value in options.chosen(Settings, given).items() if name in given}
