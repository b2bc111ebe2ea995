"""What must hold of the runs in `cases`, on a CPU and on GPUs alike."""

import json
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from geounlearn.compat import dtype_argument
from geounlearn.distributed.settings import PARALLEL
from tests.geounlearn.scale.cases import CASES, run
from tests.launching import launch
from tests.trainer_ext.running import weights

BACKENDS = [name for name in PARALLEL if not name.startswith("zero") or find_spec("deepspeed")]
SIGNS = {
    "ddp": (None, "Parameter"),
    "zero2": (2, "Parameter"),
    "zero3": (3, "partitioned"),
    "fsdp": (None, "DTensor"),
}


def run_all(out, device, processes=2):
    launch(
        "-m", "tests.geounlearn.scale.cases", out, device, *BACKENDS, processes=processes, gpu=device != "cpu"
    )
    for name, case in CASES.items():
        run(case, out / "one" / name, device)
    return out


def saved(folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **dtype_argument("auto")
    )
    assert not any(report.values())
    return weights(model)


def exact(folder):
    """Of a run in bfloat16, whose saved model must be these weights, rounded."""
    found = load_file(folder / "exact.safetensors")
    torch.testing.assert_close(saved(folder), {k: v.bfloat16() for k, v in found.items()}, atol=0, rtol=0)
    return found


def facts(folder, rank=0):
    return json.loads((folder / f"facts-{rank}.json").read_text())


def distance(first, second):
    return max(float((first[name] - second[name]).abs().max()) for name in first)


def assert_backend_ran(runs, backend, name, processes=2):
    """By what the model was during the run, and by how the state was divided."""
    one, each = facts(runs / "one" / name), [facts(runs / backend / name, rank) for rank in range(processes)]
    assert {(own["processes"], own["zero_stage"], own["parameter"]) for own in each} == {
        (processes, *SIGNS[backend])
    }
    for key in ("optimised", "geometry_bytes"):
        assert sum(own[key] for own in each) == one[key] * (processes if backend == "ddp" else 1)
        if (
            backend != "ddp" and name != "constraint"
        ):  # ZeRO-2 cuts between tensors, so a few can fall to one side.
            assert max(own[key] for own in each) <= 1.1 * one[key] / processes


def assert_as_one_process(runs, backend, name):
    one, several = runs / "one" / name, runs / backend / name
    assert distance(saved(one), weights(CASES[name].model())) > 1e-3
    assert distance(saved(one), saved(several)) < 1e-4
    assert facts(several)["score"] == pytest.approx(facts(one)["score"], rel=1e-4)
    assert facts(several)["log"] == [pytest.approx(entry, rel=2e-3, abs=2e-4) for entry in facts(one)["log"]]


def assert_small_steps_survive(runs, backend, name):
    """Steps of 1e-5 on weights of 0.1, whose neighbours in bfloat16 are 5e-4 away."""
    key, initial = "model.layers.1.mlp.up_proj.weight", weights(CASES[name].model())
    one, several = (exact(runs / folder / name)[key] - initial[key].float() for folder in ("one", backend))
    assert (several != 0).float().mean() > 0.99 and several.abs().max() < 1e-4
    assert torch.cosine_similarity(one.flatten(), several.flatten(), dim=0) > 0.98


def assert_same_change_in_bf16(runs, backend, name):
    initial = weights(CASES[name].model())
    one, several = (
        torch.cat(
            [(value - initial[key]).flatten() for key, value in sorted(exact(runs / folder / name).items())]
        )
        for folder in ("one", backend)
    )
    assert one.norm() > 0.1 and (one - several).norm() < 0.2 * one.norm()


def assert_resumes(runs, backend, name, tolerance=0.0):
    folder = runs / backend / name
    assert distance(saved(folder / "checkpoint-3"), saved(folder)) > 0
    assert distance(saved(folder / "checkpoint-6"), saved(folder)) <= tolerance
    ended = exact if name in HALF else saved
    assert distance(ended(folder / "resumed"), ended(folder)) <= tolerance
    assert not (folder / "resumed/checkpoint-3").exists()


FULL = [name for name, case in CASES.items() if not case.args.get("bf16")]
HALF = [name for name in CASES if name not in FULL and not CASES[name].is_natural]
RESUMED = [name for name, case in CASES.items() if case.resumed]
