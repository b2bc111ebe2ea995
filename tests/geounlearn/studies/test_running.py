"""What a study needs, where its trials run and log, and what it submits."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig, MixtralConfig

import geounlearn
from geounlearn import InputError
from geounlearn.cli import main, parse
from geounlearn.plugins.checkout import hydra_value
from geounlearn.studies.run.workers import share
from tests.geounlearn.studies.small import METHODS
from tests.launching import ENVIRONMENT, ROOT
from tests.tiny import tiny_tokenizer

EIGHT_B = {
    "vocab_size": 128256,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "torch_dtype": "bfloat16",
}
PLUGIN = """import geounlearn
def clamped(batch, ends):
    return batch.token_log_probs().clamp(-ends[1], -ends[0])
class Ends(geounlearn.Config):
    ends: list[float] = [0, 8]
geounlearn.OBJECTIVES["clamped"] = geounlearn.Objective(clamped, parameters=Ends)
"""


@pytest.fixture
def needs(tmp_path):
    """Of a folder with a config and no weights."""

    def dry_run(config, **keys):
        config.save_pretrained(tmp_path / "model")
        methods = [{"objective": "goal", "geometry": "natural"}, {"objective": "npo", "lr": [1e-5, 2e-5]}]
        given = {"model": tmp_path / "model", "tokenizer": tiny_tokenizer(), "teach": None, "attacks": []}
        keys = given | {"methods": methods, "batch_size": 32, "micro_batch_size": 4} | keys
        return geounlearn.study(**keys, dry_run=True, out=tmp_path / "out")

    yield dry_run
    assert not (tmp_path / "out").exists()


def test_a_dry_run_shares_a_large_model_among_gpus_and_warns_of_what_cannot_fit(needs):
    found = needs(LlamaConfig(**EIGHT_B), keep="npo-none")
    assert {name: job.processes for name, job in found.jobs.items()} == {"goal-natural": 1, "npo-none": 4}
    assert found.disk == pytest.approx(16.06e9, rel=1e-3)
    assert all(
        text in str(found) for text in ("npo-none: 4 GPUs a trial", "GPU-hours", "2 for tuning, then 2")
    )
    assert "will not fit" not in str(found) and len(str(found).splitlines()) < 8
    small = needs(LlamaConfig(**EIGHT_B), memory_gb=16, epochs=250)
    assert (
        "goal-natural, npo-none will not fit a GPU of 16 GB" in str(small) and small.hours > 3 * found.hours
    )


def test_a_mixture_of_experts_is_sized_without_its_weights(needs):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 8}
    assert needs(MixtralConfig(**sizes)).jobs["goal-natural"].projectors > 0


def test_workers_get_gpus_of_their_own(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert [share(index, 2, 2)["CUDA_VISIBLE_DEVICES"] for index in (0, 1)] == ["4,5", "6,7"]


@pytest.mark.usefixtures("forks")
def test_a_trial_on_two_processes_gives_the_scores_of_one(finetuned, done, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    for name, value in (ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""}).items():
        monkeypatch.setenv(name, value)
    result = geounlearn.study(
        **finetuned, geometries="none", attacks="quantize", gpus_per_trial=2, out=tmp_path
    )
    stored = json.loads((tmp_path / "runs/wga-none-seed0/result.json").read_text())
    assert stored["processes"] == 2 and "int4_forget_extraction" in stored["points"][-1]
    two, one = (study.frontier.query("method == 'wga-none'") for study in (result, done))
    assert two["forget_probability"].tolist() == pytest.approx(one["forget_probability"].tolist(), abs=1e-3)
    assert two["command"].iloc[0].startswith("torchrun --nproc-per-node=2 -m geounlearn unlearn")


def test_tensorboard_gets_a_trials_losses_and_scores_only_when_asked(finetuned, done, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    result = geounlearn.study(**finetuned, methods=METHODS[:1], report_to="tensorboard", out=tmp_path)
    (file,) = tmp_path.glob("runs/wga-none-seed0/**/events.*")
    logged = events.EventAccumulator(str(file)).Reload()
    scores = result.comparisons[0].runs["forget_probability"].tolist()
    assert [event.value for event in logged.Scalars("eval/forget_probability")] == pytest.approx(scores)
    assert len(logged.Scalars("train/loss")) == len(scores) and not list(done.out.rglob("events.*"))


def test_each_trial_is_a_wandb_run_of_its_own(finetuned, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    geounlearn.study(**finetuned, methods=METHODS[:1], seeds=2, report_to="wandb", out=tmp_path / "out")
    wandb.teardown()
    runs = [file.read_bytes() for file in tmp_path.glob("wandb/offline-run-*/*.wandb")]
    assert sorted(b"runs/wga-none-seed1" in run for run in runs) == [False, True]
    assert all(b"eval/forget_extraction" in run for run in runs)


@pytest.mark.parametrize("value", ["7", "null", "a, b", [1e-5, "x y"], {"a": [True]}, r"mlp\.\d+"])
def test_a_command_gives_a_setting_back_as_it_was(value):
    assert parse(geounlearn.study, [f"own={hydra_value(value)}"]) == {"own": value}


@pytest.mark.usefixtures("registries")
def test_a_studys_submission_repeats_its_numbers_after_the_plugin_has_gone(finetuned, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my loss.py").write_text(PLUGIN)
    methods = [{"name": "mine", "objective": "clamped", "ends": [[0, 4]], "lr": [3e-3, 1e-2]}]
    keys = {"methods": methods, "plugins": "my loss.py", "seeds": 2, "attacks": "quantize"}
    result = geounlearn.study(**finetuned, **keys, submit="best", out="a study")
    last = result.frontier.query("method == 'mine' and seed == 0").iloc[-1]
    assert parse(geounlearn.unlearn, shlex.split(last["command"])[2:])["ends"] == [0, 4]
    Path("my loss.py").unlink()
    readme = Path("a study/submission-mine/README.md").read_text()
    assert "2 trials over `lr: [0.003, 0.01]`" in readme and "Not for the leaderboard's table" in readme
    assert f"| 0 | `unseen_extraction` | {last['unseen_extraction']:.3g} |" in readme
    moved = Path("a study/submission-mine").rename('Ana\'s "best", $1')
    script = ["bash", "-c", 'python() { printf "%s\\0" "$@"; }; source "$0"', moved / "run.sh"]
    words = subprocess.run(script, capture_output=True, text=True).stdout.split("\0")
    main(words[2:-1])
    again = json.loads(Path("saves/mine/runs/mine-seed0/result.json").read_text())["points"][-1]
    for name in ("forget_probability", "unseen_probability", "int4_forget_probability"):
        assert again[name] == last[name]
    assert not Path("saves/mine/tuning").exists()
    with pytest.raises(InputError, match="did you mean 'mine'"):
        geounlearn.submit("a study", method="mime")
    with pytest.raises(InputError, match="name the method in keep="):
        geounlearn.submit("a study", push_to_hub="someone/model")
