"""Open the two things to compare, and count them under one definition."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from aggregator.api.report import Report
from aggregator.api.run import Run
from aggregator.api.sources import Sources, reusable
from aggregator.comparison.build import Side, compute
from aggregator.comparison.gates import Limit, parse
from aggregator.drain import run_folder
from aggregator.figures.definitions import ALL
from aggregator.model.options import Chosen, ReportOptions, with_defaults
from aggregator.model.record import as_text
from aggregator.report import goodput
from aggregator.report.build import Order
from aggregator.store import manifest
from shards.errors import BadOption
from shards.options import StrPath, table

Given = StrPath | Run | Report
_SHARED = ("definition", "counts", "by", "slo")


class Sides:
    """Opening refuses whatever would fail later. Count each of `sources`, and then call `compare`."""

    def __init__(self, a: Given, b: Given, chosen: Chosen, fail_on: str | Iterable[str], recount: bool) -> None:
        self._given = a, b
        self._limits = parse(fail_on)
        _share_options([a, b], chosen, self._limits)
        self._opened = _open([a, b], chosen, recount)
        self.sources = [side for side in self._opened if isinstance(side, Sources)]
        # A run with no tokenizer has only the server's counts, and the other must be counted alike.
        if any(side.settings["counts"] == "server" for side in self.sources):
            chosen.setdefault("counts", "server")
        self._shaping = {name: value for name, value in chosen.items() if name in table(ReportOptions)}
        for side in self._opened:
            self._order(side)  # so that counting knows of the definition

    def _order(self, side: Sources | Report) -> Order:
        if isinstance(side, Sources):
            return side.order(self._shaping)
        order = side._order.under(self._shaping)
        if order.settings["definition"] != side.definition:
            wanted = order.settings["definition"]
            raise BadOption(f"a report under the {side.definition} definition cannot become {wanted}; pass its run")
        return order

    def compare(self) -> dict[str, Any]:
        """Return the fields of a `Comparison`."""
        sides = []
        reports = {}
        for key, given, opened in zip("ab", self._given, self._opened, strict=True):
            order = self._order(opened).pinned()
            if isinstance(given, Run | Report):
                name = ", ".join(sorted({member.source for member in order.members or ()})) or "an empty run"
            else:
                name = as_text(os.fspath(given))
            sides.append(Side(name, order))
            reports[key] = Report._of(sides[-1].report, order, self._opened)
        return asdict(compute(sides[0], sides[1], self._limits)) | reports


def _share_options(both: list[Given], chosen: Chosen, limits: list[Limit]) -> None:
    """Add to `chosen` the options that the two must share."""
    objects = [given for given in both if isinstance(given, Run | Report)]
    held = [given._order.settings if isinstance(given, Report) else given._sources.settings for given in objects]
    for name in _SHARED:
        values = [goodput.limits(settings) if name == "slo" else dict(settings)[name] for settings in held]
        if values and name not in chosen:
            if values[0] != values[-1]:
                raise BadOption(f"the two differ in {name} ({values[0]!r} and {values[-1]!r}); pass {name}=")
            chosen[name] = dict(held[0])[name]
    settings = with_defaults(chosen)
    percentiles = {*chosen.get("percentiles", [p for own in held or [settings] for p in own["percentiles"]])}
    chosen["percentiles"] = tuple(sorted(percentiles | {limit.percentile for limit in limits if limit.percentile}))
    if settings["definition"] == ALL:
        raise BadOption("a comparison takes one definition, not all; name it with --definition")
    for limit in limits:
        if limit.figure.startswith("goodput") and not settings["slo"]:
            raise BadOption(f"a gate on {limit.figure} needs limits to meet; add them, like --slo ttft_ms:500")
    if str(both[0]) == str(both[1]) == "-":
        raise BadOption("standard input can be only one side of a comparison; save the other as a file")


def _open(both: list[Given], chosen: Chosen, recount: bool) -> list[Sources | Report]:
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
            part = (side.parts() if isinstance(side, Sources) else side._order.parts)[0]
            inherited = run_folder.remembered(part.run, part.manifest, chosen) | {"keep_text": True}
        opened[index] = side
    return [opened[0], opened[1]]


def _is_run(given: Given) -> bool:
    return isinstance(given, Run | Report) or manifest.exists(Path(given).expanduser())
