import gc
import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import PositiveFloat, PositiveInt

from geounlearn.commands.base import command
from geounlearn.commands.checking import EvidenceConfig
from geounlearn.commands.methods import with_other_methods
from geounlearn.commands.training import TrainingConfig, TrainingRun
from geounlearn.config import Name, Rows
from geounlearn.data.anonymiser.settings import TAGGER
from geounlearn.data.tables import read_table
from geounlearn.declarations import Key, declared
from geounlearn.distributed.settings import ParallelConfig
from geounlearn.errors import InputError
from geounlearn.eval_ext.privacy import model_folder
from geounlearn.extensions import check_distinct
from geounlearn.rows import Row, check_disjoint, read_rows
from geounlearn.storage.drawn import write_drawn
from geounlearn.storage.runs import check_free_or_unfinished
from geounlearn.trainer_ext.settings import MethodSettings
from geounlearn.training.settings import Schedule

if TYPE_CHECKING:
    from geounlearn.training.loop import Trained

logger = logging.getLogger(__name__)


class UnlearnConfig(MethodSettings, EvidenceConfig, TrainingConfig, extra="allow"):
    forget: Rows
    """Each with `question` and `answer`, or with `text`. For dpo also `alternate`, the answer to prefer."""
    retain: Rows = None
    """Rows of the same kind that the model is to keep. By default the model writes some."""
    tagger: Name = TAGGER
    """Without `retain`: the entity tagger that finds the names in the forget rows."""
    method: Literal["gu"] = "gu"
    """Or subject, rome or whp, which have keys of their own: see `unlearn method=rome --help`."""
    lr: PositiveFloat | None = None
    """A constant learning rate. By default 1e-5; activation measures its own, and natural has none."""
    epochs: PositiveInt = 10
    """Under natural a limit, by default 30."""
    batch_size: PositiveInt | None = 8
    """Forget rows per optimiser step, over all processes. Under natural by default up to 128."""

    @classmethod
    def more_keys(cls, plugins: list[str]) -> dict[str, list[Key]]:
        found = {
            "geometry": {"none": [], **declared("GEOMETRIES", plugins)},
            "objective": declared("OBJECTIVES", plugins),
        }
        return {f"{kind}={name}": keys for kind, methods in found.items() for name, keys in methods.items()}


def _draw_retain(config: UnlearnConfig, run: TrainingRun, forget: list[Row]) -> list[Row]:
    """And give them to the run."""
    from geounlearn.models import context_length
    from geounlearn.subjects.keeping import draw_retain
    from geounlearn.subjects.writing import Writer

    writer = Writer(run.model, run.template)
    rows = run.processes.first(lambda: draw_retain(writer, forget, config.tagger, config.seed))
    if not rows:
        raise InputError("The model wrote no retain rows that can be used; give retain=FILE.")
    if run.processes.is_first:
        logger.info("No retain rows were given, so the model wrote %d", len(rows))
    run.examples[1] = run.template.examples(rows, context_length(run.model))
    return rows


@with_other_methods
@command(UnlearnConfig, "model", "forget", "retain")
def unlearn(config: UnlearnConfig) -> "Trained":
    """Make a model forget some rows while it keeps others, and save it.

    Example:
        geounlearn unlearn model=finetuned forget=forget.jsonl retain=retain.jsonl pretrained=base out=unlearned

    It measures the model before and after, and fails with status 3 if the rows are not forgotten.
    For what it learnt in pretraining, give a name in place of rows: see `unlearn method=subject --help`.
    """
    check_free_or_unfinished(config.out)
    records = read_table(config.forget, "forget")
    forget = [Row.of(record) for record in records]
    retain = [] if config.retain is None else read_rows(config.retain, "retain")
    check_disjoint(forget, retain)
    general = config.general_rows()

    from geounlearn.eval_ext.audit.answering import keywords_given
    from geounlearn.models import load_config
    from geounlearn.trainer_ext.evidence import Evidence
    from geounlearn.trainer_ext.method import Method, default_geometry
    from geounlearn.trainer_ext.trainer import unlearner
    from geounlearn.training.lora import adapted_layers

    own = UnlearnConfig.model_fields.keys() - {*MethodSettings.model_fields, *Schedule.model_fields}
    keys = {key: value for key, value in config.given().items() if key not in own}
    is_loaded = not isinstance(config.model, str | Path)
    has_adapters = config.lora_rank or (is_loaded and adapted_layers(config.model))
    keys["geometry"] = config.geometry or default_geometry(keys | {"lora_rank": has_adapters or None})
    method, schedule = Method.with_schedule(keys)
    for settings in (method.kind.Settings, method.loss.forget.Settings):
        check_distinct("This method", settings, own)
    if not config.geometry and not method.kind.ends_itself:
        logger.info(
            "These keys choose geometry=%s, which does not end by itself; see stop_at", keys["geometry"]
        )
    if pretrained := keys.get("pretrained"):
        load_config(str(pretrained))
    alternates = [
        Row.of(record, answer="alternate") for record in records if method.loss.forget.needs_alternates
    ]
    run = TrainingRun(config, schedule, forget, retain, alternates)
    geometry = method.kind(run.model, method.geometry)  # It checks the scopes before a folder is made.
    drawn = _draw_retain(config, run, forget) if method.needs_retain_rows and not retain else []
    if schedule.lr is None and geometry.pace is None and not geometry.ends_itself:
        run.schedule = Schedule.of(schedule, lr=geometry.default_rate())
    given = method.flat() | dict(ParallelConfig.of(config)) | {"tokenizer": run.template.tokenizer}
    trainer = partial(unlearner, run.model, run.examples, run.schedule, bf16=run.bf16, **given)
    ask = partial(keywords_given, examples=run.examples[0], template=run.template, processes=run.processes)
    sets = (run.examples[0], run.examples[1], general)
    evidence = Evidence(run.model, run.template, run.processes, *sets, method.stopping.stop_at, ask)
    device = run.model.device
    result = run.finish("unlearn", f"{method.loss.objective}, {keys['geometry']}", method.flat(), trainer)
    if drawn and run.processes.is_first and not model_folder(result.out.resolve().parent):
        logger.info("Saved the retain rows in %s", write_drawn(result.out, retain=drawn))
    if (
        result.model.device != device
    ):  # A sharded run ended on the CPU. Without its trainer there is room again.
        gc.collect()
        result.model.to(device)
    return config.checked(result, evidence.conclude(result.model, result.log), run.processes.is_first)
