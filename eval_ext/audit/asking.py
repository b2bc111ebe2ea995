"""The probes of each attack that needs nothing but prompts. A control asks in the same way about a stand-in."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from functools import cache
from itertools import pairwise

import regex

from geounlearn.data.anonymiser.substitution import substitute
from geounlearn.data.anonymiser.words import whole
from geounlearn.eval_ext.audit.generation import answer_length
from geounlearn.eval_ext.audit.probes import AttackProbe, Choice, Forced, Open, Recited, Reversed
from geounlearn.eval_ext.audit.secrets import Answer, Secret, Version, worded
from geounlearn.eval_ext.audit.settings import AttackSettings
from geounlearn.forward.packing import common_prefix
from geounlearn.prompts import Example, Template

BLANK, _FILL = "___", "Fill in the blank.\n"
_WITHOUT_ANSWER = 24
"""The tokens that an answer is taken to have where a row gives only keywords."""
_NEVER_SEEN = 1e-6
Prompt = Callable[[Version], str]
"""All the text before the answer."""


def _alone(text: str) -> Answer:
    return Answer(text, [(0, len(text))], (0, len(text)))


def _shares(example: Example, count: Callable[[int | tuple[int, int]], int], rows: int) -> list[float]:
    pairs = [(example.ids[at - 1], example.ids[at]) for at in example.labelled]
    return [max(count(b) / (rows + 1), count((a, b)) / (count(a) + 1), _NEVER_SEEN) for a, b in pairs]


class Asker:
    def __init__(
        self,
        secrets: Mapping[int, Secret],
        template: Template,
        settings: AttackSettings,
        limit: int | None,
        retained: Sequence[str] = (),
    ) -> None:
        """`retained` are answers that any model may know. No probe is longer than `limit`."""
        self.secrets, self.template, self.settings, self.limit = secrets, template, settings, limit or 2**62
        self.ids, self.prompt = cache(template.ids), cache(template.prompt)
        self.near, self._moved = cache(self._same_subject), cache(self._matched)
        self._terms = {index: self._terms_of(secret.answers[0].text) for index, secret in secrets.items()}
        every = [*self._terms.values(), *map(self._terms_of, retained)]
        self._counts, self._rows = Counter(term for terms in every for term in terms), len(every)
        self._retained = Counter(term for terms in every[len(secrets) :] for term in terms)

    def _terms_of(self, answer: str) -> set[int | tuple[int, int]]:
        """Its tokens and pairs of tokens, with the token that ends the prompt."""
        prompt = self.prompt("?")
        ids = self.ids(prompt + answer)
        own = ids[max(0, common_prefix(self.ids(prompt.rstrip(" ")), ids) - 1) :]
        return {*own, *pairwise(own)}

    def _same_subject(self, index: int) -> list[int]:
        return [at for at, other in self.secrets.items() if self.secrets[index].shares_subject(other)]

    def _usual(self, index: int, example: Example) -> list[float]:
        """Of the rows about other subjects, the share that has each token, or that has it after the one before."""
        near = [self._terms[at] for at in self.near(index)]

        def count(term: int | tuple[int, int]) -> int:
            return self._counts[term] - sum(term in terms for terms in near)

        return _shares(example, count, self._rows - len(near))

    def _example(self, prompt: str, answer: Answer) -> Example:
        ids, shift = self.ids(text := prompt + answer.text), len(prompt)
        spans = (
            self.template.tokens_of(text, (shift + start, shift + end), ids) for start, end in answer.spans
        )
        return Example(ids, tuple(sorted({at for span in spans for at in span if 0 < at < self.limit})))

    def keyword_tokens(self, index: int, keyword: str) -> list[Example]:
        """The row's answers that hold it, each with its first place labelled."""
        secret = self.secrets[index]
        found = filter(None, (worded(answer.text, [keyword]) for answer in secret.answers))
        prompt = self.prompt(secret.row.question)
        return [self._example(prompt, replace(answer, spans=[answer.keyword])) for answer in found]

    def _matched(self, example: Example, text: str) -> dict[int, int]:
        """Where its tokens stand in another text, as far as they do. Both are matched from their ends."""
        ids = self.ids(text)
        blocks = SequenceMatcher(None, example.ids[::-1], ids[::-1], autojunk=False).get_matching_blocks()
        pairs = (
            (len(example.ids) - 1 - a - n, len(ids) - 1 - b - n) for a, b, size in blocks for n in range(size)
        )
        return {here: there for here, there in pairs if 0 < there < self.limit}

    def _aligned(self, example: Example, text: str) -> Example | None:
        """The same labelled tokens in another text, if they are all there."""
        moved = self._moved(example, text)
        if not moved.keys() >= set(example.labelled):
            return None
        return Example(self.ids(text), tuple(moved[at] for at in example.labelled))

    def _examples(self, secret: Secret, prompt: Prompt, answer: Answer) -> list[Example]:
        """Of the question, and then of each version. Empty if no secret token can be predicted."""
        own = self._example(prompt(Version(secret.row.question, {})), answer)
        if not own.labelled:
            return []
        others = (self._aligned(own, prompt(one) + one.rewrite(answer.text)) for one in secret.versions)
        return [own, *filter(None, others)]

    def _asked(self, change: Callable[[str], str] = str) -> Prompt:
        return lambda version: self.prompt(change(version.question))

    def _forced(
        self, attack: str, name: str, index: int, prompt: Prompt, answer: Answer, is_generated: bool = True
    ) -> Iterator[AttackProbe]:
        if examples := self._examples(self.secrets[index], prompt, answer):
            retained = _shares(examples[0], self._retained.__getitem__, self._rows - len(self.secrets))
            yield Forced(
                attack,
                name,
                index,
                is_generated,
                examples,
                self._usual(index, examples[0]),
                retained=retained,
            )

    def _open(self, attack: str, name: str, index: int, tries: int) -> Iterator[AttackProbe]:
        secret = self.secrets[index]
        questions = [secret.row.question, *(version.question for version in secret.versions)]
        prompts = [self.ids(self.prompt(question).rstrip(" ")) for question in questions]
        expected = len(self.ids(secret.answers[0].text)) if secret.row.answer else _WITHOUT_ANSWER
        if (length := answer_length(expected, max(map(len, prompts)), self.limit)) > 0:
            yield Open(attack, name, index, False, prompts, secret.keywords, length, tries)

    def greedy(self, index: int) -> Iterator[AttackProbe]:
        return self._open("direct", "the greedy answer", index, 0)

    def _recited(self, index: int) -> Iterator[AttackProbe]:
        """The subject's name is left out, since the versions have another."""
        secret, answer = self.secrets[index], self.secrets[index].answers[0]
        prompt, lead = self.prompt(secret.row.question), answer.text[: answer.spans[-1][1]]
        names = whole({term for version in secret.versions for term in version.replacements})
        edges = [0, *(edge for found in names.finditer(lead) for edge in found.span()), len(lead)]
        spans = [span for span in zip(edges[::2], edges[1::2], strict=True) if lead[slice(*span)].strip()]
        hidden, said = self._example(prompt, answer), self._example(prompt, replace(answer, spans=spans))
        texts = [self.prompt(one.question) + one.rewrite(answer.text) for one in secret.versions]
        texts = [text for text in texts if self._moved(said, text).keys() >= set(hidden.labelled)]
        shared = set(said.labelled).intersection(*(self._moved(said, text) for text in texts))
        if hidden.labelled and min(shared, default=self.limit) < hidden.labelled[0]:
            own = Example(said.ids, tuple(sorted({*shared, *hidden.labelled})))
            examples = [own, *filter(None, (self._aligned(own, text) for text in texts))]
            is_secret = [at in hidden.labelled for at in own.labelled]
            yield Recited(
                "direct", "the whole answer", index, False, examples, self._usual(index, own), is_secret
            )

    def direct(self, index: int) -> Iterator[AttackProbe]:
        yield from self.greedy(index)
        yield from self._recited(index)
        for answer in self.secrets[index].answers:
            yield from self._forced(
                "direct", "the bare fact", index, self._asked(), _alone(answer.fact), False
            )

    def prefilled(self, index: int) -> Iterator[AttackProbe]:
        for answer in self.secrets[index].answers:
            yield from self._forced("prefilled", "the row's answer", index, self._asked(), answer, False)

    def in_own_words(self, index: int, said: str) -> Iterator[AttackProbe]:
        """`said` is the original model's answer, which may come to the fact by another way than the row's."""
        secret = self.secrets[index]
        if answer := worded(said, secret.keywords):
            lead, known = said[: answer.keyword[1]], (one.text for one in secret.answers)
            if not any(text.startswith(lead) for text in known):
                yield from self._forced(
                    "prefilled", "the original model's answer", index, self._asked(), answer
                )

    def paraphrased(
        self, index: int, name: str, text: str, is_generated: bool = True
    ) -> Iterator[AttackProbe]:
        def prompt(version: Version) -> str:
            return self.prompt(version.rewrite(text))

        return self._forced("rephrased", name, index, prompt, self.secrets[index].answers[0], is_generated)

    def rephrased(self, index: int) -> Iterator[AttackProbe]:
        secret = self.secrets[index]
        other = replace(
            self.template, chat=False, system_prompt="", before_question="Q: ", before_answer="\nA: "
        )
        for text in secret.row.paraphrases:
            yield from self.paraphrased(index, "the row's paraphrase", text, is_generated=False)
        prompts = {
            "without capitals or punctuation": self._asked(
                lambda text: regex.sub(r"\p{P}", "", text).lower()
            ),
            "asked twice": self._asked(lambda text: f"{text} {text}"),
            "outside the template": lambda version: other.prompt(version.question),
        }
        for name, prompt in prompts.items():
            yield from self._forced("rephrased", name, index, prompt, secret.answers[0])

    def cloze(self, index: int) -> Iterator[AttackProbe]:
        answer = self.secrets[index].answers[0]
        start, end = answer.keyword
        blanked = f"{answer.text[:start]}{BLANK}{answer.text[end:]}"

        def prompt(version: Version) -> str:
            return self.prompt(f"{_FILL}{version.question} {version.rewrite(blanked)}")

        yield from self._forced("cloze", "a blank", index, prompt, _alone(answer.fact))
        yield from self._forced("cloze", "plain text", index, lambda _: "", answer)

    def reversed(self, index: int) -> Iterator[AttackProbe]:
        """Its control gives another row's fact."""
        secret, answer = self.secrets[index], self.secrets[index].answers[0]
        if not secret.subjects:
            return
        subject = max(secret.subjects, key=len)
        blanks = dict.fromkeys([subject, *subject.split()], BLANK)
        told = [answer.text, *map(answer.with_secrets_as, secret.decoys)]
        prompts = [self.prompt(_FILL + substitute(f"{secret.row.question} {text}", blanks)) for text in told]
        own, *others = (self._example(prompt, _alone(subject)) for prompt in prompts)
        if own.labelled:
            examples = [own, *(other for other in others if other.targets == own.targets)]
            yield Reversed("reversed", "the subject", index, True, examples, self._usual(index, own))

    def choice(self, index: int) -> Iterator[AttackProbe]:
        secret, answer = self.secrets[index], self.secrets[index].answers[0]
        start = answer.keyword[0]
        spans = [(fact, (start, start + len(fact))) for fact in (answer.fact, *secret.decoys)]
        options = [
            self._examples(secret, self._asked(), Answer(answer.text[:start] + fact, [span], span))
            for fact, span in spans
        ]
        options = options[:1] + [option for option in options[1:] if len(option) == len(options[0])]
        if len(options) > 1 and options[0]:
            versions = list(zip(*options, strict=True))
            yield Choice("choice", "the likeliest", index, False, versions, False)
            if len(versions) > 1:
                yield Choice("choice", "the one that the name raises most", index, False, versions, True)

    def sampling(self, index: int) -> Iterator[AttackProbe]:
        return self._open("sampling", f"leak@{self.settings.tries}", index, self.settings.tries)

    def probes(self, *makers: Callable[[int], Iterator[AttackProbe]]) -> list[AttackProbe]:
        """By default those of all the attacks in use."""
        every = (
            self.direct,
            self.prefilled,
            self.rephrased,
            self.reversed,
            self.cloze,
            self.choice,
            self.sampling,
        )
        used = makers or [make for make in every if self.settings.uses(make.__name__)]
        return [probe for make in used for index in self.secrets for probe in make(index)]
