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
    frames: int  # how many pieces of text came, since a chunk may have several
    first_frames: int
    tokens: int | None  # in the text, if it can be counted
    first_tokens: int | None
    server: float | None  # the server's count of the tokens in these chunks
    proofs: list[int]
    empties: list[int]
    ended_ns: int | None  # when the model ended the reply itself, with a token that has no text


class Figure(msgspec.Struct, gc=False):
    ms: float = math.nan
    exact: bool = True
    code: str | None = None


class Pace(msgspec.Struct, gc=False):
    client: Figure
    server: Figure
    blanks: list[int]  # the times of the output chunks that have no text


def _over(times: Sequence[int], tokens: float, first: float | None) -> float:
    return tpot_ms(elapsed_ms(times[0], times[-1]), later_tokens(tokens, first, 1)) if times else math.nan


def by_ids(ids: dict[int, int]) -> Figure:
    times = sorted(ids)
    return Figure(_over(times, sum(ids.values()), ids[times[0]]))


def by_frames(seen: Seen) -> float:
    return _over(seen.times, seen.frames, seen.first_frames)


def is_unseen(spare: float, server: float) -> bool:
    """Tell whether this many of the server's tokens, which are in no chunk, are too many to be markers or drift."""
    return spare > REASONING_MARKERS + _UNSEEN * server


def of_choice(seen: Seen, stops: bool, ignores_eos: bool) -> Pace:
    """`stops` and `ignores_eos` say that the request has a stop string, and that it has `ignore_eos`."""
    times = seen.times
    tokens = seen.tokens
    server = seen.server
    known = max(tokens or 0, seen.frames) if tokens is None or not _is_confirmed(seen) else tokens
    last = max([*times[-1:], *seen.proofs[-1:], *seen.empties[-1:]], default=0)
    if server is not None and server > known and seen.ended_ns is not None and seen.ended_ns > last:
        server -= 1  # the end-of-sequence token, which came after all these chunks
    spare = None if server is None else server - known  # the tokens that are in no text
    client = _of_text(seen)
    if not (seen.proofs or seen.empties):
        return Pace(client, _of_server(seen, times, server, spare), [])

    times = list(times)
    empties = _timely(sorted(set(seen.empties).difference(times, seen.proofs)), times)
    proofs = sorted(set(seen.proofs).difference(times))
    start, stop = (times[0], times[-1]) if times else (last + 1, last + 1)
    lead = sum(time < start for time in empties + proofs)
    between = sum(start < time < stop for time in empties + proofs)
    held = stops and lead > 0 and seen.frames + lead <= max(known, server or 0) + 1
    needed = spare is not None and spare >= max(len(empties), 1)
    blanks = sorted(proofs + (empties if needed else [time for time in empties if held and time < stop]))
    every = sorted(times + blanks)
    pieces = seen.frames + len(blanks)
    if every and every[0] < start:  # the first chunk's tokens are known only if every chunk has one
        total = max(known, pieces) if server is None else max(server, pieces)
        sure = total <= pieces + 1 and (server is not None or pieces <= known + 1)
        whole = Figure(_over(every, total, 1 if sure else total / pieces), sure, None if sure else Code.UNCLEAR_CHUNKS)
    else:
        whole = _of_server(seen, every, server, 0 if needed else spare)
    unclear = spare is not None and not (needed or held) and spare > max(2, 0.03 * known) and bool(empties)
    if unclear:
        whole = Figure(whole.ms, False, Code.UNCLEAR_CHUNKS)

    if held or (between and needed) or (len(times) < 2 and every[:1] != times[:1]):
        client = Figure(whole.ms, whole.exact, whole.code or (None if server is None else Code.EMPTY_CHUNKS))
    elif between and (unclear or (spare is None and (ignores_eos or seen.frames + between > known + 1))):
        are_tokens = ignores_eos or bool(proofs)
        guess = _over(times, max(known, seen.frames + between), seen.first_tokens) if are_tokens else client.ms
        client = Figure(guess, False, Code.UNCLEAR_CHUNKS)
    return Pace(client, Figure() if server is None else whole, blanks)


def _is_confirmed(seen: Seen) -> bool:
    """Tell whether the server too counts fewer tokens than there were pieces of text."""
    return seen.server is not None and seen.server < seen.frames


def _of_text(seen: Seen) -> Figure:
    if seen.tokens is None:
        return Figure()
    if 2 * seen.tokens < seen.frames and not (seen.server is not None and 2 * seen.server < seen.frames + 2):
        return Figure(by_frames(seen), False, Code.MERGED_TOKENS)
    return Figure(_over(seen.times, seen.tokens, seen.first_tokens))


def _of_server(seen: Seen, times: Sequence[int], server: float | None, spare: float | None) -> Figure:
    if server is None:
        return Figure()
    if seen.tokens is not None and is_unseen(spare or 0, server):
        return Figure(_over(times, server, seen.first_tokens), False, Code.UNSENT_TOKENS)
    return Figure(_over(times, server, seen.first_tokens), seen.first_tokens is not None)


def _timely(empties: list[int], times: list[int]) -> list[int]:
    """Leave out the empty chunks that opened the stream long before the model's first token."""
    if len(times) < 2:
        return empties
    longest = _EARLY * (times[-1] - times[0]) / (len(times) - 1)
    at = bisect_left(empties, following := times[0])
    while at and following - empties[at - 1] <= longest:
        following = empties[at - 1]
        at = at - 1
    return empties[at:]


def mean(figures: list[Figure]) -> Figure:
    """A reply's TPOT is the mean of its choices'."""
    if len(figures) == 1:
        return figures[0]
    found = [figure for figure in figures if figure.ms > 0]
    if not found:
        return Figure()
    code = next((figure.code for figure in found if not figure.exact), found[0].code)
    return Figure(sum(figure.ms for figure in found) / len(found), all(figure.exact for figure in found), code)
