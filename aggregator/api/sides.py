"""Open the two things to compare, and count them under one definition."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from aggregator.api.report import Report
from aggregator.api.run import Run
from aggregator.api.sources import Sources
from aggregator.comparison.gates import Gate
from aggregator.counting import run_folder as setup
from aggregator.model.options import Settings
from aggregator.model.record import as_text
from aggregator.report import build, goodput
from aggregator.store import manifest, union
from aggregator.store.union import Member
from shards.errors import SetupError

Given = str | os.PathLike[str] | Run | Report
_SHAPING = Settings.__struct_fields__[Settings.__struct_fields__.index("counts") :]
_SHARED = ("definition", "counts", "by", "slo")


class Side(msgspec.Struct):
    name: str
    order: build.Order
    members: list[Member]
    keep: object


def prepare(a: Given, b: Given, chosen: dict[str, Any], gates: list[Gate], recount: bool) -> list[Sources | Report]:
    """Open both, and refuse whatever would fail later. `chosen` gains the options that the two must share."""
    held = [given._order.settings if isinstance(given, Report) else given._sources.settings for given in _objects(a, b)]
    for name in _SHARED:
        values = [goodput.limits(settings) if name == "slo" else getattr(settings, name) for settings in held]
        if values and name not in chosen:
            if values[0] != values[-1]:
                raise SetupError(f"the two differ in {name} ({values[0]!r} and {values[-1]!r}); pass {name}=")
            chosen[name] = getattr(held[0], name)
    settings = Settings(**chosen)
    percentiles = {*chosen.get("percentiles", [p for own in held or [settings] for p in own.percentiles])}
    chosen["percentiles"] = tuple(sorted(percentiles | {gate.percentile for gate in gates if gate.percentile}))
    if settings.definition == "all":
        raise SetupError("a comparison takes one definition, not all; name it with --definition")
    if not settings.slo and (needy := [gate.figure for gate in gates if gate.figure.startswith("goodput")]):
        raise SetupError(f"a gate on {needy[0]} needs limits to meet; add them, like --slo ttft_ms:500")
    if str(a) == str(b) == "-":
        raise SetupError("standard input can be only one side of a comparison; save the other as a file")
    opened = _open([a, b], chosen, recount)
    # A run with no tokenizer has only the server's counts, and the other must be counted alike.
    if any(isinstance(side, Sources) and side.settings.counts == "server" for side in opened):
        chosen.setdefault("counts", "server")
    for side in opened:
        if isinstance(side, Sources):
            side.order(**_shaping(chosen))
        elif (own := side._order.settings.definition) != settings.definition:
            raise SetupError(f"a report under the {own} definition cannot become {settings.definition}; pass its run")
    return opened


def _objects(*both: Given) -> list[Run | Report]:
    return [given for given in both if isinstance(given, Run | Report)]


def _shaping(chosen: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in chosen.items() if name in _SHAPING}


def _open(both: list[Given], chosen: dict[str, Any], recount: bool) -> list[Sources | Report]:
    """A file takes the tokenizer of the run that it is compared with, unless one is named. That one loads once."""
    opened: dict[int, Sources | Report] = {}
    inherited, loaded = chosen, None
    for index in sorted((0, 1), key=lambda index: not _is_run(both[index])):
        given = both[index]
        if isinstance(given, Run | Report):
            side = given._sources if isinstance(given, Run) else given
        else:
            side = Sources([given], chosen if _is_run(given) else inherited, recount=recount, loaded=loaded)
            loaded = side.sources[0].setup.loaded if "tokenizer" in chosen else None
        if _is_run(given) and "tokenizer" not in chosen:
            part = (side.parts() if isinstance(side, Sources) else side._order.parts)[0]
            inherited = setup.remembered(part.run, part.manifest, chosen) | {"keep_text": True}
        opened[index] = side
    return [opened[0], opened[1]]


def _is_run(given: Given) -> bool:
    return isinstance(given, Run | Report) or manifest.exists(Path(given).expanduser())


def counted(given: Given, opened: Sources | Report, chosen: dict[str, Any], count: Callable[[Sources], None]) -> Side:
    if isinstance(opened, Report):
        settings = msgspec.structs.replace(opened._order.settings, **_shaping(chosen))
        build.check(settings)
        order, members = msgspec.structs.replace(opened._order, settings=settings), opened._members
    else:
        opened.order(**_shaping(chosen))  # so that counting knows of the definition
        count(opened)
        order, members = opened.order(**_shaping(chosen)), None
    members = union.open_members(order.parts) if members is None else members
    if isinstance(given, Run | Report):
        return Side(", ".join(sorted({member.source for member in members})) or "an empty run", order, members, opened)
    return Side(as_text(os.fspath(given)), order, members, opened)
