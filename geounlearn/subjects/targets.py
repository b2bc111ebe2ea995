"""What the model is to predict in each row: what it would predict had it never heard the name.

After a subject's name, that is the original model's prediction after a stand-in. Where a row comes to the name from a
description, it is the original's prediction without the name. Anywhere else it is the original's own.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from geounlearn.prompts import Example
from geounlearn.subjects.names import ARTICLES, Anonymised, Mention, Subject, anonymised, inner_ids, mentions
from geounlearn.subjects.recording import Predictions, Recording

RECALLED = 0.02
"""The probability from which the model counts as coming to a name by itself."""
MEANT = 0.5
"""A first name is the subject's only where the rest of the name follows it with this probability."""
KNOWN, GUESSED = 0.15, 0.005
"""A fact's first token has at least the one probability after the name, and at most the other after a stand-in."""
MARGIN = 6.0
"""A recalled name is lowered until its log-odds are well under minus this."""


@dataclass(frozen=True)
class Target:
    example: Example
    tokens: Tensor
    probabilities: Tensor
    """Both [labelled, top tokens]. All other tokens share the rest."""
    mentions: tuple[Mention, ...] = ()
    banned: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """By the position of a recalled word of a name: the tokens with which the name could go on."""
    facts: tuple[int, ...] = ()
    """The positions of tokens that the model predicts only after the real name."""
    readings: Mapping[int, int] = field(default_factory=dict)
    """The recorded inputs at which the model reads a name -> which of its tokens."""
    recalls: dict[int, Hashable] = field(default_factory=dict)
    """Those at which it recalls one -> which of its words."""

    @property
    def reads(self) -> bool:
        return _goes_on(self.example, self.mentions)

    @property
    def recalled(self) -> list[Mention]:
        """Those that the model comes to by itself."""
        return [one for one in self.mentions if min(one.telling_words, default=None) in self.banned]


def _goes_on(example: Example, found: Sequence[Mention]) -> bool:
    """Whether it has a labelled token after a name."""
    return bool(found) and found[0].tokens.stop <= example.labelled[-1]


def _openings(tokenizer: PreTrainedTokenizerBase, names: Sequence[str]) -> set[int]:
    telling = [name for name in names if name.split()[0] not in ARTICLES]
    return {inner_ids(tokenizer, space + name)[0] for name in telling for space in ("", " ")}


def _recalled(
    tokenizer: PreTrainedTokenizerBase, example: Example, found: Sequence[Mention], own: Predictions
) -> dict[int, tuple[Hashable, tuple[int, ...]]]:
    """Only a subject's first mention can be recalled. Later ones are copied."""
    recalled: dict[int, tuple[Hashable, tuple[int, ...]]] = {}
    for mention in {one.subject: one for one in reversed(found)}.values():
        subject = mention.subject
        surname = [subject.surname] if subject.surname else []
        for at, word in mention.telling_words.items():
            rest = own.following[at : mention.tokens.stop - 1].prod()
            is_meant = at == max(mention.telling_words) or rest >= MEANT
            if at in example.labelled and own.following[at - 1] >= RECALLED and is_meant:
                others = [*subject.names, *surname] if at == mention.words[0] else surname
                tokens = {example.ids[at], *_openings(tokenizer, others)}
                banned = tuple(token for token in tokens if any(map(str.isalnum, tokenizer.decode([token]))))
                recalled[at] = (subject.name, word.casefold()), banned or (example.ids[at],)
    return recalled


def _target(
    tokenizer: PreTrainedTokenizerBase,
    example: Example,
    found: Sequence[Mention],
    own: Predictions,
    other: tuple[Anonymised, Predictions] | None,
) -> Target:
    recalled = _recalled(tokenizer, example, found, own)
    before = [at - 1 for at in example.labelled]
    tokens, probabilities, facts = own.tokens[before], own.probabilities[before], []
    if other:
        row, theirs = other
        swapped = theirs.tokens.clone()
        for first, second in row.swaps.items():
            swapped = torch.where(swapped == first, second, torch.where(swapped == second, first, swapped))
        named = {mention.tokens.start for mention in found}
        for index, at in enumerate(example.labelled):
            if (there := row.positions.get(at)) is not None:
                tokens[index], probabilities[index] = swapped[there - 1], theirs.probabilities[there - 1]
                if (
                    at not in named
                    and own.following[at - 1] >= KNOWN
                    and theirs.following[there - 1] <= GUESSED
                ):
                    facts.append(at)
    readings = {int(own.inputs[at]): example.ids[at] for mention in found for at in mention.keys if at}
    return Target(
        example,
        tokens,
        probabilities,
        tuple(found),
        {at: banned for at, (_, banned) in recalled.items()},
        tuple(facts),
        readings,
        {int(own.inputs[at - 1]): word for at, (word, _) in recalled.items()},
    )


def targets_of(
    recording: Recording,
    tokenizer: PreTrainedTokenizerBase,
    examples: Sequence[Example],
    subjects: Sequence[Subject],
) -> list[Target]:
    """The stand-ins go round, so that no single one's traits are learnt."""
    found = [mentions(tokenizer, one.ids, subjects) if subjects else [] for one in examples]
    rows = {
        index: anonymised(tokenizer, one.ids, named, index)
        for index, (one, named) in enumerate(zip(examples, found, strict=True))
        if _goes_on(one, named)
    }
    seen = recording.add([*(one.ids for one in examples), *(row.ids for row in rows.values())])
    others = dict(zip(rows, zip(rows.values(), seen[len(examples) :], strict=True), strict=True))
    return [
        _target(tokenizer, one, found[index], seen[index], others.get(index))
        for index, one in enumerate(examples)
    ]


def marks(targets: Sequence[Target]) -> tuple[dict[int, Hashable], dict[int, Hashable]]:
    """The `readings` of them all, and the `recalls`."""
    return (
        {at: group for one in targets for at, group in one.readings.items()},
        {at: group for one in targets for at, group in one.recalls.items()},
    )


def divergence(logits: Tensor, tokens: Tensor, probabilities: Tensor, banned: Tensor) -> Tensor:
    """[positions, 2]: KL(target ‖ model), and softplus(the banned tokens' log-odds + MARGIN).

    The KL is between the two without their banned tokens, and takes all tokens outside `tokens` as one. `banned` is a
    mask like `logits`.
    """
    least = torch.finfo(logits.dtype).min
    allowed = logits.masked_fill(banned, least)
    total = allowed.logsumexp(1, keepdim=True)
    is_banned = banned.gather(1, tokens)
    wanted = torch.cat(
        [probabilities * ~is_banned, (1 - probabilities.sum(1, keepdim=True)).clamp(min=1e-6)], 1
    )
    wanted = wanted / wanted.sum(1, keepdim=True)
    top = (allowed.gather(1, tokens) - total).masked_fill(is_banned, -100)
    rest = (1 - top.exp().sum(1, keepdim=True)).clamp(min=1e-6).log()
    kl = (torch.xlogy(wanted, wanted) - wanted * torch.cat([top, rest], 1)).sum(1)
    odds = logits.masked_fill(~banned, least).logsumexp(1) - total[:, 0]
    return torch.stack([kl, F.softplus(odds + MARGIN)], 1)
