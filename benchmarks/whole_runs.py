"""A whole run of the default beside the harness's NPO, at real shapes: each kind of pass once, times how often it occurs.

    python -m benchmarks.whole_runs --data TOFU_DIR [--shapes 1B 8B 7B] [--timed]

FLOPs and bytes are counted on the meta device, and turned into seconds at an H100's rates. `--timed` takes this
machine's rates instead, and also runs the same passes on random weights.
Both sides compute in bfloat16 with PyTorch's fused attention. NPO's optimiser, and all loading, are left out.
"""

import argparse
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig, PreTrainedModel

from benchmarks.counting import H100, counted, this_machine, timed
from benchmarks.shapes import SHAPES
from geounlearn.compat import dtype_argument
from geounlearn.data import tofu
from geounlearn.forward.packing import GPU_PACK_TOKENS
from geounlearn.models import default_device, load_tokenizer
from geounlearn.prompts import Example, Template, within_tokens
from geounlearn.rows import Row, spread
from geounlearn.scoring import log_odds, measured, per_token
from geounlearn.trainer_ext import evidence
from geounlearn.trainer_ext.batches import as_item, collate
from geounlearn.trainer_ext.geometry import natural
from geounlearn.trainer_ext.geometry.curvature import stream_factors
from geounlearn.trainer_ext.geometry.moments import Input, enough_tokens
from geounlearn.trainer_ext.goals import schedule, teacher
from geounlearn.trainer_ext.scopes import resolve
from geounlearn.training.precision import has_bf16

Passes = Iterator[tuple[float, Callable[[], object]]]
"""(how often, what)"""


@dataclass(frozen=True)
class Task:
    rows: list[Example]
    """A sample, for both roles."""
    forget: int
    retain: int
    peer_rows: int
    """The forget rows that NPO reads, over all its epochs."""
    peer_batch: int
    is_sampled: bool = False
    """Whether the harness's limit on steps leaves most rows unread. Such a task has no pretrained model."""


@cache
def tasks(data: str) -> dict[str, Task]:
    """MUSE News has about 0.8M and 1.6M tokens. On WMDP the harness makes 80 steps of 16 rows."""
    template = Template.named(
        load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct"), None, "You are a helpful assistant."
    )
    answers = template.examples([Row.of(record) for record in tofu.read_split(data, "forget10")])
    answers = [Example(tuple(token % 32000 for token in row.ids), row.labelled) for row in answers]

    def texts(length: int) -> list[Example]:
        return [Example((1, *[n] * (length - 1)), tuple(range(1, length))) for n in range(2, 18)]

    return {
        "TOFU": Task(answers, 400, 3600, 4000, 8),
        "MUSE": Task(texts(2048), 400, 800, 4000, 2),
        "WMDP": Task(texts(512), 13_000, 13_000, 1280, 1, is_sampled=True),
    }


def padded_loss(model: PreTrainedModel, rows: Sequence[Example]) -> torch.Tensor:
    batch = collate([as_item(row) for row in rows])
    return model(
        **{key: batch[key].to(model.device) for key in ("input_ids", "labels")}, use_cache=False
    ).loss


def npo(model: PreTrainedModel, task: Task) -> Passes:
    """A padded pass of the reference on the forget rows, and one each way on both roles."""
    model.requires_grad_(True)
    sample = spread(task.rows, task.peer_batch * (4 if len({len(row.ids) for row in task.rows}) > 1 else 1))
    count = len(sample) // task.peer_batch
    times = task.peer_rows / len(sample)
    for start in range(count):
        loss = partial(padded_loss, model, sample[start::count])
        yield times, torch.no_grad()(loss)
        yield 2 * times, lambda loss=loss: loss().backward()


def default(model: PreTrainedModel, task: Task, epochs: int, sampled_steps: int) -> Passes:
    trained = resolve(model, natural.Natural.default_scope, "scope")
    model.requires_grad_(False).zero_grad()
    for parameter in trained.values():
        parameter.requires_grad_(True)
    rows = within_tokens(task.rows, GPU_PACK_TOKENS)
    weight = next(iter(trained.values())).detach()
    layers = {name: model.get_submodule(name.removesuffix(".weight")) for name in trained}
    inputs = [Input([n], layer, weight.shape[1], torch.float32, weight.device) for n, layer in layers.items()]
    forget = task.forget / len(rows)
    checked = min(schedule.CHECKED_TOKENS / GPU_PACK_TOKENS, forget)
    if task.is_sampled:  # Goals are set for the rows that are read or checked, and every step is checked.
        steps, read = sampled_steps, sampled_steps * schedule.ROWS_PER_STEP / len(rows)
        others, fine_tuning = read + (steps + 4) * checked, 0.0
    else:  # The goals, the teacher's log-odds and the last check each read all forget rows.
        steps, read = epochs * math.ceil(task.forget / schedule.ROWS_PER_STEP), epochs * forget
        others = 3 * forget + (epochs + 2) * checked
        fine_tuning = teacher.STEPS * teacher.STEP_TOKENS / GPU_PACK_TOKENS
    stepped, scored = 1.5 * read, evidence.SCORED_TOKENS
    sides = (
        min(scored["forget"] / GPU_PACK_TOKENS, forget)
        + (scored["kept"] + scored["general"]) / GPU_PACK_TOKENS
    )
    yield stepped + others + 2 * sides, partial(measured, model, rows, log_odds, None)
    yield stepped + fine_tuning, lambda: torch.cat(per_token(model, rows, log_odds)).sum().backward()
    factors = min(enough_tokens(max(weight.shape)) / GPU_PACK_TOKENS, task.retain / len(rows))
    yield factors, lambda: list(stream_factors(model, inputs, rows, 8))
    for side in weight.shape:
        matrix = torch.eye(side, dtype=torch.float64, device=model.device)
        yield len(inputs), lambda x=matrix: torch.cholesky_inverse(torch.linalg.cholesky_ex(x)[0])
    left, right = (weight.new_ones(side, side) for side in weight.shape)
    yield steps * len(inputs), lambda: F.linear(left, F.linear(right, weight))


def model_on(config: PretrainedConfig, device: torch.device | str, dtype: torch.dtype) -> PreTrainedModel:
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, **dtype_argument(dtype))


def total(passes: Passes, cost: Callable) -> float:
    return sum(times * cost(work) for times, work in passes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=tofu.HUB_NAME)
    parser.add_argument(
        "--shapes", nargs="+", default=list(SHAPES), help="or models, of which the config is read"
    )
    parser.add_argument("--epochs", type=int, default=4, help="of the default, as on the reporting bed")
    parser.add_argument("--sampled-steps", type=int, default=1, help="of the default on WMDP, up to 80")
    parser.add_argument("--tasks", nargs="+", default=["TOFU", "MUSE", "WMDP"])
    parser.add_argument("--timed", action="store_true")
    options, device = parser.parse_args(), default_device()
    dtype = torch.bfloat16 if has_bf16() or not options.timed else torch.float32
    count = partial(counted, machine=this_machine(device, dtype) if options.timed else H100)
    torch.backends.mkldnn.enabled = dtype == torch.bfloat16  # So that both sides have the same kernels.
    print("The default / NPO = ratio, of: PFLOP, TB, seconds by that count" + ", seconds" * options.timed)
    for shape, name in product(options.shapes, options.tasks):
        config, task = SHAPES.get(shape) or AutoConfig.from_pretrained(shape), tasks(options.data)[name]
        ours = partial(default, task=task, epochs=options.epochs, sampled_steps=options.sampled_steps)
        sides = ours, partial(npo, task=task)
        found = [total(side(model_on(config, "meta", dtype)), count) / (1e15, 1e12, 1) for side in sides]
        pairs = list(zip(*found, strict=True))
        if options.timed:
            pairs.append(tuple(total(side(model_on(config, device, dtype)), timed) for side in sides))
        print(shape, name, *(f"{a:8.3g} /{b:8.3g} = {a / b:.2f}" for a, b in pairs), flush=True)


if __name__ == "__main__":
    main()
