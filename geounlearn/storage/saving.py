"""Saving a model as the folder that it came from, but for the weights that have changed.

`save_pretrained` alone writes the config and the tokenizer in the installed release's form, which an earlier one may
misread, and leaves out the licence and every tensor that the model's class does not use.
"""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from geounlearn.models import with_stored_template
from geounlearn.storage import source
from geounlearn.storage.dtypes import stored_dtypes
from geounlearn.storage.files import read_json, write_json
from geounlearn.storage.weights import write_weights

logger = logging.getLogger(__name__)
_DTYPE_KEYS = ("dtype", "torch_dtype")
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
_SET_IN_USE = (*_DTYPE_KEYS, *_TOKEN_KEYS, "architectures", "transformers_version", "use_cache")
"""Loading and `Trainer` set these."""


def _changed(stored: Mapping[str, Any], loaded: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """`stored`, with the settings that have been changed or removed since it was loaded."""
    merged = dict(stored)
    for key in (*now, *(loaded.keys() - now.keys())):
        first, value = loaded.get(key), now.get(key)
        if key.startswith("_") or key in _SET_IN_USE or value == first:
            continue
        if key not in now:
            merged.pop(key, None)
        elif key.endswith("_config") and isinstance(value, dict) and isinstance(first, dict):
            # Earlier releases stored some decoders' settings at the top.
            merged |= (
                {key: _changed(stored[key] or {}, first, value)}
                if key in stored
                else _changed({}, first, value)
            )
        else:
            merged[key] = value
    return merged


def _with_dtype(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    inner = {key: _with_dtype(value, name) for key, value in config.items() if isinstance(value, dict)}
    return {**config, **inner, **{key: name for key in _DTYPE_KEYS if key in config}}


def _write_config(file: Path, values: Mapping[str, Any], folder: Path) -> None:
    if values == read_json(file):
        shutil.copyfile(file, folder / file.name)
    else:
        write_json(folder / file.name, values)


def _copy(origin: Path, patterns: tuple[str, ...], folder: Path) -> None:
    for file in source.files_in(origin, patterns):
        (target := folder / file.relative_to(origin)).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, target)


def _depth(config: Any) -> int | None:
    return getattr(config.get_text_config(), "num_hidden_layers", None)


def _write_like(model: PreTrainedModel, origin: Path, folder: Path) -> None:
    config, stored = read_json(origin / "config.json"), source.tensors_in(origin)
    is_whole = config.get("model_type") == model.config.model_type  # Else its text decoder was loaded alone.
    loaded = type(model.config).from_pretrained(origin) if is_whole else model.config
    wider = stored_dtypes(model)
    is_rounded = all(torch.equal(weight, weight.to(to).to(weight.dtype)) for weight, to in wider.items())
    stored = stored if _depth(loaded) == _depth(model.config) else {}
    fits = write_weights(model, wider if is_rounded else {}, stored, folder)
    if stored and not fits:
        logger.warning(
            "The weights no longer fit the files in %s, so only those that were loaded are saved.", origin
        )
    if not (is_whole or fits):
        model.config.save_pretrained(folder)
        config = read_json(folder / "config.json")
    config = _changed(config, loaded.to_dict(), model.config.to_dict())
    if not (is_rounded and (fits or wider)):
        config = _with_dtype(config, str(model.dtype).removeprefix("torch."))
    _write_config(origin / "config.json", config, folder)
    if (file := origin / "generation_config.json").is_file():
        first, now = GenerationConfig.from_pretrained(origin), model.generation_config
        _write_config(file, _changed(read_json(file), first.to_dict(), now.to_dict()), folder)
    _copy(origin, (*source.PROCESSOR_FILES, *(["*.py"] if "auto_map" in config else [])), folder)


def _behaviour(tokenizer: PreTrainedTokenizerBase) -> tuple[Any, ...]:
    special = tokenizer.bos_token, tokenizer.eos_token, tokenizer("a b")["input_ids"]
    return tokenizer.get_added_vocab(), tokenizer.chat_template, *special


def write_tokenizer(
    tokenizer: PreTrainedTokenizerBase, folder: Path, config_from: Path | None = None
) -> None:
    """Its own files, unless it has been changed since it was loaded, or they need a config that is not there."""
    name = tokenizer.name_or_path
    origin = source.folder_of(name, "tokenizer_config.json") or source.folder_of(name)
    if (
        origin
        and (origin == config_from or "tokenizer_class" in read_json(origin / "tokenizer_config.json"))
        and _behaviour(tokenizer) == _behaviour(with_stored_template(type(tokenizer).from_pretrained(origin)))
    ):
        _copy(origin, source.TOKENIZER_FILES, folder)
    else:
        tokenizer.save_pretrained(folder, save_jinja_files=False)


def write_model(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, folder: Path) -> None:
    """Nothing is rounded: weights get the input's dtype only where `round_as_stored` has made them fit it."""
    folder.mkdir(parents=True, exist_ok=True)
    origin = source.origin_of(model)
    if origin and not hasattr(model, "peft_config"):
        _write_like(model, origin, folder)
    else:
        model.save_pretrained(folder)
    if origin:
        _copy(origin, source.LEGAL_FILES, folder)
    if adapter := source.folder_of(model.name_or_path, "adapter_config.json"):
        for file in source.files_in(adapter, source.LEGAL_FILES):
            shutil.copyfile(file, folder / f"{file.name}.adapter")
    if tokenizer is not None:
        write_tokenizer(tokenizer, folder, origin)
    for file in folder.glob("*.safetensors"):  # safetensors lets only the owner read.
        shutil.copymode(next(folder.glob("*config.json")), file)
