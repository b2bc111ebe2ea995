"""What makes a run smaller: adapters, the paged optimiser, bfloat16, and the estimate that asks for them."""

import re
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec

import pytest
import torch
from transformers import AutoModelForCausalLM

import geounlearn
from benchmarks.memory import derived
from geounlearn import InputError
from geounlearn.plugins.experiments import KEY_NAMES
from geounlearn.scoring import per_token
from geounlearn.trainer_ext.trainer import unlearner
from geounlearn.training.memory import Job, Shape, check_fits
from geounlearn.training.settings import Schedule
from geounlearn.training.sizing import shape_of
from tests.tiny import tiny_model, tiny_tokenizer
from tests.trainer_ext.running import FORGET, GEOMETRIES, RETAIN, nll, pairs, random_rows, run, weights
from tests.trainer_ext.test_geometries import all_logits

needs_peft = pytest.mark.skipif(not find_spec("peft"), reason="peft is not installed")
steps_on_cpu = find_spec("bitsandbytes") and tuple(map(int, version("bitsandbytes").split(".")[:2])) >= (
    0,
    50,
)
OVERLAPPING = pairs(FORGET, [*FORGET[:3], RETAIN[0]])
METHOD = {"objective": "grad_diff", "alpha": 0}


@needs_peft
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_lora_leaves_a_plain_model_with_a_low_rank_change_in_its_scope(family, geometry):
    model = tiny_model(family)
    before = weights(model)
    run(
        model,
        OVERLAPPING,
        {"learning_rate": 1e-2},
        geometry=geometry,
        lora_rank=2,
        train_scope="mlp_out",
        **METHOD,
    )
    changes = {name: value - before[name] for name, value in weights(model).items()}
    assert changes.keys() == before.keys() and all(p.requires_grad for p in model.parameters())
    assert [int(torch.linalg.matrix_rank(x, rtol=1e-3)) for x in changes.values() if x.any()] == [2, 2]


@needs_peft
def test_activation_with_lora_leaves_retain_outputs_alone_while_the_forget_loss_moves():
    model, retain = tiny_model("gpt2", dtype=torch.float64), random_rows(2, 0, longest=7)
    before, loss = all_logits(model, retain), nll(model, FORGET).item()
    method = METHOD | {"geometry": "activation", "damping": 1e-13, "lora_rank": 4}
    run(model, pairs(FORGET, retain * 2), {"learning_rate": 3e-2}, **method)
    assert (all_logits(model, retain) - before).abs().max() < 1e-5
    assert nll(model, FORGET) > loss + 0.3


@needs_peft
def test_a_peft_model_trains_its_adapters_and_keeps_them():
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(tiny_model(), LoraConfig(r=2, target_modules=["q_proj", "down_proj"]))
    before = weights(model)
    run(model, geometry="activation", **METHOD)
    assert {name for name, value in weights(model).items() if not torch.equal(value, before[name])} == {
        name for name in before if "lora_" in name
    }
    assert run(model, geometry="paper", **METHOD).logs[-1]["gradient_removed"] > 0
    with pytest.raises(InputError, match="only train new, plain LoRA adapters"):
        run(model, geometry="activation", **METHOD)
    with pytest.raises(InputError, match="has adapters already"):
        run(model, lora_rank=2)


@needs_peft
def test_finetune_saves_its_adapters_merged(tmp_path):
    model, rows = tiny_model(), [{"text": "The book was born."}]
    result = geounlearn.finetune(model, rows, lr=1e-2, lora_rank=2, tokenizer=tiny_tokenizer(), out=tmp_path)
    torch.testing.assert_close(weights(AutoModelForCausalLM.from_pretrained(tmp_path)), weights(model))
    assert result.log[-2]["loss"] < result.log[0]["loss"] - 0.3


@pytest.mark.skipif(not steps_on_cpu, reason="this bitsandbytes steps only on a GPU")
@pytest.mark.filterwarnings("ignore:Paged optimizers")
@pytest.mark.parametrize("geometry", GEOMETRIES[1:])
def test_paged_adamw_is_adamw_and_resumes(geometry, tmp_path):
    args = {"adam_epsilon": 1e-4, "optim": "paged_adamw_32bit"}
    args |= {"output_dir": str(tmp_path), "save_strategy": "steps", "save_steps": 2}
    plain = run(tiny_model(), OVERLAPPING, {"adam_epsilon": 1e-4}, geometry=geometry, **METHOD)
    paged = run(tiny_model(), OVERLAPPING, args, geometry=geometry, **METHOD)
    assert paged.trainer.optimizer.optimizer.is_paged
    torch.testing.assert_close(paged.weights[-1], plain.weights[-1], atol=1e-5, rtol=0)
    args["resume_from_checkpoint"] = str(tmp_path / "checkpoint-2")
    resumed = run(tiny_model(), OVERLAPPING, args, geometry=geometry, **METHOD)
    assert len(resumed.gradients) == 1
    torch.testing.assert_close(resumed.weights[-1], paged.weights[-1], atol=0, rtol=0)


@pytest.mark.skipif(not steps_on_cpu, reason="this bitsandbytes steps only on a GPU")
def test_an_8_bit_state_is_refused_by_the_geometries_that_read_it():
    with pytest.raises(InputError, match="cannot read the metric of bitsandbytes"):
        run(tiny_model(), args={"optim": "paged_adamw_8bit"}, geometry="step")


@pytest.mark.parametrize("geometry", GEOMETRIES[1:])
def test_bf16_halves_the_history_and_keeps_the_course(geometry, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # transformers 4 leaves it set for later runs.
    monkeypatch.setattr("geounlearn.distributed.backend.STEP_ELEMENTS", 5000)  # Several pieces to a step.
    method, initial = METHOD | {"geometry": geometry}, weights(tiny_model(dtype=torch.bfloat16))
    full = run(tiny_model(dtype=torch.bfloat16), OVERLAPPING, {"adam_epsilon": 1e-4}, **method)
    half = run(tiny_model(dtype=torch.bfloat16), OVERLAPPING, {"adam_epsilon": 1e-4, "bf16": True}, **method)
    changes = [
        torch.cat([(seen.weights[-1][k] - v).flatten() for k, v in initial.items()]) for seen in (full, half)
    ]
    assert (changes[0] - changes[1]).norm() < 0.2 * changes[0].norm()
    assert half.logs[-1]["gradient_removed"] == pytest.approx(full.logs[-1]["gradient_removed"], abs=0.03)
    assert {x.dtype for x in half.trainer.geometry.changing_tensors().values()} <= {torch.bfloat16}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_formula_for_activations_is_what_autograd_keeps(dtype):
    def kept(blocks):
        model = tiny_model(dtype=dtype, num_hidden_layers=blocks, hidden_size=64, intermediate_size=176)
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            result = per_token(model, FORGET[:1])
        own = {parameter.data_ptr() for parameter in model.parameters()}
        assert result[0].requires_grad
        return shape_of(model), sum(size for address, size in storages.items() if address not in own)

    (shape, one), (_, two) = kept(1), kept(2)
    assert (two - one) / len(FORGET[0].query.ids) == pytest.approx(
        shape.kept_per_token(dtype.itemsize), rel=0.12
    )


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_the_estimate_counts_the_state_that_a_run_keeps(geometry):
    trainer = run(tiny_model(), args={"max_steps": 9}, geometry=geometry).trainer
    parts, held = trainer.expected.parts(), trainer.geometry
    state = [x for entry in trainer.optimizer.state.values() for x in entry.values() if x.dim()]
    assert parts["optimiser"] == sum(x.nbytes for x in state) == 2 * parts["gradients"]
    own = list(held.changing_tensors().values()) + list(held.projected.values())
    own += set(held.projectors.held.values()) if geometry == "activation" else ()
    assert parts["geometry"] == sum(x.nbytes for x in own)


EIGHT_B = Job(Shape(8_030_000_000, 32, 4096, 14336, 128256, 218_000_000), 8_030_000_000, 100, 50, 8, 2, 2)


@pytest.mark.parametrize(
    ("job", "gb", "on_gpu", "remedy"),
    [
        (EIGHT_B, 133, True, "use micro_batch_size=4 "),
        (EIGHT_B, 80, True, "optim=paged_adamw_32bit"),
        (EIGHT_B, 24, True, "lora_rank=16"),
        (replace(EIGHT_B, backend="ddp", processes=4), 80, True, "parallel=zero3 ("),
        (EIGHT_B, 16.5, False, "parallel=zero3 on 16 processes"),
        (
            replace(EIGHT_B, backend="zero3", processes=16, covariances=8 * 10**9),
            20,
            True,
            "use covariance_gb=1 ",
        ),
        (EIGHT_B, 1, False, "a smaller model"),
    ],
)
def test_what_cannot_fit_is_refused_with_a_setting_that_would(job, gb, on_gpu, remedy):
    with pytest.raises(InputError, match=re.escape(remedy)):
        check_fits(job, 1e9 * gb, on_gpu)


def test_the_refusal_comes_before_any_work_and_its_remedy_runs(monkeypatch):
    peak = run(tiny_model(), geometry="activation", alpha=1).trainer.expected.peak
    with monkeypatch.context() as patch, pytest.raises(InputError, match="use micro_batch_size=2 "):
        patch.delattr("geounlearn.trainer_ext.geometry.activation.stream_moments")
        run(tiny_model(), geometry="activation", alpha=1, memory_gb=0.99 * peak / 1e9)
    halves = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    assert (
        len(run(tiny_model(), args=halves, geometry="activation", alpha=1, memory_gb=0.99 * peak / 1e9).logs)
        == 3
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parallel": "zero3"}, "needs a launcher"),
        ({"parallel": "zero4"}, "Unknown parallel"),
        ({"lora_rank": 0}, "lora_rank is 0"),
        ({"geometry": "activation", "covariance_gb": 0}, "greater than 0"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        run(tiny_model(), **settings)


def test_the_refusal_names_the_keys_as_the_harness_does():
    with pytest.raises(InputError, match=r"trainer.args.optim=paged.*set trainer.method_args.memory_gb"):
        check_fits(EIGHT_B, 80e9, True, KEY_NAMES)


@pytest.mark.parametrize(("longest", "rows"), [(60, 16), (2000, 1)])
def test_naturals_micro_batches_fill_a_pack_unless_they_are_given(longest, rows, tmp_path):
    examples = [random_rows(100, seed, longest) for seed in (0, 1)]
    for micro, expected in ((None, rows), (3, 3)):
        schedule = Schedule(batch_size=None, micro_batch_size=micro)
        trainer = unlearner(tiny_model(), examples, schedule, tmp_path, False, geometry="natural")
        assert trainer.micro_batch_size == expected


def test_the_defaults_estimate_covers_its_peak_on_a_gpu_whatever_the_micro_batch():
    """10.0 GB were measured on an H200, with micro-batches of 8."""
    job = replace(derived("1B", "natural", "single", 1), teacher=0, trained_blocks=6)
    assert all(10.0e9 <= replace(job, rows=rows).peak < 12.5e9 for rows in (1, 8))
