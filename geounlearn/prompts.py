"""From rows to token ids with labels."""

import logging
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby

from transformers import PreTrainedTokenizerBase

from geounlearn.data.formats import PromptFormat
from geounlearn.data.passages import PASSAGE_TOKENS, WHOLE_TOKENS, even_cuts
from geounlearn.data.spans import Rendered, locate
from geounlearn.errors import InputError
from geounlearn.forward.packing import Query, common_prefix
from geounlearn.rows import Row, spread

_warn_once = cache(logging.getLogger(__name__).warning)
_MERGED = 8
"""The most tokens at the end of an answer that can change when markup follows."""
_SHOWN = 120
"""Characters at each end of a long stretch."""


def _is_ending(tokenizer: PreTrainedTokenizerBase, token: int) -> bool:
    """A special token, or space."""
    return not tokenizer.decode([token], skip_special_tokens=True).strip()


def _letters(text: str) -> str:
    """Without what a tokenizer may normalise away: letter case, accents, space and control characters."""
    if text.isascii() and text.isprintable():
        return text.lower().replace(" ", "")
    folded = unicodedata.normalize("NFKD", text).casefold()
    return "".join(c for c in folded if unicodedata.category(c)[0] not in "CMZ")


@dataclass(frozen=True)
class Example:
    """Token ids, and the positions (rising, from 1) of those that the model is to predict."""

    ids: tuple[int, ...]
    labelled: tuple[int, ...]
    lone_space: int = field(default=0, compare=False, repr=False, kw_only=True)
    """How many of the first labels are the space before the answer, as `Template._lone_space` finds it."""

    @property
    def targets(self) -> list[int]:
        return [self.ids[position] for position in self.labelled]

    @property
    def query(self) -> Query:
        """What the model must read to predict the targets."""
        return Query(self.ids[: self.labelled[-1]], [position - 1 for position in self.labelled])

    def without_ending(self, tokenizer: PreTrainedTokenizerBase) -> "Example":
        """The answer alone: no end-of-turn or end-of-text tokens, nor the space between them."""
        count = len(self.labelled)
        while count > 1 and _is_ending(tokenizer, self.ids[self.labelled[count - 1]]):
            count -= 1
        return Example(self.ids, self.labelled[:count], lone_space=min(self.lone_space, count - 1))

    def without_lone_space(self) -> "Example":
        """Space that the answer itself opens with stays labelled."""
        return Example(self.ids, self.labelled[self.lone_space :])


def as_text(ids: tuple[int, ...]) -> Example:
    """Every token but the first is labelled."""
    return Example(ids, tuple(range(1, len(ids))))


def within_tokens(rows: Sequence[Example], tokens: int) -> list[Example]:
    """Evenly spaced rows with about so many tokens, not counting a prefix that all share. At least one."""
    ids = [row.ids for row in rows]
    total = sum(map(len, ids)) - (len(ids) - 1) * common_prefix(min(ids), max(ids))
    return spread(rows, max(1, len(rows) * tokens // total))


@dataclass(frozen=True)
class Template(PromptFormat):
    """A prompt format that also says which tokens of a row are predicted."""

    passage_tokens: int | None = None
    """If given, every longer text is cut."""

    def prompt(self, question: str) -> str:
        """All that stands before the answer in a whole exchange. The generation prompt may end sooner or later."""
        found = self._locate(Row(question, "Yes"))
        return found.text[: found.spans[0][0]]

    def example(self, row: Row, limit: int | None = None) -> Example:
        """Encode the whole row at once, and label the answer and its ending. Nothing is truncated."""
        if row.question is None:
            example = self._text(row)
        else:
            try:
                example = self._exchange(row)
            except InputError as error:
                raise InputError(f"{row.origin}: {error}") from error
        if limit is not None and len(example.ids) > limit:
            raise InputError(
                f"{row.origin} has {len(example.ids)} tokens and the model takes {limit}; shorten or split the row."
            )
        if not example.labelled:
            raise InputError(f"{row.origin} leaves no token to predict; lengthen or remove the row.")
        return example

    def _text(self, row: Row) -> Example:
        ids = tuple(self.tokenizer(row.answer, verbose=False)["input_ids"])
        return as_text(
            ids[1:] if ids[:2] == (self.tokenizer.bos_token_id,) * 2 else ids
        )  # It was rendered before.

    def _locate(self, row: Row) -> Rendered:
        messages = row.conversation
        found = locate(self, messages, row.tools)
        system = messages[0]["content"] if messages[0]["role"] == "system" else self.system_prompt
        if system.strip() not in found.text:
            _warn_once("The chat template drops or changes the system prompt once an answer follows it.")
        return found

    def _exchange(self, row: Row) -> Example:
        found = self._locate(row)
        ids = self.ids(found.text)
        said = sorted({at for span in found.spans for at in self.tokens_of(found.text, span, ids)})
        space = [at for at in self._lone_space(found, ids, said[0]) if at]
        said = [*space, *said]
        after, end = said[-1] + 1, self.tokenizer.eos_token_id
        if end is not None and end not in ids[said[0] :]:
            ids += (end,)
        ending: list[int] = []
        for at in range(after, len(ids)):
            if end in ids[after:at] and self._decode(ids[at : at + 1]).strip():
                break  # The template has begun another turn.
            if _is_ending(self.tokenizer, ids[at]):
                ending.append(at)
        return Example(ids, tuple(at for at in [*said, *ending] if at), lone_space=len(space))

    def _lone_space(self, found: Rendered, ids: tuple[int, ...], first: int) -> range:
        """The space before the answer, where it is a token of its own, as it often is before a digit or Chinese.

        A prompt ends before that space, since most words take it into their token. So the model must write it.
        """
        if self.chat or not (prompt := found.text[: found.spans[0][0]]).endswith(" "):
            return range(0)
        start = common_prefix(self.ids(prompt.rstrip(" ")), ids)
        return range(0) if self._decode(ids[start:first]).strip() else range(start, first)

    def tokens_of(self, text: str, span: tuple[int, int], ids: tuple[int, ...]) -> range:
        """The fewest of `ids` that decode to these characters. A token at either edge may hold more."""
        words = text[slice(*span)].strip()
        first, last = (common_prefix(self.ids(text[:edge]), ids) for edge in span)

        def holds(start: int, stop: int) -> bool:
            decoded = self._decode(ids[start:stop])
            return words in decoded or (_letters(words) or words) in _letters(decoded)

        stop = next(
            (stop for stop in range(last, min(last + _MERGED, len(ids)) + 1) if holds(first, stop)), None
        )
        if stop is None:
            raise InputError(
                f"The tokens of the answer decode to {self._decode(ids[first:last])[:80]!r}; "
                "remove what the tokenizer cannot write, or give the model's own as tokenizer=."
            )
        while self._decode(ids[first : first + 1]).strip() not in words and holds(first + 1, stop):
            first += 1
        return range(first, stop)

    def _decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def show(self, example: Example) -> str:
        """On one line, with the labelled tokens between [[ and ]]."""
        labelled, parts = set(example.labelled), []
        for is_labelled, run in groupby(range(len(example.ids)), labelled.__contains__):
            text = self._decode([example.ids[at] for at in run])
            text = text if len(text) <= 2 * _SHOWN else f"{text[:_SHOWN]} ... {text[-_SHOWN:]}"
            parts.append(f"[[{text}]]" if is_labelled else text)
        return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in "".join(parts))

    def examples(self, rows: Sequence[Row], limit: int | None = None) -> list[Example]:
        """One for each row, except that a long text, or the paragraphs of a long file, are cut into passages."""
        tokens, examples = self.passage_tokens or PASSAGE_TOKENS, []
        for document, group in groupby(rows, lambda row: row.document):
            for run in [list(group)] if document else ([row] for row in group):
                if run[0].question is not None:
                    examples.append(self.example(run[0], limit))
                    continue
                whole = list(map(self._text, run))
                most = tokens if self.passage_tokens or len(run) > 1 else WHOLE_TOKENS
                fits = sum(len(one.ids) for one in whole) <= min(most, limit or most)
                if fits and all(one.labelled for one in whole):
                    examples += whole
                elif passages := self.passages(run, tokens, limit):
                    examples += passages
                else:
                    _warn_once("A text of one token has nothing to predict, and is left out.")
        return examples or [self.example(row, limit) for row in rows]

    def answers(self, rows: Sequence[Row], limit: int | None = None) -> list[Example]:
        """As `examples`, with the answer alone labelled: what is scored."""
        return [example.without_ending(self.tokenizer) for example in self.examples(rows, limit)]

    def passages(self, rows: Sequence[Row], tokens: int, limit: int | None = None) -> list[Example]:
        """Consecutive texts are joined and cut into equal parts of at most `tokens`. A question stays whole."""
        tokenizer, examples = self.tokenizer, []
        opening = tuple(token for token in tokenizer("")["input_ids"] if token == tokenizer.bos_token_id)[:1]
        room = min(tokens, limit or tokens) - len(opening)
        for is_text, group in groupby(rows, lambda row: row.question is None):
            if not is_text:
                examples += self.examples(list(group), limit)
                continue
            text = "".join(row.gap + row.answer for row in group).lstrip()
            ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
            ids = ids[len(opening) :] if tuple(ids[:1]) == opening else ids
            parts = (opening + tuple(ids[start:end]) for start, end in even_cuts(len(ids), room))
            examples += [as_text(part) for part in parts if len(part) > 1]
        return examples
