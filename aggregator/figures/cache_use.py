"""What the server's cached tokens say of its prefix cache, beside what it could have reused."""

from typing import Literal

import msgspec
import numpy as np
import pyarrow as pa

from aggregator.figures.metrics import prompt_tokens
from aggregator.store.columns import Floats, is_ok, numbers
from aggregator.store.reuse import Small
from shards.engines.prints import STEP

Verdict = Literal["works", "missed", "warm"]

# Any earlier traffic leaves a template's opening in the cache, where the run's first request finds it.
_OPENING = 128
_LARGEST_BLOCK = 600  # tokens that a server caches as one; some hybrid models' are over 500
_MATTERS = 0.1  # of the prompts' tokens
_LOST = 0.25  # of what the server should have reused


class Finding(msgspec.Struct):
    verdict: Verdict | None  # None if nothing can be told
    tokens: Floats  # for each request, those that it reused too many or too few


def judge(rows: pa.Table, settled: Small) -> Finding:
    """`settled` is what each request could reuse of prompts that the server had finished reading."""
    cached = numbers(rows, "cached_tokens")
    reusable = numbers(rows, "reusable_tokens")
    known = is_ok(rows) & (cached >= 0) & (reusable >= 0)
    if not known.any():
        return Finding(None, np.empty(0))
    prompt = prompt_tokens(rows)
    enough = _MATTERS * prompt[known].sum()
    added = np.maximum(prompt - numbers(rows, "stored_isl"), 0)  # the server's own system prompt, if it has one
    # This is summed with its sign, since requests that start together may reach the server in any order.
    extra = np.where(known, cached - reusable - added - STEP, 0)
    if extra.sum() - min(extra.max(), _OPENING) > enough:
        return Finding("warm", extra)
    block = cached[known & (cached > 0)].min(initial=_LARGEST_BLOCK)
    expected = settled // block * block * known
    lost = np.fmax(expected - cached, 0) * known
    if lost.sum() > max(_LOST * expected.sum(), enough):
        return Finding("missed", lost)
    # A server that reused nothing may have no cache, or blocks that are longer than what these prompts share.
    return Finding("works" if cached[known].any() or reusable[known].sum() <= enough else None, lost)
