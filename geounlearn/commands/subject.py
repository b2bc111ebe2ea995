import logging
from typing import TYPE_CHECKING

from pydantic import PositiveInt

from geounlearn.commands.base import SavingConfig, command
from geounlearn.commands.checking import EvidenceConfig
from geounlearn.config import Model, Name, Rows, listed
from geounlearn.data.anonymiser.settings import TAGGER
from geounlearn.data.anonymiser.words import words
from geounlearn.distributed.settings import check_one_process
from geounlearn.errors import InputError, choose
from geounlearn.eval_ext.privacy import check_outside_models
from geounlearn.rows import check_disjoint, read_rows
from geounlearn.storage.drawn import write_drawn
from geounlearn.storage.folders import check_free, new_folder

if TYPE_CHECKING:
    from geounlearn.training.loop import Trained

logger = logging.getLogger(__name__)


def _cleaned(key: str, names: str | list[str]) -> list[str]:
    if blank := [name for name in listed(names) if not words(name)]:
        raise InputError(f"{key} holds {blank[0]!r}, which has no letter; give a name.")
    return list(dict.fromkeys(" ".join(name.split()) for name in listed(names)))


class SubjectConfig(EvidenceConfig, SavingConfig):
    subject: str | list[str]
    """The name to forget, or a [list] of several."""
    aliases: str | list[str] | dict[str, str | list[str]] | None = None
    """Its other names. For several subjects: {name:[aliases],...}."""
    forget: Rows = None
    """Rows about the subject, to which it adds its own. Each must name the subject."""
    retain: Rows = None
    """Rows to keep, to which it adds its own."""
    draw: bool = True
    """With false it writes no rows, and takes `forget` and `retain` as they are."""
    instruction_model: Model = None
    """A chat model that writes the rows, in place of a base model."""
    tagger: Name = TAGGER
    """The entity tagger that finds the subject's kind and its neighbours."""
    rounds: PositiveInt = 8
    """The most times that the model is trained and then asked."""

    def names(self) -> dict[str, list[str]]:
        """Each subject with its aliases."""
        names: dict[str, list[str]] = {name: [] for name in _cleaned("subject", self.subject)}
        if not names:
            raise InputError("subject is empty; give a name.")
        if self.aliases and not isinstance(self.aliases, dict) and len(names) > 1:
            raise InputError(
                "There are several subjects; say whose the aliases are, as in aliases={name:[alias]}."
            )
        given = self.aliases if isinstance(self.aliases, dict) else {next(iter(names)): self.aliases or []}
        for name, aliases in given.items():
            choose("subject", name, names).extend(_cleaned("aliases", aliases))
        return names


@command(SubjectConfig, "model", "forget", "retain")
def subject(config: SubjectConfig) -> "Trained":
    """Forget a subject that the model learnt in pretraining, from its name, and save the model.

    Example:
        geounlearn unlearn model=MODEL subject="William Shakespeare" out=unlearned

    The rows that it writes are saved beside the model, in unlearned.rows.
    """
    check_one_process("subject=")
    check_free(config.out)
    check_outside_models(config.out)
    names = config.names()
    forget, retain = (
        [] if (rows := getattr(config, key)) is None else read_rows(rows, key) for key in ("forget", "retain")
    )
    if not config.draw and not (forget and retain):
        raise InputError("draw=false takes the rows as they are; give both forget= and retain=.")
    check_disjoint(forget, retain)
    general = config.general_rows()

    from geounlearn.models import check_unquantised, load_model, load_tokenizer
    from geounlearn.prompts import Template
    from geounlearn.subjects.drawing import check_named, draw, identify
    from geounlearn.subjects.forgetting import Forgetting
    from geounlearn.subjects.writing import Writer
    from geounlearn.training.loop import save_without_trainer
    from geounlearn.training.precision import computes_in_bf16, training_dtype

    template, other = config.prompts(), config.instruction_model
    instructed = None if other is None else Template.named(load_tokenizer(other))
    check_unquantised(config.model)
    own = Writer(load_model(config.model, training_dtype(computes_in_bf16(config.model))), template)
    subjects = identify(own, names, config.tagger, config.seed)
    check_named(forget, retain, subjects)
    if config.draw:
        logger.info("Drawing out what the model knows")
        drawn = draw(
            Writer(load_model(other), instructed) if instructed else own, subjects, forget, config.tagger
        )
        forget += filter(own.takes, drawn.forget)
        retain += filter(own.takes, drawn.retain)
    forgetting = Forgetting(own, subjects, forget, retain, general)
    folder = new_folder(config.out, "unlearn")
    if config.draw:
        where = write_drawn(folder, forget=forget, retain=retain)
        logger.info("Saved %d forget and %d retain rows in %s", len(forget), len(retain), where)
    log = forgetting.run(config.rounds, config.seed, config.save_dtype == "input")
    used = config.model_dump(include={"template", "template_options", "draw", "rounds", "seed"})
    settings = {"method": "subject", "subjects": len(subjects), **used}
    result = save_without_trainer(own.model, template.tokenizer, settings, log, folder, config.save_dtype)
    logger.info("Saved the model in %s after %d steps", folder, len(log))
    return config.checked(result, forgetting.evidence())
