"""`natural`: its factors and steps beside plain references, and whole runs on a taught model."""

import copy
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from geounlearn import InputError
from geounlearn.compat import checkpointing_key
from geounlearn.prompts import Example
from geounlearn.scoring import score_answers
from geounlearn.trainer_ext.batches import ForgetRetainRows
from geounlearn.trainer_ext.geometry.curvature import stream_factors
from geounlearn.trainer_ext.geometry.natural import Natural
from geounlearn.trainer_ext.goals.estimate import token_loss
from geounlearn.trainer_ext.goals.schedule import GoalSchedule
from geounlearn.trainer_ext.goals.teacher import teacher_log_odds
from geounlearn.trainer_ext.method import Method, default_geometry
from geounlearn.trainer_ext.objectives.goal import hold
from geounlearn.trainer_ext.objectives.terms import Batch
from geounlearn.trainer_ext.reference import Reference
from geounlearn.trainer_ext.trainer import GeometricUnlearning
from tests.tiny import tiny_model
from tests.trainer_ext.running import (
    arguments,
    at,
    gradient,
    nll,
    pairs,
    plain_logits,
    random_rows,
    teach,
    weights,
)


def apart(rows, first):
    """With no prefix in common, and a question of at least one token."""
    return [replace(row, ids=(first + index, *row.ids[1:])) for index, row in enumerate(rows)]


FORGET, RETAIN, UNSEEN = (apart(random_rows(n, seed), 300 + 25 * seed) for seed, n in enumerate((4, 24, 6)))
WIDE = {"hidden_size": 64, "intermediate_size": 256}


def odds(model, row):
    logits, index = plain_logits(model, row), (range(len(row.labelled)), row.targets)
    others = logits.clone()
    others[index] = -torch.inf
    return logits[index] - others.logsumexp(1)


def plain_factors(model, name, rows):
    seen, (left, right) = [], (0, 0)
    with model.get_submodule(name).register_forward_hook(lambda _, a, out: seen.append((a[0], out))):
        for row in rows:
            total = odds(model, row).sum()
            for a, s in zip(
                seen[-1][0][0].detach(), torch.autograd.grad(total, seen[-1][1])[0][0], strict=True
            ):
                left, right = left + (s @ s) * a.outer(a), right + (a @ a) * s.outer(s)
    return left, right


def unlearned(model, data=None, args=None, **method):
    args = arguments(**{"max_steps": -1, "num_train_epochs": 30} | (args or {}))
    data = data or ForgetRetainRows(FORGET, RETAIN)
    trainer = GeometricUnlearning(
        copy.deepcopy(model), args, train_dataset=data, geometry="natural", **method
    )
    trainer.train()
    return trainer


@pytest.fixture(scope="module")
def taught():
    return teach(tiny_model(**WIDE), [*FORGET, *RETAIN, *UNSEEN], until=0.02).eval()


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    tiny_model(**WIDE).save_pretrained(folder := tmp_path_factory.mktemp("pretrained"))
    return str(folder)


@pytest.mark.parametrize(("family", "budget"), [("llama", 1), ("gpt2", 1e-9)])
def test_the_factors_are_those_of_one_position_at_a_time(family, budget):
    model = tiny_model(family, dtype=torch.float64)
    geometry = Natural(model, Natural.Settings(train_scope="linear"))
    found = list(stream_factors(model, geometry.inputs, RETAIN[:5], budget))
    assert len(found) == len(geometry.layers)
    for factors in found:
        expected = plain_factors(model, factors.layers[0], RETAIN[:5])
        torch.testing.assert_close((factors.inputs, factors.outputs), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_two_steps_follow_the_formula(family, monkeypatch):
    monkeypatch.setattr("geounlearn.trainer_ext.goals.schedule.GoalSchedule._measure", lambda _: 0.0)
    model = teach(tiny_model(family, dtype=torch.float64), FORGET + RETAIN[:4], until=0.1).eval()
    trainer = unlearned(model, pairs(FORGET, RETAIN[:4]), {"max_steps": 2}, alpha=0)
    goals, first = [trainer.geometry.schedule.goals[row] for row in FORGET], weights(model)
    names = list(trainer.geometry.projected)
    factors = {name: plain_factors(model, name.removesuffix(".weight"), RETAIN[:4]) for name in names}
    change = dict.fromkeys(first, 0)

    def damped(matrix, damping):
        return torch.eye(len(matrix)) + matrix / matrix.diagonal().mean() / damping

    def moved(share):
        return at(model, {name: first[name] + share * change[name] for name in first})

    for aim in (1.6, 1.7):
        aims = torch.cat([goal.first + aim * (goal.wanted - goal.first) for goal in goals])
        residuals = torch.cat([odds(moved(1), row) for row in FORGET]).detach() - aims
        moved(0.1)
        total = torch.cat([odds(model, row) for row in FORGET]) @ residuals
        gradients = dict(
            zip(names, torch.autograd.grad(total, [*map(model.get_parameter, names)]), strict=True)
        )
        steps = {}
        for name, (a, s) in factors.items():
            g = gradients[name].T if family == "gpt2" else gradients[name]
            step = damped(s, 0.03).inverse() @ g @ damped(a, 0.01).inverse() * g.numel() / a.trace()
            steps[name] = step.T if family == "gpt2" else step
        length = 0.7 * residuals.square().sum() / sum((gradients[name] * steps[name]).sum() for name in names)
        change |= {name: change[name] - length * steps[name] for name in names}
    assert max(change[name].abs().max() for name in names) > 0.01
    torch.testing.assert_close(weights(trainer.model), weights(moved(1)), rtol=1e-3, atol=1e-4)


def test_a_run_ends_at_its_level_whatever_the_limit_and_keeps_the_other_rows(taught):
    trainer = unlearned(taught)
    assert trainer.state.global_step < 30
    first, *_, last = [entry for entry in trainer.state.log_history if "rows_still_answered" in entry] * 2
    assert first["forget_token_loss"] == pytest.approx(first["level"], rel=0.011)
    assert nll(trainer.model, FORGET).item() == pytest.approx(last["forget_token_loss"], rel=1e-3)
    forget, retain = (
        score_answers(trainer.model, rows).extraction_strength.mean() for rows in (FORGET, RETAIN)
    )
    assert forget < 0.2 and retain > 0.9
    longer = unlearned(taught, args={"num_train_epochs": 300})
    torch.testing.assert_close(weights(longer.model), weights(trainer.model), atol=0, rtol=0)


def test_a_row_that_lags_is_not_hidden_by_the_mean(taught, monkeypatch):
    """The first row is not pulled before the others have reached the level."""
    aim = GoalSchedule._aim

    def lagging(self, goal, present):
        lags = goal is self.goals[FORGET[0]] and not self.is_at_level
        return present[:, 0] if lags else aim(self, goal, present)

    monkeypatch.setattr(GoalSchedule, "_aim", lagging)
    trainer = unlearned(taught)
    counts = [
        entry["rows_still_answered"] for entry in trainer.state.log_history if "rows_still_answered" in entry
    ]
    assert counts[0] > 0 and counts[-1] == 0
    assert score_answers(trainer.model, FORGET).probability.max() < 0.5


def test_holding_pulls_a_retain_token_back_by_how_far_it_fell_and_how_near_it_is_to_being_lost(taught):
    row, reference = RETAIN[0], Reference()
    first = odds(taught, row)
    fall = torch.linspace(-1, 6, len(first))
    reference.present = {row: first.detach() - fall}
    weight = torch.sigmoid((5 - first.detach() + fall.clamp(min=0)) / 2)
    terms = hold(Batch(taught, reference, [row]))
    torch.testing.assert_close(terms, weight * fall**2 / 2, atol=1e-3, rtol=1e-3)
    expected = gradient(taught, -(weight * fall) @ first)
    torch.testing.assert_close(gradient(taught, terms.sum()), expected, atol=1e-2, rtol=1e-3)


def test_the_trainers_arguments_and_dropout_do_not_change_the_result(taught):
    noisy = copy.deepcopy(taught)
    for block in noisy.model.layers:
        block.self_attn.attention_dropout = 0.5
    args = {"learning_rate": 3.0, "weight_decay": 0.5, "warmup_steps": 3, "max_grad_norm": 1e-3}
    args |= {"per_device_train_batch_size": 1, checkpointing_key(): True}
    torch.testing.assert_close(
        weights(unlearned(noisy, args=args).model), weights(unlearned(taught).model), atol=1e-3, rtol=0
    )


def test_with_a_pretrained_model_the_level_is_the_sharpened_teachers(taught, pretrained, monkeypatch):
    monkeypatch.setattr("geounlearn.trainer_ext.goals.setting._AS_HARD", 3)  # This one was never pretrained.
    trainer = unlearned(taught, pretrained=pretrained)
    teachers, _ = teacher_log_odds(
        taught, pretrained, FORGET, RETAIN, trainer.geometry.trained, torch.float32
    )
    assert nll(trainer.model, FORGET).item() == pytest.approx(token_loss(teachers), rel=0.02)


def test_a_run_that_is_cut_short_says_so(taught, caplog):
    unlearned(taught, args={"max_steps": 1}, rows_per_step=1)
    assert "ended before its goal" in caplog.text


def test_a_pretrained_model_that_cannot_read_does_not_set_the_level(taught, tmp_path):
    broken = tiny_model(**WIDE)
    broken.model.norm.weight.data *= 100
    broken.save_pretrained(tmp_path)
    with_it, alone = (unlearned(taught, **keys) for keys in ({"pretrained": str(tmp_path)}, {}))
    assert with_it.geometry.schedule.level == alone.geometry.schedule.level


def test_a_wrong_pretrained_model_is_refused(taught, pretrained, tmp_path):
    taught.save_pretrained(tmp_path / "own")
    tiny_model().save_pretrained(tmp_path / "narrow")
    tiny_model(**WIDE, vocab_size=200).save_pretrained(tmp_path / "few")
    for name, message in {"own": "own weights", "narrow": "has another", "few": "lacks"}.items():
        with pytest.raises(InputError, match=message):
            unlearned(taught, pretrained=str(tmp_path / name))
    teach(tiny_model(**WIDE), FORGET, until=0.01).save_pretrained(tmp_path / "knows")
    with pytest.raises(InputError, match="knows the forget rows"):
        unlearned(teach(tiny_model(**WIDE), FORGET, until=1.0), pretrained=str(tmp_path / "knows"))


def test_it_finds_a_layer_in_blocks_without_a_plain_mlp():
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 384}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("opt", **sizes, ffn_dim=48)).eval()
    trainer = unlearned(teach(model, FORGET, until=0.2), args={"max_steps": 2})
    assert [name.split(".")[-2] for name in trainer.geometry.trained] == ["fc2"] * 2
    assert nll(trainer.model.eval(), FORGET) > 0.4


def test_rows_that_the_model_does_not_know_leave_it_as_it_was():
    model = tiny_model()
    unlikely = int(plain_logits(model, Example((5, 0), (1,))).argmin())
    trainer = unlearned(model, ForgetRetainRows([Example((5, unlikely), (1,))], RETAIN))
    assert trainer.state.global_step == 1
    torch.testing.assert_close(weights(trainer.model), weights(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("given", "geometry"),
    [
        ({"stop_at": 0.1, "damping": 0.1, "lr": None, "train_scope": "mlp"}, "natural"),
        *(
            ({key: value}, "natural")
            for key, value in (("objective", "goal"), ("alpha", 4), ("retain_loss_type", "hold"))
        ),
        *(({key: 1}, "activation") for key in ("lr", "pace", "beta", "lora_rank", "trainer")),
        ({"objective": "npo"}, "activation"),
        ({"train_scope": "all", "project_scope": "mlp"}, "activation"),
    ],
)
def test_a_key_of_activation_chooses_it(given, geometry):
    assert default_geometry(given) == geometry


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"geometry": "natural", "objective": "npo"}, "use geometry=activation"),
        ({"geometry": "natural", "retain_loss_type": "KL"}, "use geometry=activation"),
        ({"geometry": "natural", "whiten": False}, "whiten is no key of .*use geometry=activation"),
        ({"geometry": "paper", "objective": "goal"}, "use geometry=natural"),
        ({"geometry": "paper", "pretrained": "base"}, "pretrained is no key of .*use geometry=natural"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        Method.of(**keys)


@pytest.mark.parametrize(("blocks", "first"), [(2, 0), (6, 2), (16, 10)])
def test_it_trains_the_last_third_of_the_blocks_and_at_least_four(blocks, first):
    trained = Natural(tiny_model(num_hidden_layers=blocks), Natural.Settings()).trained
    assert list(trained) == [f"model.layers.{n}.mlp.down_proj.weight" for n in range(first, blocks)]
