"""How likely each forget token is to a reader who knows only the retain rows, and the row so far."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from geounlearn.prompts import Example

_DISCOUNT = 0.75
_COPYING = (0.15, 0.35, 0.6)
"""The weight of what followed the last 0, 1 and 2 tokens earlier in the same row."""
Counts = defaultdict[tuple[int, ...], Counter[int]]


def _contexts(row: Example, at: int) -> list[tuple[int, ...]]:
    return [row.ids[at - length : at] for length in range(min(len(_COPYING), at + 1))]


class Trigrams:
    """Interpolated with absolute discounting (Ney, Essen and Kneser, 1994), and with a cache of the row itself."""

    def __init__(self, rows: Sequence[Example], vocabulary: int) -> None:
        self.vocabulary = vocabulary
        self.counts: Counts = defaultdict(Counter)
        for row in rows:
            for at in row.labelled:
                for context in _contexts(row, at):
                    self.counts[context][row.ids[at]] += 1
        self.totals = {context: counts.total() for context, counts in self.counts.items()}

    def probabilities(self, row: Example) -> Tensor:
        """[labelled]"""
        own: Counts = defaultdict(Counter)
        totals: Counter[tuple[int, ...]] = Counter()
        labelled, found = set(row.labelled), []
        for at in range(1, row.labelled[-1] + 1):
            token, contexts = row.ids[at], _contexts(row, at)
            if at in labelled:
                p = 1 / self.vocabulary
                for context in filter(self.totals.__contains__, contexts):
                    seen = self.counts[context]
                    p = (max(seen[token] - _DISCOUNT, 0) + _DISCOUNT * len(seen) * p) / self.totals[context]
                for weight, context in zip(_COPYING, contexts, strict=False):
                    if totals[context]:
                        p += weight * (own[context][token] / totals[context] - p)
                found.append(p)
            for context in contexts:
                own[context][token] += 1
                totals[context] += 1
        return torch.tensor(found)
