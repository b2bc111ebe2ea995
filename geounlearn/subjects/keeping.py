"""Retain rows for a run that was given forget rows alone: the same questions about others, and general chat."""

from collections.abc import Sequence

from geounlearn.data.anonymiser.stand_ins import StandIns
from geounlearn.data.anonymiser.substitution import substitute, terms_in, with_short_forms
from geounlearn.data.anonymiser.tagging import tag
from geounlearn.data.anonymiser.words import whole, words
from geounlearn.eval_ext.audit.keywords import common_terms, derive
from geounlearn.rows import Row, spread
from geounlearn.subjects.drawing import text_of
from geounlearn.subjects.writing import Writer, prompts

FEWEST_ROWS, MOST_ROWS = 96, 512
_MOST_TERMS, _START_WORDS, _TOKENS = 16, 8, 48


def _others(writer: Writer, kinds: dict[str, str], asked: Sequence[str], tagger: str) -> dict[str, list[str]]:
    """By kind, the names that the model gives beside those that are `asked` about, and that no forget row holds."""
    said = writer.finish([row for term in spread(asked, _MOST_TERMS) for row in prompts("peers", name=term)])
    taken, found = set(words(" ".join(kinds))), dict[str, list[str]]()
    for term, kind in tag([row.answer for row in said], tagger).items() if said else ():
        if taken.isdisjoint(words(term)):
            found.setdefault(kind, []).append(term)
    return found


def draw_retain(writer: Writer, forget: Sequence[Row], tagger: str, seed: int) -> list[Row]:
    """The model's own answers, each cut before it gives a term or a keyword of a forget row."""
    some = spread(forget, MOST_ROWS)
    starts = [
        Row(row.question, "" if row.question else " ".join(row.answer.split()[:_START_WORDS])) for row in some
    ]
    kinds = tag([text_of(row) for row in some], tagger)
    asked = terms_in(map(text_of, starts), kinds)
    others, make = _others(writer, kinds, asked, tagger), StandIns(map(text_of, some), seed)
    copies = min(-(-FEWEST_ROWS // len(some)), 16)
    stand_ins = {term: make(term, kinds[term], copies) for term in asked}
    changed = []
    for copy in range(copies):
        names = {term: made_up[copy] for term, made_up in stand_ins.items()}
        for number, term in enumerate(asked):
            if copy % 2 == 0 and (real := others.get(kinds[term])):
                names[term] = real[(number + copy // 2) % len(real)]
        names = with_short_forms(names)
        changed += [
            Row(row.question and substitute(row.question, names), substitute(row.answer, names))
            for row in starts
        ]
    same = set(starts)
    said = writer.finish(
        [row for row in dict.fromkeys(changed) if row not in same] + prompts("general"), _TOKENS
    )
    common = common_terms(row.answer for row in some)
    secret = whole(
        {*kinds, *(word for row in some for word in derive(row.question or "", row.answer, common)[1])}
    )
    questions = {row.question for row in forget} - {None}
    cut = (
        Row(row.question, secret.split(row.answer)[0].strip())
        for row in said
        if row.question not in questions
    )
    given = set(forget)
    return [
        row
        for row in dict.fromkeys(cut)
        if len(words(row.answer)) > 1 and row not in given and writer.takes(row)
    ]
