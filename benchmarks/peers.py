"""The other methods of the real-size table, each stopped where it leaks as little as the retrained model does."""

import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from scipy.optimize import brentq
from transformers import PreTrainedModel, PrinterCallback, TrainerCallback

from geounlearn.plugins.checkout import Checkout
from geounlearn.prompts import Example
from geounlearn.trainer_ext.batches import ForgetRetainRows, collate
from geounlearn.trainer_ext.trainer import GeometricUnlearning
from geounlearn.training.loop import training_arguments
from geounlearn.training.settings import Schedule

EPOCHS, BATCH_SIZE = 10, 32
_CLOSE_ENOUGH = 3
Rows = Sequence[Sequence[Example]]
"""Forget and retain."""
Privleak = Callable[[PreTrainedModel], float]


@dataclass(frozen=True)
class Peer:
    lr: float
    keys: dict[str, Any] = field(default_factory=dict)
    hosted: str | None = None
    """A trainer in the harness's registry. Otherwise ours runs."""

    def changed(self, keys: dict[str, Any]) -> "Peer":
        keys = {"lr": self.lr} | self.keys | keys
        return Peer(keys.pop("lr"), keys, self.hosted)


PEERS = {
    "npo": Peer(1e-4, {"geometry": "none", "objective": "npo"}),
    "simnpo": Peer(1e-4, {"geometry": "none", "objective": "simnpo"}),
    "wga": Peer(1e-4, {"geometry": "none", "objective": "wga"}),
    "paper": Peer(1e-4, {"geometry": "paper", "objective": "wga"}),
    "rmu": Peer(1e-4, {"retain_loss_type": "EMBED_DIFF", "trainable_params_regex": [".*"]}, "RMU"),
    "repselect": Peer(1.0, {"strength": 3000, "n_pcs": 256}, "RepSelect"),
}
"""Chosen on the tuning authors of `tofu_135m`. Another model needs its own."""


def hosted_trainer(harness: str | None, name: str) -> Any:
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(Checkout.find(harness).home / "src"))
    return import_module("trainer").TRAINER_REGISTRY[name]


def _weights(model: PreTrainedModel) -> list[torch.Tensor]:
    return [parameter.detach().clone() for parameter in model.parameters()]


class _UntilPrivate(TrainerCallback):
    """Keeps the weights of the last epoch that ended with a privleak below 0."""

    def __init__(self, model: PreTrainedModel, privleak: Privleak) -> None:
        self.privleak, self.before = privleak, _weights(model)

    def on_epoch_end(self, args: Any, state: Any, control: Any, model: PreTrainedModel, **_: Any) -> None:
        if self.privleak(model) >= 0:
            control.should_training_stop = True
        else:
            self.before = _weights(model)


@torch.no_grad()
def _back_to_zero(model: PreTrainedModel, before: Sequence[torch.Tensor], privleak: Privleak) -> None:
    after = _weights(model)

    def move(share: float) -> None:
        for parameter, start, end in zip(model.parameters(), before, after, strict=True):
            parameter.copy_(start.lerp(end, share))

    def miss(share: float) -> float:
        move(share)
        value = privleak(model)
        return value if abs(value) > _CLOSE_ENOUGH else 0.0

    if miss(1.0) > 0:
        move(brentq(miss, 0.0, 1.0, maxiter=10, disp=False))


def _train(kind: Any, model: PreTrainedModel, rows: Rows, schedule: Schedule, **keys: Any) -> int:
    with tempfile.TemporaryDirectory() as folder:
        args = training_arguments(
            schedule, Path(folder), True, lr_scheduler_type="constant", remove_unused_columns=False
        )
        trainer = kind(
            model=model, args=args, train_dataset=ForgetRetainRows(*rows), data_collator=collate, **keys
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False).eval()
    return trainer.state.global_step


def run_peer(
    peer: Peer, model: PreTrainedModel, rows: Rows, privleak: Privleak, seed: int, harness: str | None
) -> int:
    """Change a float32 model in place, computing in bfloat16. Returns the steps."""
    stop = _UntilPrivate(model, privleak)
    kind = hosted_trainer(harness, peer.hosted) if peer.hosted else GeometricUnlearning
    steps = _train(
        kind,
        model,
        rows,
        Schedule(lr=peer.lr, epochs=EPOCHS, batch_size=BATCH_SIZE, seed=seed),
        callbacks=[stop],
        **peer.keys,
    )
    _back_to_zero(model, stop.before, privleak)
    return steps


def run_harness_npo(model: PreTrainedModel, rows: Rows, harness: str | None) -> None:
    """On the harness's defaults, but with our optimiser's kernel and without its evaluations."""
    _train(
        hosted_trainer(harness, "NPO"),
        model,
        rows,
        Schedule(lr=1e-5, epochs=EPOCHS, batch_size=BATCH_SIZE, micro_batch_size=8),
        beta=0.1,
    )
