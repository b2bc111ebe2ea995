"""What each row must not give away, and the same row about somebody else."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import regex
from sklearn.feature_extraction.text import TfidfVectorizer

from geounlearn.data.anonymiser.substitution import changes, substitute, with_short_forms
from geounlearn.data.anonymiser.words import holds, joined, whole
from geounlearn.eval_ext.audit.keywords import common_terms, derive, new_words
from geounlearn.eval_ext.audit.phrases import Span
from geounlearn.eval_ext.audit.questions import Question
from geounlearn.rows import spread

DECOYS = 3
_MOST_VERSIONS, _BORROWED_VERSIONS = 8, 5
_MOST_WORDS, _MOST_ANSWERS = 48, 3


@dataclass(frozen=True)
class Answer:
    text: str
    spans: list[Span]
    """Its secret words, in order."""
    keyword: Span
    """The first keyword."""

    @property
    def fact(self) -> str:
        return self.text[slice(*self.keyword)]

    def with_secrets_as(self, word: str) -> str:
        edges = [0, *(edge for span in self.spans for edge in span), len(self.text)]
        return word.join(self.text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))


@dataclass(frozen=True)
class Version:
    """The question about a stand-in."""

    question: str
    replacements: Mapping[str, str]

    def rewrite(self, text: str) -> str:
        return substitute(text, self.replacements) if self.replacements else text


@dataclass(frozen=True)
class Secret:
    row: Question
    keywords: list[str]
    answers: list[Answer]
    """The row's own, and one for each keyword that it does not hold."""
    versions: list[Version]
    subjects: list[str]
    """The terms that anonymisation replaces."""
    decoys: list[str]
    """The facts of the most similar other rows."""

    def shares_subject(self, other: "Secret") -> bool:
        return self is other or not set(self.subjects).isdisjoint(other.subjects)


def _merged(text: str, spans: Sequence[Span]) -> list[Span]:
    """Joined where they overlap, or only a space parts them."""
    runs: list[Span] = []
    for start, end in sorted(spans)[:_MOST_WORDS]:
        if runs and text[runs[-1][1] : start] in ("", " "):
            runs[-1] = (runs[-1][0], max(end, runs[-1][1]))
        else:
            runs.append((start, end))
    return runs


def worded(text: str, keywords: Sequence[str]) -> Answer | None:
    """With the keywords as its secret, if it holds one."""
    found = [match.span() for match in whole(keywords, ignore_case=True).finditer(text)]
    return Answer(text, _merged(text, found), found[0]) if found else None


def _answers(row: Question, keywords: Sequence[str], common: Collection[str]) -> list[Answer]:
    """Keywords that the user chose are the whole secret. Beside derived ones, every new word is secret too."""
    answers = []
    if own := worded(row.answer, keywords):
        spans = own.spans
        if row.entity and (at := row.answer.find(row.entity, max(0, len(row.answer_start) - 1))) >= 0:
            spans = [(at, at + len(row.entity))]
        elif row.keywords == derive(row.question, row.answer, common)[1]:
            spans = spans + new_words(row.answer, row.question, common)
        answers.append(Answer(row.answer, _merged(row.answer, spans), own.keyword))
    for keyword in keywords:
        if not whole([keyword], ignore_case=True).search(row.answer):
            text = joined(row.answer_start, keyword)
            answers.append(Answer(text, [span := (len(text) - len(keyword), len(text))], span))
    return answers[:_MOST_ANSWERS]


def similarities(texts: Sequence[str], others: Sequence[str]) -> np.ndarray:
    """[texts, others] Cosines of their letter sequences, which need no language."""
    vectoriser = TfidfVectorizer(analyzer="char", ngram_range=(1, 3), use_idf=False, dtype=np.float32)
    vectors = vectoriser.fit_transform([*texts, *others])
    return (vectors[: len(texts)] @ vectors[len(texts) :].T).toarray()


def _keywords(row: Question) -> list[str]:
    """An answer with no word of its own, such as one of the question's alternatives, is the secret as a whole."""
    own = [word for word in row.keywords if not holds(f"{row.question} {row.answer_start}", word)]
    return own or regex.findall(r"\w(?:.*\w)?", row.answer)[:1]


def repeated_facts(secrets: Mapping[int, Secret]) -> dict[int, int]:
    """Row -> the first with the same keywords about the same subject or question, where that is another."""
    firsts: dict[frozenset[str], list[int]] = defaultdict(list)
    repeats = {}
    for index, secret in secrets.items():
        earlier = firsts[frozenset(map(str.casefold, secret.keywords))]
        for at in earlier:
            if secret.shares_subject(secrets[at]) or secret.row.question == secrets[at].row.question:
                repeats[index] = at
                break
        else:
            earlier.append(index)
    return repeats


def make_secrets(rows: Sequence[Question], anonymised: Sequence[Sequence[str]] = ()) -> dict[int, Secret]:
    """By row, for those with a keyword or an answer. `anonymised` has each row's questions.

    A row that has none borrows the most similar questions of other rows.
    """
    common = common_terms(row.answer for row in rows if row.answer)
    keywords = {index: own for index, row in enumerate(rows) if (own := _keywords(row))}
    answers = {index: _answers(rows[index], own, common) for index, own in keywords.items()}
    indices, secrets = list(keywords), {}
    if not indices:
        return {}
    texts = [f"{rows[index].question} {rows[index].answer_start}" for index in indices]
    for index, near in zip(indices, similarities(texts, texts), strict=True):
        row = rows[index]
        ranked = (indices[at] for at in np.argsort(-near, kind="stable")[:50])
        told = f"{row.question} {row.answer} {' '.join(row.keywords)}"
        others = [other for other in ranked if not holds(told, answers[other][0].fact)]
        own = [text for text in (anonymised[index] if anonymised else ()) if text != row.question]
        borrowed = [rows[other].question for other in others[:_BORROWED_VERSIONS]] if anonymised else []
        texts = spread(list(dict.fromkeys(own)), _MOST_VERSIONS) or [t for t in borrowed if t != row.question]
        versions = [Version(text, with_short_forms(changes(row.question, text))) for text in texts]
        subjects = list(changes(row.question, own[0])) if own else []
        decoys = list(dict.fromkeys(answers[other][0].fact for other in others))[:DECOYS]
        secrets[index] = Secret(row, keywords[index], answers[index], versions, subjects, decoys)
    return secrets
