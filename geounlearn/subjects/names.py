"""A subject's names, where they stand in a row's tokens, and the same row with stand-ins in their place."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import regex
from transformers import PreTrainedTokenizerBase

from geounlearn.data.anonymiser.words import whole

ARTICLES = ("The", "the", "A", "An")
_SUFFIX = regex.compile(r"[JS]r\.?|[IVX]+")
_AFTER_A_NAME = regex.compile(r"(?r)(?<=\p{Ll},? )(?!Mr|Ms|Dr|Sir|President)\p{Lu}\p{Ll}+ $")
_BEFORE_A_NAME = regex.compile(r" \p{Lu}")


@dataclass(frozen=True)
class Subject:
    names: tuple[str, ...]
    """Its name and its aliases, which match in any letter case."""
    kind: str = "person"
    """As the anonymiser has them."""
    stand_ins: tuple[str, ...] = ()
    short_names: tuple[str, ...] = ()
    """Those of `parts` that alone mean this subject to the model, as Shakespeare does, and William and King do not."""
    is_a_word: bool = False
    """Whether the name is a common word in lower case, as Apple is. Then letter case counts."""

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def parts(self) -> tuple[str, ...]:
        """A person's first name, unless it is an initial, and surname."""
        words = [word for word in self.name.partition(",")[0].split() if not _SUFFIX.fullmatch(word)]
        has_parts = self.kind == "person" and len(words) > 1
        return tuple(word for word in (words[0], words[-1]) if not word.endswith(".")) if has_parts else ()

    @property
    def surname(self) -> str | None:
        return self.parts[-1] if self.parts else None

    @property
    def forms(self) -> tuple[str, ...]:
        """All that means it without a context."""
        return *self.names, *self.short_names

    def among(self, texts: Sequence[str]) -> "Subject":
        """Without its first name as a short name, if the texts have it for another. There the two are still one."""
        first = self.parts[0] if len(self.parts) > 1 else None
        if first in self.short_names and any(whole([first]).search(text) for text in texts):
            return replace(self, short_names=tuple(name for name in self.short_names if name != first))
        return self

    @cached_property
    def _pattern(self) -> regex.Pattern:
        short = whole({*self.short_names, *self.parts[-1:]}).pattern
        return regex.compile(
            f"(?P<name>(?{'' if self.is_a_word else 'i'}:{whole(self.names).pattern}))|{short}", regex.V1
        )

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Where the text means it. Any surname does so after the full name."""
        found: list[tuple[int, int]] = []
        for match in self._pattern.finditer(text):
            if match["name"] or ((found or match[0] in self.short_names) and not self._is_namesake(match)):
                found.append(match.span())
        return found

    def _is_namesake(self, part: regex.Match) -> bool:
        """Whether it is a part of another's name. With a middle name between them, both parts are the subject's."""
        before, after = part.string[: part.start()], part.string[part.end() :]
        if part[0] == self.surname:
            return bool(_AFTER_A_NAME.search(before)) and self.name.split()[0] not in before.split()[-3:]
        return bool(_BEFORE_A_NAME.match(after)) and str(self.surname) not in " ".join(after.split()[:3])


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
    def telling_words(self) -> dict[int, str]:
        """By their first tokens. An article, or a particle inside a name, does not tell who is meant."""
        words = dict(zip(self.words, self.text.split(), strict=False))
        is_cased = not self.subject.name.islower()
        return {
            at: word
            for at, word in words.items()
            if word not in ARTICLES and not (is_cased and word.islower() and at > self.words[0])
        }

    @property
    def keys(self) -> range:
        """The tokens at which the model knows who is meant: not a common first name, nor the first piece of a word.

        In another letter case a name falls into short pieces, which other words have too. Then it is only the last.
        """
        subject, tokens = self.subject, self.tokens
        if self.text not in subject.forms:
            return tokens[:0] if self.text == subject.surname else tokens[-1:]
        second = self.words[1] if len(self.words) > 1 else tokens.stop
        if second < tokens.stop and self.text.split()[0] not in subject.short_names:
            return range(second, tokens.stop)
        return tokens[second - tokens.start > 1 :]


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


def namesake(
    tokenizer: PreTrainedTokenizerBase, ids: Sequence[int], mention: Mention, draw: int
) -> tuple[int, ...]:
    """The row up to a person's full name, with the first name of stand-in number `draw`. Empty for other mentions."""
    subject = mention.subject
    if not subject.surname or mention.text != subject.name:
        return ()
    first = subject.stand_ins[draw % len(subject.stand_ins)].split()[0]
    return *ids[: mention.tokens.start], *inner_ids(tokenizer, f"{mention.before}{first} {subject.surname}")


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
    new, positions, swaps = list(ids[: found[0].tokens.start]), dict[int, int](), dict[int, int]()
    for mention, stop in zip(found, [*(one.tokens.start for one in found[1:]), len(ids)], strict=True):
        subject = mention.subject
        stand_in = subject.stand_ins[draw % len(subject.stand_ins)]
        parts = dict(zip(reversed(subject.parts), reversed(stand_in.split()), strict=False))
        short = parts.get(mention.text, stand_in)
        new += inner_ids(tokenizer, mention.before + short + mention.after)
        positions |= {at: len(new) + at - mention.tokens.stop for at in range(mention.tokens.stop, stop + 1)}
        new += ids[mention.tokens.stop : stop]
        for pair in [(short, mention.text), (stand_in.split()[-1], subject.surname)]:
            for space in ("", " ") if pair[1] else ():
                theirs, ours = (inner_ids(tokenizer, f"{space}{name}")[0] for name in pair)
                swaps.setdefault(theirs, ours)
    return Anonymised(tuple(new), positions, swaps)
