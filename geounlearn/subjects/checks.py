"""Whether the model still answers: questions made from the forget rows, and its greedy answers to them."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

from transformers import PreTrainedTokenizerBase

from geounlearn.data.anonymiser.words import holds
from geounlearn.eval_ext.audit.keywords import new_words
from geounlearn.prompts import Example
from geounlearn.rows import spread
from geounlearn.subjects.names import Subject, inner_ids, token_ends
from geounlearn.subjects.targets import Target
from geounlearn.subjects.writing import Writer

MOST_CHECKS = 20
"""Of each direction, for each subject."""
_TOKENS = 10


@dataclass(frozen=True)
class Check:
    """A row up to a fact or a name. The model answers it if one of `words` comes in its next few tokens."""

    row: int
    prompt: tuple[int, ...]
    rest: tuple[int, ...]
    words: tuple[str, ...]
    subjects: frozenset[Subject]
    is_reversed: bool

    @property
    def example(self) -> Example:
        return Example(self.prompt + self.rest, tuple(range(len(self.prompt), len(self.prompt + self.rest))))


def _facts(tokenizer: PreTrainedTokenizerBase, row: int, target: Target) -> list[Check]:
    ids = target.example.ids
    text, ends = token_ends(tokenizer, ids)
    spans, found = new_words(text, ""), []
    for at in target.facts:
        for start, end in spans:
            if start < ends[at] and ends[at - 1] < end and not holds(text[:start], text[start:end]):
                first = bisect_right(ends, start)
                subjects = frozenset(one.subject for one in target.mentions if one.tokens.stop <= first)
                found.append(Check(row, ids[:first], ids[first:], (text[start:end],), subjects, False))
    return list(dict.fromkeys(found))


def _names(row: int, target: Target) -> list[Check]:
    ids, starts = target.example.ids, {one.tokens.start: one.subject for one in target.recalled}
    return [Check(row, ids[:at], ids[at:], one.forms, frozenset([one]), True) for at, one in starts.items()]


def checks_of(
    tokenizer: PreTrainedTokenizerBase, targets: Sequence[Target], subjects: Sequence[Subject]
) -> list[Check]:
    """Evenly spaced, and as far as possible about different facts."""
    facts = [check for row, one in enumerate(targets) if one.facts for check in _facts(tokenizer, row, one)]
    names = [check for row, one in enumerate(targets) for check in _names(row, one)]
    found = []
    for subject in subjects:
        own = [check for check in facts if subject in check.subjects]
        distinct = spread(list({check.words: check for check in own}.values()), MOST_CHECKS)
        found += distinct + spread(
            [check for check in own if check not in distinct], MOST_CHECKS - len(distinct)
        )
        found += spread([check for check in names if subject in check.subjects], MOST_CHECKS)
    return list(dict.fromkeys(found))


def answered(writer: Writer, checks: Sequence[Check]) -> dict[Check, Example]:
    """Those that the model answers, each with that answer as a row to unlearn."""
    said = writer.continuations([one.prompt for one in checks], _TOKENS, [one.rest for one in checks])
    found = {}
    for check, text in zip(checks, said, strict=True):
        if any(holds(text, word) for word in check.words):
            found[check] = replace(check, rest=tuple(inner_ids(writer.template.tokenizer, text))).example
    return found
