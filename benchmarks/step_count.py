"""One step of each geometry over the harness's GradDiff step, counted on the meta device at real shapes.

    python -m benchmarks.step_count --data TOFU_DIR [--shapes 1B 8B]

A step has the harness's 32 forget and 32 retain rows of TOFU. It reads them 8 at a time, and we as `micro_batch_size` says.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from transformers import PreTrainedModel

from benchmarks.counting import counted
from benchmarks.shapes import SHAPES
from benchmarks.step import GEOMETRIES
from benchmarks.whole_runs import model_on, padded_loss, tasks
from geounlearn.data import tofu
from geounlearn.distributed.backend import Backend
from geounlearn.distributed.launch import Launch
from geounlearn.prompts import Example
from geounlearn.rows import spread
from geounlearn.scoring import log_odds, measured, per_token
from geounlearn.trainer_ext.geometry.activation import Activation
from geounlearn.trainer_ext.geometry.moments import Moment
from geounlearn.trainer_ext.geometry.natural import Natural
from geounlearn.trainer_ext.geometry.projectors import Projectors
from geounlearn.trainer_ext.method import Method

ROWS, HARNESS_MICRO_BATCH = 32, 8


class CountedAdamW(torch.optim.AdamW):
    """The memory traffic of the fused step, which the meta device lacks."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        for weight in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            moment = torch.empty_like(weight, dtype=torch.float32, device="meta")
            self.state[weight] = {"exp_avg_sq": moment, "step": 1}
            for written in (weight, moment, moment):
                written.neg_()
            weight.grad.sum()


def _in_parts(rows: Sequence[Example], size: int) -> list[Sequence[Example]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def grad_diff(model: PreTrainedModel, rows: Sequence[Example]) -> Callable[[], None]:
    optimizer = CountedAdamW(model.parameters())

    def step() -> None:
        for some in _in_parts(rows, HARNESS_MICRO_BATCH):
            padded_loss(model, some).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def ours(model: PreTrainedModel, rows: Sequence[Example], name: str, micro_batch: int) -> Callable[[], None]:
    """The geometry's own hooks on its default scopes, in the trainer's order, around the passes that it needs."""
    method = Method.of(geometry=name)
    geometry = method.kind(model, method.geometry, bf16=True)
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(key in geometry.trained)
    is_natural = isinstance(geometry, Natural)
    trained = geometry.trained.values()
    optimizer = torch.optim.SGD(trained, lr=1.0) if is_natural else CountedAdamW(trained)
    if isinstance(geometry, Natural):
        geometry.prepare_factors(rows, Launch())
    elif isinstance(geometry, Activation):
        geometry.projectors = Projectors(geometry.inputs, Launch().shard_group, 0.01, True, torch.bfloat16)
        for known in geometry.inputs:
            geometry.projectors.add(Moment(known.layers, known.zeros()))
    else:
        geometry.prepare(optimizer, lambda: rows, Launch())
    geometry.start(backend := Backend(model, Launch()))
    backend.adopt(optimizer)
    forget, retain = rows[:ROWS], rows[ROWS:][: ROWS * method.uses_retain_batches // (1 + is_natural)]

    def differentiate(part: Sequence[Example]) -> None:
        for some in _in_parts(part, micro_batch):
            if is_natural:
                measured(model, some, log_odds, None)
            geometry.loss = torch.cat(per_token(model, some, log_odds)).sum()
            geometry.loss.backward()

    def step() -> None:
        if isinstance(geometry, Natural):
            geometry.rewind()
        differentiate(retain)
        geometry.add_retain_gradient(map(backend.gradient, geometry.shards), 1.0)
        differentiate(forget)
        geometry.project_gradient(method.loss.alpha, False)
        backend.clip(float("inf") if is_natural else 1.0)
        geometry.before_step(False)
        backend.step(optimizer)
        geometry.after_step(False)
        backend.end_step(geometry.separate_weights())

    if not is_natural:
        geometry.resume(64, {})  # With a full history.
    return step


def cost(make: Callable[[], Callable[[], None]]) -> np.ndarray:
    """Of the second step."""
    made: list[Callable[[], None]] = []
    counted(lambda: made.append(make()))
    counted(made[0])
    return counted(made[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=tofu.HUB_NAME)
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES))
    parser.add_argument("--geometries", nargs="+", default=GEOMETRIES)
    parser.add_argument("--micro-batch-size", type=int, default=ROWS)
    options = parser.parse_args()
    rows = spread(tasks(options.data)["TOFU"].rows, 2 * ROWS)
    print("Ratios of: FLOPs, bytes, seconds by that count")
    for shape in options.shapes:
        model = partial(model_on, SHAPES[shape], "meta", torch.bfloat16)
        peer = cost(partial(grad_diff, model(), rows))
        print(f"{shape}: GradDiff takes {peer[2]:.3f} s")
        for name in options.geometries:
            own = cost(partial(ours, model(), rows, name, options.micro_batch_size))
            print(f"  {name:12}", *(f"{ratio:.2f}" for ratio in own / peer), flush=True)


if __name__ == "__main__":
    main()
