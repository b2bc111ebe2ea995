import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field, PositiveFloat

from geounlearn.commands.base import CommandConfig, command, keys_of
from geounlearn.commands.submit import submit
from geounlearn.commands.unlearn import unlearn
from geounlearn.config import Model, Name, Names
from geounlearn.declarations import Key, declared, dotted
from geounlearn.errors import InputError, choose
from geounlearn.training.settings import Schedule, Tracking

if TYPE_CHECKING:
    from geounlearn.studies.cases.runner import CaseRunner
    from geounlearn.studies.needs import Needs
    from geounlearn.studies.report.results import Study

logger = logging.getLogger(__name__)


class StudyConfig(Tracking, CommandConfig, extra="allow"):
    preset: Name = "quick"
    """quick, tofu_small, tofu_harness, tofu_tuning, tofu_135m, books_135m, tofu_1b, tofu_3b, tofu_8b, muse_news, muse_books,
    wmdp_cyber, another of docs/studies.md, or a YAML file of your own. The AnonAct paper's case studies
    (docs/cases.md) are whp, rome and tofu_audit, and at the paper's size whp_7b, rome_xl and tofu_phi."""
    model: Model = None
    """A hub name, a folder, or a loaded model, which is left as it is. By default the preset's."""
    tokenizer: Model = None
    data: Name | None = None
    """TOFU, as a hub name or a folder; for whp a folder of text; for rome CounterFact records. By default the preset's."""
    system_prompt: str | None = None
    harness: Name | None = None
    """An open-unlearning checkout, whose train.py then does the training. A method may name any of its trainers."""
    workers: int | None = Field(default=None, ge=1, le=256)
    """Trials at once on this machine. By default as many as there are GPUs for."""
    gpus_per_trial: int | None = Field(default=None, ge=1, le=64)
    """By default the fewest on which each method fits."""
    memory_gb: PositiveFloat | None = None
    """Of one GPU, for that choice and for dry_run. By default this machine's, or else 80."""
    launcher: Names = []
    """A Hydra launcher and its settings, to run each trial as a job: [submitit_slurm,'gpus_per_node=1']."""
    dry_run: bool = False
    """Give the GPU-hours, memory and disk that the study needs, and run nothing."""
    submit: str | None = None
    """A method, or best: also write its leaderboard submission, in submission-METHOD/."""
    out: str | Path | None = None
    """A new or empty folder, or that of an interrupted study with the same settings, which resumes."""

    @classmethod
    def more_keys(cls, plugins: list[str]) -> dict[str, list[Key]]:
        from geounlearn.studies.preset import Preset

        own = [key for key in keys_of(Preset) if key.name not in cls.model_fields]
        attacks = declared("ATTACKS", plugins).items()
        sections = {
            f"attacks={name}": dotted({"anonact": "audit"}.get(name, name), keys) for name, keys in attacks
        }
        return {"Keys of a preset, whose own values replace these defaults (docs/studies.md)": own} | sections


@command(StudyConfig, "preset")
def study(config: StudyConfig) -> "Study | Needs | CaseRunner":
    """Fine-tune a model, unlearn with each method of a preset, and draw the Pareto frontier.

    Example:
        geounlearn study preset=tofu_small data=DIR objectives=[wga] teach.epochs=20 out=results
    """
    from geounlearn.plugins.checkout import Checkout
    from geounlearn.studies.preset_files import load_preset

    loaded: Any = None if isinstance(config.model, str | Path) else config.model
    given = config.given()
    overrides = {
        key: given[key] for key in ("model", "data", "system_prompt", "seed", "plugins") if key in given
    }
    if loaded is not None:
        overrides["model"] = loaded.name_or_path or type(loaded).__name__
    preset = load_preset(config.preset, (config.model_extra or {}) | overrides)
    names_trainer = any("trainer" in method for method in getattr(preset, "methods", ()))
    in_harness = config.harness or (names_trainer and os.environ.get("OPEN_UNLEARNING_HOME"))
    checkout = Checkout.find(config.harness) if in_harness else None

    from geounlearn.studies.case_presets import Case
    from geounlearn.studies.cases.run import make_case_runner, run_case
    from geounlearn.studies.needs import Needs
    from geounlearn.studies.plan import make_plan
    from geounlearn.studies.report.results import read_study
    from geounlearn.studies.run.execution import Execution
    from geounlearn.studies.run.study import run_study
    from geounlearn.studies.run.workers import Workers
    from geounlearn.studies.workspace import check_resumable, open_workspace

    check_resumable(config.out, preset)
    if isinstance(preset, Case):
        for key in config.given().keys() & {
            "harness",
            "workers",
            "gpus_per_trial",
            "launcher",
            "submit",
            "report_to",
        }:
            if getattr(config, key):
                raise InputError(f"A case study is one run in this process; leave out {key}.")
        logger.info("%s", runner := make_case_runner(preset, loaded, config.tokenizer))
        if config.dry_run:
            return runner
        case = run_case(runner, config.out, unlearn)
        logger.info("\n%s\n\nWrote case.csv, case.png and audit/report.html in %s", case, case.out)
        return case
    workers = Workers(config.workers, config.launcher)
    Schedule.of(preset).split(config.gpus_per_trial or 1)
    plan = make_plan(preset, loaded, config.tokenizer, checkout, config.dry_run)
    if config.submit:
        choose("method to submit", config.submit, dict.fromkeys(["best", *plan.searches]))
    on_cluster = any("slurm" in name for name in config.launcher[:1])
    needs = Needs(plan, checkout is not None, config.gpus_per_trial, config.memory_gb, on_cluster, config.out)
    if config.dry_run:
        logger.info("%s", needs)
        return needs
    execution = Execution(
        str(checkout.home) if checkout else None, plan.survey, config.report_to, needs.gpus()
    )
    workers = replace(workers, execution=execution)
    with open_workspace(config.out, preset, plan.inputs(hosted=checkout is not None)) as space:
        plan.write_inputs(space.out)
        failed = run_study(space, plan.searches, workers)
        result = replace(read_study(space, {}), failed=failed)
        result.write()
    logger.info("\n%s\n\nWrote report.html, frontier.csv, table.tex and pareto.png in %s", result, result.out)
    if config.submit:
        method = result.comparisons[0].best.index[0] if config.submit == "best" else config.submit
        if not (folder := result.out / f"submission-{method}").exists():
            submit(result.out, method=method, out=folder)
    return result
