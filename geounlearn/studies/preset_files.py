"""Reading a YAML preset under the user's overrides, and validating it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import MarkedYAMLError, YAMLError

from geounlearn.data.tofu import retain_split
from geounlearn.errors import InputError, choose, first_line, unknown
from geounlearn.eval_ext.attacks import ATTACKS
from geounlearn.eval_ext.benchmarks.custom import METRICS, custom_settings
from geounlearn.extensions import load_plugins, sections
from geounlearn.plugins.discovery import CONFIGS
from geounlearn.studies.case_presets import CASES
from geounlearn.studies.preset import Preset

_GO_WITH_THE_MODEL = {"tokenizer", "never_knew", "pretrained", "unlearned"}


def _read(name: str | Path, within: tuple[Path, ...] = ()) -> Any:
    """A preset over the one that it `extends`."""
    path = Path(name).expanduser()
    if path.suffix.lower() not in (".yaml", ".yml"):
        path = choose(
            "preset", str(name), {file.stem: file for file in sorted(CONFIGS.glob("preset/*.yaml"))}
        )
    if path in within:
        raise InputError(f"The preset {name} extends itself; remove that line.")
    try:
        config = OmegaConf.load(path)
    except MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"Cannot read the preset {name}{place} ({error.problem}); mend its YAML.") from error
    if not isinstance(config, DictConfig):
        raise InputError(f"The preset {name} is a list; write it as keys with values.")
    parent = config.pop("extends", None)
    return _with_more_methods(OmegaConf.merge(_read(parent, (*within, path)), config) if parent else config)


def _with_more_methods(config: Any) -> Any:
    """`methods` replaces the list of the preset that is extended, and `more_methods` adds to it."""
    if more := config.pop("more_methods", None):
        config.methods = [*config.get("methods", ()), *(more if OmegaConf.is_list(more) else [more])]
    return config


def read_preset(name: str | Path, overrides: Mapping[str, Any]) -> Any:
    """`name` is a shipped preset or a YAML file. Keys of `overrides` may be dotted."""
    try:
        config = _read(name)
        if overrides.get("model", config.get("model")) != config.get("model"):
            config.merge_with(dict.fromkeys(_GO_WITH_THE_MODEL & set(config)))
        for key, value in overrides.items():
            OmegaConf.update(config, key, str(value) if isinstance(value, Path) else value)
        config = _with_more_methods(config)
    except InputError:
        raise
    except (OSError, ValueError, YAMLError, OmegaConfBaseException) as error:
        raise InputError(
            f"Cannot read the preset {name} ({first_line(error)}); check the file and the keys."
        ) from error
    return OmegaConf.to_container(config)


def validated(values: dict[str, Any]) -> Any:
    """A `Case`, or a `Preset` with the settings of those attacks and custom metrics that are in use."""
    if "case" in values:
        return choose("case", str(values["case"]), CASES)(**values)
    if "{retain_split}" in str(values.get("never_knew")):
        split = retain_split(values.get("split", "forget10"))
        values = values | {"never_knew": values["never_knew"].replace("{retain_split}", split)}
    known = _sections()
    for key in values.keys() - {*Preset.model_fields, *known}:
        raise unknown("key", key, [*Preset.model_fields, *known])
    preset = Preset.take(keys := dict(values))
    attacks = {name: choose("attack", name, ATTACKS) for name in preset.attacks}
    used = {kind.section or name: kind.Settings for name, kind in attacks.items()}
    used |= custom_settings([*preset.axes.values(), *preset.metrics])
    return preset.model_copy(update=sections({key: keys[key] for key in keys if key in used}, used, known))


def _sections() -> list[str]:
    return [*(kind.section or name for name, kind in ATTACKS.items()), *METRICS]


def load_preset(name: str | Path, overrides: Mapping[str, Any]) -> Any:
    """A preset may hold the settings of an attack that is not in use, but no override may."""
    values = read_preset(name, overrides)
    load_plugins(values.get("plugins"))
    preset = validated(values)
    unused = set(_sections()) - dict(preset).keys()
    sections({key: value for key, value in overrides.items() if key.partition(".")[0] in unused}, {}, unused)
    return preset
