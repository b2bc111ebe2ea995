"""From a preset's methods to the runs that a study makes."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any

from geounlearn.config import listed
from geounlearn.errors import InputError, unknown
from geounlearn.studies.metrics import ANCHORS
from geounlearn.studies.preset import Preset
from geounlearn.studies.ranges import Range, scaled
from geounlearn.trainer_ext.geometry.base import Geometry
from geounlearn.trainer_ext.method import Method, geometry_class, take_geometry
from geounlearn.trainer_ext.settings import GeometrySettings, Stopping
from geounlearn.training.settings import Schedule

_PROJECTED_RATE = 20
"""About how many times the plain learning rate `activation` wants."""
_RATE_PER_PACE = 5e-6
"""Puts the harness's usual learning rate in the middle of the usual paces."""
TRIALS = 8
"""The budget of a search over ranges, unless the preset has its own."""


def loss_of(entry: Mapping[str, Any]) -> Any:
    """The name of a method's objective, or of its trainer in the harness."""
    return entry.get("objective", entry.get("trainer"))


@dataclass(frozen=True)
class Trial:
    method: str
    """The name under which runs are compared."""
    settings: Mapping[str, Any]
    """`lr`, and keys of `geounlearn unlearn`; or `trainer`, with that trainer's keys and the geometry's."""
    seed: int = 0
    candidate: int | None = None
    """Its place in the method's search, if it runs on the tuning rows."""
    space: Mapping[str, Any] = field(default_factory=dict)
    """The ranges, and the lists beside them, from which the search chooses those of `settings`."""
    best_retained: float | None = None
    """What the search's best trial so far has kept at the goal. One that cannot match it is ended."""

    @property
    def folder(self) -> str:
        if self.candidate is None:
            return f"runs/{self.method}-seed{self.seed}"
        return f"tuning/{self.method}-{self.candidate}"

    @property
    def stage(self) -> str:
        return "reported" if self.candidate is None else "tuning"

    @property
    def kind(self) -> type[Geometry]:
        return geometry_class(self.settings["geometry"])

    @property
    def unlearning(self) -> Method:
        return Method.of(**{key: value for key, value in self.settings.items() if key != "lr"})

    @property
    def trainer_arguments(self) -> tuple[GeometrySettings, dict[str, Any]]:
        """Of a trial of one of the harness's trainers: the geometry, and that trainer's own."""
        keys = {key: value for key, value in self.settings.items() if key not in ("trainer", "lr")}
        return take_geometry(keys), keys

    @property
    def untuned(self) -> bool:
        """It names no learning rate or pace, and stands for the method as users get it."""
        return not {"lr", "pace"} & self.settings.keys()


def tuning_trials(searches: Mapping[str, Sequence[Trial]]) -> list[Trial]:
    return [trial for search in searches.values() if len(search) > 1 for trial in search]


def reported_trials(
    preset: Preset, searches: Mapping[str, Sequence[Trial]], sort_key: Callable[[Trial], Any]
) -> list[Trial]:
    """The runs on the reported rows, with each method's best setting by `sort_key`."""
    selected = [min(search, key=sort_key) for search in searches.values()]
    tuned = sorted((trial for trial in selected if not trial.untuned), key=sort_key)
    dropped = tuned[preset.finalists :] if preset.finalists and tuning_trials(searches) else []
    finalists = [trial for trial in selected if trial not in dropped]
    objectives = {loss_of(trial.settings) for trial in finalists}

    def seeds(trial: Trial) -> int:
        if trial in finalists:
            return preset.seeds
        is_control = trial.settings["geometry"] == "none" and loss_of(trial.settings) in objectives
        return int(is_control or preset.reported == "all")

    return [
        replace(trial, seed=preset.seed + index, candidate=None, space={}, best_retained=None)
        for index in range(preset.seeds)
        for trial in selected
        if index < seeds(trial)
    ]


def _trained_scope(entry: Mapping[str, Any]) -> Any:
    """It does not depend on the other settings, which may be lists to search."""
    settings = GeometrySettings(
        train_scope=entry.get("train_scope"), project_scope=entry.get("project_scope")
    )
    return geometry_class(entry["geometry"]).trained_scope(settings)


def _with_controls(chosen: list[dict[str, Any]], entries: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Add, for each geometry, `none` with the same objective on the same parameters. One that ends itself has none."""
    result = list(chosen)
    for entry in (entry for entry in chosen if not geometry_class(entry["geometry"]).ends_itself):
        scope = _trained_scope(entry)
        plain = [e for e in [*result, *entries] if (loss_of(e), e["geometry"]) == (loss_of(entry), "none")]
        control = next((other for other in plain if _trained_scope(other) == scope), None)
        if control is None:
            own = ["name", *geometry_class(entry["geometry"]).Settings.model_fields]
            borrowed = {key: value for key, value in (plain[0] if plain else entry).items() if key not in own}
            if not plain and "lr" in entry and entry["geometry"] == "activation":
                # With no baseline to borrow from, the control tries as many learning rates as the geometry does.
                borrowed["lr"] = scaled(entry["lr"], 1 / _PROJECTED_RATE)
            elif not plain and "pace" in entry:
                borrowed["lr"] = scaled(entry["pace"], _RATE_PER_PACE)
            control = borrowed | {"geometry": "none"} | ({"train_scope": scope} if scope else {})
        if control not in result:
            result.append(control)
    return result


def _name(entry: Mapping[str, Any]) -> str:
    scopes = [
        re.sub(r"\W+", "_", str(entry[key])) for key in ("train_scope", "project_scope") if entry.get(key)
    ]
    is_stock = "trainer" in entry and entry["geometry"] == "none" and not scopes
    parts = [loss_of(entry).rpartition("/")[2], *[entry["geometry"]] * (not is_stock), *scopes]
    name = str(entry.get("name") or "-".join(parts))
    if name in (*ANCHORS, "all"):
        raise InputError(f"The method name {name!r} has another meaning in a study; choose another name:.")
    if not re.fullmatch(r"\w[\w.+-]{0,99}", name):
        raise InputError(
            f"The method name {name!r} cannot name a folder; set name: to letters, digits and dashes."
        )
    return name


def _check(trial: Trial) -> None:
    if "trainer" in trial.settings:
        Schedule(lr=trial.settings.get("lr"))
        stopping = Stopping.take(trial.trainer_arguments[1])
        if trial.kind.ends_itself:
            raise InputError(
                f"{trial.method} has a trainer, and its geometry has its own loss; use activation."
            )
    else:
        Method.with_schedule(trial.settings)
        stopping = trial.unlearning.stopping
    if trial.settings.keys() >= {"lr", "pace"}:
        raise InputError(f"{trial.method} has both lr and pace, and pace sets the learning rate; keep one.")
    if stopping != Stopping():
        raise InputError(
            f"{trial.method} has its own stopping rule; set stop_at and check_every for the study."
        )


def _candidates(entry: dict[str, Any], preset: Preset) -> list[Trial]:
    """Every combination of the entry's lists; or with a range, `trials` copies of its middle for the search to move.

    A scope is never searched: its list is a union.
    """
    name, given = _name(entry), {key: value for key, value in entry.items() if key != "name"}
    ranges = {key: found for key, value in given.items() if (found := Range.read(key, value))}
    grid = {key: [value] if key.endswith("_scope") else listed(value) for key, value in given.items()}
    grid |= {key: [found.at(0.5), found.low, found.high] for key, found in ranges.items()}
    trials = [
        Trial(name, dict(zip(grid, values, strict=True)), preset.seed, index)
        for index, values in enumerate(itertools.product(*grid.values()))
    ]
    if not trials:
        raise InputError(f"{name} has an empty list of settings; give at least one value.")
    for trial in trials:
        _check(trial)
    if not ranges:
        return trials
    space = {key: given[key] for key, values in grid.items() if len(values) > 1}
    return [replace(trials[0], candidate=index, space=space) for index in range(preset.trials or TRIALS)]


def searches(preset: Preset) -> dict[str, list[Trial]]:
    """Each method's candidates. All have the same number, but for those that run on their defaults."""
    chosen = entries = [entry | {"geometry": entry.get("geometry", "none")} for entry in preset.methods]
    for entry in entries:
        named = [entry[key] for key in ("objective", "trainer", "geometry") if key in entry]
        if len(named) != 2 or not all(isinstance(name, str) for name in named):
            raise InputError(
                f"The method {entry} needs one objective or one trainer, and at most one geometry."
            )
    filters: list[tuple[str, Callable[[Any], str], Any]] = [
        ("objective", loss_of, preset.objectives),
        ("geometry", itemgetter("geometry"), preset.geometries),
    ]
    for key, read, wanted in filters:
        present = dict.fromkeys(map(read, chosen))
        for name in wanted or ():
            if name not in present:
                raise unknown(f"{key} of this preset", name, present)
        chosen = [entry for entry in chosen if not wanted or read(entry) in wanted]
    result: dict[str, list[Trial]] = {}
    for entry in _with_controls(chosen, entries) if preset.controls else chosen:
        if (name := _name(entry)) in result:
            raise InputError(f"Two methods are called {name}; give one of them a name:.")
        try:
            result[name] = _candidates(entry, preset)
        except InputError as error:
            if str(error).startswith(f"{name} has "):
                raise
            raise InputError(f"In the method {name}: {error}") from error
    budgets = {
        len(trials): name for name, trials in result.items() if len(trials) > 1 or not trials[0].untuned
    }
    if len(budgets) > 1:
        (few, poor), (many, rich) = min(budgets.items()), max(budgets.items())
        raise InputError(
            f"{rich} tries {many} settings and {poor} {few}; give every method the same number, by its lists or by trials=."
        )
    for name in preset.keep:
        if name not in (*result, "all"):
            raise unknown("method to keep", name, ["all", *result])
    return result
