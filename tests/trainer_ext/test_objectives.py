"""Each objective beside its formula, written plainly, one row at a time."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F

from geounlearn.prompts import Example
from geounlearn.trainer_ext.objectives import OBJECTIVES
from geounlearn.trainer_ext.objectives.margin import margin
from geounlearn.trainer_ext.objectives.terms import Batch
from geounlearn.trainer_ext.reference import Reference
from tests.tiny import tiny_model
from tests.trainer_ext.running import (
    ALTERNATES,
    FORGET,
    RETAIN,
    at,
    gradient,
    nll,
    plain_log_probs,
    plain_logits,
    run,
    teach,
)


def logits(model, rows):
    return torch.cat([plain_logits(model, row) for row in rows])


def formula(name, model, reference):
    rows = [plain_log_probs(model, row) for row in FORGET]
    log_p = torch.cat(rows)
    p = log_p.detach().exp()
    true = F.one_hot(torch.tensor([token for row in FORGET for token in row.targets]), 384).bool()
    later = torch.tensor([index > 0 for row in FORGET for index in range(len(row.labelled))])
    now = logits(model, FORGET)

    def ratio(some):
        return torch.stack(
            [(plain_log_probs(model, row) - plain_log_probs(reference, row)).sum() for row in some]
        )

    kept = [token for row in RETAIN for token in row.targets]
    rare = [1 / (1e-4 + p.new_tensor([kept.count(y) / len(kept) for y in row.targets])) for row in FORGET]
    shown = [p.new_tensor([row.ids[at] in row.ids[:at] for at in row.labelled]) for row in FORGET]
    rare = [weights * 0.02**repeats for weights, repeats in zip(rare, shown, strict=True)]
    rare = [torch.stack([u * (-row[:i].sum() / row.sum()).exp() for i, u in enumerate(row)]) for row in rare]
    weight = torch.cat([row / row.mean() for row in rare])
    odds = log_p - (1 - log_p.exp()).log()
    return {
        "margin": lambda: (weight * F.softplus(odds + 8)).mean() + nll(model, RETAIN),
        "grad_diff": lambda: log_p.mean() + nll(model, RETAIN),
        "grad_ascent": lambda: log_p.mean(),
        "wga": lambda: (p * log_p).mean() + nll(model, RETAIN),
        "satimp": lambda: 0.1 * (p**5 * (1 - p) * log_p).mean() + nll(model, RETAIN),
        "npo": lambda: -20 * F.logsigmoid(-0.1 * ratio(FORGET)).mean() + nll(model, RETAIN),
        "dpo": lambda: (
            -20 * F.logsigmoid(0.1 * (ratio(ALTERNATES) - ratio(FORGET))).mean() + nll(model, RETAIN)
        ),
        "simnpo": lambda: -sum(F.logsigmoid(-4.5 * row.mean()) for row in rows) / 4 / 18 + nll(model, RETAIN),
        "undial": lambda: F.cross_entropy(now, (logits(reference, FORGET) - 10 * true).softmax(-1)),
        "ceu": lambda: F.cross_entropy(
            now[later], now.detach().masked_fill(true, -math.inf).softmax(-1)[later]
        ),
    }[name]()


@pytest.fixture(scope="module")
def taught():
    """It half knows the forget rows, so that the weights of WGA, SatImp and SimNPO matter."""
    return teach(tiny_model("gpt2", dtype=torch.float64), FORGET, until=0.7)


@pytest.mark.parametrize("name", [name for name in OBJECTIVES if name != "goal"])
def test_loss_and_gradient_follow_the_formula_under_accumulation(name, taught):
    model, reference = copy.deepcopy(taught), copy.deepcopy(taught).requires_grad_(False)
    args = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "max_steps": 2}
    seen = run(model, args=args, objective=name, geometry="none")
    loss = formula(name, at(model, seen.weights[1]), reference)
    assert seen.logs[1]["loss"] == pytest.approx(loss.item(), abs=1e-4)
    torch.testing.assert_close(seen.gradients[1], gradient(model, loss))


def test_margin_spares_a_token_that_the_row_has_shown():
    row = Example((1, 7, 8, 7, 9, 9), (3, 4, 5))
    batch = Batch(tiny_model().eval(), Reference(), [row])
    spared, even = (margin(batch, beta=8, rarity=1e-4, copied=copied, taper=0) for copied in (0.25, 1))
    assert (spared / even).tolist() == pytest.approx([0.5, 2, 0.5])


def test_retain_kl_is_from_the_model_as_it_was(taught):
    model = copy.deepcopy(taught)
    seen = run(model, objective="grad_diff", geometry="none", retain_loss_type="KL", alpha=3.0, gamma=0.5)
    then, now = logits(taught, RETAIN).log_softmax(-1).detach(), logits(at(model, seen.weights[2]), RETAIN)
    divergence = (then.exp() * (then - now.log_softmax(-1))).sum(-1).mean()
    assert seen.logs[2]["retain_loss"] == pytest.approx(divergence.item())
    torch.testing.assert_close(seen.gradients[2], gradient(model, 3 * divergence - 0.5 * nll(model, FORGET)))


@pytest.mark.parametrize("name", [name for name in OBJECTIVES if name != "goal"])
def test_a_reference_model_is_kept_only_where_the_loss_needs_one(name):
    seen = run(tiny_model(), args={"max_steps": 1}, objective=name, geometry="activation")
    assert (seen.trainer.reference.model is not None) == (name in ("dpo", "undial"))
