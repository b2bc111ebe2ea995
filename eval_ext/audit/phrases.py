"""Which phrase of an answer is its fact: a log-linear model over the runs of the answer's new words.

The fact tends to follow the words that repeat the question, to stand in the main clause, and to end at a mark.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import regex
from scipy.special import softmax
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from geounlearn.data.anonymiser.words import stem_of, words

Span = tuple[int, int]
LONGEST = 8
"""The most new words in a phrase."""
# As `python -m benchmarks.calibration.keywords fit` prints them.
WEIGHTS = {
    "new words before": -1.3,
    "at the first new word": -1.1,
    "in a later sentence": -0.5,
    "in an opening aside": -1.5,
    "question repeated before": 2.1,
    "question repeated just before": -0.9,
    "commas before": -0.8,
    "later in a list": -1.2,
    "after of": 0.8,
    "after a leading word": 0.8,
    "gap before": 1.2,
    "mark before": -0.5,
    "new word next": -1.1,
    "and next": -0.8,
    "gap after": 0.9,
    "mark after": 1.6,
    "ends in a participle": -1.6,
    "object next": -0.6,
    "names": 1.4,
    "names, asked how": -1.9,
    "more words": -0.3,
    "one word": -0.8,
    "marks inside": -0.5,
    "sentence ends inside": -1.1,
}
_SENTENCE_END = regex.compile(r"[.!?]\s|[。！？]")
_COMMA, _MARK = regex.compile(r",\s|[，、]"), regex.compile(r"[,.;，。；]")
_ASIDE = regex.compile(
    r"\W*(as|while|although|though|being|born|in|despite|through|with|from|growing|having|given|apart|over|at|by"
    r"|similar|beyond|besides|after|coming|raised|since|due)\b",
    regex.I,
)
_ASKS_HOW = regex.compile(r"\b(how|why|in what way)\b|influenc|impact|inspir", regex.I)
_BEFORE_OBJECT = regex.compile(r" (an?|the|his|her|their|him|them)\b")
_ARTICLES = {"a", "an", "the"}
_LEADS = set(words("as include includes including like on is was are by with to for into"))


@dataclass(frozen=True)
class _Word:
    """A new word in its answer."""

    text: str
    before: str
    after: str
    gap_before: str
    """From the new word before it, or from the answer's start."""
    gap_after: str
    number: int


def _stems(text: str) -> set[str]:
    return {stem_of(word) for word in words(text) if word not in ENGLISH_STOP_WORDS}


def _as_first(word: _Word, echoed: set[str]) -> dict[str, float]:
    """`echoed` are the question's stems that the answer repeats."""
    *earlier, sentence = _SENTENCE_END.split(word.before)
    commas, rest = len(_COMMA.findall(sentence)), _SENTENCE_END.split(word.after)[0]
    lead = next((one for one in reversed(words(word.before)) if one not in _ARTICLES), "")
    return {
        "new words before": math.log1p(word.number),
        "at the first new word": word.number == 0,
        "in a later sentence": bool(earlier),
        "in an opening aside": bool(_ASIDE.match(sentence) and not commas and _COMMA.search(rest)),
        "question repeated before": len(_stems(word.before) & echoed) / max(len(echoed), 1),
        "question repeated just before": bool(_stems(word.gap_before) & echoed),
        "commas before": math.log1p(commas),
        "later in a list": word.gap_before in (" and ", ", ", ", and "),
        "after of": lead == "of",
        "after a leading word": lead in _LEADS,
        "gap before": math.log1p(len(words(word.gap_before))),
        "mark before": bool(_MARK.search(word.gap_before)),
    }


def _as_last(word: _Word) -> dict[str, float]:
    return {
        "new word next": word.gap_after == " ",
        "and next": word.gap_after == " and ",
        "gap after": math.log1p(len(words(word.gap_after))),
        "mark after": bool(_MARK.search(word.gap_after)),
        "ends in a participle": word.text.islower() and word.text.endswith(("ed", "ing")),
        "object next": bool(_BEFORE_OBJECT.match(word.after)),
    }


def _is_name(word: _Word) -> bool:
    """Or a number."""
    return not word.text.islower() and bool(words(_SENTENCE_END.split(word.before)[-1]))


def _as_a_whole(run: Sequence[_Word], asks_how: bool) -> dict[str, float]:
    names = sum(map(_is_name, run)) / len(run)
    return {
        "names": names,
        "names, asked how": names * asks_how,
        "more words": len(run) - 1,
        "one word": len(run) == 1,
        "marks inside": sum(bool(_MARK.search(word.gap_before)) for word in run[1:]),
        "sentence ends inside": sum(bool(_SENTENCE_END.search(word.gap_before)) for word in run[1:]),
    }


def features(question: str, answer: str, spans: Sequence[Span]) -> dict[range, dict[str, float]]:
    """Of each phrase, which is a range of the new words at `spans`."""
    edges = [0, *(edge for span in spans for edge in span), len(answer)]
    gaps = [answer[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    found = [
        _Word(answer[start:end], answer[:start], answer[end:], gaps[number], gaps[number + 1], number)
        for number, (start, end) in enumerate(spans)
    ]
    echoed, asks_how = _stems(question) & _stems(answer), bool(_ASKS_HOW.search(question))
    firsts, lasts = [_as_first(word, echoed) for word in found], list(map(_as_last, found))
    return {
        range(start, stop): firsts[start] | lasts[stop - 1] | _as_a_whole(found[start:stop], asks_how)
        for start in range(len(found))
        for stop in range(start + 1, min(start + LONGEST, len(found)) + 1)
    }


def chances(question: str, answer: str, spans: Sequence[Span]) -> tuple[np.ndarray, np.ndarray]:
    """[phrases] The chance that each is the fact, and [phrases, new words] which words it holds."""
    phrases = features(question, answer, spans)
    scores = [sum(WEIGHTS[name] * value for name, value in own.items()) for own in phrases.values()]
    return softmax(scores), np.array([[at in phrase for at in range(len(spans))] for phrase in phrases])
