"""The arithmetic of each figure, once. Rows, definitions, live figures and other tools' files all come here.

A function takes one request's numbers or NumPy columns of many. A value that does not exist is None or NaN going in,
and NaN coming out.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
N = TypeVar("N", float, Floats)


def _only(test: Any, value: Any) -> Any:
    return np.where(test, value, np.nan) if isinstance(test, np.ndarray) else value if test else math.nan


def first_of(value: Any, otherwise: Any) -> Any:
    """Return `value` where it exists."""
    if isinstance(value, np.ndarray):
        return np.where(np.isnan(value), otherwise, value)
    return otherwise if value is None else value


def elapsed_ms(since_ns: Any, until_ns: Any) -> Any:
    """TTFT, E2E and every other latency. Times are integers, since a float loses a Unix time's last digits."""
    return (until_ns - since_ns) / 1e6


def per_token_ms(span_ms: N, tokens: N) -> N:
    """Every definition's TPOT. They differ in the span and the tokens that they give."""
    pace: N = span_ms / _only(tokens >= 1, tokens)
    return pace


def later_tokens(osl: N, first_chunk_tokens: N | None, choices: N | None) -> N:
    """The tokens after the first chunk. A first chunk that cannot be counted is taken as one token for each choice."""
    later: N = osl - first_of(first_chunk_tokens, first_of(choices, 1))
    return later


def tpot_ms(span_ms: N, later: N) -> N:
    """The default TPOT, from the time between the first and last chunks. A reply of one chunk has none."""
    pace: N = per_token_ms(_only(span_ms > 0, span_ms), later)
    return pace


def sent_tokens(server_osl: N, reasoning_tokens: N | None, server_reasoning_tokens: N | None) -> N:
    """Reasoning that the server counted and never sent took no part of the time between chunks."""
    sent: N = server_osl - first_of(server_reasoning_tokens, 0) * (first_of(reasoning_tokens, 0) == 0)
    return sent


def joint_span_ms(choices: Sequence[tuple[float, float]]) -> float:
    """From each choice's span and later tokens, return the span that gives a reply the mean of their TPOTs."""
    if len(choices) == 1:
        return choices[0][0]
    paces = [pace for span, later in choices if (pace := tpot_ms(span, later)) > 0]
    return sum(paces) / len(paces) * sum(later for _, later in choices) if paces else math.nan


def per_second(amount: float | None, window_ns: float | None) -> float | None:
    return amount / (window_ns / 1e9) if window_ns and amount is not None else None
