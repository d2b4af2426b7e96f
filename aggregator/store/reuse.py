"""How much of each prompt an earlier request had given the server, and which request a chat's turn follows.

Rows are matched by their hashes alone. Requests of different inputs never match.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from aggregator.store.columns import Ints, Mask, present, shifts, whole
from aggregator.store.prefix_tree import NONE, Cache, Tree
from shards.engines.prints import STEP

# Yields these columns of all the rows, always in the same order, and at least one table.
Read = Callable[[list[str]], Iterable[pa.Table]]
Words = NDArray[np.uint64]
Small = NDArray[np.int32]

_FACTS = ["isl", "http_status", "start_ns", "first_ns", "end_ns", "clock_offset_ns", "cached_tokens", "prompt_hash"]
_HASHED = ["marks", "cache_scope", "source"]


class Reuse(msgspec.Struct):
    """Each has an entry for each row. NONE stands for null."""

    tokens: Small
    giver: Small  # the row that gave them
    settled: Small  # the tokens that the server had finished reading; worked out only if it tells what it reused
    repeats: Mask  # an earlier request had the same prompt


def words(column: pa.ChunkedArray) -> tuple[Words, Ints]:
    """Return the u64 of a binary column, and where each row's begin, with the end of the last."""
    values = pc.fill_null(column, b"").combine_chunks()
    _, offsets, data = values.buffers()
    starts = np.frombuffer(offsets or bytes(4), np.int32, len(values) + 1, 4 * values.offset).astype(np.int64)
    return np.frombuffer(data or b"", np.uint64, (starts[-1] - starts[0]) // 8, starts[0]), (starts - starts[0]) // 8


def _inputs(rows: pa.Table) -> Words:
    names = pc.unique(rows["source"])
    codes = np.array([xxh3_64_intdigest(name.encode()) for name in names.to_pylist()], np.uint64)
    found: Words = codes[pc.index_in(rows["source"], names).to_numpy()]
    return found


def scopes(rows: pa.Table) -> Words:
    """Return what sets a row's hashes apart from those of another input, model or `cache_salt`."""
    found: Words = _inputs(rows) ^ whole(rows, "cache_scope").astype(np.uint64)
    return found


class _Requests(msgspec.Struct):
    """All the rows. What is `due` is the place in `order` of the first request to start at that time or later."""

    order: Ints  # of those that have a start and marks, by their starts
    isl: Ints
    marks: Ints  # how many it has, with its reply's
    first_mark: Words
    prompt: Words  # the hash of all of it
    is_whole: Mask
    gives: Mask
    first_due: Ints
    end_due: Ints
    has_cached: bool


def _facts(rows: pa.Table) -> dict[str, Any]:
    marks, starts = words(rows["marks"])
    scope = scopes(rows)
    shift = shifts(rows)
    end = whole(rows, "end_ns")
    return {
        "known": present(rows, "marks") & present(rows, "start_ns"),
        "input": _inputs(rows),
        "is_old": ~present(rows, "cache_scope"),
        "isl": whole(rows, "isl").astype(np.int32),
        "marks": np.diff(starts).astype(np.int32),
        "first_mark": scope ^ (marks[starts[:-1].clip(max=len(marks) - 1)] if len(marks) else scope),
        "prompt": scope ^ whole(rows, "prompt_hash").astype(np.uint64),
        "is_whole": present(rows, "prompt_hash"),
        "gives": whole(rows, "http_status") < 400,
        "start": whole(rows, "start_ns") + shift,
        "first": np.where(present(rows, "first_ns"), whole(rows, "first_ns"), end) + shift,
        "end": end + shift,
        "has_cached": present(rows, "cached_tokens"),
    }


def _requests(read: Read) -> _Requests:
    pieces = list(map(_facts, read([*_FACTS, *_HASHED])))
    found = {name: np.concatenate([piece.pop(name) for piece in pieces]) for name in list(pieces[0])}
    start = found.pop("start")
    inputs = found.pop("input")
    # A row of an earlier release has no hashes, so nothing says what it gave to the others of its input.
    has_old = np.isin(inputs, np.unique(inputs[found.pop("is_old")]))
    order = np.flatnonzero(found.pop("known") & ~has_old)
    order = order[start[order].argsort(kind="stable")]
    for name in ("first", "end"):
        found[f"{name}_due"] = start[order].searchsorted(found.pop(name)).astype(np.int32)
    return _Requests(order, has_cached=bool(found.pop("has_cached").any()), **found)


def _first_senders(requests: _Requests) -> Ints:
    """Return for each row the earliest before it that gave the server the same whole prompt."""
    at = requests.order[requests.is_whole[requests.order]]
    keys = requests.prompt[at]
    givers = np.flatnonzero(requests.gives[at])
    distinct, firsts = np.unique(keys[givers], return_index=True)
    found = np.full(len(requests.isl), NONE)
    if len(distinct) < len(at) and len(distinct):
        place = distinct.searchsorted(keys).clip(max=len(distinct) - 1)
        first = givers[firsts[place]]
        is_repeat = (distinct[place] == keys) & (first < np.arange(len(at)))
        found[at[is_repeat]] = at[first[is_repeat]]
    return found


def _sharing(requests: _Requests) -> Mask:
    """Mark the rows whose first mark another has too. In a test of fresh prompts there are none."""
    at = requests.order[requests.marks[requests.order] > 0]
    at = at[requests.first_mark[at].argsort()]
    same = requests.first_mark[at[1:]] == requests.first_mark[at[:-1]]
    found = np.zeros(len(requests.isl), bool)
    found[at[1:][same]] = found[at[:-1][same]] = True
    return found


def _planted(read: Read, wanted: Mask) -> tuple[Tree, Small]:
    """Return the tree of these rows' marks, and each row's last edge."""
    tree = Tree()
    edges = np.full(len(wanted), NONE, np.int32)
    done = 0
    for rows in read(_HASHED) if wanted.any() else ():
        marks, starts = words(rows["marks"])
        scoped = (marks ^ np.repeat(scopes(rows), np.diff(starts))).data.cast("B").cast("Q")
        at = np.flatnonzero(wanted[done : done + len(rows)])
        spans = zip(starts[at].tolist(), starts[at + 1].tolist(), strict=True)
        edges[done + at] = [tree.add(scoped[start:stop]) for start, stop in spans]
        done += len(rows)
    tree.close()
    return tree, edges


def _events(requests: _Requests, edges: Small, prompt_due: Ints | None) -> Iterator[tuple[int, int, int, bool]]:
    """Yield in order of time each row, a path of it, and whether it asks for that path or gives it."""
    places = np.flatnonzero(edges[requests.order] != NONE).astype(np.int32)
    rows = requests.order[places].astype(np.int32)
    whole_path = requests.marks[rows]
    prompt = np.where(requests.is_whole[rows], requests.isl[rows] // STEP, whole_path)
    # A request gives nothing before it has asked. What is due at a place comes before the request that is there.
    given = np.maximum(places + 1, 0 if prompt_due is None else prompt_due[rows])
    ended = np.maximum(places + 1, requests.end_due[rows])
    times = np.concatenate([2 * places + 1, 2 * given, 2 * ended])
    depths = np.concatenate([prompt, prompt, whole_path])
    for some in np.array_split(times.argsort(kind="stable"), len(times) // 50_000 + 1):
        own = rows[some % max(len(rows), 1)]
        asks = some < len(rows)
        kept = asks | requests.gives[own]
        yield from zip(*(it[kept].tolist() for it in (own, edges[own], depths[some], asks)), strict=True)


def _replayed(requests: _Requests, tree: Tree, edges: Small, prompt_due: Ints | None) -> tuple[Small, Small]:
    """Return the tokens that each row finds, and who gave them. A prompt is given when it is due, or else at once."""
    cache = Cache(tree)
    depths = np.zeros(len(edges), np.int32)
    givers = np.full(len(edges), NONE, np.int32)
    for row, edge, depth, asks in _events(requests, edges, prompt_due):
        if asks:
            depths[row], givers[row] = cache.find(edge, depth)
        else:
            cache.give(edge, depth, row)
    return depths * STEP, givers


def find(read: Read) -> Reuse:
    requests = _requests(read)
    tree, edges = _planted(read, _sharing(requests))
    tokens, givers = _replayed(requests, tree, edges, None)
    settled = _replayed(requests, tree, edges, requests.first_due)[0] if requests.has_cached else tokens
    senders = _first_senders(requests)
    repeats = senders != NONE
    most = np.maximum(requests.isl - 1, 0)  # a server always computes the last token
    tokens = np.where(repeats, most, np.minimum(tokens, most))
    known = np.zeros(len(tokens), bool)
    known[requests.order] = requests.is_whole[requests.order]
    givers = np.where(known & (tokens > 0), np.where(repeats, senders, givers), NONE).astype(np.int32)
    return Reuse(np.where(known, tokens, NONE).astype(np.int32), givers, np.minimum(settled, tokens), repeats)


def previous_turns(read: Read) -> tuple[Ints, Ints] | None:
    """Return the chats in order of start, and for each row the one whose next turn it is. None if there is no turn.

    Where several earlier requests had the same messages, each gets its own next turn, the latest first.
    """
    if not any((np.diff(words(rows["message_hashes"])[1]) > 1).any() for rows in read(["message_hashes"])):
        return None
    rows = pa.concat_tables(read(["message_hashes", "source", "start_ns", "clock_offset_ns"]))
    hashes, starts = words(rows["message_hashes"])
    scoped = (hashes ^ np.repeat(_inputs(rows), np.diff(starts))).data
    order = np.flatnonzero(np.diff(starts) > 0)
    order = order[(whole(rows, "start_ns") + shifts(rows))[order].argsort(kind="stable")]
    previous = np.full(len(rows), NONE)
    waiting: defaultdict[int, list[int]] = defaultdict(list)
    for row, start, stop in zip(order.data, starts[order].data, starts[order + 1].data, strict=True):
        for history in reversed(scoped[start : stop - 1]):
            if earlier := waiting.get(history):
                previous[row] = earlier.pop() if len(earlier) > 1 else earlier[0]
                break
        waiting[scoped[stop - 1]].append(row)
    return order, previous
