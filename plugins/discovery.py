"""Attaching to the harness's Hydra program: our configs, and the resolver that registers our classes."""

import sys
from importlib import import_module
from pathlib import Path

from hydra.core.config_search_path import ConfigSearchPath

import geounlearn
from geounlearn.compat import register_resolver
from geounlearn.errors import choose

CONFIGS = Path(geounlearn.__file__).parent / "configs"

_TRAINERS = ("trainer", "TRAINER_REGISTRY")
_EVALUATORS = ("evals", "EVALUATOR_REGISTRY")
# Handler name -> (the harness's registry, our module that defines it).
HANDLERS = {
    "GeometricUnlearning": (_TRAINERS, "geounlearn.plugins.trainers"),
}


def register(name: str) -> str:
    """`handler: ${geounlearn:Name}` enters `Name` in the harness's registry, and gives the name.

    Hydra resolves it early and often, also where the harness is not imported and nothing is needed.
    """
    (package, attribute), module = choose("geounlearn handler", name, HANDLERS)
    registry = getattr(sys.modules.get(package), attribute, None)
    if registry is not None:
        registry[name] = getattr(import_module(module), name)
    return name


def attach(search_path: ConfigSearchPath) -> None:
    register_resolver("geounlearn", register)
    search_path.append(provider="geounlearn", path=f"file://{CONFIGS}")
