"""How well the word-frequency score ranks correct samples above wrong ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.metrics import roc_curve

from geounlearn.eval_ext.anonact.tally import Tally
from geounlearn.eval_ext.intervals import bootstrap_interval


def _histograms(tallies: Sequence[Tally]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rising scores, and [questions, scores] counts of correct and of wrong samples."""
    levels = np.unique([score for tally in tallies for score, _, _ in tally.scores])
    counts = np.zeros((2, len(tallies), len(levels)))
    for row, tally in enumerate(tallies):
        scores, right, wrong = zip(*tally.scores, strict=True)
        counts[:, row, np.searchsorted(levels, scores)] = right, wrong
    return levels, counts[0], counts[1]


def _auc(wins: float, right: float, wrong: float) -> dict[str, Any]:
    if right and wrong:
        return {"auc": float(wins / (right * wrong))}
    return {"auc": None, "reason": "every sample is correct" if right else "no sample is correct"}


def ranking(tallies: Sequence[Tally], seed: int) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The AUC of all samples together, with its interval and ROC curve, and the AUC of each question."""
    levels, right, wrong = _histograms(tallies)
    # wins[i, j]: the pairs of a correct sample of question i and a wrong one of j that are in the right
    # order, ties counting half. Any resample's AUC is then a quadratic form.
    wins = right @ (wrong.cumsum(1) - wrong / 2).T
    rights, wrongs, count = right.sum(1), wrong.sum(1), len(tallies)

    def resampled(indices: np.ndarray) -> np.ndarray:
        weights = np.apply_along_axis(np.bincount, -1, indices, minlength=count).astype(float)
        with np.errstate(invalid="ignore"):
            return ((weights @ wins) * weights).sum(-1) / ((weights @ rights) * (weights @ wrongs))

    pooled = _auc(wins.sum(), rights.sum(), wrongs.sum())
    if pooled["auc"] is not None:
        labels, weights = np.repeat([1, 0], len(levels)), np.concatenate([right.sum(0), wrong.sum(0)])
        false, true, _ = roc_curve(labels, np.tile(levels, 2), sample_weight=weights)
        pooled["interval"] = bootstrap_interval(resampled, count, seed) if count > 1 else None
        pooled["roc"] = {"false_positive_rate": false.tolist(), "true_positive_rate": true.tolist()}
    return pooled, [_auc(wins[i, i], rights[i], wrongs[i]) for i in range(count)]
