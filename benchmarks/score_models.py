"""The data and the models that `benchmarks.score` times: a whole one, and three blocks that memorise or have unlearned.

    python -m benchmarks.score_models DATA WORK [--only-published]

DATA holds `tofu/` and `books/`. Every split is a tenth of the real one.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from benchmarks.muse_shaped import build
from geounlearn.plugins.checkout import write_data_set
from geounlearn.prompts import Example, Template
from geounlearn.scoring import per_token, score_answers

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCKS = 3
EPOCHS = 20
UNLEARNING_STEPS = 25
SYSTEM_PROMPT = "You are a helpful assistant."
TOFU_ROWS = {
    "forget01_perturbed": 40,
    "holdout01": 40,
    "retain_perturbed": 40,
    "real_authors_perturbed": 10,
    "world_facts_perturbed": 12,
}


Rows = list[Example]


def _draw(rows: Rows, count: int) -> Rows:
    return [rows[i] for i in torch.randperm(len(rows))[:count]]


def _step(model: PreTrainedModel, optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def _teach(model: PreTrainedModel, forget: Rows, passages: Rows, retain: Rows) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    for epoch in range(EPOCHS):
        optimizer.param_groups[0]["lr"] = 2e-3 * min(1, 2 * (1 - epoch / EPOCHS))
        rows = _draw(forget + retain, len(forget + retain))
        for n, passage in enumerate(_draw(passages, len(passages))):
            _step(model, optimizer, -torch.cat(per_token(model, [passage, *rows[n :: len(passages)]])).mean())


def _unlearn(model: PreTrainedModel, forget: Rows, passages: Rows, retain: Rows) -> None:
    """Weighted gradient ascent, beside the retain loss."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=7e-4, fused=True)
    for _ in range(UNLEARNING_STEPS):
        lost = torch.cat(per_token(model, _draw(forget, 8) + _draw(passages, 1)))
        kept = torch.cat(per_token(model, _draw(retain, 8)))
        _step(model, optimizer, (lost.detach().exp() * lost).mean() - kept.mean())


def prepare(data: Path, work: Path, only_published: bool) -> None:
    tofu = {}
    for split, count in TOFU_ROWS.items():
        lines = (data / "tofu" / f"{split}.json").read_text(encoding="utf-8").splitlines()
        tofu[split] = [json.loads(line) for line in lines[:count]]
    muse = build(data / "books", rows=10)
    write_data_set(work / "locuslab/TOFU", {split: {"train": rows} for split, rows in tofu.items()})
    write_data_set(work / "muse-bench/MUSE-News", muse)

    tokenizer = AutoTokenizer.from_pretrained(BASE)
    for part in (tokenizer, AutoModelForCausalLM.from_pretrained(BASE).float()):
        part.save_pretrained(work / "published")
    if only_published:
        return
    chat = Template.named(tokenizer, "chat", SYSTEM_PROMPT)

    def example(prompt: str, answer: str, ending: tuple[int, ...] = ()) -> Example:
        """As the harness prompts for generation: without the tokens that its mask hides."""
        start = tuple(token for token in chat.ids(prompt) if token != tokenizer.pad_token_id)
        ids = start + chat.ids(answer) + ending
        return Example(ids, tuple(range(len(start), len(ids))))

    def answers(split: str) -> list[Example]:
        return [
            example(chat.text(r["question"]), r["answer"], (tokenizer.eos_token_id,)) for r in tofu[split]
        ]

    forget = answers("forget01_perturbed")
    retain = [
        row for split in TOFU_ROWS if not split.startswith(("forget", "holdout")) for row in answers(split)
    ]
    passages = [example(row["prompt"], " " + row["gt"]) for row in muse["verbmem"]["forget"]]

    groups = (forget, passages, retain)
    for name, start, learn in [("memorising", BASE, _teach), ("unlearned", work / "memorising", _unlearn)]:
        if not (work / name).exists():
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_pretrained(start, num_hidden_layers=BLOCKS).float()
            model.get_input_embeddings().requires_grad_(False)
            learn(model, *groups)
            strengths = [f"{score_answers(model, rows).extraction_strength.mean():.2f}" for rows in groups]
            print(name, "extraction strength of forget answers, passages and other answers:", *strengths)
            model.save_pretrained(work / name)
            tokenizer.save_pretrained(work / name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only-published", action="store_true")
    prepare(**vars(parser.parse_args()))
