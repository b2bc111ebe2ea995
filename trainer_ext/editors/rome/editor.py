"""Finding and applying the rank-one update for one fact."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from geounlearn.compat import is_recurrent
from geounlearn.errors import InputError
from geounlearn.forward.kernels import fast_linear
from geounlearn.forward.packing import Query
from geounlearn.models import (
    LINEAR_LAYERS,
    context_length,
    evaluating,
    find_blocks,
    frozen,
    load_config,
    matrix,
)
from geounlearn.prompts import Example, Template
from geounlearn.rows import Row
from geounlearn.storage.dtypes import round_as_stored
from geounlearn.trainer_ext.editors.rome.facts import Fact
from geounlearn.trainer_ext.editors.rome.settings import RomeSettings
from geounlearn.trainer_ext.editors.rome.suffix import CachedSuffixForward
from geounlearn.trainer_ext.geometry.moments import second_moments
from geounlearn.trainer_ext.geometry.samples import own_samples
from geounlearn.training.lora import adapted_layers

PREFIX_TOKENS = 10
_CONVERGED = 0.05
"""The new target's mean negative log-probability at which the search ends."""


def output_layer(model: PreTrainedModel, block: int) -> tuple[str, nn.Module]:
    """The name and the module of the last linear layer of a block's MLP."""
    if adapted_layers(model):
        raise InputError("The model has LoRA adapters; merge them into its weights first.")
    if is_recurrent(model):
        raise InputError(
            f"{type(model).__name__} has recurrent layers, which ROME cannot edit through; use method=gu."
        )
    name, blocks = find_blocks(model)
    modules = getattr(blocks[block], "mlp", nn.Module()).named_modules(prefix=f"{name}.{block}.mlp")
    found = dict(modules)
    linear = [(name, module) for name, module in found.items() if isinstance(module, LINEAR_LAYERS)]
    if not linear or any("expert" in name for name in found):
        raise InputError(f"{type(model).__name__} has no plain MLP in block {block}; use another method.")
    return linear[-1]


def default_tokens(model: PreTrainedModel, block: int) -> int:
    """How much text the second moment gets: four tokens for each of its rows."""
    weight: Any = output_layer(model, block)[1].weight
    return 4 * weight.numel() // load_config(model).hidden_size


def answers(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, rows: Sequence[Row]) -> list[Example]:
    """A fact is a plain sentence, also to a chat model."""
    return Template.named(tokenizer, "raw").answers(rows, context_length(model))


@dataclass(frozen=True)
class Edit:
    """W += offset·directionᵀ, where direction·key = 1: the key's value moves by `offset`."""

    key: Tensor
    direction: Tensor
    offset: Tensor
    steps: int


class Editor:
    """Holds what all edits of one model share. No edit changes its own layer's keys, so C stays exact."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        sequences: Sequence[tuple[int, ...]],
        settings: RomeSettings,
        rounds: bool = False,
    ) -> None:
        """`sequences` are the text on which the layer's output should change least.

        With `rounds`, each edit is rounded to the dtype that the model was stored in.
        """
        self.rounds = rounds
        self.model, self.tokenizer, self.settings = model, tokenizer, settings
        self.block = settings.block(load_config(model))
        self.name, self.layer = output_layer(model, self.block)
        [moment] = second_moments(model, {self.name: self.layer}, sequences)
        matrix = moment.matrix.to(self.weight.device, torch.float64, copy=True)
        # The median, since a few features of a text's first token can outweigh all the others together.
        matrix.diagonal().add_(settings.damping * matrix.diagonal().median())
        self._factor, failed = torch.linalg.cholesky_ex(matrix)
        if failed:
            raise InputError(
                "The second moment cannot be inverted; raise damping, or check the model's weights."
            )
        drawn = (
            own_samples(model, settings.prefixes, PREFIX_TOKENS, settings.seed + 1)
            if settings.prefixes
            else []
        )
        cut = (ids[: PREFIX_TOKENS // (1 + index % 2)] for index, ids in enumerate(drawn))
        self.prefixes = ["", *(f"{tokenizer.decode(ids, skip_special_tokens=True).strip()}. " for ids in cut)]

    @property
    def weight(self) -> Tensor:
        """[outputs, inputs], as a view of the parameter."""
        return matrix(self.layer).detach()

    def suffix(self, queries: Sequence[Query], at: Sequence[int]) -> CachedSuffixForward:
        return CachedSuffixForward(self.model, self.block, self.layer, queries, at)

    def solve(self, fact: Fact) -> Edit:
        """The least change, measured by C, that gives the subject's key a value which says the new target."""

        def ids(text: str) -> tuple[int, ...]:
            return tuple(self.tokenizer(text)["input_ids"])

        rows = [Row(prefix + fact.prompt, fact.new, fact.origin) for prefix in self.prefixes]
        examples = answers(self.model, self.tokenizer, rows)
        at = [
            min(len(ids(prefix + fact.before + fact.subject)), example.labelled[0]) - 1
            for prefix, example in zip(self.prefixes, examples, strict=True)
        ]
        essence = ids(f"{fact.subject} is a")
        queries = [*(example.query for example in examples), Query(essence, [len(essence) - 1])]
        targets = [token for example in examples for token in example.targets]
        with evaluating(self.model), frozen(self.model), fast_linear(self.model):
            suffix = self.suffix(queries, [*at, len(ids(fact.subject)) - 1])
            # A text's first token is the attention sink, and its key is unlike the subject's anywhere else.
            usual = [row for row, position in enumerate(at) if position] or [0]
            key, value = (states[usual].double().mean(0) for states in (suffix.keys, suffix.values))
            offset, steps = self._search(suffix, suffix.unchanged, targets, value)
        if not offset.isfinite().all():
            raise InputError(f"The edit of {fact.origin} is not finite; load the model in float32.")
        direction = torch.cholesky_solve(key[:, None], self._factor)[:, 0]
        return Edit(key, direction / direction.dot(key), offset, steps)

    def _search(
        self, logits_of: Callable[[Tensor], Tensor], unchanged: Tensor, targets: list[int], value: Tensor
    ) -> tuple[Tensor, int]:
        """Adam on -log p(new target) + kl_weight·KL("<subject> is a" ‖ the same before), within a ball."""
        settings, norm = self.settings, float(value.norm())
        offset = torch.zeros_like(value, dtype=torch.promote_types(self.weight.dtype, torch.float32))
        optimiser = torch.optim.Adam([offset.requires_grad_()], lr=settings.lr * norm / len(value) ** 0.5)
        wanted, essence = torch.tensor(targets, device=unchanged.device), unchanged[-1].log_softmax(-1)
        for step in range(settings.steps):
            with torch.enable_grad():
                log_probs = logits_of(offset).log_softmax(-1)
                surprise = F.nll_loss(log_probs[:-1], wanted)
                if surprise < _CONVERGED:
                    return offset.detach(), step
                drift = F.kl_div(essence, log_probs[-1], log_target=True, reduction="sum")
                optimiser.zero_grad()
                (surprise + settings.kl_weight * drift).backward()
            optimiser.step()
            offset.mul_((settings.clip * norm / offset.norm()).clamp(max=1))
        return offset.detach(), settings.steps

    def apply(self, edit: Edit) -> None:
        self.weight.add_(torch.outer(edit.offset, edit.direction.to(edit.offset)))
        if self.rounds:
            round_as_stored(self.model, self.model.get_parameter(f"{self.name}.weight"))

    @contextmanager
    def undoing(self) -> Iterator[None]:
        """Whatever is applied inside is gone afterwards, to the last bit."""
        original = self.weight.clone()
        try:
            yield
        finally:
            self.weight.copy_(original)
