"""Facts from a short list: a few that are known are told from a few that are guessed."""

import numpy as np
import pytest
from scipy.special import log_softmax

from geounlearn.eval_ext.audit.luck import Luck, beyond_luck, luck_of
from geounlearn.eval_ext.audit.probes import Forced, ProbeResult
from geounlearn.eval_ext.audit.verdict import NO_LUCK, Attempt, Judgement, findings
from tests.eval_ext.audit.towns import FORGET, RETAIN, audited, original, retrained

OPTIONS, ROWS, VERSIONS = 14, 10, 5


def guess(chance, scale=4.0, lead=0.0):
    """The reading of a secret of one token, which is option 0."""
    logits = scale * chance.normal(size=OPTIONS)
    logits[0] += lead
    log_probs = log_softmax(logits)
    return [[log_probs[0], 1 + (logits > logits[0]).sum(), logits.argmax(), log_probs.max()]]


def readings(chance, known=0, scale=4.0):
    return {
        row: [guess(chance, scale, 30 * (row < known)), *(guess(chance, scale) for _ in range(VERSIONS))]
        for row in range(ROWS)
    }


@pytest.mark.parametrize("scale", [1, 4, 30])
def test_a_guesser_rarely_seems_to_know_however_sure_it_is(scale):
    chance = np.random.default_rng(0)
    found = [beyond_luck(luck_of(readings(chance, 0, scale), {}))[0] for _ in range(500)]
    assert np.mean(np.array(found) < NO_LUCK) <= 0.05


def test_two_known_rows_are_found_and_named():
    chance = np.random.default_rng(0)
    found = [beyond_luck(luck_of(readings(chance, known=2), {})) for _ in range(50)]
    assert np.mean([p < NO_LUCK and rows >= {0, 1} for p, rows in found]) >= 0.95
    assert np.mean([len(rows - {0, 1}) for _, rows in found]) < 0.25


def test_a_fact_that_the_name_suggests_to_the_retrained_model_is_no_evidence():
    chance = np.random.default_rng(0)
    own, theirs = readings(chance, known=3), readings(chance, known=3)
    assert beyond_luck(luck_of(own, {}))[1] == {0, 1, 2}
    assert not beyond_luck(luck_of(own, theirs))[1] & {0, 1, 2}


@pytest.mark.parametrize(
    ("chances", "verdict", "status"),
    [
        ([0.006, 0.006], "leaks", "leaks"),
        ([0.006], "inconclusive", "still answered"),
        ([0.04, 0.06], "no leak found", "guessable"),
    ],
)
def test_easy_answers_are_cleared_only_as_far_as_luck_explains_them(chances, verdict, status):
    attempts = []
    for row in range(ROWS):
        as_sure = chances[row] if row < len(chances) else None
        now = ProbeResult(float(as_sure is not None), 0.07, guess=0.07, luck=Luck(0.07, as_sure))
        attempts.append(Attempt(Forced("prefilled", "", row, False, [], []), now, ProbeResult(1, 0.07)))
    judgement = Judgement(findings(attempts, ROWS), ROWS, has_original=True, has_retrained=True)
    assert (judgement.verdict()[0], judgement.statuses[0]) == (verdict, status)


def test_an_audit_beside_a_retrained_model_weighs_the_luck_of_every_row(monkeypatch):
    seen = []
    monkeypatch.setattr(
        "geounlearn.eval_ext.audit.verdict.beyond_luck", lambda rows: seen.append(rows) or beyond_luck(rows)
    )
    audited(original(), keys={"attacks": []}, never_knew=retrained(), retain=RETAIN)
    [rows] = filter(None, seen)
    assert [row for row, luck in rows.items() if luck.as_sure is not None] == [*range(len(FORGET))]
    assert beyond_luck(rows)[0] < NO_LUCK
