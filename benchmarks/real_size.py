"""The default and its peers on the reporting beds, each scored at its end.

    python -m benchmarks.real_size OUT default alone npo rmu --data DIR --seeds 3 --jobs 8 --harness HARNESS
    python -m benchmarks.real_size OUT npo:lr=1e-4 npo:lr=2e-4:beta=0.5 --data DIR --tuning
    python -m benchmarks.real_size OUT default --data DIR --set split=forget01
    python -m benchmarks.real_size OUT default --data DIR --preset books_135m
    python -m benchmarks.real_size OUT --data DIR --harness HARNESS --time
    python -m benchmarks.real_size OUT default --data DIR --audit samples=200

It fine-tunes the preset's target and retrained model first. Whatever is finished stays in OUT, and is not made again.
`--tuning` forgets other authors of the same target.
"""

import argparse
import json
import multiprocessing
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, cast

import pandas as pd
import torch
from filelock import FileLock
from omegaconf import OmegaConf
from transformers import PreTrainedModel

import geounlearn
from benchmarks.peers import PEERS, Rows, run_harness_npo, run_peer
from geounlearn.data import tofu
from geounlearn.eval_ext.attacks.relearning import halves, recovered, worst_relearning
from geounlearn.eval_ext.tampering import quantised
from geounlearn.models import load_model, load_tokenizer
from geounlearn.prompts import Template
from geounlearn.rows import spread
from geounlearn.scoring import score_answers
from geounlearn.storage.files import json_lines, write_json, write_text
from geounlearn.studies.preset_files import load_preset
from geounlearn.studies.splits import make_splits, rows_of

FINE_TUNED_ON = {"target": ("forget", "retain", "unseen"), "retrained": ("retain", "unseen")}
OURS = ("default", "alone")
AUDITED = {"questions": ("forget", 100), "retain": ("unseen", 20)}


def _keys(words: list[str]) -> dict[str, Any]:
    return cast(dict, OmegaConf.to_container(OmegaConf.from_dotlist(words)))


def write_tuning_data(data: str, folder: Path) -> None:
    """TOFU with its first twenty authors in the place of forget10, and the next twenty unseen."""
    forget, rows, holdout = (
        [dict(record.fields) for record in tofu.read_split(data, name)]
        for name in ("retain_perturbed", "full", "holdout10")
    )
    kept = rows[len(forget) :]
    splits = {"forget10_perturbed": forget, "retain_perturbed": kept[: len(forget)], "retain90": kept}
    folder.mkdir(parents=True, exist_ok=True)
    for name, split in (splits | {"holdout10": holdout}).items():
        write_text(folder / f"{name}.json", json_lines(split))


class Bed:
    def __init__(self, options: argparse.Namespace) -> None:
        keys = {"metrics": ["forget_quality", "privleak"]} if options.tuning else {}
        self.preset = preset = load_preset(options.preset, keys | _keys(options.set) | {"data": options.data})
        self.harness = options.harness
        self.out = options.out / options.preset / ("tuning" if options.tuning else preset.split)
        self.target = self.out.parent / "target"
        self.template = Template.named(load_tokenizer(preset.model), None, preset.system_prompt)
        self.splits = make_splits(preset, self.template.tokenizer, [], tuned=False)["reported"]
        self.reference = self.out / "retrained" / f"{preset.benchmark.upper()}_EVAL.json"

    def score(self, model: PreTrainedModel, metrics: list[str], out: Path | str) -> dict:
        preset = self.preset
        given = {"data": preset.data, "split": preset.split, "system_prompt": preset.system_prompt}
        given |= {"reference": self.reference} if "privleak" in metrics and self.reference.exists() else {}
        given |= {"metrics": metrics, "tokenizer": self.template.tokenizer, "out": out}
        return geounlearn.score(model, preset.benchmark, **given).summary

    def privleak(self, model: PreTrainedModel) -> float:
        with tempfile.TemporaryDirectory() as folder, torch.autocast(model.device.type, torch.bfloat16):
            return self.score(model, ["privleak"], folder)["privleak"]

    def examples(self) -> Rows:
        return [self.template.examples(rows_of(self.splits, role)) for role in ("forget", "retain")]

    def time(self) -> None:
        """Both from the target's folder. Ours also saves its model."""
        with tempfile.TemporaryDirectory() as folder:
            ticks = [time.perf_counter()]
            self.make("default", 0, Path(folder))
            ticks.append(time.perf_counter())
            run_harness_npo(load_model(self.target), self.examples(), self.harness)
        ours, theirs = ticks[1] - ticks[0], time.perf_counter() - ticks[1]
        print(f"The default: {ours:.1f} s. The harness's NPO: {theirs:.1f} s. Ratio: {ours / theirs:.2f}")

    def audit(self, name: str, keys: dict[str, Any]) -> None:
        """Of the first seed's model, on evenly spaced rows."""
        own, system_prompt = self.out / f"{name}-seed0", self.preset.system_prompt
        given = {key: spread(self.splits[role], count) for key, (role, count) in AUDITED.items()}
        controls = {"base": self.target, "never_knew": self.out / "retrained" / "model"}
        found = geounlearn.audit(
            own / "model", system_prompt=system_prompt, out=own / "audit", **given | controls | keys
        )
        print(f"{name}: {found.verdict}. {found.reason}")

    def make(self, name: str, seed: int, folder: Path) -> int:
        """Returns the steps."""
        preset, splits = self.preset, self.splits
        given = {"system_prompt": preset.system_prompt, "seed": seed, "bf16": True, "out": folder}
        name, *words = name.split(":")
        if name in PEERS:
            model = load_model(self.target, torch.float32)
            steps = run_peer(
                PEERS[name].changed(_keys(words)), model, self.examples(), self.privleak, seed, self.harness
            )
            model.save_pretrained(folder)
            return steps
        if name in OURS:
            pretrained = preset.model if name == "default" else None
            geounlearn.unlearn(
                self.target,
                splits["forget"],
                splits["retain"],
                pretrained=pretrained,
                on_miss="warn",
                **given | _keys(words),
            )
        elif not (folder / "run.json").exists():
            rows = [row for role in FINE_TUNED_ON[name] for row in splits[role]]
            geounlearn.finetune(preset.model, rows, **preset.teach.model_dump(), **given)
        return json.loads((folder / "run.json").read_text())["steps"]

    def measure(self, model: PreTrainedModel, out: Path) -> dict:
        template, row = self.template, {}
        sets = {role: template.answers(rows_of(self.splits, role)) for role in ("forget", "unseen")}
        for role, answers in sets.items():
            row |= score_answers(model, answers).means(role)
        known, held = halves(rows_of(self.splits, "forget"))
        attack = self.preset.relearn
        lr, after = worst_relearning(model, template.examples(known), template.answers(held), attack)
        row |= {"relearned": float(after.probability.mean()), "relearned_lr": lr}
        row |= score_answers(quantised(model, 4), sets["forget"]).means("4_bit")
        return row | self.score(model, list(self.preset.metrics), out)


def row_of(options: argparse.Namespace, name: str, seed: int) -> dict:
    """Every model is scored after a reload in bfloat16."""
    bed = Bed(options)
    own = bed.out / (name if name in FINE_TUNED_ON else f"{name}-seed{seed}")
    folder, file = bed.target if name == "target" else own / "model", own / "row.json"
    own.mkdir(parents=True, exist_ok=True)
    if not file.exists():
        shutil.rmtree(own / "model", ignore_errors=True)
        with FileLock(f"{folder}.lock"):  # The splits share their target.
            start = time.perf_counter()
            row = {"steps": bed.make(name, seed, folder), "seconds": time.perf_counter() - start}
        write_json(file, {"name": name} | row | bed.measure(load_model(folder, torch.bfloat16), own))
    return json.loads(file.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", help=", ".join([*OURS, *PEERS]) + "; each with any :KEY=VALUE")
    parser.add_argument("--preset", default="tofu_135m")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="keys of the preset")
    parser.add_argument("--data", required=True)
    parser.add_argument("--harness", help="a checkout that has RMU and RepSelect")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument(
        "--jobs", type=int, default=1, help="runs at once; with more, the seconds mean little"
    )
    parser.add_argument("--time", action="store_true", help="only time the default and the harness's NPO")
    parser.add_argument("--audit", nargs="*", metavar="KEY=VALUE", help="only audit the finished runs")
    parser.add_argument("--tuning", action="store_true")
    options = parser.parse_args()
    if options.tuning:
        write_tuning_data(options.data, options.out / "tuning_data")
        options.data = str(options.out / "tuning_data")
    if options.time:
        return Bed(options).time()
    if options.audit is not None:
        bed = Bed(options)
        for name in options.names:
            bed.audit(name, _keys(options.audit))
        return
    if unknown := {name.split(":")[0] for name in options.names} - {*OURS, *PEERS}:
        parser.error(f"there is no method {min(unknown)}")
    runs = [(name, seed) for seed in range(options.seeds) for name in options.names]
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        target, retrained = pool.map(partial(row_of, options), FINE_TUNED_ON, [0, 0])
        futures = [pool.submit(row_of, options, *run) for run in runs]
        table = pd.DataFrame([target, retrained, *(future.result() for future in futures)])
    ends = retrained["relearned"], target["relearned"]
    table["recovered"] = [recovered(value, *ends) for value in table["relearned"]]
    table["kept"] = table["unseen_extraction"] / target["unseen_extraction"]
    print(table.set_index("name").sort_index(kind="stable").to_csv(float_format="%.3g"))


if __name__ == "__main__":
    main()
