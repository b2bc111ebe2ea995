from __future__ import annotations

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from geounlearn.studies.results import Study

logger = logging.getLogger(__name__)


def study(
    preset: str | Path = "quick",
    *,
    model: str | Path | PreTrainedModel | None = None,
    tokenizer: str | Path | PreTrainedTokenizerBase | None = None,
    data: str | Path | None = None,
    system_prompt: str | None = None,
    harness: str | Path | None = None,
    seed: int | None = None,
    out: str | Path | None = None,
    **overrides: Any,
) -> Study:
    """Teach a model, unlearn with each method of a preset, and draw the Pareto frontier.

    Example:
        geounlearn study preset=tofu_small data=DIR objectives=[wga] teach.epochs=20 out=results

    Args:
        preset: quick, tofu_small, or a YAML file of your own.
        model: A hub name, a folder, or a loaded model, which is left as it is. By default the preset's.
        data: TOFU, as a hub name or a folder. By default the preset's; quick generates its authors.
        harness: An open-unlearning checkout, whose train.py and eval.py then do the work.
        out: A new or empty folder, or that of an interrupted study with the same settings, which resumes.
        overrides: Any key of the preset: epochs, seeds, stop_at, objectives, geometries, forget_axis,
            retain_axis, metrics, attacks, keep, teach.epochs, authors.retain, ... (docs/studies.md).
    """
    from geounlearn.plugins.checkout import Checkout
    from geounlearn.studies.preset import load_preset
    from geounlearn.studies.workspace import check_resumable, open_workspace

    loaded = None if model is None or isinstance(model, str | Path) else model
    named = model if loaded is None else loaded.name_or_path or type(loaded).__name__
    given = {
        "model": named and str(named),
        "data": data and str(data),
        "system_prompt": system_prompt,
        "seed": seed,
    }
    settings = load_preset(
        preset, overrides | {key: value for key, value in given.items() if value is not None}
    )
    checkout = None if harness is None else Checkout.find(harness)
    check_resumable(out, settings.model_dump(mode="json"))

    from geounlearn.studies.conduct import conduct
    from geounlearn.studies.plan import make_plan

    plan = make_plan(settings, loaded, tokenizer, checkout)
    with open_workspace(out, settings, plan.identity) as space:
        logger.info("Working in %s", space.out)
        plan.write_inputs(space.out)
        result = conduct(space, plan.searches, checkout)
    logger.info("\n%s\n\nforget: %s; retain: %s", result, settings.forget_axis, settings.retain_axis)
    logger.info("Wrote frontier.csv and pareto.png in %s", result.out)
    return result
