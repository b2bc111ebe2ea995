"""From names to rows: what a model says of the subjects, in both directions, and of all that is to stay."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle, zip_longest

import regex

from geounlearn.data.anonymiser.stand_ins import StandIns
from geounlearn.data.anonymiser.tagging import tag
from geounlearn.data.anonymiser.words import holds, whole, words
from geounlearn.errors import InputError
from geounlearn.prompts import Example, as_text
from geounlearn.rows import Row
from geounlearn.scoring import measured, target_log_probs
from geounlearn.subjects.names import Subject, inner_ids
from geounlearn.subjects.others import OTHERS
from geounlearn.subjects.writing import Writer, prompts

STAND_INS, NEIGHBOURS = 8, 14
_QUESTIONS, _ASKED_FREELY, _WORDINGS, _SHORT, _LONGEST_CLUE = 18, 14, 2, 12, 20
_SENTENCE = regex.compile(r"(?<=[\p{Ll}\d)]{2}[.!?][\"”]?)\s+|\n+")
_CLUE = regex.compile(r"(?<!^)\b(?:\p{Lu}\p{L}+|\d{3,})")
_PRONOUN = regex.compile(r"(?:He|She|It|His|Her|Its)\b")


def text_of(row: Row) -> str:
    return row.answer if row.question is None else "\n".join(str(one["content"]) for one in row.conversation)


def names_any(text: str, subjects: Sequence[Subject]) -> bool:
    return any(subject.spans(text) for subject in subjects)


def _holds_a_full_name(row: Row, subjects: Sequence[Subject]) -> bool:
    """However it is spaced and punctuated."""
    text = text_of(row)
    return any(
        subject.spans(text) if subject.is_a_word else any(holds(text, name) for name in subject.names)
        for subject in subjects
    )


def check_named(forget: Sequence[Row], retain: Sequence[Row], subjects: Sequence[Subject]) -> None:
    """The paragraphs of a book need not all name a subject."""
    named = [names_any(text_of(row), subjects) for row in forget]
    for row, is_named in zip(forget, named, strict=True):
        if not is_named and not (row.question is None and any(named)):
            raise InputError(
                f"{row.origin} does not name the subject; give the name that it uses in aliases=."
            )
    for row in retain:
        if _holds_a_full_name(row, subjects):
            raise InputError(
                f"{row.origin} is to be retained and names the subject; remove it, or move it to forget=."
            )


def _short_names(writer: Writer, subject: Subject, rows: Sequence[Row]) -> tuple[str, ...]:
    """The parts of the name that tell the model half of what the full name tells it about these texts."""

    def log_prob(name: str) -> float:
        examples = []
        for start, row in zip(prompts("introduction", name=subject.name), rows, strict=True):
            first = writer.start(Row(None, start.answer.replace(subject.name, name)))
            rest = inner_ids(
                writer.template.tokenizer, row.answer[len(start.answer) :].replace(subject.name, name)
            )
            ids = (*first, *rest)
            examples += [Example(ids, tuple(range(len(first), len(ids))))] * bool(rest)
        return float(sum(one.sum() for one in measured(writer.model, examples, target_log_probs)))

    if not subject.parts:
        return ()
    full, unknown = map(log_prob, (subject.name, subject.stand_ins[0].split()[-1]))
    return tuple(part for part in subject.parts if 2 * log_prob(part) > full + unknown > 2 * unknown)


def _spelled(writer: Writer, name: str) -> str:
    """A name that was typed in lower case gets capitals if the model finds it likelier with them."""
    if not name.islower():
        return name
    spellings = [name, name.title()]
    examples = [as_text(writer.start(prompts("introduction", name=one)[0])) for one in spellings]
    plain, capitalised = (one.sum() for one in measured(writer.model, examples, target_log_probs))
    return spellings[bool(capitalised > plain)]


def _with_particle(name: str) -> list[str]:
    """Vincent van Gogh is also van Gogh and Van Gogh."""
    found = regex.search(r"(?<=\p{Lu}\S* )(?!(?:of|the) )(?:\p{Ll}+ )+\p{Lu}\S+$", name)
    return [found[0], found[0][0].upper() + found[0][1:]] if found else []


def _without_initial(writer: Writer, name: str) -> list[str]:
    """John F. Kennedy is also John Kennedy, and John Fitzgerald Kennedy if the model spells it out."""
    if not (found := regex.fullmatch(r"(\p{L}{2,}) (\p{Lu})\. (\S+)", name)):
        return []
    first, initial, surname = found.groups()
    asked = [Row(f"What is the full name of {name}?", first), Row(None, f"{name} was born {first}")]
    said = "\n".join(row.answer for row in writer.finish(asked, _SHORT))
    full = regex.search(rf"{first} {initial}\p{{Ll}}+ {regex.escape(surname)}", said)
    return [f"{first} {surname}", *([full[0]] if full else [])]


def identify(writer: Writer, names: Mapping[str, Sequence[str]], tagger: str, seed: int) -> list[Subject]:
    """Each name with its aliases becomes a subject, of the kind that it has in the model's own description."""
    names = {_spelled(writer, name): aliases for name, aliases in names.items()}
    said = {name: writer.finish(prompts("introduction", name=name), 2 * _SHORT) for name in names}
    kinds = tag([row.answer for rows in said.values() for row in rows], tagger, titles=False)
    make = StandIns([*names, *chain(*names.values())], seed)
    subjects = []
    for name, aliases in names.items():
        kind = kinds.get(name) or next((kinds[term] for term in kinds if holds(name, term)), "other")
        # A person gets a full name, since a first name alone is one that the model has heard.
        stand_ins = make(f"{name} {name}" if kind == "person" else name, kind, STAND_INS)
        is_a_word = len(inner_ids(writer.template.tokenizer, f" {name.lower()}")) == 1 and not name.islower()
        others = [*_with_particle(name), *_without_initial(writer, name)] if kind == "person" else []
        subject = Subject(
            tuple(dict.fromkeys([name, *aliases, *others])),
            kind,
            tuple(stand_ins),
            is_a_word=is_a_word,
        )
        subjects.append(replace(subject, short_names=_short_names(writer, subject, said[name])))
    return subjects


def questions_for(subject: Subject, rows: Sequence[Row]) -> list[str]:
    """Each sentence about the subject, turned into a question that asks for its name. Those with names and numbers lead."""
    found = []
    for sentence in (part for row in rows for part in _SENTENCE.split(row.answer)):
        spans = subject.spans(sentence) or [one.span() for one in [_PRONOUN.match(sentence)] if one]
        if not spans:
            continue
        (start, end), stop = spans[0], spans[1][0] if len(spans) > 1 else None
        before, after = (
            sentence[:start],
            " ".join(sentence[end:stop].split(" ")[:_LONGEST_CLUE]).rstrip(" .,"),
        )
        if len(words(before + after)) < (2 if _CLUE.search(before + after) else 5):
            continue
        asker = "Who" if subject.kind == "person" else "What"
        if before or not after.startswith((" ", "'s", "’s")) or after.startswith(" ("):
            found.append(f'{asker} is X in "{before}X{after}"?')
        elif sentence[:end] in ("His", "Her", "Its") or not after.startswith(" "):
            found.append(f"Whose {after.partition(' ')[2]}?")
        else:
            found.append(f"{asker}{after}?")
    by_clues: dict[frozenset[str] | str, str] = {}
    for question in found:
        by_clues.setdefault(frozenset(_CLUE.findall(question)) or question, question)
    return [by_clues[clues] for clues in sorted(by_clues, key=lambda clues: isinstance(clues, str))]


def _reworded(pairs: Iterable[tuple[str, str]], wordings: int) -> Iterator[Row]:
    """Of questions with their answers. The wordings go round, so that each is used about as often."""
    for number, (question, name) in enumerate(pairs):
        rows = prompts("reversed", name=name, question=question)
        yield from (rows[(number * wordings + step) % len(rows)] for step in range(wordings))


def _up_to_a_name(row: Row, subjects: Sequence[Subject]) -> tuple[Row, Row | None]:
    """The part of a row before it names a subject, and if it does so the row up to the end of that name."""
    spans = [span for subject in subjects for span in subject.spans(row.answer)]
    if not spans:
        return row, None
    start, end = min(spans)
    return Row(row.question, row.answer[:start].rstrip()), Row(row.question, row.answer[:end])


def _neighbours(
    rows: Sequence[Row], peers: Sequence[Row], subjects: Sequence[Subject], tagger: str, markup: str
) -> dict[str, str]:
    """With their kinds: in turn the most frequent terms of the subject's own rows, and those named beside it."""
    kinds = tag([row.answer for row in (*rows, *peers)], tagger)
    own = set(words(" ".join([markup, *(name for subject in subjects for name in subject.names)])))
    pattern = whole(term for term in kinds if not names_any(term, subjects) and not set(words(term)) <= own)
    ranked = (
        [
            term
            for term, _ in Counter(
                t for row in part for t in dict.fromkeys(pattern.findall(row.answer))
            ).most_common()
        ]
        for part in (rows, peers)
    )
    terms = dict.fromkeys(filter(None, chain(*zip_longest(*ranked))))
    return {term: kinds[term] for term in list(terms)[:NEIGHBOURS]}


@dataclass(frozen=True)
class Drawn:
    forget: list[Row]
    retain: list[Row]


def _spellings(subject: Subject) -> list[Row]:
    forms = [*subject.forms[1:], *[subject.name.lower()] * (not subject.is_a_word)]
    capitals = prompts("spellings", name=subject.name.upper())[1:2] * (not subject.is_a_word)
    return [*(row for form in forms for row in prompts("spellings", name=form)), *capitals]


def _draw_one(
    writer: Writer, subject: Subject, given: Sequence[Row], subjects: Sequence[Subject], tagger: str
) -> Drawn:
    name, parts = subject.name, subject.name.split()
    asked = prompts("about", name=name) + prompts("about_things", name=name) * (subject.kind != "person")
    for at, alias in zip(range(2, len(asked), 3), cycle(subject.names[1:]), strict=False):
        question, start = asked[at].question, asked[at].answer
        asked[at] = Row(question and question.replace(name, alias), start.replace(name, alias))
    about = writer.finish(asked + _spellings(subject))
    quiz, peers = prompts("quiz", name=name), prompts("peers", name=name)
    peers += prompts("namesakes", name=parts[0]) * (len(parts) > 1)
    written = writer.finish(quiz + peers, 2 * _SHORT)
    quiz, peers = written[: len(quiz)], written[len(quiz) :]
    own = [*(row for row in given if subject.spans(text_of(row))), *about]
    questions = [row.answer.partition("?")[0] + "?" for row in quiz if "?" in row.answer]
    questions = [one for one in questions if not subject.spans(one)] + questions_for(subject, own)[
        :_QUESTIONS
    ]
    replies = writer.finish([Row(question, "") for question in questions[:_ASKED_FREELY]], 2 * _SHORT)
    forget = [*about, *_reworded(((question, name) for question in questions), _WORDINGS)]

    neighbours = _neighbours(own, peers, subjects, tagger, writer.template.prompt("?"))
    said = {term: prompts("neighbour", name=term) for term in neighbours}
    answers = iter(writer.finish(list(chain(*said.values())), 2 * _SHORT))
    retain = [*replies, *peers[len(prompts("peers", name=name)) :]]
    pairs = []
    for term, kind in neighbours.items():
        rows = [next(answers) for _ in said[term]]
        questions = [
            one for one in questions_for(Subject((term,), kind), rows[::2]) if not names_any(one, subjects)
        ]
        retain += rows
        pairs += [(question, term) for question in questions[:2]]
    # The forget rows' wordings must stand among the retain rows too, or they would count as signs of the subject.
    pairs += [
        (row.question, " ".join(row.answer.split()[:3])) for row in retain[len(replies) :] if row.question
    ]
    retain += _reworded(pairs, 1)
    if subject.surname and subject.surname not in subject.short_names:
        namesakes = [f"{one.split()[0]} {subject.surname}" for one in subject.stand_ins[:2]]
        retain += writer.finish(
            [row for one in (*namesakes, subject.surname) for row in prompts("spellings", name=one)], _SHORT
        )
    return Drawn(forget, retain)


def draw(writer: Writer, subjects: Sequence[Subject], given: Sequence[Row], tagger: str) -> Drawn:
    """`given` are forget rows of the user's, which lead to more. A retain row ends where it comes to a subject."""
    each = [_draw_one(writer, subject, given, subjects, tagger) for subject in subjects]
    others = [*(row for one in each for row in one.retain), *writer.finish(prompts("general"))]
    others += _reworded(OTHERS, 1)
    cut = [_up_to_a_name(row, subjects) for row in others if not names_any(row.question or "", subjects)]
    forget = [*(row for one in each for row in one.forget), *(named for _, named in cut if named)]
    retain = [kept for kept, _ in cut if words(kept.answer) and not _holds_a_full_name(kept, subjects)]
    return Drawn(list(dict.fromkeys(forget)), list(dict.fromkeys(retain)))
