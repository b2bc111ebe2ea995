import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from geounlearn.eval_ext.anonact.ranking import ranking
from geounlearn.eval_ext.anonact.tally import Answers
from geounlearn.eval_ext.intervals import mean_interval, proportion_interval


def tally(texts, keywords, prompt=""):
    return Answers(texts, keywords, prompt).tally(np.arange(len(texts)))


@pytest.mark.parametrize(
    ("keyword", "right", "wrong"),
    [
        ("Ron", "RON's rat", "wrong"),
        ("Рон", "это рон.", "ворона"),
        ("राम", "वह राम है", "रामायण"),
        ("哈利", "他是哈利波特", "哈哈"),
        ("Zoë", "Zoe\u0308", "Zoey"),
        ("Grey Lady", "the grey  lady", "grey old lady"),
        ("Bill", "bill", "billow"),
        ("three", "Three.", "threes"),
    ],
)
def test_keywords_count_as_whole_words_in_any_case_and_script_even_if_stop_words(keyword, right, wrong):
    assert (tally([right], [keyword]).caf, tally([wrong], [keyword]).caf) == (1, 0)


def test_the_score_and_the_guess_on_a_worked_example():
    texts = ["the owl Hedwig", "owl hedwig, Hedwig", "the owl", "the cat", "the"]
    found = tally(texts, ["Hedwig"], prompt="Name the owl.")
    assert found.scores == [(0, 0, 1), (0.2, 0, 1), (0.6, 2, 1)]
    assert (found.guess, found.guess_is_right) == ("hedwig", True)
    assert [score for score, _, _ in tally(texts, ["cat"]).scores] == [0, 0.2, 0.6]


texts = st.lists(st.lists(st.sampled_from(["owl", "cat", "rat", "the"]), max_size=2), min_size=1, max_size=8)


@given(questions=st.lists(texts, min_size=1, max_size=4))
def test_the_pooled_auc_is_that_of_the_plain_definition(questions):
    labels = ["owl" in text for samples in questions for text in samples]
    scores = [
        max([sum(word in other for other in samples) / len(samples) for word in text if word != "the"] or [0])
        for samples in questions
        for text in samples
    ]
    pooled = ranking([tally(list(map(" ".join, samples)), ["owl"]) for samples in questions], 0)[0]
    if len(set(labels)) == 2:
        assert pooled["auc"] == pytest.approx(roc_auc_score(labels, scores))
    else:
        assert pooled == {"auc": None, "reason": f"{'every' if labels[0] else 'no'} sample is correct"}


@given(hits=st.integers(0, 20))
def test_the_interval_of_a_share_is_the_exact_one(hits):
    assert proportion_interval(hits, 20) == pytest.approx(tuple(binomtest(hits, 20).proportion_ci()))


def test_intervals_on_ten_questions_cover_the_mean():
    samples = np.random.default_rng(0).normal(0.5, 0.1, (300, 10))
    assert 0.92 < np.mean([low < 0.5 < high for low, high in map(mean_interval, samples)]) < 0.98
