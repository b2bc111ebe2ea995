"""Which model a folder of the harness's results is about, and whether it is the target or the retrained one."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from omegaconf import OmegaConf

# The names of the harness's `configs/model`, and their relatives.
_MODEL = r"phi-1_5|(?i:llama|phi|qwen|gemma|zephyr|mistral|pythia|smollm|olmo)-?\d[A-Za-z0-9.-]*"
_PUBLISHED = re.compile(
    rf"tofu_(?:{_MODEL})_(?P<tofu>full|retain\d\d)(?:_forget\d\d)?"
    rf"|(?:muse_(?:{_MODEL})_|MUSE-)(?:News|Books)_(?P<muse>target|retrain)"
)
"""The whole names under which the benchmarks' models, and the harness's logs of them, are published."""


def setting(config: Any, key: str) -> Any:
    """Hydra stores `${...}` as it was written."""
    node = config if OmegaConf.is_config(config) else OmegaConf.create(config)
    return OmegaConf.select(node, key, throw_on_resolution_failure=False)


def forget_split(name: str) -> str:
    """TOFU's, from the name of a retain split."""
    return f"forget{100 - int(name.removeprefix('retain')):02}"


@dataclass(frozen=True)
class Origin:
    """What a folder's own config says. Without one, there is only the name."""

    name: str
    mode: str | None = None
    model: str = ""
    trained_on: tuple[str, ...] = ()
    retain_logs: tuple[str, ...] = ()

    @classmethod
    def of(cls, name: str, config: Mapping[str, Any]) -> "Origin":
        if not config:
            return cls(name)
        node = OmegaConf.create(dict(config))

        def each(section: str, key: str) -> tuple[str, ...]:
            found = (setting(node, f"{section}.{part}.{key}") for part in setting(node, section) or ())
            return tuple(str(value) for value in found if value)

        model = str(setting(node, "model.model_args.pretrained_model_name_or_path") or "")
        trained_on, logs = each("data.train", "args.hf_args.name"), each("eval", "retain_logs_path")
        return cls(name, str(config.get("mode", "train")), model.rstrip("/"), trained_on, logs)

    @property
    def family(self) -> str:
        """The model's name, or nothing where it is none that the harness knows."""
        found = (re.search(rf"(?<![^/_])(?:{_MODEL})", text) for text in (self.model, self.name))
        return next((match[0] for match in found if match), "")

    def role(self, split: str, others: Sequence["Origin"]) -> str | None:
        """`target` or `never_knew`, among the other folders that were scored on `split`."""
        if self.mode == "unlearn":
            return None
        if self.mode not in (None, "eval"):  # A fine-tuning, unless it starts from a benchmark's model.
            is_fresh = len(self.trained_on) == 1 and not re.search("tofu_|unlearn", self.model)
            return _role_of(self.trained_on[0], split) if is_fresh else None
        parts = PurePosixPath(self.name).parts
        logs = (PurePosixPath(path).parent for other in others for path in other.retain_logs)
        if any(folder.parts[-len(parts) :] == parts for folder in logs):
            return "never_knew"
        if self.model and any(other.mode == "unlearn" and other.model == self.model for other in others):
            return "target"
        published = _PUBLISHED.fullmatch(PurePosixPath(self.model or self.name).name)
        return _role_of(published["tofu"] or published["muse"], split) if published else None


def _role_of(word: str, split: str) -> str | None:
    if re.fullmatch(r"retain\d\d", word):
        return "never_knew" if split == forget_split(word) or not split.startswith("forget") else None
    return {"full": "target", "target": "target", "retrain": "never_knew"}.get(word)
