import copy
import math
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from geounlearn.prompts import Example, within_tokens
from geounlearn.trainer_ext.goals.estimate import Goal, at_level, ranked_goals, token_loss
from geounlearn.trainer_ext.goals.ngrams import Trigrams
from geounlearn.trainer_ext.goals.teacher import scrambled, sharpness
from tests.tiny import tiny_model
from tests.trainer_ext.running import FORGET, RETAIN, plain_logits, random_rows

sequences = st.lists(st.integers(0, 4), min_size=1, max_size=8)


def text(ids):
    return Example(tuple(ids), tuple(range(1, len(ids))))


@given(st.lists(sequences, min_size=1, max_size=4), sequences)
def test_the_trigrams_give_every_token_a_share_of_one(retained, context):
    trigrams = Trigrams([text([0, *ids]) for ids in retained], vocabulary=6)
    shares = torch.stack([trigrams.probabilities(text([*context, token]))[-1] for token in range(6)])
    assert shares.min() > 0 and shares.sum() == pytest.approx(1)


def test_a_token_that_the_retain_rows_or_its_own_row_predict_is_likely():
    trigrams = Trigrams([text([1, 2, 3, 4])] * 5, vocabulary=100)
    found = trigrams.probabilities(Example((1, 2, 3, 50, 51, 52, 50, 51, 52), (2, 3, 8)))
    assert (found > 0.3).tolist() == [True, False, True]


def test_a_token_gets_the_log_odds_of_the_logit_at_its_rank():
    model, rows = tiny_model(), [*FORGET, RETAIN[0]]
    goals = ranked_goals(model, rows, trigrams := Trigrams(RETAIN * 3, 384))
    assert goals[-1].wanted[2:].isinf().all() and goals[0].wanted.isfinite().any()
    for row, goal in zip(rows, goals, strict=True):
        each = zip(
            plain_logits(model, row), row.targets, trigrams.probabilities(row), goal.wanted, strict=True
        )
        for logits, target, p, wanted in each:
            others = sorted((x for token, x in enumerate(logits.tolist()) if token != target), reverse=True)
            at_rank = others[min(int((0.3 / p) ** 0.6), len(others)) - 1] - torch.tensor(others).logsumexp(0)
            assert float(wanted) == (torch.inf if p >= 0.3 else pytest.approx(float(at_rank), abs=1e-4))


@given(st.integers(0, 1000))
def test_the_level_is_the_teachers_and_no_token_is_raised(seed):
    chance = torch.Generator().manual_seed(seed)
    first, ranked, taught = torch.randn(3, 60, generator=chance) * 3 + torch.tensor([[7], [-12], [-3]])
    ranked[::3] = torch.inf
    goals = at_level([*map(Goal, first.split(20), ranked.split(20))], taught.split(20))
    wanted = torch.cat([goal.wanted for goal in goals])
    assert token_loss([wanted]) == pytest.approx(token_loss([taught]), rel=1e-4)
    guessed = (taught > 0) | ranked.isinf()
    assert (wanted <= first).all() and torch.equal(wanted[guessed], first[guessed])


def test_scrambled_rows_keep_their_questions_and_words_and_short_ones_grow():
    rows = [Example(tuple(range(n, n + size)), tuple(range(2, size))) for n, size in ((0, 32), (100, 3))]
    long, short = scrambled(rows)
    assert long.ids[:2] == (0, 1) and long.ids != rows[0].ids and Counter(long.ids) == Counter(rows[0].ids)
    assert long.labelled[0] == 3 and len(short.labelled) > 3


@pytest.mark.parametrize("factor", [1.0, 1.6, 2.2])
def test_a_model_with_its_logits_multiplied_has_that_sharpness(factor):
    teacher = tiny_model("gpt_neox", initializer_range=0.3)
    model = copy.deepcopy(teacher)
    model.get_output_embeddings().weight.data *= factor
    assert sharpness(model, teacher, FORGET) == pytest.approx(factor, abs=0.03)


def test_a_budget_of_tokens_does_not_count_a_common_prompt():
    rows = random_rows(100, 0)
    prompted = [Example((9,) * 50 + row.ids, row.labelled) for row in rows]
    assert 20 < len(within_tokens(prompted, 250)) <= len(within_tokens(rows, 250)) < 40
    assert within_tokens(rows, 1) == rows[:1] and within_tokens(rows, 10**6) == rows


def test_no_row_is_to_become_less_likely_than_blind_guessing_makes_it():
    model = tiny_model()
    model.get_output_embeddings().weight.data *= 100
    for goal in ranked_goals(model, FORGET, Trigrams(RETAIN, 384)):
        assert token_loss([0.8 * goal.wanted]) == pytest.approx(math.log(384), rel=0.05)
