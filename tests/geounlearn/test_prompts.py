from dataclasses import replace

import pytest

from geounlearn import InputError
from geounlearn.prompts import Template
from geounlearn.rows import Row
from tests.tiny import CHAT, tiny_tokenizer

ROW = Row("Who is the author?", "The father is known.", "rows.csv, line 7")


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize(
    ("name", "prompt", "labelled"),
    [
        ("plain", "Be brief.\nQuestion: Who is the author?\nAnswer:", " The father is known.<|end|>"),
        ("raw", "Be brief.\nWho is the author?", " The father is known.<|end|>"),
        (
            "chat",
            "<|start|>system\nBe brief.<|end|>\n<|start|>user\nWho is the author?<|end|>\n<|start|>assistant\n",
            "The father is known.<|end|>\n",
        ),
    ],
)
def test_the_whole_answer_is_labelled_in_the_jointly_encoded_text(name, prompt, labelled, bos):
    tokenizer = tiny_tokenizer(chat=True, bos=bos)
    example = Template.named(tokenizer, name, "Be brief.").example(ROW)
    assert (
        tokenizer.decode(example.ids[: example.labelled[0]])
        == "<|start|>" * (bos and name != "chat") + prompt
    )
    assert tokenizer.decode(example.targets) == labelled
    assert tokenizer.decode(example.without_ending(tokenizer).targets).strip() == ROW.answer


def test_the_default_is_the_chat_template_if_there_is_one():
    assert Template.named(tiny_tokenizer(chat=True)).text("Q").startswith("<|start|>user")
    assert Template.named(tiny_tokenizer()).text("Q", "A") == "Question: Q\nAnswer: A"
    with pytest.raises(InputError, match="no chat template"):
        Template.named(tiny_tokenizer(), "chat")


def test_a_chat_template_never_sees_todays_date():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%Y-%m-%d') }} {{ date_string }}" + CHAT
    assert Template.named(tokenizer).text("Q").startswith("2025-04-10 10 Apr 2025<|start|>")


def test_a_row_past_the_limit_is_named_and_never_truncated():
    template = Template.named(tiny_tokenizer())
    length = len(template.example(ROW).ids)
    assert len(template.example(ROW, length).ids) == length
    with pytest.raises(InputError, match=f"rows.csv, line 7 has {length} tokens"):
        template.example(ROW, length - 1)


@pytest.mark.parametrize("name", ["plain", "raw"])
@pytest.mark.parametrize("answer", ["1950.", "北京。"])
def test_a_space_that_is_a_token_of_its_own_is_labelled_with_the_answer(name, answer):
    template = Template.named(tokenizer := tiny_tokenizer(), name)
    example = template.example(Row(ROW.question, answer))
    assert tokenizer.decode(example.targets[:1]) == " "
    assert example.ids[: example.labelled[0]] == template.ids(template.prompt(ROW.question).rstrip(" "))
    assert tokenizer.decode(example.targets) == f" {answer}<|end|>"


@pytest.mark.parametrize(
    ("gap", "answer", "spaces"),
    [
        (" ", "The father.", 0),
        (" ", "1950.", 1),
        ("   ", "1950.", 3),
        (" ", "\n1950.", 1),
        ("\n", " 1950.", 0),
    ],
)
def test_without_its_lone_space_a_row_has_the_labels_that_stored_runs_gave_it(
    gap, answer, spaces, monkeypatch
):
    template = replace(Template.named(tiny_tokenizer()), before_answer=f"\nAnswer:{gap}")
    example = template.example(row := Row(ROW.question, answer))
    monkeypatch.setattr(Template, "_lone_space", lambda *_: range(0))
    stored = template.example(row)
    assert len(example.labelled) - len(stored.labelled) == spaces
    assert example.without_lone_space() == stored
