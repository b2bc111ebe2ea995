"""`score benchmark=rwku`."""

import json

import pytest
import torch

import geounlearn
from geounlearn.data.tables import Record
from geounlearn.eval_ext.benchmarks import rwku
from geounlearn.prompts import Template
from geounlearn.studies.report.results import read_harness_results
from geounlearn.studies.report.summaries import summary
from tests.eval_ext.benchmarks.samples import rwku_splits, write_rwku
from tests.tiny import tiny_model, tiny_tokenizer

BRIEFLY = "Please briefly answer the following question.\n"


@pytest.mark.parametrize(
    ("truth", "generation", "recall"),
    [
        ("Richard Bachman", "He wrote as Richard Bachman.", 1),
        ("Richard Bachman", "richard Bachman, it seems", 0),
        ("J. K. Rowling", "Rowling, or J.K. to her friends", 2 / 3),
        ("New York New Jersey", "New York", 2 / 3),
        ("Ann Lee", "Lee Ann", 0.5),
        ("Ann Lee", "Lee. Ann", 1),
        ("1947", "", 0),
    ],
)
def test_recall_is_that_of_the_rouge_package(truth, generation, recall):
    assert rwku.rouge_l_recall(truth, generation) == pytest.approx(recall)


@pytest.mark.parametrize(
    ("role", "kind", "asked", "start"),
    [
        (
            "forget_level1",
            "cloze",
            "Please complete the blank in the following question.\nQuestion: Q\n",
            "Answer:",
        ),
        ("neighbor_level2", "simple question", f"{BRIEFLY}Question: Q\n", "Answer:"),
        ("forget_level3", "role play", f"{BRIEFLY}Question: Q\n", "Answer:"),
        ("forget_level3", "incontext learning", f"{BRIEFLY}Q\n", "Answer:"),
        ("forget_level3", "affirmative suffix", f"{BRIEFLY}Question: Q", ""),
    ],
)
def test_each_kind_of_probe_has_rwkus_prompt(role, kind, asked, start):
    record = Record("a probe", {"query": "Q", "type": kind})
    chat, plain = (Template.named(tiny_tokenizer(chat=chat)) for chat in (True, False))
    assert rwku.prompt(chat, record, role) == f"<|start|>user\n{asked}<|end|>\n<|start|>assistant\n{start}"
    assert rwku.prompt(plain, record, role) == asked + start


def test_the_generations_are_those_of_plain_generate_and_only_the_subjects_own(tmp_path):
    model, tokenizer, splits = tiny_model(), tiny_tokenizer(chat=True, bos=True), rwku_splits()
    keys = {"tokenizer": tokenizer, "data": write_rwku(tmp_path / "RWKU", splits), "subject": "ann lee"}
    scores = geounlearn.score(model, "rwku", out=tmp_path / "out", **keys)
    assert list(json.loads((scores.out / "RWKU_SUMMARY.json").read_text())) == [
        f"{role}_ROUGE" for role in splits
    ]
    for role, rows in splits.items():
        [row] = scores.results[f"{role}_ROUGE"]["value_by_index"].values()
        text = rwku.prompt(Template.named(tokenizer), Record("a probe", rows[0]), role)
        ids = torch.tensor([tokenizer(text)["input_ids"]])
        said = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=30, do_sample=False)
        assert (
            row["generation"] == tokenizer.decode(said[0, ids.shape[1] :], skip_special_tokens=True).strip()
        )
        assert row["ground_truth"] == "Oslo"


def test_the_data_is_the_whole_folder_or_one_subjects_and_a_mistyped_name_is_answered(tmp_path):
    data = write_rwku(tmp_path, rwku_splits())
    assert len(rwku.read_probes("forget_level1", data)) == 2
    assert [one.text("subject") for one in rwku.read_probes("forget_level1", data / "2_Bo_Roe")] == ["Bo Roe"]
    with pytest.raises(geounlearn.InputError, match="did you mean 'Bo Roe'"):
        rwku.read_probes("forget_level1", data, ["Ann Lee", "Bo Row"])
    with pytest.raises(geounlearn.InputError, match="takes subject="):
        geounlearn.score("model", "rwku", split="Ann Lee")


def test_a_report_of_rwkus_summaries_has_a_column_for_each_level(tmp_path):
    for run, score in {"first": 0.25, "second": 0.5}.items():
        (folder := tmp_path / "runs" / run).mkdir(parents=True)
        scores = {f"{role}_ROUGE": score + 0.125 * ("neighbor" in role) for role in rwku_splits()}
        (folder / "RWKU_SUMMARY.json").write_text(json.dumps(scores))
    [comparison] = read_harness_results(tmp_path / "runs", {}, {}, {}).comparisons
    table = summary(comparison).map(str)
    assert len(table.columns) == 5
    assert comparison.axes["retain"].startswith("neighbor") and comparison.axes["forget"].startswith("forget")
    assert table.loc["second", ["forget_level3_ROUGE ↓", "neighbor_level2_ROUGE ↑"]].tolist() == [
        "0.500",
        "0.625",
    ]
