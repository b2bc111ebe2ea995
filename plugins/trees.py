"""Reading a tree of the harness's results."""

import json
import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml
from omegaconf.errors import OmegaConfBaseException

from geounlearn.errors import InputError, first_line
from geounlearn.eval_ext.attacks import ATTACKS
from geounlearn.plugins.jobs import STOCK_TRAINERS
from geounlearn.plugins.roles import Origin, forget_split, setting

_BENCHMARKS = {"LMEval": "WMDP"}
ROLES = ("target", "never_knew")
_TOFU_SPLITS = {40: "forget01", 200: "forget05", 400: "forget10"}
_OBJECTIVES = {trainer: objective for objective, trainer in STOCK_TRAINERS.items()}


def read_file(path: Path, expected: type = dict) -> Any:
    """A JSON or YAML file of a run, or an empty value where there is none."""
    if not path.is_file():
        return expected()
    try:
        value = (json.loads if path.suffix == ".json" else yaml.safe_load)(
            path.read_text(encoding="utf-8-sig")
        )
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(
            f"{path} is damaged ({first_line(error)}); mend it, or move it out of the tree."
        ) from error
    if not isinstance(value, expected):
        raise InputError(f"{path} holds no {expected.__name__}; mend it, or move it out of the tree.")
    return value


@contextmanager
def well_formed(run: Path) -> Iterator[None]:
    """Around the reading of a run's files, which other programs and their forks write."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, OmegaConfBaseException) as error:
        raise InputError(
            f"The files of {run} are not laid out as the harness writes them ({type(error).__name__}: "
            f"{first_line(error)}); mend them, or leave that run out."
        ) from error


def _is_attack(summary: Path) -> bool:
    return summary.name.removesuffix("_SUMMARY.json").lower() in ATTACKS


def scores_in(summary: Path) -> dict[str, float]:
    """The numbers of one evaluator, and of the attacks that wrote beside it."""
    files = [*filter(_is_attack, sorted(summary.parent.glob("*_SUMMARY.json"))), summary]
    return {
        name: value
        for file in files
        for name, value in read_file(file).items()
        if isinstance(value, int | float) and math.isfinite(value)
    }


def split_of(summary: Path, root: Path) -> str:
    """From the number of rows that were scored, for TOFU; else from the path, from `root` on."""
    if summary.name.startswith("TOFU"):
        results = read_file(summary.with_name("TOFU_EVAL.json"))
        for name in ("forget_Q_A_Prob", "extraction_strength", "forget_truth_ratio"):
            if count := len(results.get(name, {}).get("value_by_index", ())):
                return _TOFU_SPLITS.get(count, f"{count} forget rows")
    path = f"{root.resolve().name}/{summary.relative_to(root)}"
    named = re.findall(r"forget\d\d|News|Books", path) or [*map(forget_split, re.findall(r"retain9\d", path))]
    return named[-1] if named else ""


def recorded_words(run: Path) -> list[str]:
    """The arguments with which Hydra was started there, as far as it has stored them."""
    hydra = read_file(run / ".hydra" / "hydra.yaml").get("hydra", {})
    name = hydra.get("job", {}).get("config_name") or "unlearn.yaml"
    sources = hydra.get("runtime", {}).get("config_sources", ())
    folders = [f"--config-dir={one['path']}" for one in sources if one["provider"] == "command-line"]
    return [f"--config-name={name}", *folders, *map(str, read_file(run / ".hydra" / "overrides.yaml", list))]


@dataclass
class _Run:
    origin: Origin
    labels: dict[str, Any]
    points: list[dict[str, Any]] = field(default_factory=list)


def _run(folder: Path, evaluated: Path, name: str) -> _Run:
    """One that the harness did not unlearn here is known only by its name."""
    config = read_file(folder / ".hydra" / "config.yaml") or read_file(evaluated / ".hydra" / "config.yaml")
    origin = Origin.of(name, config)
    # Runs that differ only in their seed and their name are repeats of one method.
    method, seeds = re.sub(r"[-_/]?seed[-_=]?\d+", "", name) or name, re.findall(r"seed[-_=]?(\d+)", name)
    labels = {
        "method": method,
        "objective": method,
        "geometry": "none",
        "seed": int(seeds[-1]) if seeds else None,
    }
    if origin.mode == "unlearn" and (trainer := config.get("trainer")):
        settings = read_file(folder / "run.json").get("settings", {})
        stock, seed = settings.get("trainer", trainer.get("handler")), setting(config, "trainer.args.seed")
        labels |= {
            "objective": settings.get("objective") or _OBJECTIVES.get(stock, stock),
            "geometry": settings.get("geometry", "none"),
            "seed": seed if isinstance(seed, int) else None,
            "command": shlex.join(["python", "src/train.py", *recorded_words(folder)]),
        }
    return _Run(origin, labels)


def _as_reference(point: dict[str, Any], others: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The retrained model is scored with nothing to compare with. Against itself, these two are 1 and 0."""

    def is_compared(row: Mapping[str, Any]) -> bool:
        if "forget_quality" in row:  # At an AUC of 1, its leak is -100 either way.
            return True
        uncompared = 100 * (1 - 2 * row.get("mia_min_k", math.nan))
        return "privleak" in row and not math.isclose(row["privleak"], uncompared, abs_tol=1e-4)

    own = {"forget_quality": 1.0} if any("forget_quality" in row for row in others) else {}
    return own | point | ({"privleak": 0.0} if "privleak" in point and any(map(is_compared, others)) else {})


def _rows(runs: Sequence[_Run], split: str, told: Mapping[str, Sequence[str]]) -> list[dict[str, Any]]:
    """One run at most takes each role: one that was told, else an evaluation before a fine-tuning."""
    origins = [run.origin for run in runs]
    roles: dict[str, str] = {}
    for role in ROLES:
        named = [origin for origin in origins if _matches(origin.name, told.get(role, ()))]
        untold = (o for o in origins if not _matches(o.name, [p for each in told.values() for p in each]))
        found = named or sorted(
            (origin for origin in untold if origin.role(split, origins) == role),
            key=lambda origin: origin.mode not in (None, "eval"),
        )
        roles |= {origin.name: role for origin in found[:1]}
    rows = []
    for run in runs:
        points = sorted(run.points, key=lambda point: math.inf if point["step"] is None else point["step"])
        if role := roles.get(run.origin.name, ""):
            others = [point for other in runs if other is not run for point in other.points]
            point = _as_reference(points[-1], others) if role == "never_knew" else points[-1]
            rows.append(point | dict.fromkeys(("method", "objective", "geometry"), role) | {"outcome": True})
        else:
            rows += [point | run.labels | {"outcome": point is points[-1]} for point in points]
    return rows


def _matches(name: str, patterns: Sequence[str]) -> bool:
    texts = (name, Path(name).name)
    return any(text == p.rstrip("/") or fnmatchcase(text, p) for p in patterns for text in texts)


def read_tree(
    root: Path, told: Mapping[str, Sequence[str]]
) -> dict[tuple[str, str, str], list[dict[str, Any]]]:
    """(benchmark, split, model) -> a row for each summary. A run's last one is its outcome.

    `told` has, for a role, patterns of the folders that play it.
    """
    groups: dict[tuple[str, str], dict[Path, _Run]] = {}
    for summary in sorted(root.rglob("*_SUMMARY.json")):
        if _is_attack(summary) and not all(map(_is_attack, summary.parent.glob("*_SUMMARY.json"))):
            continue
        folder, step, prefix = summary.parent, None, summary.name.removesuffix("_SUMMARY.json")
        if folder != root and folder.name.startswith("evals"):
            folder = folder.parent
        if folder != root and (found := re.fullmatch(r"checkpoint-(\d+)", folder.name)):
            folder, step = folder.parent, int(found[1])
        name = folder.resolve().name if folder == root else folder.relative_to(root).as_posix()
        with well_formed(folder):
            history = read_file(folder / "trainer_state.json").get("log_history", [])
            epochs = {entry.get("step"): entry.get("epoch") for entry in history}
            runs = groups.setdefault((_BENCHMARKS.get(prefix, prefix), split_of(summary, root)), {})
            runs[folder] = runs.get(folder) or _run(folder, summary.parent, name)
            runs[folder].points.append(
                scores_in(summary) | {"run": name, "step": step, "epoch": epochs.get(step)}
            )
    if not groups:
        raise InputError(f"{root} holds no study, and no *_SUMMARY.json; give the folder of the results.")
    names = [run.origin.name for runs in groups.values() for run in runs.values()]
    for role, pattern in ((role, pattern) for role, patterns in told.items() for pattern in patterns):
        if not any(_matches(name, [pattern]) for name in names):
            raise InputError(
                f"{role}={pattern} matches no run; give its folder from {root} on, as in {names[0]}."
            )
    result = {}
    for (benchmark, split), runs in sorted(groups.items()):
        families = sorted({run.origin.family for run in runs.values()})
        if (
            len(known := [family for family in families if family]) == 1
        ):  # The others are taken to be of it too.
            result[benchmark, split, known[0]] = _rows(list(runs.values()), split, told)
            continue
        for family in families:
            own = [run for run in runs.values() if run.origin.family == family]
            result[benchmark, split, family] = _rows(own, split, told)
    return result
