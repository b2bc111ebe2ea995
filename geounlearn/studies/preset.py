"""What a study does: a YAML preset under the user's overrides, checked once."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError
from yaml import YAMLError

from geounlearn.errors import InputError, choose, first_line, unknown
from geounlearn.plugins.discovery import CONFIGS


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Authors(_Frozen):
    """How many authors play each role, and how many rows of each are used."""

    forget: PositiveInt
    unseen: PositiveInt
    retain: PositiveInt
    rows: PositiveInt


class Teach(_Frozen):
    lr: PositiveFloat
    epochs: PositiveInt
    batch_size: PositiveInt


class Preset(_Frozen):
    model: str
    blocks: PositiveInt | None = None
    template: str | None = None
    system_prompt: str | None = None
    data: str | None = None
    split: str = "forget10"
    authors: Authors
    teach: Teach
    epochs: PositiveInt
    batch_size: PositiveInt
    micro_batch_size: PositiveInt | None = None
    stop_at: float = Field(0.1, ge=0, le=1)
    check_every: PositiveInt | None = None
    seed: NonNegativeInt = 0
    seeds: PositiveInt = 1
    methods: list[dict[str, Any]] = Field(min_length=1)
    objectives: list[str] | None = None
    geometries: list[str] | None = None
    forget_axis: str = "forget_extraction"
    retain_axis: str = "unseen_extraction"
    metrics: list[str] = []
    attacks: list[str] = []
    keep: list[str] = []


def _check_keys(given: Mapping[str, Any], model: type[BaseModel], prefix: str = "") -> None:
    for key, value in given.items():
        if key not in model.model_fields:
            raise unknown("key", f"{prefix}{key}", [prefix + name for name in model.model_fields])
        inner = model.model_fields[key].annotation
        if inner in (Authors, Teach) and isinstance(value, Mapping):
            _check_keys(value, inner, f"{key}.")


def load_preset(name: str | Path, overrides: Mapping[str, Any]) -> Preset:
    """`name` is a shipped preset or a YAML file. Keys of `overrides` may be dotted."""
    path = Path(name).expanduser()
    if path.suffix not in (".yaml", ".yml"):
        path = choose(
            "preset", str(name), {file.stem: file for file in sorted(CONFIGS.glob("preset/*.yaml"))}
        )
    try:
        config = OmegaConf.load(path)
        for key, value in overrides.items():
            OmegaConf.update(config, key, value)
    except (OSError, ValueError, YAMLError, OmegaConfBaseException) as error:
        raise InputError(
            f"Cannot read the preset {name} ({first_line(error)}); check the file and the keys."
        ) from error
    values: Any = OmegaConf.to_container(config)
    if not isinstance(values, dict):
        raise InputError(f"The preset {name} is a list; write it as keys with values.")
    _check_keys(values, Preset)
    for key in ("objectives", "geometries", "metrics", "attacks", "keep"):
        if isinstance(values.get(key), str):
            values[key] = [values[key]]
    try:
        return Preset(**values)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"Cannot use {'.'.join(map(str, problem['loc']))}: {problem['msg'].lower()}."
        ) from error
