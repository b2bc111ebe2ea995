from types import SimpleNamespace

import pytest
import torch

from geounlearn import InputError
from geounlearn.plugins import trainers
from geounlearn.plugins.experiments import with_defaults, with_optimiser
from tests.tiny import tiny_model
from tests.trainer_ext.running import arguments, pairs

TOFU = "open-unlearning/tofu_Llama-3.2-1B-Instruct_full"


@pytest.mark.parametrize(
    ("target", "given", "pretrained"),
    [
        (TOFU, {}, "meta-llama/Llama-3.2-1B-Instruct"),
        (TOFU, {"pretrained": "mine"}, "mine"),
        ("muse-bench/MUSE-Books_target", {}, "meta-llama/Llama-2-7b-hf"),
        ("HuggingFaceH4/zephyr-7b-beta", {}, None),
    ],
)
def test_a_published_target_gets_its_pretrained_model(target, given, pretrained):
    _, found = with_defaults(target, arguments(learning_rate=None), {"geometry": "default"} | given)
    assert found == {"geometry": "natural", "pretrained": pretrained}


def test_a_rate_chooses_activation_and_is_refused_by_natural():
    assert with_defaults(TOFU, arguments(), {"geometry": "default"})[1] == {"geometry": "activation"}
    with pytest.raises(InputError, match="no learning rate"):
        with_defaults(TOFU, arguments(), {"geometry": "natural"})


@pytest.mark.parametrize(
    ("billions", "gpus", "optim"),
    [(1.2, 1, "adamw_torch_fused"), (6.7, 2, "paged_adamw_32bit"), (8, 8, "adamw_torch_fused")],
)
def test_a_model_that_is_large_for_its_gpus_gets_the_harnesss_paged_optimiser(
    billions, gpus, optim, monkeypatch
):
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: SimpleNamespace(total_memory=85e9))
    args = SimpleNamespace(device=torch.device("cuda"), optim="adamw_torch_fused", world_size=gpus)
    assert with_optimiser(args, 1e9 * billions).optim == optim


@pytest.mark.parametrize(
    ("geometry", "stock", "large", "rows"),
    [
        ("paper", True, False, 4),
        ("paper", True, True, 1),
        ("paper", False, False, 1),
        ("natural", True, True, 8),
    ],
)
def test_the_stock_micro_batches_grow_where_there_is_room(geometry, stock, large, rows, monkeypatch):
    monkeypatch.setattr(trainers, "is_stock", lambda _: stock)
    monkeypatch.setattr(trainers, "is_large", lambda *_: large)
    args = arguments(per_device_train_batch_size=1, gradient_accumulation_steps=4, learning_rate=None)
    made = trainers.GeometricUnlearning(args, model=tiny_model(), train_dataset=pairs(), geometry=geometry)
    assert made.micro_batch_size == rows
