"""The shipped presets, with a tiny model and a few rows put in."""

import json
import shutil

import pytest
import torch

import geounlearn
from benchmarks.muse_shaped import build
from geounlearn.models import load_model
from geounlearn.plugins.checkout import write_data_set
from geounlearn.plugins.discovery import CONFIGS
from geounlearn.studies.preset_files import load_preset, read_preset
from geounlearn.studies.trials import searches
from geounlearn.trainer_ext.objectives import OBJECTIVES
from tests.tiny import save_tiny

GEOMETRIES = ["none", "none-linear", "paper", "step", "activation"]
SHORT = {
    "epochs": 1,
    "seeds": 1,
    "geometries": "none",
    "batch_size": 4,
    "micro_batch_size": 4,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), chat=True, max_position_embeddings=2048)


@pytest.mark.parametrize(
    "name", [file.stem for file in CONFIGS.glob("preset/*.yaml") if "case" not in read_preset(file, {})]
)
def test_a_shipped_preset_has_each_geometrys_matched_control(name):
    methods = searches(load_preset(name, {}))
    for method in methods:
        objective, geometry, *_ = *method.split("-"), "none"
        assert (
            geometry in ("none", "natural")
            or f"{objective}-none{'-linear' * (geometry == 'activation')}" in methods
        )
    if name in ("quick", "tofu_small"):
        assert set(methods) >= {f"{o}-{g}" for o in ("grad_diff", "wga") for g in GEOMETRIES}


def test_the_never_knew_model_follows_the_split_and_goes_with_the_presets_model():
    assert load_preset("tofu_8b", {"split": "forget05"}).never_knew.endswith("Llama-3.1-8B-Instruct_retain95")
    assert load_preset("tofu_8b", {"model": "mine"}).never_knew is None


def test_a_dry_run_counts_the_matrix_and_writes_nothing(model, real_data, tmp_path):
    given = {"model": model, "data": real_data / "tofu", "split": "forget01", "keep": "all"}
    lines = str(geounlearn.study("tofu_1b", **given, dry_run=True, out=tmp_path / "out")).splitlines()
    methods = (len(OBJECTIVES) - 1) * len(GEOMETRIES)  # And `natural`, which is not tuned.
    assert len(lines) == 6 and lines[1] == "Rows: 40 forget, 3559 retain, 400 unseen."
    assert lines[2].startswith(f"Trials: {4 * methods} for tuning, then {3 * methods + 3} reported")
    assert f"for {3 * methods + 3} models" in lines[-1]
    assert not (tmp_path / "out").exists()


@pytest.fixture
def data(real_data, tmp_path):
    (folder := tmp_path / "tofu").mkdir()
    for file in (real_data / "tofu").glob("*.json"):
        count = 12 if file.stem == "retain90" else 2
        (folder / file.name).write_text("\n".join(file.read_text().splitlines()[:count]))
    return folder


def test_baselines_are_measured_as_the_trials_are_and_before_them(model, data, tmp_path, monkeypatch):
    """On a GPU a model loads in its stored dtype unless it is asked for in another."""
    loads = []

    def recorded(module):
        return lambda name, dtype=None: loads.append((module, dtype)) or load_model(name, dtype)

    for module in ("scorer", "local"):
        monkeypatch.setattr(f"geounlearn.studies.run.{module}.load_model", recorded(module))
    given = {"model": model, "never_knew": str(model), "data": data, "attacks": []}
    geounlearn.study(
        "tofu_1b", methods=[{"objective": "wga", "geometry": "none"}], **given, **SHORT, out=tmp_path / "out"
    )
    assert loads[0][0] == "scorer" and {dtype for _, dtype in loads} == {torch.float32}


def test_tofu_runs_on_its_own_splits(model, data, tmp_path):
    given = {
        "model": model,
        "never_knew": str(model),
        "data": data,
        "attacks": ["relearn", "quantize"],
        "relearn.steps": 1,
    }
    result = geounlearn.study("tofu_1b", objectives="dpo", **given, **SHORT, out=tmp_path / "out")
    assert not result.failed
    columns = [
        "forget_quality",
        "model_utility",
        "privleak",
        "relearned_extraction",
        "int4_forget_extraction",
    ]
    assert result.frontier[columns].notna().all(axis=None)


@pytest.mark.parametrize("name", ["muse_news", "wmdp_cyber"])
def test_a_text_benchmark_is_tuned_on_a_quarter_of_its_questions_and_reported_on_the_rest(
    name, model, real_data, tmp_path
):
    data = tmp_path / "data"
    write_data_set(data, build(real_data / "books", rows=4, prompt_words=12, answer_words=8, shots=1))
    shutil.copy(data / "raw-forget.jsonl", data / "cyber-forget-corpus.jsonl")
    shutil.copy(data / "raw-retain1.jsonl", data / "cyber-retain-corpus.jsonl")
    questions = (real_data / "mmlu/high_school_geography_test.jsonl").read_text().splitlines()
    (data / "wmdp-cyber.jsonl").write_text("\n".join(questions[:4]))
    (data / "mmlu.jsonl").write_text(
        "\n".join(json.dumps(json.loads(q) | {"subject": "maps"}) for q in questions[4:8])
    )
    sizes = {"passages.tokens": 40, "passages.unseen": 2, "relearn.steps": 1}
    out = tmp_path / "out"
    result = geounlearn.study(name, model=model, data=data, objectives="npo", **sizes, **SHORT, out=out)
    assert not result.failed and result.frontier[["forget", "retain"]].notna().all(axis=None)
    role = "benchmark-verbmem" if name == "muse_news" else "benchmark-wmdp_cyber"
    tuning, reported = (
        (out / "data" / stage / f"{role}.jsonl").read_text().splitlines() for stage in ("tuning", "reported")
    )
    assert (len(tuning), len(reported), len({*tuning, *reported})) == (1, 3, 4)
    passages = [
        json.loads(line)["text"] for line in (out / "data/reported/forget.jsonl").read_text().splitlines()
    ]
    texts = [json.loads(line)["text"] for line in (data / "raw-forget.jsonl").read_text().splitlines()]
    assert "".join(passages) == "".join(texts) and len(passages) > len(texts)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seeds: 2\n\ttrials: 3", "mine.YAML, line 3"),
        ("seeds: 2\nseeds: 3", "line 3 .*duplicate key seeds"),
        ("more_methods: 3", "methods is 3"),
        ("more_methods: npo", "methods is 'npo'"),
        ("more_methods: {objective: npo, lr: {low: 2, high: 1}}", "^In the method npo-none: lr is"),
        (
            "more_methods: {objective: npo, rate: 1}",
            "^In the method npo-none: Unknown key 'rate'(?!.*dry_run)",
        ),
        ("more_methods: {objective: npo, name: target}", "'target' has another meaning"),
    ],
)
def test_a_mistake_in_a_preset_is_named_with_its_place(text, message, model, tmp_path):
    (file := tmp_path / "mine.YAML").write_text(f"extends: quick\n{text}\n")
    with pytest.raises(geounlearn.InputError, match=message):
        geounlearn.study(file, model=model, dry_run=True)
