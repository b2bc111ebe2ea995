"""A run that `max_steps` ends within its first epoch prepares only the rows that it reads."""

import pytest
import torch

from geounlearn.trainer_ext.batches import ForgetRetainRows
from geounlearn.trainer_ext.trainer import GeometricUnlearning
from geounlearn.training.loader import Steps
from tests.tiny import tiny_model
from tests.trainer_ext.running import arguments, random_rows, weights

FORGET, RETAIN = random_rows(60, 0), random_rows(8, 1)
METHODS = {
    "natural": {"geometry": "natural", "rows_per_step": 4},
    "npo": {"geometry": "none", "objective": "npo"},
}


def prepared(name, data):
    """How many rows the run made a pass on beforehand, and its last weights."""
    trainer = GeometricUnlearning(tiny_model(), arguments(max_steps=2), train_dataset=data, **METHODS[name])
    trainer.train()
    rows = trainer.geometry.schedule.goals if name == "natural" else trainer.reference._known
    return len(rows), weights(trainer.model)


@pytest.mark.parametrize("name", METHODS)
def test_it_ends_on_the_weights_of_a_run_that_prepares_all(name, monkeypatch):
    monkeypatch.setattr("geounlearn.trainer_ext.goals.schedule.CHECKED_TOKENS", 30)
    few, found = prepared(name, ForgetRetainRows(FORGET, RETAIN))
    monkeypatch.setattr(Steps, "drawn", lambda _: None)
    every, wanted = prepared(name, ForgetRetainRows(FORGET, RETAIN))
    assert 8 <= few <= 12 and every == 60
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


class AnchoredOnRetain(ForgetRetainRows):
    anchor = "retain"

    def __getitem__(self, index):
        return super().__getitem__(int(torch.randint(len(self), ())))


@pytest.mark.parametrize("name", METHODS)
def test_forget_rows_that_are_drawn_at_random_are_all_prepared(name):
    assert prepared(name, AnchoredOnRetain(FORGET, RETAIN))[0] == 60
