"""The output folder of a command that can be run again to resume. Importing this does not import torch."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from geounlearn.errors import InputError
from geounlearn.storage.files import FORMAT, read_json, store
from geounlearn.storage.folders import check_free, new_folder, try_lock
from geounlearn.storage.identity import differences

if TYPE_CHECKING:
    from geounlearn.distributed.processes import Processes

MANIFEST = "checkpoint.json"
UNFINISHED = "unfinished.json"
_LOCK = ".running"


def _settings_in(folder: Path) -> dict[str, Any] | None:
    marker = read_json(folder / UNFINISHED)
    return marker.get("settings") if marker.get("format") == FORMAT else None


def unfinished_settings(out: str | Path | None) -> dict[str, Any]:
    """Those of the run that would resume in `out`, if there is one."""
    folder = Path(str(out)).expanduser()
    return (_settings_in(folder) or {}) if out is not None and _has_progress(folder) else {}


def _has_progress(folder: Path) -> bool:
    return any(folder.glob(f"checkpoint-*/{MANIFEST}"))


def _is_unused(folder: Path) -> bool:
    """Whether a run was killed here before it had written anything."""
    return folder.is_dir() and {path.name for path in folder.iterdir()} <= {_LOCK, f".{UNFINISHED}.partial"}


def check_free_or_unfinished(out: str | Path | None) -> None:
    if out is not None and _settings_in(folder := Path(out).expanduser()) is None and not _is_unused(folder):
        check_free(out)


def _claim(out: str | Path | None, command: str, settings: Mapping[str, Any], held: ExitStack) -> Path:
    if out is None:
        for folder in sorted(Path("outputs").glob(f"{command}-*"), reverse=True):
            stored = _settings_in(folder)
            if (
                stored is not None
                and not differences(stored, settings)
                and (lock := try_lock(folder / _LOCK))
            ):
                held.enter_context(lock)
                return folder
    stored = None if out is None else _settings_in(Path(out).expanduser())
    is_ours = out is not None and (stored is not None or _is_unused(Path(out).expanduser()))
    folder = Path(str(out)).expanduser() if is_ours else new_folder(out, command)
    if not (lock := try_lock(folder / _LOCK)):
        raise InputError(f"Another run is writing to {folder}; wait for it, or give another out=.")
    held.enter_context(lock)
    if stored is not None and _has_progress(folder) and (changed := differences(stored, settings)):
        raise InputError(
            f"{folder} holds an unfinished run with other {changed}; repeat its command, or give another out=."
        )
    store(folder / UNFINISHED, {"settings": settings})
    return folder


@contextmanager
def run_folder(
    out: str | Path | None, command: str, settings: Mapping[str, Any], processes: "Processes"
) -> Iterator[Path]:
    """A new folder, or that of an unfinished run with these settings. Without `out`, it is looked for in outputs/.

    When the block ends well, the checkpoints are removed.
    """
    with ExitStack() as held:
        folder = processes.first(lambda: _claim(out, command, settings, held))
        finished = False
        try:
            yield folder
            finished = True
        finally:
            if processes.is_first:
                if finished or not _has_progress(folder):
                    for checkpoint in folder.glob("checkpoint-*"):
                        (checkpoint / MANIFEST).unlink(missing_ok=True)
                        shutil.rmtree(checkpoint)
                    if finished or len([*folder.iterdir()]) <= 2:  # Else a part of the model is there.
                        (folder / UNFINISHED).unlink()
                (folder / _LOCK).unlink(missing_ok=True)
