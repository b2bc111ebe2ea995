"""Reading a YAML preset under the user's overrides, and refusing what does not fit its schema."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ConfigDict, ValidationError
from yaml import YAMLError

from geounlearn.errors import InputError, choose, first_line, unknown
from geounlearn.plugins.discovery import CONFIGS

T = TypeVar("T", bound=BaseModel)
_GO_WITH_THE_MODEL = {"tokenizer", "never_knew", "pretrained", "unlearned"}


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def _read(name: str | Path, within: tuple[Path, ...] = ()) -> Any:
    """A preset over the one that it `extends`."""
    path = Path(name).expanduser()
    if path.suffix not in (".yaml", ".yml"):
        path = choose(
            "preset", str(name), {file.stem: file for file in sorted(CONFIGS.glob("preset/*.yaml"))}
        )
    if path in within:
        raise InputError(f"The preset {name} extends itself; remove that line.")
    config = OmegaConf.load(path)
    if not isinstance(config, DictConfig):
        raise InputError(f"The preset {name} is a list; write it as keys with values.")
    parent = config.pop("extends", None)
    return OmegaConf.merge(_read(parent, (*within, path)), config) if parent else config


def read_preset(name: str | Path, overrides: Mapping[str, Any]) -> Any:
    """`name` is a shipped preset or a YAML file. Keys of `overrides` may be dotted."""
    try:
        config = _read(name)
        if overrides.get("model", config.get("model")) != config.get("model"):
            config.merge_with(dict.fromkeys(_GO_WITH_THE_MODEL & set(config)))
        for key, value in overrides.items():
            OmegaConf.update(config, key, str(value) if isinstance(value, Path) else value)
    except InputError:
        raise
    except (OSError, ValueError, YAMLError, OmegaConfBaseException) as error:
        raise InputError(
            f"Cannot read the preset {name} ({first_line(error)}); check the file and the keys."
        ) from error
    return OmegaConf.to_container(config)


def validated(kind: type[T], values: Mapping[str, Any]) -> T:
    """A mistyped key is reported before the missing one that it was meant to be."""
    try:
        return kind(**values)
    except ValidationError as error:
        problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        path: list[str] = []
        section: Any = kind
        for part in map(str, problem["loc"]):  # It goes on past the key, into list items and union members.
            if not (fields := getattr(section, "model_fields", None)):
                break
            if part not in fields:
                raise unknown(
                    "key", ".".join([*path, part]), [".".join([*path, f]) for f in fields]
                ) from error
            path.append(part)
            section = (get_args(hint := fields[part].annotation) or [hint])[0]
        raise InputError(f"Cannot use {'.'.join(path)}: {problem['msg'].lower()}.") from error
