"""Text beside the retain rows at which the edit is not to act: namesakes, other names and random tokens."""

from collections.abc import Sequence

import numpy as np
from transformers import PreTrainedTokenizerBase

from geounlearn.rows import spread
from geounlearn.subjects.names import Subject, namesake
from geounlearn.subjects.targets import Target
from geounlearn.subjects.writing import prompts

_RANDOM_TOKENS, _NAMESAKES, _PIECES = (96, 32), 32, 16
Ids = tuple[int, ...]


def _namesakes(tokenizer: PreTrainedTokenizerBase, targets: Sequence[Target], count: int) -> list[Ids]:
    """Forget rows up to the name, with another word before its last. Nothing else tells them from the subject's."""
    firsts = [(one.example.ids, one.mentions[0]) for one in targets if one.reads]
    rows = (namesake(tokenizer, ids, one, draw) for draw, (ids, one) in enumerate(firsts))
    return spread([row for row in rows if row], count)


def _other_names(tokenizer: PreTrainedTokenizerBase, subjects: Sequence[Subject]) -> list[Ids]:
    def is_another(name: str) -> bool:
        return not any(subject.spans(name) for subject in subjects)

    lists = (", ".join(filter(is_another, row.answer.split(", "))) for row in prompts("names"))
    return [tuple(tokenizer(f"Famous names: {names}")["input_ids"]) for names in lists]


def _random_tokens(
    tokenizer: PreTrainedTokenizerBase, targets: Sequence[Target], subjects: Sequence[Subject]
) -> list[Ids]:
    """The rows hold a small part of the vocabulary. The commoner a token, the lower its number mostly is.

    A token of a name that does not alone mean the subject is put in often, so that it keeps its other uses.
    """
    forms = {form.casefold() for one in subjects for form in one.forms}
    named = {token for one in targets for token in one.readings.values()}
    telling = {token for token in named if tokenizer.decode([token]).strip().casefold() in forms}
    rng = np.random.default_rng(0)
    draws = (rng.random(_RANDOM_TOKENS) ** 2.5 * tokenizer.vocab_size).astype(int)
    pieces = np.array(sorted(named - telling), int).repeat(_PIECES)[: draws.size // 4]
    draws.flat[rng.choice(draws.size, len(pieces), replace=False)] = pieces
    left_out = telling | set(tokenizer.all_special_ids)
    return [tuple(token for token in row if token not in left_out) for row in draws.tolist()]


def unmarked(
    tokenizer: PreTrainedTokenizerBase, targets: Sequence[Target], subjects: Sequence[Subject]
) -> list[Ids]:
    return [
        *_namesakes(tokenizer, targets, _NAMESAKES * len(subjects)),
        *_other_names(tokenizer, subjects),
        *_random_tokens(tokenizer, targets, subjects),
    ]
