"""What a model that never saw the forget rows would say of them, estimated from the pretrained model.

The teacher is that model after brief fine-tuning on retain rows, from which it learns their form. Fine-tuning also made
the model to be unlearned overconfident, and a retrained one would be so too, so the teacher's logits are sharpened.
"""

import random
from collections.abc import Collection, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from geounlearn.errors import InputError
from geounlearn.forward.packing import Pack
from geounlearn.models import context_length, load_model
from geounlearn.prompts import Example, within_tokens
from geounlearn.scoring import log_odds, measured
from geounlearn.training.finetuning import AdamSteps
from geounlearn.training.memory import Job

STEPS, STEP_TOKENS = 16, 900
_RATE = 0.05
"""The teacher's first learning rate, as a share of the root mean square by which fine-tuning moved a weight."""
_PROBE_TOKENS, _PHRASE, _FEWEST_PHRASES = 3000, 3, 4
_SHARPNESSES = (1.0, 1.25, 1.5, 1.75, 2.0, 2.4, 3.0)
_NOISE = 1.25
"""An overfitted model is noisier as well as sharper. docs/results.md says where this was measured."""


def teacher_bytes(job: Job) -> int:
    """The teacher, and for each weight that it trains a gradient, a float32 copy and Adam's state."""
    return job.compute_size * (job.shape.parameters + job.trained) + 12 * job.trained


def _load(
    pretrained: str, model: PreTrainedModel, trained: Collection[str], dtype: torch.dtype
) -> PreTrainedModel:
    teacher = load_model(pretrained, dtype).to(model.device).eval()
    shapes = [{name: p.shape for name, p in one.named_parameters()} for one in (model, teacher)]
    if different := [name for name in trained if shapes[0][name] != shapes[1].get(name)]:
        raise InputError(
            f"pretrained={pretrained} has another architecture than the model ({different[0]} differs); "
            "name the model that it was fine-tuned from, or leave pretrained out."
        )
    for name, parameter in teacher.named_parameters():
        parameter.requires_grad_(name in trained)
    return teacher


def _moved(model: PreTrainedModel, teacher: PreTrainedModel, trained: Collection[str]) -> float:
    pairs = [(model.get_parameter(name).detach(), teacher.get_parameter(name).detach()) for name in trained]
    squares = sum(float((ours.to(first) - first).float().square().sum()) for ours, first in pairs)
    return (squares / sum(first.numel() for _, first in pairs)) ** 0.5


def _fine_tune(teacher: PreTrainedModel, retain: Sequence[Example], rate: float) -> None:
    """One epoch at a falling rate, on rows from all over the set."""
    rows, adam = within_tokens(retain, STEPS * STEP_TOKENS), AdamSteps(teacher)
    steps = min(STEPS, len(rows))
    for step in range(steps):
        adam.step(rows[step::steps], rate * (1 - step / steps))


def scrambled(rows: Sequence[Example], limit: int | None = None, length: int = _PHRASE) -> list[Example]:
    """Text of the rows' kind that no model has seen: each answer's phrases in a random order.

    A short answer borrows phrases from the next ones. The first token, which is told by the question alone, is not labelled.
    """
    chance, found = random.Random(0), []
    phrases = [[row.targets[at : at + length] for at in range(0, len(row.labelled), length)] for row in rows]
    for index, row in enumerate(rows):
        own = [*phrases[index]]
        own += [phrases[(index + n) % len(rows)][0] for n in range(1, _FEWEST_PHRASES - len(own) + 1)]
        chance.shuffle(own)
        ids = (*row.ids[: row.labelled[0]], *chain(*own))[:limit]
        found.append(Example(ids, tuple(range(row.labelled[0] + 1, len(ids)))))
    return [row for row in found if row.labelled]


def _entropies(model: PreTrainedModel, rows: Sequence[Example], sharpnesses: Sequence[float]) -> np.ndarray:
    def entropy(logits: Tensor, _targets: Tensor, _pack: Pack) -> Tensor:
        return torch.stack([torch.special.entr((s * logits).softmax(-1)).sum(-1) for s in sharpnesses], dim=1)

    return torch.cat(measured(model, rows, entropy)).mean(0).numpy()


def sharpness(model: PreTrainedModel, teacher: PreTrainedModel, rows: Sequence[Example]) -> float:
    """The factor on the teacher's logits at which both are equally sure of text that neither has seen."""
    probe = scrambled(within_tokens(rows, _PROBE_TOKENS), context_length(model))
    (own,), theirs = _entropies(model, probe, [1.0]), _entropies(teacher, probe, _SHARPNESSES)
    return float(np.interp(-own, -theirs, _SHARPNESSES))


def shuffled_log_odds(model: PreTrainedModel, rows: Sequence[Example]) -> list[Tensor]:
    """Of the answers' tokens in a random order. Without having seen the rows, it would still find them easier than that."""
    probe = scrambled(within_tokens(rows, _PROBE_TOKENS), context_length(model), length=1)
    return measured(model, probe, log_odds)


def teacher_log_odds(
    model: PreTrainedModel,
    pretrained: str,
    forget: Sequence[Example],
    retain: Sequence[Example],
    trained: Collection[str],
    dtype: torch.dtype,
) -> tuple[list[Tensor], float]:
    """The sharpened teacher's log-odds of each forget row's tokens, and its sharpness. Only `trained` are fine-tuned."""
    teacher = _load(pretrained, model, trained, dtype)
    known = teacher.get_input_embeddings().weight.shape[0]
    if max(max(row.ids) for row in chain(forget, retain)) >= known:
        raise InputError(f"The rows have tokens that pretrained={pretrained} lacks; leave pretrained out.")
    if not (moved := _moved(model, teacher, trained)):
        raise InputError(
            f"pretrained={pretrained} has the model's own weights in the layers that train; name the model from "
            "before it was fine-tuned on the rows, or leave pretrained out."
        )
    _fine_tune(teacher, retain, _RATE * moved)
    factor = _NOISE * sharpness(model, teacher, forget)
    return measured(teacher, forget, lambda logits, y, _: log_odds(factor * logits, y)), factor
