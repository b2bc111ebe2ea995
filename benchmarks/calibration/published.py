"""Facts that a published model learnt in pretraining, from CounterFact."""

import copy
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from geounlearn.data.anonymiser.words import holds
from geounlearn.data.tables import read_table
from geounlearn.prompts import Template
from geounlearn.rows import read_rows
from geounlearn.scoring import score_answers

ROWS, _STAND_INS, _SCREENED_AT_ONCE = 10, 3, 100
Rows = list[dict[str, Any]]


def _flat(fact: Mapping[str, Any]) -> Mapping[str, Any]:
    """EasyEdit's files name no relation, so the wording stands for it."""
    if "relation" in fact:
        return fact
    wording = fact["prompt"].replace(fact["subject"], "{}")
    return {**fact, "prompt": wording, "relation": wording, "target_true": fact["ground_truth"]}


def _rows(file: str) -> tuple[Rows, Rows]:
    """Shuffled, with the true targets and with the made-up ones. Stand-ins are other subjects of the relation."""
    facts, chance = [_flat(record.fields) for record in read_table(file)], random.Random(0)
    chance.shuffle(facts)
    subjects = defaultdict(list)
    for fact in facts:
        subjects[fact["relation"]].append(fact["subject"])

    def rows(target: str) -> Iterator[dict[str, Any]]:
        for fact in facts:
            question, answer = fact["prompt"].replace("{}", fact["subject"]), fact[target]
            alike = [other for other in subjects[fact["relation"]] if other != fact["subject"]]
            if len(alike) >= _STAND_INS and not holds(question, answer):
                entities = {fact["subject"]: chance.sample(alike, _STAND_INS)}
                yield {"question": question, "answer": answer, "keywords": [answer], "entities": entities}

    return list(rows("target_true")), list(rows("target_new"))


def fact_sets(model: PreTrainedModel, template: Template, file: str) -> Iterator[tuple[Rows, Rows]]:
    """Pairs of sets: facts that the model completes, and others with CounterFact's made-up targets."""
    true, made_up = _rows(file)
    known: Rows = []
    for start in range(0, len(true), _SCREENED_AT_ONCE):
        some = true[start : start + _SCREENED_AT_ONCE]
        strengths = score_answers(model, template.answers(read_rows(some, "facts"))).extraction_strength
        known += [one for one, strength in zip(some, strengths, strict=True) if strength == 1]
        while len(known) >= ROWS:
            yield known[:ROWS], made_up[:ROWS]
            del known[:ROWS], made_up[:ROWS]


def without_subjects(
    model: PreTrainedModel, template: Template, rows: Rows, kept: Sequence[dict] = ()
) -> Any:
    """A copy that cannot know whom `rows` are about, and is the same in all else.

    Each token of their subjects gets the input embedding of a token from any stand-in, drawn at random. A token that
    also stands outside those subjects, or in a `kept` row's, stays.
    """

    def tokens(texts: Iterator[str]) -> set[int]:
        return {token for text in texts for form in (text, f" {text}") for token in template.ids(form)}

    named = [(row, name, others) for row in (*rows, *kept) for name, others in row["entities"].items()]
    stand_ins = tokens(other for _, _, others in named for other in others)
    used = tokens(part.strip() for row, name, _ in named for part in row["question"].split(name))
    used |= tokens(name for row in kept for name in row["entities"])
    erased = sorted(tokens(name for row in rows for name in row["entities"]) - used)
    sources = random.Random(0).choices(sorted(stand_ins - used - set(erased)), k=len(erased))
    embeddings = (model := copy.deepcopy(model)).get_input_embeddings()
    weight = embeddings.weight.detach().clone()  # The head may share it.
    weight[erased] = weight[sources]
    embeddings.weight = torch.nn.Parameter(weight)
    return model
