"""Figures by turn, and by whole conversation, as tags name them or else as their messages show."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aggregator.figures.metrics import SHARES
from aggregator.report import separate
from aggregator.report.results import Conversations, Turn, WholeConversations
from aggregator.report.row_set import RowSet, batches
from aggregator.store import reuse
from aggregator.store.columns import Floats, Ints, Mask, between, coded, is_ok, numbers, timed, whole

NAMES = ("conversation", "conversation_id", "session", "session_id")
TURN_NAMES = ("turn", "turn_index")
_OF_TURNS = ["status", "cached_tokens", "reusable_tokens", "server_isl", "stored_isl", "isl", "osl", "ttft_ms"]
_MOST_TURNS = 200  # later ones join the last


def _tag(rows: RowSet, names: tuple[str, ...]) -> pa.ChunkedArray | None:
    return next((rows.tag(name) for name in names if name in rows.known_tags), None)


def _conversations(rows: RowSet) -> Ints:
    """Number each request's conversation from 1, or 0. Each separate test has its own, though ids may repeat."""
    found = np.zeros(len(rows.table), np.int64)
    ids = _tag(rows, NAMES)
    if ids is None:
        return found
    codes = coded(ids)
    for at in separate.each(rows):
        at = at[codes[at] > 0]
        found[at] = np.unique(codes[at], return_inverse=True)[1] + found.max(initial=0) + 1
    return found


def _turns(rows: RowSet, owners: Ints) -> Ints:
    """Return each request's turn, or -1: the number in its tag, or else its place in its conversation."""
    tag = _tag(rows, TURN_NAMES)
    if tag is not None:
        numerals = pc.if_else(pc.match_substring_regex(tag, "^[0-9]{1,9}$"), tag, None)
        given: Ints = numerals.cast(pa.int64()).fill_null(-1).to_numpy()
        if (given[owners > 0] >= 0).all():
            return given
    order = np.lexsort((whole(rows.table, "start_ns"), owners))
    own = owners[order]
    is_new = (np.diff(coded(rows.column("id"))[order]) != 0) | is_ok(rows.table)[order[:-1]]  # and so no retry
    begun = np.append(0, is_new.cumsum())
    found = np.empty_like(owners)
    found[order] = np.where(own > 0, begun - begun[own.searchsorted(own)] + 1, -1)
    return found


def survey(rows: RowSet) -> None:
    """Note each row's conversation and turn. It comes before any selection, which could hide the earlier turns."""
    if not rows.tag_names().isdisjoint(NAMES + TURN_NAMES):
        owners = _conversations(rows)
        turns = _turns(rows, owners)
    elif found := reuse.previous_turns(partial(batches, rows.members)):
        owners, turns = (values[rows.row_numbers] for values in _chained(*found))
    else:
        return
    rows.conversations = owners, turns, np.bincount(owners)[owners]


def _chained(order: Ints, previous: Ints) -> tuple[Ints, Ints]:
    """Return each row's conversation and turn. A chat that follows none begins a conversation."""
    owners = np.zeros_like(previous)
    turns = np.full_like(previous, -1)
    owners[order] = order + 1
    turns[order] = 1
    for row in order[previous[order] >= 0].data:
        owners[row] = owners[previous[row]]
        turns[row] = turns[previous[row]] + 1
    return owners, turns


def _by_turn(rows: RowSet, turns: Ints, listed: list[int]) -> list[Turn]:
    table = rows.table.select(_OF_TURNS)
    summarize = rows.summarizer()
    found = []
    for place, turn in enumerate(listed[:_MOST_TURNS], 1):
        and_later = place == _MOST_TURNS < len(listed)
        own = table.filter(turns >= turn if and_later else turns == turn)
        ok = own.filter(is_ok(own))
        isl = summarize(numbers(ok, "isl"), whole=True)
        osl = summarize(numbers(ok, "osl"), whole=True)
        ttft_ms = summarize(numbers(ok, "ttft_ms"))
        shares = SHARES["cache_hit_rate"].of(own), SHARES["reusable_rate"].of(own)
        found.append(Turn(turn, and_later, len(own), len(ok), *shares, isl, osl, ttft_ms))
    return found


def _whole(rows: RowSet, owners: Ints) -> WholeConversations:
    """The summaries are of the conversations whose every request is ok. A sum with a part missing does not exist."""
    table = rows.table
    summarize = rows.summarizer()

    def summed(values: Floats | Mask | None) -> Floats:
        return np.bincount(owners, values)[1:].astype(float)

    ok = summed(~is_ok(table)) == 0
    groups = table.append_column("owner", [owners]).group_by("owner", use_threads=False)
    spans = groups.aggregate([("start_ns", "min"), ("end_ns", "max")]).sort_by("owner")
    duration = np.where(summed(~timed(table)) == 0, between(spans, "start_ns_min", "end_ns_max")[-len(ok) :], np.nan)
    return WholeConversations(
        count=len(ok),
        ok=int(ok.sum()),
        turns=summarize(summed(None)[ok], whole=True),
        isl=summarize(summed(numbers(table, "isl"))[ok], whole=True),
        osl=summarize(summed(numbers(table, "osl"))[ok], whole=True),
        e2e_ms=summarize(summed(numbers(table, "e2e_ms"))[ok]),
        duration_ms=summarize(duration[ok]),
    )


def figures(rows: RowSet) -> Conversations | None:
    """Return None unless there is more than one turn. `whole` leaves out conversations that a selection has cut."""
    if not rows.conversations:
        return None
    owners, turns, sizes = (values[rows.in_survey] for values in rows.conversations)
    listed = np.unique(turns[turns >= 0]).tolist()
    if len(listed) < 2:
        return None
    is_whole = np.bincount(owners)[owners] == sizes
    owners = np.unique(np.append(0, owners * is_whole), return_inverse=True)[1][1:]
    return Conversations(_by_turn(rows, turns, listed), _whole(rows, owners) if owners.any() else None)
