"""What a sweep shows: its peak, and the most load that meets the limits. It reads only its levels' figures."""

import math
from collections import Counter
from functools import partial

from msgspec.structs import asdict

from aggregator.figures.separation import DERIVED_TAGS, LOAD_AMOUNTS, LOAD_TAGS
from aggregator.figures.stats import fewest_values
from aggregator.model.codes import Code, Notice
from aggregator.model.options import Settings, as_number
from aggregator.report.results import Capacity, FirstFailures, Group, Level, NextLevel, Peak
from shards.errors import BadOption

_RATES = ("requests_per_s", "output_tokens_per_s", "output_tokens_per_s_per_gpu", "total_tokens_per_s", "concurrency")
_ROUNDING = 1e-12


def target(settings: Settings) -> float:
    """Read 99%, 99 and 0.99 alike."""
    text = str(settings["attainment"]).strip()
    value = as_number(text.removesuffix("%"))
    if text.endswith("%") or value > 1:
        value /= 100
    if not 0 < value <= 1:
        raise BadOption(f"bad value {settings['attainment']!r} for attainment: give a share, like 99% or 0.99")
    return round(value, 12)


def by_load(levels: list[Group]) -> list[Group]:
    """Order levels by their requests in flight, and those whose tag states a load by that.

    Throughput would not do, since it falls again on a server that is overloaded. Requests that all fail may do so at
    once, and then show no load, so such a level comes last.
    """
    found = sorted(levels, key=lambda level: (not level.requests.ok, level.throughput.concurrency or 0))
    stated = [[as_number((level.load | level.tags).get(name)) for level in found] for name in LOAD_AMOUNTS]
    varying = [amounts for amounts in stated if len({it for it in amounts if not math.isnan(it)}) > 1]
    if len(varying) != 1 or _other_sweeps(levels):
        return found
    places = [place for place, amount in enumerate(varying[0]) if not math.isnan(amount)]
    moved = dict(zip(places, sorted(places, key=varying[0].__getitem__), strict=True))
    return [found[moved.get(place, place)] for place in range(len(found))]


def _other_sweeps(levels: list[Group]) -> str | None:
    """Return a tag that parts the levels into several sweeps, as `model` does in `--by model --by concurrency`."""
    uses = {name: Counter(level.tags[name] for level in levels) for name in levels[0].tags}
    loads = [name for name in uses if name in LOAD_TAGS and len(uses[name]) > 1]
    repeats = len({tuple(level.tags[name] for name in loads) for level in levels}) < len(levels)
    for name, values in uses.items():
        if loads and len(values) > 1 and name not in (*LOAD_TAGS, "source", *DERIVED_TAGS):
            sweeps = sum(size > 1 for size in values.values())
            if repeats or sweeps > 1:
                return name
    return None


def is_untagged(level: Group) -> bool:
    """Requests that lack the load tag, such as a burst that warms the server, are no level of the sweep."""
    return {value for name, value in level.tags.items() if name in LOAD_TAGS} == {None}


def _point(level: Group) -> Level:
    rates = {name: getattr(level.throughput, name) for name in _RATES}
    return Level(
        tags=level.tags, load=level.load, **rates, tokens_per_s_per_user=level.metrics.tokens_per_s_per_user.mean
    )


class Sweep:
    """The levels in order of load. It has none, and gives no answer, unless the requests are one sweep."""

    def __init__(self, whole: Group, parts: list[Group]) -> None:
        levels = [level for level in parts if not is_untagged(level)]
        self.notices: list[Notice] = []
        self._levels: list[Group] = []
        # Separate tests at one load are repeats, and no sweep.
        is_sweep = whole.unpooled and whole.unpooled.is_sweep
        if not is_sweep or len(levels) < 2 or any(level.unpooled for level in levels):
            return
        if tag := _other_sweeps(levels):
            self.notices.append(Code.SEVERAL_SWEEPS(tag=tag))
        else:
            self._levels = by_load(levels)

    def peak(self) -> Peak | None:
        if not self._levels:
            return None
        best = max(
            self._levels, key=lambda it: (it.throughput.output_tokens_per_s or 0, it.throughput.requests_per_s or 0)
        )
        return Peak(**asdict(_point(best)), at_highest_load=best is self._levels[-1])

    def first_failures(self) -> FirstFailures | None:
        return next((FirstFailures(it.tags, it.load, it.error_rate) for it in self._levels if it.requests.failed), None)

    def capacity(self, share: float) -> Capacity | None:
        levels = [(level, level.goodput) for level in self._levels if level.goodput]
        if not levels:
            return None
        passes = [(goodput.attainment or 0) >= share - _ROUNDING for _, goodput in levels]
        top = max((place for place in range(len(levels)) if passes[place]), default=-1)
        needed = fewest_values(100 * share)
        missed_below = []
        too_few = []
        after = None
        for place, (level, goodput) in enumerate(levels):
            judged = level.requests.total - goodput.cut_short
            if place < top and level.requests.total and not passes[place]:
                missed_below.append(level.tags)
            # With fewer requests than one miss is allowed among, only a second miss tells anything.
            if place >= top and judged < needed and judged - goodput.good < 2:
                too_few.append(level.tags)
            if place == top + 1:
                missed = goodput.missed | {"unfinished": level.requests.unfinished - goodput.cut_short}
                after = NextLevel(level.tags, level.load, goodput.attainment, missed)
        evidence = partial(
            Capacity, target=share, next=after, missed_below=missed_below, too_few=too_few, requests_needed=needed
        )
        if top < 0:
            return evidence("none_passes", attainment=None)
        best, goodput = levels[top]
        return evidence("found" if after else "highest_passes", attainment=goodput.attainment, **asdict(_point(best)))
