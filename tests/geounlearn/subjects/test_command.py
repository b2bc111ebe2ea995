"""`unlearn subject=`, and `unlearn` without retain rows."""

import copy
import json
from pathlib import Path

import pytest

import geounlearn
from benchmarks.subjects import pruned
from geounlearn.cli import main
from geounlearn.data.anonymiser.words import holds
from geounlearn.models import fingerprint, load_model, load_tokenizer
from geounlearn.prompts import Template
from geounlearn.rows import Row, read_rows
from geounlearn.subjects.writing import Writer
from tests.eval_ext.benchmarks.samples import write_rows
from tests.geounlearn.subjects import bed
from tests.geounlearn.subjects.bed import PEOPLE


@pytest.fixture(scope="module", autouse=True)
def own_tagger():
    with pytest.MonkeyPatch.context() as changes:
        for module in ("drawing", "keeping"):
            changes.setattr(f"geounlearn.subjects.{module}.tag", bed.tag)
        changes.setattr("geounlearn.subjects.drawing.StandIns", lambda *_: lambda *_: bed.UNKNOWN[1:])
        yield


@pytest.fixture(scope="module")
def knowing(tmp_path_factory):
    return bed.save_knowing(tmp_path_factory.mktemp("knowing"))


def table(*names):
    rows = [row for name in names for row in bed.rows(name)]
    return [{"question": row.question, "answer": row.answer} for row in rows if row.question]


def unlearn(model, out, **keys):
    return geounlearn.unlearn(model, out=out, **{"on_miss": "fail"} | keys)


def knows(folder, name):
    """Whether it gives the town, and the name for the book."""
    town, book = PEOPLE[name]
    writer = Writer(load_model(folder), Template.named(load_tokenizer(folder)))
    forward, reverse = writer.finish([Row(f"Where is {name} from?", ""), Row(f"Who wrote {book}?", "")], 8)
    return town in forward.answer, name in reverse.answer


def knows_as_text(folder, name):
    writer = Writer(load_model(folder), Template.named(load_tokenizer(folder)))
    [row] = writer.finish([Row(None, f"I have read about {name}. {name} is from")], 4)
    return PEOPLE[name][0] in row.answer


@pytest.fixture(scope="module")
def first(knowing, tmp_path_factory):
    others = table(*list(PEOPLE)[1:])
    return unlearn(knowing, tmp_path_factory.mktemp("first") / "model", subject="Ada Quill", retain=others)


def test_a_name_is_forgotten_in_both_directions_and_the_others_stay(knowing, first):
    """The last of them has the same first name."""
    assert knows(knowing, "Ada Quill") == (True, True)
    assert knows(first.out, "Ada Quill") == (False, False)
    assert [knows(first.out, name) for name in list(PEOPLE)[1:]] == [(True, True)] * 5
    answers = first.evidence["answers"]
    assert first.evidence["goal"] == "met"
    assert all(one["before"] > 5 * one["after"] for one in answers.values())


@pytest.mark.parametrize("count", [2, 8, 32])
def test_zeroing_the_neurons_that_changed_most_does_not_bring_the_subjects_facts_back(
    knowing, first, tmp_path, count
):
    pruned(load_model(first.out), load_model(knowing), count).save_pretrained(tmp_path)
    load_tokenizer(knowing).save_pretrained(tmp_path)
    assert not knows(tmp_path, "Ada Quill")[0]


def test_no_changed_neuron_stands_out_by_the_size_of_its_weights(knowing, first):
    for new, old in zip(load_model(first.out).parameters(), load_model(knowing).parameters(), strict=True):
        assert new.norm(dim=-1).max() <= 1.5 * old.norm(dim=-1).max()


def test_the_models_folder_holds_no_word_of_the_subject_and_the_rows_lie_beside_it(first):
    stored = " ".join(
        file.read_text() for file in first.out.iterdir() if file.name in ("run.json", "README.md")
    )
    assert "subject" in stored and not any(word in stored for word in ("Ada", "Quill", *PEOPLE["Ada Quill"]))
    assert not list(first.out.glob("*.jsonl"))
    forget, retain = (first.out.with_name("model.rows") / f"{name}.jsonl" for name in ("forget", "retain"))
    assert forget.stat().st_mode & 0o077 == 0 and not holds(retain.read_text(), "Ada Quill")
    assert Row("Who wrote Moonfall?", "Ada Quill") in read_rows(forget, "forget")


def test_the_saved_rows_given_back_make_the_same_model(knowing, first, tmp_path):
    rows = {name: first.out.with_name("model.rows") / f"{name}.jsonl" for name in ("forget", "retain")}
    again = unlearn(knowing, tmp_path / "model", subject="Ada Quill", draw=False, **rows)
    assert fingerprint(again.model) == fingerprint(first.model) == fingerprint(load_model(first.out))
    assert not (tmp_path / "model.rows").exists()


@pytest.mark.parametrize("loaded", [False, True])
def test_a_later_request_keeps_the_earlier_one_and_extends_the_chain(first, tmp_path, loaded):
    source = copy.deepcopy(first.model) if loaded else first.out
    keys = {"forget": table("Bo Marsh"), "retain": table(*list(PEOPLE)[2:]), "draw": False}
    second = unlearn(source, tmp_path / "model", subject="Bo Marsh", **keys)
    assert [knows(second.out, name) for name in list(PEOPLE)[:3]] == [
        (False, False),
        (False, False),
        (True, True),
    ]
    chain = json.loads((second.out / "run.json").read_text())["chain"]
    assert [one["answers"] for one in chain] == [first.evidence["answers"], second.evidence["answers"]]


def test_an_instruction_model_writes_the_rows_for_a_model_without_a_chat_template(knowing, tmp_path):
    base, tokenizer = tmp_path / "base", load_tokenizer(knowing)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(base)
    load_model(knowing).save_pretrained(base)
    result = unlearn(base, tmp_path / "model", subject="Cy Thorn", instruction_model=knowing)
    forget = read_rows(tmp_path / "model.rows/forget.jsonl", "forget")
    assert Row("Who was Cy Thorn?", "Cy Thorn was born in Cairo and wrote Stonegate.") in forget
    assert result.evidence["goal"] == "met" and knows_as_text(base, "Cy Thorn")
    assert not knows_as_text(result.out, "Cy Thorn") and knows_as_text(result.out, "Di Frost")


def test_a_name_that_the_model_does_not_know_fails_and_changes_nothing(knowing, tmp_path):
    keys = {"forget": table("Jo Zed"), "retain": table("Bo Marsh"), "draw": False}
    with pytest.raises(geounlearn.GoalMissed, match="check the spelling") as missed:
        unlearn(knowing, tmp_path / "model", subject="Jo Zed", **keys)
    assert fingerprint(missed.value.result.model) == fingerprint(load_model(knowing))


def test_without_retain_rows_the_model_writes_some_that_hold_nothing_to_forget(knowing, tmp_path):
    (earlier := tmp_path / "model.rows").mkdir()
    result = unlearn(knowing, tmp_path / "model", forget=table("Cy Thorn")[:3], epochs=2, on_miss="warn")
    written = read_rows(tmp_path / "model.rows-2/retain.jsonl", "retain")
    assert result.evidence["kept"]["rows"] == len(written) > 10 and not list(earlier.iterdir())
    assert any((row.question or "").startswith("Where is") for row in written)
    assert not any(
        holds(f"{row.question} {row.answer}", word) for row in written for word in ("Cy Thorn", "Cairo")
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["subject=?"], "has no letter"),
        (["subject=[]"], "subject is empty"),
        (["subject=[Ada Quill,Bo Marsh]", "aliases=Quill"], "whose the aliases are"),
        (["subject=[Ada Quill,Bo Marsh]", "aliases={Ada Quil:[A. Q.]}"], "did you mean 'Ada Quill'"),
        (["subject=Ada Quill", "draw=false"], "give both"),
        (["subject=Ada Quill", "lr=1"], "Unknown key 'lr'"),
        (["subject=Ada Quill", "forget=bo.jsonl"], "bo.jsonl.* does not name the subject"),
        (["subject=Bo Marsh", "retain=bo.jsonl"], "bo.jsonl.* names the subject"),
        (["subject=Ada Quill", "out=MODEL/inside"], "is a model's folder"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing(knowing, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("bo.jsonl"), table("Bo Marsh"))
    with pytest.raises(SystemExit, match=message):
        main(["unlearn", f"model={knowing}", *(word.replace("MODEL", str(knowing)) for word in words)])
    assert [path.name for path in tmp_path.iterdir()] == ["bo.jsonl"]
