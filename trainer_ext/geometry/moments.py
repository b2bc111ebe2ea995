"""The second moment A = mean(a aᵀ) of the inputs of linear layers, within a memory budget and cached on disk."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from geounlearn.distributed.processes import Processes
from geounlearn.errors import InputError
from geounlearn.forward.experts import ExpertLayer, Product, Products, separately
from geounlearn.forward.kernels import fast_linear
from geounlearn.forward.packing import Pack, Query, packs, plain_packs
from geounlearn.models import evaluating
from geounlearn.trainer_ext.geometry.moment_cache import MomentCache
from geounlearn.trainer_ext.geometry.products import factor_dtype, inner_products

BUDGET_GB = 8.0
Sequences = Sequence[tuple[int, ...]]
Reader = nn.Module | ExpertLayer


def _weight_of(reader: Any) -> Tensor:
    """Of experts, the stack or the first."""
    return next(iter(reader.weights.values())) if isinstance(reader, ExpertLayer) else reader.weight


@dataclass(frozen=True, eq=False)
class Input:
    """A tensor that one or more linear layers read, or what the same layer of all the experts in a block reads.

    An expert's hidden units are its own, so on their side each expert has a matrix of moments, and the matrices are
    stacked. On the side of the residual stream the experts share one.
    """

    layers: list[str]
    reader: Reader
    """The first of them."""
    width: int
    dtype: torch.dtype
    device: torch.device
    is_transposed: bool = False
    """Whether the weights are stored as [inputs, outputs]."""
    share: float = 1.0
    """Of the tokens, that which one of its matrices sees on average."""

    def _shape(self, width: int, is_output: bool) -> tuple[int, ...]:
        if isinstance(self.reader, ExpertLayer) and self.reader.is_output != is_output:
            return self.reader.count, width, width
        return width, width

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the inputs' moments."""
        return self._shape(self.width, False)

    @property
    def output_shape(self) -> tuple[int, ...]:
        """Of the moments of the first layer's outputs."""
        return self._shape(_weight_of(self.reader).shape[-2:].numel() // self.width, True)

    @property
    def tokens(self) -> int:
        """How many its moments need."""
        return enough_tokens(round(self.width / self.share))

    def zeros(self) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)

    def part(self, layer: str, matrices: Tensor) -> Tensor:
        """Those that go with one of the layers: all, unless that is a single expert's."""
        if isinstance(self.reader, ExpertLayer) and not self.reader.is_stacked:
            return of_expert(matrices, list(self.reader.weights).index(f"{layer}.weight"))
        return matrices


def of_expert(matrices: Tensor, expert: int) -> Tensor:
    return matrices[expert] if matrices.dim() == 3 else matrices


def experts_among(readers: Iterable[Reader]) -> list[ExpertLayer]:
    return [reader for reader in dict.fromkeys(readers) if isinstance(reader, ExpertLayer)]


def packs_for(model: PreTrainedModel, inputs: Sequence[Input], queries: Sequence[Query]) -> Iterator[Pack]:
    """An expert's rows do not say which token they are, so they could not be weighed."""
    return (plain_packs if experts_among(known.reader for known in inputs) else packs)(model, queries)


@dataclass
class Moment:
    layers: list[str]
    """The layers that read this input."""
    matrix: Tensor


class _Enough(Exception):
    """Ends a forward pass after the last layer of interest."""


@contextmanager
def _observing(
    model: PreTrainedModel,
    layers: Mapping[str, Reader],
    observe: Callable[[str, Tensor], None],
    observe_expert: Callable[[Product], None],
) -> Iterator[None]:
    def hook(name: str, _layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        observe(name, args[0])

    with evaluating(model), fast_linear(model), ExitStack() as hooks:
        for name, layer in layers.items():
            if isinstance(layer, nn.Module):
                hooks.enter_context(layer.register_forward_pre_hook(partial(hook, name)))
        if experts := experts_among(layers.values()):
            hooks.enter_context(separately(experts))
            hooks.enter_context(Products(experts, observe_expert))
        yield


def _rows(name: str, inputs: Tensor, tokens: int) -> Tensor:
    rows = inputs.flatten(0, -2)
    if len(rows) != tokens:
        raise InputError(f"{name} does not read each token once; leave it out of the scope.")
    return rows


def _inputs_by_shape(layers: Mapping[str, Reader], hidden: int) -> list[Input]:
    """For sizing a model without weights, which cannot make a pass. No two layers are taken to share an input."""
    found = []
    for reader in dict.fromkeys(layers.values()):
        weight = _weight_of(reader)
        width = weight.shape[0 if isinstance(reader, Conv1D) else -1]
        if isinstance(reader, ExpertLayer):
            width = weight.shape[-2:].numel() // hidden if reader.is_output else hidden
        names = [name for name in layers if layers[name] is reader]
        found.append(Input(names, reader, width, torch.float32, weight.device))
    return found


def distinct_inputs(model: PreTrainedModel, layers: Mapping[str, Reader]) -> list[Input]:
    """In the order of a forward pass, which is made on three tokens."""
    if model.device.type == "meta":
        return _inputs_by_shape(layers, model.get_input_embeddings().weight.shape[1])
    found: dict[Reader, Input] = {}
    routed: Counter[Reader] = Counter()
    last = None

    def add(names: list[str], rows: Tensor, is_transposed: bool) -> None:
        dtype, reader = torch.promote_types(rows.dtype, torch.float32), layers[names[0]]
        found[reader] = Input(names, reader, rows.shape[-1], dtype, rows.device, is_transposed)

    def observe(name: str, inputs: Tensor) -> None:
        nonlocal last
        if any(name in known.layers for known in found.values()):
            raise InputError(f"{name} is called twice in a forward pass; leave it out of the scope.")
        if inputs is last:
            next(reversed(found.values())).layers.append(name)
        else:
            add([name], _rows(name, last := inputs, 3), isinstance(layers[name], Conv1D))

    def observe_expert(seen: Product) -> None:
        nonlocal last
        routed[seen.layer], last = routed[seen.layer] + len(seen.inputs), None
        if seen.layer not in found:
            add([name for name in layers if layers[name] is seen.layer], seen.inputs, seen.is_transposed)

    with _observing(model, layers, observe, observe_expert):
        next(packs(model, [Query((0, 1, 2), ())])).logits(model)
    if unread := set(layers).difference(*(known.layers for known in found.values())):
        raise InputError(f"{min(unread)} is not called in a forward pass; leave it out of the scope.")
    return [
        replace(known, share=routed[reader] / 3 / known.shape[0]) if len(known.shape) == 3 else known
        for reader, known in found.items()
    ]


def enough_tokens(width: int) -> int:
    """For the moments of inputs so wide. More lower the drift of other rows by under 1%: see docs/scale.md."""
    return max(32_768, 12 * width)


def add_upper(matrix: Tensor, rows: Tensor, weights: Tensor, blocks: int = 4) -> None:
    """Add XᵀX, for X = weights·rows, to the blocks on and above the diagonal, which is 5/8 of the work."""
    width = -(-len(matrix) // blocks)
    columns = (rows * weights.to(matrix)).T.contiguous()  # As a linear layer, it can take `fast_linear`.
    columns = columns.to(factor_dtype(rows))
    for start in range(0, len(matrix), width):
        matrix[start : start + width, start:] += inner_products(
            columns[start : start + width], columns[start:]
        )


def _gather(
    model: PreTrainedModel, inputs: Sequence[Input], sequences: Sequences, processes: Processes
) -> list[Tensor]:
    """The upper triangles, from one pass that the processes share."""
    matrices = {known.layers[0]: known.zeros() for known in inputs}
    of_layer = {known.reader: matrices[known.layers[0]] for known in inputs}

    def observe(name: str, tensor: Tensor) -> None:
        rows = _rows(name, tensor, len(weights))
        with torch.autocast(rows.device.type, enabled=False):
            add_upper(matrices[name], rows, weights)
        if name == inputs[-1].layers[0]:
            raise _Enough

    def observe_expert(seen: Product) -> None:
        """The matrix that experts share is the mean of what theirs would be."""
        stack = of_layer[seen.layer]
        weight = (total * (1 if stack.dim() == 3 else seen.layer.count)) ** -0.5
        with torch.autocast(stack.device.type, enabled=False):
            add_upper(of_expert(stack, seen.expert), seen.inputs, stack.new_full((), weight))

    total, own = sum(map(len, sequences)), processes.share(sequences)
    bar = tqdm(
        desc="retain activations",
        total=len(own),
        unit="row",
        leave=False,
        delay=2,
        disable=processes.rank > 0,
    )
    with _observing(model, {known.layers[0]: known.reader for known in inputs}, observe, observe_expert), bar:
        for pack in packs_for(model, inputs, [Query(ids, ()) for ids in own]):
            weights = (pack.multiplicity[:, None].double() / total).sqrt()
            with suppress(_Enough):
                pack.logits(model)
            bar.update(len(pack.members))
    return [processes.sum(matrix) for matrix in matrices.values()]


def within(inputs: Sequence[Input], budget: float) -> Iterator[list[Input]]:
    """Runs of inputs whose matrices fit the budget together. One that is larger goes alone."""
    group: list[Input] = []
    for known in inputs:
        if group and sum(math.prod(one.shape) * one.dtype.itemsize for one in (*group, known)) > budget:
            yield group
            group = []
        group.append(known)
    if group:
        yield group


def mirrored(upper: Tensor) -> Tensor:
    """In place."""
    return upper.triu_().add_(upper.triu(1).mT)


def stream_moments(
    model: PreTrainedModel,
    inputs: Sequence[Input],
    sequences: Sequences,
    budget_gb: float = BUDGET_GB,
    processes: Processes = Processes(),  # noqa: B008, as it is frozen.
) -> Iterator[Moment]:
    """One moment per input, in no fixed order: those on disk, and then one pass for each budget's worth."""
    cache = MomentCache(model, sequences) if processes.is_first else None
    missing = []
    for known in inputs:
        if isinstance(known.reader, ExpertLayer):  # Their stacks would push all else out of the cache.
            missing.append(known)
            continue
        matrix = known.zeros()
        if processes.gather(cache is not None and cache.load(known.reader, matrix))[0]:
            yield Moment(known.layers, mirrored(processes.broadcast(matrix)))
        else:
            missing.append(known)
    for group in within(missing, 1e9 * budget_gb):
        matrices = _gather(model, group, sequences, processes)
        for known in group:
            if cache is not None and isinstance(known.reader, nn.Module):
                cache.store(known.reader, matrices[0])
            yield Moment(known.layers, mirrored(matrices.pop(0)))


def second_moments(
    model: PreTrainedModel, layers: Mapping[str, nn.Module], sequences: Sequences
) -> list[Moment]:
    """One moment per distinct input, over every token of the sequences, in at least float32."""
    inputs = distinct_inputs(model, layers)
    found = {moment.layers[0]: moment for moment in stream_moments(model, inputs, sequences)}
    return [found[known.layers[0]] for known in inputs]
