"""What each sweep shows: its peak, and the most load that meets the limits. It reads only its levels' figures."""

import math
from collections import defaultdict
from typing import Any

from aggregator.figures.separation import LOAD_AMOUNTS, LOAD_TAGS, MEASURED, TEST_NUMBER
from aggregator.figures.stats import fewest_values
from aggregator.model.options import Settings, as_number
from aggregator.report.results import Capacity, FirstFailures, Group, Level, NextLevel, Peak, Sweep, Tags, Totals
from shards.errors import BadOption

_RATES = set(Level.__struct_fields__).intersection(Totals.__struct_fields__)
_LOADS = (*LOAD_TAGS, MEASURED)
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


def _by_load(levels: list[Group]) -> list[Group]:
    """Order levels by their requests in flight, and those whose tag states a load by that.

    Throughput would not do, since it falls again on a server that is overloaded. Requests that all fail may do so at
    once, and then show no load, so such a level comes last.
    """
    found = sorted(levels, key=lambda level: (not level.requests.ok, level.throughput.concurrency or 0))
    stated = [[as_number((level.load | level.tags).get(name)) for level in found] for name in LOAD_AMOUNTS]
    varying = [amounts for amounts in stated if len({it for it in amounts if not math.isnan(it)}) > 1]
    if len(varying) != 1:
        return found
    places = [place for place, amount in enumerate(varying[0]) if not math.isnan(amount)]
    moved = dict(zip(places, sorted(places, key=varying[0].__getitem__), strict=True))
    return [found[moved.get(place, place)] for place in range(len(found))]


def _configuration_tags(levels: list[Group]) -> list[str]:
    """Return the tags that part levels into sweeps, as `engine` does in `--by engine --by concurrency`.

    Where no tag is known to name a load, the last does. A tag that only gives each level another name parts nothing.
    """
    values = {name: len({level.tags[name] for level in levels}) for name in levels[0].tags}
    varying = [name for name in values if values[name] > 1]
    loads = [name for name in varying if name in _LOADS] or varying[-1:]
    loads_repeat = len({tuple(map(level.tags.get, loads)) for level in levels}) < len(levels)
    found = []
    for name in varying:
        signs = [loads_repeat, values[name] < len(levels)]
        # One sweep may be saved in any number of files.
        if name not in (*loads, TEST_NUMBER) and (all(signs) if name == "source" else any(signs)):
            found.append(name)
    return found


def configurations(levels: list[Group]) -> list[tuple[Tags, list[Group]]]:
    """Return each configuration's tags, and its levels in order of load."""
    tagged = [level for level in levels if not is_untagged(level)]
    names = _configuration_tags(tagged) if tagged else []
    found = defaultdict(list)
    for level in levels:
        found[tuple((name, level.tags[name]) for name in names)].append(level)
    return [(dict(tags), _by_load(own)) for tags, own in found.items()]


def by_load(levels: list[Group]) -> list[Group]:
    return [level for _, own in configurations(levels) for level in own]


def is_untagged(level: Group) -> bool:
    """Requests that lack the load tag, such as a burst that warms the server, are no level of the sweep."""
    return {value for name, value in level.tags.items() if name in LOAD_TAGS} == {None}


def _point(level: Group) -> dict[str, Any]:
    """Return the fields of a `Level`."""
    rates = {name: getattr(level.throughput, name) for name in _RATES}
    return dict(rates, tags=level.tags, load=level.load, tokens_per_s_per_user=level.metrics.tokens_per_s_per_user.mean)


def _capacity(in_order: list[Group], share: float) -> Capacity | None:
    levels = [(level, level.goodput) for level in in_order if level.goodput]
    if not levels:
        return None
    needed = fewest_values(100 * share)
    best: dict[str, Any] = {}
    misses: list[Tags] = []
    missed_below = []
    too_few: list[Tags] = []
    after = None
    for level, goodput in levels:
        if (goodput.attainment or 0) >= share - _ROUNDING:
            best = _point(level) | {"attainment": goodput.attainment}
            missed_below = misses.copy()
            too_few = []
            after = None
        else:
            missed = goodput.missed | {"unfinished": level.requests.unfinished - goodput.cut_short}
            after = after or NextLevel(level.tags, level.load, goodput.attainment, missed)
            if level.requests.total:
                misses.append(level.tags)
        # With fewer requests than one miss is allowed among, only a second miss tells anything.
        if level.requests.total - goodput.cut_short < min(needed, goodput.good + 2):
            too_few.append(level.tags)
    return Capacity(
        ("found" if after else "highest_passes") if best else "none_passes",
        target=share,
        next=after,
        missed_below=missed_below,
        too_few=too_few,
        requests_needed=needed,
        **best,
    )


def _speed(level: Level | Totals) -> tuple[float, float]:
    return level.output_tokens_per_s or 0, level.requests_per_s or 0


def fastest(levels: list[Group]) -> Group:
    return max(levels, key=lambda level: _speed(level.throughput))


def _sweep(tags: Tags, levels: list[Group], share: float) -> Sweep:
    best = fastest(levels)
    peak = Peak(**_point(best), at_highest_load=best is levels[-1])
    failures = (FirstFailures(level.tags, level.load, level.error_rate) for level in levels if level.requests.failed)
    return Sweep(tags, _capacity(levels, share), peak, next(failures, None))


def sweeps(whole: Group, parts: list[Group], share: float) -> list[Sweep]:
    """Rank them by capacity, and then by peak. Separate tests at one load are repeats, and no sweep."""
    levels = [level for level in parts if not is_untagged(level)]
    is_sweep = whole.unpooled and whole.unpooled.is_sweep
    if not is_sweep or len(levels) < 2 or any(level.unpooled for level in levels):
        return []
    found = [_sweep(tags, own, share) for tags, own in configurations(levels)]
    return sorted(found, key=lambda it: (_speed(it.capacity or it.peak), _speed(it.peak)), reverse=True)
