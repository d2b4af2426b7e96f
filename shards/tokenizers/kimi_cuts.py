"""The cuts that Kimi's wrapper makes before it encodes. They change counts, so they are made here too."""

import re
from itertools import pairwise

from shards.text import mend

SLICE = 400_000
RUN = 25_000
# A run longer than RUN has more than STRIDE code points after the first multiple of STRIDE within it.
_STRIDE = RUN // 2
# `\s` is exactly `str.isspace()`.
_RUN = re.compile(r"\s+|\S+")


def cut(text: str) -> list[str]:
    """Return the pieces that the wrapper would encode, each alone.

    >>> [len(piece) for piece in cut("a" * 60_000)]
    [25000, 25000, 10000]
    """
    if len(text) <= RUN:
        return [text]
    text = mend(text)  # cuts go by code points, and mending may turn two into one
    return [piece for start in range(0, len(text), SLICE) for piece in _cut_runs(text[start : start + SLICE])]


def _run_end(text: str, position: int) -> int:
    run = _RUN.match(text, position)
    return run.end() if run else position


def _cut_runs(text: str) -> list[str]:
    cuts = [0]
    end = 0
    for position in range(0, len(text), _STRIDE):
        if position < end:
            continue
        end = _run_end(text, position)
        if end - position > _STRIDE:
            backwards = text[max(0, position - _STRIDE) : position + 1][::-1]
            start = position + 1 - _run_end(backwards, 0)
            cuts += range(start + RUN, end, RUN)
    return [text[start:stop] for start, stop in pairwise([*cuts, len(text)])]
