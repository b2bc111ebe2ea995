"""A study from start to end. Each piece of work is stored when it is whole, and is never done twice."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from geounlearn.errors import InputError
from geounlearn.storage.files import read_stored, store, whole_folder
from geounlearn.studies.metrics import all_metrics
from geounlearn.studies.run.hosted import Hosted
from geounlearn.studies.run.local import Local
from geounlearn.studies.run.search import suggested
from geounlearn.studies.run.workers import Workers, make_runner
from geounlearn.studies.trials import Trial, reported_trials, tuning_trials
from geounlearn.studies.workspace import Workspace

logger = logging.getLogger(__name__)

_TRAINED_ON = {"target": ["forget", "unseen", "retain"], "never_knew": ["unseen", "retain"]}
LEARNT = 0.8


def _prepare(space: Workspace, runner: Local) -> None:
    facts = ["facts"] * space.rows("reported", "facts").exists()
    for name in space.anchors:
        if space.preset.teach and not (space.out / name).exists():
            with whole_folder(space.out / name) as folder:
                runner.fine_tune(name, _TRAINED_ON[name] + facts, folder)
    for name in space.anchors:
        if not space.scores(name).exists():
            store(space.scores(name), {"scores": runner.score(name)})
    strength = read_stored(space.scores("target"))["scores"]["forget_extraction"]
    if space.preset.teach and strength < LEARNT:
        logger.warning("The target's extraction strength is only %.2f; raise teach.epochs.", strength)


def _sort_key(space: Workspace, trial: Trial) -> tuple[float, float]:
    result = space.result(trial.folder)
    return space.goal.sort_key(result["points"]) if result else (float("inf"), 0)


def _next(space: Workspace, trial: Trial, earlier: Sequence[Trial], budget: int) -> Trial:
    """The trial of a search over ranges that follows `earlier`."""
    if done := space.result(trial.folder):
        return replace(trial, settings=done["settings"])
    keys = [_sort_key(space, one) for one in earlier]
    trial = suggested(trial, [(one.settings, key) for one, key in zip(earlier, keys, strict=True)], budget)
    if space.preset.early_stopping and keys and min(keys)[0] == 0:
        assert (best := space.result(earlier[keys.index(min(keys))].folder)) is not None
        trial = replace(trial, best_retained=space.goal.outcome(best["points"])[space.goal.retain])
    return trial


def _tune(runner: Local, searches: Mapping[str, Sequence[Trial]], workers: Workers) -> dict[str, list[Trial]]:
    """The trials as they ran. Lists run all at once, and ranges in rounds of one trial for each method."""
    ranged = {name: search for name, search in searches.items() if len(search) > 1 and search[0].space}
    tried = {name: [] if name in ranged else list(search) for name, search in searches.items()}
    workers.run(runner, tuning_trials(tried))
    for each in zip(*ranged.values(), strict=True):
        trials = [_next(runner.space, t, tried[t.method], len(ranged[t.method])) for t in each]
        workers.run(runner, trials)
        for trial in trials:
            tried[trial.method].append(trial)
    return tried


def run_study(space: Workspace, searches: Mapping[str, Sequence[Trial]], workers: Workers) -> dict[str, str]:
    """Tune each method, and run its best setting on the reported rows. Returns why each failed run failed."""
    runner = make_runner(space, workers.execution)
    _prepare(space, runner)
    tried = _tune(runner, searches, workers)
    reported = reported_trials(space.preset, tried, lambda trial: _sort_key(space, trial))
    # A tuning trial that failed at first and then ran must not give a method's seeds different settings.
    begun = {trial.method: done["settings"] for trial in reported if (done := space.result(trial.folder))}
    reported = [replace(trial, settings=begun.get(trial.method, trial.settings)) for trial in reported]
    directions = {name: metric.direction for name, metric in all_metrics().items()}
    store(
        space.out / "runs.json", {"folders": [trial.folder for trial in reported], "directions": directions}
    )
    workers.run(runner, reported)
    if isinstance(runner, Hosted):
        for trial in (trial for trial in reported if space.keeps(trial) and space.result(trial.folder)):
            try:
                runner.evaluate(trial)
            except InputError as error:  # The study's own scores do not depend on it.
                logger.warning("Warning: %s", error)
    return space.failures([trial.folder for trial in (*tuning_trials(tried), *reported)])
