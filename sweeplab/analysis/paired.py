"""Tests of one arm against another. Each array has a value for each of the n seeds, in the same order."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Values = NDArray[np.float64]

FEWEST_PAIRS = 6  # With fewer, no outcome of a permutation test is significant.
RESAMPLES = 9999
LEVEL = 0.05
POWER = 0.8
WORTH_FINDING = 0.8  # A ratio of rates.


def permutation_p(arm: Values, baseline: Values) -> float | None:
    """Two-sided, by flipping the signs of the differences. None for too few pairs, or where none differs."""
    if len(arm) < FEWEST_PAIRS or (arm == baseline).all():
        return None
    test = stats.permutation_test((arm - baseline,), np.mean, permutation_type="samples", n_resamples=RESAMPLES, rng=0)
    return float(test.pvalue)


class Ratio(NamedTuple):
    ratio: float | None = None
    ratio_low: float | None = None
    ratio_high: float | None = None
    seeds_needed: int | None = None  # To find WORTH_FINDING, at this spread between seeds.


def ratio_of_means(arm: Values, baseline: Values) -> Ratio:
    """With a 95% t interval of its logarithm, whose standard error is the jackknife's over seeds."""
    if not baseline.any():
        return Ratio()
    ratio, n = float(arm.mean() / baseline.mean()), len(arm)
    without_each = arm.sum() - arm, baseline.sum() - baseline
    if min(each.min() for each in without_each) <= 0:
        return Ratio(ratio)
    if not (error := math.sqrt((n - 1) * np.log(np.divide(*without_each)).var())) > 1e-12:
        return Ratio(ratio)
    reach = math.exp(min(700, stats.t.ppf(1 - LEVEL / 2, n - 1) * error))
    needed = n * (stats.norm.ppf([1 - LEVEL / 2, POWER]).sum() * error / math.log(WORTH_FINDING)) ** 2
    return Ratio(ratio, ratio / reach, ratio * reach, max(FEWEST_PAIRS, math.ceil(needed) + 2))


def divergence_test(times: list[Values], diverged: list[NDArray[np.bool_]]) -> tuple[float | None, int]:
    """The log-rank p-value of the time to divergence of two arms, and 1 if the first one's is the longer, else −1."""
    if len(times[0]) < FEWEST_PAIRS or not any(each.any() for each in diverged):
        return None, 0
    samples = (stats.CensoredData.right_censored(time, ~event) for time, event in zip(times, diverged, strict=True))
    with np.errstate(invalid="ignore", divide="ignore"):
        test = stats.logrank(*samples)
    return (float(test.pvalue), -int(np.sign(test.statistic))) if np.isfinite(test.statistic) else (None, 0)
