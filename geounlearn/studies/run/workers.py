"""Who runs the trials: this process, processes that share the local GPUs, or the jobs of a Hydra launcher.

A trial belongs to whoever holds its lock, and is finished when its `result.json` exists.
"""

import gc
import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec

import torch

from geounlearn.errors import InputError, first_line
from geounlearn.plugins.checkout import quoted
from geounlearn.storage.files import store
from geounlearn.storage.folders import try_lock
from geounlearn.studies.run.execution import Execution, write_order
from geounlearn.studies.run.hosted import Hosted
from geounlearn.studies.run.local import Local
from geounlearn.studies.trials import Trial
from geounlearn.studies.workspace import Workspace

logger = logging.getLogger(__name__)


def make_runner(space: Workspace, execution: Execution) -> Local:
    return (Hosted if execution.harness else Local)(space, execution)


def attempt(runner: Local, trial: Trial) -> None:
    """Store the trial's result, or why it failed. Do nothing if it is finished or another worker has it."""
    folder = runner.space.out / trial.folder
    folder.parent.mkdir(exist_ok=True)
    if not (lock := try_lock(folder.with_name(f".{folder.name}.lock"))):
        return
    with lock:
        if (folder / "result.json").exists() or (folder / "failure.json").exists():
            return
        shutil.rmtree(folder, ignore_errors=True)  # What an interrupted attempt left.
        folder.mkdir()
        try:
            result = runner.run(trial, folder)
            store(folder / "result.json", asdict(trial) | result)
            last, goal = result["points"][-1], runner.space.goal
            scores = ", ".join(f"{name} {last[name]:.3g}" for name in (goal.forget, goal.retain))
            logger.info("%s: %s%s", trial.folder, scores, "; ended early" * result["ended_early"])
        except (InputError, RuntimeError) as error:  # Running out of memory is a RuntimeError.
            logger.warning("%s failed: %s", trial.folder, first_line(error))
            store(folder / "failure.json", {"reason": first_line(error)})
        gc.collect()  # A trainer and its callbacks refer to each other, and hold the model.


@dataclass(frozen=True)
class Workers:
    count: int | None = None
    """Local processes. By default as many as the GPUs have room for."""
    launcher: Sequence[str] = ()
    """A Hydra launcher's name, then its settings as key=value."""
    execution: Execution = field(default_factory=Execution)

    def __post_init__(self) -> None:
        submitit = self.launcher and self.launcher[0].startswith("submitit")
        if submitit and find_spec("hydra_plugins.hydra_submitit_launcher") is None:
            raise InputError("That launcher is not installed; install geounlearn with its slurm extra.")

    def run(self, runner: Local, trials: Sequence[Trial]) -> None:
        out = runner.space.out
        pending = [trial for trial in trials if not (out / trial.folder / "result.json").exists()]
        for trial in pending:
            (out / trial.folder / "failure.json").unlink(missing_ok=True)
        for gpus in sorted(set(map(self.execution.processes, pending))):
            self._run(runner, [trial for trial in pending if self.execution.processes(trial) == gpus], gpus)

    def _run(self, runner: Local, pending: Sequence[Trial], gpus: int) -> None:
        """Trials that take `gpus` each."""
        out = runner.space.out.resolve()
        count = min(self.count or torch.cuda.device_count() // gpus, len(pending))
        if count <= 1 and not self.launcher:
            for trial in pending:
                attempt(runner, trial)
            return
        write_order(out / "pending.json", runner.space, self.execution, pending)
        command = [sys.executable, "-m", "geounlearn.studies.run.job", f"+out={quoted(out)}"]
        if self.launcher:
            name, *settings = self.launcher
            settings += [f"gpus_per_node={gpus}"] * (gpus > 1 and name == "submitit_slurm")
            command += [f"+trial=range({len(pending)})", f"hydra/launcher={name}"]
            command += [f"hydra.sweep.dir={quoted(out / 'jobs')}", *(f"hydra.launcher.{s}" for s in settings)]
            _wait([subprocess.Popen([*command, "--multirun"])])
        else:
            command += ["hydra.run.dir=.", "hydra.output_subdir=null", "hydra/job_logging=stdout"]
            _wait([subprocess.Popen(command, env=share(index, count, gpus)) for index in range(count)])


def share(index: int, count: int, each: int) -> dict[str, str]:
    """The environment of one of `count` local workers: `each` GPUs, and its part of the cores."""
    environment = os.environ | {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // (count * each)))}
    if gpus := torch.cuda.device_count():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(
            visible[(index * each + n) % gpus] for n in range(each)
        )
    return environment


def _wait(processes: Sequence[subprocess.Popen]) -> None:
    try:
        for process in processes:
            process.wait()
    finally:
        for process in processes:
            process.terminate()
