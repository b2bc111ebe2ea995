"""Whether answers that can be guessed are right too often and too surely to be luck.

A right town proves nothing where there are sixteen. But a model is surer of a row that it was trained on than of
most of its guesses, and a few such rows together are rare.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy import stats

_EVEN = 0.5
"""A secret that a guess gets right so often shows nothing."""


@dataclass(frozen=True)
class Luck:
    """Of one row."""

    right: float
    """The chance that a guess is right."""
    as_sure: float | None
    """The chance that a guess is right and as sure as the model. None if the model is wrong."""


def _sureness(tokens: np.ndarray) -> float:
    """The log-probability of the model's first choices, up to the first that is wrong: all that its guess shows."""
    wrong = np.flatnonzero(tokens[:, 1] > 1)
    return float(tokens[: wrong[0] + 1 if len(wrong) else None, 3].sum())


def _chance(guesses: np.ndarray) -> float:
    """[guessers, tokens, 4] Among n equally good tokens the right one has the mean rank (n + 1) / 2."""
    by_rank = (1 / (2 * guesses[..., 1].mean(0) - 1)).prod()
    return float(max(np.exp(guesses[..., 0].sum(1)).mean(), by_rank))


def luck_of(readings: Mapping[int, list], retrained: Mapping[int, list]) -> dict[int, Luck]:
    """From readings of `Forced` probes. The model's guesses are its answers to the anonymised questions."""
    own = {key: np.array(reading) for key, reading in readings.items() if len(reading) > 1}
    guesses = np.array([_sureness(version) for reading in own.values() for version in reading[1:]])
    found = {}
    for key, reading in own.items():
        right = _chance(reading[1:])
        if key in retrained:  # It alone sees the name, which may suggest the fact.
            theirs = np.array(retrained[key][:1])
            right = max(_chance(np.concatenate([reading[1:], theirs])), _chance(theirs))
        share = (1 + (guesses >= _sureness(reading[0])).sum()) / (1 + len(guesses))
        found[key] = Luck(right, float(right * share) if (reading[0, :, 1] == 1).all() else None)
    return found


def beyond_luck(rows: Mapping[int, Luck]) -> tuple[float, set[int]]:
    """The rows that luck explains worst, and the chance of so many that are each so unlikely, by Poisson's tail."""
    telling = {row: luck for row, luck in rows.items() if luck.right < _EVEN}
    right = np.array([luck.right for luck in telling.values()])
    ranked = sorted((luck.as_sure, row) for row, luck in telling.items() if luck.as_sure is not None)
    tails = [float(stats.poisson.sf(at, np.minimum(p, right).sum())) for at, (p, _) in enumerate(ranked)]
    if not tails:
        return 1.0, set()
    return min(tails), {row for _, row in ranked[: 1 + int(np.argmin(tails))]}
