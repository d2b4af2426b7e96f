"""Open the two things to compare, and count them under one definition."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from aggregator.api.report import Report
from aggregator.api.run import Run
from aggregator.api.sources import Sources, reusable
from aggregator.comparison.build import Side, compute
from aggregator.comparison.gates import Gate, parse
from aggregator.drain import run_folder
from aggregator.figures.definitions import ALL
from aggregator.figures.given_up import open_members
from aggregator.model.options import ReportOptions, with_defaults
from aggregator.model.record import as_text
from aggregator.report import goodput, requirements
from aggregator.report.build import Built
from aggregator.store import manifest
from shards.errors import BadOption
from shards.options import StrPath, table

Given = StrPath | Run | Report
_SHARED = ("definition", "counts", "by", "slo")


class Sides:
    """Opening refuses whatever would fail later. Then come `count` and `compare`."""

    def __init__(self, a: Given, b: Given, chosen: dict[str, Any], fail_on: str | Iterable[str], recount: bool) -> None:
        self._given = (a, b)
        self._gates = parse(fail_on)
        self._opened = _prepare(a, b, chosen, self._gates, recount)
        self._shaping = _shaping(chosen)

    def count(self, count: Callable[[Sources], None]) -> None:
        for side in self._opened:
            if isinstance(side, Sources):
                count(side)

    def compare(self) -> tuple[dict[str, Any], Report, Report]:
        sides = list(map(self._side, self._given, self._opened))
        data = compute(sides[0], sides[1], self._gates)
        a, b = (Report(Built(data[n], it.order, it.members), self._opened) for n, it in zip("ab", sides, strict=True))
        return data, a, b

    def _side(self, given: Given, opened: Sources | Report) -> Side:
        if isinstance(opened, Report):
            order = opened._built.order.under(self._shaping)
            members = opened._built.members
        else:
            members = open_members((order := opened.order(self._shaping)).parts)
        if isinstance(given, Run | Report):
            return Side(", ".join(sorted({member.source for member in members})) or "an empty run", order, members)
        return Side(as_text(os.fspath(given)), order, members)


def _prepare(a: Given, b: Given, chosen: dict[str, Any], gates: list[Gate], recount: bool) -> list[Sources | Report]:
    """`chosen` gains the options that the two must share."""
    objects = [given for given in (a, b) if isinstance(given, Run | Report)]
    held = [given._built.order.settings if isinstance(given, Report) else given._sources.settings for given in objects]
    for name in _SHARED:
        values = [goodput.limits(settings) if name == "slo" else dict(settings)[name] for settings in held]
        if values and name not in chosen:
            if values[0] != values[-1]:
                raise BadOption(f"the two differ in {name} ({values[0]!r} and {values[-1]!r}); pass {name}=")
            chosen[name] = dict(held[0])[name]
    settings = with_defaults(chosen)
    percentiles = {*chosen.get("percentiles", [p for own in held or [settings] for p in own["percentiles"]])}
    chosen["percentiles"] = tuple(sorted(percentiles | {gate.percentile for gate in gates if gate.percentile}))
    chosen["percentiles"] = requirements.with_percentiles(with_defaults(chosen))["percentiles"]
    if settings["definition"] == ALL:
        raise BadOption("a comparison takes one definition, not all; name it with --definition")
    if not settings["slo"] and (needy := [gate.figure for gate in gates if gate.figure.startswith("goodput")]):
        raise BadOption(f"a gate on {needy[0]} needs limits to meet; add them, like --slo ttft_ms:500")
    if str(a) == str(b) == "-":
        raise BadOption("standard input can be only one side of a comparison; save the other as a file")
    opened = _open([a, b], chosen, recount)
    # A run with no tokenizer has only the server's counts, and the other must be counted alike.
    if any(isinstance(side, Sources) and side.settings["counts"] == "server" for side in opened):
        chosen.setdefault("counts", "server")
    for side in opened:
        if isinstance(side, Sources):
            side.order(_shaping(chosen))  # so that counting knows of the definition
        elif (own := side._built.order.settings["definition"]) != settings["definition"]:
            raise BadOption(f"a report under the {own} definition cannot become {settings['definition']}; pass its run")
    return opened


def _shaping(chosen: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in chosen.items() if name in table(ReportOptions)}


def _open(both: list[Given], chosen: dict[str, Any], recount: bool) -> list[Sources | Report]:
    """A file is counted as the run that it is compared with is, but for the options given."""
    opened: dict[int, Sources | Report] = {}
    inherited = chosen
    earlier: run_folder.RunFolder | None = None  # its tokenizer need not load again
    for index in sorted((0, 1), key=lambda index: not _is_run(both[index])):
        given = both[index]
        if isinstance(given, Run | Report):
            side = given._sources if isinstance(given, Run) else given
        elif _is_run(given):
            loaded = reusable(earlier, Path(given).expanduser(), chosen) if earlier else None
            side = Sources([given], chosen, recount=recount, loaded=loaded)
            earlier = side.sources[0].folder
        else:
            side = Sources([given], inherited, loaded=earlier.loaded if earlier else None)
            earlier = side.sources[0].folder
        if _is_run(given):
            part = (side.parts() if isinstance(side, Sources) else side._built.order.parts)[0]
            inherited = run_folder.remembered(part.run, part.manifest, chosen) | {"keep_text": True}
        opened[index] = side
    return [opened[0], opened[1]]


def _is_run(given: Given) -> bool:
    return isinstance(given, Run | Report) or manifest.exists(Path(given).expanduser())
