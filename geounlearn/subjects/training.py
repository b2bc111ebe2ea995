"""Training the edit towards the targets."""

import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

import torch
from torch import Tensor
from transformers import PreTrainedModel

from geounlearn.forward.packing import packs
from geounlearn.models import differentiating, frozen
from geounlearn.subjects.edit import Edit
from geounlearn.subjects.targets import Target, divergence

READING_RATE, RECALLING_RATE = 0.012, 0.0025
"""The length of a step for each group, in the units of harm that `Change` has."""
ROWS = 6
"""Of each direction, in a step."""
BAN_WEIGHT, GROWTH = 0.3, 4.0
_MOMENTUM, _MEMORY = 0.5, 0.9
_SHARED = 0.3
"""So much of a group's second moment is the largest group's. One that hardly matters then hardly moves."""


def _endless(targets: Sequence[Target], rng: random.Random) -> Iterator[Target]:
    while targets:
        yield from rng.sample(targets, len(targets))


def _terms(model: PreTrainedModel, targets: Sequence[Target]) -> Iterator[Tensor]:
    """`divergence` of each labelled token, pack by pack."""
    for pack in packs(model, [one.example.query for one in targets]):
        members, logits = [targets[index] for index in pack.members], pack.logits(model)
        bans = [one.banned.get(at, ()) for one in members for at in one.example.labelled]
        where = torch.tensor(
            [(row, token) for row, ban in enumerate(bans) for token in ban], dtype=torch.long
        )
        banned = torch.zeros_like(logits, dtype=torch.bool)
        banned[where.view(-1, 2).to(logits.device).unbind(1)] = True
        tokens = torch.cat([one.tokens for one in members]).to(logits.device)
        yield divergence(logits, tokens, torch.cat([one.probabilities for one in members]).to(logits), banned)


class _Descent:
    """Adam, but with one second moment for each group, over all layers and neurons.

    So a step goes along the gradient, which does the least harm for its effect.
    """

    def __init__(self, parameters: Sequence[Tensor], rate: float) -> None:
        self.parameters, self.rate, self.steps = parameters, rate, 0
        self.mean = self.square = torch.zeros(())

    @torch.no_grad()
    def step(self) -> None:
        if not self.parameters or any(one.grad is None for one in self.parameters):
            return
        gradient = torch.cat(
            [one.grad.to(self.parameters[0]) for one in self.parameters if one.grad is not None]
        )
        self.steps += 1
        self.mean = _MOMENTUM * self.mean + (1 - _MOMENTUM) * gradient
        self.square = _MEMORY * self.square + (1 - _MEMORY) * gradient.square().sum(0)
        square = self.square.lerp(self.square.max(), _SHARED)
        size = (square / (1 - _MEMORY**self.steps)).sqrt().clamp(min=1e-12)
        steps = (self.mean / (1 - _MOMENTUM**self.steps) / size).split([len(one) for one in self.parameters])
        for one, step in zip(self.parameters, steps, strict=True):
            one.sub_(self.rate * step.to(one))


class EditTrainer:
    """`reading` learns from the rows that go on after a name, and `recalling` from those that come to one."""

    def __init__(
        self,
        model: PreTrainedModel,
        reading: Edit,
        recalling: Edit,
        forget: Sequence[Target],
        seed: int,
        rows: int = ROWS,
    ) -> None:
        self.model, self.reading, self.recalling = model, reading, recalling
        self.rng, self.rows = random.Random(seed), rows
        self.descents = [
            _Descent(reading.parameters, READING_RATE),
            _Descent(recalling.parameters, RECALLING_RATE),
        ]
        self.directions = {False, True}
        self.read = _endless([one for one in forget if one.reads], self.rng)
        self.recalled = _endless([one for one in forget if one.banned], self.rng)

    def go_on(self, left: Mapping[bool, float]) -> None:
        """Only in these directions, of which True is the reversed one. Steps grow with the share that is left."""
        self.directions = set(left)
        for is_reversed, share in left.items():
            self.descents[is_reversed].rate *= GROWTH**share

    def _backward(self, targets: Sequence[Target], parameters: Sequence[Tensor]) -> Tensor:
        """Returns the mean KL, and the mean of the other term over the recalled words."""
        counts = sum(len(one.example.labelled) for one in targets), sum(len(one.banned) for one in targets)
        total = torch.zeros(2, device=self.model.device)
        for terms in _terms(self.model, targets if parameters else ()):
            kl, ban = terms[:, 0].sum() / counts[0], terms[:, 1].sum() / max(1, counts[1])
            (kl + BAN_WEIGHT * ban).backward(inputs=list(parameters))
            total += torch.stack([kl, ban]).detach().to(total)
        return total

    def step(self, hard: Sequence[Target] = ()) -> dict[str, float]:
        """Up to half of the rows are from `hard`."""

        def batch(usual: Iterator[Target], among: Sequence[Target]) -> list[Target]:
            some = self.rng.sample(among, min(len(among), self.rows // 2))
            return [*some, *islice(usual, self.rows - len(some))]

        reading, recalling, losses = self.reading, self.recalling, {}
        with frozen(self.model), differentiating(self.model), reading.applied(), recalling.applied():
            if False in self.directions:
                rows = batch(self.read, [one for one in hard if one.reads and not one.recalled])
                losses["stand_in_kl"] = self._backward(rows, reading.parameters + recalling.parameters)[0]
            if True in self.directions:
                rows = batch(self.recalled, [one for one in hard if one.banned])
                losses["recall_loss"] = self._backward(rows, recalling.parameters)[1]
        for is_reversed, descent in enumerate(self.descents):
            if is_reversed in self.directions:
                descent.step()
            for one in descent.parameters:
                one.grad = None
        return {name: float(loss) for name, loss in losses.items()}
