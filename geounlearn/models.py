"""Loading causal language models, and finding their parts whatever the architecture."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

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
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file

from geounlearn.compat import dtype_argument, vision_language_class, without_hub_kernels
from geounlearn.errors import InputError, check_range
from geounlearn.forward.kernels import fast_linear, without_cudnn_attention
from geounlearn.forward.packing import common_prefix
from geounlearn.trust import loading, trusted

LINEAR_LAYERS = (nn.Linear, Conv1D)
"""`Conv1D`, which GPT-2 uses, stores its weight transposed."""


def matrix(layer: nn.Module) -> torch.Tensor:
    """[outputs, inputs] A view of a linear layer's weight."""
    weight = cast(torch.Tensor, layer.weight)
    return weight.T if isinstance(layer, Conv1D) else weight


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _file(name: str, file: str) -> str | None:
    """The path of a file that a model may lack. Without a network, one that is not in the cache is lacking."""
    return cached_file(
        name, file, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )


def adapter_base(source: str | Path) -> str | None:
    """The model that a LoRA folder, or another of peft's, was trained on."""
    with loading("model", source) as name:
        file = _file(name, "adapter_config.json")
    if not file:
        return None
    if any(Path(file).parent.glob("model*.safetensors")):
        raise InputError(f"{str(source)!r} holds both an adapter and whole weights; move one of them out.")
    with loading("adapter", source, f"mend {file}"):
        base = json.loads(Path(file).read_bytes()).get("base_model_name_or_path")
    if not base or Path(base).resolve() == Path(name).resolve():
        raise InputError(
            f"The adapter {str(source)!r} names no base model; set base_model_name_or_path in {file}."
        )
    return base


def _stored_template(name: str) -> str | None:
    if file := _file(name, "chat_template.jinja"):
        return Path(file).read_text(encoding="utf-8")
    file = _file(name, "chat_template.json")
    return json.loads(Path(file).read_bytes())["chat_template"] if file else None


def with_stored_template(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """A vision model may keep its chat template for its processor only, and transformers 4.45 reads no .jinja file."""
    tokenizer.chat_template = tokenizer.chat_template or _stored_template(tokenizer.name_or_path)
    return tokenizer


def load_tokenizer(
    model: str | Path | PreTrainedModel, tokenizer: str | Path | PreTrainedTokenizerBase | None = None
) -> PreTrainedTokenizerBase:
    """The given tokenizer, or else the one stored with the model, or with the base model of an adapter."""
    if isinstance(tokenizer, PreTrainedTokenizerBase):
        return tokenizer
    source = tokenizer or (model if isinstance(model, str | Path) else model.name_or_path)
    if not source:
        raise InputError("The model was built in memory and names no tokenizer; pass tokenizer=.")
    with loading(
        "tokenizer of", source, "give a hub name or a model folder, as model= or tokenizer="
    ) as name:
        if not _file(name, "tokenizer_config.json") and (base := adapter_base(source)):
            _stored_config(source)  # It says so if the base model has gone.
            inherited = load_tokenizer(model, base)
            inherited.chat_template = _stored_template(name) or inherited.chat_template
            return inherited
        loaded = with_stored_template(AutoTokenizer.from_pretrained(name, trust_remote_code=trusted("code")))
    if not loaded("a", add_special_tokens=False)["input_ids"]:
        raise InputError(
            f"{str(source)!r} holds no tokenizer files; pass tokenizer= with a hub name or folder."
        )
    if (known := _vocabulary(model)) and loaded.vocab_size > known:
        raise InputError(
            f"The tokenizer {str(source)!r} has {loaded.vocab_size} tokens and the model {known}; "
            "give the model's own as tokenizer=."
        )
    return loaded


def _vocabulary(model: str | Path | PreTrainedModel) -> int | None:
    try:
        return getattr(load_config(model), "vocab_size", None)
    except InputError:  # `load_model` reports the cause.
        return None


def check_unquantised(model: str | Path | PreTrainedModel) -> None:
    """Of a name or a folder, only the config is read."""
    if isinstance(model, str | Path):
        is_quantised = bool(getattr(_stored_config(model), "quantization_config", None))
    else:
        is_quantised = getattr(model, "is_quantized", False)
    if is_quantised:
        raise InputError(
            "The model is quantised, and rounding would undo a change to it; give the unquantised one."
        )


def _stored_config(model: str | Path) -> PretrainedConfig:
    if base := adapter_base(model):
        remedy = "set base_model_name_or_path in its adapter_config.json"
        reading = loading(f"base model of the adapter {str(model)!r},", base, remedy)
    else:
        reading = loading("model", model)
    with reading as name:
        config = AutoConfig.from_pretrained(name, trust_remote_code=trusted("code"))
    if any(kind.endswith("ForMaskedLM") for kind in config.architectures or ()):
        raise InputError(f"{str(model)!r} is a masked language model; give a causal one.")
    if getattr(config, "is_encoder_decoder", False):
        raise InputError(f"{str(model)!r} is an encoder-decoder model; give a decoder-only one.")
    return config


def _auto_class(config: PretrainedConfig) -> Any:
    """`AutoModelForCausalLM` refuses some vision-language models, and drops the vision tower of others."""
    whole = vision_language_class()
    has_tower = hasattr(config, "vision_config") and type(config) in whole._model_mapping
    return whole if has_tower else AutoModelForCausalLM


def _untie_adapted(model: PreTrainedModel) -> None:
    """Merging an adapter into a head that shares the embedding's weight would change both."""
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    embedding, head = bare = [getattr(end, "base_layer", end) for end in ends]
    if bare != ends and head.weight is embedding.weight:
        head.weight = nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = load_config(model).tie_word_embeddings = False


def _with_adapter(base: PreTrainedModel, adapter: str | Path, may_round: bool) -> PreTrainedModel:
    """Merged, unless that would round the adapter's change unasked."""
    from peft import PeftModel

    has_tokenizer = _file(str(adapter), "tokenizer_config.json")
    if has_tokenizer and (tokens := len(load_tokenizer(adapter))) > len(base.get_input_embeddings().weight):
        base.resize_token_embeddings(tokens)  # As peft's own loader does. The adapter holds the new rows.
    with (
        loading("adapter", adapter, "merge it with the code that trained it", weights=True) as name,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", ".*missing adapter keys")
        adapted = PeftModel.from_pretrained(base, name, torch_device="cpu")
    if adapted.active_peft_config.is_prompt_learning:
        raise InputError(
            f"The adapter {str(adapter)!r} is a learnt prompt; give a LoRA adapter or a whole model."
        )
    model: PreTrainedModel = adapted.get_base_model()
    if not getattr(base, "is_quantized", False) and (may_round or base.dtype.itemsize >= 4):
        _untie_adapted(model)
        model = adapted.merge_and_unload()
        vars(model).pop("peft_config", None)
        model.requires_grad_(True)
    model.name_or_path = name
    return model


def load_model(
    model: str | Path | PreTrainedModel, dtype: torch.dtype | str | None = None
) -> PreTrainedModel:
    """Load onto the GPU if there is one. A model that is already loaded is returned as it is.

    Without `dtype`, a GPU gets the stored dtype and a CPU gets float32. An adapter comes with its base model.
    """
    if not isinstance(model, str | Path):
        return model
    if base := adapter_base(model):
        if not find_spec("peft"):
            raise InputError(f"{str(model)!r} is an adapter, which needs peft; run pip install peft.")
        _stored_config(model)  # It says so if the base model has gone.
        return _with_adapter(load_model(base, dtype), model, dtype is not None)
    device = default_device()
    dtype = dtype or ("auto" if device.type == "cuda" else torch.float32)
    dtype = getattr(torch, dtype) if isinstance(dtype, str) and dtype != "auto" else dtype
    options = dtype_argument(dtype) | ({} if trusted("code") else without_hub_kernels())
    with loading("model", model, weights=True) as name:
        loaded, report = _auto_class(_stored_config(model)).from_pretrained(
            name, trust_remote_code=trusted("code"), output_loading_info=True, **options
        )
    # transformers only warns of this, and goes on with random weights.
    if missing := [name for name, _ in loaded.named_parameters() if name in report["missing_keys"]]:
        raise InputError(
            f"{str(model)!r} has no weights for {missing[0]}; give a whole causal language model."
        )
    is_placed = getattr(loaded, "quantization_method", None) == "bitsandbytes"  # And cannot be moved.
    return loaded if is_placed else loaded.to(device)


def load_config(model: str | Path | PreTrainedModel) -> PretrainedConfig:
    """The shape of a model's text decoder, without its weights."""
    return (_stored_config(model) if isinstance(model, str | Path) else model.config).get_text_config()


def load_shape(model: str | Path | PreTrainedModel) -> PreTrainedModel:
    """The model without its weights, for counting and naming them. A loaded one is returned as it is."""
    if not isinstance(model, str | Path):
        return model
    config = _stored_config(model)
    with loading("model", model), torch.device("meta"):
        return _auto_class(config).from_config(config, trust_remote_code=trusted("code"))


def find_blocks(model: PreTrainedModel) -> tuple[str, nn.ModuleList]:
    """The name and the list of the text decoder's blocks: the nearest to the token embedding."""
    count, embedding = load_config(model).num_hidden_layers, model.get_input_embeddings()
    modules = dict(model.named_modules())
    home = next(name for name, module in modules.items() if module is embedding).split(".")
    lists = [name for name, one in modules.items() if isinstance(one, nn.ModuleList) and len(one) == count]
    if not lists:
        raise InputError(
            f"Cannot find the blocks of {type(model).__name__}; use a decoder-only language model."
        )
    name = max(lists, key=lambda name: common_prefix(name.split("."), home))
    return name, modules[name]


def text_decoder(model: PreTrainedModel) -> nn.Module:
    """The module that holds the blocks."""
    return model.get_submodule(find_blocks(model)[0].rpartition(".")[0])


def text_parameters(model: PreTrainedModel) -> list[nn.Parameter]:
    """All but those of a vision or audio tower, which no text reaches."""
    if load_config(model) is model.config:
        return list(model.parameters())
    return list(nn.ModuleList([text_decoder(model), model.get_output_embeddings()]).parameters())


def keep_first_blocks(model: PreTrainedModel, count: int) -> None:
    """Cut the model, in place, to a shallower one that is quicker to experiment with."""
    _, blocks = find_blocks(model)
    check_range("blocks", count, 1, len(blocks))
    del blocks[count:]
    config = load_config(model)
    if vars(config).get("layer_types"):
        config.layer_types = config.layer_types[:count]
    config.num_hidden_layers = count


def fingerprint(model: nn.Module) -> str:
    """A hash of every parameter and buffer, with its name, dtype and shape."""
    digest = xxhash.xxh3_128()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.detach().reshape(-1).contiguous().view(torch.uint8).cpu().numpy().data)
    return digest.hexdigest()


def context_length(model: PreTrainedModel | PretrainedConfig) -> int | None:
    return getattr(getattr(model, "config", model).get_text_config(), "max_position_embeddings", None)


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """Inside, no parameter requires a gradient."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)


@contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """Each module's mode comes back afterwards."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        model.eval()
        for module in training:
            module.training = True


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout and no gradients inside."""
    with _without_dropout(model), torch.no_grad(), without_cudnn_attention():
        yield


@contextmanager
def differentiating(model: PreTrainedModel, is_sharded: bool = False) -> Iterator[None]:
    """Gradients and no dropout inside. Checkpointing, which transformers does in training mode only, stays on."""
    recomputed = [module for module in model.modules() if getattr(module, "gradient_checkpointing", False)]
    kernels = nullcontext() if recomputed or is_sharded else fast_linear(model)
    with _without_dropout(model), torch.enable_grad(), kernels:
        for module in recomputed:
            module.training = True
        yield
