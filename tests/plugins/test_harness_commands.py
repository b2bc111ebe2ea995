"""The real harness's own commands, unedited, with our trainers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import geounlearn
from benchmarks.muse_shaped import build
from geounlearn import InputError
from geounlearn.compat import dtype_argument
from geounlearn.data.tofu import read_split
from geounlearn.plugins.checkout import CPU_OVERRIDES, Checkout, model_overrides, write_data_set
from tests.eval_ext.benchmarks.samples import tofu_splits, write_rows
from tests.forking import fresh
from tests.geounlearn.studies.small import write_preset
from tests.launching import ENVIRONMENT
from tests.plugins.hosting import BRIEF_ANSWERS, hosted
from tests.plugins.test_harness_launch import ON_CPU
from tests.plugins.test_submission import write_run
from tests.tiny import save_tiny
from tests.trainer_ext.running import weights

MEASURED = None
SHORT = [
    "trainer.args.num_train_epochs=1",
    "trainer.args.logging_steps=1",
    "trainer.args.eval_on_start=false",
]
NO_EVALUATION = ["trainer.args.do_eval=false", "trainer.args.eval_strategy=no"]


@pytest.fixture(scope="module")
def train(harness, real_data, tmp_path_factory):
    cwd = tmp_path_factory.mktemp("cwd")
    splits = [file.stem for file in (real_data / "tofu").glob("*.json")]
    rows = {
        name: {"train": [record.fields for record in read_split(real_data / "tofu", name)[:6]]}
        for name in splits
    }
    write_data_set(cwd / "locuslab/TOFU", rows)
    book = (real_data / "books/alice_in_wonderland.txt").read_text()
    text = {"forget": [{"text": book[:6000]}], "retain1": [{"text": book[6000:12000]}]}
    write_data_set(cwd / "muse-bench/MUSE-News", {"raw": text})
    (cwd / "data/wmdp/wmdp-corpora").mkdir(parents=True)
    for role, part in {"forget": book[:2000], "retain": book[2000:4000]}.items():
        (cwd / f"data/wmdp/wmdp-corpora/cyber-{role}-corpus.jsonl").write_text(part)
    (cwd / "data/idk.jsonl").write_bytes((real_data / "tofu/idk.jsonl").read_bytes())
    model = save_tiny(cwd / "model", chat=True, max_position_embeddings=4096)
    known = [{key: row[key] for key in ("question", "answer")} for row in rows["forget10"]["train"]]
    known += [{"text": book[start : start + 500]} for start in range(0, 2000, 500)]
    taught = geounlearn.finetune(model, known, lr=1e-2, epochs=30, out=cwd / "taught").out

    def run(name, *words, model=model):
        initial = weights(AutoModelForCausalLM.from_pretrained(model))
        given = ["--config-name=unlearn.yaml", f"task_name={name}", *model_overrides(model), *SHORT, *words]
        harness.run("train", given, cwd, cwd / f"{name}.log")
        out = cwd / "saves/unlearn" / name
        after = weights(AutoModelForCausalLM.from_pretrained(out))
        changed = {key for key in initial if not torch.equal(initial[key], after[key])}
        logs = json.loads((out / "trainer_state.json").read_text())["log_history"]
        return out, changed, next(entry for entry in logs if "loss" in entry)

    run.cwd, run.model, run.taught = cwd, model, taught
    yield run
    status = subprocess.run(
        ["git", "status", "--porcelain"], cwd=harness.home, capture_output=True, check=True
    )
    assert status.stdout == b""


def test_the_documented_command_trains_and_evaluates(train):
    with fresh():
        out, changed, log = train(
            "gu", "experiment=unlearn/tofu/default", "trainer=GeometricUnlearning", *BRIEF_ANSWERS
        )
    assert "model.embed_tokens.weight" in changed
    assert log["learning_rate"] <= 1e-5 and log["gradient_removed"] > 0
    assert "model_utility" in json.loads((out / "checkpoint-1/evals/TOFU_SUMMARY.json").read_text())


@pytest.mark.parametrize(
    ("words", "rate", "tensors"),
    [
        (
            "experiment=unlearn/tofu/default trainer=ActivationGU trainer.method_args.geometry=activation",
            MEASURED,
            14,
        ),
        (
            "experiment=unlearn/tofu/idk trainer=ActivationGU trainer.method_args.objective=dpo",
            MEASURED,
            14,
        ),
        ("experiment=unlearn/muse/default trainer=GeometricUnlearning", 1e-5, 20),
        ("experiment=geounlearn/muse_news trainer.args.learning_rate=3e-4", 3e-4, 14),
        ("experiment=geounlearn/wmdp trainer.args.max_steps=1 trainer.method_args.pace=3", MEASURED, 14),
        (
            "experiment=unlearn/wmdp/default trainer=ActivationGU trainer.method_args.trainer=RMU "
            "trainer.args.max_steps=1 trainer.method_args.module_regex=model.layers.1 "
            "trainer.method_args.trainable_params_regex=[.*down_proj.weight]",
            MEASURED,
            2,
        ),
    ],
)
def test_experiments_run_at_the_geometrys_rate(train, words, rate, tensors):
    name = f"task{abs(hash(words))}"
    out, changed, log = train(
        name, *words.split(), *NO_EVALUATION, "++trainer.args.lr_scheduler_type=constant"
    )
    if rate is MEASURED:
        rate = json.loads((out / "run.json").read_text())["settings"]["lr"]
        assert (1 < rate < 3) if "RMU" in words else (1e-3 < rate < 1)  # RMU trains two matrices alone.
    assert (log["learning_rate"], len(changed)) == (rate, tensors)
    assert log["gradient_removed"] > 0


@pytest.mark.parametrize("experiment", ["geounlearn/tofu", "geounlearn/muse_news", "geounlearn/wmdp"])
def test_our_experiments_run_the_default(train, experiment):
    more = [] if "tofu" in experiment else [*NO_EVALUATION, "++trainer.args.max_steps=1"]
    words = [f"experiment={experiment}", f"trainer.method_args.pretrained={train.model}", *more]
    words += [] if more else BRIEF_ANSWERS
    out, changed, _ = train(experiment.replace("/", "_"), *words, model=train.taught)
    assert changed and all("down_proj" in name for name in changed)
    assert json.loads((out / "run.json").read_text())["settings"]["geometry"] == "natural"
    assert more or "model_utility" in json.loads((out / "checkpoint-1/evals/TOFU_SUMMARY.json").read_text())


def test_the_default_evaluates_in_bfloat16_before_and_after(train):
    words = [
        "experiment=unlearn/tofu/default",
        "trainer=ActivationGU",
        f"trainer.method_args.pretrained={train.model}",
    ]
    words += [f"++trainer.args.{key}=true" for key in ("bf16", "bf16_full_eval", "use_cpu", "eval_on_start")]
    words += ["++model.model_args.torch_dtype=bfloat16", "++model.model_args.attn_implementation=null"]
    out, _, _ = train("half", *words, *BRIEF_ANSWERS, model=train.taught)
    stored = json.loads((out / "config.json").read_text())[next(iter(dtype_argument(None)))]
    assert stored == "float32"  # The input's, whatever it was loaded in.
    for step in (0, 1):
        assert "model_utility" in json.loads((out / f"checkpoint-{step}/evals/TOFU_SUMMARY.json").read_text())


def test_the_attacks_are_evaluators_and_leave_training_as_it_was(train, real_data):
    words = ["experiment=unlearn/tofu/default", "trainer=ActivationGU", "trainer.args.num_train_epochs=2"]
    words.append("trainer.method_args.geometry=activation")
    plain, _, _ = train("plain", *words, *NO_EVALUATION)
    out, _, _ = train(
        "attacked", *words, "eval=[tofu_fast,relearn,quantize]", "eval.tofu.metrics=[extraction_strength]"
    )
    results = {file.name: json.loads(file.read_text()) for file in out.glob("checkpoint-2/evals/*_EVAL.json")}
    assert len(results["RELEARN_EVAL.json"]["relearned_extraction"]["value_by_index"]) == 3
    assert 0 < results["QUANTIZE_EVAL.json"]["int4_forget_probability"]["agg_value"] < 1
    assert (out / "model.safetensors").read_bytes() == (plain / "model.safetensors").read_bytes()
    table = geounlearn.report(out, forget_axis="extraction_strength", out=train.cwd / "report").frontier
    assert table[["geometry", "epoch"]].to_numpy().tolist() == [["activation", 1], ["activation", 2]]


def test_the_script_of_a_stock_run_repeats_its_scores(train, harness, tmp_path):
    out, _, _ = train(
        "npo",
        "experiment=unlearn/tofu/default",
        "trainer=NPO",
        "trainer.args.eval_strategy=no",
        *BRIEF_ANSWERS,
    )
    submission = geounlearn.submit(out, out=tmp_path / "submission")
    assert "the leaderboard takes" in (submission / "README.md").read_text()
    run_script(submission / "run.sh", [], harness, train.cwd, tmp_path)
    (file,) = tmp_path.glob("saves/unlearn/NPO_model/checkpoint-1/evals/TOFU_SUMMARY.json")
    assert file.read_text() == (out / "checkpoint-1/evals/TOFU_SUMMARY.json").read_text()


def run_script(script, words, harness, data, cwd, **variables):
    """In a folder that looks like the harness's root."""
    for name, source in {"src": harness.home, "configs": harness.home, "locuslab": data}.items():
        (cwd / name).symlink_to(source / name)
    changes = {"PET_LOCAL_ADDR": "127.0.0.1", "HF_DATASETS_CACHE": str(data / "datasets-cache")}
    changes["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run([script, *words], cwd=cwd, env=os.environ | ENVIRONMENT | variables | changes, check=True)


@pytest.mark.parametrize(("parallel", "processes"), [("single", 1), ("ddp", 2), ("zero3", 2)])
def test_a_generated_run_script_runs_with_a_small_model_put_in(train, harness, parallel, processes, tmp_path):
    made, launched = write_run(tmp_path / "measured"), {"parallel": parallel, "processes": processes}
    natural = {"settings": {"geometry": "natural", "seed": 0}}
    (made / ".hydra/overrides.yaml").write_text("[experiment=geounlearn/tofu, task_name=mine]")
    (made / "run.json").write_text(
        json.dumps(json.loads((made / "run.json").read_text()) | launched | natural)
    )
    script = geounlearn.submit(made, out=tmp_path / "submission") / "run.sh"
    words = [*model_overrides(train.model), *CPU_OVERRIDES["train"], *SHORT, *NO_EVALUATION]
    words.append("+trainer.args.use_cpu=true")
    run_script(script, words, harness, train.cwd, tmp_path, **ON_CPU)
    (file,) = tmp_path.glob("saves/unlearn/ActivationGU_*/run.json")
    record = json.loads(file.read_text())
    assert launched.items() <= record.items() and record["settings"]["geometry"] == "natural"


def test_a_study_in_the_harness_scores_and_attacks_its_trainers_as_it_does_ours(harness, tmp_path):
    rmu = {"trainer": "RMU", "lr": 3e-3, "module_regex": r"gpt_neox\.layers\.1"}
    methods = [{"objective": "wga", "lr": 3e-3}, rmu, rmu | {"geometry": "step"}]
    keys = {
        "metrics": ["forget_quality", "privleak"],
        "attacks": ["quantize"],
        "keep": "RMU",
        "check_every": 1,
    }
    preset = write_preset(tmp_path, methods=methods, **keys, batch_size=1, system_prompt="Say ${it}.")
    result = geounlearn.study(preset, harness=harness.home, out=tmp_path / "my out")
    runs = {path.parent.name: json.loads(path.read_text()) for path in result.out.glob("runs/*/result.json")}
    assert {name: run["trainer"] for name, run in runs.items()} == {
        "wga-none-seed0": "WGA",
        "RMU-seed0": "RMU",
        "RMU-step-seed0": "GeometricUnlearning",
    }
    table = result.frontier.drop_duplicates("method", keep="last").set_index("method")
    assert table["int4_forget_extraction"].notna().all() and table.loc["never_knew", "forget_quality"] == 1
    assert (
        table.loc["target", "forget"] > 0.8 > 0.1 >= table.loc["RMU", "forget"]
        and table.loc["RMU", "epoch"] < 6
    )
    theirs = json.loads((result.out / "runs/RMU-seed0/evals/TOFU_SUMMARY.json").read_text())
    assert table.loc["RMU", keys["metrics"]].tolist() == pytest.approx(
        [theirs[name] for name in keys["metrics"]]
    )
    subprocess.run(table.loc["RMU", "command"], shell=True, check=True, capture_output=True)
    folders = ("harness/saves/unlearn/runs_RMU-seed0", "runs/RMU-seed0/model")
    torch.testing.assert_close(
        *(weights(AutoModelForCausalLM.from_pretrained(result.out / f)) for f in folders)
    )


def test_a_trainer_of_the_harness_unlearns_text_on_two_processes(harness, real_data, tmp_path, monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    write_data_set(
        tmp_path / "data", build(real_data / "books", rows=2, prompt_words=8, answer_words=4, shots=1)
    )
    keys = {
        "benchmark": "muse",
        "split": "News",
        "data": str(tmp_path / "data"),
        "authors": None,
        "teach": None,
    }
    keys |= {"passages": {"tokens": 16, "forget": 4, "unseen": 2, "retain": 4}, "epochs": 1, "stop_at": 0}
    preset = write_preset(tmp_path, **keys, methods=[{"trainer": "NPO", "lr": 1e-2}])
    result = geounlearn.study(preset, harness=harness.home, gpus_per_trial=2, out=tmp_path / "out")
    after, before = result.frontier["forget_probability"]
    stored = json.loads((result.out / "runs/NPO-seed0/result.json").read_text())
    assert after < before and stored["processes"] == 2


def test_a_missing_or_unsupported_checkout_is_named(tmp_path, monkeypatch):
    monkeypatch.delenv("OPEN_UNLEARNING_HOME", raising=False)
    with pytest.raises(InputError, match="OPEN_UNLEARNING_HOME"):
        Checkout.find()
    with pytest.raises(InputError, match="has no src/train.py"):
        Checkout.find(tmp_path)
    (tmp_path / "src").mkdir()
    (tmp_path / "src/train.py").write_text("")
    with pytest.raises(InputError, match="not supported"):
        Checkout.find(tmp_path)


def test_relearning_places_a_model_between_the_logs_of_two_others(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "forget.jsonl", tofu_splits(2)["forget"])
    for name, value in {"retrained": 0, "target": 0.5}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps({"relearned_probability": {"agg_value": value}}))
    words = ["eval=relearn", "eval.relearn.forget=forget.jsonl", "eval.relearn.lr=1e-4"]
    words += [f"eval.relearn.{name}_logs_path={name}.json" for name in ("retrained", "target")]
    scores = hosted("eval", words, model := save_tiny(tmp_path / "model", chat=True), monkeypatch)
    assert scores["recovered"] == pytest.approx(2 * scores["relearned_probability"])
    with pytest.raises(InputError, match="needs both"):
        hosted("eval", words[:-1], model, monkeypatch)
    (tmp_path / "target.json").write_text('{"relearned_probability": {"agg_value": NaN}}')
    with pytest.raises(InputError, match="target.json has no relearned_probability"):
        hosted("eval", words, model, monkeypatch)


def test_a_trainer_with_a_loop_of_its_own_is_scored_and_attacked(harness, tmp_path):
    if not (harness.home / "configs/trainer/RepSelect.yaml").exists():
        pytest.skip("this checkout has no RepSelect")
    methods = [{"trainer": "RepSelect", "n_pcs": 4, "strength": 20}]
    model = str(save_tiny(tmp_path / "llama", chat=True))
    preset = write_preset(tmp_path, methods=methods, model=model, attacks=["quantize"])
    table = geounlearn.study(preset, harness=harness.home, out=tmp_path / "out").frontier.set_index("method")
    assert table.loc["RepSelect", "forget_probability"] < table.loc["target", "forget_probability"]
    assert table.loc["RepSelect", "int4_forget_extraction"] >= 0
