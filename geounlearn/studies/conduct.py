"""A study from start to end. Each piece of work is stored when it is whole, and is never done twice."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from typing import Any

from geounlearn.errors import InputError, first_line
from geounlearn.outputs import whole_folder
from geounlearn.plugins.checkout import Checkout
from geounlearn.studies.frontier import merit, outcome
from geounlearn.studies.hosted import Hosted
from geounlearn.studies.local import Local
from geounlearn.studies.results import Study, conclude
from geounlearn.studies.trials import Trial
from geounlearn.studies.workspace import MODELS, Workspace, read_stored, store

logger = logging.getLogger(__name__)

_LESSONS = {"target": ["forget", "unseen", "retain"], "never_knew": ["unseen", "retain"]}
LEARNT = 0.8


def _prepare(space: Workspace, runner: Local | Hosted) -> None:
    for name in MODELS:
        if not (space.out / name).exists():
            with whole_folder(space.out / name) as folder:
                runner.teach(name, _LESSONS[name], folder)
    for name in MODELS:
        if not space.scores(name).exists():
            store(space.scores(name), {"scores": runner.score(name)})
    strength = read_stored(space.scores("target"))["scores"]["forget_extraction"]
    if strength < LEARNT:
        logger.warning(
            "The target's extraction strength is only %.2f, so it has little to forget; raise teach.epochs.",
            strength,
        )


def _attempt(space: Workspace, runner: Local | Hosted, trial: Trial) -> str | None:
    """Store the trial's result unless it is there. Returns why it failed, if it did."""
    folder = space.out / trial.folder
    if (folder / "result.json").exists():
        return None
    shutil.rmtree(folder, ignore_errors=True)  # What an interrupted attempt left.
    folder.mkdir(parents=True)
    keep = trial.candidate is None and bool({"all", trial.method} & set(space.preset.keep))
    try:
        result, _ = runner.run(trial, folder, keep)
    except (InputError, RuntimeError) as error:
        logger.warning("%s failed: %s", trial.folder, first_line(error))
        return first_line(error)
    store(
        folder / "result.json",
        {"method": trial.method, "seed": trial.seed, "settings": trial.settings, **result},
    )
    return None


def _run_all(
    space: Workspace, runner: Local | Hosted, trials: Sequence[Trial], failed: dict[str, str]
) -> dict[str, Any]:
    """The results of the trials that end well, by folder. The others are added to `failed`."""
    for trial in trials:
        if reason := _attempt(space, runner, trial):
            failed[trial.folder] = reason
    return {
        t.folder: read_stored(space.out / t.folder / "result.json") for t in trials if t.folder not in failed
    }


def conduct(space: Workspace, searches: Mapping[str, Sequence[Trial]], checkout: Checkout | None) -> Study:
    runner = Hosted(space, checkout) if checkout else Local(space)
    _prepare(space, runner)
    failed: dict[str, str] = {}
    stop_at = space.preset.stop_at
    tried = _run_all(
        space, runner, [t for search in searches.values() if len(search) > 1 for t in search], failed
    )

    def selected(search: Sequence[Trial]) -> Trial:
        merits = {
            t.folder: merit(outcome(tried[t.folder]["points"], stop_at), stop_at)
            for t in search
            if t.folder in tried
        }
        return max(search, key=lambda trial: merits.get(trial.folder, (-2.0, 0.0)))

    finalists = [trial for search in searches.values() for trial in selected(search).finalists(space.preset)]
    runs = list(_run_all(space, runner, finalists, failed).values())
    if not runs:
        raise InputError(f"Every run failed, the last because: {[*failed.values()][-1]}.")
    return conclude(space, runs, failed)
