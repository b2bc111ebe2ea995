"""One method of a study as an entry of a submission."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from geounlearn.data.tofu import HUB_NAME
from geounlearn.errors import choose
from geounlearn.plugins.submission import BOARDS, Entry, board_objection, with_plugins
from geounlearn.storage.files import read_stored
from geounlearn.studies.preset import Preset
from geounlearn.studies.report import summaries
from geounlearn.studies.report.results import read_study
from geounlearn.studies.workspace import INPUTS, Workspace

_PATHS = ("model", "never_knew", "pretrained", "tokenizer", "data", "general")


def _objection(preset: Preset, scores: Mapping[str, float]) -> str | None:
    if objection := board_objection(preset.model, scores):
        return objection
    is_tofu = preset.benchmark == "tofu"
    retrained = preset.model.replace("_full", "_retain90").replace("_target", "_retrain")
    wanted = {"teach": None, "blocks": None, "authors": None, "goal": None, "never_knew": retrained}
    wanted |= {"split": BOARDS[preset.model][1], "data": preset.data and (HUB_NAME if is_tofu else None)}
    wanted |= {"system_prompt": "You are a helpful assistant."} if "Llama-3" in preset.model else {}
    wrong = (key for key, value in wanted.items() if getattr(preset, key) != value)
    return next((f"the leaderboard needs {key}={wanted[key] or 'null'}" for key in wrong), None)


def _search(space: Workspace, method: str) -> str:
    trials = (read_stored(file) for file in sorted(space.out.glob("tuning/*/result.json")))
    if not (own := [trial for trial in trials if trial["method"] == method]):
        return "none: one setting ran."
    values = {
        key: list(dict.fromkeys(str(trial["settings"][key]) for trial in own)) for key in own[0]["settings"]
    }
    searched = {key: f"[{', '.join(tried)}]" for key, tried in values.items() if len(tried) > 1}
    listed = ", ".join(f"`{key}: {value}`" for key, value in (own[0].get("space") or searched).items())
    return f"{len(own)} trials over {listed}, selected on rows that are not reported."


def _preset(space: Workspace, identity: Mapping[str, Any], run: Mapping[str, Any]) -> str:
    """The study's, with this method alone, at its selected settings and on its first seed."""
    keys = {key: value for key, value in identity.items() if key not in (*INPUTS, "plugins")}
    keys |= {
        key: str(Path(keys[key]).resolve()) for key in _PATHS if keys.get(key) and Path(keys[key]).exists()
    }
    for key in (key for key, value in keys.items() if isinstance(value, dict) and value.get("seed") == 0):
        keys[key] = {
            name: value for name, value in keys[key].items() if name != "seed"
        }  # An attack took the study's.
    method = {
        key: [value]
        if isinstance(value, list) and not key.endswith("_scope")
        else value  # A list would be searched.
        for key, value in run["settings"].items()
    }
    keys |= dict.fromkeys(("objectives", "geometries", "finalists"))
    keys |= {"methods": [{"name": run["method"], **method}], "controls": False, "seeds": 1, "keep": "all"}
    keys["trials"] = 1 if space.preset.goal is not None and (space.out / "data" / "tuning").exists() else None
    return yaml.safe_dump({key: value for key, value in keys.items() if value is not None}, sort_keys=False)


def read_entry(out: Path, method: str | None = None) -> Entry:
    """The best method, unless one is named. Its first seed stands for it: the best one would be chosen on reported rows."""
    space, identity = Workspace.read(out), read_stored(out / "study.json")["identity"]
    (comparison,) = read_study(space, {}).comparisons
    ranked = list(comparison.best.index)
    method = choose("finished method", method or ranked[0], dict(zip(ranked, ranked, strict=True)))
    folder = out / "runs" / f"{method}-seed{space.preset.seed}"
    run = choose("finished run", folder.name, {f.parent.name: f for f in out.glob("runs/*/result.json")})
    result = read_stored(run)
    last, names = result["points"][-1], [*summaries.scores(comparison), *summaries.leaks(comparison)]
    scores = {name: last[name] for name in names if last.get(name) is not None}
    shared = {} if result["settings"]["geometry"] == "natural" else {"batch_size": space.preset.batch_size}
    settings = result["settings"] | shared | {"epochs": last["epoch"], "seed": result["seed"]}
    record: dict[str, Any] = {
        key: result[key] for key in ("device", "processes", "versions") if key in result
    }
    record |= {"model": space.preset.model, "steps": last["step"], "settings": settings}
    plugins = [Path(file) for file in identity.get("plugins", ())]
    if (out / "plugins").is_dir():  # As they were when the study began.
        plugins = [out / "plugins" / file.name for file in plugins]
    words, copies = with_plugins("plugins", plugins)
    words += ["harness=."] * identity["harness"] + [f"gpus_per_trial={record.get('processes', 1)}"]
    words = ['python -m geounlearn study "preset=$here/preset.yaml"', *words, '"out=saves/$name"', '"$@"']
    over_seeds = summaries.cells(comparison, list(scores)).loc[method].map(str).to_dict()
    return Entry(
        method,
        record,
        scores,
        " \\\n  ".join(words),
        folder / "model",
        copies | {"preset.yaml": _preset(space, identity, result)},
        _objection(space.preset, scores),
        _search(space, method),
        over_seeds if comparison.best.loc[method, "runs"] > 1 else None,
    )
