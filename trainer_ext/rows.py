"""What a trainer on forget and retain rows shows to a geometry."""

from typing import Any

import torch
from torch.utils.data import Subset

from geounlearn.errors import InputError
from geounlearn.prompts import Example
from geounlearn.trainer_ext.batches import all_examples, collate, examples_of, original
from geounlearn.trainer_ext.reference import Reference
from geounlearn.trainer_ext.settings import Stopping
from geounlearn.training.trainer import WholeStepTrainer


class ForgetRetainTrainer(WholeStepTrainer):
    stopping: Stopping
    reference: Reference
    _examples: dict[str, list[Example]]

    def examples(self, part: str) -> list[Example]:
        """Every forget or retain row, read once."""
        if part not in self._examples:
            self._examples[part] = all_examples(self.train_dataset, part)
        return self._examples[part]

    def trained_examples(self) -> list[Example]:
        """The forget rows that the steps will read. Anchored on its retain rows, the harness draws any of them."""
        drawn = self.steps.drawn()
        if drawn is None or getattr(self.train_dataset, "anchor", "forget") != "forget":
            return self.examples("forget")
        return all_examples(Subset(self.train_dataset, drawn), "forget")

    def first_item(self) -> Any:
        with torch.random.fork_rng(devices=[]):
            return self.train_dataset[0]

    def _check_rows(self, needs_retain_rows: bool) -> None:
        if len(self.train_dataset) == 0:
            raise InputError("The forget set is empty; give at least one row.")
        if "forget" not in self.first_item():
            raise InputError("The data has no forget rows; each item must be {'forget': ..., 'retain': ...}.")
        if needs_retain_rows and "retain" not in self.first_item():
            raise InputError("There are no retain rows; give some, or use geometry=none with alpha=0.")

    def rows_of(self, item: Any) -> list[Example]:
        parts = [original(item[key]) for key in ("forget", "retain") if key in item]
        return [row for part in parts for row in examples_of(collate([part]))]
