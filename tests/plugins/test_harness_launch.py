"""The real harness under its own `accelerate launch` config: ZeRO-3 in bfloat16, on two processes."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from geounlearn.data.tofu import read_split
from geounlearn.plugins.checkout import model_overrides, write_data_set
from tests.forking import fresh
from tests.geounlearn.scale.comparing import distance, saved
from tests.launching import ENVIRONMENT
from tests.plugins.hosting import BRIEF_ANSWERS
from tests.tiny import save_tiny

ON_CPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
    "LOCAL_SIZE": "2",
    "PYTHONDONTWRITEBYTECODE": "1",
}


@pytest.fixture(scope="module")
def launch(harness, real_data, tmp_path_factory):
    cwd = tmp_path_factory.mktemp("cwd")
    rows = {
        file.stem: {"train": [record.fields for record in read_split(real_data / "tofu", file.stem)[:5]]}
        for file in (real_data / "tofu").glob("*.json")
    }
    write_data_set(cwd / "locuslab/TOFU", rows)
    (cwd / "configs").symlink_to(harness.home / "configs")
    model = save_tiny(cwd / "model", chat=True, max_position_embeddings=1024)

    def run(name, *words):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = [sys.executable, "-m", "accelerate.commands.launch", "--main_process_ip=127.0.0.1"]
        command += ["--config_file=configs/accelerate/default_config.yaml", f"--main_process_port={port}"]
        command += [str(Path(__file__).with_name("as_if_bf16.py")), str(harness.home / "src/train.py")]
        command += ["--config-name=unlearn.yaml", f"task_name={name}"]
        command += [
            "experiment=unlearn/tofu/default",
            *model_overrides(model),
            "+trainer.args.ddp_backend=gloo",
        ]
        command += [
            "trainer.args.warmup_epochs=0",
            "trainer.args.num_train_epochs=2",
            "trainer.args.report_to=none",
        ]
        command += [
            "trainer.args.per_device_train_batch_size=1",
            "trainer.args.gradient_accumulation_steps=2",
        ]
        environment = os.environ | ENVIRONMENT | ON_CPU | {"HF_DATASETS_CACHE": str(cwd / "datasets-cache")}
        done = subprocess.run([*command, *words], cwd=cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-6000:]
        out = cwd / "saves/unlearn" / name
        record = json.loads((out / "run.json").read_text())
        assert (record["parallel"], record["processes"], record["settings"]["batch_size"]) == ("zero3", 2, 4)
        assert record["dtype"] == {"weights": "torch.bfloat16", "compute": "torch.bfloat16"}
        return out

    run.initial = {name: value.to(torch.bfloat16).float() for name, value in saved(model).items()}
    return run


def test_it_trains_evaluates_while_training_and_resumes(launch):
    words = ["trainer=ActivationGU", "trainer.args.save_strategy=epoch", "trainer.args.save_only_model=false"]
    words.append("trainer.method_args.geometry=activation")
    evaluators = ["eval=[tofu_fast,anonact,quantize]", "eval.tofu.metrics=[forget_Q_A_ROUGE,forget_Q_A_Prob]"]
    evaluators += [
        "eval.anonact.samples=8",
        "eval.anonact.max_new_tokens=4",
        "trainer.args.eval_on_start=false",
    ]
    with fresh():
        out = launch("whole", *words, *evaluators)
    assert distance(saved(out), launch.initial) > 1e-4
    for step in (2, 4):
        results = {
            file.name: json.loads(file.read_text())
            for file in out.glob(f"checkpoint-{step}/evals/*_EVAL.json")
        }
        assert len(results["TOFU_EVAL.json"]["forget_Q_A_ROUGE"]["value_by_index"]) == 5
        assert results["ANONACT_EVAL.json"]["questions"]["agg_value"] == 5 and "QUANTIZE_EVAL.json" in results
    quiet = ["trainer.args.do_eval=false", "trainer.args.eval_strategy=no"]
    resumed = launch(
        "resumed", *words, *quiet, f"+trainer.args.resume_from_checkpoint={out / 'checkpoint-2'}"
    )
    assert distance(saved(resumed), saved(out)) == 0 and not (resumed / "checkpoint-2").exists()


def test_the_default_runs_with_a_pretrained_model(launch, tmp_path):
    base = save_tiny(tmp_path / "base", chat=True, seed=1, initializer_range=0.3)
    words = [
        "trainer=ActivationGU",
        f"trainer.method_args.pretrained={base}",
        "trainer.method_args.rows_per_step=4",
    ]
    words += ["trainer.args.eval_strategy=no", "trainer.args.eval_on_start=false", *BRIEF_ANSWERS]
    out = launch("natural", *words)
    assert any("sharpness" in entry for entry in json.loads((out / "run.json").read_text())["log"])
    assert distance(saved(out), launch.initial) > 1e-4


def test_a_stock_trainer_runs_under_a_geometry_with_the_stock_evaluator(launch):
    words = [
        "trainer=GeometricUnlearning",
        "trainer.method_args.trainer=NPO",
        "trainer.args.num_train_epochs=1",
    ]
    out = launch("npo", *words, "trainer.args.logging_steps=1", *BRIEF_ANSWERS)
    assert json.loads((out / "run.json").read_text())["log"][1]["gradient_removed"] > 0
    for step in (0, 2):
        assert "model_utility" in json.loads((out / f"checkpoint-{step}/evals/TOFU_SUMMARY.json").read_text())
    assert 0 < distance(saved(out), launch.initial) < 1e-4
