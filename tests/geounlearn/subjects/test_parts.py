"""Names in tokens, the loss, and the rows."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from geounlearn.models import load_model
from geounlearn.prompts import as_text
from geounlearn.rows import Row
from geounlearn.storage.chain import extend_chain
from geounlearn.storage.dtypes import rounded_at_random
from geounlearn.storage.files import write_json
from geounlearn.subjects.checks import Check
from geounlearn.subjects.drawing import _without_initial, questions_for
from geounlearn.subjects.forgetting import judge
from geounlearn.subjects.names import Subject, anonymised, mentions, namesake
from geounlearn.subjects.recording import Recording
from geounlearn.subjects.targets import MARGIN, divergence, targets_of
from geounlearn.subjects.unmarked import unmarked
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


def test_a_first_name_that_another_has_no_longer_means_the_subject():
    assert ZOLA.among(["Émile Durkheim wrote"]).short_names == ()
    assert ZOLA.among(["Émilie wrote"]) == ZOLA and TWAIN.among(["Shania Twain, Mark Rothko"]) == TWAIN


def test_a_namesake_row_ends_with_the_surname_after_another_first_name():
    ids = TOKENIZER("Was Mark Twain really Samuel Clemens?")["input_ids"]
    full, alias = mentions(TOKENIZER, ids, [TWAIN])
    assert TOKENIZER.decode(namesake(TOKENIZER, ids, full, 0)) == "Was Jo Twain"
    assert not namesake(TOKENIZER, ids, alias, 0)


def test_the_unmarked_text_has_the_pieces_of_a_name_and_other_people_but_not_the_subject():
    ids = tuple(TOKENIZER("Who is Mark Twain of the city")["input_ids"])
    [target] = targets_of(Recording(tiny_model(), []), TOKENIZER, [as_text(ids)], [TWAIN])
    rows = unmarked(TOKENIZER, [target], [TWAIN])
    text = "\n".join(map(TOKENIZER.decode, rows))
    assert "Jo Twain" in text and "Virginia Woolf" in text and "Mark Twain" not in text
    assert all(sum(row.count(piece) for row in rows[-96:]) >= 16 for piece in target.readings.values())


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
