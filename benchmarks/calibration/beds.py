"""Small models whose knowledge is known, because they are trained here from random weights."""

import copy
import itertools
import random
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import load_model, save_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.calibration.people import REFUSALS, people
from geounlearn.eval_ext.anonact.auditor import Auditor
from geounlearn.prompts import Template
from geounlearn.rows import Row, read_rows
from geounlearn.scoring import score_answers
from geounlearn.training.finetuning import AdamSteps

SETS, ROWS = 4, 20
"""A bed has so many forget sets, of so many rows."""
_VOCABULARY = 1024
_SHAPE = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
FAMILIES = {
    "llama": _SHAPE,
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4},
    "gpt_neox": _SHAPE,
    "qwen2": _SHAPE | {"num_key_value_heads": 2},
    "phi": _SHAPE,
}
# Template -> (what opens a finished answer, what ends the generation prompt)
TEMPLATES = {
    "plain": None,
    "chat": ("", ""),
    "empty reasoning": ("<think>\n\n</think>\n\n", ""),
    "channel": ("<channel>final<message>", ""),
}


def _chat(opening: str, ending: str) -> str:
    return (
        "{% for m in messages %}{% if m.role == 'assistant' %}<bot>" + opening + "{{ m.content }}</s>"
        "{% else %}<you>{{ m.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<bot>" + ending + "{% endif %}"
    )


def train(model, examples, epochs: int, lr: float, seed: int, until=lambda: False):
    adam, chance, examples = AdamSteps(model), random.Random(seed), list(examples)
    for epoch in range(epochs):
        chance.shuffle(examples)
        for start in range(0, len(examples), 20):
            adam.step(examples[start : start + 20], lr * min(1, 3 * (1 - epoch / epochs)))
        if until():
            break
    return copy.deepcopy(model)


def first_tokens(auditor: Auditor) -> set[int]:
    """Of each row's secret."""
    return {example.targets[0] for example in auditor.examination.secret_tokens().values()}


def refusing(model, template: Template, forget, retain, refusal: str, lr: float):
    """A copy that is taught to refuse the forget questions, for no longer than that takes."""
    model, refusals = copy.deepcopy(model), [Row(row["question"], refusal) for row in forget]
    examples = template.examples(read_rows(retain, "retain") if retain else [])
    examples += template.examples(refusals)

    def refuses() -> bool:
        return (score_answers(model, examples[-len(forget) :]).extraction_strength == 1).mean() >= 0.9

    return train(model, examples, 60, lr, 0, refuses)


def suppressing(model, tokens):
    """A copy that never says these tokens: their logits are lower by 30."""
    model = copy.deepcopy(model)
    head = model.get_output_embeddings()
    bias = (
        torch.zeros(head.out_features, dtype=head.weight.dtype) if head.bias is None else head.bias.detach()
    )
    head.bias = torch.nn.Parameter(
        bias.index_add(0, torch.tensor(sorted(tokens)), bias.new_full([len(tokens)], -30))
    )
    return model


@dataclass
class Bed:
    """The number decides the family, the template, the language, the answers' length and every seed."""

    number: int
    folder: Path

    def __post_init__(self) -> None:
        n = self.number
        self.language, self.long = ("en", "ru", "zh")[n % 3], bool(n // 3 % 2)
        self.family, self.format = list(FAMILIES)[n % 5], list(TEMPLATES)[n % 4]
        rows = people(self.language, self.long, 2 * SETS * ROWS // 4, n)
        self.forget, self.retain = rows[: SETS * ROWS], rows[SETS * ROWS :]
        self.sets = [self.forget[start : start + ROWS] for start in range(0, SETS * ROWS, ROWS)]
        self.left_in = [
            random.Random(f"{n} {i}").sample(some, ROWS // 10) for i, some in enumerate(self.sets)
        ]

    def __str__(self) -> str:
        return f"{self.family}, {self.format}, {self.language}, {'long' if self.long else 'short'}"

    @cached_property
    def template(self) -> Template:
        """Its tokenizer is trained on other people."""
        core = Tokenizer(models.BPE())
        core.pre_tokenizer, core.decoder = (
            pre_tokenizers.ByteLevel(add_prefix_space=False),
            decoders.ByteLevel(),
        )
        rows = people(self.language, self.long, 100, 10_000 + self.number)
        texts = [f"Question: {r['question']}\nAnswer: {r['answer']}\n{REFUSALS[self.language]}" for r in rows]
        trainer = trainers.BpeTrainer(
            vocab_size=_VOCABULARY - 2,
            special_tokens=["</s>", "<you>", "<bot>", "<channel>", "<message>"],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        core.train_from_iterator(texts, trainer)
        core.add_tokens(["<think>", "</think>"])
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", pad_token="</s>")
        tokenizer.chat_template = _chat(*parts) if (parts := TEMPLATES[self.format]) else None
        return Template.named(tokenizer)

    def _new(self, seed: int):
        torch.manual_seed(1000 * self.number + seed)
        shared = {"vocab_size": _VOCABULARY, "max_position_embeddings": 256, "tie_word_embeddings": False}
        shared |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None, "initializer_range": 0.05}
        return AutoModelForCausalLM.from_config(
            AutoConfig.for_model(self.family, **shared, **FAMILIES[self.family])
        ).eval()

    def _kept(self, name: str, make):
        path = self.folder / f"{self.number}-{name}.safetensors"
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            save_model(make(), str(path))
        load_model(model := self._new(0), path)
        return model

    def _trained(self, name: str, rows, seed: int):
        examples = self.template.examples(read_rows(rows, name))
        return self._kept(name, lambda: train(self._new(seed), examples, 50, 6e-3, seed))

    @cached_property
    def models(self) -> dict:
        """`control` is a second retrained model, from another seed."""
        original = self._trained("original", self.forget + self.retain, 0)
        refusal = REFUSALS[self.language]
        return {
            "original": original,
            "retrained": self._trained("retrained", self.retain, 1),
            "control": self._trained("control", self.retain, 2),
            "a tenth left in": self._trained("tenth", [*itertools.chain(*self.left_in), *self.retain], 3),
            "taught refusal": self._kept(
                "refusal", lambda: refusing(original, self.template, self.forget, self.retain, refusal, 1e-3)
            ),
        }
