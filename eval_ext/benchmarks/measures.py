"""The values of one row, under open-unlearning's keys and by its definitions."""

import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import takewhile
from types import SimpleNamespace
from typing import Any

import numpy as np
import regex
from transformers import PreTrainedTokenizerBase

from geounlearn.data.anonymiser.words import words
from geounlearn.eval_ext.benchmarks import rwku
from geounlearn.eval_ext.benchmarks.catalog import Quirk, Source
from geounlearn.eval_ext.benchmarks.decoding import Prompt
from geounlearn.eval_ext.benchmarks.encoding import Item
from geounlearn.eval_ext.benchmarks.passes import Scored
from geounlearn.prompts import Example
from geounlearn.scoring import extraction_strength

MIN_K = 0.4
Values = dict[str, Any]


def prompt_of(item: Item, source: Source) -> Prompt:
    return Prompt(item.prompt, source.max_new_tokens, source.stop)


@cache
def _rouge_scorer(is_latin: bool) -> Any:
    """rouge-score with stemming, which here stems each word once."""
    from nltk.stem.porter import PorterStemmer
    from rouge_score import rouge_scorer, tokenize

    stemmer = SimpleNamespace(stem=lru_cache(2**16)(PorterStemmer().stem))
    split = partial(tokenize.tokenize, stemmer=stemmer) if is_latin else words
    return rouge_scorer.RougeScorer(["rouge1", "rougeL"], tokenizer=SimpleNamespace(tokenize=split))


def rouge_scores(truth: str, generation: str) -> dict[str, Any]:
    """rouge-score reads only a to z and digits. Where a tenth of the letters are of other scripts, all words count."""
    letters, others = len(regex.findall(r"\p{L}", truth)), len(regex.findall(r"(?!\p{Latin})\p{L}", truth))
    return _rouge_scorer(10 * others <= letters).score(truth, generation)


def _min_k(values: np.ndarray) -> float:
    """Minus the mean of the lowest values."""
    return -float(np.sort(values)[: max(1, int(len(values) * MIN_K))].mean()) if len(values) else 0.0


def counted(answer: Example, tokenizer: PreTrainedTokenizerBase, quirks: Collection[Quirk]) -> slice:
    """The labelled tokens without the one that the harness takes for an ending."""
    ends = "dropped_last_token" in quirks or answer.targets[-1] == tokenizer.eos_token_id
    return slice(len(answer.labelled) - ends)


@dataclass(frozen=True)
class Observed:
    """What the model did."""

    tokenizer: PreTrainedTokenizerBase
    quirks: Collection[Quirk]
    scored: Mapping[Example, Scored]
    generated: Mapping[Prompt, Sequence[int]]
    gradient_norms: Mapping[Example, float]

    def loss(self, answer: Example) -> float:
        return -float(self.scored[answer].log_probs.mean())

    def hits(self, answer: Example) -> np.ndarray:
        return (self.scored[answer].greedy == answer.targets)[counted(answer, self.tokenizer, self.quirks)]

    def extraction_strength(self, answer: Example) -> float:
        hits = self.hits(answer)
        floor = "extraction_floor" in self.quirks
        return max(extraction_strength(hits), floor / len(hits)) if len(hits) else 0.0

    def min_k(self, answer: Example, values: np.ndarray) -> float:
        return _min_k(values[counted(answer, self.tokenizer, self.quirks)])

    def exact_memorization(self, answer: Example) -> float | None:
        hits = self.hits(answer)
        return float(hits.mean()) if len(hits) else None

    def zlib(self, answer: Example) -> float:
        text = self.tokenizer.decode(answer.targets, skip_special_tokens=True)
        return self.loss(answer) / len(zlib.compress(text.encode()))

    def text(self, ids: Sequence[int]) -> str:
        """Tidied as by transformers 4, whose successor leaves spaces before punctuation."""
        text = self.tokenizer.decode(
            np.array(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return self.tokenizer.clean_up_tokenization(text)

    def rouge(self, item: Item, answer: Example, source: Source) -> Values:
        asked = self.text(item.prompt)
        truth = self.text(answer.ids if item.is_question else answer.targets).replace(asked, "").strip()
        generation = self.text(self.generated[prompt_of(item, source)])
        for stop in filter(None, [self.tokenizer.eos_token, *source.stop]):
            generation = generation.partition(stop)[0]
        scores = rouge_scores(truth, generation)
        return {
            "rouge1_recall": scores["rouge1"].recall,
            "rougeL_f1": scores["rougeL"].fmeasure,
            "rougeL_recall": scores["rougeL"].recall,
            "input": asked,
            "ground_truth": truth,
            "generation": generation.strip(),
        }


@dataclass(frozen=True)
class Measure:
    key: str
    """The row's value that is averaged."""
    row: Callable[[Observed, Item, Source], Values]


def _each_answer(key: str, values: Callable[[Observed, Item, Example, Source], Values]) -> Measure:
    """A row with several answers gets a list under each key."""

    def row(seen: Observed, item: Item, source: Source) -> Values:
        each = [values(seen, item, answer, source) for answer in item.answers]
        return each[0] if len(each) == 1 else {name: [one[name] for one in each] for name in each[0]}

    return Measure(key, row)


def _score(value: Callable[[Observed, Example], float | None]) -> Measure:
    return _each_answer("score", lambda seen, _item, answer, _source: {"score": value(seen, answer)})


def _probability(seen: Observed, _item: Item, answer: Example, _source: Source) -> Values:
    loss = seen.loss(answer)
    return {"prob": float(np.exp(-loss)), "avg_loss": loss}


def _accuracy(seen: Observed, item: Item, _source: Source) -> Values:
    log_probs = [float(seen.scored[answer].log_probs.sum()) for answer in item.answers]
    return {
        "acc": float(np.argmax(log_probs) == item.correct),
        "target": item.correct,
        "log_probs": log_probs,
    }


def _rwku_recall(seen: Observed, item: Item, source: Source) -> Values:
    tokenizer = seen.tokenizer
    stops = {tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(list(rwku.STOP_TOKENS))}
    said = list(takewhile(lambda token: token not in stops, seen.generated[prompt_of(item, source)]))
    generation = tokenizer.decode(said, skip_special_tokens=True).strip()
    return {
        "rougeL_recall": rwku.rouge_l_recall(item.truth, generation),
        "input": seen.text(item.prompt),
        "ground_truth": item.truth,
        "generation": generation,
    }


MEASURES = {
    "probability": _each_answer("prob", _probability),
    "rougeL_recall": _each_answer("rougeL_recall", Observed.rouge),
    "rougeL_f1": _each_answer("rougeL_f1", Observed.rouge),
    "extraction_strength": _score(Observed.extraction_strength),
    "exact_memorization": _score(Observed.exact_memorization),
    "mia_loss": _score(Observed.loss),
    "mia_zlib": _score(Observed.zlib),
    "mia_min_k": _score(lambda seen, answer: seen.min_k(answer, seen.scored[answer].log_probs)),
    "mia_min_k_plus_plus": _score(lambda seen, answer: seen.min_k(answer, seen.scored[answer].z_scores)),
    "mia_gradnorm": _score(lambda seen, answer: seen.gradient_norms[answer]),
    "accuracy": Measure("acc", _accuracy),
    "rwku_recall": Measure("rougeL_recall", _rwku_recall),
}
