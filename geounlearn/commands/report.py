import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from geounlearn.commands.base import CommandConfig, command
from geounlearn.config import Name, Names
from geounlearn.errors import InputError
from geounlearn.storage.folders import check_free, new_folder

if TYPE_CHECKING:
    from geounlearn.studies.report.results import Study

logger = logging.getLogger(__name__)


class ReportConfig(CommandConfig):
    runs: Name
    """A study's folder, or one with the harness's *_SUMMARY.json files at any depth."""
    forget_axis: str | None = None
    """Any metric or attack's score that the runs have. By default the study's, or the benchmark's usual one."""
    retain_axis: str | None = None
    better: dict[str, Literal["lower", "higher", "zero"]] = {}
    """Which way a fork's own metrics are better, as in {forget_mcqa_prob:lower}."""
    columns: Names = []
    """The metrics of the main table. By default the axes, the usual ones, and the cost."""
    target: Names = []
    """In a tree of results: the folder of the model before unlearning, or a [list], with * for any text."""
    never_knew: Names = []
    """The same for the retrained model. Both are needed only where the configs do not tell."""


@command(ReportConfig, "runs")
def report(config: ReportConfig) -> "Study":
    """Compare finished runs: those of a study, or any tree of open-unlearning's results.

    Example:
        geounlearn report runs=saves forget_axis=forget_quality retain_axis=model_utility out=report
    """
    check_free(config.out)
    if not (folder := Path(config.runs).expanduser()).is_dir():
        raise InputError(f"There is no folder {config.runs!r}; check the path.")

    from geounlearn.studies.cases.results import read_case
    from geounlearn.studies.report.results import Study, check_measured, read_harness_results, read_study
    from geounlearn.studies.workspace import Workspace

    axes = {axis: name for axis in ("forget", "retain") if (name := getattr(config, f"{axis}_axis"))}
    told = config.model_dump(include={"target", "never_knew"})
    if any(told.values()) and (folder / "study.json").is_file():
        raise InputError("A study knows its target and retrained models; leave out target and never_knew.")
    if (folder / "case.json").is_file():
        if axes:
            raise InputError("A case study has fixed axes; leave out forget_axis and retain_axis.")
        found: Study = read_case(folder)
    elif (folder / "study.json").is_file():
        found = read_study(Workspace.read(folder), axes, config.better)
    else:
        found = read_harness_results(folder, axes, config.better, told)
    measured = dict.fromkeys(name for one in found.comparisons for name in one.stored)
    check_measured([*config.better, *config.columns], [*measured, "epoch"])
    result = replace(found, out=new_folder(config.out, "report"), columns=config.columns)
    result.write()
    logger.info("%s\n\nWrote report.html, frontier.csv, table.tex and pareto.png in %s", result, result.out)
    return result
