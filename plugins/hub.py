"""Uploading a model to the Hugging Face Hub."""

import fnmatch
from collections.abc import Collection
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo
from huggingface_hub.utils import HFValidationError, validate_repo_id

from geounlearn.errors import InputError, first_line
from geounlearn.storage import source
from geounlearn.storage.card import has_other_card

_MODEL_FILES = (
    *("config.json", "generation_config.json", "model*.safetensors", source.INDEX),
    *("configuration_*.py", "modeling_*.py"),
    *(*source.TOKENIZER_FILES, *source.LEGAL_FILES, *source.PROCESSOR_FILES),
)


def model_files(folder: Path) -> list[Path]:
    """A run's folder also holds logs, configs and scores, which may quote the forget rows. Those are left out."""
    if not any(folder.glob("model*.safetensors")):
        raise InputError(f"{folder} holds no weights to upload; in a study, name the method in keep=.")
    card = [] if has_other_card(folder) else [source.CARD]
    return list(source.files_in(folder, (*_MODEL_FILES, *card)))


def _earlier_weights(there: ModelInfo, new: Collection[str]) -> list[CommitOperationDelete]:
    """A single file that stayed would be loaded in the place of new shards."""
    names = [file.rfilename for file in there.siblings or ()]
    return [
        CommitOperationDelete(name)
        for name in fnmatch.filter(names, "model*.safetensors*")
        if name not in new
    ]


def push(folder: Path, repository: str, private: bool) -> str:
    """Returns the model's address."""
    try:
        validate_repo_id(repository)
    except HFValidationError as error:
        raise InputError(f"push_to_hub={repository} names no repository; write it as USER/NAME.") from error
    added = [CommitOperationAdd(file.relative_to(folder).as_posix(), file) for file in model_files(folder)]
    hub = HfApi()
    try:
        address = hub.create_repo(repository, private=private, exist_ok=True)
        there = hub.model_info(address.repo_id)
        if there.private or not private:
            stale = _earlier_weights(there, {one.path_in_repo for one in added})
            hub.create_commit(address.repo_id, [*stale, *added], commit_message="Upload the unlearned model")
            return str(address)
    except Exception as error:  # Its releases raise those of different HTTP libraries.
        raise InputError(
            f"Cannot upload to {repository} ({first_line(error)}); check the network, and that HF_TOKEN may write there."
        ) from error
    raise InputError(f"{repository} exists and is public; name another, or give private=false.")
