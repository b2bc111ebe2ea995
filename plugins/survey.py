"""What a checkout's trainers take, and which quirks its metrics have. Importing it is left to a process of its own.

python -m geounlearn.plugins.survey CHECKOUT OUT.json [TRAINER ...]
"""

import inspect
import json
import sys
import tempfile
from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from omegaconf import MISSING, OmegaConf

from geounlearn.errors import InputError, first_line, unknown
from geounlearn.plugins.checkout import Checkout, run_logged


def constructor_keys(kind: type) -> dict[str, Any]:
    """Each keyword of a trainer and its bases -> its default."""
    signatures = (inspect.signature(base.__init__) for base in reversed(kind.__mro__))  # type: ignore[misc]
    return {
        key: parameter.default
        for signature in signatures
        for key, parameter in signature.parameters.items()
        if key != "self" and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }


def _trainer(name: str, home: Path, registry: Mapping[str, Any]) -> dict[str, Any] | None:
    """`name` is that of a config at any depth, or of a class that has none."""
    from transformers import Trainer

    folder = home / "configs" / "trainer"
    files = {file.relative_to(folder).with_suffix("").as_posix() for file in folder.rglob("*.yaml")}
    config = name if name in files else min((f for f in files if Path(f).name == name), default=None)
    node: Any = {"handler": name}
    if config:
        with initialize_config_dir(str(home / "configs"), version_base=None):
            node = OmegaConf.to_container(compose("unlearn", [f"trainer={config}"]).trainer)
    if not isinstance(kind := registry.get(node["handler"]), type):
        return None
    keys = {
        key: value for key, value in constructor_keys(kind).items() if key not in constructor_keys(Trainer)
    }
    given = node.get("method_args") or {}
    defaults = {
        key: value for key, value in keys.items() if key not in ("evaluators", "template_args")
    } | given
    return {
        "config": config or "finetune",
        "handler": node["handler"],
        "method_args": {key: value for key, value in given.items() if value != MISSING},
        "keys": list(defaults),
        "lists": [key for key, value in defaults.items() if isinstance(value, list | tuple)],
        "required": [key for key, value in defaults.items() if value in (MISSING, inspect.Parameter.empty)],
    }


def survey(checkout: Checkout, trainers: Iterable[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        file, names = Path(folder, "survey.json"), list(trainers)
        command = [sys.executable, "-B", "-m", __name__, str(checkout.home), str(file), *names]
        try:
            run_logged("Importing the harness", command, Path(folder), Path(folder, "log"))
        except InputError as error:
            cause = first_line(error).rpartition("; see")[0]
            raise InputError(f"{cause}; run geounlearn in the harness's own environment.") from None
        found = json.loads(file.read_text(encoding="utf-8"))
    for name in (name for name in names if found["trainers"][name] is None):
        raise unknown("trainer", name, found["registry"])
    return found


def check_arguments(name: str, trainer: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """`trainer` is an entry of a survey's `trainers`."""
    for key, value in given.items():
        if key not in trainer["keys"]:
            raise InputError(str(unknown(f"key of {name}", key, ["lr", "geometry", *trainer["keys"]])))
        if key in trainer["lists"] and not isinstance(value, list | None):
            raise InputError(
                f"{key} of {name} takes a list, and a method's lists are searched; write [[{value}]]."
            )
    for key in (key for key in trainer["required"] if key not in given):
        raise InputError(f"{name} has no default for {key}; give it in the method.")


def main(home: str, out: str, *names: str) -> None:
    from geounlearn.plugins.quirks import harness_quirks

    sys.path.insert(0, str(Path(home, "src")))
    registry = import_module("trainer").TRAINER_REGISTRY
    trainers = {name: _trainer(name, Path(home), registry) for name in names}
    found = {"registry": list(registry), "trainers": trainers, "quirks": harness_quirks()}
    Path(out).write_text(json.dumps(found), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
