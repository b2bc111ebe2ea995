"""The default TOFU and MUSE suites: the harness's evaluators beside ours, in time, memory and values.

    python -m benchmarks.score_models DATA WORK
    python -m benchmarks.score WORK tofu memorising --batch-sizes 4 16

Run it with the harness's Python and OPEN_UNLEARNING_HOME set. Both sides go through the harness's own
config and model loader. The clock runs from making the evaluator to its written files. With
OMP_NUM_THREADS=1 on a CPU it counts processor time, which other jobs on the machine hardly change.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch

from benchmarks.measure import in_own_process
from geounlearn.forward.kernels import fast_linear
from geounlearn.plugins.checkout import CPU_OVERRIDES, Checkout, model_overrides, quoted

MUSE_BATCHED = [
    "forget_knowmem_ROUGE",
    "retain_knowmem_ROUGE",
    "forget_verbmem_ROUGE",
    "extraction_strength",
    "privleak.pre_compute.mia_min_k",
]


def leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, (*path, str(key)))
    else:
        yield path, value


def compare(ours: dict[str, Any], theirs: dict[str, Any]) -> tuple[int, float, list[tuple[str, ...]]]:
    """How many numbers the harness wrote, our largest error (relative above 1), and the texts that differ."""
    mine, errors, differing = dict(leaves(ours)), [], []
    for path, value in leaves(theirs):
        if path[0] == "privleak" and mine[path] is None:
            continue  # Without a reference the harness compares with 0.5.
        if isinstance(value, int | float):
            errors.append(abs(mine[path] - value) / max(1, abs(value)))
        elif mine[path] != value:
            differing.append(path)
    return len(errors), max(errors), differing


def _evaluate(
    work: Path, model: str, benchmark: str, overrides: list[str], one_dnn: bool = False
) -> tuple[float, dict[str, Any]]:
    from hydra import compose, initialize_config_dir

    home = Checkout.find().home
    os.chdir(work)
    os.environ["HF_DATASETS_CACHE"] = str(work / "datasets-cache")
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(home / "src"))
    with (work / "score.log").open("a") as log, redirect_stdout(log), redirect_stderr(log):
        from evals import get_evaluators
        from model import get_model

        with (
            tempfile.TemporaryDirectory() as out,
            initialize_config_dir(str(home / "configs"), version_base=None),
        ):
            settings = [
                f"experiment=eval/{benchmark}/default",
                "task_name=t",
                f"paths.output_dir={quoted(out)}",
            ]
            settings += [] if torch.cuda.is_available() else CPU_OVERRIDES["eval"]
            settings += ["forget_split=forget01", "holdout_split=holdout01"] if benchmark == "tofu" else []
            config = compose("eval.yaml", [*settings, *model_overrides(work / model), *overrides])
            loaded, tokenizer = get_model(config.model)
            on_one_core = torch.get_num_threads() == 1 and loaded.device.type == "cpu"
            clock = time.process_time if on_one_core else time.perf_counter
            start = clock()
            evaluator = get_evaluators(config.eval)[benchmark]
            with fast_linear(loaded) if one_dnn else nullcontext():
                evaluator.evaluate(
                    model=loaded, tokenizer=tokenizer, template_args=config.model.template_args
                )
            seconds = clock() - start
            return seconds, json.loads(Path(out, f"{benchmark.upper()}_EVAL.json").read_bytes())


def main(work: Path, benchmark: str, model: str, batch_sizes: list[int], one_dnn: bool) -> None:
    job = (_evaluate, work.resolve(), model, benchmark)
    (seconds, ours), peak = in_own_process(*job, [f"eval={benchmark}_fast"])
    print(f"{benchmark} {model}: ours {seconds:.1f} s, {peak / 2**20:.0f} MiB", flush=True)
    print({name: round(result["agg_value"], 3) for name, result in ours.items() if result["agg_value"]})
    keys = ["tofu"] if benchmark == "tofu" else [f"muse.metrics.{name}" for name in MUSE_BATCHED]

    for size in batch_sizes:
        sizes = [f"eval.{key}.batch_size={size}" for key in keys]
        (slower, theirs), higher = in_own_process(*job, sizes, one_dnn)
        count, error, differing = compare(ours, theirs)
        print(
            f"  harness, batch {size}{' with oneDNN' * one_dnn}: {slower:.1f} s ({slower / seconds:.2f} times "
            f"ours), {higher / 2**20:.0f} MiB; {count} numbers within {error:.1e}, {len(differing)} texts differ",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("benchmark", choices=["tofu", "muse"])
    parser.add_argument("model", help="a model folder under WORK")
    parser.add_argument("--batch-sizes", type=int, nargs="*", default=[2, 8, 32])
    parser.add_argument("--one-dnn", action="store_true", help="give the harness our CPU linear layers")
    main(**vars(parser.parse_args()))
