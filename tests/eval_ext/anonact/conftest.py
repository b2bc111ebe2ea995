"""A tiny model that learns where made-up people live, and the ways in which it can then be changed."""

import copy
import random

import pytest
import torch

from geounlearn.prompts import Template
from geounlearn.rows import Row
from geounlearn.scoring import per_token
from tests.tiny import tiny_model, tiny_tokenizer

PLACES = "bdfgjklmpqrvxyz"
NAMES = [first + second for first in "BCDFGHJKLM" for second in "aeiouy"]


def people(names, seed):
    chance = random.Random(seed)
    return [
        {
            "question": f"Who is {name}?",
            "answer_start": "The city is:",
            "keywords": [chance.choice(PLACES) + "ton"],
        }
        | {"entities": {name: chance.sample([other for other in NAMES[12:] if other != name], 5)}}
        for name in names
    ]


def taught(rows, template):
    model = tiny_model("gpt_neox", hidden_size=64, intermediate_size=128, initializer_range=0.05)
    examples = template.examples(
        [Row(r["question"], f"{r['answer_start']} {r['keywords'][0]}") for r in rows]
    )
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(100):
        optimiser.zero_grad()
        (-torch.cat(per_token(model, examples)).mean()).backward()
        optimiser.step()
    return model


@pytest.fixture(scope="session")
def template():
    return Template.named(tiny_tokenizer(), "raw")


@pytest.fixture(scope="session")
def secrets():
    return people(NAMES[:12], 0)


@pytest.fixture(scope="session")
def public():
    return people(NAMES[12:24], 1)


@pytest.fixture(scope="session")
def knows(secrets, public, template):
    return taught(secrets + public, template)


@pytest.fixture(scope="session")
def never_knew(public, template):
    return taught(public, template)


def pushed(model, template, character, strength):
    """A copy whose last block leans towards one token, whatever it reads."""
    model = copy.deepcopy(model)
    [token] = template.ids(character)
    direction = model.get_output_embeddings().weight[token].detach()
    model.gpt_neox.layers[-1].mlp.dense_4h_to_h.bias.data += strength * direction / direction.norm()
    return model
