"""A run that `max_steps` ends within its first epoch prepares only the rows that it reads."""

import copy

import pytest
import torch

from geounlearn.prompts import Example
from geounlearn.trainer_ext.batches import ForgetRetainRows, as_item, collate, examples_of
from geounlearn.trainer_ext.goals.schedule import GoalSchedule
from geounlearn.trainer_ext.trainer import GeometricUnlearning
from geounlearn.training.loader import Steps
from tests.tiny import tiny_model
from tests.trainer_ext.running import arguments, nll, random_rows, teach, weights

FORGET, RETAIN = random_rows(60, 0), random_rows(8, 1)
METHODS = {
    "natural": {"geometry": "natural", "rows_per_step": 4},
    "npo": {"geometry": "none", "objective": "npo"},
}


@pytest.fixture(autouse=True)
def few_checked(monkeypatch):
    monkeypatch.setattr("geounlearn.trainer_ext.goals.schedule.CHECKED_TOKENS", 60)


def trained(model, data, steps, name="natural"):
    args = arguments(max_steps=steps)
    trainer = GeometricUnlearning(copy.deepcopy(model), args, train_dataset=data, **METHODS[name])
    trainer.train()
    return trainer


def prepared(name, model, data):
    """How many rows the run made a pass on under its first weights, and its last weights."""
    trainer = trained(model, data, 3, name)
    rows = trainer.geometry.schedule.goals if name == "natural" else trainer.reference._known
    return len(rows), weights(trainer.model)


@pytest.fixture(scope="module")
def by_heart():
    return teach(tiny_model(hidden_size=64, intermediate_size=256), FORGET[:24], until=0.5).eval()


@pytest.mark.parametrize("name", METHODS)
def test_it_ends_on_the_weights_of_a_run_that_prepares_all(name, by_heart, monkeypatch):
    monkeypatch.setattr(GoalSchedule, "_measure", lambda _: 0.0)
    data = ForgetRetainRows(FORGET[:24], RETAIN)
    few, found = prepared(name, by_heart, data)
    monkeypatch.setattr(Steps, "drawn", lambda _: None)
    every, wanted = prepared(name, by_heart, data)
    assert 12 <= few <= 19 and every == 24
    assert max((found[key] - first).abs().max() for key, first in weights(by_heart).items()) > 1e-3
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


class AnchoredOnRetain(ForgetRetainRows):
    anchor = "retain"

    def __getitem__(self, index):
        return super().__getitem__(int(torch.randint(len(self), ())))


def test_forget_rows_that_are_drawn_at_random_all_get_their_reference():
    assert prepared("npo", tiny_model(), AnchoredOnRetain(FORGET, RETAIN))[0] == 60


def counting(starts, stride):
    """Rows that follow one rule, so that some stand for all."""
    return [
        Example((1, first, *(base + stride * n for n in range(6))), tuple(range(3, 8)))
        for first in range(300, 340)
        for base in starts
    ]


@pytest.mark.parametrize("kind", [ForgetRetainRows, AnchoredOnRetain])
def test_a_run_on_a_sample_ends_once_the_rows_that_it_did_not_read_are_forgotten(kind):
    forget, retain = counting(range(10, 13), 1), counting(range(100, 103), 2)
    model = teach(tiny_model(hidden_size=64, intermediate_size=256), [*forget[::7], *retain[::7]], until=0.02)
    trainer = trained(model.eval(), kind(forget, retain), 25)
    schedule, steps = trainer.geometry.schedule, trainer.state.global_step
    unread = [row for row in forget if row not in schedule.goals][::5]
    assert steps < 15 and len(schedule.goals) <= len(schedule.checked) + 4 * steps
    assert schedule.is_at_level and not schedule.answered
    assert trainer.state.log_history[-3]["rows_read"] == 4 * steps
    assert nll(trainer.model, unread).item() == pytest.approx(schedule.level, rel=0.25)
    assert nll(trainer.model, retain[::7]) < 0.1


@pytest.mark.parametrize("steps", [2, 5])
def test_rows_that_are_learnt_by_heart_and_not_read_are_not_taken_for_forgotten(steps, by_heart, caplog):
    trainer = trained(by_heart, ForgetRetainRows(FORGET[:24], RETAIN), steps)
    assert not {*trainer.geometry.schedule.checked} & {*trainer.trained_examples()}
    assert "ended before its goal" in caplog.text


def test_an_empty_last_chunk_of_a_corpus_is_left_out():
    empty = {"input_ids": [], "labels": []}
    assert examples_of(collate([empty])) == []
    (row,) = examples_of(collate([empty, as_item(FORGET[0])]))
    assert row == FORGET[0] and {type(token) for token in row.ids} == {int}
