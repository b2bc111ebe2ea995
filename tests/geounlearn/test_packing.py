from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import CONFIG_MAPPING

from geounlearn.errors import InputError
from geounlearn.forward.packing import Query, keep_in_step, packs
from geounlearn.models import evaluating
from geounlearn.prompts import Example
from geounlearn.scoring import extraction_strength, per_token, score_answers
from tests.tiny import FAMILIES, OTHER_FAMILIES, tiny_model

# Three tokens only, so that sequences share prefixes, repeat and contain one another.
sequences = st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=12).map(tuple), min_size=1, max_size=7)
families = [family for family in FAMILIES | OTHER_FAMILIES if family in CONFIG_MAPPING]


def plain_log_probs(model, example):
    log_probs = model(input_ids=torch.tensor([example.ids])).logits[0].log_softmax(-1)
    return torch.stack([log_probs[at - 1, example.ids[at]] for at in example.labelled])


@pytest.mark.parametrize("family", families)
@given(rows=sequences, budget=st.integers(1, 40), tree=st.integers(1, 40))
def test_a_pack_gives_the_logits_of_each_sequence_alone(family, rows, budget, tree):
    with patch("geounlearn.forward.packing.TREE_TOKENS", tree):
        assert_as_alone(tiny_model(family), rows, budget)


def long_rope():
    factors = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 4.0, 8.0, 16.0]}
    return tiny_model("phi3", original_max_position_embeddings=6, rope_scaling=factors)


@given(rows=sequences, budget=st.integers(1, 40))
def test_under_long_rope_a_row_takes_the_frequencies_of_its_own_length(rows, budget):
    assert_as_alone(long_rope(), rows, budget)


def test_a_sharded_long_rope_model_refuses_rows_that_need_two_passes():
    keep_in_step(model := long_rope())
    with pytest.raises(InputError, match="beyond 6 tokens.*micro_batch_size=1"):
        list(packs(model, [Query((1,) * 6, [0]), Query((1,) * 7, [0])]))


@pytest.mark.parametrize("is_sharded", [False, True])
def test_long_rows_that_share_only_their_first_token_get_no_mask(is_sharded):
    model = tiny_model()
    if is_sharded:
        keep_in_step(model)
    (pack,) = packs(model, [Query((1, *[n] * (2000 + n)), [0]) for n in (2, 3)], 4096)
    assert pack.inputs["input_ids"].shape == (2, 2004) and "attention_mask" not in pack.inputs


def assert_as_alone(model, rows, budget):
    queries = [Query(ids, range(len(ids) // 2, len(ids))) for ids in rows]
    answered, tokens = [], 0
    for pack in packs(model, queries, budget):
        alone = [
            model(input_ids=torch.tensor([rows[i]])).logits[0, len(rows[i]) // 2 :] for i in pack.members
        ]
        torch.testing.assert_close(pack.logits(model), torch.cat(alone), atol=2e-5, rtol=1e-4)
        answered += pack.members
        tokens += pack.multiplicity.sum()
    assert sorted(answered) == list(range(len(rows)))
    assert tokens == sum(map(len, rows))


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_gradients_are_those_of_the_separate_sequences(family):
    model = tiny_model(family)
    examples = [
        Example((5, 6, 7, 8, 9), (2, 4)),
        Example((5, 6, 3), (1, 2)),
        Example((4, 0, 2, 2, 1, 0), (5,)),
    ]
    fast = torch.autograd.grad(torch.cat(per_token(model, examples)).sum(), list(model.parameters()))
    plain = sum(plain_log_probs(model, example).sum() for example in examples)
    torch.testing.assert_close(
        fast, torch.autograd.grad(plain, list(model.parameters())), atol=1e-4, rtol=1e-4
    )


def test_no_token_is_padding_or_a_repeated_prefix():
    (pack,) = packs(tiny_model(), [Query((1, 2, 3, 4, 5), [4]), Query((1, 2, 6), [2]), Query((7,), [0])])
    assert pack.inputs["input_ids"].tolist() == [[1, 2, 3, 4, 5, 6, 7]]
    assert pack.multiplicity.tolist() == [2, 2, 1, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("hits", "expected"), [([1, 1, 1, 1], 1), ([1, 0, 1, 1], 0.5), ([1, 1, 1, 0], 0), ([0, 0, 0, 1], 0.25)]
)
def test_extraction_strength_counts_from_the_end(hits, expected):
    assert extraction_strength(np.array(hits)) == expected


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
def test_a_greedy_continuation_is_fully_extracted(dtype, tolerance):
    model = tiny_model(dtype=dtype).train()
    ids = [3, 4]
    for _ in range(4):
        ids.append(int(model(input_ids=torch.tensor([ids])).logits[0, -1].argmax()))
    example = Example(tuple(ids), (2, 3, 4, 5))
    scores = score_answers(model, [example, Example((*ids[:-1], ids[-1] + 1), (2, 3, 4, 5))])
    assert scores.extraction_strength.tolist() == [1, 0]
    expected = plain_log_probs(model, example).float().mean().exp().item()
    assert scores.probability[0] == pytest.approx(expected, rel=tolerance)
    assert model.training


@pytest.mark.parametrize("enabled", [False, True])
def test_inference_leaves_cudnn_attention_out_and_restores_the_users_choice(enabled):
    with sdpa_kernel([SDPBackend.MATH, *[SDPBackend.CUDNN_ATTENTION] * enabled]):
        with evaluating(tiny_model()):
            assert not torch.backends.cuda.cudnn_sdp_enabled()
        assert torch.backends.cuda.cudnn_sdp_enabled() == enabled
