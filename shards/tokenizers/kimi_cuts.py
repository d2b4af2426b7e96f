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


def _cut_runs(text: str) -> list[str]:
    cuts = [0]
    sampled = (_RUN.match(text, at, at + _STRIDE) for at in range(0, len(text), _STRIDE))
    if any(run and len(run[0]) == _STRIDE for run in sampled):  # few texts have such a run, and the rest need no scan
        for run in _RUN.finditer(text):
            cuts += range(run.start() + RUN, run.end(), RUN)
    return [text[start:stop] for start, stop in pairwise([*cuts, len(text)])]
