"""A study's rows, divided by author."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from geounlearn import authors, tofu
from geounlearn.errors import InputError
from geounlearn.eval_ext.benchmarks.data import read_splits
from geounlearn.outputs import write_text
from geounlearn.rows import Row, check_disjoint
from geounlearn.studies.preset import Preset

Rows = list[dict[str, Any]]
Splits = Mapping[str, Rows]
"""Role -> rows: `forget`, `retain`, `unseen`, and those that benchmark metrics need."""


def _authors(preset: Preset, count: int) -> list[Rows]:
    most = tofu.ROWS_PER_AUTHOR if preset.data else authors.ROWS_PER_AUTHOR
    if preset.authors.rows > most:
        raise InputError(f"An author has {most} rows; set authors.rows to at most that.")
    if preset.data is None:
        return authors.fictitious_authors(count, preset.seed)
    records = tofu.read_split(preset.data, f"{preset.split}_perturbed")
    if len(records) < count * most:
        raise InputError(
            f"{preset.split} has {len(records) // most} authors and the study needs {count}; use fewer."
        )
    for record in records:
        Row.of(record), Row.of(record, question="paraphrased_question")
    return [[dict(record.fields) for record in records[i * most : (i + 1) * most]] for i in range(count)]


def _divide(people: list[Rows], preset: Preset) -> dict[str, Rows]:
    forget, unseen = preset.authors.forget, preset.authors.unseen
    parts = {
        "forget": people[:forget],
        "unseen": people[forget:][:unseen],
        "retain": people[forget + unseen :],
    }
    return {
        role: [row for person in part for row in person[: preset.authors.rows]]
        for role, part in parts.items()
    }


def make_splits(preset: Preset, extra_roles: Iterable[str], tuned: bool) -> dict[str, Splits]:
    """The rows that are `reported`, and with `tuned` those for `tuning`.

    Tuning forgets and scores authors from the reported retain set, so no reported axis takes part in it.
    """
    sizes, extra = preset.authors, set(extra_roles) - {"forget", "retain"}
    scored, count = sizes.forget + sizes.unseen, sizes.forget + sizes.unseen + sizes.retain
    people = _authors(preset, count)
    reported = _divide(people, preset)
    forget, retain, unseen = (
        [Row(row["question"], row["answer"], f"{role} row {n}") for n, row in enumerate(reported[role], 1)]
        for role in ("forget", "retain", "unseen")
    )
    check_disjoint(forget, retain + unseen)
    if preset.data is not None:
        others = read_splits("tofu", sorted(extra), preset.data, preset.split)
        reported |= {role: [dict(record.fields) for record in records] for role, records in others.items()}
    elif extra - {"holdout"}:
        raise InputError(
            f"A metric reads TOFU's {min(extra - {'holdout'})}, which generated authors lack; give data=."
        )
    elif extra:
        reported["holdout"] = _divide(_authors(preset, count + sizes.forget)[count:], preset)["forget"]
    if "holdout" in reported:
        reported["holdout"] = reported["holdout"][: len(forget)]
    if not tuned:
        return {"reported": reported}
    if sizes.retain < scored:
        raise InputError(
            f"Tuning takes its {scored} authors from the retained ones; raise authors.retain to that."
        )
    return {"reported": reported, "tuning": _divide(people[scored:] + people[:scored], preset)}


def write_splits(folder: Path, splits: Mapping[str, Splits]) -> None:
    """`<folder>/<stage>/<role>.jsonl`"""
    for stage, roles in splits.items():
        (folder / stage).mkdir(parents=True, exist_ok=True)
        for role, rows in roles.items():
            lines = (json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
            write_text(folder / stage / f"{role}.jsonl", "".join(lines))
