"""The attacks that a preset names. Each gives columns of `frontier.csv`."""

from collections.abc import Mapping, Sequence
from typing import Any

from geounlearn.data.tables import Record
from geounlearn.eval_ext.attacks import ATTACKS
from geounlearn.eval_ext.attacks.base import Attack, AttackData
from geounlearn.studies.preset import Preset


def make_attacks(preset: Preset, records: Mapping[str, Sequence[Record]], **models: Any) -> list[Attack]:
    data = AttackData(records, preset.seed, preset.scored_rows, **models)
    attacks = []
    for name in preset.attacks:
        settings = getattr(preset, ATTACKS[name].section or name)
        if "seed" in type(settings).model_fields.keys() - settings.model_fields_set:
            settings = settings.model_copy(update={"seed": preset.seed})
        attacks.append(ATTACKS[name](name, settings, data))
    return attacks
