"""The requests for unlearning that a model has been through. They are numbers and outcomes, and name nothing."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from geounlearn.storage.files import read_json, write_json
from geounlearn.storage.source import origin_of

_HELD = "unlearning_requests"
"""A model that is handed on in memory still has the name of the folder that it was first loaded from."""


def _request(run: Mapping[str, Any]) -> dict[str, Any]:
    settings, evidence = run.get("settings", {}), run["evidence"]
    general = {when: one["perplexity"] for when, one in evidence.get("general", {}).items() if when != "rows"}
    return {
        "method": settings.get("method", "gu"),
        **{key: settings[key] for key in ("geometry", "subjects") if key in settings},
        "goal": evidence["goal"],
        **({"answers": evidence["answers"]} if "answers" in evidence else {}),
        **({"perplexity": general} if general else {}),
    }


def _earlier(model: PreTrainedModel) -> list[dict[str, Any]]:
    if _HELD in vars(model):
        return vars(model)[_HELD]
    run = read_json(origin / "run.json") if (origin := origin_of(model)) else {}
    return run.get("chain") or ([_request(run)] if "evidence" in run else [])


def extend_chain(model: PreTrainedModel, folder: Path) -> list[dict[str, Any]]:
    """Store them as `chain` in the folder's run.json, oldest first and with the run's own request last."""
    run = read_json(folder / "run.json")
    chain = vars(model)[_HELD] = [*_earlier(model), _request(run)]
    write_json(folder / "run.json", run | {"chain": chain})
    return chain
