"""The GPU test set: `bash scripts/test.sh tests/gpu`. It uses two GPUs if there are two, and else one."""

import pytest
import torch

import geounlearn
from geounlearn.prompts import Template
from geounlearn.rows import Row
from geounlearn.scoring import score_answers
from geounlearn.trainer_ext.geometry.moments import add_upper, mirrored
from tests.geounlearn.scale import comparing
from tests.geounlearn.scale.cases import CASES, Case, run
from tests.geounlearn.scale.commands import AUDIT, UNLEARN, exit_code, watched, write_inputs
from tests.gpu.commands import commands, rows
from tests.tiny import tiny_model, tiny_tokenizer
from tests.trainer_ext.running import GEOMETRIES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
PROCESSES = min(torch.cuda.device_count(), 2)
backends = pytest.mark.parametrize("backend", comparing.BACKENDS)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return comparing.run_all(tmp_path_factory.mktemp("runs"), "cuda", PROCESSES)


@backends
@pytest.mark.parametrize("name", CASES)
def test_each_backend_runs_and_ends_where_one_process_does(runs, backend, name):
    comparing.assert_backend_ran(runs, backend, name, PROCESSES)
    if name in comparing.FULL:
        comparing.assert_as_one_process(runs, backend, name)
    elif name in comparing.HALF:
        comparing.assert_small_steps_survive(runs, backend, name)
    else:
        comparing.assert_same_change_in_bf16(runs, backend, name)


@pytest.mark.parametrize("backend", ["one", *comparing.BACKENDS])
@pytest.mark.parametrize("name", comparing.RESUMED)
def test_a_resumed_run_ends_on_the_same_weights(runs, backend, name):
    """Some CUDA kernels add in no fixed order, and adapters merge on a GPU with other rounding than on a CPU."""
    comparing.assert_resumes(runs, backend, name, tolerance=2e-5)


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_a_gpu_ends_where_a_cpu_does(runs, geometry, tmp_path):
    run(CASES[geometry], tmp_path, "cpu")
    assert comparing.distance(comparing.saved(tmp_path), comparing.saved(runs / "one" / geometry)) < 1e-4


class Wide(Case):
    def model(self):
        """bitsandbytes pages only tensors of 100,000 elements and more."""
        return tiny_model(hidden_size=256, intermediate_size=512, initializer_range=0.02)


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_paged_adamw_is_adamw_and_resumes(geometry, tmp_path):
    pytest.importorskip("bitsandbytes")
    for optim in ("adamw_torch_fused", "paged_adamw_32bit"):
        run(Wide(CASES[geometry].method, {"optim": optim}, resumed=True), tmp_path / optim, "cuda")
    paged = comparing.saved(tmp_path / "paged_adamw_32bit")
    assert comparing.distance(paged, comparing.saved(tmp_path / "adamw_torch_fused")) < 1e-4
    assert comparing.distance(paged, comparing.saved(tmp_path / "paged_adamw_32bit/resumed")) < 2e-5


def test_every_command_runs_and_the_default_forgets(tmp_path):
    results = {name: call(out=tmp_path / name) for name, call in commands(tmp_path).items()}
    answers = Template.named(tiny_tokenizer()).answers([Row(r["question"], r["answer"]) for r in rows()])
    before, after = (score_answers(results[name].model, answers) for name in ("finetune", "pretrained"))
    assert results["pretrained"].model.dtype == torch.bfloat16
    left = after.probability / before.probability
    assert before.probability.min() > 0.4 and left[:4].mean() < 0.45 and left[4:].mean() > 0.65


def test_covariances_from_bfloat16_products_are_the_exact_ones():
    inputs, matrix = torch.randn(500, 96, device="cuda").bfloat16(), torch.zeros(96, 96, device="cuda")
    add_upper(matrix, inputs, torch.ones(500, 1, device="cuda"))
    torch.testing.assert_close(
        mirrored(matrix), (inputs.double().T @ inputs.double()).float(), atol=2e-3, rtol=1e-4
    )


def test_the_commands_run_and_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(write_inputs(tmp_path))
    with watched(signal_in=4) as steps:
        assert (exit_code(f"{UNLEARN} out=run"), exit_code(f"{UNLEARN} out=run")) == (130, 0)
    assert steps == list(range(1, 10))
    assert exit_code(f"{AUDIT} model=run out=audit") == 0


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_the_printed_memory_is_the_peak(geometry, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("geounlearn.training.trainer.logger.handlers", [caplog.handler])
    caplog.set_level("INFO", "geounlearn.training.trainer")
    shape = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 12, "vocab_size": 32000}
    texts = [{"text": f"{n} The book was born in the city. " * 8} for n in range(32)]
    model = tiny_model(dtype=torch.bfloat16, initializer_range=0.02, **shape)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    given = {"objective": "wga", "geometry": geometry, "epochs": 2, "tokenizer": tiny_tokenizer()}
    geounlearn.unlearn(model, texts[:16], texts[16:], out=tmp_path, **given)
    expected = float(caplog.text.split("Expected memory: ")[1].split()[0])
    assert (torch.cuda.max_memory_allocated() - before) / 1e9 == pytest.approx(expected, rel=0.2)
