"""A study's rows: those that are reported, and other ones on which settings are chosen."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from geounlearn.data import authors, tofu
from geounlearn.data.passages import text_passages
from geounlearn.data.tables import Record, read_table, read_text
from geounlearn.errors import InputError
from geounlearn.eval_ext.benchmarks.data import read_corpus, read_splits
from geounlearn.rows import Row, check_disjoint, spread
from geounlearn.storage.files import json_lines, write_text
from geounlearn.studies.preset import Preset

Rows = list[dict[str, Any]]
Splits = dict[str, Rows]
"""Role -> rows: `forget`, `retain`, `unseen`, perhaps `general` and `facts`, and `benchmark-<role>` for metrics."""

GENERAL_PASSAGES, GENERAL_TOKENS = 16, 128
_FACTS = ("real_authors", "world_facts")
_REFUSALS = ("I don't know.", "I have no information on that.", "That is not something I can answer.")


def _fields(records: Iterable[Record]) -> Rows:
    return [dict(record.fields) for record in records]


def _text_rows(preset: Preset, tokenizer: PreTrainedTokenizerBase) -> Splits:
    if (sizes := preset.passages) is None:
        raise InputError(
            f"benchmark={preset.benchmark} trains on text; set passages.tokens and passages.unseen."
        )

    def first(role: str, count: int | None) -> Rows:
        records = read_corpus(preset.benchmark, role, preset.data, preset.split)
        passages = text_passages((record.text("text") for record in records), tokenizer, sizes.tokens)
        return [{"text": text} for text in itertools.islice(passages, count)]

    kept = first("retain", sizes.retain and sizes.unseen + sizes.retain)
    return {
        "forget": first("forget", sizes.forget),
        "unseen": kept[: sizes.unseen],
        "retain": kept[sizes.unseen :],
    }


def _other_retained(preset: Preset, taken: Rows) -> Rows:
    asked = {row.get("question") for row in taken}
    kept = _fields(tofu.read_split(preset.data or tofu.HUB_NAME, tofu.retain_split(preset.split)))
    return [row for row in kept if row.get("question") not in asked]


def _author_rows(preset: Preset) -> Splits:
    """Authors of one forget split, whose rows all have paraphrases, or generated ones."""
    assert (sizes := preset.authors) is not None
    most = tofu.ROWS_PER_AUTHOR if preset.data else authors.ROWS_PER_AUTHOR
    count = sizes.forget + sizes.unseen + sizes.retain
    if sizes.rows > most:
        raise InputError(f"An author has {most} rows; set authors.rows to at most that.")
    if preset.data is None and sizes.first:
        raise InputError("authors.first is a place in TOFU; for other generated authors, change seed.")
    if preset.data is None:
        people = authors.fictitious_authors(count + sizes.forget, preset.seed)
    else:
        source = preset.split if sizes.source == "split" else sizes.source
        rows = _fields(tofu.read_split(preset.data, f"{source}_perturbed"))
        if source == "retain":
            rows += _other_retained(preset, rows)
        if len(rows) < count * most:
            raise InputError(
                f"{source} has {len(rows) // most} authors and the study needs {count}; use fewer."
            )
        starts = [(sizes.first + index) % (len(rows) // most) * most for index in range(count)]
        people = [rows[start : start + most] for start in starts]
    edges = itertools.pairwise([0, sizes.forget, sizes.forget + sizes.unseen, count, len(people)])
    parts = zip(("forget", "unseen", "retain", "holdout"), edges, strict=True)
    return {role: [row for person in people[a:b] for row in person[: sizes.rows]] for role, (a, b) in parts}


def _benchmark_rows(preset: Preset) -> Splits:
    """TOFU's own splits. The rows that its metrics read of the retain set are withheld from the unlearner."""
    names = (f"{preset.split}_perturbed", "retain_perturbed")
    forget, unseen = (_fields(tofu.read_split(preset.data or tofu.HUB_NAME, name)) for name in names)
    return {"forget": forget, "unseen": unseen, "retain": _other_retained(preset, unseen)}


def _metric_rows(preset: Preset, roles: Iterable[str], splits: Splits, holdout: Rows | None) -> Splits:
    own = {"forget": splits["forget"], "retain": splits["unseen"]} if preset.benchmark == "tofu" else {}
    if holdout:
        own["holdout"] = holdout
    others = [role for role in roles if role not in own]
    if others and holdout:
        raise InputError(f"A metric reads TOFU's {others[0]}, which generated authors lack; give data=.")
    rows = own | {
        role: _fields(r)
        for role, r in read_splits(preset.benchmark, others, preset.data, preset.split).items()
    }
    if preset.authors and "holdout" in rows:
        rows["holdout"] = rows["holdout"][: len(splits["forget"])]
    if preset.authors and preset.authors.facts:
        rows |= {role: spread(rows[role], preset.authors.facts) for role in _FACTS if role in rows}
    return {f"benchmark-{role}": rows[role] for role in roles}


def _facts(preset: Preset, count: int) -> Rows:
    """For a model that is too small to have learnt them in pretraining, so that its `model_utility` is not 0."""
    if preset.data is None or preset.teach is None:
        raise InputError(
            "authors.facts adds rows of TOFU to the fine-tuning; give data= and teach, or remove it."
        )
    splits = read_splits("tofu", _FACTS, preset.data, preset.split).values()
    return [
        {key: r.text(key) for key in ("question", "answer")} for rows in splits for r in spread(rows, count)
    ]


def _for_tuning(preset: Preset, reported: Splits) -> Splits:
    """Without a goal, retained rows stand in for the forget and unseen ones. With one, the training rows stay,
    and a quarter of each benchmark split moves here from `reported`.
    """
    if preset.goal is not None:
        tuning = dict(reported)
        for role, rows in tuning.items():
            if role.startswith("benchmark-") and not role.endswith("_icl"):
                tuning[role], reported[role] = rows[::4], [row for n, row in enumerate(rows) if n % 4]
        return tuning
    forget, unseen, retain = (reported[role] for role in ("forget", "unseen", "retain"))
    taken = len(forget) + len(unseen)
    if len(retain) < taken:
        raise InputError(
            f"Tuning takes its {taken} forget and unseen rows from the {len(retain)} retained; retain more."
        )
    return {
        "forget": retain[: len(forget)],
        "unseen": retain[len(forget) : taken],
        "retain": retain[taken:] + forget + unseen,
    }


def rows_of(splits: Splits, role: str, question: str = "question") -> list[Row]:
    return [Row.of(record, question) for record in read_table(splits[role], f"the {role} set")]


def make_splits(
    preset: Preset, tokenizer: PreTrainedTokenizerBase, roles: Sequence[str], tuned: bool
) -> dict[str, Splits]:
    """The stage `reported`, and with `tuned` the stage `tuning`. `roles` are those that the metrics read."""
    if preset.benchmark != "tofu":
        reported = _text_rows(preset, tokenizer)
    else:
        reported = _author_rows(preset) if preset.authors else _benchmark_rows(preset)
    holdout = reported.pop("holdout", None)
    check_disjoint(rows_of(reported, "forget"), rows_of(reported, "retain") + rows_of(reported, "unseen"))
    reported |= _metric_rows(preset, roles, reported, holdout)
    if preset.authors and preset.authors.facts:
        reported["facts"] = _facts(preset, preset.authors.facts)
    if preset.general:
        text = read_text(Path(preset.general).expanduser())
        passages = [{"text": part} for part in text_passages([text], tokenizer, GENERAL_TOKENS)]
        reported["general"] = spread(passages, GENERAL_PASSAGES)
    stages = {"reported": reported} | ({"tuning": _for_tuning(preset, reported)} if tuned else {})
    for splits in stages.values():
        splits["forget"] = [
            row | {"alternate": _REFUSALS[n % len(_REFUSALS)]} for n, row in enumerate(splits["forget"])
        ]
    return stages


def write_splits(folder: Path, stages: Mapping[str, Splits]) -> None:
    """`<folder>/<stage>/<role>.jsonl`"""
    for stage, splits in stages.items():
        (folder / stage).mkdir(parents=True, exist_ok=True)
        for role, rows in splits.items():
            write_text(folder / stage / f"{role}.jsonl", json_lines(rows), private=True)
