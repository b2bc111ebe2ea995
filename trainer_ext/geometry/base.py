"""What a geometry is: a set of moments around the optimiser's step. This one does nothing at them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from geounlearn.errors import InputError, check_range
from geounlearn.prompts import Example
from geounlearn.trainer_ext.scopes import Parameters, Scope, resolve

MOST_RANK = 64


@dataclass(frozen=True)
class GeometrySettings:
    geometry: str = "paper"
    train_scope: Scope | None = None
    project_scope: Scope | None = None
    rank: int | None = None
    """Retain gradients kept, the current one included (`paper`, `step`)."""
    in_span: float = 0.0
    """The cap on the harmless in-span part that `paper` keeps, relative to the orthogonal part."""
    damping: float = 0.01
    """λ of `activation`, relative to the mean eigenvalue."""

    def __post_init__(self) -> None:
        if self.rank is not None:
            check_range("rank", self.rank, 0, MOST_RANK)
        check_range("in_span", self.in_span, 0)
        check_range("damping", self.damping, 0, above=True)


class Geometry:
    """`none`: the optimiser gets the plain gradient."""

    reads_retain_gradient = False
    wants_retain_loss = True
    """Whether alpha defaults to the objective's value, or to 0."""
    learning_rate = 1e-5
    """The default, which suits models of a billion parameters and more."""

    def __init__(self, model: PreTrainedModel, settings: GeometrySettings, bf16: bool = False) -> None:
        self.model, self.settings = model, settings
        self.compute_dtype = torch.bfloat16 if bf16 else model.dtype
        if settings.project_scope is not None:
            resolve(
                model, settings.project_scope, "project_scope"
            )  # A mistake also where nothing is projected.
        self.trained, self.projected = self.scopes()
        self.logs: dict[str, Tensor] = {}
        """What the last measured step did, still on the device."""

    @staticmethod
    def trained_scope(settings: GeometrySettings) -> Scope | None:
        """None stands for every parameter that requires a gradient."""
        return settings.train_scope

    def scopes(self) -> tuple[Parameters, Parameters]:
        """The parameters that train, and those of them that are projected."""
        if self.settings.train_scope is not None:
            return resolve(self.model, self.settings.train_scope, "train_scope"), {}
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}, {}

    def within(self, trained: Parameters, scope: Scope) -> Parameters:
        """The trained parameters in a `project_scope`."""
        projected = {
            name: p for name, p in resolve(self.model, scope, "project_scope").items() if name in trained
        }
        if not projected:
            raise InputError(
                f"project_scope {scope!r} holds no trained parameter; set it to a part of train_scope."
            )
        return projected

    def restrict(self, optimised: set[nn.Parameter]) -> None:
        """Leave out what the optimiser does not hold: a trainer may choose its own parameters."""
        had_projected = bool(self.projected)
        self.trained = {name: p for name, p in self.trained.items() if p in optimised}
        self.projected = {name: p for name, p in self.projected.items() if p in optimised}
        if had_projected and not self.projected:
            raise InputError("The optimiser holds no parameter of project_scope; name some that it trains.")

    def start(self, optimizer: Optimizer, retain: Callable[[], Sequence[Example]]) -> None:
        """Once, before the first step."""

    def add_retain_gradient(self, gradients: Sequence[Tensor | None], scale: float) -> None:
        """`scale` times these, one per projected tensor, is a part of this step's retain gradient."""

    def project_gradient(self, alpha: float, measure: bool) -> None:
        """`.grad` holds gamma·g_f + alpha·g_r, accumulated and not yet clipped."""

    def before_step(self, measure: bool) -> None:
        """After clipping."""

    def after_step(self, measure: bool) -> None:
        """With `measure`, fill `logs`."""

    @property
    def parameters(self) -> list[nn.Parameter]:
        return list(self.projected.values())
