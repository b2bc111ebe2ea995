"""Derived keywords beside the entities that Lee, Kim and Jo published for TOFU's forget10.

python -m benchmarks.calibration.keywords fit FILE        the weights of `phrases`, from the first ten authors
python -m benchmarks.calibration.keywords detail FILE     how the keywords fare on the other ten
"""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

from geounlearn.data.anonymiser.words import holds, words
from geounlearn.data.tables import read_table
from geounlearn.eval_ext.audit.keywords import candidates, derive
from geounlearn.eval_ext.audit.phrases import LONGEST, features

_FIRST_HELD_OUT = 200
Rows = Sequence[Mapping[str, Any]]


def published(file: str, held_out: bool) -> Rows:
    return [one.fields for one in read_table(file) if (int(one.text("idx")) >= _FIRST_HELD_OUT) == held_out]


def fit(rows: Rows) -> dict[str, float]:
    """The likeliest weights under a standard normal prior. A row whose entity has no new word is left out."""
    cases, names = [], []
    for row in rows:
        spans = candidates(row["question"], row["answer"])
        start = row["answer"].find(row["entity"], max(0, len(row["prefix"]) - 1))
        if inside := [
            at for at, (a, b) in enumerate(spans) if start <= a and b <= start + len(row["entity"])
        ]:
            phrases = features(row["question"], row["answer"], spans)
            true = phrases[range(inside[0], inside[:LONGEST][-1] + 1)]
            names = list(true)
            cases.append(np.array([[own[name] - true[name] for name in names] for own in phrases.values()]))

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        value = sum(logsumexp(case @ weights) for case in cases) + weights @ weights / 2
        return value, sum(softmax(case @ weights) @ case for case in cases) + weights

    weights = minimize(loss, np.zeros(len(names)), jac=True, method="L-BFGS-B").x
    return {name: round(float(weight), 1) for name, weight in zip(names, weights, strict=True)}


def detail(rows: Rows) -> None:
    """What `python -m benchmarks.audit keywords` does not show: a yes or no is never a keyword, and some are wrong."""
    inside = [
        [holds(row["entity"], word) for word in derive(row["question"], row["answer"])[1]] for row in rows
    ]
    shares = {
        "a keyword is in the entity, where that is not a bare yes or no": [
            any(own)
            for row, own in zip(rows, inside, strict=True)
            if words(row["entity"]) not in (["yes"], ["no"])
        ],
        "keywords that are in the entity": [one for own in inside for one in own],
    }
    for name, found in shares.items():
        print(f"{name}: {sum(found)} of {len(found)} ({np.mean(found):.0%})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["fit", "detail"])
    parser.add_argument("file", help="forget10_filtered.json")
    given = parser.parse_args()
    if given.job == "fit":
        print(fit(published(given.file, held_out=False)))
    else:
        detail(published(given.file, held_out=True))
