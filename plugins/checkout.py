"""Finding an open-unlearning checkout, and running its scripts from a folder of ours."""

import json
import os
import re
import runpy
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from geounlearn.errors import InputError
from geounlearn.storage.files import json_lines, write_text

PROJECT = "https://github.com/locuslab/open-unlearning"
# File -> what we rely on in it.
_EXPECTED = {
    "src/train.py": "get_evaluators",
    "src/eval.py": "get_evaluators",
    "src/trainer/__init__.py": "TRAINER_REGISTRY",
    "src/evals/__init__.py": "EVALUATOR_REGISTRY",
    "configs/unlearn.yaml": "trainer",
}
_CPU_MODEL = ["++model.model_args.attn_implementation=sdpa", "++model.model_args.torch_dtype=float32"]
CPU_OVERRIDES = {
    "train": [
        *_CPU_MODEL,
        "++trainer.args.warmup_epochs=0",
        "trainer.args.optim=adamw_torch_fused",
        "trainer.args.bf16=false",
        "trainer.args.bf16_full_eval=false",
    ],
    "eval": [*_CPU_MODEL, "model.model_args.device_map=cpu"],
}


def quoted(value: object) -> str:
    """Any text as one value in Hydra's override grammar."""
    return QuotedString(str(value).replace("${", "\\${"), Quote.single).with_quotes()


def hydra_value(value: Any) -> str:
    """A setting as a command line of Hydra's, or of ours, reads it back."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{hydra_value(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(hydra_value, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    is_word = re.fullmatch(r"[A-Za-z_/][\w./-]*", value, re.ASCII)
    return (
        value if is_word and value.lower() not in ("true", "false", "null", "inf", "nan") else quoted(value)
    )


def run_logged(what: str, command: Sequence[str], cwd: Path, log: Path, **variables: str) -> None:
    """Its standard input stays open while we live, so that it can tell when we have been killed."""
    streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with (
        log.open("w", encoding="utf-8") as file,
        subprocess.Popen(command, cwd=cwd, env=os.environ | variables, stdout=file, **streams) as process,
    ):
        status = process.wait()
    if status:
        lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
        said = (
            line
            for line in reversed(lines)
            if re.search("Error|Exception", line) and "ChildFailed" not in line
        )
        raise InputError(f"{what} failed ({next(said, f'status {status}').strip()}); see {log}.")


def run_script(command: Sequence[str]) -> None:
    """A script of the harness with its arguments, in this process."""
    sys.argv, sys.dont_write_bytecode = list(command), True
    sys.path.insert(0, str(Path(command[0]).parent))
    runpy.run_path(command[0], run_name="__main__")


def model_overrides(model: str | Path) -> list[str]:
    """Put a hub name or an absolute folder in place of the harness's model and tokenizer."""
    return [
        f"model.{part}_args.pretrained_model_name_or_path={quoted(model)}" for part in ("model", "tokenizer")
    ]


def write_data_set(folder: Path, configs: Mapping[str, Mapping[str, Sequence[Mapping[str, Any]]]]) -> None:
    """Write {config: {split: rows}} for `load_dataset`.

    In the working directory, `locuslab/TOFU` then stands in for the hub data set of that name.
    """
    folder.mkdir(parents=True, exist_ok=True)
    listed = []
    for config, splits in configs.items():
        files = [{"split": split, "path": f"{config}-{split}.jsonl"} for split in splits]
        for file in files:
            write_text(folder / file["path"], json_lines(splits[file["split"]]), private=True)
        listed.append({"config_name": config, "data_files": files})
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(listed)}\n---\n", encoding="utf-8")


@dataclass(frozen=True)
class Checkout:
    home: Path

    @classmethod
    def find(cls, given: str | Path | None = None) -> "Checkout":
        named = given or os.environ.get("OPEN_UNLEARNING_HOME")
        if not named:
            raise InputError(
                f"No harness is named; give harness=DIR or set OPEN_UNLEARNING_HOME (see {PROJECT})."
            )
        home = Path(named).expanduser().resolve()
        for file, needed in _EXPECTED.items():
            if not (home / file).is_file():
                raise InputError(
                    f"{named} is no open-unlearning checkout (it has no {file}); get one from {PROJECT}."
                )
            if needed not in (home / file).read_text(encoding="utf-8"):
                raise InputError(
                    f"The checkout in {named} is not supported ({file} has no {needed}); update it to d3d7cf9 or later."
                )
        return cls(home)

    def command(self, script: str, arguments: Sequence[str], through: Sequence[str] = ()) -> list[str]:
        """`src/<script>.py` with this Python, or after the words `through`. Nothing is written in the checkout."""
        import torch

        options = [word for word in arguments if word.startswith("-")]
        overrides = [word for word in arguments if not word.startswith("-")]
        on_cpu = [] if torch.cuda.is_available() else CPU_OVERRIDES[script]
        start = through or [sys.executable, "-B"]
        return [*start, str(self.home / "src" / f"{script}.py"), *options, *on_cpu, *overrides]

    def run(
        self, script: str, arguments: Sequence[str], cwd: Path, log: Path, through: Sequence[str] = ()
    ) -> list[str]:
        """Returns the command."""
        command = self.command(script, arguments, through)
        # datasets caches a local data set by its name, whatever the files hold.
        cache = str(cwd.resolve() / "datasets-cache")
        run_logged(f"The harness's {script}.py", command, cwd, log, HF_DATASETS_CACHE=cache)
        return command
