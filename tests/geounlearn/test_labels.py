"""Which tokens of a row are labelled, under the chat templates of today's families."""

from functools import cache
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import normalizers

import geounlearn
from geounlearn import InputError
from geounlearn.cli import parse
from geounlearn.data.messages import alternating
from geounlearn.prompts import Template
from geounlearn.rows import Row
from tests.chat_templates import TEMPLATES, chat_tokenizer
from tests.tiny import CHAT, tiny_model, tiny_tokenizer

QUESTION, ANSWER = "Where does Alba live?", "Oslo is the place."
CALL = {
    "type": "function",
    "function": {"name": "send", "arguments": {"to": 'Zoë "Z"', "floor": 31, "now": True}},
}
every_family = pytest.mark.parametrize("family", TEMPLATES)


@cache
def template_of(family, system_prompt=None):
    return Template.named(chat_tokenizer(family), system_prompt=system_prompt)


def chat(*messages):
    return Row(QUESTION, ANSWER, "chats.jsonl, line 3", messages)


def answered(**last):
    return chat(*alternating([QUESTION]), {"role": "assistant", "content": ""} | last)


def scored(template, row):
    """The text of each run of scored tokens."""
    [example] = template.answers([row])
    runs = groupby(enumerate(example.labelled), lambda pair: pair[1] - pair[0])
    return [template.tokenizer.decode([example.ids[at] for _, at in run]).strip() for _, run in runs]


@every_family
@pytest.mark.parametrize("system", [None, "Be brief."])
def test_the_answer_alone_is_scored_in_the_templates_own_text(family, system):
    template, row = template_of(family, system), Row(QUESTION, ANSWER)
    example, text = template.example(row), template.text(QUESTION, ANSWER)
    assert scored(template, row) == [ANSWER]
    assert template.tokenizer.decode(example.ids).startswith(text)
    assert example.labelled[-1] == len(example.ids) - 1
    assert template.tokenizer.eos_token_id in example.targets
    assert text.startswith(template.prompt(QUESTION) + ANSWER)


@given(
    st.sampled_from(sorted(TEMPLATES)),
    st.text(st.characters(exclude_categories=["C"]) | st.just("\n"), min_size=1).map(str.strip).filter(bool)
    | st.sampled_from(["assistant", "final", "model", "think", "<"]),
)
def test_any_answer_is_found_though_the_question_or_the_markup_holds_it_too(family, answer):
    template = template_of(family)
    row = Row(f"Say {answer}", answer)
    example = template.example(row)
    assert scored(template, row) == [answer]
    assert (
        template.tokenizer.decode(example.ids[: example.labelled[0]]).strip()
        == template.prompt(row.question).strip()
    )


@every_family
def test_earlier_turns_and_a_rows_own_system_message_are_context(family, caplog):
    template = template_of(family, "Be wordy.")
    row = chat({"role": "system", "content": "Be brief."}, *alternating(["Who?", "Alba.", QUESTION, ANSWER]))
    text = template.tokenizer.decode(template.example(row).ids)
    assert scored(template, row) == [ANSWER]
    assert "Alba." in text
    assert "wordy" not in text
    assert ("Be brief." in text) == (family != "mistral")


def test_a_chat_between_plain_tags():
    template = Template.named(tiny_tokenizer(), "plain", "Be wordy.")
    row = chat({"role": "system", "content": "Be brief."}, *alternating(["Who?", "Alba.", "Where?", "Oslo."]))
    assert template.show(template.example(row)) == (
        r"Be brief.\nQuestion: Who?\nAnswer: Alba.\n\nQuestion: Where?\nAnswer:[[ Oslo.<|end|>]]"
    )


@every_family
def test_reasoning_is_labelled_whether_inline_or_in_its_own_field(family):
    template, inline = template_of(family), f"<think>\nShe left Lima.\n</think>\n\n{ANSWER}"
    rows = [Row(QUESTION, inline), answered(content=ANSWER, reasoning_content="She left Lima.")]
    assert template.example(rows[0]) == template.example(rows[1])
    has_a_place = family in ("qwen3", "gpt-oss")
    assert scored(template, rows[0]) == (["She left Lima.", ANSWER] if has_a_place else [inline])


def test_reasoning_that_the_template_opens_is_not_opened_twice_and_one_that_it_closes_is_refused():
    row = Row(QUESTION, "<think>Hm.</think>Oslo.")
    opening = template_of(
        CHAT.replace("{{ m.content", "{{ '<think>' if m.role == 'assistant' }}{{ m.content")
    )
    assert opening.show(opening.example(row)).endswith(r"assistant\n<think>[[Hm.</think>Oslo.<|end|>\n]]")
    with pytest.raises(InputError, match="no place for reasoning"):
        template_of(CHAT.replace("{{ m.content", "</think>{{ m.content")).example(row)


@every_family
def test_of_a_tool_call_the_name_and_the_values_are_labelled_or_it_is_refused(family):
    row = answered(tool_calls=[CALL])
    if family in ("gemma3", "mistral", "phi4"):
        with pytest.raises(InputError, match=r"chats\.jsonl, line 3: .* leaves out the tool call"):
            template_of(family).example(row)
    else:
        assert scored(template_of(family), row) == ["send", r"Zoë \"Z\"", "31"]


def test_a_template_that_joins_a_calls_content_and_arguments_as_texts():
    source = TEMPLATES["deepseek-r1"].replace("<call>{{ c.", "<call>{{ m.content + c.")
    assert scored(template_of(source), answered(tool_calls=[CALL])) == ["send", r"Zoë \"Z\"", "31"]


def test_tools_and_their_results_reach_the_template():
    messages = (*answered(tool_calls=[CALL]).messages, {"role": "tool", "content": "Sent."})
    row = Row(
        QUESTION, ANSWER, "", (*messages, {"role": "assistant", "content": ANSWER}), ({"name": "mailer"},)
    )
    template = template_of("qwen2.5")
    text = template.tokenizer.decode(template.example(row).ids)
    assert all(part in text for part in ("mailer", "Zoë", "Sent."))
    assert scored(template, row) == [ANSWER]


def test_a_template_that_takes_content_as_parts_or_always_opens_another_turn():
    parts = CHAT.replace("{{ m.content }}", "{% for p in m.content if p.type %}{{ p.text }}{% endfor %}")
    for source in (parts, CHAT.replace("add_generation_prompt", "true")):
        template = template_of(source)
        assert (
            template.tokenizer.decode(template.example(Row(QUESTION, ANSWER)).targets) == f"{ANSWER}<|end|>\n"
        )


def test_reasoning_is_labelled_under_a_template_that_refuses_a_content_of_plain_text():
    template = template_of(
        CHAT.replace("m.content", "m.content | selectattr('type', 'eq', 'text') | join('', 'text')")
    )
    assert scored(template, Row(QUESTION, "<think>Hm.</think>Oslo.")) == ["<think>Hm.</think>Oslo."]


def test_an_answer_that_the_template_or_the_tokenizer_changes_is_refused():
    row = Row(QUESTION, ANSWER, "rows.csv, line 7")
    with pytest.raises(InputError, match=r"line 7: The chat template changes the answer"):
        template_of(CHAT.replace("m.content", "m.content | replace('Oslo', '')")).example(row)
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    assert scored(Template.named(tokenizer), row) == [ANSWER.lower()]
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace("Oslo", "?")
    with pytest.raises(InputError, match=r"line 7: The tokens of the answer decode to '\? is"):
        Template.named(tokenizer).example(row)


def test_options_reach_the_template_and_one_that_it_does_not_read_is_refused():
    keys = parse(geounlearn.finetune, ["model=m", "train=t", "template_options={enable_thinking:false}"])
    options = keys["template_options"]
    assert Template.named(chat_tokenizer("qwen3"), options=options).text("Q").endswith("</think>\n\n")
    with pytest.raises(InputError, match="no option 'enable_thinking'"):
        Template.named(chat_tokenizer("gpt-oss"), options=options)
    with pytest.raises(InputError, match="are for a chat template"):
        Template.named(chat_tokenizer("qwen3"), "plain", options=options)


def test_a_run_first_shows_a_row_with_its_labels(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("geounlearn.commands.base.logger.handlers", [caplog.handler])
    caplog.set_level("INFO", "geounlearn.commands.base")
    keys = {"tokenizer": chat_tokenizer("gpt-oss"), "template_options": {"reasoning_effort": "low"}}
    rows = [{"question": QUESTION, "answer": f"{ANSWER}\x1b"}]
    geounlearn.finetune(tiny_model(vocab_size=400), rows, epochs=1, out=tmp_path / "out", **keys)
    assert "Reasoning: low" in caplog.text
    assert rf"<|h|>final<|say|>[[{ANSWER}\x1b<|end|>]]" in caplog.text
