"""Put a report together."""

from __future__ import annotations

import math
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import msgspec
import pyarrow as pa

from aggregator.figures import audit
from aggregator.figures.definitions import ALL, DEFINITIONS
from aggregator.figures.given_up import open_members
from aggregator.model.codes import Code, Notice
from aggregator.model.options import Settings, with_defaults
from aggregator.report import (
    capacity,
    figures,
    goodput,
    integrity,
    requirements,
    selection,
    summary_check,
    timeline,
    trust,
)
from aggregator.report.frame import Frame, natural
from aggregator.report.integrity import Own
from aggregator.store.ledger import Part
from aggregator.store.union import Member
from shards.errors import BadOption, SetupError, WorkerFailed
from shards.options import unknown
from shards.pool import cores
from shards.pool.processes import Pool

FORMAT = 1
# A report on this many takes about 50 MB, which is as much as a runner is asked to lend.
_ROWS_IN_PROCESS = 20_000


class Order(msgspec.Struct):
    parts: list[Part]
    settings: Settings
    trouble: str | None = None  # why rows cannot be stored
    own: Own | None = None

    def under(self, options: Mapping[str, Any]) -> Order:
        check(settings := with_defaults({**self.settings, **options}))
        return msgspec.structs.replace(self, settings=settings)


class Built(msgspec.Struct):
    """A report's JSON, with what it was made from. `members` pins the rows, since a run may grow."""

    data: dict[str, Any]
    order: Order
    members: list[Member]


def check(settings: Settings) -> None:
    """Refuse what would fail a report, before a test is spent on it."""
    if settings["definition"] not in (names := [*DEFINITIONS, ALL]):
        raise unknown("definition", settings["definition"], names)
    if not settings["percentiles"] or not all(0 <= percentile <= 100 for percentile in settings["percentiles"]):
        raise BadOption("bad value for percentiles: give numbers from 0 to 100, like 50,99.9")
    goodput.limits(settings)
    capacity.target(settings)
    requirements.parse(settings)
    timeline.asked_width(settings)
    selection.check(settings)
    if settings["where"]:
        import_module("aggregator.store.sql")  # now, so that no import holds a runner's GIL in the middle of its test


def load(order: Order, members: list[Member] | None = None) -> Frame:
    """Read the requests that a report is about. `members` are the order's, as they were at some time."""
    members = open_members(order.parts) if members is None else members
    settings = requirements.with_percentiles(order.settings)
    try:
        frame = selection.select(members, settings)
    except SetupError as error:
        if not order.own:
            raise
        # A runner's tags are known only now, and a mistake in one must not cost it the test.
        frame = selection.select(members, settings | {"by": (), "where": (), "warmup": None})
        frame.refused = str(error)
    pa.default_memory_pool().release_unused()  # what follows allocates through NumPy, which cannot reuse it
    return frame


def compute(order: Order, frame: Frame) -> dict[str, Any]:
    members = frame.members
    settings = frame.settings
    data = figures.figures(frame)
    for name, count in integrity.tallies(members, order.own).items():
        data["requests"][name] = data["requests"].get(name, 0) + count
    data["requests"] |= {"unreadable": len(frame.unreadable), "filtered": frame.filtered, "warmup": frame.warmup}
    data["audit"], disagreements = audit.audit(frame.table)
    data["definitions"] = {name: _under(frame, name) for name in DEFINITIONS} if settings["definition"] == ALL else None
    judged = figures.with_emptied(frame, data)
    answers, unanswered = capacity.figures(judged, settings)
    gates = requirements.judge(judged | answers, frame)
    notices = [
        *disagreements,
        *integrity.of_writers(members, order.own, order.trouble),
        *integrity.of_rows(frame),
        *integrity.of_clocks(frame),
        *_fallbacks(order.parts),
        *summary_check.notices(frame),
        *trust.notices(frame, data),
        *unanswered,
    ]
    return {
        "format": FORMAT,
        "complete": not any(notice.incomplete for notice in notices),
        "passed": all(gate["result"] == "passed" for gate in gates),
        "gates": gates,
        **answers,
        "gpus": settings["gpus"],
        "definition": settings["definition"],
        "counts": settings["counts"],
        "tokenizer": _tokenizer(order.parts, frame),
        "sources": sorted({member.source for member in members}, key=natural),
        "selection": {
            "where": list(selection.conditions(settings)),
            "by": list(settings["by"]),
            "warmup": None if settings["warmup"] is None else str(settings["warmup"]),
            "slice": None if settings["slice"] is None else str(settings["slice"]),
        },
        **data,
        "warnings": msgspec.to_builtins(notices),
    }


def _under(frame: Frame, name: str) -> dict[str, Any]:
    frame = frame.again(frame.settings | {"definition": name}, figures.BRIEF)
    groups = [{"tags": tags, **figures.brief(part)} for tags, part in frame.groups()]
    return {"why": frame.definition.why, **figures.brief(frame), "groups": groups}


def _tokenizer(parts: list[Part], frame: Frame) -> dict[str, str | None]:
    manifest = parts[0].manifest
    if not (tokenizer := manifest.tokenizer):
        return dict.fromkeys(("name", "digest", "backend", "revision", "server", "loader", "special_tokens"))
    servers = sorted({part.manifest.server for part in parts})
    return {
        "name": tokenizer.name,
        "digest": tokenizer.digest,
        "backend": "+".join(sorted(frame.backends)) or tokenizer.backend,
        "revision": tokenizer.revision,
        "server": None if servers == ["none"] else "+".join(servers),
        "loader": manifest.loader,
        "special_tokens": manifest.special_tokens,
    }


def _fallbacks(parts: list[Part]) -> list[Notice]:
    reasons = {part.manifest.tokenizer.warning for part in parts if part.manifest.tokenizer}
    return [Code.BACKEND_FALLBACK(why=reason) for reason in sorted(filter(None, reasons))]


def here(order: Order, members: list[Member] | None = None) -> Built:
    frame = load(order, members)
    return Built(compute(order, frame), order, frame.members)


def apart(order: Order) -> Built:
    """As `here`, but a large report takes a shard's memory and not the caller's."""
    members = open_members(order.parts)
    if order.settings["shards"] == 0 or sum(member.account.counted for member in members) <= _ROWS_IN_PROCESS:
        return here(order, members)
    pool = Pool([cores.Block(tuple(cores.usable(order.settings["cpus"])), 1)], "builtins:bool", None)
    try:
        while not pool.ready:
            pool.poll(1)
        pool.submit(True, f"{__name__}:task", order, math.inf)
        while not (outcomes := pool.poll(1)):
            pass
    finally:
        pool.close()
    if outcomes[0].error:
        raise WorkerFailed(f"the report failed: {outcomes[0].error}")
    return Built(outcomes[0].value, order, members)


def task(_: object, order: Order) -> dict[str, Any]:
    return here(order).data
