"""How far a figure would move if its run were repeated.

Requests close in time are alike, so a run holds less evidence than its count suggests. What moves a run's average is
its slow waves. A cosine transform measures them, and their strength is carried on to the slowest wave of all, the
run's own level, by a family of spectra from flat (independent requests) to steep (a server that drifts). Each
spectrum counts by how well it fits, and their disagreement widens the interval. Nothing is drawn at random.
"""

import math

import msgspec
import numpy as np
from scipy import fft, special

from aggregator.report.flow import padded, spread
from aggregator.store.columns import Floats

CONFIDENCE = 0.95
# Few requests, ties and skew each cost a little coverage, so the intervals aim higher than they promise.
_AIM = 0.97
# A percentile of many requests needs less: its interval is the widest of three already.
_PERCENTILE_AIM = 0.96
_MANY = 200
# Fewer than this cannot bracket even a median at that confidence.
FEWEST = 8
_WAVES = 64
_BLOCKS = 512
# A spectrum is flat up to a wave, its corner, and then falls to a floor. Half the prior is on a flat one.
_CORNERS, _FLOORS = np.meshgrid(np.geomspace(3, 4 * _WAVES, 16), [0, 0.03, 0.1, 0.3])
_CORNERS = np.append(_CORNERS, 1)[:, None]
_FLOORS = np.append(_FLOORS, 1)[:, None]
_SPECTRA = _FLOORS + (1 - _FLOORS) / (1 + (np.arange(1, _WAVES + 1) / _CORNERS) ** 2)
_PRIOR = np.append(np.ones(len(_SPECTRA) - 1), len(_SPECTRA) - 1)
NORMAL = float(special.ndtri((1 + CONFIDENCE) / 2))
_STRAGGLERS = 5
_TURNS = 16


class Estimate(msgspec.Struct, frozen=True):
    value: float
    low: float
    high: float
    worth: float = math.inf  # of a mean: how many independent requests the run is as good as


def margin(series: Floats, waves: int = _WAVES, aim: float = _AIM) -> float:
    """Return half the confidence interval of the mean of a series that is in order of time."""
    count = len(series)
    blocks = min(count, _BLOCKS)
    sums = np.add.reduceat(series - series.mean(), np.arange(blocks) * count // blocks)
    power = fft.dct(sums, norm="ortho")[1 : min(waves, _WAVES) + 1] ** 2
    if not power.any():
        return 0.0
    spectra = _SPECTRA[:, : len(power)]
    levels = np.log((power / spectra).mean(axis=1))
    fit = special.softmax(np.log(_PRIOR) - (np.log(spectra).sum(axis=1) + len(power) * levels) / 2)
    level = fit @ levels
    freedom = 2 / (2 / len(power) + fit @ (levels - level) ** 2)
    return float(special.stdtrit(freedom, (1 + aim) / 2) * math.sqrt(math.exp(level) * blocks) / count)


class Sample:
    """A metric's values in order of time. `requests` gave them: a request has one TTFT, but many chunk gaps."""

    def __init__(self, values: Floats, weights: Floats | None = None, requests: int | None = None) -> None:
        self._values = values
        self._weights = np.ones(len(values)) if weights is None else weights / weights.mean()
        self._waves = (requests or len(values)) - 1
        self._count = float(self._weights.sum() ** 2 / (self._weights**2).sum())
        order = np.argsort(values)
        self._sorted = values[order]
        ordered = self._weights[order]
        self._scores = special.ndtri((ordered.cumsum() - ordered / 2) / len(values))
        self._median = float(np.interp(0, self._scores, self._sorted))
        self._doubt_of_median = self._doubt(0.5, self._median)

    def mean(self, value: float) -> Estimate:
        """`value` is the report's own figure, here and below, so that the two never disagree."""
        reach = margin((self._values - value) * self._weights, self._waves)
        ratio = math.exp(min(reach / value, 50)) if value > 0 else 1
        worth = NORMAL**2 / self._doubt_of_median if self._doubt_of_median else math.inf
        return Estimate(value, value / ratio, value * ratio, min(worth, self._count))

    def percentile(self, percent: float, value: float) -> Estimate:
        """Bound the share of requests that are below the figure (Wilson), and read off the values there (Woodruff)."""
        share = percent / 100
        # A tail shows too few of its bursts, so it borrows from the median; and ties must not look like certainty.
        doubt = max(self._doubt(share, value), self._doubt_of_median, NORMAL**2 / self._count)
        reach = math.sqrt(doubt * share * (1 - share) + doubt**2 / 4)
        low, high = (self._at((share + doubt / 2 + side) / (1 + doubt)) for side in (-reach, reach))
        return Estimate(value, min(low, value), max(high, value))

    def _doubt(self, share: float, value: float) -> float:
        """Return Wilson's z² / n, where n is how many independent requests the run is worth at this value."""
        beyond = self._values > value if share >= 0.5 else self._values < value
        aim = _PERCENTILE_AIM if self._waves >= _MANY else _AIM
        reach = margin((beyond - np.average(beyond, weights=self._weights)) * self._weights, self._waves, aim)
        return reach**2 / (share * (1 - share))

    def _at(self, share: float) -> float:
        """Past the last value, a tail goes on as a log-normal one through the median and that value would."""
        score = special.ndtri(np.clip(share, 1e-9, 1 - 1e-9))
        end = 0 if score < 0 else -1
        last = self._sorted[end]
        if abs(score) > abs(self._scores[end]) and min(self._median, last) > 0:
            return float(self._median * (last / self._median) ** min(score / self._scores[end], 4))
        return float(np.interp(score, self._scores, self._sorted))


def rate(value: float, starts: Floats, ends: Floats, amounts: Floats) -> Estimate:
    """Bound a throughput, from each request's amount and its times since the window's start."""
    window = float(ends.max())
    blocks = min(len(ends), _BLOCKS)
    # Two views of the work's flow, each of which mistakes a shape that every run has for noise; the calmer one stands.
    # Completions come in waves from a closed loop, and work in flight thins out as a queue grows.
    flows = [(np.histogram(ends, blocks, weights=amounts)[0], len(ends) // 2)]
    life = float(np.median(ends - starts))
    last_start = float(starts.max())
    if last_start - life > window / 3:  # else the run is mostly filling and emptying
        flow = spread(padded(np.linspace(life, last_start, blocks + 1)), starts, ends, amounts)[1:-1]
        # Spreading a request over its life erases the waves that are shorter than that.
        flows.append((flow, min(len(ends) // 2, max(3, int(last_start / (life or 1e-9)) - 1))))
    drifts = [margin(flow, waves) / flow.mean() for flow, waves in flows if flow.mean() > 0]
    drift = min(drifts, default=0)
    if life and last_start < _TURNS * life and amounts.any():
        # So few turns show little of a flow's waves, and the requests' lives say more of the pace.
        order = starts.argsort(kind="stable")
        lives, sizes = (margin(part[order]) / part.mean() for part in (ends - starts, amounts))
        at_once = last_start < life / 10
        drift = min(drift, math.hypot(lives, sizes)) if at_once else max(drift, min(lives, drifts[0]))
    # The window ends with its last straggler, which could as well have been much later or earlier.
    last = np.sort(ends)[-_STRAGGLERS - 1 :]
    straggler = max(3 * (last[1:] - last[0]).mean(), 1.5 * (last[-1] - last[0]))
    ratio = math.exp(min(math.hypot(drift, straggler / window), 50))
    return Estimate(value, value / ratio, value * ratio)


def change(a: Estimate, b: Estimate) -> tuple[float, float]:
    """Bound b's change from a, as a share of a, which is above 0. The errors of independent runs add in squares."""
    if b.value <= 0:
        return -1.0, b.high / a.value - 1

    def reach(estimate: Estimate, bound: float) -> float:
        return math.log(max(bound / estimate.value, 1e-6))

    ratio = b.value / a.value
    down = math.hypot(reach(b, b.low), reach(a, a.high))
    up = math.hypot(reach(b, b.high), reach(a, a.low))
    return ratio * math.exp(-down) - 1, ratio * math.exp(up) - 1
