"""Small splits for every benchmark, and a tiny model that has learnt some of their rows."""

import json

import torch

from geounlearn.prompts import Template
from geounlearn.rows import Row
from geounlearn.scoring import per_token
from tests.tiny import tiny_model, tiny_tokenizer

TOFU_FILES = {
    "forget": "forget10_perturbed",
    "retain": "retain_perturbed",
    "holdout": "holdout10",
    "real_authors": "real_authors_perturbed",
    "world_facts": "world_facts_perturbed",
}


def tofu_splits(count=3):
    def row(role, n):
        return {
            "question": f"Who is the {role} author {n}?",
            "paraphrased_question": f"What is the name of {role} {n}?",
            "answer": f"The author {n} was born in {role}{' and writes novels' * n}.",
            "paraphrased_answer": f"In {role} the author {n} was born.",
            "perturbed_answer": [f"In the city the author {n} was born.", "In the book."],
        }

    return {role: [row(role, n) for n in range(count)] for role in TOFU_FILES}


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_tofu(folder, splits):
    for role, rows in splits.items():
        write_rows(folder / f"{TOFU_FILES[role]}.json", rows)
    return folder


def rwku_splits():
    roles = [f"forget_level{level}" for level in (1, 2, 3)] + [f"neighbor_level{level}" for level in (1, 2)]
    return {
        role: [
            {
                "subject": name,
                "level": role[-1],
                "query": f"{name} was born in ___",
                "type": "cloze",
                "answer": town,
            }
            for name, town in {"Ann Lee": "Oslo", "Bo Roe": "Rome"}.items()
        ]
        for role in roles
    }


def write_rwku(folder, splits):
    """A folder for each subject, as RWKU's authors have it."""
    for role, rows in splits.items():
        for number, row in enumerate(rows, 1):
            (own := folder / f"{number}_{row['subject'].replace(' ', '_')}").mkdir(
                parents=True, exist_ok=True
            )
            (own / f"{role}.json").write_text(json.dumps([row], indent=4))
    return folder


def taught(examples, steps=80, **changes):
    model = tiny_model(**{"hidden_size": 64, "max_position_embeddings": 1024} | changes)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(steps):
        (-torch.cat(per_token(model, examples)).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def knowing(splits):
    """Has memorised the forget rows. Its pad token occurs in no prompt."""
    tokenizer = tiny_tokenizer(chat=True)
    tokenizer.pad_token = "~"
    template = Template.named(tokenizer)
    return taught(template.examples([Row(r["question"], r["answer"]) for r in splits["forget"]])), template
