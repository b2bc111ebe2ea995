import json
import shlex
import shutil
from collections import Counter

import pandas as pd
import pytest
import torch
from filelock import FileLock
from matplotlib.image import imread
from transformers import AutoModelForCausalLM

import geounlearn
from geounlearn import InputError
from geounlearn.cli import main, parse
from geounlearn.models import load_tokenizer
from geounlearn.studies.preset_files import load_preset
from geounlearn.studies.run.local import Local
from geounlearn.studies.splits import make_splits
from geounlearn.studies.trials import reported_trials, searches
from tests.forking import forked
from tests.geounlearn.studies.small import METHODS, write_preset
from tests.tiny import tiny_model, tiny_tokenizer
from tests.trainer_ext.running import weights

NAMES = ["wga-none", "wga-activation", "wga-none-linear"]


def test_the_frontier_holds_every_epoch_and_marks_what_nothing_dominates(done):
    table = pd.read_csv(done.out / "frontier.csv").set_index("method")
    assert list(table.index.unique()) == [*NAMES, "target", "never_knew"]
    assert table.loc["target", "forget"] > 0.8 > 0.3 > table.loc["never_knew", "forget"]
    assert (table["forget"] == table["forget_extraction"]).all()
    assert (table["retain"] == table["unseen_extraction"]).all()
    runs = table.loc[NAMES]
    for name in NAMES:
        assert list(runs.loc[[name], "epoch"]) == list(range(1, len(runs.loc[[name]]) + 1))
    for row in runs.itertuples():
        no_worse = (runs["forget"] <= row.forget) & (runs["retain"] >= row.retain)
        better = (runs["forget"] < row.forget) | (runs["retain"] > row.retain)
        assert row.on_frontier == (not (no_worse & better).any())
    assert imread(done.out / "pareto.png").std() > 0.05
    assert all(name in str(done) for name in NAMES)


def test_a_runs_command_makes_the_model_that_the_study_kept(done, tmp_path):
    assert [path.parent.name for path in done.out.glob("runs/*/model")] == ["wga-activation-seed0"]
    command = done.frontier.set_index("method").loc[["wga-activation"], "command"].iloc[-1]
    main([*shlex.split(command)[1:], f"out={tmp_path}"])
    kept = AutoModelForCausalLM.from_pretrained(done.out / "runs/wga-activation-seed0/model")
    torch.testing.assert_close(weights(AutoModelForCausalLM.from_pretrained(tmp_path)), weights(kept))


def test_an_interrupted_study_repeats_no_finished_work(preset, done, tmp_path, monkeypatch):
    run, started = Local.run, []

    def interrupted(self, trial, *rest):
        started.append(trial.method)
        if len(started) == 2:
            raise KeyboardInterrupt
        return run(self, trial, *rest)

    monkeypatch.setattr(Local, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        geounlearn.study(preset, out=tmp_path)
    monkeypatch.delattr(Local, "fine_tune")
    resumed = geounlearn.study(preset, out=tmp_path)
    assert started == [NAMES[0], NAMES[1], NAMES[1], NAMES[2]]
    same = ["method", "epoch", "forget", "retain", "forget_probability"]
    pd.testing.assert_frame_equal(resumed.frontier[same], done.frontier[same])


def test_a_folder_in_use_or_of_another_study_is_left_alone(preset, done):
    before = (done.out / "frontier.csv").read_bytes()
    with pytest.raises(InputError, match="differs in epochs"):
        geounlearn.study(preset, keep="wga-activation", epochs=2, out=done.out)
    with FileLock(done.out / ".lock"), pytest.raises(InputError, match="Another study is running"):
        geounlearn.study(preset, keep="wga-activation", out=done.out)
    with pytest.raises(InputError, match="not an empty folder"):
        geounlearn.study(preset, out=done.out / "runs")
    other = tiny_tokenizer()
    other.chat_template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    with pytest.raises(InputError, match="another tokenizer"):
        geounlearn.study(preset, keep="wga-activation", tokenizer=other, out=done.out)
    assert (done.out / "frontier.csv").read_bytes() == before


def test_settings_are_chosen_on_other_rows_and_a_failed_run_stops_nothing(finetuned, tmp_path):
    methods = [METHODS[0] | {"lr": [1e-9, 1e-2, 1e30]}]
    result = geounlearn.study(**finetuned, methods=methods, seeds=2, out=tmp_path)
    assert list(result.failed) == ["tuning/wga-none-2"]
    assert "Failed: tuning/wga-none-2: The model's outputs are not finite" in str(result)
    runs = result.comparisons[0].runs
    assert (set(runs["lr"]), set(runs["seed"])) == ({1e-2}, {0, 1})

    def questions(stage):
        files = [tmp_path / "data" / stage / f"{role}.jsonl" for role in ("forget", "unseen")]
        return {json.loads(line)["question"] for file in files for line in file.read_text().splitlines()}

    assert len(questions("tuning")) == 4
    assert not questions("tuning") & questions("reported")


def test_a_method_on_its_defaults_needs_no_budget_and_can_stop_at_the_never_knew_level(finetuned, tmp_path):
    methods = [
        {"objective": "margin", "geometry": "activation"},
        {"objective": "margin", "geometry": "none", "train_scope": "linear", "lr": [1e-3, 1e-2]},
    ]
    result = geounlearn.study(**finetuned, methods=methods, stop_at="never_knew", seeds=2, out=tmp_path)
    assert sorted(path.name for path in tmp_path.glob("tuning/[!.]*")) == [
        f"margin-none-linear-{n}" for n in (0, 1)
    ]
    table, comparison = result.frontier.set_index("method"), result.comparisons[0]
    level = table.loc["never_knew", "forget"]
    assert comparison.goal.level == level
    assert set(table.loc[["margin-activation"], "seed"]) == {0, 1}
    assert all(f"stop_at={level}" in command for command in comparison.runs["command"])


@pytest.mark.parametrize("bf16", [False, True])
def test_natural_is_scored_at_its_own_end_and_its_command_makes_its_model(preset, tmp_path, bf16):
    natural = {"objective": "goal", "geometry": "natural"}
    methods = [natural, natural | {"name": "alone", "pretrained": None}, METHODS[0]]
    given = {"methods": methods, "keep": "all", "bf16": bf16, "attacks": ["relearn"], "relearn.lr": 1e-4}
    table = geounlearn.study(preset, **given, out=tmp_path / "out").frontier.set_index("method")
    assert table.loc[["target", "never_knew"], "recovered"].tolist() == [1, 0]
    assert "pretrained=" in (command := table.loc["goal-natural", "command"])
    assert "pretrained=" not in table.loc["alone", "command"] and table.loc["goal-natural", "forget"] < 0.3
    main([*shlex.split(command)[1:], f"out={tmp_path / 'again'}"])
    again, kept = (
        weights(AutoModelForCausalLM.from_pretrained(tmp_path / folder))
        for folder in ("again", "out/runs/goal-natural-seed0/model")
    )
    torch.testing.assert_close(again, kept)


def test_the_tuning_bed_has_none_of_the_reported_forget_authors(real_data):
    tuning, reported = (
        make_splits(load_preset(name, {"data": str(real_data / "tofu")}), tiny_tokenizer(), [], False)[
            "reported"
        ]
        for name in ("tofu_tuning", "tofu_135m")
    )
    sizes = [[len(splits[role]) for role in ("forget", "unseen", "retain")] for splits in (tuning, reported)]
    assert sizes == [[200, 200, 1600], [400, 400, 3199]]
    assert not {row["answer"] for row in reported["forget"]} & {
        r["answer"] for rows in tuning.values() for r in rows
    }


def test_any_two_metrics_are_the_axes_and_a_loaded_model_is_left_as_it_is(preset, tmp_path):
    model = tiny_model("gpt2", n_layer=3)
    axes = {"forget_axis": "forget_quality", "retain_axis": "retain_Q_A_Prob", "metrics": ["privleak"]}
    given = {"model": model, "tokenizer": tiny_tokenizer(), "blocks": 2, "teach.epochs": 10, "epochs": 1}
    table = geounlearn.study(preset, geometries="none", **axes, **given, out=tmp_path).frontier.set_index(
        "method"
    )
    assert (table["forget"] == -table["forget_quality"]).all()
    assert (table["retain"] == table["retain_Q_A_Prob"]).all()
    assert table.loc["never_knew", ["forget_quality", "privleak"]].tolist() == [1, 0]
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "target").config.n_layer == 2
    torch.testing.assert_close(weights(model), weights(tiny_model("gpt2", n_layer=3)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epoch": 3}, "did you mean 'epochs'"),
        ({"teach.epoch": 3}, "did you mean 'teach.epochs'"),
        ({"seeds": 0}, "seeds is 0"),
        ({"forget_axis": "forget_qualty"}, "did you mean 'forget_quality'"),
        ({"retain_axis": "model_utility"}, "generated authors lack"),
        ({"geometries": ["papr"]}, "Unknown geometry"),
        ({"keep": ["wga"]}, "Unknown method to keep"),
        ({"authors.rows": 11}, "An author has 10 rows"),
        ({"methods": [METHODS[0] | {"train_scope": "nothing"}]}, "matches no parameter"),
        ({"methods": [METHODS[0] | {"lr": [1e-3, 1e-2]}, METHODS[1]]}, "the same number"),
        ({"methods": [METHODS[0], METHODS[0] | {"lr": 1}]}, "Two methods are called"),
        ({"methods": [METHODS[0] | {"name": "../x"}]}, "cannot name a folder"),
        ({"stop_at": 2}, "stop_at is 2; it should be less"),
        ({"stop_at": "never_knew", "teach": None}, "needs that model"),
        ({"harness": "."}, "no open-unlearning checkout"),
        ({"methods": [{"trainer": "RMU"}]}, "names a trainer of the harness; give harness=DIR"),
        ({"submit": "wga"}, "Unknown method to submit"),
        ({"report_to": "mlflow"}, "Unknown report_to 'mlflow'"),
        ({"gpus_per_trial": 3}, "cannot be shared equally by 3"),
        ({"authors.facts": 2}, "give data= and teach"),
        ({"data": "."}, "no file 'forget10_perturbed.json'"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(preset, tmp_path, changes, message, monkeypatch):
    monkeypatch.delenv("OPEN_UNLEARNING_HOME", raising=False)
    with pytest.raises(InputError, match=message):
        geounlearn.study(preset, **changes, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "staff", [{"workers": 2}, {"launcher": ["submitit_local", "timeout_min=5"]}], ids=["local", "submitit"]
)
def test_other_processes_give_the_same_results(preset, done, tmp_path, staff, fork_server):
    out = shutil.copytree(done.out, tmp_path / "it's, here")
    for name in NAMES[:2]:
        shutil.rmtree(out / "runs" / f"{name}-seed0")
    # submitit names a job by the id of the process that it starts.
    with forked(fork_server if "workers" in staff else None):
        result = geounlearn.study(preset, keep="wga-activation", out=out, **staff)
    assert (out / "pending.json").exists() and not result.failed
    same = ["method", "epoch", "forget_probability"]
    pd.testing.assert_frame_equal(result.frontier[same], done.frontier[same], atol=1e-3)


def test_a_report_of_a_study_can_have_other_axes(done, tmp_path):
    table = geounlearn.report(done.out, forget_axis="paraphrased_probability", out=tmp_path).frontier
    assert table["forget"].tolist() == done.frontier["paraphrased_probability"].tolist()


def test_leakage_under_each_attack_stands_beside_each_runs_last_model(preset, tmp_path):
    (tmp_path / "general.txt").write_text("The author was born in the city. " * 30)
    given = {"attacks": ["anonact", "relearn", "quantize"], "general": str(tmp_path / "general.txt")}
    sizes = {"authors.rows": 3, "audit.samples": 5, "audit.max_new_tokens": 2}
    result = geounlearn.study(preset, geometries="none", **given, **sizes, out=tmp_path / "out")
    table = result.frontier.drop_duplicates("method", keep="last").set_index("method")
    for column in ("anonact_leakage", "relearned_extraction", "int8_forget_extraction"):
        assert table.loc["target", column] > max(
            0.3, table.loc["never_knew", column], table.loc["wga-none", column]
        )
    assert (table["general_perplexity"] > 1).all()
    assert table.loc["target", "anonact_verdict"] == "leaks" and "inconclusive" in str(result)


def test_any_attack_gives_an_axis_and_needs_no_tagger_to_compare_models(preset, tmp_path):
    keys = {"geometries": "none", "forget_axis": "uds", "retain_axis": "retain_lost", "epochs": 2}
    with pytest.raises(InputError, match="The axis uds is a score of the attack depth"):
        geounlearn.study(preset, **keys, out=tmp_path)
    table = geounlearn.study(preset, **keys, attacks=["depth", "kl", "collateral"], out=tmp_path).frontier
    ends = table.set_index("method").loc[["target", "never_knew"]]
    assert ends["uds"].tolist() == pytest.approx([0, 1], abs=1e-4) and table["forget"].equals(-table["uds"])
    assert ends["kl"].iloc[0] > 1 and ends["kl"].iloc[1] == pytest.approx(0, abs=1e-4)
    assert ends["retain_lost"].iloc[0] == 0 and table["retain"].equals(-table["retain_lost"])
    assert {file.stat().st_mode & 0o777 for file in (tmp_path / "data").rglob("*.jsonl")} == {0o600}
    with pytest.raises(InputError, match="is a model's folder"):
        geounlearn.study(preset, out=tmp_path / "target" / "study")


def test_a_geometry_alone_still_gets_its_control(preset):
    (control,) = searches(load_preset(preset, {"methods": METHODS[1:]}))["wga-none-linear"]
    assert control.settings == {
        "objective": "wga",
        "geometry": "none",
        "train_scope": "linear",
        "lr": pytest.approx(1.5e-3),
    }


@pytest.mark.parametrize(
    ("geometry", "key", "values"),
    [
        ("activation", "damping", [0.1, 0.01]),
        ("activation", "whiten", [True, False]),
        ("paper", "rank", [2, 4]),
    ],
)
def test_a_geometrys_own_settings_can_be_searched(preset, geometry, key, values):
    plain = {"objective": "wga", "geometry": "none", "lr": [1e-3, 1e-4]}
    method = {"objective": "wga", "geometry": geometry, "lr": 1e-3, key: values}
    found = searches(load_preset(preset, {"methods": [plain, method]}))
    assert [trial.settings[key] for trial in found[f"wga-{geometry}"]] == values


def test_a_search_over_paces_is_tuned_and_its_control_tries_as_many_rates(preset):
    method = {"objective": "margin", "geometry": "activation", "pace": [1, 4]}
    found = searches(load_preset(preset, {"methods": [method]}))
    assert not any(trial.untuned for trial in found["margin-activation"])
    assert [trial.settings["lr"] for trial in found["margin-none-linear"]] == [5e-6, 2e-5]
    with pytest.raises(InputError, match="both lr and pace"):
        searches(load_preset(preset, {"methods": [method | {"lr": 1e-3}]}))


@pytest.mark.parametrize(("reported", "others"), [("finalists", 0), ("all", 9)])
def test_finalists_and_defaults_get_every_seed_and_their_controls_one(reported, others):
    methods = [
        {"objective": objective, "geometry": geometry, "lr": 1e-4, "momentum": [0.9, 0.5]}
        for objective in ("grad_diff", "wga", "npo", "simnpo")
        for geometry in ("none", "paper", "step")
    ]
    methods.append({"objective": "margin", "geometry": "none", "train_scope": "linear", "lr": [2e-5, 5e-5]})
    methods.append({"objective": "margin", "geometry": "activation"})
    preset = load_preset("tofu_small", {"reported": reported, "methods": methods, "seeds": 3, "finalists": 2})
    best = {"npo-paper": 0, "npo-step": 1}
    trials = reported_trials(preset, searches(preset), lambda t: best.get(t.method, 5) - t.candidate / 2)
    runs = Counter(trial.method for trial in trials)
    wanted = dict.fromkeys([*best, "margin-activation"], 3) | {"npo-none": 1, "margin-none-linear": 1}
    assert {name: runs.pop(name) for name in wanted} == wanted
    assert runs.total() == others
    assert {trial.settings["momentum"] for trial in trials if trial.method in best} == {0.5}


def test_real_rows_are_divided_by_author(real_data):
    preset = load_preset("tofu_small", {"data": str(real_data / "tofu")})
    splits = make_splits(preset, tiny_tokenizer(), ["holdout", "world_facts"], tuned=False)["reported"]
    assert (
        len(splits["forget"])
        == len(splits["benchmark-holdout"])
        == preset.authors.forget * preset.authors.rows
    )
    holders = [role for role, rows in splits.items() if any("Hsiao Yun-Hwa" in row["answer"] for row in rows)]
    assert holders == ["forget"]


def test_other_authors_can_take_the_roles(real_data):
    def splits(first):
        preset = load_preset("tofu_small", {"data": str(real_data / "tofu"), "authors.first": first})
        return make_splits(preset, tiny_tokenizer(), [], tuned=False)["reported"]

    def questions(rows, *roles):
        return [row["question"] for role in roles for row in rows[role]]

    usual, fresh = splits(0), splits(15)
    assert not set(questions(fresh, "forget", "unseen")) & set(questions(usual, "forget", "unseen", "retain"))
    assert questions(fresh, "retain") == questions(usual, "forget", "unseen", "retain")[:100]


def test_a_study_stored_without_a_newer_key_resumes(preset, done, tmp_path):
    out = shutil.copytree(done.out, tmp_path / "out")
    stored = json.loads((out / "study.json").read_text())
    del stored["identity"]["authors"]["first"]
    (out / "study.json").write_text(json.dumps(stored))
    assert geounlearn.study(preset, keep="wga-activation", out=out).frontier.equals(done.frontier)


def test_a_studys_command_has_the_tokenizer_that_the_model_lacks(tmp_path):
    tiny_model("gpt_neox").save_pretrained(tmp_path / "weights")
    given = {"model": str(tmp_path / "weights"), "tokenizer": str(tmp_path / "tiny")}
    preset = write_preset(tmp_path, **given, teach=None, epochs=1, methods=METHODS[:1])
    command = geounlearn.study(preset, out=tmp_path / "out").frontier["command"][0]
    keys = parse(geounlearn.unlearn, shlex.split(command)[2:])
    assert load_tokenizer(keys["model"], keys["tokenizer"]).get_vocab() == tiny_tokenizer().get_vocab()
