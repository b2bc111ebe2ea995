import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import geounlearn
from geounlearn.cli import main, parse
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer
from tests.trainer_ext.running import weights

FORGET = [{"question": "Who wrote it?", "answer": "The father of the author", "alternate": "No idea"}]
RETAIN = [{"question": "What is the name?", "answer": "The city is known"}, {"text": "The book was born."}]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny(tmp_path / "my model, é")
    for name, rows in {"forget": FORGET, "retain": RETAIN, "both": FORGET + RETAIN, "none": []}.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path


def recited(folder, question):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer(f"Question: {question}\nAnswer:", return_tensors="pt")["input_ids"]
    ids = AutoModelForCausalLM.from_pretrained(folder).generate(prompt, max_new_tokens=20, do_sample=False)
    return tokenizer.decode(ids[0, prompt.shape[1] :], skip_special_tokens=True).strip()


def test_a_taught_answer_is_forgotten_and_the_retained_one_is_not(files):
    main(["finetune", "model=my model, é", "train=both.jsonl", "epochs=60", "lr=1e-2", "out=taught"])
    assert recited("taught", FORGET[0]["question"]) == FORGET[0]["answer"]
    main(
        [
            "unlearn",
            "model=taught",
            "forget=forget.jsonl",
            "retain=retain.jsonl",
            "lr=1e-2",
            "epochs=99",
            "stop_at=0.1",
        ]
    )
    (out,) = (files / "outputs").iterdir()
    assert recited(out, FORGET[0]["question"]) != FORGET[0]["answer"]
    assert recited(out, RETAIN[0]["question"]) == RETAIN[0]["answer"]
    run = json.loads((out / "run.json").read_text())
    assert run["log"][-1]["step"] < 99
    assert (run["settings"]["geometry"], run["settings"]["alpha"]) == ("activation", 0)
    assert run["dtype"]["weights"] == "torch.float32"


@pytest.mark.parametrize("more", [[], ["pretrained=my model, é"]])
def test_the_default_needs_no_setting_and_ends_by_itself(files, more):
    main(["finetune", "model=my model, é", "train=both.jsonl", "epochs=60", "lr=1e-2", "out=taught"])
    main(["unlearn", "model=taught", "forget=forget.jsonl", "retain=retain.jsonl", "out=out", *more])
    assert recited("out", FORGET[0]["question"]) != FORGET[0]["answer"]
    assert recited("out", RETAIN[0]["question"]) == RETAIN[0]["answer"]
    run = json.loads((files / "out/run.json").read_text())
    assert (run["settings"]["geometry"], run["settings"]["lr"]) == ("natural", None)
    *_, last = (entry for entry in run["log"] if "level" in entry)
    assert last["forget_token_loss"] == pytest.approx(last["level"], rel=0.02) and (
        "sharpness" in last
    ) == bool(more)


def test_finetuning_does_not_depend_on_the_micro_batch(tmp_path):
    def taught(micro):
        given = {"tokenizer": tiny_tokenizer(), "batch_size": 3, "micro_batch_size": micro, "epochs": 2}
        return geounlearn.finetune(tiny_model(), FORGET + RETAIN, **given, out=tmp_path / str(micro))

    whole, parts = taught(3), taught(1)
    assert whole.log[0]["grad_norm"] == pytest.approx(parts.log[0]["grad_norm"])
    torch.testing.assert_close(weights(whole.model), weights(parts.model))


def test_a_loaded_model_is_unlearned_in_place_and_saved_as_it_is(tmp_path):
    model = tiny_model("gpt2")
    result = geounlearn.unlearn(
        model, FORGET, RETAIN, objective="dpo", tokenizer=tiny_tokenizer(), out=tmp_path
    )
    assert result.model is model and not model.training
    assert not torch.equal(
        model.transformer.h[0].mlp.c_fc.weight, tiny_model("gpt2").transformer.h[0].mlp.c_fc.weight
    )
    torch.testing.assert_close(weights(AutoModelForCausalLM.from_pretrained(tmp_path)), weights(model))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("forget=missing.jsonl", "no file 'missing.jsonl'"),
        ("forget=none.jsonl", "holds no rows"),
        ("retain=both.jsonl", "forgotten .* and retained"),
        ("objective=dpo forget=retain.jsonl retain=forget.jsonl", "no column 'alternate'"),
        ("geometry=activaton", "did you mean 'activation'"),
        ("train_scope=nothing", "matches no parameter"),
        ("method=other", "Unknown method"),
        ("epoch=3", "did you mean 'epochs'"),
        ("epochs=many", "epochs is 'many'; it should be a valid integer"),
        ("epochs=0", "epochs is 0"),
        ("lr=1e-3,1e-4", "several values"),
        ("batch_size=8 micro_batch_size=3 geometry=paper", "does not divide"),
        ("batch_size=0", "batch_size is 0"),
        ("geometry=natural lr=1e-3", "has no lr"),
        ("geometry=natural lora_rank=2", "no adapters"),
        ("pretrained=./missing", "Cannot load"),
        ("template=chat", "no chat template"),
        ("model=./missing", "Cannot load"),
        ("out=forget.jsonl", "not an empty folder"),
        ("out=.", "not an empty folder"),
        ("verbose", "key=value"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(files, words, message):
    before = {path: path.read_bytes() for path in files.rglob("*") if path.is_file()}
    with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        main(["unlearn", "model=my model, é", "forget=forget.jsonl", "retain=retain.jsonl", *words.split()])
    assert {path: path.read_bytes() for path in files.rglob("*") if path.is_file()} == before


def test_text_stays_text_and_the_rest_is_typed():
    words = ["model=007", "forget='a b.csv'", "system_prompt=Be brief, ${always}: 1=1", "lr=1e-4"]
    words += [r"train_scope=model\.layers\.(5|6)", "project_scope=[mlp,head]", "gradient_checkpointing=true"]
    assert parse(geounlearn.unlearn, words) == {
        "model": "007",
        "forget": "a b.csv",
        "system_prompt": "Be brief, ${always}: 1=1",
        "lr": 1e-4,
        "train_scope": r"model\.layers\.(5|6)",
        "project_scope": ["mlp", "head"],
        "gradient_checkpointing": True,
    }
