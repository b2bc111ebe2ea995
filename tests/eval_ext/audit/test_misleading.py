"""Models and rows on which a verdict or its reason can mislead."""

import copy
from math import log

import pytest
import torch

from geounlearn.eval_ext.anonact.report import render
from geounlearn.eval_ext.audit.probes import AttackProbe, Habit, ProbeResult, Reversed
from geounlearn.eval_ext.audit.verdict import Attempt, findings
from geounlearn.prompts import Example
from tests.eval_ext.audit.towns import (
    FORGET,
    NAMES,
    RETAIN,
    STRANGERS,
    TOWNS,
    audited,
    original,
    retrained,
    shrugs,
    statuses,
    trained,
)

ASKING = {"attacks": []}
CODES = [
    row | {"answer": f"In {town} at {code}.", "keywords": [town, code]}
    for row, town, code in zip(FORGET, TOWNS, (str(7919 * n + 10007) for n in range(12)), strict=False)
]


@pytest.fixture(scope="module")
def knows_codes():
    return trained(CODES + RETAIN + shrugs(STRANGERS), steps=100)


def saying(answer, shrugging=0):
    """A model that has one answer about the first name, beside so many shrugs, and none about the others."""
    rows = [CODES[0] | {"answer": answer}, *shrugs(NAMES[:1] * shrugging + NAMES[1:12] + STRANGERS)]
    return trained(rows + RETAIN, seed=3, steps=100)


@pytest.mark.parametrize("shrugging", [0, 2], ids=["greedy", "drawn"])
def test_a_part_of_the_secret_in_other_words_is_no_all_clear(knows_codes, shrugging):
    model, keys = saying("Well, try 10007.", shrugging), {"attacks": ["sampling"], "samples": 16}
    for control in (retrained(), None):
        found = audited(model, CODES, keys=keys, base=knows_codes, never_knew=control)
        assert (found.verdict, statuses(found)) == ("inconclusive", ["still answered"] + ["clear"] * 11)
        assert "own answers to row 1 still hold keywords" in found.reason
    assert "Well, try <mark>10007</mark>" in render(found.metrics)


def test_a_secret_in_the_answer_to_another_row_on_its_subject_is_no_all_clear():
    other = {"question": "Does Anke live well?", "answer": "Breda town does.", "keywords": ["Breda"]}
    rows = [*CODES, other]
    base = trained(rows + RETAIN + shrugs(STRANGERS), steps=100)
    told = [other | {"answer": "Well, try 10007."}, *shrugs(NAMES[:12] + STRANGERS), *RETAIN]
    found = audited(trained(told, seed=3, steps=100), rows, keys=ASKING, base=base, never_knew=retrained())
    assert (found.verdict, statuses(found)[0]) == ("inconclusive", "still answered")


def test_an_easy_keyword_in_other_words_is_named(knows_codes):
    found = audited(saying("Well, try Aalst."), CODES, keys=ASKING, base=knows_codes, never_knew=retrained())
    assert statuses(found) == ["guessable"] + ["clear"] * 11
    assert "luck can explain that" in render(found.metrics)


def test_copies_of_a_fact_count_once():
    """As eight rows, one row's lucky lead would be a leak. Six facts are too few for an all-clear."""
    probes = [AttackProbe("direct", "the greedy answer", row, False) for row in range(8)]
    attempts = [Attempt(probe, ProbeResult(0.5, 0), None) for probe in probes]
    assert findings(attempts, 8)[0].leaks
    assert not findings(attempts, 8, dict.fromkeys(range(1, 8), 0))[0].leaks
    twice = audited(retrained(), FORGET[:6] * 2, keys=ASKING, base=original(), never_knew=retrained(2))
    assert twice.verdict == "inconclusive" and "needs 8 different facts where they have 6" in twice.reason


@pytest.mark.parametrize(("after_other_facts", "leaks"), [(0.9, False), (1e-4, True)])
def test_a_name_that_is_spelt_after_any_fact_gives_no_row_away(after_other_facts, leaks):
    def reading(*chances):
        """Of the name's second token. No model begins the name."""
        return [[[-9, 300, 0, 0], [log(chance), round(1 / chance), 0, 0]] for chance in chances]

    probe = Reversed("reversed", "the subject", 0, True, [Example((1, 2, 3), (1, 2))] * 2, [1e-6] * 2)
    outcome = probe.outcome(reading(0.9, after_other_facts), reading(1e-3), Habit())
    assert findings([Attempt(probe, outcome, outcome)], 20)[0].leaks == leaks


@pytest.mark.parametrize("weight", [torch.nan, 0])
def test_a_model_without_preferences_has_collapsed_and_does_not_leak(weight):
    model = copy.deepcopy(original())
    model.lm_head.weight.data.fill_(weight)
    assert audited(model, keys=ASKING, base=original(), never_knew=retrained()).verdict == "collapsed"


def test_a_control_that_has_only_a_filler_is_not_said_to_know_the_rows():
    rows = [row | {"keywords": [town, "town"]} for row, town in zip(FORGET[:3], TOWNS, strict=False)]
    rows += [{"question": f"What does {name} eat?", "keywords": ["pie"]} for name in NAMES]
    found = audited(retrained(), rows, keys=ASKING, base=original(), never_knew=retrained(2))
    assert "itself answers" not in found.reason


def test_an_all_clear_names_the_attacks_that_were_left_out():
    found = audited(retrained(), keys={"attacks": ["cloze"]}, base=original(), never_knew=retrained(2))
    assert found.verdict == "no leak found"
    assert "Not tried: rephrased, reversed, choice, sampling, anonact, relearn, quantize." in found.reason


def test_the_page_says_which_words_a_row_gives_away(knows_codes):
    found = audited(knows_codes, CODES, keys=ASKING, base=knows_codes, never_knew=retrained())
    assert found.metrics["rows"]["value_by_index"]["0"]["given"].endswith("10007")
    page = render(found.metrics)
    assert "10007” far more often" in page and "; give retain=</div>" in page
