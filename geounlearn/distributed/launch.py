"""Reading which backend the launcher asked for, and keeping `Trainer` from starting it a second time."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from accelerate import DistributedType
from transformers import TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from geounlearn.distributed.processes import Processes, pause_at_exit
from geounlearn.errors import InputError

WITHOUT_PLUGINS = {"ACCELERATE_USE_DEEPSPEED": "false", "ACCELERATE_USE_FSDP": "false"}
"""The environment in which `Trainer` makes a plain `Accelerator`."""


@dataclass(frozen=True)
class Launch:
    backend: str = "single"
    processes: Processes = Processes()
    bf16: bool = False
    zero: Mapping[str, Any] = field(default_factory=dict)
    """The `zero_optimization` of the launcher's DeepSpeed config."""

    @property
    def is_sharded(self) -> bool:
        return self.backend not in ("single", "ddp")

    @property
    def shard_group(self) -> Processes:
        """The processes among which gradients and optimiser state are divided."""
        return self.processes if self.is_sharded else Processes()


def _check_deepspeed(config: Mapping[str, Any]) -> None:
    for key in ("optimizer", "scheduler"):
        if key in config:
            raise InputError(
                f"The DeepSpeed config has its own {key}; remove it, and set optim and lr_scheduler_type instead."
            )
    for key in ("offload_optimizer", "offload_param"):
        if (config.get("zero_optimization", {}).get(key) or {}).get("device", "none") != "none":
            raise InputError(
                f"DeepSpeed's {key} is not supported; remove it, and set optim=paged_adamw_32bit."
            )


def take_over(args: TrainingArguments, parallel: str | None) -> Launch:
    """Read the launch, and remove DeepSpeed and FSDP from `args`: our backends start them."""
    config = args.deepspeed_plugin.deepspeed_config if args.deepspeed_plugin else {}
    _check_deepspeed(config)
    if args.fp16 or config.get("fp16", {}).get("enabled") is True:
        raise InputError("fp16 loss scaling is not supported; use bf16 or float32.")
    if args.world_size != int(os.environ.get("WORLD_SIZE", args.world_size)):
        raise InputError("The launcher's processes have not joined each other; on a CPU, set use_cpu=true.")
    zero, named = config.get("zero_optimization", {}), None
    if config:
        named = {0: "ddp", 3: "zero3"}.get(zero.get("stage", 0), "zero2")
    elif args.fsdp or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
        named = "fsdp"
    if parallel and named and parallel != named:
        raise InputError(f"parallel={parallel}, but the launcher's config says {named}; keep one of them.")
    backend = parallel or named or ("ddp" if args.world_size > 1 else "single")
    if backend != "single" and not dist.is_initialized():
        raise InputError(f"{backend} needs a launcher; start it under `torchrun` or `accelerate launch`.")
    if dist.is_initialized():
        pause_at_exit()
    args.bf16 = args.bf16 or config.get("bf16", {}).get("enabled") is True
    args.deepspeed = args.deepspeed_plugin = args.fsdp_plugin_args = None
    args.fsdp = []
    unset_hf_deepspeed_config()  # Or every model that is loaded from now on, such as a judge, would be sharded.
    if args.distributed_state.distributed_type in (DistributedType.DEEPSPEED, DistributedType.FSDP):
        on_cpu = args.device.type == "cpu"
        args.distributed_state.distributed_type = (
            DistributedType.MULTI_CPU if on_cpu else DistributedType.MULTI_GPU
        )
    return Launch(backend, Processes(args.process_index, args.world_size), args.bf16, zero)
