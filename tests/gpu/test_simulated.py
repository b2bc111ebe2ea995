"""What a GPU would be asked to do, seen on a simulated one."""

import json
import os
import subprocess
import sys

import pytest

from tests.gpu.commands import GEOMETRIES
from tests.launching import ROOT

COMMANDS = ["finetune", "pretrained", *GEOMETRIES, "whp", "score", "audit", "study"]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulated")
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GEOUNLEARN_CACHE_GB": "0", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "tests.gpu.commands", folder]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads((folder / "seen.json").read_text())


@pytest.mark.parametrize("name", COMMANDS)
def test_products_are_in_bfloat16_and_attention_is_fused(seen, name):
    """`paper` and `step` solve for a few coefficients in float64."""
    flops, kernels = seen[name]["matmuls"], set(seen[name]["attention"])
    assert flops["torch.bfloat16"] >= (0.999 if name in ("paper", "step") else 1) * sum(flops.values())
    assert kernels and kernels <= {"flash torch.bfloat16", "efficient torch.bfloat16"}


def test_a_subject_is_edited_on_the_device(seen):
    assert seen["subject"]["syncs"] and seen["subject"]["matmuls"]["torch.float32"]
    assert set(seen["subject"]["attention"]) <= {"flash torch.bfloat16", "efficient torch.bfloat16"}


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_longer_rows_need_no_more_waits_for_the_device(seen, geometry):
    short, long = seen[geometry], seen[f"{geometry}, longer"]
    assert 0 < sum(long["syncs"].values()) <= sum(short["syncs"].values())
