"""Attaching to the harness's Hydra program: our configs, and the resolver that registers our classes."""

import sys
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from typing import Any

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore

from geounlearn.compat import register_resolver
from geounlearn.config import Config
from geounlearn.declarations import declared
from geounlearn.distributed.settings import ParallelConfig
from geounlearn.errors import choose
from geounlearn.eval_ext.anonact.settings import AuditSettings
from geounlearn.eval_ext.benchmarks.catalog import SuiteSettings
from geounlearn.extensions import Plugins
from geounlearn.trainer_ext.editors.whp.settings import WhpSettings
from geounlearn.trainer_ext.settings import MethodSettings

CONFIGS = Path(str(files("geounlearn")), "configs")

_TRAINERS = ("trainer", "TRAINER_REGISTRY")
_EVALUATORS = ("evals", "EVALUATOR_REGISTRY")
# Handler name -> (the harness's registry, our module that defines it).
HANDLERS = {
    "GeometricUnlearning": (_TRAINERS, "geounlearn.plugins.trainers"),
    "WhoIsHarryPotter": (_TRAINERS, "geounlearn.plugins.whp"),
    "AnonActEvaluator": (_EVALUATORS, "geounlearn.plugins.anonact"),
    "AttackEvaluator": (_EVALUATORS, "geounlearn.plugins.attacks"),
    "FastTOFUEvaluator": (_EVALUATORS, "geounlearn.plugins.benchmarks"),
    "FastMUSEEvaluator": (_EVALUATORS, "geounlearn.plugins.benchmarks"),
    "RWKUEvaluator": (_EVALUATORS, "geounlearn.plugins.benchmarks"),
    "Unselected": (_EVALUATORS, "geounlearn.plugins.selection"),
}


def register(name: str, *, _root_: Any = None) -> str:
    """`handler: ${geounlearn:Name}` enters `Name` in the harness's registry, and gives the name.

    Hydra resolves it early and often, also where the harness is not imported and nothing is needed.
    """
    (package, attribute), module = choose("geounlearn handler", name, HANDLERS)
    registry = getattr(sys.modules.get(package), attribute, None)
    if registry is not None:
        registry[name] = getattr(import_module(module), name)
        if (package, attribute) == _EVALUATORS and _root_ is not None:
            from geounlearn.plugins.selection import fill_unselected

            fill_unselected(_root_.get("eval"))  # An experiment's entries come after ours.
    return name


def _defaults(*kinds: type[Config]) -> dict[str, Any]:
    return {name: field.default for kind in kinds for name, field in kind.model_fields.items()}


def key_configs() -> dict[str, dict[str, Any]]:
    """What our YAML files include as `/geounlearn_keys/NAME`, so that Hydra knows each key that a class declares."""
    methods = [*declared("OBJECTIVES").values(), *declared("GEOMETRIES").values()]
    attacks = {name: {key.name: key.default for key in keys} for name, keys in declared("ATTACKS").items()}
    return attacks | {
        "method": _defaults(MethodSettings, ParallelConfig, Plugins)
        | {key.name: None for keys in methods for key in keys},
        "whp": _defaults(WhpSettings, Plugins),
        "audit": _defaults(AuditSettings, Plugins),
        "suite": _defaults(SuiteSettings, Plugins),
    }


def attach(search_path: ConfigSearchPath) -> None:
    for name, node in key_configs().items():
        ConfigStore.instance().store(name, node, group="geounlearn_keys")
    register_resolver("geounlearn", register)
    search_path.append(provider="geounlearn", path=f"file://{CONFIGS}")
