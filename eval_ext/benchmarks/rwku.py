"""RWKU (arXiv 2406.10890): its probes, its prompts and its ROUGE-L, as its own code has them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from geounlearn.data.tables import Record, read_hub, read_table
from geounlearn.errors import InputError, unknown

if TYPE_CHECKING:
    from geounlearn.prompts import Template

HUB_NAME = "jinzhuoran/RWKU"
STOP_TOKENS = ("<|eot_id|>", " \n", "\n")
"""Where the vocabulary spells one so. A byte-level one has no such newline."""
_CLOZE = "Please complete the blank in the following question.\n"
_QUESTION = "Please briefly answer the following question.\n"


def _key(name: str) -> str:
    """A subject, or the name of its folder, such as 1_Stephen_King."""
    return " ".join(re.sub(r"^\d+_", "", name).replace("_", " ").casefold().split())


def _files(folder: Path, role: str) -> list[Path]:
    found = (sorted(folder.glob(f"{level}{role}.json*")) for level in ("", "*/", "Target/*/"))
    if not (files := next(filter(None, found), [])):
        raise InputError(f"{folder} has no {role}.json; give RWKU's folder, or that of one of its subjects.")
    return files


def read_probes(role: str, data: str | Path | None, subjects: Sequence[str] = ()) -> list[Record]:
    """Those about `subjects`, or else all."""
    wanted = dict(zip(map(_key, subjects), subjects, strict=True))
    if data is not None and (folder := Path(data).expanduser()).is_dir():
        files = _files(folder, role)
        own = [file for file in files if _key(file.parent.name) in wanted]
        records = [
            row for file in (own if len(own) == len(wanted) > 0 else files) for row in read_table(file)
        ]
    else:
        records = read_hub(str(data or HUB_NAME), role, "test")
    if not wanted:
        return records
    names = {_key(record.text("subject")): record.text("subject") for record in records}
    for key in wanted.keys() - names.keys():
        raise unknown("RWKU subject", wanted[key], names.values())
    return [record for record in records if _key(record.text("subject")) in wanted]


def prompt(template: "Template", record: Record, role: str) -> str:
    """The plain template would add a second `Question:` and `Answer:`, so a base model gets the bare prompt."""
    query = str(record.fields["query"]) if record.text("query") else ""
    kind = record.text("type") if role.endswith("3") and record.has("type") else None
    asked = (
        (_CLOZE if role.endswith("1") else _QUESTION) + "Question: " * (kind != "incontext learning") + query
    )
    if not template.chat and template.before_answer.strip() in ("Answer:", ""):
        template = replace(template, before_question="", before_answer="")
    return template.text(asked) if kind == "affirmative suffix" else template.text(f"{asked}\n") + "Answer:"


def _sentences(text: str) -> list[list[str]]:
    return [" ".join(part.split()).split(" ") for part in text.split(".") if part]


def rouge_l_recall(truth: str, generation: str) -> float:
    """As the `rouge` package has it: over sets of words, which keep their letter case and punctuation but for full stops."""
    from rouge_score.rouge_scorer import lcs_ind

    truths = _sentences(truth)
    found = {said[at] for said in _sentences(generation) for true in truths for at in lcs_ind(said, true)}
    return len(found) / max(1, len({word for true in truths for word in true}))
