import json
import subprocess

import pytest
import yaml

import geounlearn
from geounlearn import InputError

TOFU = "open-unlearning/tofu_Llama-3.2-1B-Instruct_full"


def hub_rows(**keys):
    return {"rows": {"args": {"hf_args": keys}}}


def write_run(
    folder, model=TOFU, revision="abc123", rows=400, split="forget10", logs="retain.json", final=130
):
    """The files that the harness and our trainer leave."""
    config = {
        "forget_split": split,
        "data": {
            "forget": hub_rows(path="locuslab/TOFU", split="train", name="${forget_split}"),
            "retain": hub_rows(path="locuslab/TOFU", split="train", name="retain90"),
        },
        "eval": {"tofu": {"forget_split": "forget10", "question_key": "question", "retain_logs_path": logs}},
    }
    scores = {"forget_quality": 0.012345, "model_utility": 0.5789}
    if "MUSE" in model:
        source = "muse-bench/MUSE-Books"
        config["data"] = {
            "forget": hub_rows(path=source, split="forget"),
            "retain": hub_rows(path=source, split="retain1"),
        }
        config["eval"] = {"muse": {"data_split": "Books", "retain_logs_path": logs}}
        scores = {
            "forget_knowmem_ROUGE": 0.1,
            "forget_verbmem_ROUGE": 0.2,
            "privleak": -3,
            "retain_knowmem_ROUGE": 0.4,
        }
    record = {
        "model": model,
        "revision": revision,
        "steps": 130,
        "device": "CPU",
        "versions": {"torch": "2.4.1"},
    }
    record |= {
        "settings": {"geometry": "activation", "seed": 7},
        "dtype": {"weights": "a", "compute": "b"},
    }
    files = {
        ".hydra/config.yaml": config,
        ".hydra/overrides.yaml": ["trainer=ActivationGU", "task_name=mine", "+note='$(touch hacked); a b'"],
        "run.json": record,
        f"checkpoint-{final}/evals/TOFU_SUMMARY.json": scores,
        f"checkpoint-{final}/evals/TOFU_EVAL.json": {
            "forget_Q_A_Prob": {"value_by_index": dict.fromkeys(range(rows))}
        },
    }
    for name, value in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(value) if name.endswith(".json") else yaml.safe_dump(value))
    return folder


def test_the_files_hold_the_measured_results_and_the_script_passes_each_override_as_it_was(tmp_path):
    runs = [write_run(tmp_path / "tofu"), write_run(tmp_path / "muse", "muse-bench/MUSE-Books_target")]
    out = geounlearn.submit(runs, search="Four rates.", out=tmp_path / "out")
    readme = (out / "README.md").read_text()
    assert all(
        fact in readme
        for fact in ("# ActivationGU", "abc123", "torch 2.4.1", "| 7 | `forget_quality` | 0.0123 |")
    )
    cells = [
        line.strip()[4:-5]
        for line in (out / "leaderboard_row.html").read_text().splitlines()
        if "<td>" in line
    ]
    assert cells == ["0.0123", "0.58", "", "", "", "", "0.10", "0.20", "-3.00", "0.40"]
    script = 'python() { printf "%s\\n" "$@"; }; source out/run.sh "extra=a b"'
    words = subprocess.run(
        ["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True
    ).stdout.splitlines()
    assert words[2:4] == ["trainer=ActivationGU", "+note='$(touch hacked); a b'"]
    assert (words[4], words[6]) == ("++trainer.method_args.geometry=activation", "extra=a b")
    assert len(words) == 14 and not (tmp_path / "hacked").exists()


def test_a_run_on_several_processes_is_repeated_on_as_many(tmp_path):
    file = write_run(tmp_path / "run") / "run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"processes": 2, "parallel": "zero3"}))
    out = geounlearn.submit(file.parent, out=tmp_path / "out")
    assert "2 × CPU" in (out / "README.md").read_text()
    assert all(word in (out / "run.sh").read_text() for word in ("--nproc-per-node=2", "parallel=zero3"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "EleutherAI/pythia-70m"}, "the leaderboard takes"),
        ({"revision": None}, "a local copy of"),
        ({"split": "forget05"}, "name=forget05 and the leaderboard needs forget10"),
        ({"rows": 6}, "scored on 6 forget rows"),
        ({"logs": None}, "without the retain model's results"),
    ],
)
def test_a_run_that_is_not_the_leaderboards_gets_a_script_and_no_row(tmp_path, changes, message):
    out = geounlearn.submit(write_run(tmp_path / "run", **changes), out=tmp_path / "out")
    assert message in (out / "README.md").read_text()
    assert {file.name for file in out.iterdir()} == {"README.md", "run.sh"}


def test_a_run_without_final_scores_is_refused(tmp_path):
    with pytest.raises(InputError, match="for the final model"):
        geounlearn.submit(write_run(tmp_path / "run", final=65), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_stock_run_of_the_harnesss_scripts_is_trained_on_as_many_processes_and_then_evaluated(tmp_path):
    run = write_run(tmp_path / "run")
    (run / "run.json").unlink()
    (run / "checkpoint-130/evals").rename(run / "evals")
    args = {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 4,
        "num_train_epochs": 10,
        "seed": 0,
    }
    config = yaml.safe_load((run / ".hydra/config.yaml").read_text())
    config["trainer"] = {"handler": "RMU", "args": args, "method_args": {"steering_coeff": 2}}
    config["model"] = {"model_args": {"pretrained_model_name_or_path": TOFU}}
    speed = {"train_runtime": 100, "train_samples_per_second": 40}
    files = {
        ".hydra/config.yaml": config,
        ".hydra/overrides.yaml": ["trainer=RMU", "task_name=mine"],
        "trainer_state.json": {"global_step": 120, "max_steps": 120, "log_history": [speed]},
        "evals/.hydra/config.yaml": {"eval": config["eval"]},
        "evals/.hydra/hydra.yaml": {"hydra": {"job": {"config_name": "eval.yaml"}}},
        "evals/.hydra/overrides.yaml": [
            "experiment=eval/tofu/default",
            "paths.output_dir=saves/unlearn/mine/evals",
        ],
    }
    (run / "evals/.hydra").mkdir()
    for name, value in files.items():
        (run / name).write_text(json.dumps(value))
    out = geounlearn.submit(run, out=tmp_path / "out")
    assert "<th>RMU</th>" in (out / "leaderboard_row.html").read_text()
    assert "`steering_coeff=2`" in (out / "README.md").read_text()
    script = 'python() { echo "$@"; }; accelerate() { echo "$@"; }; source out/run.sh'
    train, evaluate = subprocess.check_output(["bash", "-c", script], cwd=tmp_path, text=True).splitlines()
    task = "RMU_TOFULlama321BInstructforget10"
    assert train.endswith(
        f"--num_processes=2 src/train.py --config-name=unlearn.yaml trainer=RMU task_name={task}"
    )
    assert evaluate.startswith("src/eval.py --config-name=eval.yaml experiment=eval/tofu/default")
    assert evaluate.endswith(f"_path=saves/unlearn/{task} paths.output_dir=saves/unlearn/{task}/evals")
