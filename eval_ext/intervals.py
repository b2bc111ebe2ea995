"""95% intervals over questions."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

TAIL = 0.025
RESAMPLES = 2000
_UNDEFINED = 1e30
"""Carries NaN through scipy, which would warn of it."""


class Interval(NamedTuple):
    low: float
    high: float


def proportion_interval(hits: int, trials: int) -> Interval:
    """Clopper and Pearson's. With no hit it still has an upper bound, about 3.7 / trials."""
    low = stats.beta.ppf(TAIL, hits, trials - hits + 1) if hits else 0.0
    high = stats.beta.isf(TAIL, hits + 1, trials - hits) if hits < trials else 1.0
    return Interval(float(low), float(high))


def bootstrap_interval(statistic: Callable[[np.ndarray], np.ndarray], count: int, seed: int = 0) -> Interval:
    """`statistic` maps resampled indices [..., count] to [...], NaN where it is undefined. Needs count > 1.

    Plain percentiles are too narrow on few questions, so they are moved out to those at which a normal
    mean would get Student's interval (the expanded percentile interval).
    """
    resampled = stats.bootstrap(
        (np.arange(count),),
        lambda indices, axis: np.nan_to_num(statistic(indices), nan=_UNDEFINED),
        n_resamples=RESAMPLES,
        batch=max(1, 1_000_000 // count),
        method="percentile",
        random_state=np.random.default_rng(seed),
    ).bootstrap_distribution
    tail = stats.norm.cdf(np.sqrt(count / (count - 1)) * stats.t.ppf(TAIL, count - 1))
    return Interval(*np.quantile(resampled[resampled < _UNDEFINED], [tail, 1 - tail]).tolist())


def mean_interval(values: Sequence[float], bounds: tuple[float, float] = (0, 1), seed: int = 0) -> Interval:
    """For the mean of one value per question, each within `bounds`.

    Resampling equal values gives a point. They get the exact bound instead: the share of questions that
    so many draws could have missed may lie anywhere within `bounds`.
    """
    sample = np.asarray(values, dtype=float)
    if np.ptp(sample) > 0:
        return bootstrap_interval(lambda indices: sample[indices].mean(-1), len(sample), seed)
    missed = proportion_interval(0, len(sample)).high
    return Interval(*(float(sample[0] + missed * (bound - sample[0])) for bound in bounds))
