"""Where and how a study's trials run. Another start of the study may choose otherwise."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from geounlearn.extensions import load_plugins
from geounlearn.storage.files import read_stored, store
from geounlearn.studies.preset_files import validated
from geounlearn.studies.trials import Trial
from geounlearn.studies.workspace import Workspace


@dataclass(frozen=True)
class Execution:
    harness: str | None = None
    """The checkout's folder."""
    survey: Mapping[str, Any] = field(default_factory=dict)
    """What `plugins.survey` found in it."""
    report_to: Sequence[str] = ()
    gpus: Mapping[str, int] = field(default_factory=dict)
    """For each trial of a method, where that is more than one."""

    def processes(self, trial: Trial) -> int:
        return self.gpus.get(trial.method, 1)


def sharded_backend() -> str:
    """FSDP2 comes with PyTorch 2.6. The harness's older environments have DeepSpeed."""
    return "fsdp" if torch.__version__ >= "2.6" else "zero3"


def child_command(processes: int = 1) -> list[str]:
    """Starts `child.py`. Its arguments follow."""
    module = ["-m", "geounlearn.studies.run.child"]
    if processes == 1:
        return [sys.executable, "-B", *module]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}", *local, *module]


def write_order(file: Path, space: Workspace, execution: Execution, trials: Sequence[Trial]) -> None:
    """All that another process needs to run these trials."""
    order = {"out": str(space.out.resolve()), "execution": asdict(execution)}
    preset = space.preset.model_dump(mode="json", exclude_unset=True)
    store(file, order | {"preset": preset, "trials": [asdict(trial) for trial in trials]})


def read_order(file: Path) -> tuple[Workspace, Execution, list[Trial]]:
    order = read_stored(file)
    load_plugins(order["preset"].get("plugins"))
    space = Workspace(Path(order["out"]), validated(order["preset"]))
    return space, Execution(**order["execution"]), [Trial(**stored) for stored in order["trials"]]
