"""The arithmetic of each figure, once. Rows, definitions, live figures and other tools' files all come here.

A function takes one request's numbers or NumPy columns of many. A value that does not exist is None or NaN going in,
and NaN coming out.
"""

import math
from typing import Any, TypeVar

import numpy as np

from aggregator.store.columns import Floats

N = TypeVar("N", float, Floats)
# Harmony, the longest, puts ten tokens around a reply's reasoning; Qwen puts four.
REASONING_MARKERS = 12


def _only(test: Any, value: Any) -> Any:
    if isinstance(test, np.ndarray):
        return np.where(test, value, np.nan)
    return value if test else math.nan


def first_of(value: Any, otherwise: Any) -> Any:
    """Return `value` where it exists."""
    if isinstance(value, np.ndarray):
        return np.where(np.isnan(value), otherwise, value)
    return otherwise if value is None else value


def per_token_ms(span_ms: N, tokens: N) -> N:
    """Every definition's TPOT. They differ in the span and the tokens that they give."""
    tpot: N = span_ms / _only(tokens >= 1, tokens)
    return tpot


def later_tokens(osl: N, first_chunk_tokens: N | None, choices: N | None) -> N:
    """The tokens after the first chunk. A first chunk that cannot be counted is taken as one token for each choice."""
    later: N = osl - first_of(first_chunk_tokens, first_of(choices, 1))
    return later


def tpot_ms(span_ms: N, later: N) -> N:
    """The default TPOT, from the time between the first and last chunks. A reply of one chunk has none."""
    return per_token_ms(_only(span_ms > 0, span_ms), later)


def sent_tokens(server_osl: N, reasoning_tokens: N | None, server_reasoning_tokens: N | None) -> N:
    """Reasoning that the server counted and never sent took no part of the time between chunks."""
    sent: N = server_osl - first_of(server_reasoning_tokens, 0) * (first_of(reasoning_tokens, 0) == 0)
    return sent


def is_all_sent(counted: Any, seen: Any) -> Any:
    """Tell whether the reasoning that came is all that the server counted, and not a summary."""
    return (seen > 0) & (counted - seen <= REASONING_MARKERS + 0.1 * counted)
