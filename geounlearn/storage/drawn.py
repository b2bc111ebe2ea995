"""The rows that a run wrote itself. They hold what is to be forgotten, so they lie beside the model's folder."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

from geounlearn.rows import Row
from geounlearn.storage.files import json_lines, write_text


def _fields(row: Row) -> dict[str, Any]:
    if row.messages:
        return {"messages": row.messages, **({"tools": row.tools} if row.tools else {})}
    return {"text": row.answer} if row.question is None else {"question": row.question, "answer": row.answer}


def write_drawn(out: Path, **sets: Sequence[Row]) -> Path:
    """Into OUT.rows, or else OUT.rows-2 and so on: an earlier run's may have been edited."""
    out = out.resolve()
    folders = (out.with_name(f"{out.name}.rows{f'-{number}' * (number > 1)}") for number in count(1))
    folder = next(one for one in folders if not one.exists())
    folder.mkdir(mode=0o700)
    for name, rows in sets.items():
        write_text(folder / f"{name}.jsonl", json_lines(map(_fields, rows)), private=True)
    return folder
