"""`eval=NAME` alone, beside an experiment that sets the keys of another evaluator."""

import json
from pathlib import Path

import pytest

from geounlearn import InputError
from tests.plugins.hosting import hosted
from tests.tiny import save_tiny

ROW = {"question": "Where does Ada live?", "answer": "In Oslo.", "entities": {"Ada": ["Bo"]}}
KEYS = {
    "anonact": ["questions=rows.json", "attacks=[]", "report=false"],
    "prefilled": ["forget=rows.json"],
}


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.json").write_text(json.dumps([ROW]))
    save_tiny("model", chat=True)
    return lambda *words: hosted("eval", words, "model", monkeypatch)


@pytest.mark.parametrize(("name", "benchmark"), [("anonact", "tofu"), ("prefilled", "muse")])
def test_ours_runs_in_place_of_the_experiments(evaluate, name, benchmark, caplog):
    caplog.set_level("INFO", "geounlearn")
    keys = [f"eval.{name}.{key}" for key in KEYS[name]]
    scores = evaluate(f"experiment=eval/{benchmark}/default", f"eval={name}", *keys)
    assert any(key.endswith("prefilled_success") for key in scores)
    assert f"'eval=[{benchmark},...]'" in caplog.text


def test_a_misspelt_evaluator_is_not_passed_over(evaluate):
    with pytest.raises(AttributeError, match="handler"):
        evaluate("eval=prefilled", "eval.prefilled.forget=rows.json", "+eval.prefiled.seed=1")


@pytest.mark.parametrize(("name", "key"), [("anonact", "questions"), ("relearn", "forget")])
def test_another_benchmark_is_not_audited_on_tofus_questions(evaluate, name, key):
    with pytest.raises(InputError, match=rf"on MUSE; give eval\.{name}\.{key}=FILE"):
        evaluate("experiment=eval/muse/default", f"eval={name}")
