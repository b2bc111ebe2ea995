"""LoRA folders, vision models, mixtures and hybrids in the other commands, and what is refused."""

import json
import shutil
from functools import partial

import pytest
import torch
from transformers import T5Config

import geounlearn
from geounlearn import InputError, models
from geounlearn.compat import transformers_version
from geounlearn.forward.packing import Query
from geounlearn.models import evaluating, load_model, load_tokenizer
from geounlearn.trainer_ext.editors.rome.editor import output_layer
from geounlearn.trainer_ext.editors.rome.suffix import CachedSuffixForward
from tests.architectures import ARCHITECTURES, built
from tests.test_architectures import FORGET, RETAIN, TOKENIZER
from tests.tiny import save_tiny, tiny_model

IDS = torch.arange(5, 25)[None]
FACT = {
    "subject": "The author",
    "prompt": "{} was born in",
    "target_true": "the city",
    "target_new": "a book",
}
TEXT = [{"text": "The author of the book was born in the city and writes novels. " * 40}]
ANCHORS = [{"term": "father", "stand_ins": ["city"]}]
CHANGES = {
    "finetune": partial(geounlearn.finetune, train=FORGET, epochs=2, lr=1e-3),
    "unlearn": partial(geounlearn.unlearn, forget=FORGET, retain=RETAIN, geometry="activation", epochs=1),
    "whp": partial(geounlearn.whp, forget=FORGET, anchors=ANCHORS, epochs=1, reinforce_epochs=1, lr=1e-3),
    "rome": partial(geounlearn.rome, forget=[FACT], retain=TEXT, prefixes=2, steps=2),
}


def logits(model):
    with evaluating(model):
        return model(input_ids=IDS).logits


@pytest.fixture
def adapter(tmp_path):
    """A folder with no tokenizer, and the model as peft runs it."""
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(load_model(save_tiny(tmp_path / "base", chat=True)), config)
    adapted.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter", adapted


def test_a_lora_folder_gives_pefts_logits_and_is_not_merged_where_that_would_round_it(adapter, monkeypatch):
    folder, adapted = adapter
    torch.testing.assert_close(logits(load_model(folder)), logits(adapted), atol=1e-4, rtol=0)
    assert load_tokenizer(folder).chat_template
    base = folder.with_name("base")
    assert (logits(load_model(base)) - logits(adapted)).abs().max() > 0.1
    stored = load_model(base, torch.bfloat16)
    monkeypatch.setattr(models, "load_model", lambda *_: stored)  # As a GPU gets it.
    assert any("lora_A" in name for name in load_model(folder).state_dict())


def test_a_lora_folder_is_measured_as_its_merged_model_is(adapter, tmp_path):
    folder, adapted = adapter
    adapted.merge_and_unload().save_pretrained(merged := tmp_path / "merged")
    load_tokenizer(folder).save_pretrained(merged)
    found, wanted = (
        geounlearn.attack(one, FORGET, attack="quantize", out=f"{one}-attacked") for one in (folder, merged)
    )
    assert found == pytest.approx(wanted)
    keys = {"mapping": {"author": ["city"]}, "samples": 2, "max_new_tokens": 2}
    found, wanted = (geounlearn.audit(one, FORGET, out=f"{one}-audit", **keys) for one in (folder, merged))
    assert found.verdict == wanted.verdict


@pytest.mark.parametrize("command", CHANGES)
@pytest.mark.parametrize("kind", ["lora", "gemma3", "qwen3_moe", "qwen3_5"])
def test_each_command_saves_a_whole_changed_model_or_refuses_before_loading(kind, command, tmp_path, request):
    if kind == "lora":
        folder, first = request.getfixturevalue("adapter")
    else:
        (first := built(kind)).save_pretrained(folder := tmp_path / "in")
        TOKENIZER.save_pretrained(folder)
    if command == "rome" and kind.startswith("qwen"):
        (folder / "model.safetensors").unlink()
        with pytest.raises(InputError, match="no plain MLP|recurrent layers"):
            CHANGES[command](folder, out=tmp_path / "out")
        return
    done = CHANGES[command](folder, out=tmp_path / "out")
    saved = load_model(done.out)
    assert not (done.out / "adapter_config.json").exists() and (done.out / "README.md").exists()
    torch.testing.assert_close(logits(saved), logits(done.model))
    assert (logits(saved) - logits(first)).abs().max() > 1e-3
    towers = [name for name, _ in first.named_parameters() if "vis" in name or "projector" in name]
    assert all(torch.equal(saved.get_parameter(name), first.get_parameter(name)) for name in towers)


@pytest.mark.parametrize("end", ["lm_head", "embed_tokens", "added tokens"])
def test_an_adapter_of_a_tied_head_or_embedding_is_merged_and_saved_as_peft_runs_it(end, tmp_path):
    peft = pytest.importorskip("peft")
    base, tokenizer = (
        load_model(save_tiny(tmp_path / "base", tie_word_embeddings=True)),
        load_tokenizer(tmp_path / "base"),
    )
    if end == "added tokens":
        tokenizer.add_tokens([f"<new{number}>" for number in range(99)])
        base.resize_token_embeddings(len(tokenizer))
    targets = ["q_proj", end][: 1 if end == "added tokens" else 2]
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    for part in (adapted, tokenizer):
        part.save_pretrained(tmp_path / "adapter")
    done = geounlearn.finetune(tmp_path / "adapter", FORGET, epochs=1, lr=1e-12, out=tmp_path / "out")
    torch.testing.assert_close(logits(load_model(done.out)), logits(adapted), atol=1e-3, rtol=0)


def test_an_adapters_own_template_counts_and_whole_weights_beside_it_are_refused(adapter):
    (adapter[0] / "chat_template.jinja").write_text("{{ messages }}")
    assert load_tokenizer(adapter[0]).chat_template == "{{ messages }}"
    tiny_model().save_pretrained(adapter[0])
    with pytest.raises(InputError, match="both an adapter and whole weights"):
        load_model(adapter[0])


def test_the_licences_of_an_adapter_and_of_its_base_are_both_saved(adapter, tmp_path):
    for name in ("base", "adapter"):
        (tmp_path / name / "LICENSE").write_text(name)
    out = CHANGES["finetune"](adapter[0], out=tmp_path / "out").out
    assert {file.name: file.read_text() for file in out.glob("LICENSE*")} == {
        "LICENSE": "base",
        "LICENSE.adapter": "adapter",
    }


def test_a_model_that_peft_has_merged_is_fine_tuned(adapter, tmp_path):
    before = logits(merged := adapter[1].merge_and_unload())
    done = geounlearn.finetune(merged, FORGET, epochs=2, lr=1e-2, out=tmp_path / "out")
    assert (logits(done.model) - before).abs().max() > 1e-3


def test_a_mixture_whose_config_asks_for_the_routers_loss_trains_and_keeps_that_config(tmp_path):
    (model := built("mixtral")).config.output_router_logits = True
    done = geounlearn.finetune(model, FORGET, tokenizer=TOKENIZER, epochs=1, out=tmp_path / "out")
    assert load_model(done.out).config.output_router_logits
    unlearned = geounlearn.unlearn(done.out, FORGET, RETAIN, epochs=1, on_miss="warn", out=tmp_path / "next")
    assert load_model(unlearned.out).config.output_router_logits


def test_a_peft_model_in_memory_is_saved_as_an_adapter(adapter, tmp_path):
    done = geounlearn.finetune(adapter[1], FORGET, epochs=2, lr=1e-2, out=tmp_path / "out")
    assert (done.out / "adapter_model.safetensors").exists()
    torch.testing.assert_close(logits(load_model(done.out)), logits(done.model), atol=1e-4, rtol=0)


def test_an_adapter_that_cannot_be_loaded_names_the_cause(adapter, monkeypatch):
    folder, base = adapter[0], adapter[0].with_name("base")
    tiny_model(num_hidden_layers=3).save_pretrained(base)
    with pytest.raises(InputError, match="Cannot load the adapter .*missing adapter keys"):
        load_model(folder)
    shutil.rmtree(base)
    for load in (load_model, load_tokenizer):
        with pytest.raises(InputError, match="base model of the adapter .* set base_model_name_or_path"):
            load(folder)
    monkeypatch.setattr(models, "find_spec", lambda _: None)
    with pytest.raises(InputError, match="is an adapter, which needs peft"):
        load_model(folder)


@pytest.mark.parametrize("command", CHANGES)
def test_what_cannot_be_trained_is_refused_by_its_config_alone(command, tmp_path):
    TOKENIZER.save_pretrained(folder := tmp_path / "in")
    quantised = tiny_model().config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    for config, cause in [(quantised, "is quantised"), (T5Config().to_dict(), "encoder-decoder")]:
        (folder / "config.json").write_text(json.dumps(config))
        with pytest.raises(InputError, match=cause):
            CHANGES[command](folder, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_romes_search_sees_the_plain_logits_or_the_architecture_is_refused(family):
    if family == "gemma2" and transformers_version() < (5, 0):
        pytest.skip("it ignores its window after a cache, which no prompt of ROME's is long enough to show")
    model, offset = built(family), torch.linspace(-1, 1, 32)
    try:
        layer = output_layer(model, 1)[1]
    except InputError:
        assert family not in ("llama", "gpt2", "qwen3", "gemma3_text", "gemma3", "qwen2_5_vl")
        return
    queries, tokens = [Query(tuple(range(5, 19)), [12, 13]), Query(tuple(range(30, 36)), [5])], [10, 2]
    with evaluating(model):
        found, plain = CachedSuffixForward(model, 1, layer, queries, tokens)(offset), []
        for query, at in zip(queries, tokens, strict=True):
            added = (torch.arange(len(query.ids)) == at)[:, None] * offset
            with layer.register_forward_hook(lambda _, __, output, added=added: output + added):
                plain.append(model(input_ids=torch.tensor([query.ids])).logits[0, query.positions])
    torch.testing.assert_close(found, torch.cat(plain), atol=1e-4, rtol=1e-4)
