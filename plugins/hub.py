"""Uploading a model to the Hugging Face Hub."""

import re
from collections.abc import Collection
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, ModelInfo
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


def _check_existing(found: ModelInfo, private: bool, added: Collection[str]) -> None:
    """A repository that is there already keeps its visibility and its other files."""
    if private and not found.private:
        raise InputError(f"{found.id} exists and is public; name a new repository, or give private=false.")
    for name in (file.rfilename for file in found.siblings or ()):
        if name not in added and re.fullmatch(r"(pytorch_)?model.*\.(safetensors|bin)", name):
            raise InputError(
                f"{found.id} holds {name}, which would stay beside these weights and may load in their place; "
                "name a new repository, or delete that file."
            )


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
        _check_existing(hub.model_info(address.repo_id), private, {file.path_in_repo for file in added})
        hub.create_commit(address.repo_id, added, commit_message="Upload the unlearned model")
    except InputError:
        raise
    except Exception as error:  # Its releases raise those of different HTTP libraries.
        raise InputError(
            f"Cannot upload to {repository} ({first_line(error)}); check the network, and that HF_TOKEN may write there."
        ) from error
    return str(address)
