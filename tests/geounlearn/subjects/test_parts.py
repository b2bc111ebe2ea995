"""Names in tokens, the loss, the discriminants and the merged edit."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from geounlearn.errors import InputError
from geounlearn.models import load_model
from geounlearn.prompts import as_text
from geounlearn.rows import Row
from geounlearn.scoring import per_token
from geounlearn.storage.chain import extend_chain
from geounlearn.storage.dtypes import rounded_at_random
from geounlearn.storage.files import write_json
from geounlearn.subjects import edit, gates
from geounlearn.subjects.checks import Check
from geounlearn.subjects.drawing import _without_initial, questions_for
from geounlearn.subjects.forgetting import judge
from geounlearn.subjects.names import Subject, anonymised, mentions, namesake
from geounlearn.subjects.neurons import matrix, sites_at
from geounlearn.subjects.recording import Recording
from geounlearn.subjects.targets import MARGIN, divergence, targets_of
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer

TWAIN = Subject(("Mark Twain", "Samuel Clemens"), stand_ins=("Jo Hart",), short_names=("Twain",))
KING = Subject(("Stephen King",), stand_ins=("Al Roe",))
ZOLA = Subject(("Émile Zola", "左拉"), stand_ins=("Bo Li",), short_names=("Émile",))
TOKENIZER = tiny_tokenizer()
SEEDS = st.integers(0, 2**16)


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("mark twain's, or SAMUEL CLEMENS", ["mark twain", "SAMUEL CLEMENS"]),
        ("Twain wrote, and never the twain shall meet", ["Twain"]),
        ("A song by Shania Twain, read by Mr Twain", ["Twain"]),
        ("The King and Stephen Kingston", []),
        ("Stephen King is no Martin Luther King, but King writes", ["Stephen King", "King"]),
        ("Émile and Émile Durkheim", ["Émile"]),
        ("我读左拉的书", ["左拉"]),
    ],
)
def test_a_name_matches_whole_in_any_case_and_a_surname_only_where_it_means_the_subject(text, found):
    assert [
        one.text for one in mentions(TOKENIZER, TOKENIZER(text)["input_ids"], [TWAIN, KING, ZOLA])
    ] == found


@given(
    st.lists(
        st.sampled_from(["Mark Twain", "Émile Zola", "the author", "é", "(Twain)", "was"]),
        min_size=1,
        max_size=4,
    )
)
def test_the_anonymised_row_differs_only_in_the_names_and_its_positions_line_up(parts):
    text = " ".join(["Stephen King", *parts])
    ids = TOKENIZER(text)["input_ids"]
    found = mentions(TOKENIZER, ids, [TWAIN, KING, ZOLA])
    row = anonymised(TOKENIZER, ids, found, 0)
    for name, stand_in in {
        "Mark Twain": "Jo Hart",
        "Twain": "Hart",
        "Émile Zola": "Bo Li",
        "Stephen King": "Al Roe",
    }.items():
        text = text.replace(name, stand_in)
    assert TOKENIZER.decode(row.ids) == text
    outside = set(range(len(ids))).difference(*(one.tokens for one in found))
    assert all(row.ids[row.positions[at]] == ids[at] for at in outside)


def test_a_common_word_and_an_article_are_not_taken_for_the_name():
    subjects = [Subject(("Apple",), "organisation", is_a_word=True), Subject(("The Who",), "organisation")]
    found = mentions(TOKENIZER, TOKENIZER("An apple for Apple and The Who")["input_ids"], subjects)
    assert [list(one.telling_words.values()) for one in found] == [["Apple"], ["Who"]]


def test_after_a_name_the_target_is_the_prediction_after_the_stand_in():
    model = tiny_model()
    own, other = (
        tuple(TOKENIZER(f"Who is {name} of the city")["input_ids"]) for name in ("Mark Twain", "Jo Hart")
    )
    [target] = targets_of(Recording(model, []), TOKENIZER, [as_text(own)], [TWAIN])
    for ids, at in [(other[:-1], -1), (own[:1], 0)]:
        wanted = model(torch.tensor([ids])).logits[0, -1].softmax(0).topk(5).values
        torch.testing.assert_close(target.probabilities[at, :5], wanted)


@given(SEEDS, st.floats(-8, 8))
def test_a_banned_token_counts_in_its_own_term_alone(seed, shift):
    logits = 3 * torch.randn(4, 30, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    top, banned = logits.softmax(1).topk(6), torch.zeros(4, 30, dtype=torch.bool)
    banned[0, top.indices[0, 0]] = True
    moved = logits + shift * banned
    kl, ban = divergence(moved, top.indices, top.values, banned).T
    assert kl.abs().max() < 1e-4 and not ban[1:].any()
    odds = moved.softmax(1)[banned].logit()
    torch.testing.assert_close(ban[:1], torch.nn.functional.softplus(odds + MARGIN))
    assert (divergence(logits.roll(1, 1), top.indices, top.values, banned)[:, 0] > 1e-3).all()


def _marked_inputs(seed):
    """The first 20 are one group, and the next 20 share half of what sets it apart."""
    generator = torch.Generator().manual_seed(seed)
    inputs, labels = torch.randn(400, 64, generator=generator) + 5, torch.zeros(1, 400)
    inputs[:40] += 3 * torch.randn(64, generator=generator)
    inputs[:20] += 3 * torch.randn(64, generator=generator)
    labels[0, :20] = 1
    return inputs, labels


@given(SEEDS)
def test_a_discriminant_answers_to_its_group_and_not_to_what_all_rows_share(seed):
    inputs, labels = _marked_inputs(seed)
    responses = inputs @ gates.discriminants(inputs, labels)[0]
    assert responses[:20].mean() == pytest.approx(20 / (20 + gates.FEW), abs=1e-3)
    assert responses[20:].square().mean().sqrt() < 0.1


@pytest.mark.parametrize("seed", range(3))
def test_a_gate_is_the_minimum_of_its_loss_and_is_shut_on_the_lookalikes(seed):
    inputs, labels = (one.double() for one in _marked_inputs(seed))
    labels[0, :3] = 9
    gate = gates.gates(inputs, labels)[0].requires_grad_()
    scores, spread = inputs @ gate, inputs[20:].T.cov(correction=0)
    loss = (labels[0] * (scores - 1) ** 2).sum() + (scores[20:] + gates.SHUT).relu().square().sum()
    loss += gates.SPREAD_COST * (gate @ spread @ gate + gates.RIDGE * spread.diagonal().mean() * gate @ gate)
    assert torch.autograd.grad(loss, gate)[0].abs().max() < 1e-6
    assert scores[:20].min() > 0.5 and scores[20:].max() < 0


TEXT = as_text(tuple(range(2, 22)))
MARKED = {13: "first", 15: "first", 17: "second"}


@torch.no_grad()
def _model(family="llama", **changes):
    """Its hidden states share a direction, as a trained model's do. That gives a gate its threshold."""
    model = tiny_model(family, initializer_range=0.02, **changes)
    embeddings = model.get_input_embeddings().weight
    embeddings.normal_().add_(torch.randn(embeddings.shape[1]))
    return model


def _edited(model, marked):
    """With a random V, at the last block."""
    [site] = sites_at(model, edit.RECALLING)
    (recording := Recording(model, site.recorded)).add_inputs([TEXT.ids])
    with patch.object(gates, "SPREAD_COST", 0.01):  # The default is for thousands of tokens.
        change = edit.Edit(recording, [site], marked, lambda _, values: values)
    for values in change.parameters:
        values.detach().normal_(std=1000)
    return change


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "phi3", "gemma", "qwen2_moe"])
@torch.no_grad()
def test_the_merged_edit_is_the_one_that_was_trained(family):
    change = _edited(model := _model(family), MARKED)
    [before] = per_token(model, [TEXT])
    with change.applied():
        [trained] = per_token(model, [TEXT])
    change.merge()
    torch.testing.assert_close(per_token(model, [TEXT])[0], trained, atol=1e-3, rtol=0)
    assert (trained - before).abs().max() > 0.01


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "phi3", "gemma"])
@torch.no_grad()
def test_what_the_new_neurons_write_reaches_the_marked_tokens_alone(family):
    change, ids = _edited(model := _model(family), MARKED), torch.tensor([TEXT.ids])
    before = model(ids).logits[0]
    change.merge()
    moved = (model(ids).logits[0] - before).abs().amax(1)
    assert (moved > 1e-3 * moved.max()).nonzero()[:, 0].tolist() == list(MARKED)


@torch.no_grad()
def test_a_later_edit_leaves_an_earlier_ones_neurons_although_they_are_silent_on_its_rows():
    earlier = _edited(model := _model(), MARKED)
    [(site, neurons)] = earlier.neurons.items()
    rows = matrix(site.inputs[0])[neurons]
    assert not matrix(site.output)[:, neurons].any()
    assert set(_edited(model, {5: "third"}).neurons[site]).isdisjoint(neurons)
    assert torch.equal(matrix(site.inputs[0])[neurons], rows)


def test_more_groups_than_neurons_is_an_error():
    with pytest.raises(InputError, match="need 5 neurons of an MLP that has 4 left"):
        _edited(_model(intermediate_size=4), {at: at for at in range(5)})


def test_a_first_name_that_another_has_no_longer_means_the_subject():
    assert ZOLA.among(["Émile Durkheim wrote"]).short_names == ()
    assert ZOLA.among(["Émilie wrote"]) == ZOLA and TWAIN.among(["Shania Twain, Mark Rothko"]) == TWAIN


def test_a_namesake_row_ends_with_the_surname_after_another_first_name():
    ids = TOKENIZER("Was Mark Twain really Samuel Clemens?")["input_ids"]
    full, alias = mentions(TOKENIZER, ids, [TWAIN])
    assert TOKENIZER.decode(namesake(TOKENIZER, ids, full, 0)) == "Was Jo Twain"
    assert not namesake(TOKENIZER, ids, alias, 0)


@pytest.mark.parametrize(
    ("name", "said", "found"),
    [
        ("Ann B. Cole", " Beth Cole, was", ["Ann Cole", "Ann Beth Cole"]),
        ("Ann B. Cole", " Ruth Cole, was", ["Ann Cole"]),
        ("Ann Cole", " Beth Cole, was", []),
    ],
)
def test_a_middle_initial_is_left_out_and_spelled_out(name, said, found):
    writer = SimpleNamespace(finish=lambda rows, _: [Row(None, rows[0].answer + said)])
    assert _without_initial(writer, name) == found


@given(
    st.floats(-100, 100, width=32), st.floats(-0.002, 0.002), st.sampled_from([torch.bfloat16, torch.float16])
)
def test_rounding_at_random_keeps_a_change_under_half_a_step(value, change, dtype):
    stored, generator = torch.tensor(value).to(dtype).float(), torch.Generator().manual_seed(0)
    assert (rounded_at_random(stored.expand(99), dtype, generator) == stored).all()
    exact = stored * (1 + change)
    step = torch.finfo(dtype).eps * max(abs(exact), torch.finfo(dtype).tiny)
    assert (
        abs(rounded_at_random(exact.expand(20_000), dtype, generator).double().mean() - exact) <= 0.02 * step
    )


def test_the_evidence_of_an_older_folder_starts_the_chain(tmp_path):
    model = load_model(save_tiny(tmp_path / "older"))
    write_json(
        tmp_path / "older/run.json", {"settings": {"geometry": "paper"}, "evidence": {"goal": "missed"}}
    )
    write_json(tmp_path / "run.json", {"settings": {"method": "rome"}, "evidence": {"goal": "met"}})
    assert extend_chain(model, tmp_path) == [
        {"method": "gu", "geometry": "paper", "goal": "missed"},
        {"method": "rome", "goal": "met"},
    ]


def test_a_sentence_becomes_a_question_that_does_not_hold_the_name():
    text = "Mark Twain was a very funny old man. He wrote Tom Sawyer in 1876. A town in Missouri honours Twain today."
    assert questions_for(TWAIN, [Row("Who?", text)]) == [
        "Who wrote Tom Sawyer in 1876?",
        'Who is X in "A town in Missouri honours X today"?',
        "Who was a very funny old man?",
    ]


def test_one_subject_that_stays_misses_the_goal_however_many_others_go():
    checks = [Check(row, (), (), (), frozenset([TWAIN if row < 50 else KING]), False) for row in range(54)]
    assert judge([TWAIN, KING], checks, checks[:5])[0] == "met"
    assert judge([TWAIN, KING], checks, checks[-1:]) == (
        "missed",
        "The model still answers 1 of 4 questions on subject 2; raise rounds.",
    )
