"""The edit's two factors, its units of harm, and the merged weights."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from geounlearn.models import matrix
from geounlearn.prompts import as_text
from geounlearn.scoring import per_token
from geounlearn.subjects import edit, factors
from geounlearn.subjects.recording import Recording
from geounlearn.subjects.sites import sites_at
from tests.tiny import tiny_model

FAMILIES = ["llama", "gpt2", "gpt_neox", "phi3", "gemma", "qwen2_moe"]
TEXT = as_text(tuple(range(2, 22)))
MARKED = {13: "first", 15: "first", 17: "second"}


def _seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def _site(family="llama"):
    return sites_at(tiny_model(family).eval().double(), edit.RECALLING)[-1]


def _inputs(site, count):
    return torch.randn(count, matrix(site.layers[0]).shape[1], generator=_seeded(), dtype=torch.float64)


@given(st.integers(0, 2**16))
def test_a_discriminant_answers_to_its_group_and_not_to_what_others_share_with_it(seed):
    generator = _seeded(seed)
    inputs, labels = torch.randn(400, 64, generator=generator) + 5, torch.zeros(1, 400)
    inputs[:40] += 3 * torch.randn(64, generator=generator)
    inputs[:20] += 3 * torch.randn(64, generator=generator)
    labels[0, :20] = 1
    responses = inputs @ factors.discriminants(inputs, labels)[0]
    assert responses[:20].mean() == pytest.approx(1, abs=1e-3)
    assert responses[20:40].square().mean().sqrt() < 0.15


@pytest.mark.parametrize("family", FAMILIES)
def test_the_sensitivities_are_on_average_the_squared_columns_of_the_jacobian(family):
    site = _site(family)
    token, sizes = _inputs(site, 1), [len(matrix(layer)) for layer in site.layers]

    def shifted(shift):
        hooks = [
            layer.register_forward_hook(lambda _, __, output, part=part: output + part)
            for layer, part in zip(site.layers, shift.split(sizes), strict=True)
        ]
        output = site.module(token)[0]
        for hook in hooks:
            hook.remove()
        return output

    exact = torch.autograd.functional.jacobian(shifted, token.new_zeros(sum(sizes))).square().sum(0)
    found = factors.sensitivities(site, token.expand(4000, -1), _seeded()).mean(0)
    torch.testing.assert_close(found, exact, rtol=0.12, atol=1e-12)


def test_a_few_tokens_that_are_taken_for_the_subject_cost_more_than_a_small_leak_of_the_same_square():
    site = _site()
    picks_the_first = torch.eye(1, matrix(site.layers[0]).shape[1], dtype=torch.float64)
    few, broad = _inputs(site, 400), _inputs(site, 400)
    few[:, 0], broad[:, 0] = torch.arange(400) < 4, 0.1
    sharp, flat = (factors.costs(site, one, picks_the_first, _seeded()).mean() for one in (few, broad))
    assert sharp > 20 * flat


def _edited(family):
    """With a random V, at the last block."""
    model = tiny_model(family).eval()
    site = sites_at(model, edit.RECALLING)[-1]
    (recording := Recording(model, [site.module])).add_inputs([TEXT.ids])
    change = edit.Edit(recording, [site], MARKED, _seeded())
    for values in change.parameters:
        values.detach().normal_(std=0.01, generator=_seeded())
    return model, change


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_the_merged_edit_is_the_one_that_was_trained(family):
    model, change = _edited(family)
    [before] = per_token(model, [TEXT])
    with change.applied():
        [trained] = per_token(model, [TEXT])
    change.merge({}, _seeded())
    torch.testing.assert_close(per_token(model, [TEXT])[0], trained, atol=1e-3, rtol=0)
    assert (trained - before).abs().max() > 0.01
