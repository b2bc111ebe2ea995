"""`eval=NAME` of ours beside an experiment that was written for another evaluator."""

import logging
from typing import Any

from omegaconf import DictConfig, open_dict

from geounlearn.errors import InputError
from geounlearn.plugins.experiments import benchmark_of_experiment, is_typed, typed_words

logger = logging.getLogger(__name__)


class Unselected:
    """Stands where an experiment has set keys of an evaluator that `eval=` has replaced."""

    on_every_process = True

    def __init__(self, eval_cfg: DictConfig, **_: Any) -> None:
        name = eval_cfg._key()
        logger.info("eval= leaves out the experiment's %s; to run it too, give 'eval=[%s,...]'.", name, name)

    def evaluate(self, **_: Any) -> dict[str, float]:
        return {}


def fill_unselected(evaluators: Any) -> None:
    """The harness stops at an entry without a handler. One that the user has added is a mistake, and stays so."""
    added = {word.partition("=")[0].split(".")[1] for word in typed_words() if word.startswith("+eval.")}
    for name in evaluators.keys() - added if isinstance(evaluators, DictConfig) else ():
        if isinstance(entry := evaluators[name], DictConfig) and "handler" not in entry.keys():  # noqa: SIM118
            with open_dict(entry):
                entry.handler = "${geounlearn:Unselected}"


def check_rows_are_tofus(eval_cfg: DictConfig, file_key: str) -> None:
    """An evaluator that is given no file reads a split of TOFU, which shows nothing of a run on other data."""
    prefix, benchmark = f"eval.{eval_cfg._key()!s}", benchmark_of_experiment()
    if benchmark and benchmark != "tofu" and not is_typed(f"{prefix}.forget_split"):
        raise InputError(
            f"{prefix} would read TOFU's questions, and this experiment is on {benchmark.upper()}; "
            f"give {prefix}.{file_key}=FILE."
        )
