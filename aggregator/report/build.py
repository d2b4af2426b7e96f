"""Put a report together."""

from __future__ import annotations

import math
from typing import Any

import msgspec

from aggregator.definitions import DEFINITIONS
from aggregator.report import figures, integrity
from aggregator.report.frame import Frame
from aggregator.report.integrity import Notice, Own
from aggregator.report.result import Report
from aggregator.settings import Settings
from aggregator.store import union
from aggregator.store.ledger import Part
from shards import cores
from shards.errors import SetupError
from shards.options import unknown
from shards.pool import Pool

FORMAT = 1
# A report on this many takes about 40 MB, which is as much as a runner is asked to lend.
_ROWS_IN_PROCESS = 100_000


class Order(msgspec.Struct):
    parts: list[Part]
    settings: Settings
    trouble: str | None = None  # why rows cannot be stored
    own: Own | None = None


def check(settings: Settings) -> None:
    """Refuse what would fail a report, before a test is spent on it."""
    if settings.definition not in DEFINITIONS:
        raise unknown("definition", settings.definition, DEFINITIONS)


def load(order: Order) -> Frame:
    return Frame(union.open_members(order.parts), order.settings)


def compute(order: Order, frame: Frame) -> dict[str, Any]:
    members, settings = frame.members, order.settings
    data = figures.figures(frame)
    for name, count in integrity.tallies(members, order.own).items():
        data["requests"][name] = data["requests"].get(name, 0) + count
    data["requests"]["unreadable"] = len(frame.unreadable)
    notices = [
        *integrity.of_writers(members, order.own, order.trouble),
        *integrity.of_rows(frame),
        *integrity.of_clocks(frame),
        *_fallbacks(order.parts),
    ]
    return {
        "format": FORMAT,
        "complete": not any(notice.incomplete for notice in notices),
        "definition": settings.definition,
        "counts": settings.counts,
        "tokenizer": _tokenizer(order.parts, frame),
        "sources": sorted({member.source for member in members}),
        **data,
        "warnings": [{"code": notice.code, "message": notice.message} for notice in notices],
    }


def _tokenizer(parts: list[Part], frame: Frame) -> dict[str, str | None]:
    manifest = parts[0].manifest
    if not (tokenizer := manifest.tokenizer):
        return dict.fromkeys(("name", "digest", "backend", "revision", "loader", "special_tokens"))
    return {
        "name": tokenizer.name,
        "digest": tokenizer.digest,
        "backend": "+".join(sorted(frame.backends)) or tokenizer.backend,
        "revision": tokenizer.revision,
        "loader": manifest.loader,
        "special_tokens": manifest.special_tokens,
    }


def _fallbacks(parts: list[Part]) -> list[Notice]:
    reasons = {part.manifest.tokenizer.warning for part in parts if part.manifest.tokenizer}
    return [Notice("backend_fallback", reason) for reason in sorted(filter(None, reasons))]


def here(order: Order, keep: object) -> Report:
    """`keep` is whatever keeps the order's temporary folders."""
    return Report(compute(order, load(order)), order, keep)


def apart(order: Order, keep: object) -> Report:
    """As `here`, but a large report takes a shard's memory and not the caller's."""
    members = union.open_members(order.parts)
    if order.settings.shards == 0 or sum(member.account.counted for member in members) <= _ROWS_IN_PROCESS:
        return Report(compute(order, Frame(members, order.settings)), order, keep)
    pool = Pool([cores.Block(tuple(cores.usable(order.settings.cpus)), 1)], "builtins:bool", None)
    try:
        while not pool.ready:
            pool.poll(1)
        pool.submit(True, f"{__name__}:task", order, math.inf)
        while not (outcomes := pool.poll(1)):
            pass
    finally:
        pool.close()
    if outcomes[0].error:
        raise SetupError(f"the report failed: {outcomes[0].error}")
    return Report(outcomes[0].value, order, keep)


def task(_: object, order: Order) -> dict[str, Any]:
    return compute(order, load(order))
