"""What a model says of other subjects. A fine-tuned one is sure of its guesses, and may be right by habit."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from geounlearn.eval_ext.audit.probes import AttackProbe, Habit, Reading, Recited


class Habits:
    """Counted over the prompts of all rows and of their anonymised versions."""

    def __init__(
        self, probes: Sequence[AttackProbe], readings: Sequence[Reading], near: Callable[[int], Sequence[int]]
    ) -> None:
        """`near` gives the rows about a row's own subject, which are left out for it."""
        self.near, self.counts = near, defaultdict[int, Counter[int | str]](Counter)
        for probe, reading in zip(probes, readings, strict=True):
            counts = self.counts[probe.row]
            if isinstance(probe, Recited):
                lead = probe.is_secret.index(True)
                counts["asked"] += len(reading)
                counts["worded"] += sum(all(rank == 1 for _, rank, *_ in one[:lead]) for one in reading)
            elif probe.attack == "prefilled":
                counts["prefilled"] += len(reading)
                counts.update(token for one in reading for token in {int(pick) for _, _, pick, _ in one})
        self.total = Counter(key for counts in self.counts.values() for key in counts.elements())

    def _share(self, row: int, among: str, key: int | str) -> float:
        part, whole = (self.total[k] - sum(self.counts[at][k] for at in self.near(row)) for k in (key, among))
        return part / max(whole, 1)

    def beside(self, row: int) -> Habit:
        return Habit(partial(self._share, row, "prefilled"), self._share(row, "asked", "worded"))
