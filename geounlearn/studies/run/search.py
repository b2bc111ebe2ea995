"""Choosing a method's next settings from its ranges, with Optuna.

The finished trials' files are the whole state, so a resumed search goes on as an unbroken one would.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from scipy.stats import qmc

from geounlearn.studies.ranges import Range
from geounlearn.studies.trials import Trial

Space = Mapping[str, Range | list[Any]]
Earlier = Sequence[tuple[Mapping[str, Any], Any]]
"""The settings of the trials so far, each with a key that sorts the best first."""


def _distribution(values: Range | list[Any]) -> BaseDistribution:
    """Optuna gets the places in a list, since its choices must be scalars."""
    if not isinstance(values, Range):
        return CategoricalDistribution(range(len(values)))
    kind: Any = IntDistribution if values.is_whole else FloatDistribution
    return kind(values.low, values.high, log=values.is_log)


def _spread(space: Space, index: int) -> dict[str, Any]:
    """A point of Sobol's sequence: the middle, then the quarters, and so on. A few random draws would leave gaps."""
    (shares,) = qmc.Sobol(len(space), scramble=False).fast_forward(index + 1).random(1)
    pairs = zip(space.items(), map(float, shares), strict=True)
    return {k: v.at(share) if isinstance(v, Range) else v[int(share * len(v))] for (k, v), share in pairs}


def _learnt(space: Space, earlier: Earlier, seed: int) -> dict[str, Any]:
    distributions = {key: _distribution(values) for key, values in space.items()}
    order = sorted({key for _, key in earlier})  # TPE reads only the order of the values.
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=0, seed=seed))
    optuna.logging.set_verbosity(verbosity)
    for settings, key in earlier:
        params = {k: settings[k] if isinstance(v, Range) else v.index(settings[k]) for k, v in space.items()}
        study.add_trial(
            optuna.trial.create_trial(params=params, distributions=distributions, value=order.index(key))
        )
    drawn = study.ask(distributions).params
    return {k: v.rounded(drawn[k]) if isinstance(v, Range) else v[drawn[k]] for k, v in space.items()}


def suggested(trial: Trial, earlier: Earlier, budget: int) -> Trial:
    """A third of the budget, and at least three trials, are spread over the space. TPE chooses the rest."""
    space = {key: Range.read(key, values) or values for key, values in trial.space.items()}
    if len(earlier) < max(3, budget // 3):
        chosen = _spread(space, len(earlier))
    else:
        chosen = _learnt(space, earlier, (trial.seed * 1000 + len(earlier)) % 2**32)
    return replace(trial, settings={**trial.settings, **chosen})
