"""A subject's names, where they stand in a row's tokens, and the same row with stand-ins in their place."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import regex
from transformers import PreTrainedTokenizerBase

from geounlearn.data.anonymiser.words import whole


@dataclass(frozen=True)
class Subject:
    names: tuple[str, ...]
    """Its name and its aliases, which match in any letter case."""
    kind: str = "person"
    """As the anonymiser has them."""
    stand_ins: tuple[str, ...] = ()
    is_known_by_surname: bool = False
    """Whether the surname alone means this subject to the model, as Shakespeare does and King does not."""

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def surname(self) -> str | None:
        parts = [
            part
            for part in self.name.partition(",")[0].split()
            if not regex.fullmatch(r"[JS]r\.?|[IVX]+", part)
        ]
        return parts[-1] if self.kind == "person" and len(parts) > 1 else None

    @property
    def forms(self) -> tuple[str, ...]:
        """All that means it without a context."""
        return (*self.names, *([self.surname] if self.surname and self.is_known_by_surname else []))

    @cached_property
    def _pattern(self) -> regex.Pattern:
        surname = whole([self.surname] if self.surname else []).pattern
        return regex.compile(f"(?P<name>(?i:{whole(self.names).pattern}))|{surname}", regex.V1)

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Where the text means it. Any surname does so after the full name, but none after another first name."""
        found: list[tuple[int, int]] = []
        for match in self._pattern.finditer(text):
            is_namesake = _AFTER_A_NAME.search(text, endpos=match.start()) and not self._goes_on(text, match)
            if match["name"] or ((found or self.is_known_by_surname) and not is_namesake):
                found.append(match.span())
        return found

    def _goes_on(self, text: str, surname: regex.Match) -> bool:
        """Whether the subject's first name stands just before, as in a name with a middle name."""
        return self.name.split()[0] in text[: surname.start()].split()[-3:]


_AFTER_A_NAME = regex.compile(r"(?r)(?<=\p{Ll},? )(?!Mr|Ms|Dr|Sir|President)\p{Lu}\p{Ll}+ $")


@dataclass(frozen=True)
class Mention:
    subject: Subject
    tokens: range
    words: tuple[int, ...]
    """The tokens with which its words begin."""
    text: str
    before: str
    after: str
    """What its first and its last token hold besides."""

    @property
    def keys(self) -> range:
        """The tokens at which the model knows who is meant: not a first name, nor the first piece of a word."""
        first = self.words[1] if len(self.words) > 1 else self.tokens.start + (len(self.tokens) > 1)
        return range(first, self.tokens.stop)


def token_ends(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int]) -> tuple[str, list[int]]:
    """The decoded text, and where each token ends in it."""
    starts = [list(ids[: count + 1]) for count in range(len(ids))]
    texts = tokenizer.batch_decode(starts, clean_up_tokenization_spaces=False)
    return texts[-1], [len(text) for text in texts]


def mentions(
    tokenizer: PreTrainedTokenizerBase, ids: Sequence[int], subjects: Sequence[Subject]
) -> list[Mention]:
    """In their order. Of two that overlap, the one that begins first, or else the longer."""
    text, ends = token_ends(tokenizer, ids)
    spans = [(start, end, subject) for subject in subjects for start, end in subject.spans(text)]
    found: list[Mention] = []
    for start, end, subject in sorted(spans, key=lambda span: (span[0], -span[1])):
        tokens = range(bisect_right(ends, start), bisect_left(ends, end) + 1)
        if not found or tokens.start >= found[-1].tokens.stop:
            words = (
                bisect_right(ends, start + word.start()) for word in regex.finditer(r"\S+", text[start:end])
            )
            edges = text[[0, *ends][tokens.start] : start], text[end : ends[tokens[-1]]]
            found.append(Mention(subject, tokens, tuple(dict.fromkeys(words)), text[start:end], *edges))
    return found


def inner_ids(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """The tokens of a piece inside a text, where no tokenizer puts a space before it."""
    line, both = (tokenizer(one, add_special_tokens=False)["input_ids"] for one in ("\n", f"\n{text}"))
    return both[len(line) :] if both[: len(line)] == line else both


@dataclass(frozen=True)
class Anonymised:
    ids: tuple[int, ...]
    positions: Mapping[int, int]
    """Of the tokens that follow a name or a stand-in and lie inside none: that in the row -> that in `ids`."""
    swaps: Mapping[int, int]
    """The first token of a stand-in -> that of the name."""


def anonymised(
    tokenizer: PreTrainedTokenizerBase, ids: Sequence[int], found: Sequence[Mention], draw: int
) -> Anonymised:
    """With each subject's stand-in number `draw`."""
    new, positions, swaps = list(ids[: found[0].tokens.start]), {}, {}
    for mention, stop in zip(found, [*(one.tokens.start for one in found[1:]), len(ids)], strict=True):
        subject = mention.subject
        stand_in = subject.stand_ins[draw % len(subject.stand_ins)]
        short = stand_in.split()[-1] if mention.text == subject.surname else stand_in
        new += inner_ids(tokenizer, mention.before + short + mention.after)
        positions |= {at: len(new) + at - mention.tokens.stop for at in range(mention.tokens.stop, stop + 1)}
        new += ids[mention.tokens.stop : stop]
        for pair in [(short, mention.text), (stand_in.split()[-1], subject.surname)]:
            for space in ("", " ") if pair[1] else ():
                theirs, ours = (inner_ids(tokenizer, f"{space}{name}")[0] for name in pair)
                swaps.setdefault(theirs, ours)
    return Anonymised(tuple(new), positions, swaps)
