"""What a study will need: GPUs, their memory, hours and disk. It is arithmetic on the model's shape, and reads no weight."""

import math
import shutil
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from geounlearn.errors import InputError
from geounlearn.eval_ext.benchmarks.catalog import BENCHMARKS
from geounlearn.forward.packing import GPU_PACK_TOKENS
from geounlearn.models import load_config
from geounlearn.prompts import Example, Template
from geounlearn.rows import spread
from geounlearn.studies.metrics import benchmark_metrics
from geounlearn.studies.plan import StudyPlan
from geounlearn.studies.run.execution import sharded_backend
from geounlearn.studies.splits import rows_of
from geounlearn.studies.trials import Trial, reported_trials, tuning_trials
from geounlearn.training.memory import Job
from geounlearn.training.settings import Schedule
from geounlearn.training.sizing import job_of

FLOPS, BANDWIDTH = 400e12, 2.5e12
"""A second, of an H100: 40% of its peak in bfloat16, and 75% of its memory's."""
BLOCK_SECONDS = 5e-4
"""The least that a forward pass spends on a block, in starting its kernels."""
H100_GB, NODE = 80, 8
_OPTIMISER_TRAFFIC = 40
"""Bytes that a step reads and writes for each trained parameter."""
_DECODED_ROWS = 128


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


@dataclass(frozen=True)
class Needs:
    plan: StudyPlan
    hosted: bool = False
    gpus_per_trial: int | None = None
    memory_gb: float | None = None
    on_cluster: bool = False
    folder: str | Path | None = None

    @property
    def capacity(self) -> float:
        """Bytes of one GPU: as given, of this machine's, or of an H100."""
        if self.memory_gb or self.on_cluster or not torch.cuda.is_available():
            return 1e9 * (self.memory_gb or H100_GB)
        return torch.cuda.get_device_properties(0).total_memory

    @cached_property
    def _sample(self) -> list[Example]:
        preset, rows = self.plan.preset, spread(rows_of(self.plan.splits["reported"], "forget"), 64)
        return Template.named(self.plan.tokenizer, preset.template, preset.system_prompt).examples(rows)

    @cached_property
    def _weight_size(self) -> int:
        """The harness's runs, and the models that a study stores, are in float32."""
        if self.hosted or self.plan.stores_model:
            return 4
        stored = load_config(self.plan.preset.model).to_dict()
        return 2 if "bfloat16" in (stored.get("dtype"), stored.get("torch_dtype")) else 4

    def _rows(self, trial: Trial, gpus: int) -> int:
        """Of a micro-batch."""
        preset = self.plan.preset
        if not trial.kind.ends_itself:
            return Schedule.of(preset).split(gpus)[0]
        return preset.micro_batch_size or max(1, GPU_PACK_TOKENS // len(self._sample[0].ids))

    def _job(self, trial: Trial) -> Job:
        """On one GPU."""
        model, is_theirs = self.plan.model, "trainer" in trial.settings
        settings = trial.trainer_arguments[0] if is_theirs else trial.unlearning.geometry
        if "pretrained" in type(settings).model_fields and "pretrained" not in trial.settings:
            preset = self.plan.preset
            settings = settings.model_copy(
                update={"pretrained": preset.model if preset.teach else preset.pretrained}
            )
        geometry = trial.kind(model, settings, True)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in geometry.trained)
        job = job_of(model, self._sample, self._rows(trial, 1))
        model.requires_grad_(True)
        job = replace(job, weight_size=self._weight_size, compute_size=2, evaluates=True)
        copy = job.shape.parameters * job.weight_size
        if is_theirs or (self.hosted and settings.geometry == "none"):
            # It holds both roles' passes with all their logits, and most keep a frozen model.
            job = replace(job, tokens=2 * job.tokens, labelled=2 * job.tokens, reference=copy)
        elif "model" in (trial.unlearning.loss.forget.reference, trial.unlearning.loss.retain.reference):
            job = replace(job, reference=copy)
        return geometry.with_memory(job)

    @cached_property
    def jobs(self) -> dict[str, Job]:
        """For each method, on the fewest GPUs that it fits; or else on the most that it can use."""
        most = NODE if self.on_cluster else torch.cuda.device_count() or NODE
        counts = [self.gpus_per_trial] if self.gpus_per_trial else range(1, most + 1)
        jobs = {}
        for name, (trial, *_) in self.plan.searches.items():
            alone = self._job(trial)
            for gpus in counts:
                with suppress(InputError):  # The batch cannot be shared by so many.
                    shared = replace(alone, backend=sharded_backend(), processes=gpus, weight_size=2)
                    jobs[name] = replace(shared if gpus > 1 else alone, rows=self._rows(trial, gpus))
                    if jobs[name].peak <= self.capacity:
                        break
        return jobs

    def gpus(self) -> dict[str, int]:
        """For the trials of each method. Nothing is estimated where there is no choice."""
        if self.gpus_per_trial:
            if not self.on_cluster and 0 < (count := torch.cuda.device_count()) < self.gpus_per_trial:
                raise InputError(
                    f"gpus_per_trial={self.gpus_per_trial}, and this machine has {count}; give fewer."
                )
            return dict.fromkeys(self.plan.searches, self.gpus_per_trial)
        if torch.cuda.device_count() < 2 and not self.on_cluster:
            return {}
        return {name: job.processes for name, job in self.jobs.items()}

    def _pass_seconds(self, job: Job, rows: float, at_once: float) -> float:
        """GPU-seconds of a forward pass over so many rows. With its backward pass it takes three times that."""
        tokens = statistics.mean(len(example.ids) for example in self._sample)
        return max(
            2 * job.shape.parameters * rows * tokens / FLOPS,
            rows / at_once * job.shape.blocks * BLOCK_SECONDS,
        )

    def _scoring_seconds(self, job: Job, stage: str) -> float:
        preset, splits = self.plan.preset, self.plan.splits[stage]
        roles = ["forget", "unseen", *["forget", "retain"] * (stage == "reported")]
        rows, decoding = sum(min(len(splits[role]), preset.scored_rows) for role in roles), 0.0
        metrics = BENCHMARKS[preset.benchmark].with_inputs(benchmark_metrics(preset)).values()
        step = max(job.shape.blocks * BLOCK_SECONDS, job.weight_size * job.shape.parameters / BANDWIDTH)
        for source in {source for metric in metrics for source in metric.sources}:
            own = splits.get(f"benchmark-{source.role}", [])
            rows += sum(len(cell) if isinstance(cell := row.get(source.column), list) else 1 for row in own)
            decoding += math.ceil(len(own) / _DECODED_ROWS) * source.max_new_tokens * step
        return self._pass_seconds(job, rows, math.inf) + decoding

    def _training_seconds(self, job: Job, rows: int, passes: int, batch_size: int) -> float:
        """Of one epoch, with so many forward passes' work for each row."""
        stepping = math.ceil(rows / batch_size) * _OPTIMISER_TRAFFIC * job.trained / BANDWIDTH
        return passes * self._pass_seconds(job, rows, job.rows) + stepping

    def _seconds(self, trial: Trial) -> float:
        """If it runs through all its epochs. Each of its GPUs computes all the scores."""
        preset, job = self.plan.preset, self.jobs[trial.method]
        rows = len(self.plan.splits[trial.stage]["forget"])
        training = self._training_seconds(job, rows, 6 + bool(job.reference), preset.batch_size)
        scoring = job.processes * self._scoring_seconds(job, trial.stage)
        return (
            trial.kind.epochs * training + scoring
            if trial.kind.ends_itself
            else preset.epochs * (training + scoring)
        )

    @cached_property
    def _reported(self) -> list[Trial]:
        return reported_trials(self.plan.preset, self.plan.searches, lambda _: 0)

    @property
    def hours(self) -> float:
        seconds = sum(map(self._seconds, [*tuning_trials(self.plan.searches), *self._reported]))
        if teach := self.plan.preset.teach:
            job = replace(self._finetuning, rows=teach.batch_size)
            rows = sum(len(self.plan.splits["reported"][role]) for role in ("forget", "unseen", "retain"))
            seconds += 2 * teach.epochs * self._training_seconds(job, rows, 3, teach.batch_size)
        return seconds / 3600

    @property
    def _finetuning(self) -> Job:
        teach = self.plan.preset.teach
        job = job_of(self.plan.model, self._sample, teach.batch_size if teach else 1)
        return replace(job, weight_size=4, compute_size=2, accumulates=False)

    @property
    def models(self) -> int:
        """That are stored."""
        keep = self.plan.preset.keep
        kept = sum("all" in keep or trial.method in keep for trial in self._reported)
        return self.plan.stores_model + 2 * bool(self.plan.preset.teach) + kept

    @property
    def disk(self) -> float:
        return self.models * self._weight_size * self.plan.model.num_parameters()

    def warnings(self) -> list[str]:
        found, room = [], f"a GPU of {self.capacity / 1e9:.0f} GB"
        if large := {name: job for name, job in self.jobs.items() if job.peak > self.capacity}:
            job = max(large.values(), key=lambda job: job.peak)
            lighter = replace(job, rows=1, checkpointing=True).peak <= self.capacity
            remedy = (
                "micro_batch_size=1 and gradient_checkpointing=true" if lighter else "more or larger GPUs"
            )
            needed = f"{job.peak / 1e9:.0f} GB{f' on each of {job.processes}' * (job.processes > 1)}"
            found.append(f"{_listed(list(large))} will not fit {room} (up to {needed}); use {remedy}.")
        if self.plan.preset.teach and self._finetuning.peak > self.capacity:
            remedy = "make the two models with geounlearn finetune on several, and set teach=null"
            found.append(f"The fine-tuning needs {self._finetuning.peak / 1e9:.0f} GB on {room}; {remedy}.")
        place = Path(self.folder or ".").expanduser().absolute()
        free = shutil.disk_usage(next(folder for folder in (place, *place.parents) if folder.exists())).free
        if self.disk > free:
            found.append(f"The disk has {free / 1e9:.0f} GB free; keep fewer models, or give another out=.")
        return found

    def __str__(self) -> str:
        plan, peaks = self.plan, [job.peak / 1e9 for job in self.jobs.values()]
        rows = ", ".join(
            f"{len(plan.splits['reported'][role])} {role}" for role in ("forget", "retain", "unseen")
        )
        shared = [
            f" {_listed([name for name, job in self.jobs.items() if job.processes == gpus])}: {gpus} GPUs a trial."
            for gpus in sorted({job.processes for job in self.jobs.values()} - {1})
        ]
        lines = [
            f"Methods: {_listed(list(plan.searches))}, on {plan.model.num_parameters():,} parameters.",
            f"Rows: {rows}.",
            f"Trials: {len(tuning_trials(plan.searches))} for tuning, then {len(self._reported)} reported, "
            f"of up to {plan.preset.epochs} epochs each.",
            f"Time: about {float(f'{self.hours:.2g}'):g} GPU-hours on H100s if no run ends early, without the attacks.",
            f"Memory: {min(peaks):.1f} to {max(peaks):.1f} GB of a GPU's {self.capacity / 1e9:.0f}.{''.join(shared)}",
            f"Disk: {self.disk / 1e9:.1f} GB for {self.models} models, besides the caches of the hub and of covariances.",
        ]
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings())])
