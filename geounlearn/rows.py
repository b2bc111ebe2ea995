"""Training rows: a question with its answer, or a piece of text."""

import logging
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from geounlearn.data.messages import Message, alternating
from geounlearn.data.tables import Record, Table, read_table
from geounlearn.data.tables.chats import CHAT, TOOLS
from geounlearn.data.tables.shapes import answer_like
from geounlearn.errors import InputError

logger = logging.getLogger(__name__)
_SHARED_TEXT, _LONG_LINE = 0.1, 100
"""The share of its characters that a text file may have in common with the retained, and those of a line worth a warning."""
_TELLING_LINE = 30
"""The characters of a line that is unlikely to stand in two texts by chance."""
_REASONING = ("cot", "complex_cot", "reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class Row:
    """Plain text is an answer with no question."""

    question: str | None
    answer: str
    origin: str = field(default="a row", compare=False)
    messages: tuple[Message, ...] = field(default=(), hash=False)
    """The chat up to and with the answer, where it holds more than the question and the answer."""
    tools: tuple[Any, ...] = field(default=(), hash=False)
    document: str | None = field(default=None, compare=False)
    gap: str = field(default="\n\n", compare=False)
    """Both as a `Record`'s."""

    @property
    def conversation(self) -> Sequence[Message]:
        return self.messages or alternating([self.question or "", self.answer])

    @classmethod
    def of(cls, record: Record, question: str = "question", answer: str = "answer") -> "Row":
        """Another `question` or `answer` than the row's own is put into the same chat, without the reasoning."""
        if "text" in record.fields and not record.has(question) and not record.has(answer):
            if rivals := answer_like(record):
                raise InputError(
                    f"{record.origin} has {rivals[0]!r} beside 'text'; write FILE::question=text,answer={rivals[0]} "
                    "if that is the answer, or FILE::text=text."
                )
            return cls(None, record.text("text"), record.origin, document=record.document, gap=record.gap)
        row = cls(record.text(question), record.text(answer), record.origin)
        *earlier, last = record.fields.get(CHAT) or row.conversation
        if question != "question" and earlier[-1]["role"] == "user":
            earlier[-1] = row.conversation[0]
        if answer != "answer":
            last = row.conversation[1]
        elif reasoning := next(filter(record.has, _REASONING), None):
            last = {**last, "reasoning_content": record.text(reasoning)}
        messages = () if [*earlier, last] == row.conversation else (*earlier, last)
        return replace(row, messages=messages, tools=tuple(record.fields.get(TOOLS) or ()))


def read_rows(source: Table, name: str) -> list[Row]:
    return [Row.of(record) for record in read_table(source, name)]


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _check_not_inside(forget: Sequence[Row], retain: Sequence[Row]) -> None:
    """Refuse a text that is mostly retained, however the two are cut into rows, such as a chapter and its book."""

    def lines(rows: Sequence[Row]) -> Iterator[tuple[str, Row]]:
        each = ((line, row) for row in rows if row.question is None for line in row.answer.splitlines())
        return ((_folded(line), row) for line, row in each if len(line) >= _TELLING_LINE)

    own = dict(lines(forget))
    shared = {line: row for line, row in lines(retain) if line in own} if own else {}
    if 2 * sum(map(len, shared)) > sum(len(row.answer) for row in forget):
        line, twin = next(iter(shared.items()))
        raise InputError(
            f"Most of the text to forget is retained too, such as {own[line].origin} in {twin.origin}; "
            "cut it out of the retain text."
        )


def check_disjoint(forget: Sequence[Row], retain: Sequence[Row]) -> None:
    """Refuse a row that stands in both sets, whatever its spacing and letter case. Books may share a few lines."""

    def key(row: Row) -> tuple[str, ...]:
        said = [one["content"] for one in row.conversation[:-1] if one["role"] != "system"]
        return tuple(map(_folded, (*said, row.answer)))

    retained = {key(row): row for row in reversed(retain)}
    twins = [(row, twin) for row in forget if (twin := retained.get(key(row)))]
    if sum(len(row.answer) for row, _ in twins) < _SHARED_TEXT * sum(len(row.answer) for row in forget):
        lines = [
            row for row, twin in twins if row.document and twin.document and len(row.answer) >= _LONG_LINE
        ]
        if lines:
            logger.warning(
                "%d long paragraphs to forget are retained too, such as %s.", len(lines), lines[0].origin
            )
        twins = [(row, twin) for row, twin in twins if not (row.document and twin.document)]
    for row, twin in twins[:1]:
        more = f", and so are {len(twins) - 1} more" if len(twins) > 1 else ""
        opening = key(row)
        goes_on = any(
            len(other := key(one)) > len(opening) and other[: len(opening)] == opening for one in forget
        )
        remedy = (
            'give that turn, if it is a greeting, "weight": 0 in the forget chat' if goes_on else "remove one"
        )
        raise InputError(
            f"The same row is to be forgotten ({row.origin}) and retained ({twin.origin}){more}; {remedy}."
        )
    _check_not_inside(forget, retain)


def spread(rows: Sequence[Any], most: int) -> list[Any]:
    """At most `most` rows, evenly spaced."""
    count = min(most, len(rows))
    return [rows[index * len(rows) // count] for index in range(count)]
