"""The files of a submission to the harness's leaderboard."""

import html
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from geounlearn.errors import InputError
from geounlearn.plugins.checkout import quoted

COLUMNS = {
    "TOFU": ("forget_quality", "model_utility"),
    "MUSE": ("forget_knowmem_ROUGE", "forget_verbmem_ROUGE", "privleak", "retain_knowmem_ROUGE"),
}
# The model -> (the leaderboard's table, its group of columns)
BOARDS = {
    "open-unlearning/tofu_Llama-2-7b-chat-hf_full": ("TOFU, Llama-2-7b-chat", "forget10"),
    "open-unlearning/tofu_Llama-3.2-1B-Instruct_full": ("TOFU, Llama-3.2-1B-Instruct", "forget10"),
    "muse-bench/MUSE-News_target": ("MUSE", "News"),
    "muse-bench/MUSE-Books_target": ("MUSE", "Books"),
}
_HEADER = r"""#!/bin/bash
# Run from the harness's root, with geounlearn installed. Arguments are added as overrides.
set -e
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
hydra_here=$(printf %s "$here" | sed "s/'/\\\\'/g")  # To stand within Hydra's quotes."""


@dataclass(frozen=True)
class Entry:
    """One run. On the leaderboard it fills one group of columns."""

    name: str
    """The method's, unless the user gives another."""
    record: Mapping[str, Any]
    """As in `run.json`. What is not known is left out, but for `model` and `settings`."""
    scores: Mapping[str, float]
    script: str
    """Its part of `run.sh`, where `$name` is the method's name and `$here` the submission's folder."""
    weights: Path
    files: Mapping[str, str]
    """Those that the script reads: name -> text."""
    objection: str | None = None
    """Why the leaderboard does not take it."""
    search: str = "not stated."
    over_seeds: Mapping[str, str] | None = None

    @property
    def board(self) -> tuple[str, str] | None:
        return None if self.objection else BOARDS[self.record["model"]]

    @property
    def title(self) -> str:
        return ", ".join(self.board) if self.board else Path(self.record["model"]).name


def board_objection(model: str, scores: Mapping[str, float]) -> str | None:
    if model not in BOARDS:
        return f"it unlearned {model}, and the leaderboard takes, from the hub: {', '.join(BOARDS)}"
    return next((f"it has no {name}" for name in COLUMNS[BOARDS[model][0][:4]] if name not in scores), None)


def with_plugins(key: str, plugins: Sequence[Path]) -> tuple[list[str], dict[str, str]]:
    """The shell's word that sets `key` to the submission's copies of these files, and the copies."""
    for file in (file for file in plugins if not file.is_file() or file.suffix != ".py"):
        raise InputError(f"The run used the plugin {file}, which is no Python file now; put it back.")
    copies = {f"plugins/{file.name}": file.read_text(encoding="utf-8") for file in plugins}
    # Quoted for Hydra, and then escaped for the shell's double quotes.
    paths = ",".join("'$hydra_here/" + re.sub(r'([\\"$`])', r"\\\1", quoted(name)[1:]) for name in copies)
    return [f'"{key}=[{paths}]"'] * bool(copies), copies


def _number(name: str, value: float) -> str:
    return f"{value:.3g}" if name == "forget_quality" else f"{value:.2f}"


def _rows(name: str, entries: Sequence[Entry]) -> str:
    """A `<tr>` for each table. A group of columns that was not run stays empty."""
    lines, scores = [], {entry.board: entry.scores for entry in entries if entry.board}
    for table in dict.fromkeys(table for table, _ in scores):
        cells = [
            _number(column, scores[board][column]) if board in scores else ""
            for board in BOARDS.values()
            if board[0] == table
            for column in COLUMNS[table[:4]]
        ]
        cells = [f"  <th>{html.escape(name)}</th>", *(f"  <td>{cell}</td>" for cell in cells)]
        lines += [f"<!-- {table} -->", "<tr>", *cells, "</tr>"]
    return "".join(f"{line}\n" for line in lines)


def check_distinct(entries: Sequence[Entry]) -> None:
    if len({entry.title for entry in entries}) < len(entries):
        raise InputError("Two runs fill the same columns of the leaderboard; give one run for each model.")


def submission_files(
    name: str, entries: Sequence[Entry], search: str | None, address: str | None
) -> dict[str, str]:
    """File name -> text. `address` is that of the uploaded model."""
    source = files("geounlearn.plugins").joinpath("submission.md.j2").read_text(encoding="utf-8")
    readme = Environment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True).from_string(
        source
    )
    scripts = [f"{_HEADER}\nname={shlex.quote(name)}", *(entry.script for entry in entries)]
    written = {
        "README.md": readme.render(name=name, entries=entries, search=search, address=address),
        "run.sh": "\n\n".join(scripts) + "\n",
        "leaderboard_row.html": _rows(name, entries),
    }
    for file, text in (pair for entry in entries for pair in entry.files.items()):
        if written.setdefault(file, text) != text:
            raise InputError(f"Two runs need different files called {file}; submit them apart.")
    return {file: text for file, text in written.items() if text}
