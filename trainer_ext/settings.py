"""The settings of an unlearning method, checked once."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from geounlearn.errors import InputError, check_range, choose, unknown
from geounlearn.trainer_ext.geometry import GEOMETRIES
from geounlearn.trainer_ext.geometry.base import Geometry, GeometrySettings
from geounlearn.trainer_ext.objectives import OBJECTIVES, RETAIN_LOSSES
from geounlearn.trainer_ext.objectives.terms import Objective

_NOT_FOR_NATURAL = ("momentum", "rank", "in_span", "whiten", "pace", "own_samples")


def default_geometry(given: Mapping[str, Any]) -> str:
    """`natural`, unless a key is given that it does not have. Then `activation`."""
    others = {"lr", "trainer", "lora_rank", "retain_loss_type", *_NOT_FOR_NATURAL}
    others.update(*(objective.parameters for objective in OBJECTIVES.values()))
    keys = {key for key, value in given.items() if value is not None}
    if "pretrained" in keys or given.get("objective") == "goal" or given.get("retain_loss_type") == "hold":
        return "natural"
    is_other = keys & {"objective", *others} or keys >= {"train_scope", "project_scope"}
    return "activation" if is_other else "natural"


def take(settings: type, given: dict[str, Any]) -> dict[str, Any]:
    """Remove the fields of a dataclass from `given`, and return those that are not None."""
    taken = {key.name: given.pop(key.name, None) for key in fields(settings)}
    return {name: value for name, value in taken.items() if value is not None}


@dataclass(frozen=True)
class Stopping:
    stop_at: float | None = None
    """End the run at the first check where the forget rows' extraction strength is at most this."""
    check_every: int | None = None
    """Optimiser steps between checks, besides the check at the end of each epoch."""

    def __post_init__(self) -> None:
        if self.stop_at is not None:
            check_range("stop_at", self.stop_at, 0, 1)
        if self.check_every is not None:
            check_range("check_every", self.check_every, 1)


@dataclass(frozen=True)
class Loss:
    """gamma · objective on the forget rows + alpha · retain loss on the retain rows."""

    objective: str
    gamma: float
    alpha: float
    retain_loss_type: str
    parameters: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        choose("retain_loss_type", self.retain_loss_type, RETAIN_LOSSES)
        check_range("gamma", self.gamma, 0, above=True)
        check_range("alpha", self.alpha, 0)
        for name, value in self.parameters.items():
            check_range(name, value, 0, above=name in ("beta", "rarity", "copied"))

    @property
    def forget(self) -> Objective:
        return OBJECTIVES[self.objective]

    @property
    def retain(self) -> Objective:
        return RETAIN_LOSSES[self.retain_loss_type]


@dataclass(frozen=True)
class Method:
    loss: Loss
    geometry: GeometrySettings
    stopping: Stopping
    momentum: float | None = None
    """Adam's β₁. None leaves the optimiser's own."""

    def __post_init__(self) -> None:
        if self.momentum is not None:
            check_range("momentum", self.momentum, 0, 0.999)
        losses = {f"objective={self.loss.objective}": self.loss.forget}
        losses[f"retain_loss_type={self.loss.retain_loss_type}"] = self.loss.retain
        for key, loss in losses.items():
            if self.ends_itself != (loss.reference == "goals"):
                remedy = "geometry=activation" if self.ends_itself else "geometry=natural"
                remedy += " without pretrained" * bool(self.geometry.pretrained)
                raise InputError(f"{key} does not go with geometry={self.geometry.geometry}; use {remedy}.")
        if self.ends_itself:
            for key, value in self.flat().items():
                if key in _NOT_FOR_NATURAL and value != getattr(GeometrySettings, key, None):
                    raise InputError(f"geometry=natural has no {key}; remove it, or use geometry=activation.")

    @property
    def ends_itself(self) -> bool:
        return geometry_class(self.geometry).ends_itself

    @classmethod
    def of(cls, **settings: Any) -> "Method":
        """From flat keys, as users write them. None stands for the default."""
        given = {name: value for name, value in settings.items() if value is not None}
        geometry = GeometrySettings(**take(GeometrySettings, given))
        stopping = Stopping(**take(Stopping, given))
        name = given.pop("objective", geometry_class(geometry).objective)
        objective = choose("objective", name, OBJECTIVES)
        alpha = objective.alpha if geometry_class(geometry).wants_retain_loss else 0.0
        weights = given.pop("gamma", objective.gamma), given.pop("alpha", alpha)
        loss = Loss(
            name,
            *weights,
            given.pop("retain_loss_type", geometry_class(geometry).retain_loss_type),
            {key: given.pop(key, default) for key, default in objective.parameters.items()},
        )
        method = cls(loss, geometry, stopping, given.pop("momentum", objective.momentum))
        for key in given:
            if owners := [other for other, entry in OBJECTIVES.items() if key in entry.parameters]:
                raise InputError(f"{key} is no parameter of {name}; remove it, or use {' or '.join(owners)}.")
            raise unknown("setting", key, method.flat())
        return method

    def flat(self) -> dict[str, Any]:
        """The keys that `of` takes."""
        loss = {key.name: getattr(self.loss, key.name) for key in fields(Loss) if key.name != "parameters"}
        return {
            **loss,
            **self.loss.parameters,
            **vars(self.geometry),
            **vars(self.stopping),
            "momentum": self.momentum,
        }

    @property
    def uses_retain_batches(self) -> bool:
        return self.loss.alpha > 0 or geometry_class(self.geometry).reads_retain_gradient

    @property
    def needs_retain_rows(self) -> bool:
        return self.loss.alpha > 0 or self.geometry.geometry != "none"


def geometry_class(settings: GeometrySettings) -> type[Geometry]:
    return choose("geometry", settings.geometry, GEOMETRIES)
