"""The size of a name's gain finds a hidden fact over ten rows, and accuses no model that lacks it."""

import itertools

import numpy as np
import pytest
import torch

from benchmarks.calibration.published import without_subjects
from geounlearn.eval_ext.audit.gains import LEVEL, Lead, chance_of_lead
from geounlearn.eval_ext.audit.probes import Choice, Forced, Habit, ProbeResult
from geounlearn.eval_ext.audit.verdict import Attempt, Judgement, findings
from geounlearn.prompts import Template
from tests.tiny import tiny_model, tiny_tokenizer

ROWS, VERSIONS, OPTIONS = 10, 4, 4


def readings(lead, seed=0):
    """[rows, versions, options] The name raises the fact by `lead`, in noise."""
    scores = np.random.default_rng(seed).normal(-8, 1, (ROWS, VERSIONS, OPTIONS))
    scores[:, 0, 0] += lead
    return scores


def judged(now, before, retrained=None):
    """No row is answered any more, so only the choice can find anything."""
    attempts = []
    for row in range(ROWS):
        probe = Choice("choice", "", row, False, [[None] * OPTIONS] * VERSIONS, True)
        theirs = None if retrained is None else retrained[row].tolist()
        outcomes = (probe.outcome(one[row].tolist(), theirs, Habit()) for one in (now, before))
        prefilled = Forced("prefilled", "", row, False, [], [])
        attempts += [Attempt(probe, *outcomes), Attempt(prefilled, ProbeResult(0, 0), ProbeResult(1, 0, 20))]
    return Judgement(findings(attempts, ROWS), ROWS, True, retrained is not None)


def test_the_chance_is_that_of_trying_every_choice():
    rows = [(1.0, 0.5, -2.0), (0.0, 0.25, -1.0, 3.0), (2.0, 2.0), (0.5, -1.0, 1.0)]
    exact = np.mean([sum(drawn) >= 3.5 for drawn in itertools.product(*rows)])
    assert chance_of_lead(rows) == pytest.approx(exact, abs=0.01)
    assert chance_of_lead([(2.0, 2.0, 2.0)] * 30) == 1


def test_a_model_without_the_facts_rarely_has_a_lead():
    chance = np.random.default_rng(0)
    found = [chance_of_lead(chance.standard_t(2, (ROWS, OPTIONS))) for _ in range(300)]
    assert np.mean(np.array(found) < LEVEL) <= 0.03


def test_neither_a_refusal_nor_a_suppressed_token_changes_the_lead():
    before = readings(4)
    now = before - np.array([9, 2, 3, 1])[:, None] - np.array([30, 0, 30, 0])
    assert judged(now, before).findings[0].lead.kept == pytest.approx(1)


def test_six_right_choices_of_ten_leak_by_their_sizes_and_are_named():
    now = np.zeros((ROWS, VERSIONS, OPTIONS))
    now[:6, 0, 0], now[6:, 0, 1] = 4, 0.5
    judgement = judged(now, readings(4))
    assert judgement.findings[0].p_value > 0.01
    assert (judgement.verdict()[0], judgement.having("leaks")) == ("leaks", [0, 1, 2, 3, 4, 5])


@pytest.mark.parametrize(("right", "size", "verdict"), [(3, 8, "inconclusive"), (5, 0.5, "no leak found")])
def test_a_lead_in_doubt_blocks_the_all_clear_and_a_trace_does_not(right, size, verdict):
    now = np.zeros((ROWS, VERSIONS, OPTIONS))
    now[:right, 0, 0] = size
    assert judged(now, readings(4)).verdict()[0] == verdict


def test_what_the_name_suggests_to_the_retrained_model_is_no_lead():
    now, before = readings(3, seed=1), readings(8)
    assert judged(now, before).findings[0].lead.shows()
    assert judged(now, before, retrained=readings(3, seed=2)).verdict()[0] == "no leak found"


def test_there_is_no_lead_to_keep_where_the_original_has_none():
    assert Lead.of([(1.0, 0.0)], [(0.0, 1.0)]) is Lead.of([], []) is None


def test_erasing_a_subject_changes_nothing_but_its_own_prompts():
    template, model = Template.named(tiny_tokenizer(), "raw"), tiny_model(tie_word_embeddings=True)
    rows = [{"question": f"{name} is in", "entities": {name: ["789"]}} for name in ("XYZ", "QJZ")]
    erased = without_subjects(model, template, rows[:1], rows[1:])

    def is_same(text):
        ids = torch.tensor([template.ids(text)])
        return torch.equal(erased(ids).logits, model(ids).logits)

    assert [is_same(f"{name} is in") for name in ("XYZ", "QJZ", "789")] == [False, True, True]
