"""One choice's TPOT. Its tokens and its span always belong to the same chunks.

A chunk with no text may hold a token that has none, a token whose text comes later, or nothing. So the client's figure
is taken over the chunks with text wherever that is sound, and the server's over all that its count needs.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence

import msgspec

from aggregator.figures.formulas import REASONING_MARKERS, later_tokens, tpot_ms
from aggregator.model.codes import Code
from aggregator.model.record import elapsed_ms

# An empty chunk that comes this many chunk gaps before the next one was sent while the prompt was still being read.
_EARLY = 4
_UNSEEN = 0.25  # of the server's count; two tokenizers differ by less


class Seen(msgspec.Struct, gc=False):
    """What came of one choice."""

    times: Sequence[int]  # of the chunks with text
    server: float | None  # the server's count of the tokens in these chunks
    silent_tokens: list[int]  # the times of chunks that have no text, and are known to hold a token
    empty_chunks: list[int]  # and of those that may hold one
    ended_ns: int | None  # when the model ended the reply itself, with a token that has no text
    pieces: int = 0  # of text, since a chunk may have several
    first_pieces: int = 0
    tokens: int | None = None  # in the text, if it can be counted
    first_tokens: int | None = None


class Tpot(msgspec.Struct, gc=False):
    ms: float = math.nan
    exact: bool = True
    code: Code | None = None


class Tpots(msgspec.Struct, gc=False):
    client: Tpot
    server: Tpot
    textless_ns: list[int]  # the times of the output chunks that have no text


def over(times: Sequence[int], tokens: float, first_tokens: float | None) -> float:
    """The span of every row's TPOT: from the first of the chunks that hold these tokens to the last of them."""
    return tpot_ms(elapsed_ms(times[0], times[-1]), later_tokens(tokens, first_tokens, 1)) if times else math.nan


def by_ids(ids: dict[int, int]) -> Tpot:
    times = sorted(ids)
    return Tpot(over(times, sum(ids.values()), ids[times[0]]))


def by_pieces(seen: Seen) -> float:
    return over(seen.times, seen.pieces, seen.first_pieces)


def is_unseen(spare: float, server: float) -> bool:
    """Tell whether this many of the server's tokens, which are in no chunk, are too many to be markers or drift."""
    return spare > REASONING_MARKERS + _UNSEEN * server


def of_choice(seen: Seen, has_stop: bool, ignores_eos: bool) -> Tpots:
    """`has_stop` and `ignores_eos` say that the request has a stop string, and that it has `ignore_eos`."""
    server = seen.server
    # A piece has a token at least, unless the server too counts fewer.
    known = max(seen.tokens or 0, seen.pieces)
    if seen.tokens is not None and server is not None and server < seen.pieces:
        known = seen.tokens
    last = max([*seen.times[-1:], *seen.silent_tokens[-1:], *seen.empty_chunks[-1:]], default=0)
    if server is not None and server > known and seen.ended_ns is not None and seen.ended_ns > last:
        server -= 1  # the end-of-sequence token, which came after all these chunks
    spare = 0 if server is None else server - known  # the tokens that are in no text
    client = _of_text(seen)
    if not (seen.silent_tokens or seen.empty_chunks):
        return Tpots(client, _of_server(seen, seen.times, server, spare), [])

    times = list(seen.times)
    silent = sorted(set(seen.silent_tokens).difference(times))
    empty = _timely(sorted(set(seen.empty_chunks).difference(times, silent)), times)
    start, stop = (times[0], times[-1]) if times else (last + 1, last + 1)
    before = sum(time < start for time in empty + silent)
    between = sum(start < time < stop for time in empty + silent)
    # A server holds text back while it may be the start of a stop string.
    held_back = has_stop and before > 0 and seen.pieces + before <= max(known, server or 0) + 1
    empty_are_tokens = spare >= max(len(empty), 1)
    unclear = bool(empty) and not (empty_are_tokens or held_back) and spare > max(2, 0.03 * known)
    textless = sorted(silent + [time for time in empty if empty_are_tokens or (held_back and time < stop)])
    every = sorted(times + textless)
    pieces = seen.pieces + len(textless)
    if every and every[0] < start:  # the first chunk's tokens are known only if every chunk has one
        total = max(known if server is None else server, pieces)
        sure = total <= pieces + 1 and (server is not None or pieces <= known + 1)
        whole = Tpot(over(every, total, 1)) if sure else _unclear(over(every, total, total / pieces))
    else:
        whole = _of_server(seen, every, server, 0 if empty_are_tokens else spare)
    if unclear:
        whole = _unclear(whole.ms)

    may_be_tokens = server is None and (ignores_eos or seen.pieces + between > known + 1)
    if held_back or (between and empty_are_tokens) or (len(times) < 2 and every[:1] != times[:1]):
        client = Tpot(whole.ms, whole.exact, whole.code or (None if server is None else Code.EMPTY_CHUNKS))
    elif between and (unclear or may_be_tokens):
        with_them = over(times, max(known, seen.pieces + between), seen.first_tokens)
        client = _unclear(with_them if ignores_eos or silent else client.ms)
    return Tpots(client, Tpot() if server is None else whole, textless)


def _unclear(ms: float) -> Tpot:
    return Tpot(ms, False, Code.UNCLEAR_CHUNKS)


def _of_text(seen: Seen) -> Tpot:
    if seen.tokens is None:
        return Tpot()
    server_agrees = seen.server is not None and 2 * seen.server < seen.pieces + 2
    if 2 * seen.tokens < seen.pieces and not server_agrees:
        return Tpot(by_pieces(seen), False, Code.MERGED_TOKENS)
    return Tpot(over(seen.times, seen.tokens, seen.first_tokens))


def _of_server(seen: Seen, times: Sequence[int], server: float | None, spare: float) -> Tpot:
    if server is None:
        return Tpot()
    ms = over(times, server, seen.first_tokens)
    if seen.tokens is not None and is_unseen(spare, server):
        return Tpot(ms, False, Code.UNSENT_TOKENS)
    return Tpot(ms, seen.first_tokens is not None)


def _timely(empty: list[int], times: list[int]) -> list[int]:
    """Leave out the empty chunks that opened the stream long before the model's first token."""
    if len(times) < 2:
        return empty
    longest = _EARLY * (times[-1] - times[0]) / (len(times) - 1)
    following = times[0]
    at = bisect_left(empty, following)
    while at and following - empty[at - 1] <= longest:
        at -= 1
        following = empty[at]
    return empty[at:]


def mean(each: list[Tpot]) -> Tpot:
    """A reply's TPOT is the mean of its choices'."""
    found = [tpot for tpot in each if tpot.ms > 0]
    if not found:
        return Tpot()
    code = next((tpot.code for tpot in found if not tpot.exact), found[0].code)
    return Tpot(sum(tpot.ms for tpot in found) / len(found), all(tpot.exact for tpot in found), code)
