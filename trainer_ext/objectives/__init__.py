"""The losses. Parameter names and defaults are those of open-unlearning's trainer configs."""

from geounlearn.trainer_ext.objectives.ascent import ascent, satimp, wga
from geounlearn.trainer_ext.objectives.goal import goal, hold
from geounlearn.trainer_ext.objectives.margin import margin
from geounlearn.trainer_ext.objectives.preference import dpo, npo, simnpo
from geounlearn.trainer_ext.objectives.retain import kl, nll
from geounlearn.trainer_ext.objectives.soft_labels import ceu, ceu_count, undial
from geounlearn.trainer_ext.objectives.terms import Objective, whole_rows

OBJECTIVES = {
    "grad_diff": Objective(ascent),
    "wga": Objective(wga, parameters={"beta": 1.0}),
    "grad_ascent": Objective(ascent, alpha=0.0),
    "npo": Objective(npo, whole_rows, {"beta": 0.1}, reference="forget_rows"),
    "simnpo": Objective(simnpo, whole_rows, {"beta": 4.5, "delta": 0.0}, gamma=0.125),
    "dpo": Objective(dpo, whole_rows, {"beta": 0.1}, reference="model", needs_alternates=True),
    "undial": Objective(undial, parameters={"beta": 10.0}, alpha=0.0, reference="model"),
    "ceu": Objective(ceu, ceu_count, {"ignore_first_n_answer_tokens": 1}, alpha=0.0),
    "satimp": Objective(satimp, parameters={"beta1": 5.0, "beta2": 1.0}, gamma=0.1),
    "margin": Objective(
        margin,
        parameters={"beta": 8.0, "rarity": 1e-4, "copied": 0.02, "taper": 1.0},
        reference="retain_tokens",
        momentum=0.7,
    ),
    "goal": Objective(goal, alpha=4.0, reference="goals"),
}
RETAIN_LOSSES = {
    "NLL": Objective(nll),
    "KL": Objective(kl, reference="model"),
    "hold": Objective(hold, reference="goals"),
}
