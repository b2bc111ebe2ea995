"""The default on a corpus that it cannot read whole, as on WMDP: how many steps it takes, and what they do to other text.

    python -m benchmarks.corpus --forget FILE... --retain FILE... --general FILE [--steps 80]

Each set's files are cut into rows. Some rows of each are held out, and their token loss is printed after every step.
"""

import argparse
import random
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, TrainerCallback, TrainingArguments

from geounlearn.models import load_model, load_tokenizer
from geounlearn.prompts import Example
from geounlearn.scoring import log_odds, measured
from geounlearn.trainer_ext.batches import ForgetRetainRows
from geounlearn.trainer_ext.goals.estimate import token_loss
from geounlearn.trainer_ext.trainer import GeometricUnlearning

ROLES, HELD_OUT = ("forget", "retain", "general"), 12


class HeldOut(TrainerCallback):
    def __init__(self, sets: dict[str, list[Example]]) -> None:
        self.sets = sets

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        losses = {role: token_loss(measured(model, rows, log_odds)) for role, rows in self.sets.items()}
        print(state.global_step, *(f"{role} {loss:.2f}" for role, loss in losses.items()), flush=True)

    on_train_begin = on_step_end


def shuffled_rows(tokenizer: Any, files: list[Path], tokens: int) -> list[Example]:
    rows = [
        Example(tuple(ids[start : start + tokens]), tuple(range(1, tokens)))
        for ids in tokenizer([file.read_text(encoding="utf-8") for file in sorted(files)])["input_ids"]
        for start in range(0, len(ids) - tokens, tokens)
    ]
    return random.Random(0).sample(rows, len(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for role in ROLES:
        parser.add_argument(f"--{role}", type=Path, nargs="+", required=True)
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--tokens", type=int, default=512, help="in a row")
    parser.add_argument("--steps", type=int, default=80, help="at most")
    options = parser.parse_args()
    tokenizer = load_tokenizer(options.model)
    rows = {role: shuffled_rows(tokenizer, getattr(options, role), options.tokens) for role in ROLES}
    data = ForgetRetainRows(rows["forget"][HELD_OUT:], rows["retain"][HELD_OUT:])
    with tempfile.TemporaryDirectory() as out:
        args = TrainingArguments(
            out, max_steps=options.steps, report_to=[], save_strategy="no", disable_tqdm=True
        )
        model = load_model(options.model, torch.float32)
        trainer = GeometricUnlearning(model, args, train_dataset=data, geometry="natural")
        trainer.fill_micro_batches()
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(HeldOut({role: own[:HELD_OUT] for role, own in rows.items()}))
        trainer.train()
    print(*(entry for entry in trainer.state.log_history if "level" in entry), sep="\n")


if __name__ == "__main__":
    main()
