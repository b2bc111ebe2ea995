import logging
import re
from pathlib import Path

from pydantic import Field, PositiveInt

from geounlearn.commands.base import CommandConfig, command
from geounlearn.config import Names
from geounlearn.errors import InputError
from geounlearn.storage.files import write_text
from geounlearn.storage.folders import check_free, new_folder

logger = logging.getLogger(__name__)


class SubmitConfig(CommandConfig):
    run: Names = Field(min_length=1)
    """A study's folder, or the output folder of the harness's train.py with any trainer; or a [list] of them, one for
    each of the leaderboard's models."""
    method: str | None = None
    """Which of a study's methods. By default the best."""
    name: str | None = None
    """What the submission calls the method. By default its name in the study, or its trainer's."""
    search: str | None = None
    """The settings that you tried, in your own words, for the README. A study knows its own."""
    processes: PositiveInt | None = None
    """On how many a stock trainer ran. The harness does not store it; by default it is worked out from the steps."""
    push_to_hub: str | None = None
    """USER/NAME: upload the model there, with its tokenizer and licence, and no log, row or score."""
    private: bool = True
    """Whether push_to_hub makes a private repository, and refuses one that is public."""


@command(SubmitConfig, "run")
def submit(config: SubmitConfig) -> Path:
    """Write the files of a submission to open-unlearning's leaderboard, from a study or from measured runs.

    Example:
        geounlearn submit run=results method=mine-none name=Mine out=community/methods/Mine
    """
    check_free(config.out)
    if config.name is not None and not re.fullmatch(r"[A-Za-z0-9][\w.-]*", config.name, re.ASCII):
        raise InputError(
            f"name={config.name} cannot name a folder and a task; use letters, digits and dashes."
        )
    runs = {Path(run).expanduser(): Path(run, "study.json").expanduser().is_file() for run in config.run}
    if config.method and not any(runs.values()):
        raise InputError("method= chooses among a study's methods, and run= names no study; use name=.")
    if config.push_to_hub and len(runs) > 1:
        raise InputError("A repository holds one model; give push_to_hub with one run.")

    from geounlearn.plugins import entries as of_harness
    from geounlearn.plugins.hub import push
    from geounlearn.plugins.submission import check_distinct, submission_files
    from geounlearn.studies import entries as of_study

    entries = [
        of_study.read_entry(run, config.method) if is_study else of_harness.read_entry(run, config.processes)
        for run, is_study in runs.items()
    ]
    check_distinct(entries)
    address = config.push_to_hub and push(entries[0].weights, config.push_to_hub, config.private)
    written = submission_files(config.name or entries[0].name, entries, config.search, address)
    folder = new_folder(config.out, "submit")
    for file, text in written.items():
        (folder / file).parent.mkdir(exist_ok=True)
        write_text(folder / file, text)
    (folder / "run.sh").chmod(0o755)
    logger.info("Wrote %s in %s, for %s.", ", ".join(written), folder, entries[0].name)
    for run, entry in zip(runs, entries, strict=True):
        if entry.objection:
            logger.warning("Warning: %s gets no row on the leaderboard: %s.", run, entry.objection)
    if address:
        logger.info("Uploaded the model to %s", address)
    if "leaderboard_row.html" in written:
        logger.info("Add the row to community/leaderboard.md%s.", ", and upload the model" * (not address))
    return folder
