"""What a sweep shows: its peak, and the most load that meets the limits. It reads only a report's figures."""

import math
from collections import Counter
from typing import Any

from aggregator.figures.separation import DERIVED_TAGS, LOAD_AMOUNTS, LOAD_TAGS
from aggregator.figures.stats import fewest_values
from aggregator.model.codes import Code, Notice
from aggregator.model.options import Settings
from shards.errors import BadOption

Data = dict[str, Any]
_RATES = ("requests_per_s", "output_tokens_per_s", "output_tokens_per_s_per_gpu", "total_tokens_per_s", "concurrency")
_ROUNDING = 1e-12


def target(settings: Settings) -> float:
    """Read 99%, 99 and 0.99 alike."""
    text = str(settings["attainment"]).strip()
    value = _number(text.removesuffix("%"))
    value = value / 100 if text.endswith("%") or value > 1 else value
    if not 0 < value <= 1:
        raise BadOption(f"bad value {settings['attainment']!r} for attainment: give a share, like 99% or 0.99")
    return round(value, 12)


def _number(text: str | None) -> float:
    try:
        return float(text or "nan")
    except ValueError:
        return math.nan


def _varying(levels: list[Data]) -> list[str]:
    names = levels[0]["tags"] if levels else ()
    return [name for name in names if len({level["tags"].get(name) for level in levels}) > 1]


def _stated(level: Data) -> Data:
    return {**level.get("load", {}), **level["tags"]}


def by_load(levels: list[Data]) -> list[Data]:
    """Order levels by their requests in flight, and those whose tag states a load by that.

    Throughput would not do, since it falls again on a server that is overloaded. Requests that all fail may do so at
    once, and then show no load, so such a level comes last.
    """
    found = sorted(levels, key=lambda level: (not level["requests"]["ok"], level["throughput"]["concurrency"] or 0))
    stated = {name: [_number(_stated(level).get(name)) for level in found] for name in LOAD_AMOUNTS}
    amounts = [own for own in stated.values() if len({it for it in own if not math.isnan(it)}) > 1]
    if len(amounts) != 1 or _other_sweeps(levels):
        return found
    places = [place for place, amount in enumerate(amounts[0]) if not math.isnan(amount)]
    moved = dict(zip(places, sorted(places, key=amounts[0].__getitem__), strict=True))
    return [found[moved.get(place, place)] for place in range(len(found))]


def _other_sweeps(levels: list[Data]) -> str | None:
    """Return a tag that parts the levels into several sweeps, as `model` does in `--by model --by concurrency`."""
    varying = _varying(levels)
    loads = [name for name in varying if name in LOAD_TAGS]
    repeats = len({tuple(level["tags"].get(name) for name in loads) for level in levels}) < len(levels)
    for name in varying if loads else ():
        sweeps = sum(size > 1 for size in Counter(level["tags"].get(name) for level in levels).values())
        if name not in (*LOAD_TAGS, "source", *DERIVED_TAGS) and (repeats or sweeps > 1):
            return name
    return None


def is_untagged(level: Data) -> bool:
    """Requests that lack the load tag, such as a burst that warms the server, are no level of the sweep."""
    loads = [value for name, value in level["tags"].items() if name in LOAD_TAGS]
    return bool(loads) and all(value is None for value in loads)


def _levels(data: Data) -> list[Data]:
    """Separate tests at one load are repeats, and no sweep."""
    levels: list[Data] = [level for level in data["groups"] or data["levels"] if not is_untagged(level)]
    if not data["unpooled"] or len(levels) < 2 or any(level["unpooled"] for level in levels):
        return []
    return levels if data["unpooled"]["code"] == Code.SEVERAL_LOAD_LEVELS else []


def _named(level: Data) -> Data:
    return {"tags": level["tags"], "load": level["load"]}


def _point(level: Data | None) -> Data:
    if not level:
        return dict.fromkeys(("tags", "load", *_RATES, "tokens_per_s_per_user"))
    rates = {name: level["throughput"][name] for name in _RATES}
    return {**_named(level), **rates, "tokens_per_s_per_user": level["metrics"]["tokens_per_s_per_user"]["mean"]}


def _peak(levels: list[Data]) -> Data:
    def speed(level: Data) -> list[float]:
        return [level["throughput"][name] or 0 for name in ("output_tokens_per_s", "requests_per_s")]

    best = max(levels, key=speed)
    return _point(best) | {"at_highest_load": best is levels[-1]}


def _capacity(levels: list[Data], share: float) -> Data:
    def passes(level: Data) -> bool:
        return bool((level["goodput"]["attainment"] or 0) >= share - _ROUNDING)

    def unsure(level: Data) -> bool:
        """With fewer requests than one miss is allowed among, only a second miss tells anything."""
        judged = level["requests"]["total"] - level["goodput"]["cut_short"]
        return bool(judged < needed and judged - level["goodput"]["good"] < 2)

    needed = fewest_values(100 * share)
    top = max((place for place, level in enumerate(levels) if passes(level)), default=-1)
    best = levels[top] if top >= 0 else None
    after = levels[top + 1] if top + 1 < len(levels) else None
    why = None
    if after:
        missed = after["goodput"]["missed"]
        missed = missed | {"unfinished": missed["unfinished"] - after["goodput"]["cut_short"]}
        why = {**_named(after), "attainment": after["goodput"]["attainment"], "missed": missed}
    return {
        "verdict": "none_passes" if not best else "found" if after else "highest_passes",
        "target": share,
        **_point(best),
        "attainment": best and best["goodput"]["attainment"],
        "next": why,
        "missed_below": [
            level["tags"] for level in levels[: max(top, 0)] if level["requests"]["total"] and not passes(level)
        ],
        "too_few": [level["tags"] for level in levels[max(top, 0) :] if unsure(level)],
        "requests_needed": needed,
    }


def figures(data: Data, settings: Settings) -> tuple[Data, list[Notice]]:
    found = dict.fromkeys(("capacity", "peak", "failures_begin"))
    if not (levels := by_load(_levels(data))):
        return found, []
    if tag := _other_sweeps(levels):
        return found, [Code.SEVERAL_SWEEPS(tag=tag)]
    failing = ({**_named(it), "error_rate": it["error_rate"]} for it in levels if it["requests"]["failed"])
    found |= {"peak": _peak(levels), "failures_begin": next(failing, None)}
    return found | {"capacity": data["goodput"] and _capacity(levels, target(settings))}, []
