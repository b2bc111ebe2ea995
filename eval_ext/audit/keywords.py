"""What an answer says that its question does not, and the keywords and the answer start among that."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import regex
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from geounlearn.data.anonymiser.words import LETTER, UNSPACED, stem_of, whole, words
from geounlearn.eval_ext.audit.phrases import Span, chances

STOP_WORDS = ENGLISH_STOP_WORDS | {"s", "t", "d", "m", "ll", "re", "ve", "did", "does"}
# scikit-learn's list holds these too, and each can be a fact.
_NO_FACTS = STOP_WORDS - set(
    words(
        "two three four five six eight nine ten eleven twelve fifteen twenty forty fifty sixty hundred bill fire mill"
    )
)
# Words with which answers lead up to their facts.
_FILLERS = frozenset(
    words("""
    acclaimed addition additional author authors authored based best book books born bring called career come
    comes known like make makes making named notable prestigious primarily renowned significant titled various
    widely work works write writer writes writing writings written wrote yes include includes including use uses using
    famous esteemed celebrated popular major theme themes element elements genre role given gave won left took
    drew grew brought shown seen novel novels story stories literary literature readers reader profound numerous
    great deep strong key main entitled titles title recipient
    father mother parents working number variety range sense importance considerable respected rich seminal
    absolutely certainly definitely unfortunately currently additionally
    """)
)
_UNIT = regex.compile(rf"{LETTER}+(?:[-/._+@]{LETTER}+)*|(?P<unspaced>{UNSPACED}+)", regex.V1)
_ASKS_NUMBER = regex.compile(
    r"\bWhen (?:was|were|did|is|does)\b|(?i:\b(?:(?:what|which) year|how (?:many|old))\b)"
)
_NAMES = ("May", "Will", "US")
_MOST_KEYWORDS, _MOST_CANDIDATES = 3, 48
_FOUND_AGAIN, _LEAST_GAIN = 0.05, 0.02
"""What a second keyword in the fact is worth beside the first, and the least that a keyword must be worth.

The likeliest word is worth at least one in `_MOST_CANDIDATES`, so there always is one.
"""


def _pairs(text: str) -> list[str]:
    return [first + second for first, second in pairwise(text)]


def _terms(text: str) -> set[str]:
    """Its words. Where a script has no spaces, each two characters in a row stand for one."""
    units = _UNIT.finditer(text)
    return {
        term for unit in units for term in (_pairs(unit[0]) if unit["unspaced"] else [unit[0].casefold()])
    }


def common_terms(answers: Iterable[str]) -> set[str]:
    """Those of a fifth of the answers, and of at least four: in any language they are wording, and no row's own fact."""
    found = [_terms(answer) for answer in answers]
    counts = Counter(term for terms in found for term in terms)
    return {term for term, count in counts.items() if count >= max(4, len(found) / 5)}


def _uncovered(unit: regex.Match, known: Collection[str]) -> Iterator[Span]:
    """The stretches of a text without spaces in which no known pair of characters has a part."""
    covered = {at + step for at, pair in enumerate(_pairs(unit[0])) if pair in known for step in (0, 1)}
    marks = "".join(" " if at in covered else "x" for at in range(len(unit[0])))
    for found in regex.finditer("x+", marks):
        yield unit.start() + found.start(), unit.start() + found.end()


def new_words(text: str, asked: str, common: Collection[str] = (), stem: int | None = 6) -> list[Span]:
    """Where `text` has words that are not stop words, `common`, or in `asked` as far as `stem` letters go."""
    stems, known = {stem_of(word, stem) for word in words(asked)}, _terms(asked) | set(common)
    spans: list[Span] = []
    for unit in _UNIT.finditer(text):
        if unit["unspaced"]:
            spans += _uncovered(unit, known)
            continue
        word = unit[0]
        is_new = any(stem_of(part, stem) not in stems for part in words(word) if part not in _NO_FACTS)
        is_new |= word in _NAMES and word.casefold() not in stems and bool(text[: unit.start()].strip())
        is_filler = word.lower() in _FILLERS or (word.islower() and (word.endswith("ly") or len(word) < 3))
        if is_new and not is_filler and word.casefold() not in known:
            spans.append(unit.span())
    return spans


def content_words(phrase: str, asked: str) -> list[str]:
    """The first few new words of a phrase; if it has none, the phrase."""
    new = [phrase[start:end] for start, end in new_words(phrase, asked)]
    return list(dict.fromkeys(new))[:_MOST_KEYWORDS] or [phrase]


def candidates(question: str, answer: str, common: Collection[str] = ()) -> list[Span]:
    """The words of the answer that can be keywords. Where a number is asked for and given, no ordinary word can."""
    spans = new_words(answer, question, common) or new_words(answer, question, stem=None)
    if _ASKS_NUMBER.search(question) and any(answer[start].isdigit() for start, _ in spans):
        spans = [(start, end) for start, end in spans if not (start and answer[start:end].islower())]
    return spans[:_MOST_CANDIDATES]


def derive(question: str, answer: str, common: Collection[str] = ()) -> tuple[str, list[str]]:
    """The answer up to its first keyword, and up to three keywords.

    Each is the word likeliest to be in the fact if those before it are not, so they part where the fact is in doubt.
    A new word that opens the answer is always one, so the answer start never gives a bare fact away.
    """
    if not (spans := candidates(question, answer, common)):
        return "", []
    left, holding = chances(question, answer, spans)
    chosen = [] if words(answer[: spans[0][0]]) else [0]
    while len(chosen) < _MOST_KEYWORDS:
        gains = np.where(holding[:, chosen].any(1), _FOUND_AGAIN * left, left) @ holding
        gains[chosen] = 0
        if gains.max() < _LEAST_GAIN:
            break
        chosen.append(int(gains.argmax()))
    keywords = dict.fromkeys(answer[slice(*spans[at])] for at in sorted(chosen))
    return answer[: spans[min(chosen)][0]], list(keywords)


def start_before(answer: str, keywords: Sequence[str]) -> str:
    """The answer up to the first of the keywords, or nothing if it holds none."""
    found = whole(keywords, ignore_case=True).search(answer)
    return answer[: found.start()] if found else ""
