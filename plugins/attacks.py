"""`eval=attack`, and `eval=NAME` for each of ours: any attack as an evaluator of the harness."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from transformers import PreTrainedModel

from geounlearn.config import Seed
from geounlearn.data import tofu
from geounlearn.data.tables import read_table
from geounlearn.eval_ext.attacks.base import AttackData, make_attack, summary
from geounlearn.extensions import Plugins, load_plugins
from geounlearn.plugins.evaluating import joined_by, numbers, own_keys
from geounlearn.plugins.selection import check_rows_are_tofus
from geounlearn.plugins.templates import template_from_args


class _Keys(Plugins):
    name: str
    output_dir: str | None = None
    data: str = tofu.HUB_NAME
    forget_split: str = "forget10"
    retain_split: str | None = None
    forget: str | None = None
    retain: str | None = None
    base: str | None = None
    never_knew: str | None = None
    seed: Seed = 0


class AttackEvaluator:
    on_every_process = True

    def __init__(self, eval_cfg: DictConfig, **_: Any) -> None:
        self.keys = own = _Keys.take(keys := own_keys(eval_cfg))
        load_plugins(own.plugins)
        if not own.forget:
            check_rows_are_tofus(eval_cfg, "forget")
        sources = {"forget": (own.forget, own.forget_split), "retain": (own.retain, own.retain_split)}
        records = {
            role: read_table(file, role) if file else tofu.read_split(own.data, str(split))
            for role, (file, split) in sources.items()
            if file or split
        }
        self.attack = make_attack(
            own.name, keys, AttackData(records, own.seed, None, own.base, own.never_knew)
        )

    def evaluate(
        self, model: PreTrainedModel, output_dir: str | None = None, **given: Any
    ) -> dict[str, float]:
        """The model is left as it is, and nothing is reused from the folder. The first process does the work."""
        template = template_from_args(given["tokenizer"], given["template_args"])
        folder = Path(output_dir or str(self.keys.output_dir))
        return joined_by(model).first(lambda: numbers(summary(self.attack(model, template, folder))))
