"""Open the things to compare, and count them under one definition."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from aggregator.api.report import Report
from aggregator.api.run import Run
from aggregator.api.sources import Sources, reusable
from aggregator.comparison.build import Side, compute
from aggregator.comparison.gates import Limit, parse
from aggregator.comparison.results import ComparisonData
from aggregator.drain import run_folder
from aggregator.figures.definitions import ALL
from aggregator.figures.metrics import check_price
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

    def __init__(self, each: Sequence[Given], chosen: Chosen, fail_on: str | Iterable[str], recount: bool) -> None:
        """The first is the baseline."""
        self._given = each
        self._limits = parse(fail_on)
        _share_options(each, chosen, self._limits)
        self._opened = _open(each, chosen, recount)
        self.sources = [side for side in self._opened if isinstance(side, Sources)]
        # A run with no tokenizer has only the server's counts, and the others must be counted alike.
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

    def _side(self, given: Given, order: Order) -> Side:
        if isinstance(given, Run | Report):
            name = ", ".join(sorted({member.source for member in order.members or ()})) or "an empty run"
        else:
            name = as_text(os.fspath(given))
        side = Side(name, order)
        side.report = Report._of(side.report, order, self._opened)
        return side

    def compare(self) -> list[ComparisonData]:
        """Set each of the others against the baseline."""
        self.orders = [self._order(opened).pinned() for opened in self._opened]
        base, *others = map(self._side, self._given, self.orders)
        return [compute(base, other, self._limits) for other in others]


def _share_options(each: Sequence[Given], chosen: Chosen, limits: list[Limit]) -> None:
    """Add to `chosen` the options that all must share."""
    objects = [given for given in each if isinstance(given, Run | Report)]
    held = [given._order.settings if isinstance(given, Report) else given._sources.settings for given in objects]
    for name in _SHARED:
        values = [goodput.limits(settings) if name == "slo" else dict(settings)[name] for settings in held]
        if values and name not in chosen:
            if values[0] != values[-1]:
                raise BadOption(f"the two differ in {name} ({values[0]!r} and {values[-1]!r}); pass {name}=")
            chosen[name] = dict(held[0])[name]
    settings = with_defaults(dict(*held[:1]) | chosen)
    percentiles = {*chosen.get("percentiles", [p for own in held or [settings] for p in own["percentiles"]])}
    chosen["percentiles"] = tuple(sorted(percentiles | {limit.percentile for limit in limits if limit.percentile}))
    if settings["definition"] == ALL:
        raise BadOption("a comparison takes one definition, not all; name it with --definition")
    for limit in limits:
        check_price(limit.figure, settings["cost_per_hour"])
        if limit.figure.startswith("goodput") and not settings["slo"]:
            raise BadOption(f"a gate on {limit.figure} needs limits to meet; add them, like --slo ttft_ms:500")
    if list(map(str, each)).count("-") > 1:
        raise BadOption("standard input can be only one side of a comparison; save the other as a file")


def _open(each: Sequence[Given], chosen: Chosen, recount: bool) -> list[Sources | Report]:
    """A file is counted as the run that it is compared with is, but for the options given."""
    opened: dict[int, Sources | Report] = {}
    inherited = chosen
    earlier: run_folder.RunFolder | None = None  # its tokenizer need not load again
    for index in sorted(range(len(each)), key=lambda index: not _is_run(each[index])):
        given = each[index]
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
    return [opened[index] for index in sorted(opened)]


def _is_run(given: Given) -> bool:
    return isinstance(given, Run | Report) or manifest.exists(Path(given).expanduser())
