"""Searching over ranges, and ending hopeless trials."""

import json
import shutil

import pytest

import geounlearn
from geounlearn import InputError
from geounlearn.studies.metrics import StudyGoal
from geounlearn.studies.preset_files import load_preset
from geounlearn.studies.run.search import suggested
from geounlearn.studies.trials import searches

RATES = {"low": 1e-4, "high": 1e-1}
GOAL = StudyGoal("forget_extraction", 0.1, "unseen_extraction")


def planned(*methods, **keys):
    return searches(load_preset("quick", {"methods": list(methods), **keys}))


def test_every_range_gets_the_budget_and_a_control_gets_a_range_too():
    found = planned(
        {"objective": "margin", "geometry": "activation", "pace": {"low": 1.0, "high": 4.0}}, trials=5
    )
    assert {name: len(trials) for name, trials in found.items()} == {
        "margin-activation": 5,
        "margin-none-linear": 5,
    }
    assert found["margin-activation"][0].settings["pace"] == 2.5
    assert found["margin-none-linear"][0].space == {"lr": {"low": 5e-6, "high": 2e-5, "log": False}}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lr": {"min": 1, "max": 2}}, "Unknown key 'lr.min'"),
        ({"lr": {"low": 1e-3}}, "lr.high is missing"),
        ({"lr": {"low": 1e-3, "high": 1e-4}}, "give low below high"),
        ({"alpha": {"low": -1, "high": 3}}, "alpha is -1"),
        ({"lr": [1e-3, 1e-4]}, "npo-none tries 8 settings and wga-none 2"),
        ({"trainer": "RMU"}, "one objective or one trainer"),
    ],
)
def test_a_bad_search_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        planned({"objective": "wga", **keys}, {"objective": "npo", "lr": RATES})


def test_the_search_closes_in_on_the_best_values_of_each_kind():
    method = {
        "objective": "wga",
        "geometry": "paper",
        "lr": RATES,
        "rank": {"low": 2, "high": 9},
        "beta": [1, 2],
    }
    earlier = []
    for trial in planned(method, trials=24)["wga-paper"]:
        settings = suggested(trial, earlier, 24).settings
        earlier.append((settings, (max(settings["lr"] / 3e-4, 3e-4 / settings["lr"]), 0)))
    tried = [settings for settings, _ in earlier]
    assert [one["lr"] for one in tried[:3]] == [3.16e-3, 1.78e-2, 5.62e-4]
    assert all(1e-4 <= one["lr"] <= 0.1 and type(one["rank"]) is int for one in tried)
    assert {one["beta"] for one in tried} == {1, 2}
    assert sum(one["lr"] < 1e-3 for one in tried[8:]) >= 9  # Of 16 random draws, 5 would be.


@pytest.mark.parametrize(
    ("path", "is_hopeless"),
    [
        ([(0.8, 0.6), (0.5, 0.5)], True),
        ([(0.8, 0.6), (0.5, 0.9)], False),  # It has recovered.
        ([(0.8, 0.6), (0.1, 0.5)], False),  # It has arrived.
        ([(1, 1), (0.99, 1)], False),  # It may yet gather pace.
        ([(1, 1), (0.99, 1), (0.98, 1)], True),
        ([(1, 1), (0.9, 1), (0.75, 1)], False),
    ],
)
def test_a_trial_is_hopeless_once_it_keeps_less_than_the_best_or_cannot_arrive(path, is_hopeless):
    points = [
        {"epoch": epoch, "forget_extraction": forget, "unseen_extraction": unseen}
        for epoch, (forget, unseen) in enumerate(path, start=1)
    ]
    assert GOAL.is_hopeless(points, best_retained=0.7, epochs=6) == is_hopeless


def test_a_search_ends_hopeless_trials_and_resumes_with_the_same_ones(finetuned, tmp_path):
    keys = {
        "methods": [{"objective": "wga", "lr": {"low": 1e-11, "high": 1e7}}],
        "trials": 4,
        **finetuned,
    }

    def run():
        result = geounlearn.study(**keys, out=tmp_path)
        files = sorted(tmp_path.glob("tuning/*/result.json"))
        return result, {file.parent.name: json.loads(file.read_text()) for file in files}

    result, trials = run()
    best, ended = trials["wga-none-0"], [trial for trial in trials.values() if trial["ended_early"]]
    assert GOAL.shortfall(best["points"][-1]) == 0
    assert set(result.frontier["lr"].dropna()) <= {
        t["settings"]["lr"] for t in trials.values() if t not in ended
    }
    assert ended and all(
        len(trial["points"]) < 6 and trial["points"][-1]["forget_extraction"] > 0.1 for trial in ended
    )
    assert "ended early" in (tmp_path / "report.html").read_text()
    for name in ("wga-none-2", "wga-none-3"):
        shutil.rmtree(tmp_path / "tuning" / name)
    assert [trial["settings"] for trial in run()[1].values()] == [
        trial["settings"] for trial in trials.values()
    ]
