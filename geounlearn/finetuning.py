"""Plain fine-tuning, and the `Trainer` that all our training stands on."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer, TrainingArguments
from transformers.training_args import OptimizerNames

from geounlearn.compat import checkpointing_key, is_checkpointed, tokenizer_argument
from geounlearn.errors import InputError
from geounlearn.kernels import fast_linear
from geounlearn.prompts import Example
from geounlearn.scoring import per_token
from geounlearn.training import Schedule, train

T = TypeVar("T")


class WholeStepTrainer(Trainer):
    """A `Trainer` that sees all the rows of an optimiser step at once, and accumulates over them itself.

    A mean over tokens is only independent of the split into micro-batches if its divisor is known before
    the first of them. So the batch size and the accumulation steps of `args` are multiplied into one
    batch, and `accumulate_gradients` works through it `micro_batch_size` rows at a time.

    Half-precision weights become float32, where small steps are not rounded away; `args.bf16` still
    computes in bfloat16.
    """

    def __init__(self, *, model: PreTrainedModel, args: TrainingArguments, **kwargs: Any) -> None:
        if args.world_size > 1 or args.deepspeed_plugin or args.fsdp:
            raise InputError(
                "Training on several processes, or under DeepSpeed or FSDP, is not supported; start it with plain `python`."
            )
        if args.fp16:
            raise InputError("fp16 loss scaling is not supported; use bf16 or float32.")
        self.micro_batch_size: int = args.per_device_train_batch_size
        args = copy.copy(args)
        args.per_device_train_batch_size *= args.gradient_accumulation_steps
        args.gradient_accumulation_steps = 1
        args.remove_unused_columns = False
        if args.optim == OptimizerNames.ADAMW_TORCH:
            args.optim = OptimizerNames.ADAMW_TORCH_FUSED
        args._n_gpu = min(args.n_gpu, 1)  # No DataParallel: a pack cannot be scattered.
        # Reentrant checkpointing, the default before transformers 5, loses the gradients of a partly frozen model.
        options = f"{checkpointing_key()}_kwargs"
        setattr(args, options, (getattr(args, options) or {}) | {"use_reentrant": False})
        if model.dtype in (torch.bfloat16, torch.float16):
            model.float()
        use_cache = model.config.use_cache
        super().__init__(model=model, args=args, **kwargs)
        model.config.use_cache = use_cache  # transformers 5 turns it off, also in the saved model.

    def accumulate_gradients(self, inputs: dict[str, Any]) -> Tensor:
        """Leave the step's gradient in `.grad`, and return its loss."""
        raise NotImplementedError

    def micro_batches(self, rows: Sequence[T]) -> Iterator[Sequence[T]]:
        for start in range(0, len(rows), self.micro_batch_size):
            yield rows[start : start + self.micro_batch_size]

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        self.model.train()
        with nullcontext() if is_checkpointed(self.model) else fast_linear(self.model):
            loss = self.accumulate_gradients(inputs).detach()
        if not loss.isfinite():
            raise InputError(
                f"The loss is {loss.item()} at step {self.state.global_step + 1}; lower the learning rate, "
                "or if this is the first step check the model's weights."
            )
        return loss.to(self.args.device)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """No loss is taken after the last step, so that step's result is checked here."""
        result = super().train(*args, **kwargs)
        sums = [parameter.detach().sum().to(self.args.device) for parameter in self.model.parameters()]
        if not torch.stack(sums).isfinite().all():
            raise InputError("The last step left weights that are not finite; lower the learning rate.")
        return result


def backward_token_loss(model: PreTrainedModel, micro_batches: Sequence[Sequence[Example]]) -> Tensor:
    """Add the gradient of the mean token loss over all the rows to `.grad`, and return that loss."""
    tokens = sum(len(example.labelled) for rows in micro_batches for example in rows)
    losses = []
    for rows in micro_batches:
        loss = -torch.cat(per_token(model, rows)).sum() / tokens
        loss.backward()
        losses.append(loss.detach())
    return torch.stack(losses).sum()


class _Finetuner(WholeStepTrainer):
    def accumulate_gradients(self, inputs: dict[str, Any]) -> Tensor:
        return backward_token_loss(self.model, list(self.micro_batches(inputs["rows"])))


def teach(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    examples: Sequence[Example],
    schedule: Schedule,
    out: Path,
    title: str = "finetune",
) -> Trainer:
    """Minimise the mean token loss in place. The rate warms up over a twentieth of the run, then decays."""
    steps = schedule.epochs * -(-len(examples) // schedule.batch_size)
    trainer = _Finetuner(
        model=model,
        args=schedule.arguments(out, warmup_steps=steps // 20),
        train_dataset=list(examples),
        data_collator=lambda rows: {"rows": rows},
        **tokenizer_argument(tokenizer),
    )
    train(trainer, title)
    return trainer
