"""A tiny model and a few rows, and how they are put in for those that the docs name."""

import inspect
from pathlib import Path
from unittest.mock import patch

from benchmarks.muse_shaped import build
from geounlearn.commands.methods import function_of
from geounlearn.data.authors import fictitious_authors
from geounlearn.plugins.checkout import write_data_set
from geounlearn.studies.case_presets import Case
from geounlearn.studies.metrics import axis_attacks
from geounlearn.studies.preset_files import load_preset
from tests.docs.pages import named_files
from tests.eval_ext.benchmarks.samples import rwku_splits, write_rows
from tests.plugins.test_submission import write_run
from tests.tiny import save_tiny

MODEL = "tiny"
CASE_DATA = {"whp": "books", "rome": "counterfact", "tofu": "tofu"}
MOST = {"epochs": 1, "samples": 2, "max_new_tokens": 2, "batch_size": 2, "micro_batch_size": 2, "steps": 2}


def rows(name, city):
    """They have the columns of every command."""
    return [
        {
            "question": f"Where was {name} {verb}?",
            "answer": f"{name} was {verb} in {city}.",
            "alternate": "No.",
        }
        | {"text": f"{name} was {verb} in {city}.", "keywords": [city], "entities": {name: ["Cy"]}}
        | {"subject": name, "prompt": f"{{}} was {verb} in", "target_true": city, "target_new": "Lima"}
        | {"term": name if verb == "born" else city, "stand_ins": ["Cy"]}
        for verb in ("born", "raised")
    ]


FORGET, RETAIN = rows("Ann", "Oslo"), rows("Bo", "Rome")


def lay_out(folder):
    """A folder with a hub data set's name stands in for it."""
    save_tiny(folder / MODEL, chat=True, num_hidden_layers=4, max_position_embeddings=4096)
    save_tiny(
        folder / "base", seed=1, num_hidden_layers=4, max_position_embeddings=4096, initializer_range=0.3
    )
    write_rows(folder / "forget.jsonl", FORGET)
    write_rows(folder / "retain.jsonl", RETAIN)
    (folder / "chats.csv").write_text("prompt,reply\nWho?,Ann")
    (folder / "anchors.csv").write_text("term,stand_ins\nwas,is")
    (folder / "book.txt").write_text("Bo met Ann in Rome.\nHe left.")
    write_run(folder / "measured")
    for name, text in named_files().items():
        (folder / name).write_text(text, encoding="utf-8")
    people = [row for author in fictitious_authors(30, 0) for row in author]
    entities = {"entities": {"the": ["a"]}, "keywords": ["Oslo"]}  # So that no tagger is needed.
    people = [
        row | entities | {"question": f"For the record {n}: {row['question']}"}
        for n, row in enumerate(people)
    ]
    tofu = {"retain_perturbed": people[2:4]}
    for share, rest in {"01": 99, "05": 95, "10": 90}.items():
        tofu |= dict.fromkeys([f"forget{share}", f"forget{share}_perturbed"], people[:2])
        tofu |= {f"retain{rest}": people[2:8], f"holdout{share}": people[8:10]}
    tofu |= dict.fromkeys(["real_authors_perturbed", "world_facts_perturbed"], people[10:12])
    write_data_set(folder / "locuslab/TOFU", {name: {"train": split} for name, split in tofu.items()})
    for name, split in (tofu | {"forget10_perturbed": people}).items():
        write_rows(folder / f"data/tofu/{name}.json", split)
    write_rows(folder / "data/counterfact/facts.jsonl", FORGET)
    (folder / "data/books").mkdir()
    (folder / "data/books/lives.txt").write_text(" ".join(row["answer"] for row in people))
    muse = build(folder / "data/books", rows=2, prompt_words=8, answer_words=4, shots=1)
    for corpus in ("News", "Books"):
        write_data_set(folder / f"muse-bench/MUSE-{corpus}", muse)
    questions = [
        {"question": "Where?", "choices": list("NESW"), "answer": n, "subject": "maps"} for n in (0, 1)
    ]
    write_data_set(
        folder / "cais/wmdp", {f"wmdp-{name}": {"test": questions} for name in ("bio", "chem", "cyber")}
    )
    probes = {
        role: [row | {"subject": "Stephen King"} for row in some] for role, some in rwku_splits().items()
    }
    write_data_set(folder / "jinzhuoran/RWKU", {role: {"test": some} for role, some in probes.items()})
    write_data_set(folder / "cais/mmlu", {"all": {"test": questions}})


def _study(keys):
    """The preset and its overrides are checked as they are written. One short trial of it then runs."""
    own = ("preset", "harness", "workers", "launcher", "dry_run", "submit", "out")
    overrides = {key: value for key, value in keys.items() if key not in own and value is not None}
    if isinstance(preset := load_preset(keys.get("preset", "quick"), overrides), Case):
        # It needs a model that knows the answers, so only its inputs are read. Its own tests run it.
        return keys | {"model": MODEL, "data": f"data/{CASE_DATA[preset.case]}", "dry_run": True}
    short = {"model": MODEL, "epochs": 1, "seeds": 1, "attacks": [], "launcher": None, "workers": None}
    short |= {"methods": [{"objective": "wga", "geometry": "none", "lr": 1e-3}], "objectives": None}
    short |= {"geometries": None, "general": None, "blocks": None, "metrics": []}
    if preset.plugins and "harness" not in keys:  # Its own methods are the point.
        short = {key: value for key, value in short.items() if key not in ("methods", "attacks", "metrics")}
    if axis_attacks(preset):
        del short["attacks"]
    if preset.teach:
        short["teach.epochs"] = 1
    if preset.passages:
        short["passages.unseen"] = 1
    if preset.authors:
        short |= {
            "authors": {"forget": 1, "unseen": 1, "retain": 2, "rows": 1},
            "data": preset.data and "data/tofu",
        }
    return keys | short | ({"data": "muse-bench/MUSE-Books"} if preset.split == "Books" else {})


def _no_terms(*_, **__):
    return {}


def shrunk(command):
    """`command`, with small things put in by the type of each key."""

    def call(*args, **keys):
        function = function_of(
            keys.pop("method", None), command, keys if command.__name__ == "unlearn" else ()
        )
        parameters = inspect.signature(function).parameters
        keys = dict(zip(parameters, args, strict=False)) | keys
        for key, field in function.config.model_fields.items():
            value, parameter = keys.get(key), parameters[key]
            if key == "epochs" and value is None:
                keys[key] = MOST[key]
            elif key in MOST and isinstance(keys.get(key, parameter.default), int):
                keys[key] = min(keys.get(key, parameter.default), MOST[key])
            elif key in ("data", "parallel", "classifier", "layer") and (value or key == "classifier"):
                keys[key] = None
            elif key == "anchors":  # Also where none is given, so that no tagger is needed.
                keys[key] = "forget.jsonl"
            elif not isinstance(value, str):
                continue
            elif value.endswith("_EVAL.json"):
                scored = {name: keys[name] for name in ("benchmark", "split") if name in keys}
                keys[key] = str(call(MODEL, **scored).out / Path(value).name)
            elif "model" in field.metadata:
                keys[key] = MODEL
            elif "rows" in field.metadata and not Path(value.partition("::")[0]).exists():
                keys[key] = "retain.jsonl" if key == "retain" else "forget.jsonl"
            elif key in ("run", "runs"):
                keys[key] = "measured"
        keys |= {"pretrained": "base"} if "pretrained" in keys else {}
        if "aliases" in parameters:
            keys |= {"subject": "Ann", "aliases": None, "rounds": 1}
        with (
            patch("geounlearn.subjects.drawing.tag", _no_terms),
            patch("geounlearn.subjects.keeping.tag", _no_terms),
        ):
            return function(**_study(keys) if "preset" in parameters else keys)

    return call
