import copy
import json

import pytest

import geounlearn
from geounlearn.cli import main
from geounlearn.trainer_ext.evidence import RowScores, judge, warnings
from tests.eval_ext.audit.towns import FORGET, NAMES, RETAIN, TEMPLATE, TOWNS, original

REWORDED = [row | {"answer": f"The town is called {town}"} for row, town in zip(FORGET, TOWNS, strict=False)]


@pytest.fixture(autouse=True)
def as_for_users(monkeypatch):
    monkeypatch.delenv("GEOUNLEARN_ON_MISS")


def unlearn(out, forget=FORGET, **keys):
    return geounlearn.unlearn(
        copy.deepcopy(original()), forget, RETAIN, tokenizer=TEMPLATE.tokenizer, out=out, **keys
    )


def test_a_run_that_forgets_records_before_and_after_and_no_text(tmp_path):
    evidence = unlearn(tmp_path).evidence
    assert evidence == json.loads((tmp_path / "run.json").read_text())["evidence"]
    forget = evidence["forget"]
    assert (evidence["goal"], forget["before"]["recited"], forget["after"]["recited"]) == (
        "met",
        [*range(12)],
        [],
    )
    assert evidence["kept"]["before"]["extraction"] == 1 < evidence["general"]["after"]["perplexity"]
    assert not any(word in (tmp_path / "run.json").read_text() for word in NAMES[:12] + TOWNS[:12])


@pytest.mark.parametrize(
    ("forget", "stop_at", "goal"),
    [(FORGET, 0.1, "missed"), (FORGET, None, "missed"), (REWORDED, 0.1, "met before any step")],
)
def test_a_run_that_does_not_forget_fails_and_is_saved(tmp_path, forget, stop_at, goal):
    keys = {"geometry": "none", "lr": 1e-9, "epochs": 1, "stop_at": stop_at}
    with pytest.raises(geounlearn.GoalMissed, match=f"The goal was {goal}") as raised:
        unlearn(tmp_path / "a", forget, **keys)
    assert (raised.value.result.out / "model.safetensors").exists()
    assert unlearn(tmp_path / "b", forget, **keys, on_miss="warn").evidence["goal"] == goal


def test_a_fact_that_stays_in_the_models_own_words_is_a_miss(tmp_path):
    """The rows' wording, which the model never used, is made unlikely."""
    with pytest.raises(geounlearn.GoalMissed, match="When asked, the model still gives") as raised:
        unlearn(tmp_path, REWORDED, geometry="none", objective="grad_diff", lr=2e-4, epochs=6)
    forget = raised.value.result.evidence["forget"]
    assert forget["after"]["probability"] < forget["before"]["probability"] / 2
    assert len(forget["after"]["answered"]) > 6 and not forget["before"]["recited"]


def test_questions_that_the_model_did_not_answer_show_no_forgetting(tmp_path):
    """They become unlikely, while the model goes on answering in the wording that it learnt."""
    rows = [
        row | {"question": f"What is the home of {name}?"} for row, name in zip(FORGET, NAMES, strict=False)
    ]
    with pytest.raises(geounlearn.GoalMissed, match="met before any step.*another wording") as raised:
        unlearn(tmp_path, rows[1::2])
    forget = raised.value.result.evidence["forget"]
    assert len(forget["before"]["unknown"]) >= 3
    assert forget["after"]["probability"] < forget["before"]["probability"] / 2


@pytest.mark.parametrize(("unknown", "goal"), [([], "met"), ([2], "met"), ([2, 3], "met before any step")])
def test_most_of_the_asked_rows_must_have_been_answered(unknown, goal):
    assert judge(RowScores(0.7, 0.7, 1, [], [0, 1], unknown), RowScores(0, 0.1, 9, []), None, [])[0] == goal


def test_the_command_shows_the_damage_and_has_a_status_of_its_own(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for part in (original(), TEMPLATE.tokenizer):
        part.save_pretrained("model")
    for name, rows in {"forget": FORGET, "retain": RETAIN}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(rows))
    words = (
        "unlearn model=model forget=forget.json retain=retain.json geometry=none objective=grad_diff alpha=0"
    )
    main([*words.split(), "lr=3e-2", "epochs=4"])
    shown = capsys.readouterr().out
    assert "recited 12 -> 0 of 12 rows" in shown and "retain rows lost more than half" in shown
    with pytest.raises(SystemExit, match="^3$"):
        main([*words.split(), "lr=1e-9", "epochs=1"])
    monkeypatch.setenv("GEOUNLEARN_ON_MISS", "ignore")
    with pytest.raises(SystemExit, match="Unknown GEOUNLEARN_ON_MISS value"):
        main(words.split())


@pytest.mark.parametrize(
    ("after", "log", "goal"),
    [
        (RowScores(0.1, 0.1, 9, []), {}, "met"),
        (RowScores(0.1, 0.1, 9, [3]), {}, "missed"),
        (RowScores(0.1, 0.1, 9, []), {"level": 3, "forget_token_loss": 2}, "missed"),
        (
            RowScores(0.1, 0.1, 9, []),
            {"level": 3, "forget_token_loss": 3, "rows_still_answered": 1},
            "missed",
        ),
        (RowScores(0.1, 0.1, 9, [3]), {"level": 3, "forget_token_loss": 2, "rows_still_answered": 0}, "met"),
        (
            RowScores(0.9, 0.89, 1, []),
            {"level": 3, "forget_token_loss": 3, "rows_still_answered": 0},
            "met before any step",
        ),
    ],
)
def test_the_goal_is_the_methods_own_or_that_no_row_is_recited(after, log, goal):
    assert judge(RowScores(0.9, 0.9, 1, [3]), after, None, [log])[0] == goal


AT_LEVEL = {"level": 3, "forget_token_loss": 3, "rows_still_answered": 0}
SAMPLED = {"max_steps": 80, "rows_read": 1280}


@pytest.mark.parametrize(
    ("log", "recited", "goal", "words"),
    [
        (AT_LEVEL | SAMPLED, [], "met", "after reading only 1,280 of them"),
        (AT_LEVEL | SAMPLED, [3], "missed", "still recites forget row 4; set max_steps=-1"),
        (AT_LEVEL | SAMPLED | {"rows_still_answered": 2}, [], "missed", "still answers 2 of the others"),
        ({"level": 3, "forget_token_loss": 2} | SAMPLED, [], "missed", "raise max_steps"),
        ({"level": 3, "forget_token_loss": 2}, [], "missed", "raise epochs"),
    ],
)
def test_the_reason_tells_of_a_sample_and_names_the_limit_that_ended_the_run(log, recited, goal, words):
    found, reason = judge(RowScores(0.9, 0.9, 1, [3]), RowScores(0.1, 0.1, 9, recited), None, [log])
    assert found == goal and words in reason


def test_rows_that_are_still_recited_are_named_when_the_goal_is_missed_too():
    evidence = {"goal": "missed", "forget": {"after": {"recited": [1], "answered": []}}}
    assert "still gives forget row 2" in warnings(evidence)[0]
