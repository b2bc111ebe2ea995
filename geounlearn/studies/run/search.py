"""Choosing a method's next settings from its ranges, with Optuna.

The finished trials' files are the whole state, so a resumed search goes on as an unbroken one would.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from geounlearn.studies.ranges import Range
from geounlearn.studies.trials import Trial


def _distribution(values: Range | list[Any]) -> BaseDistribution:
    """Optuna gets the places in a list, since its choices must be scalars."""
    if not isinstance(values, Range):
        return CategoricalDistribution(range(len(values)))
    kind: Any = IntDistribution if values.is_whole else FloatDistribution
    return kind(values.low, values.high, log=values.is_log)


def suggested(trial: Trial, earlier: Sequence[tuple[Mapping[str, Any], Any]], budget: int) -> Trial:
    """`earlier` are the settings of the trials before it, each with a key that sorts the best first.

    The first trial is the middle of the ranges. Draws up to a third of the budget are random; TPE makes the rest.
    """
    if not earlier:
        return trial
    space = {key: Range.read(key, values) or values for key, values in trial.space.items()}
    distributions = {key: _distribution(values) for key, values in space.items()}
    order = sorted({key for _, key in earlier})  # TPE reads only the order of the values.
    sampler = optuna.samplers.TPESampler(
        n_startup_trials=max(3, budget // 3), seed=(trial.seed * 1000 + len(earlier)) % 2**32
    )
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=sampler)
    optuna.logging.set_verbosity(verbosity)
    for settings, key in earlier:
        params = {k: settings[k] if isinstance(v, Range) else v.index(settings[k]) for k, v in space.items()}
        study.add_trial(
            optuna.trial.create_trial(params=params, distributions=distributions, value=order.index(key))
        )
    drawn = study.ask(distributions).params
    chosen = {k: v.rounded(drawn[k]) if isinstance(v, Range) else v[drawn[k]] for k, v in space.items()}
    return replace(trial, settings={**trial.settings, **chosen})
