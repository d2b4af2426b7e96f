"""Numbers and names as every message, table and page spells them."""

import math
from collections.abc import Mapping, Sequence


def number(value: float | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, int) or abs(value) >= 1000 or not value:
        return f"{value:,.0f}"
    if abs(value) >= 100:
        return f"{value:,.1f}"
    return f"{value:.2f}" if abs(value) >= 0.1 else f"{value:.2g}"


def share(value: float | None) -> str:
    """Rounded down, so that 100% means all."""
    return "-" if value is None else f"{math.floor(round(value * 1000, 6)) / 10:.1f}%"


def percent(change: float | None) -> str:
    if change is None:
        return "-"
    return f"{change:+,.0f}%" if abs(change) >= 100 else f"{round(change, 1) + 0.0:+.1f}%"


def some(count: int, noun: str = "request") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], most: int, between: str = ", ") -> str:
    return between.join([*names[:most], "…"] if len(names) > most else names)


def group_name(tags: Mapping[str, str | None]) -> str:
    return ", ".join(f"{name}={'(none)' if value is None else value}" for name, value in tags.items())


def at_group(tags: Mapping[str, str | None]) -> str:
    """Return the words that name a group after a figure. The whole needs none."""
    return f" at {group_name(tags)}" if tags else ""


def values_of(tags: Mapping[str, str | None]) -> str:
    """Name a group in a table whose heading has the names of its tags."""
    return " ".join("-" if value is None else value for value in tags.values())
