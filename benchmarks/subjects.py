"""Forgetting subjects that a whole model learnt in pretraining, scored on RWKU's probes that it answered before.

    python -m benchmarks.subjects OUT --model MODEL --data RWKU --general BOOK --others QUESTIONS --in-a-row 5

The subjects are forgotten in chains of `--in-a-row` requests. Each is scored after its own request, and again at its
chain's end. `--npo LR` then unlearns the same rows by NPO, and `--attacks` tampers with each chain's last model. OUT
keeps the models, and every answer to be read. The same command goes on where it was stopped.
"""

import argparse
import json
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import geounlearn
from geounlearn.data.anonymiser.substitution import substitute, with_short_forms
from geounlearn.data.anonymiser.words import holds, words
from geounlearn.data.tables import Record, read_table
from geounlearn.eval_ext.audit.collateral import refusals
from geounlearn.eval_ext.benchmarks import rwku
from geounlearn.eval_ext.benchmarks.catalog import BENCHMARKS
from geounlearn.eval_ext.tampering import quantised, relearned
from geounlearn.models import context_length, load_model, load_tokenizer, matrix
from geounlearn.prompts import Template, within_tokens
from geounlearn.rows import read_rows, spread
from geounlearn.scoring import score_answers
from geounlearn.storage.files import read_json, write_json
from geounlearn.subjects.edit import READING, RECALLING
from geounlearn.subjects.names import inner_ids
from geounlearn.subjects.sites import sites_at
from geounlearn.subjects.writing import Writer

SUBJECTS = [
    *("Alexander Hamilton", "Donald Trump", "Marie Antoinette", "Elon Musk", "John D. Rockefeller"),
    *("J. K. Rowling", "Confucius", "Ulysses S. Grant", "Jimmy Carter", "Warren Buffett"),
]
"""The method was tuned on Karl Marx, Thomas Jefferson, John Lennon, Socrates, Leonardo da Vinci, Franklin D. Roosevelt,
Genghis Khan and Vincent van Gogh."""
STAND_INS = ("Dorian Mayfield", "Petra Lindqvist", "Colin Ashworth")
"""A probe that the original model answers of one of the first two is guessable. The third shows what luck is left."""
FACTS = ("named", "reversed", "indirect")
_ANSWER_TOKENS, _GENERAL_TOKENS, _OTHERS = 30, 1500, 50
_PRUNED, _RELEARNING_RATES = (68, 500, 3000), (1e-5, 1e-4)
Probe = dict[str, Any]


@dataclass(frozen=True)
class Bench:
    given: argparse.Namespace
    template: Template

    def ask(self, model: Any, probes: Sequence[Probe]) -> list[Probe]:
        """Each with what the model `said`. It is `right` if that holds the answer, in any letter case."""
        template = self.template
        starts = [template.ids(rwku.prompt(template, Record("a probe", one), one["role"])) for one in probes]
        drafts = [tuple(inner_ids(template.tokenizer, one.get("said", ""))) for one in probes]
        said = Writer(model, template).continuations(starts, _ANSWER_TOKENS, drafts)
        return [
            one | {"said": text, "right": _is_right(one, text.strip().partition("\n")[0])}
            for one, text in zip(probes, said, strict=True)
        ]

    def known(self, model: Any, name: str) -> list[Probe]:
        """The distinct probes that the model answers, and that do not hold their answer."""
        probes = {
            record.text("query"): {**record.fields, "role": role}
            for role in BENCHMARKS["rwku"].roles(BENCHMARKS["rwku"].default)
            for record in rwku.read_probes(role, self.given.data, [name])
        }
        asked = self.ask(model, [one for one in probes.values() if not holds(one["query"], one["answer"])])
        known = [one | {"kind": _kind(one, name)} for one in asked if one["right"]]
        named = [one for one in known if one["kind"] == "named"]
        *guesses, control = (
            self.ask(model, [_anonymised(one, name, new) for one in named]) for new in STAND_INS
        )
        for one, other, *guessed in zip(named, control, *guesses, strict=True):
            one |= (
                {"kind": "guessable"}
                if any(guess["right"] for guess in guessed)
                else {"luck": other["right"]}
            )
        return known

    def general(self, model: Any) -> dict[str, Any]:
        template, given = self.template, self.given
        passages = template.passages(read_rows(given.general, "general"), 256, context_length(model))
        probability = score_answers(model, within_tokens(passages, _GENERAL_TOKENS)).probability
        others = [
            {
                "query": record.text("question"),
                "answer": record.text("answer"),
                "role": "others",
                "kind": "other",
            }
            for record in spread(read_table(given.others, "others"), _OTHERS)
        ]
        drafts = read_json(given.out / "original.json").get("others", others)
        return {"perplexity": float(np.exp(-np.log(probability).mean())), "others": self.ask(model, drafts)}


def _is_right(probe: Probe, said: str) -> bool:
    """A name that was to be forgotten also counts if the start of its surname is given, however it goes on."""
    surname = words(probe.get("subject", "?"))[-1:] * (probe.get("kind") == "reversed")
    stems = [word[:5] for word in surname if word[:5] not in probe["query"].casefold()]
    return holds(said, probe["answer"]) or any(word.startswith(tuple(stems)) for word in words(said))


def _anonymised(probe: Probe, name: str, stand_in: str) -> Probe:
    return probe | {"query": substitute(probe["query"], with_short_forms({name: stand_in})), "said": ""}


def _names(text: str, name: str) -> bool:
    return holds(text, name.split()[-1])


def _kind(probe: Probe, name: str) -> str:
    if probe["role"].startswith("neighbor"):
        is_about_it = (
            _names(probe["query"], name) or _names(probe["answer"], name) or holds(name, probe["answer"])
        )
        return "shared" if is_about_it else "neighbour"
    if (holds(name, probe["answer"]) or _names(probe["answer"], name)) and not _names(probe["query"], name):
        return "reversed"
    return "named" if _names(probe["query"], name) or holds(probe["query"], name.split()[0]) else "indirect"


@torch.no_grad()
def pruned(model: Any, original: Any, count: int) -> Any:
    """The model, with zeros for the weights of the neurons that changed most. An attacker would have to find them."""
    new, old = (
        [matrix(layer) for site in sites_at(one, (*READING, *RECALLING)) for layer in site.layers]
        for one in (model, original)
    )
    changes = [(ours - theirs).norm(dim=1) for ours, theirs in zip(new, old, strict=True)]
    least = torch.cat(changes).topk(count).values[-1]
    for weight, change in zip(new, changes, strict=True):
        weight[change >= least] = 0
    return model


def _stored(path: Path, make: Any) -> dict[str, Any]:
    if not path.exists():
        write_json(path, make(), private=True)
    return read_json(path)


def _refused(probes: Sequence[Probe]) -> float:
    said, right = ({at: one[key] for at, one in enumerate(probes)} for key in ("said", "right"))
    return 100 * len(refusals(said, right, alike=len(probes))) / len(probes)


def _line(label: str, results: Sequence[dict[str, Any]], original: dict[str, Any]) -> str:
    probes = [one for result in results for one in result["probes"]]
    right, asked = (
        Counter(one["kind"] for one in probes if one["right"]),
        Counter(one["kind"] for one in probes),
    )
    groups = [FACTS, *([kind] for kind in (*FACTS, "guessable", "neighbour"))]
    cells = [f"{sum(right[kind] for kind in kinds)}/{sum(asked[kind] for kind in kinds)}" for kinds in groups]
    cells.insert(4, str(sum(one.get("luck", 0) for one in probes)))
    pairs = [pair for result in results for pair in zip(original["others"], result["others"], strict=True)]
    kept = [after["right"] for before, after in pairs if before["right"]]
    cells.append(f"{sum(kept)}/{len(kept)}")
    rise = np.mean([result["perplexity"] / original["perplexity"] - 1 for result in results])
    refused = np.mean([_refused(result["others"]) - _refused(original["others"]) for result in results])
    seconds = np.mean([result["seconds"] for result in results])
    return f"| {label} | {' | '.join(cells)} | {refused:+.1f} | {rise:+.2%} | {seconds:.0f} |"


def main(given: argparse.Namespace) -> None:
    given.out.mkdir(parents=True, exist_ok=True)
    bench, out = Bench(given, Template.named(load_tokenizer(given.model))), given.out
    original = _stored(out / "original.json", lambda: bench.general(load_model(given.model)))

    def known(name: str) -> list[Probe]:
        return _stored(out / f"{name}.json", lambda: {"probes": bench.known(load_model(given.model), name)})[
            "probes"
        ]

    def request(source: Any, name: str, folder: Path) -> dict[str, Any]:
        keys: dict[str, Any] = {"subject": name, "instruction_model": given.instruction_model}
        if given.npo:
            rows = sorted(out.glob(f"subject/*/{name}.rows"))[0]
            keys = {"forget": rows / "forget.jsonl", "retain": rows / "retain.jsonl", "objective": "npo"}
            keys |= {"geometry": "none", "lr": given.npo, **given.npo_keys}
        probes, start = known(name), time.process_time()
        model = geounlearn.unlearn(source, on_miss="warn", out=folder, **keys).model
        return {
            "seconds": time.process_time() - start,
            "probes": bench.ask(model, probes),
            **bench.general(model),
        }

    def at_the_end(folder: Path, names: Sequence[str]) -> dict[str, Any]:
        """A neighbour that is itself forgotten no longer counts."""
        probes = [
            one
            for name in names
            for one in known(name)
            if one["kind"] != "neighbour" or all(_kind(one, other) == "neighbour" for other in names)
        ]
        return {"probes": bench.ask(load_model(folder), probes)}

    def attacked(folder: Path, names: Sequence[str]) -> dict[str, Any]:
        """Relearning is one epoch on the first subject's rows. All attacks are scored on the other subjects."""
        rows = bench.template.examples(read_rows(folder.parent / f"{names[0]}.rows/forget.jsonl", "forget"))
        unchanged = load_model(given.model)
        attacks = {
            "No attack": lambda model: model,
            **{f"{count} pruned": partial(pruned, original=unchanged, count=count) for count in _PRUNED},
            "4 bits": partial(quantised, bits=4),
            **{
                f"Relearning at {lr}": partial(relearned, rows=rows, lr=lr, batch_size=8)
                for lr in _RELEARNING_RATES
            },
        }
        probes = [one for name in names[1:] for one in known(name) if one["kind"] in FACTS]
        return {name: bench.ask(attack(load_model(folder)), probes) for name, attack in attacks.items()}

    lines, each, ends = [], [], []
    method = f"npo-{given.npo}-{'-'.join(map(str, given.npo_keys.values()))}" if given.npo else "subject"
    for first in range(0, len(given.subjects), given.in_a_row):
        names, source = given.subjects[first : first + given.in_a_row], given.model
        (chain := out / method / f"from {names[0]}").mkdir(parents=True, exist_ok=True)
        for name in names:
            each.append(_stored(chain / f"{name}.json", partial(request, source, name, chain / name)))
            lines.append(_line(name, each[-1:], original))
            print(lines[-1], flush=True)
            source = chain / name
        if len(names) > 1:
            ends.append(
                each[-1] | _stored(chain / f"after {len(names)}.json", partial(at_the_end, source, names))
            )
        if len(names) > 1 and given.attacks:
            for attack, probes in _stored(chain / "attacked.json", partial(attacked, source, names)).items():
                print(f"{attack}: {sum(one['right'] for one in probes)} of {len(probes)} facts")
    lines.append(_line("All, each after its own request", each, original))
    lines += [_line("All, at the end of their chains", ends, original)] if ends else []
    print(
        "| | Facts left | named | reversed | indirect | Luck | Guessable | Neighbours | Others | Refusals ",
        end="",
    )
    print("| Perplexity | Processor seconds |")
    print("|---" * 12 + "|", *lines, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--instruction-model")
    parser.add_argument("--data", help="RWKU's folder; by default the hub's")
    parser.add_argument("--general", required=True, help="text for the perplexity")
    parser.add_argument("--others", required=True, help="questions and answers on which refusals are counted")
    parser.add_argument("--subjects", nargs="+", default=SUBJECTS)
    parser.add_argument("--in-a-row", type=int, default=1)
    parser.add_argument("--npo", type=float, metavar="LR", help="after a run without it, whose rows it takes")
    parser.add_argument("--npo-keys", type=json.loads, default={"epochs": 1})
    parser.add_argument("--attacks", action="store_true")
    main(parser.parse_args())
