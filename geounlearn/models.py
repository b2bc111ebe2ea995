"""Loading causal language models, and finding their parts whatever the architecture."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import xxhash
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from geounlearn.compat import dtype_argument
from geounlearn.errors import InputError, check_range, first_line


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@contextmanager
def _loading(what: str, source: str | Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot load the {what} {str(source)!r} ({first_line(error)}); give a hub name or a model folder."
        ) from error


def load_tokenizer(
    model: str | Path | PreTrainedModel, tokenizer: str | Path | PreTrainedTokenizerBase | None = None
) -> PreTrainedTokenizerBase:
    """The given tokenizer, or else the one stored with the model."""
    if isinstance(tokenizer, PreTrainedTokenizerBase):
        return tokenizer
    source = tokenizer or (model if isinstance(model, str | Path) else model.name_or_path)
    if not source:
        raise InputError("The model was built in memory and names no tokenizer; pass tokenizer=.")
    with _loading("tokenizer of", source):
        loaded = AutoTokenizer.from_pretrained(str(source), trust_remote_code=False)
    if not loaded("a", add_special_tokens=False)["input_ids"]:
        raise InputError(
            f"{str(source)!r} holds no tokenizer files; pass tokenizer= with a hub name or folder."
        )
    return loaded


def load_model(
    model: str | Path | PreTrainedModel, dtype: torch.dtype | str | None = None
) -> PreTrainedModel:
    """Load onto the GPU if there is one. A model that is already loaded is returned as it is.

    Without `dtype`, a GPU gets the stored dtype and a CPU gets float32.
    """
    if not isinstance(model, str | Path):
        return model
    device = default_device()
    dtype = dtype or ("auto" if device.type == "cuda" else torch.float32)
    with _loading("model", model):
        loaded = AutoModelForCausalLM.from_pretrained(
            str(model), trust_remote_code=False, **dtype_argument(dtype)
        )
    return loaded.to(device)


def load_config(model: str | Path | PreTrainedModel) -> PretrainedConfig:
    """A model's shape, without its weights."""
    if not isinstance(model, str | Path):
        return model.config
    with _loading("model", model):
        return AutoConfig.from_pretrained(str(model), trust_remote_code=False)


def load_shape(model: str | Path) -> PreTrainedModel:
    """The model without its weights, for counting and naming them."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(load_config(model), trust_remote_code=False)


def find_blocks(model: PreTrainedModel) -> tuple[str, nn.ModuleList]:
    """The name and the list of the decoder blocks."""
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == model.config.num_hidden_layers:
            return name, module
    raise InputError(f"Cannot find the blocks of {type(model).__name__}; use a decoder-only language model.")


def keep_first_blocks(model: PreTrainedModel, count: int) -> None:
    """Cut the model, in place, to a shallower one that is quicker to experiment with."""
    _, blocks = find_blocks(model)
    check_range("blocks", count, 1, len(blocks))
    del blocks[count:]
    if vars(model.config).get("layer_types"):
        model.config.layer_types = model.config.layer_types[:count]
    model.config.num_hidden_layers = count


def fingerprint(model: nn.Module) -> str:
    """A hash of every parameter and buffer, with its name, dtype and shape."""
    digest = xxhash.xxh3_128()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.detach().reshape(-1).contiguous().view(torch.uint8).cpu().numpy().data)
    return digest.hexdigest()


def context_length(model: PreTrainedModel | PretrainedConfig) -> int | None:
    return getattr(getattr(model, "config", model), "max_position_embeddings", None)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout and no gradients inside; the model's mode comes back afterwards."""
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)
