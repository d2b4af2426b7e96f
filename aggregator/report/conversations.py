"""Figures by turn, and by whole conversation, where tags name them."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from aggregator.figures.metrics import cache_hit_rate
from aggregator.figures.stats import Figures, summarize
from aggregator.model.record import elapsed_ms
from aggregator.report import separate
from aggregator.report.frame import Frame
from aggregator.store.columns import Floats, Ints, coded, equals, numbers, spans, timed, whole

NAMES = ("conversation", "conversation_id", "session", "session_id")
TURN_NAMES = ("turn", "turn_index")
BY_TURN = ("isl", "osl", "ttft_ms")
_CODES = ("conversation", "turn in it", "requests in it")  # keys of `Frame.codes`
_MOST_TURNS = 200  # later ones join the last


def _tag(frame: Frame, names: tuple[str, ...]) -> pa.ChunkedArray | None:
    known = frame.tag_names()
    return next((frame.tag(name) for name in names if name in known), None)


def _conversations(frame: Frame) -> Ints:
    """Number each request's conversation from 1, or 0. Each separate test has its own, though ids may repeat."""
    found = np.zeros(len(frame.table), np.int64)
    if (ids := _tag(frame, NAMES)) is None:
        return found
    codes = coded(ids)
    for at in separate.each(frame):
        at = at[codes[at] > 0]
        found[at] = np.unique(codes[at], return_inverse=True)[1] + found.max(initial=0) + 1
    return found


def _turns(frame: Frame, owners: Ints) -> Ints:
    """Return each request's turn, or -1: the number in its tag, or else its place in its conversation."""
    given = np.full(len(owners), -1)
    if (tag := _tag(frame, TURN_NAMES)) is not None:
        given = pc.fill_null(pc.if_else(pc.match_substring_regex(tag, "^[0-9]{1,9}$"), tag, "-1"), "-1")
        given = given.cast(pa.int64()).to_numpy().copy()
    if (given[owners > 0] >= 0).all():
        return given
    order = np.lexsort((whole(frame.table, "start_ns"), owners))
    ids = coded(pa.chunked_array(frame.stored("id")))[whole(frame.table, "n")][order]
    own = owners[order]
    ok = equals(frame.table, "status", "ok")[order]
    retries = np.append(False, (own[1:] == own[:-1]) & (ids[1:] == ids[:-1]) & ~ok[:-1])
    begun = np.cumsum(~retries)
    given[order] = np.where(own > 0, begun - begun[own.searchsorted(own)] + 1, -1)
    return given


def survey(frame: Frame) -> None:
    """Note each row's conversation and turn. It comes before any selection, which could hide the earlier turns."""
    if not frame.tag_names().isdisjoint(NAMES + TURN_NAMES):
        owners = _conversations(frame)
        found = owners, _turns(frame, owners), np.bincount(owners)[owners]
        frame.codes |= {key: separate.by_row(frame, values) for key, values in zip(_CODES, found, strict=True)}


def _summary(frame: Frame, values: Floats, counts: bool) -> Figures:
    return summarize(values, frame.settings["percentiles"], frame.definition.percentiles, counts)


def _by_turn(frame: Frame, turns: Ints) -> list[dict[str, Any]]:
    table = frame.table.select(["status", "cached_tokens", "server_isl", *BY_TURN])
    listed = np.unique(turns[turns >= 0])
    found = []
    for turn in listed[:_MOST_TURNS].tolist():
        joins = len(listed) > _MOST_TURNS and turn == listed[_MOST_TURNS - 1]
        rows = table.filter(turns >= turn if joins else turns == turn)
        ok = equals(rows, "status", "ok")
        counts = {"turn": turn, "and_later": bool(joins), "requests": len(rows), "ok": int(ok.sum())}
        own = {name: _summary(frame, numbers(rows, name)[ok], name != "ttft_ms") for name in BY_TURN}
        found.append(counts | {"cache_hit_rate": cache_hit_rate(rows)} | own)
    return found


def _whole(frame: Frame, owners: Ints) -> dict[str, Any]:
    """The summaries are of the conversations whose every request is ok. A sum with a part missing does not exist."""
    table = frame.table

    def summed(values: NDArray[Any]) -> Floats:
        return np.bincount(owners, values)[1:].astype(float)

    ok = summed(1.0 - equals(table, "status", "ok")) == 0
    _, first, last = spans(owners, whole(table, "start_ns"), whole(table, "end_ns"))
    duration = np.where(summed(1.0 - timed(table)) == 0, elapsed_ms(first, last)[-len(ok) :], np.nan)
    counts = {"turns": np.ones(len(owners)), "isl": numbers(table, "isl"), "osl": numbers(table, "osl")}
    return {
        "count": len(ok),
        "ok": int(ok.sum()),
        **{name: _summary(frame, summed(values)[ok], True) for name, values in counts.items()},
        "e2e_ms": _summary(frame, summed(numbers(table, "e2e_ms"))[ok], False),
        "duration_ms": _summary(frame, duration[ok], False),
    }


def figures(frame: Frame) -> dict[str, Any] | None:
    """Return None unless there is more than one turn. `whole` leaves out conversations that a selection has cut."""
    if _CODES[0] not in frame.codes:
        return None
    owners, turns, sizes = (frame.codes[key][whole(frame.table, "n")] for key in _CODES)
    if len(np.unique(turns[turns >= 0])) < 2:
        return None
    owners = np.unique(np.append(0, owners * (np.bincount(owners)[owners] == sizes)), return_inverse=True)[1][1:]
    return {"by_turn": _by_turn(frame, turns), "whole": _whole(frame, owners) if owners.any() else None}
