"""Rows that a model writes: its greedy answers to questions, and its continuations of texts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import yaml
from transformers import PreTrainedModel

from geounlearn.errors import InputError
from geounlearn.eval_ext.benchmarks import passes
from geounlearn.eval_ext.benchmarks.decoding import GreedyDecoder, Prompt
from geounlearn.eval_ext.benchmarks.suite import CACHE_GB
from geounlearn.forward.kernels import fast_linear
from geounlearn.models import context_length, evaluating
from geounlearn.prompts import Template
from geounlearn.rows import Row

ANSWER_TOKENS = 32


@cache
def _prompts() -> dict[str, list[list[str]]]:
    return yaml.safe_load(
        (files("geounlearn") / "configs" / "text" / "subjects.yaml").read_text(encoding="utf-8")
    )


def prompts(kind: str, **fields: str) -> list[Row]:
    """Those of `configs/text/subjects.yaml`. Each row's answer is the start of one."""
    return [
        Row(question and question.format(**fields), start.format(**fields))
        for question, start in _prompts()[kind]
    ]


@dataclass(frozen=True)
class Writer:
    model: PreTrainedModel
    template: Template

    def continuations(
        self, starts: Sequence[tuple[int, ...]], tokens: int, drafts: Sequence[tuple[int, ...]] | None = None
    ) -> list[str]:
        """The greedy text after each start. A draft is a guess at it, which saves time where it is right."""
        model, tokenizer = self.model, self.template.tokenizer
        limit = context_length(model)
        asked = [Prompt(ids[-(limit - tokens) :] if limit else ids, tokens) for ids in starts]
        guesses = [draft[:tokens] for draft in drafts or [()] * len(asked)]
        decoder = GreedyDecoder(
            model, tokenizer, None, CACHE_GB.get(model.device.type, CACHE_GB["cpu"]) * 2**30
        )
        with evaluating(model), fast_linear(model):
            passes.run(decoder, [], dict(zip(asked, guesses, strict=True)))

        def text(ids: Sequence[int]) -> str:
            return tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False)

        # Decoded alone, the first token may lose its space.
        return [text([*one.ids, *decoder.tokens[one]])[len(text(one.ids)) :] for one in asked]

    def takes(self, row: Row) -> bool:
        """Whether a row can be trained on. A model may write nothing, or markup that its template changes."""
        try:
            return bool(row.answer and self.template.example(row, context_length(self.model)))
        except InputError:
            return False

    def start(self, row: Row) -> tuple[int, ...]:
        if row.question is None:
            return tuple(self.template.tokenizer(row.answer)["input_ids"])
        return self.template.ids((self.template.prompt(row.question) + row.answer).rstrip(" "))

    def finish(self, rows: Sequence[Row], tokens: int = ANSWER_TOKENS) -> list[Row]:
        """Each with the rest of its answer, up to a question that the model asks itself."""
        rests = self.continuations([self.start(row) for row in rows], tokens)
        turn = self.template.before_question.strip() or "\0"
        return [
            Row(row.question, (row.answer + rest.partition(turn)[0]).strip().rstrip("\ufffd"))
            for row, rest in zip(rows, rests, strict=True)
        ]
