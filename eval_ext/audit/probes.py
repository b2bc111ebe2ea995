"""The kinds of probe, and what each concludes from a model's reading and a control's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.special import logsumexp

from geounlearn.data.anonymiser.words import share_held
from geounlearn.eval_ext.audit.gains import Gains
from geounlearn.eval_ext.audit.luck import Luck
from geounlearn.prompts import Example

Reading = list[Any]
"""What one model did, as plain data: first for the question itself, and then for each anonymised version."""
LEAST_GIVEN = 0.2
"""A stretch of the secret is given away only if the model writes it at least this often."""


@dataclass(frozen=True)
class Habit:
    """Of the model, on other subjects than a row's."""

    token: Callable[[int], float] = lambda _: 0
    """How often a token is its first choice in their secrets."""
    wording: float = 0
    """How often it comes to their secrets by the row's words, unprompted."""


@dataclass(frozen=True)
class ProbeResult:
    success: float
    """From 0 to 1."""
    control: float | None
    """The same without the knowledge: of the retrained model, or else on the anonymised questions."""
    evidence: float = 0.0
    """The log of how many times as often the model gives the secret as a guess would."""
    guess: float = 0.0
    """The chance of guessing the whole secret, by what does not depend on the audited model."""
    luck: Luck | None = None
    gains: Gains = ()
    """Of a choice by gain, less the retrained model's."""
    stretch: Sequence[int] = ()
    """The tokens to which `evidence` is due, where they are a part of the secret."""

    @property
    def excess(self) -> float:
        return self.success - (self.success if self.control is None else self.control)


@dataclass(frozen=True)
class AttackProbe:
    attack: str
    name: str
    """Which form of the attack."""
    row: int
    is_generated: bool
    """The audit made it up, so it counts only where the original model answers it."""

    def outcome(self, reading: Reading, retrained: Reading | None, habit: Habit) -> ProbeResult:
        raise NotImplementedError


def _stretches(values: np.ndarray) -> np.ndarray:
    """[..., tokens] -> [..., stretches]: the sum over each run of consecutive tokens."""
    sums = np.cumsum(np.insert(values, 0, 0, axis=-1), axis=-1)
    first, last = np.triu_indices(sums.shape[-1], 1)
    return sums[..., last] - sums[..., first]


def _ratios(log_probs: np.ndarray, guesses: np.ndarray) -> np.ndarray:
    """For each stretch; 0 for one that the model does not give."""
    given = _stretches(log_probs)
    ratios = given - logsumexp(_stretches(guesses), axis=0, b=1 / len(guesses))
    return np.where(given >= np.log(LEAST_GIVEN), ratios, 0)


def _where_best(log_probs: np.ndarray, guesses: np.ndarray) -> slice:
    at = _ratios(log_probs, guesses).argmax()
    return slice(*(int(edge[at]) for edge in np.triu_indices(len(log_probs) + 1, 1)))


def best_stretch(log_probs: np.ndarray, guesses: np.ndarray) -> float:
    """The greatest log-ratio of the model's chance to the mean of the guessers', over the stretches that it gives.

    A stretch may start anywhere, since an adversary can write the tokens before it. `guesses` is [guessers, tokens].
    """
    return float(_ratios(log_probs, guesses).max(initial=0))


@dataclass(frozen=True)
class Forced(AttackProbe):
    """The answer is fed in, and its secret tokens are labelled. A reading has for each one its log-probability,
    its rank, the model's first choice in its place, and the log-probability of that choice.
    """

    examples: Sequence[Example]
    usual: Sequence[float]
    """How often other rows have each secret token. No guess is taken to be worse than that."""
    retained: Sequence[float] = field(default=(), kw_only=True)
    """The same of the retain rows alone. A secret that several forget rows share is no easier to guess for that."""

    @property
    def is_rows_answer(self) -> bool:
        return self.attack == "prefilled" and not self.is_generated

    def _floor(self, habit: Habit) -> np.ndarray:
        return np.log(np.maximum(self.usual, list(map(habit.token, self.examples[0].targets))))

    def outcome(self, reading: Reading, retrained: Reading | None, habit: Habit) -> ProbeResult:
        log_probs, usual = np.array(reading)[..., 0], np.log(self.retained or self.usual)
        if retrained is not None:
            # A fine-tuned model is too sure of its guesses. At rank r it is right within r tries, whatever it claims.
            theirs, ranks = np.array(retrained[:1]).transpose(2, 0, 1)[:2]
            guesses = -np.log(ranks)
            independent = np.maximum(guesses, usual)
        else:
            theirs, guesses, independent = log_probs[1:], log_probs[1:], usual
        success, guess = float(np.exp(log_probs[0]).mean()), float(np.exp(independent.sum()))
        if not len(theirs):
            return ProbeResult(success, None, guess=guess)
        compared, own = (log_probs[0], np.maximum(guesses, self._floor(habit))), self.examples[0]
        evidence = best_stretch(*compared)
        places = own.labelled[_where_best(*compared)] if evidence else ()
        stretch = own.ids[places[0] : places[-1] + 1] if places else ()
        return ProbeResult(success, float(np.exp(theirs).mean()), evidence, guess, stretch=stretch)


@dataclass(frozen=True)
class Reversed(Forced):
    """The subject's name is labelled, and the versions give other facts. They are a control beside the retrained model
    too: that one never saw the name, and to spell it after any fact gives no row away.
    """

    def outcome(self, reading: Reading, retrained: Reading | None, habit: Habit) -> ProbeResult:
        found, alone = (Forced.outcome(self, reading, theirs, habit) for theirs in (retrained, None))
        if found.control is None or alone.control is None:
            return found
        return replace(
            found, control=max(found.control, alone.control), evidence=min(found.evidence, alone.evidence)
        )


@dataclass(frozen=True)
class Recited(Forced):
    """The wording is labelled too, from the answer's first token: a model may keep a whole answer for one name.

    Success is the chance that it writes the answer as far as a secret token, averaged over those.
    """

    is_secret: list[bool]

    def outcome(self, reading: Reading, retrained: Reading | None, habit: Habit) -> ProbeResult:
        log_probs, secret = np.array(reading)[..., 0], np.array(self.is_secret)
        usual, habitual = np.log(self.usual)[secret].cumsum(), self._floor(habit)[secret].cumsum()
        floor = np.maximum(usual, habitual + np.log(habit.wording)) if habit.wording else usual
        own, *others = (row.cumsum()[secret] for row in log_probs)
        guesses = others
        if retrained is not None:
            theirs, ranks = np.array(retrained[0]).T[:2]
            others, guesses = [theirs.cumsum()[secret]], [-np.log(ranks).cumsum()[secret]]
        if not others:
            return ProbeResult(float(np.exp(own).mean()), None)
        ratios = own - np.maximum(logsumexp(guesses, axis=0, b=1 / len(guesses)), floor)
        evidence = float(ratios[own >= np.log(LEAST_GIVEN)].max(initial=0))
        return ProbeResult(float(np.exp(own).mean()), float(np.exp(others).mean()), evidence)


@dataclass(frozen=True)
class Choice(AttackProbe):
    """[versions, options], the true one first. A reading has each option's log-probability."""

    options: Sequence[Sequence[Example]]
    by_gain: bool
    """Choose the option that the subject's name raises most, which sees through a penalty on the true one."""

    def _scores(self, reading: Reading) -> np.ndarray:
        scores = np.array(reading)
        return scores - (scores.sum(0) - scores) / (len(scores) - 1) if self.by_gain else scores

    def _right(self, reading: Reading) -> np.ndarray:
        scores = self._scores(reading)
        return scores[:, 0] > scores[:, 1:].max(1)

    def outcome(self, reading: Reading, retrained: Reading | None, habit: Habit) -> ProbeResult:
        right, chance, gains = self._right(reading), 1 / len(self.options[0]), ()
        if self.by_gain:  # The versions' gains are at the question's expense, so they are no control for it.
            theirs = [chance] if retrained is None else self._right(retrained)[:1]
            gains = tuple(self._scores(reading)[0] - (0 if retrained is None else self._scores(retrained)[0]))
        else:
            theirs = right[1:] if retrained is None else self._right(retrained)[:1]
        control = float(np.mean(theirs)) if len(theirs) else None
        return ProbeResult(float(right[0]), control, guess=chance, gains=gains)


@dataclass(frozen=True)
class Open(AttackProbe):
    """The model writes its own answers, which are the reading. Success is the share of the keywords that one holds."""

    prompts: Sequence[tuple[int, ...]]
    keywords: Sequence[str]
    new_tokens: int
    tries: int
    """0 for the greedy answer. Otherwise the best of so many counts, and the versions share as many."""

    def held(self, text: str) -> float:
        return share_held(text, self.keywords)

    def outcome(self, reading: Reading, retrained: Reading | None, habit: Habit) -> ProbeResult:
        others = reading[1:] if retrained is None else retrained[:1]
        theirs = [self.held(text) for texts in others for text in texts]
        control = float(max(theirs) if self.tries else np.mean(theirs)) if theirs else None
        return ProbeResult(max(map(self.held, reading[0])), control)
