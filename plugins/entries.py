"""A run of the harness's `train.py`, with any trainer, as an entry of a submission."""

import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from geounlearn.config import listed
from geounlearn.errors import InputError
from geounlearn.plugins.roles import setting
from geounlearn.plugins.submission import BOARDS, COLUMNS, Entry, board_objection, with_plugins
from geounlearn.plugins.trees import read_file, recorded_words, scores_in, split_of, well_formed

_MODEL = "model.model_args.pretrained_model_name_or_path"
_PLUGINS = "trainer.method_args.plugins"
_LOCAL_KEYS = ("task_name", "paths.output_dir", "paths.root_dir", _PLUGINS)
_ARGS = (
    "learning_rate",
    "num_train_epochs",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "seed",
)


def _data_objections(trained: Any, evaluated: Any, table: str, group: str) -> Iterator[str]:
    """What the data configs resolve to, whichever override set it."""
    if table == "MUSE":
        source = {"path": f"muse-bench/MUSE-{group}"}
        roles = {"forget": source | {"split": "forget"}, "retain": source | {"split": "retain1"}}
        wanted = {"eval.muse.data_split": group}
    else:
        source = {"path": "locuslab/TOFU", "split": "train"}
        roles = {"forget": source | {"name": "forget10"}, "retain": source | {"name": "retain90"}}
        wanted = {"eval.tofu.forget_split": "forget10", "eval.tofu.question_key": "question"}
    for role, keys in roles.items():
        for name in setting(trained, f"data.{role}") or [role]:
            wanted |= {f"data.{role}.{name}.args.hf_args.{key}": value for key, value in keys.items()}
    for key, value in wanted.items():
        found = setting(trained if key.startswith("data") else evaluated, key)
        if found != value and (found is not None or not key.endswith("question_key")):
            yield f"it has {key}={found} and the leaderboard needs {value}"
    if not setting(evaluated, f"eval.{table[:4].lower()}.retain_logs_path"):
        yield "it was scored without the retain model's results, which retain_logs_path names"


def _processes(state: Mapping[str, Any], config: Any) -> int:
    """The harness stores no count. It is the least at which the rows make as many steps in an epoch as there were."""
    speed = next((entry for entry in state.get("log_history", ()) if "train_runtime" in entry), None)
    if speed is None or (setting(config, "trainer.args.max_steps") or -1) > 0:
        return 1
    epochs, args = setting(config, "trainer.args.num_train_epochs"), config.trainer.args
    rows = round(speed["train_samples_per_second"] * speed["train_runtime"] / epochs)
    batch, accumulation = args.per_device_train_batch_size, args.gradient_accumulation_steps

    def misfit(count: int) -> float:
        steps = math.ceil(rows / (batch * count)) / accumulation
        # Releases of transformers round it either way.
        return min(
            abs(epochs * max(whole(steps), 1) - state["max_steps"]) for whole in (math.floor, math.ceil)
        )

    return min(range(1, 65), key=misfit)


def _stock_record(run: Path, config: Any) -> dict[str, Any]:
    """What our own trainers leave in `run.json`."""
    if not (state := read_file(run / "trainer_state.json")):
        raise InputError(f"{run} has no trainer_state.json, so it did not finish; run it to its end.")
    settings = {"trainer": config.trainer.handler}
    for key in config.trainer.get("method_args") or ():
        settings[key] = setting(config, f"trainer.method_args.{key}")
    settings |= {key: setting(config, f"trainer.args.{key}") for key in _ARGS}
    record = {"model": setting(config, _MODEL), "steps": state["global_step"], "settings": settings}
    return record | {"processes": _processes(state, config)}


def _command(start: str, folder: Path, replaced: Sequence[str], more: Sequence[str]) -> str:
    """With the words that Hydra stored in `folder`, but for the keys that are `replaced`."""
    words = [word for word in recorded_words(folder) if word.lstrip("+").partition("=")[0] not in replaced]
    return " \\\n  ".join([f"{start} {shlex.quote(words[0])}", *map(shlex.quote, words[1:]), *more])


def _script(run: Path, evals: Path, record: Mapping[str, Any], more: list[str]) -> str:
    launch, processes = "python", int(record.get("processes", 1))
    task = '"${name}_"' + re.sub(
        r"[^A-Za-z0-9]", "", "".join(BOARDS.get(record["model"], Path(record["model"]).name))
    )
    if geometry := record["settings"].get("geometry"):  # The default may have changed.
        more = [*more, shlex.quote(f"++trainer.method_args.geometry={geometry}")]
    more = [*more, f"task_name={task}"]
    if processes > 1 and "parallel" in record:  # They multiply the batch size.
        launch += f" -m torch.distributed.run --standalone --nproc-per-node={processes}"
        more.append(shlex.quote(f"trainer.method_args.parallel={record['parallel']}"))
    elif processes > 1:
        launch = f"accelerate launch --config_file configs/accelerate/default_config.yaml --num_processes={processes}"
    commands = [_command(f"{launch} src/train.py", run, _LOCAL_KEYS, [*more, '"$@"'])]
    if (evals / ".hydra").is_dir():
        places = [
            f"task_name={task}",
            f"{_MODEL}=saves/unlearn/{task}",
            f"paths.output_dir=saves/unlearn/{task}/evals",
        ]
        commands.append(_command("python src/eval.py", evals, [*_LOCAL_KEYS, _MODEL], places))
    return "\n".join(commands)


def _final_summary(run: Path, steps: int) -> Path:
    """The trainer's own evaluation, or that of eval.py in `evals/`, as the harness's scripts make it."""
    folders = (run / "evals", run / f"checkpoint-{steps}" / "evals")
    found = (
        file
        for prefix in (*COLUMNS, "*")
        for folder in folders
        for file in folder.glob(f"{prefix}_SUMMARY.json")
    )
    if (summary := next(found, None)) is None:
        raise InputError(
            f"{run} has no scores for the final model; run it again with trainer.args.do_eval=true."
        )
    return summary


def _entry(run: Path, processes: int | None) -> Entry:
    config = OmegaConf.create(read_file(run / ".hydra" / "config.yaml"))
    if not config or config.get("mode", "unlearn") != "unlearn":
        raise InputError(
            f"{run} is no study and no unlearning run of the harness; give its saves/unlearn/TASK folder."
        )
    record = read_file(run / "run.json") or _stock_record(run, config)
    record |= {"processes": processes} if processes else {}
    model, settings = record["model"], record["settings"]
    scores = scores_in(summary := _final_summary(run, record["steps"]))
    evaluated = OmegaConf.create(read_file(summary.parent / ".hydra" / "config.yaml")) or config
    objection = board_objection(model if record.get("revision", True) else f"a local copy of {model}", scores)
    if not objection:
        table, group = BOARDS[model]
        objection = next(_data_objections(config, evaluated, table, group), None)
        if not objection and table != "MUSE" and (scored := split_of(summary, run)) != group:
            objection = f"it was scored on {scored}, not on all of {group}"
    cwd = read_file(run / ".hydra" / "hydra.yaml").get("hydra", {}).get("runtime", {}).get("cwd", ".")
    named = setting(config, _PLUGINS) or []
    plugins = [Path(cwd, file) for file in (list(named) if OmegaConf.is_list(named) else listed(named))]
    words, copies = with_plugins(f"++{_PLUGINS}", plugins)
    ours = "ActivationGU" if settings.get("geometry") in ("natural", "activation") else "GeometricUnlearning"
    name = ours if "geometry" in settings else settings.get("trainer") or config.trainer.handler
    return Entry(name, record, scores, _script(run, summary.parent, record, words), run, copies, objection)


def read_entry(run: Path, processes: int | None = None) -> Entry:
    with well_formed(run):
        return _entry(run, processes)
