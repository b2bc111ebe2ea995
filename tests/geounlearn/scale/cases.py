"""Runs that must end alike on one process and on several. As a script, it makes them under each backend given.

torchrun --nproc-per-node 2 -m tests.geounlearn.scale.cases OUT cpu ddp zero3
"""

import gc
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from transformers import PrinterCallback, TrainerCallback

from geounlearn.compat import checkpointing_key
from geounlearn.distributed.processes import Processes
from geounlearn.distributed.settings import ParallelConfig
from geounlearn.forward import packing
from geounlearn.models import find_blocks
from geounlearn.prompts import Example
from geounlearn.scoring import score_answers
from geounlearn.trainer_ext.batches import ForgetRetainRows, collate
from geounlearn.trainer_ext.goals import schedule
from geounlearn.trainer_ext.method import take_geometry
from geounlearn.trainer_ext.settings import Stopping
from geounlearn.trainer_ext.trainer import GeometricUnlearning
from geounlearn.trainer_ext.wrapping import with_geometry
from tests.tiny import tiny_model
from tests.trainer_ext.running import GEOMETRIES, arguments, random_rows
from tests.trainer_ext.test_wrapping import Difference

# Nine rows leave a last step of one, so one process has nothing to do in it.
# A random model with a tied head repeats its input, so answers that end in one token twice are partly extracted.
FORGET = [Example((*row.ids, row.ids[-1]), (*row.labelled, len(row.ids))) for row in random_rows(9, 0, 11)]
ALTERNATES = random_rows(9, 2)
RETAIN = [*FORGET[:6], *random_rows(2, 1)]
"""Mostly the forget rows, so that the cone of `step` binds."""
NATURAL = {"geometry": "natural", "rows_per_step": 4, "damping": 0.1}
BF16 = {"bf16": True, "learning_rate": 1e-5, "adam_epsilon": 1e-8}


@dataclass(frozen=True)
class Case:
    method: dict
    args: dict = field(default_factory=dict)
    family: str = "llama"
    wrapped: bool = False
    resumed: bool = False

    def model(self):
        """Of odd sizes, so that shards are uneven and end inside rows."""
        odd = {"vocab_size": 385, "n_inner" if self.family == "gpt2" else "intermediate_size": 47}
        model = tiny_model(
            self.family, dtype=torch.bfloat16 if self.args.get("bf16") else torch.float32, **odd
        )
        if self.is_natural:
            model.get_output_embeddings().weight.data *= 8
        return model

    @property
    def is_natural(self):
        return self.method["geometry"] == "natural"

    def forget(self):
        """For `natural`, what the model says by itself, in more rows than the run's steps take."""
        if not self.is_natural:
            return FORGET
        ids, model = torch.arange(2, 54).view(26, 2), self.model().float()
        for _ in range(3):
            ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], 1)
        return [Example(tuple(row), (2, 3, 4)) for row in ids.tolist()]


def _method(geometry, **more):
    return {"geometry": geometry, "objective": "grad_diff", "alpha": 0.3} | more


CASES = {
    **{
        name: Case(_method(name, rank=3 if name in ("paper", "step") else None), resumed=True)
        for name in GEOMETRIES
    },
    "constraint": Case(
        _method("paper", alpha=0, project_scope="mlp", in_span=0.5, objective="npo", stop_at=0)
    ),
    "copy": Case(_method("activation", objective="dpo", retain_loss_type="KL"), {checkpointing_key(): True}),
    "conv1d": Case(_method("activation", alpha=0, covariance_gb=1e-5, whiten=False), family="gpt2"),
    "defaults": Case(
        {"geometry": "activation", "own_samples": 2, "stop_at": 0, "check_every": 1, "pace": 0.3},
        {"learning_rate": None},
        resumed=True,
    ),
    "natural": Case(NATURAL, {checkpointing_key(): True}, "gpt_neox", resumed=True),
    "natural_taught": Case(NATURAL | {"pretrained": "BASE", "rows_per_step": 14}, family="gpt_neox"),
    "bf16_natural": Case(NATURAL, BF16, "gpt_neox"),
    "experts": Case(NATURAL, family="qwen2_moe"),
    "few_terms": Case(_method("none", objective="ceu", alpha=0, ignore_first_n_answer_tokens=7)),
    "lora": Case(
        _method("activation", lora_rank=4), {"learning_rate": 1e-2, checkpointing_key(): True}, resumed=True
    ),
    "wrapped_paper": Case({"geometry": "paper"}, wrapped=True),
    "wrapped_activation": Case(
        {"geometry": "activation", "pace": 0.3}, {"learning_rate": None}, wrapped=True
    ),
    **{f"bf16_{name}": Case(_method(name), BF16, resumed=name == "step") for name in ("step", "activation")},
}


class Witness(TrainerCallback):
    """What the model and the geometry were in the middle of the run, and a score taken there."""

    def __init__(self, trainer):
        self.trainer, self.facts = trainer, {}

    def on_step_end(self, args, state, control, **_):
        trainer = self.trainer
        if state.global_step != 2:
            return
        parameter = next(find_blocks(trainer.model)[1].parameters())
        held = getattr(trainer.geometry, "projectors", None)
        self.facts = {
            "processes": args.world_size,
            "zero_stage": getattr(trainer.backend.module, "zero_optimization_stage", lambda: None)(),
            "parameter": "partitioned" if hasattr(parameter, "ds_id") else type(parameter).__name__,
            "optimised": sum(p.numel() for group in trainer.optimizer.param_groups for p in group["params"]),
            "geometry_bytes": sum(x.nbytes for x in trainer.geometry.changing_tensors().values())
            + sum(x.nbytes for x in set(held.held.values() if held else ())),
        }
        with trainer.evaluating():  # Each process makes another number of passes.
            for _ in range(1 + args.process_index):
                self.facts["score"] = float(score_answers(trainer.model, FORGET).probability.mean())

    def on_train_end(self, args, state, control, **_):
        """The weights in which the steps added up."""
        trainer, backend = self.trainer, self.trainer.backend
        wide = dict.fromkeys(backend.originals.values(), torch.float32)
        exact = backend.gathered(trainer.exact_weights(), wide, "cpu", copy=True)
        if state.is_world_process_zero and args.bf16:
            save_file(exact, Path(args.output_dir, "exact.safetensors"))


def trainer_of(case, out, device, parallel):
    count = Processes.launched().count
    args = arguments(
        **{
            "output_dir": str(out),
            "use_cpu": device == "cpu",
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 4 // count,
            "max_steps": 6,
            "lr_scheduler_type": "linear",
            "adam_epsilon": 1e-4,  # Adam would turn the rounding noise of a zero gradient into a full step.
            "max_grad_norm": 0.5,
            "weight_decay": 0.1,
            "save_strategy": "steps" if case.resumed else "no",
            "save_steps": 3,
        }
        | case.args
    )
    data = ForgetRetainRows(
        case.forget(), RETAIN, ALTERNATES if case.method.get("objective") == "dpo" else ()
    )
    if case.wrapped:
        given = {"model": case.model(), "args": args, "train_dataset": data, "data_collator": collate}
        return with_geometry(
            Difference,
            take_geometry(dict(case.method)),
            Stopping(),
            parallel_config=ParallelConfig(parallel=parallel),
            **given,
        )
    method = dict(case.method)
    if "pretrained" in method:
        method["pretrained"] = str(out / f"base-{args.process_index}")
        base = case.model()
        for parameter in base.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
        base.save_pretrained(method["pretrained"])
    return GeometricUnlearning(case.model(), args, train_dataset=data, parallel=parallel, **method)


def run(case, out, device="cpu", parallel=None):
    """Into `out`, and if the case asks for it again from the middle of an epoch into `out/resumed`."""
    # Packs so short that the processes need different numbers of them.
    short = patch.multiple(packing, CPU_PACK_TOKENS=8, GPU_PACK_TOKENS=8)
    few = patch.object(schedule, "CHECKED_TOKENS", 60)  # So that `natural` sets other rows' goals as it goes.
    for folder, checkpoint in [(out, None), (out / "resumed", out / "checkpoint-3")][: 1 + case.resumed]:
        with patch.dict("os.environ"), short, few:  # transformers 4 leaves bf16 set there for later runs.
            trainer = trainer_of(case, folder, device, parallel)
            trainer.remove_callback(PrinterCallback)
            trainer.add_callback(witness := Witness(trainer))
            trainer.train(checkpoint)
            trainer.save_model()
        facts = witness.facts | {"log": trainer.state.log_history[:-1]}
        (folder / f"facts-{trainer.args.process_index}.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    out, device, *backends = sys.argv[1:]
    for backend in backends:
        for name, case in CASES.items():
            gc.collect()
            gc.freeze()  # Each trainer collects garbage, and the libraries' objects take longer than its steps.
            run(case, Path(out, backend, name), device, backend)
