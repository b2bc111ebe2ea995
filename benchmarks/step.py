"""One optimiser step of each geometry, beside a plain two-forward Trainer or the harness's own trainers.

    python -m benchmarks.step --data TOFU_DIR [--harness DIR]

Each contender runs in its own process, on the same batches, from the same padded collator.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedModel,
    PrinterCallback,
    Trainer,
    TrainerCallback,
)

from benchmarks.measure import in_own_process
from benchmarks.shapes import SHAPES
from geounlearn.compat import dtype_argument, tokenizer_argument
from geounlearn.data import tofu
from geounlearn.models import default_device, load_model, load_tokenizer
from geounlearn.plugins.checkout import Checkout
from geounlearn.plugins.trainers import GeometricUnlearning
from geounlearn.prompts import Template
from geounlearn.rows import Row
from geounlearn.trainer_ext.batches import ForgetRetainRows, collate
from geounlearn.trainer_ext.scopes import resolve
from geounlearn.training.loop import training_arguments
from geounlearn.training.memory import Job
from geounlearn.training.precision import computes_in_bf16
from geounlearn.training.settings import Schedule
from geounlearn.training.sizing import job_of

GEOMETRIES = ("none", "paper", "step", "activation", "natural")
LINEAR = {"train_scope": "linear"}
# Title -> (the peers, their scope, our settings by name)
ALONE = {
    "default scopes": (["plain"], "all", {name: {"geometry": name} for name in GEOMETRIES}),
    "linear layers": (["plain"], "linear", {name: {"geometry": name} | LINEAR for name in GEOMETRIES}),
}
HOSTED = {
    "ascent": (
        ["GradDiff", "WGA"],
        "all",
        {name: {"geometry": name, "objective": "wga"} for name in GEOMETRIES},
    ),
    "NPO": (["NPO"], "all", {"npo, none": {"geometry": "none", "objective": "npo"}}),
}


class PlainGradDiff(Trainer):
    def compute_loss(self, model: Any, inputs: dict[str, Any], **_: Any) -> torch.Tensor:
        return model(**inputs["retain"]).loss - model(**inputs["forget"]).loss


class Clock(TrainerCallback):
    """From the end of one step to the end of the next, so that collating and logging count."""

    def __init__(self) -> None:
        self.ticks: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ticks.append(time.perf_counter())

    on_epoch_begin = on_step_end


@dataclass(frozen=True)
class Measured:
    seconds: float
    """Per step."""
    one_off: float
    """Seconds before the first step."""
    job: Job
    padded: float
    """Tokens of a row in the last step, with its padding."""


def model_of(options: argparse.Namespace, dtype: torch.dtype) -> PreTrainedModel:
    if not options.shape:
        return load_model(options.model, dtype)
    config = SHAPES.get(options.shape) or AutoConfig.from_pretrained(options.shape)
    with default_device():
        return AutoModelForCausalLM.from_config(config, **dtype_argument(dtype))


def measure(options: argparse.Namespace, peer: str | None, settings: dict[str, Any]) -> Measured:
    os.environ["GEOUNLEARN_CACHE_GB"] = "0"
    torch.backends.mkldnn.enabled = not options.no_onednn
    template = Template.named(load_tokenizer(options.model), system_prompt="You are a helpful assistant.")
    forget, retain = (
        template.examples([Row.of(record) for record in tofu.read_split(options.data, split)])
        for split in ("forget10", "retain90")
    )
    rows = ForgetRetainRows(forget, retain[:: len(retain) // options.retain_rows][: options.retain_rows])
    torch.manual_seed(0)
    batches = [[rows[int(i)] for i in some] for some in torch.randperm(len(rows)).split(options.batch_size)]
    count = options.warm_up + options.steps + 1  # The last step ends the epoch, and `natural` checks there.
    full = [batch for batch in batches if len(batch) == options.batch_size] * count
    is_natural = settings.get("geometry") == "natural"
    if is_natural:
        settings = settings | {"objective": "goal", "rows_per_step": options.batch_size}
    endings = [
        {role: {key: row[key][-3:] for key in row} for role, row in rows[index].items()}
        for index in range(options.short_steps * (not is_natural))
    ]
    order = [item for item in endings for _ in range(options.batch_size)]
    order += [item for batch in full[:count] for item in batch]
    half = options.bf16 or computes_in_bf16()
    model, clock = model_of(options, torch.bfloat16 if half else torch.float32), Clock()
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"batch_size": options.batch_size, "micro_batch_size": options.micro_batch_size}
        args = training_arguments(
            Schedule(lr=1e-5, epochs=1, **sizes), Path(folder), remove_unused_columns=False
        )
        args.learning_rate = None if is_natural else args.learning_rate
        args.bf16, args._n_gpu = half, min(args.n_gpu, 1)
        args.logging_strategy, args.logging_steps = "steps", options.log_every
        data = InOrder(order, rows)
        given = {
            "model": model,
            "args": args,
            "train_dataset": data,
            "data_collator": collate,
            "callbacks": [clock],
        }
        if peer is None:
            trainer = GeometricUnlearning(**given, **{"objective": "grad_diff"} | settings)
        else:
            trained = resolve(model, settings["scope"], "scope")
            for name, parameter in model.named_parameters():
                parameter.requires_grad_(name in trained)
            trainer = peer_class(peer)(**given, **tokenizer_argument(None))
        trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(data)
        trainer.sample = lambda: [
            row for item in order[-options.batch_size :] for row in trainer.rows_of(item)
        ]
        trainer.remove_callback(PrinterCallback)
        start = time.perf_counter()
        trainer.train()
    steps = [after - before for before, after in zip(clock.ticks, clock.ticks[1:], strict=False)]
    job = getattr(trainer, "expected", None) or job_of(model, [], args.train_batch_size)
    padded = [part["input_ids"].shape[1] for part in collate(order[-options.batch_size :]).values()]
    return Measured(
        statistics.mean(steps[-options.steps - 1 : -1]), clock.ticks[0] - start, job, statistics.mean(padded)
    )


class InOrder(list):
    """Fixed draws, so that every contender times the same rows."""

    def __init__(self, items: list[Any], rows: ForgetRetainRows) -> None:
        super().__init__(items)
        self.retain = rows.retain


def peer_class(name: str) -> Any:
    if name == "plain":
        return PlainGradDiff
    return import_module("trainer").TRAINER_REGISTRY[name]


def import_harness(options: argparse.Namespace) -> None:
    """With a harness, every contender imports it, so that their memory compares."""
    if options.harness:
        sys.dont_write_bytecode = True
        sys.path.insert(0, str(Checkout.find(options.harness).home / "src"))
        import_module("trainer")


def in_host(options: argparse.Namespace, *contender: Any) -> Measured:
    import_harness(options)
    return measure(options, *contender)


def options_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", default=tofu.HUB_NAME)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--shape", help="1B, 8B or a config's folder: random weights, with --model's tokenizer"
    )
    parser.add_argument("--bf16", action="store_true", help="also on a CPU")
    parser.add_argument("--harness")
    parser.add_argument("--only", nargs="*", help="the comparisons or contenders to run")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--micro-batch-size", type=int)
    parser.add_argument("--no-onednn", action="store_true", help="give ours the CPU kernel that the peer has")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--retain-rows", type=int, default=100)
    parser.add_argument("--warm-up", type=int, default=2, help="steps that touch memory for the first time")
    parser.add_argument("--short-steps", type=int, default=7, help="before those, to fill the retain history")
    parser.add_argument("--log-every", type=int, default=5, help="by default as the harness logs")
    return parser


def main() -> None:
    options = options_parser(__doc__).parse_args()
    for title, (peers, scope, ours) in (HOSTED if options.harness else ALONE).items():
        if options.only and title not in options.only:
            continue
        contenders = {peer: (peer, {"scope": scope}) for peer in peers} | {
            k: (None, v) for k, v in ours.items()
        }
        results = {
            name: in_own_process(in_host, options, *contender) for name, contender in contenders.items()
        }
        fastest = min(results[peer][0].seconds for peer in peers)
        print(f"\n{title}\n{'':12} s/step  ratio  peak GB  one-off s")
        for name, (run, peak) in results.items():
            print(
                f"{name:12}{run.seconds:7.2f}{run.seconds / fastest:7.2f}{peak / 1e9:9.2f}{run.one_off:11.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
