"""How much of each prompt an earlier request had given the server, and which request a chat's turn follows.

Rows are matched by their hashes alone. Requests of different inputs never match.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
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
_ASKS, _GIVES_PROMPT, _GIVES_REPLY = range(3)
_NO_BYTES = pa.array([], pa.binary())


class Reuse(msgspec.Struct):
    """Each has an entry for each row. NONE stands for null."""

    tokens: Small
    giver: Small  # the row that gave them
    settled: Small  # the tokens that the server had finished reading; worked out only if it tells what it reused
    repeats: Mask  # an earlier request had the same prompt


def _words(column: pa.ChunkedArray) -> tuple[Words, Small]:
    """Return the u64 of a binary column, and where each row's begin, with the end of the last."""
    values = pa.concat_arrays([_NO_BYTES, *column.fill_null(b"").chunks])  # a new array, which is no slice of another
    _, offsets, data = values.buffers()
    starts = np.frombuffer(offsets, np.int32, len(values) + 1) // 8
    return np.frombuffer(data, np.uint64, starts[-1]), starts


def _inputs(rows: pa.Table) -> Words:
    names = rows["source"].combine_chunks().dictionary_encode()
    codes = [xxh3_64_intdigest(name.encode()) for name in names.dictionary.to_pylist()]
    found: Words = np.array(codes, np.uint64)[names.indices]
    return found


def scopes(rows: pa.Table) -> Words:
    """Return what sets a row's hashes apart from those of another input, model or `cache_salt`."""
    return _inputs(rows) ^ whole(rows, "cache_scope").view(np.uint64)


def _scoped(column: pa.ChunkedArray, scope: Words) -> tuple[memoryview, Small]:
    """As `_words`, with each row's set apart by its scope."""
    hashes, starts = _words(column)
    return (hashes ^ scope.repeat(np.diff(starts))).data, starts


def _by_start(wanted: Mask, start: Ints) -> Ints:
    order = start.argsort(kind="stable")
    return order.compress(wanted[order])


class _Requests(NamedTuple):
    """Each has an entry for each row. Times are on the axis that all writers share."""

    input: Words
    is_old: Mask
    has_marks: Mask  # and a start
    is_whole: Mask  # all its prompt's tokens are known
    gives: Mask
    has_cached: Mask
    isl: Small
    marks: Small  # how many it has, with its reply's
    first_mark: Words
    prompt: Words  # the hash of all of it
    start: Ints
    first: Ints
    end: Ints


def _facts(rows: pa.Table) -> _Requests:
    marks, starts = _words(rows["marks"])
    inputs = _inputs(rows)
    scope = inputs ^ whole(rows, "cache_scope").view(np.uint64)
    shift = shifts(rows)
    end = whole(rows, "end_ns")
    return _Requests(
        input=inputs,
        is_old=~present(rows, "cache_scope"),
        has_marks=present(rows, "marks") & present(rows, "start_ns"),
        is_whole=present(rows, "prompt_hash"),
        gives=whole(rows, "http_status") < 400,
        has_cached=present(rows, "cached_tokens"),
        isl=whole(rows, "isl").astype(np.int32),
        marks=np.diff(starts),
        first_mark=scope ^ marks.take(starts[:-1], mode="clip") if len(marks) else scope,
        prompt=scope ^ whole(rows, "prompt_hash").view(np.uint64),
        start=whole(rows, "start_ns") + shift,
        first=np.where(present(rows, "first_ns"), whole(rows, "first_ns"), end) + shift,
        end=end + shift,
    )


def _first_senders(requests: _Requests, order: Ints) -> Ints:
    """Return for each row the earliest before it that gave the server the same whole prompt."""
    order = order[requests.is_whole[order]]
    prompts = np.unique(requests.prompt[order], return_inverse=True)[1]
    givers = np.flatnonzero(requests.gives[order])
    firsts = np.full(len(order), len(order))
    np.minimum.at(firsts, prompts[givers], givers)
    repeats = np.flatnonzero(firsts[prompts] < np.arange(len(order)))
    found = np.full(len(requests.isl), NONE)
    found[order[repeats]] = order[firsts[prompts[repeats]]]
    return found


def _planted(read: Read, requests: _Requests) -> tuple[Tree, Small]:
    """Return the tree of the rows whose first mark another has too, and each row's last edge.

    In a test of fresh prompts there are none.
    """
    _, firsts, counts = np.unique(requests.first_mark, return_inverse=True, return_counts=True)
    wanted = (counts[firsts] > 1) & (requests.marks > 0)
    tree = Tree()
    edges = np.full(len(wanted), NONE, np.int32)
    done = 0
    for rows in read(_HASHED) if wanted.any() else ():
        marks, starts = _scoped(rows["marks"], scopes(rows))
        at = np.flatnonzero(wanted[done : done + len(rows)])
        edges[done + at] = [tree.add(marks[starts[row] : starts[row + 1]]) for row in at.data]
        done += len(rows)
    tree.close()
    return tree, edges


def _replayed(requests: _Requests, order: Ints, tree: Tree, edges: Small, given: Ints) -> tuple[Small, Small]:
    """Return the tokens that each row finds, and who gave them. Each prompt reaches the cache at its `given` time."""
    places = np.flatnonzero(edges[order] != NONE)
    rows = order[places]
    # Each request asks, gives its prompt and gives its reply. What it gives is there for the first later one to start
    # at that time or after it.
    due = np.maximum(requests.start[order].searchsorted([given[rows], requests.end[rows]]), places + 1)
    steps, at = np.divmod(np.append(2 * places + 1, 2 * due).argsort(kind="stable"), len(rows))
    prompts = np.where(requests.is_whole, requests.isl // STEP, requests.marks)
    cache = Cache(tree)
    depths = np.zeros_like(edges)
    givers = np.full_like(edges, NONE)
    for step, row in zip(steps.data, rows[at].data, strict=True):
        depth = (requests.marks if step == _GIVES_REPLY else prompts).item(row)
        if step == _ASKS:
            depths[row], givers[row] = cache.find(edges.item(row), depth)
        elif requests.gives[row]:
            cache.give(edges.item(row), depth, row)
    return depths * STEP, givers


def find(read: Read) -> Reuse:
    requests = _Requests(*map(np.concatenate, zip(*map(_facts, read(_FACTS + _HASHED)), strict=True)))
    # A row of an earlier release has no hashes, so nothing says what it gave to the others of its input.
    known = requests.has_marks & ~np.isin(requests.input, np.unique(requests.input[requests.is_old]))
    order = _by_start(known, requests.start)
    replayed = partial(_replayed, requests, order, *_planted(read, requests))
    tokens, givers = replayed(requests.start)
    settled = replayed(requests.first)[0] if requests.has_cached.any() else tokens
    senders = _first_senders(requests, order)
    repeats = senders != NONE
    most = np.maximum(requests.isl - 1, 0)  # a server always computes the last token
    tokens = np.where(repeats, most, np.minimum(tokens, most))
    settled = np.minimum(settled, tokens)
    tokens[~(known & requests.is_whole)] = NONE
    givers[repeats] = senders[repeats]
    givers[tokens <= 0] = NONE
    return Reuse(tokens, givers, settled, repeats)


def previous_turns(read: Read) -> tuple[Ints, Ints] | None:
    """Return the chats in order of start, and for each row the one whose next turn it is. None if there is no turn.

    Where several earlier requests had the same messages, each gets its own next turn, the latest first.
    """
    if not any((np.diff(_words(rows["message_hashes"])[1]) > 1).any() for rows in read(["message_hashes"])):
        return None
    rows = pa.concat_tables(read(["message_hashes", "source", "start_ns", "clock_offset_ns"]))
    hashes, starts = _scoped(rows["message_hashes"], _inputs(rows))
    order = _by_start(np.diff(starts) > 0, whole(rows, "start_ns") + shifts(rows))
    previous = np.full(len(rows), NONE)
    waiting: defaultdict[int, list[int]] = defaultdict(list)
    for row in order.data:
        own = hashes[starts[row] : starts[row + 1]]
        for history in reversed(own[:-1]):
            if earlier := waiting.get(history):
                previous[row] = earlier.pop() if len(earlier) > 1 else earlier[0]
                break
        waiting[own[-1]].append(row)
    return order, previous
