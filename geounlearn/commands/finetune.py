from __future__ import annotations

import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from geounlearn.outputs import check_free, new_folder
from geounlearn.rows import read_rows
from geounlearn.tables import Table

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from geounlearn.training import Trained

logger = logging.getLogger(__name__)


def finetune(
    model: str | Path | PreTrainedModel,
    train: Table,
    *,
    epochs: int = 5,
    lr: float = 5e-5,
    batch_size: int = 8,
    micro_batch_size: int | None = None,
    gradient_checkpointing: bool = False,
    tokenizer: str | Path | PreTrainedTokenizerBase | None = None,
    template: str | None = None,
    system_prompt: str | None = None,
    seed: int = 0,
    out: str | Path | None = None,
) -> Trained:
    """Teach a model some rows, and save it.

    Example:
        geounlearn finetune model=EleutherAI/pythia-70m train=rows.jsonl epochs=20 lr=1e-4 out=taught

    Args:
        model: A hub name, a folder, or a loaded model, which is trained in place.
        train: A file or a list of rows, each with `question` and `answer`, or with `text`.
        batch_size: Rows per optimiser step.
        micro_batch_size: Rows in memory at once. It does not change the result.
        tokenizer: By default the model's own.
        template: chat, plain or raw. By default chat if the tokenizer has a chat template, else plain.
        out: A new or empty folder. By default a new one under outputs/.
    """
    check_free(out)
    rows = read_rows(train, "train")

    import torch

    from geounlearn.finetuning import teach
    from geounlearn.models import context_length, load_model, load_tokenizer
    from geounlearn.prompts import Template
    from geounlearn.training import Schedule, save

    schedule = Schedule(lr, epochs, batch_size, micro_batch_size, seed, gradient_checkpointing)
    prompts = Template.named(load_tokenizer(model, tokenizer), template, system_prompt)
    loaded = load_model(model, torch.float32)
    examples = prompts.examples(rows, context_length(loaded))
    trainer = teach(loaded, prompts.tokenizer, examples, schedule, new_folder(out, "finetune"))
    used = {"template": template, "system_prompt": system_prompt}
    result = save(trainer, used | asdict(schedule))
    logger.info("Saved the model in %s", result.out)
    return result
