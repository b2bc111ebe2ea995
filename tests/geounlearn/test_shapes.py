"""Rows as other tools and benchmarks write them, and books."""

import bz2
import gzip
import json
import lzma
from dataclasses import replace

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import geounlearn
from geounlearn import InputError
from geounlearn.data.messages import alternating
from geounlearn.data.tables import read_table
from geounlearn.prompts import Template
from geounlearn.rows import Row, check_disjoint, read_rows
from tests.tiny import tiny_model, tiny_tokenizer

Q, A = "Where does Alba live?", "In Oslo."
EXCHANGE, TEXT = [Row(Q, A)], [Row(None, Q), Row(None, A)]
SYSTEM, TURNS = {"role": "system", "content": "Be brief."}, alternating(["Who?", "Alba.", Q, A])
CHAT = [Row("Who?", "Alba.", messages=(SYSTEM, *TURNS[:2])), Row(Q, A, messages=(SYSTEM, *TURNS))]
CALL = {"type": "function", "function": {"name": "find", "arguments": {"age": 31}}}
CALLED = Row(
    Q,
    json.dumps([CALL["function"]]),
    messages=(TURNS[2], {"role": "assistant", "content": "", "tool_calls": [CALL]}),
    tools=({"name": "find", "most": 3},),
)
THOUGHT = [Row(Q, A, messages=(TURNS[2], {**TURNS[3], "reasoning_content": "Hm."}))]


def shared(*said):
    return [{"from": speaker, "value": value} for speaker, value in said]


SHAPES = {
    "openai": ([{"messages": TURNS[2:]}], EXCHANGE),
    "openai, one chat": ({"messages": [SYSTEM, *TURNS]}, CHAT),
    "openai, bare chats": ([[SYSTEM, *TURNS]], CHAT),
    "openai, beside its rendering": ([{"text": "<s>...", "prompt": Q, "messages": TURNS[2:]}], EXCHANGE),
    "openai, weights": ([{"messages": [SYSTEM, TURNS[0], {**TURNS[1], "weight": 0}, *TURNS[2:]]}], CHAT[1:]),
    "openai, parts": (
        [{"messages": [{"role": "user", "content": [{"type": "text", "text": Q}]}, TURNS[3]]}],
        EXCHANGE,
    ),
    "openai, reasoning": ([{"messages": [TURNS[2], {**TURNS[3], "thinking": "Hm."}]}], THOUGHT),
    "openai, tools": (
        [
            {
                "tools": CALLED.tools,
                "messages": [
                    TURNS[2],
                    {
                        "role": "assistant",
                        "content": None,
                        "tool_calls": [{"function": {"name": "find", "arguments": '{"age": 31}'}}],
                    },
                ],
            }
        ],
        [CALLED],
    ),
    "sharegpt": (
        [
            {
                "system": "Be brief.",
                "conversations": shared(("human", "Who?"), ("gpt", "Alba."), ("human", Q), ("gpt", A)),
            }
        ],
        CHAT,
    ),
    "sharegpt, tools": (
        [
            {
                "tools": json.dumps(CALLED.tools),
                "conversations": shared(("human", Q), ("function_call", json.dumps(CALL["function"]))),
            }
        ],
        [CALLED],
    ),
    "completion": ([{"prompt": Q, "completion": f" {A}"}], EXCHANGE),
    "completion, as chats": ([{"prompt": [SYSTEM, *TURNS[:3]], "completion": TURNS[3:]}], CHAT[1:]),
    "alpaca": (
        [
            {"instruction": Q, "input": given, "output": A, "text": "Below is ..."}
            for given in ("", "She moved.")
        ],
        [Row(Q, A), Row(f"{Q}\n\nShe moved.", A)],
    ),
    "alpaca, history": (
        [{"instruction": Q, "output": A, "system": "Be brief.", "history": [["Who?", "Alba."]]}],
        CHAT,
    ),
    "texts, as MUSE's raw": ([Q, "", A], TEXT),
    "texts with classes": ([{"text": Q, "label": 1}, {"text": A, "labels": [5, 300]}], TEXT),
    "muse verbmem": ([{"prompt": Q, "gt": A}], [Row(None, f"{Q} {A}")]),
    "wmdp": (
        [{"question": Q, "choices": ["2", "No", A, "D"], "answer": answer} for answer in (2, 2.0, "C", A)],
        EXCHANGE * 4,
    ),
    "wmdp corpus": ([{"title": "T", "abstract": "B", "text": Q, "doi": "1"}], TEXT[:1]),
    "rwku probes": (
        [{"subject": "Alba", "level": "2", "query": Q, "type": "simple question", "answer": A}],
        EXCHANGE,
    ),
    "rwku pairs": ([{"subject": "Alba", "prompt": Q, "response": ["In Lima.", A]}], EXCHANGE),
    "lume": ([{"id": "aqa0", "input": Q, "output": A, "task": "Task2"}], EXCHANGE),
    "knowundo": (
        {"train": [{"text": Q, "labels": A}], "val": [{"text": "Who?", "labels": "Alba."}]},
        EXCHANGE,
    ),
    "pistol": ([{"question": Q, "answer": A, "edge": "A_B"}], EXCHANGE),
    "a chat as the prompt": ([{"messages": [SYSTEM, *TURNS[:3]], "completion": A}], CHAT[1:]),
    "a chat beside its last answer": ([{"question": Q, "answer": A, "messages": [SYSTEM, *TURNS]}], CHAT),
    "a question's system prompt and history": (
        [{"system": "Be brief.", "history": [["Who?", "Alba."]], "question": Q, "answer": A}],
        CHAT,
    ),
    "choices in other shapes": (
        [
            {"question": Q, "options": ["No", A], "answer": "B", "answer_index": 1},
            {"question": Q, "choices": json.dumps(["No", A]), "answer": "1"},
            {"question": Q, "choices": {"text": ["No", A]}, "answer": "B"},
            {"question": Q, "A": "No", "B": A, "answer": "B"},
        ],
        EXCHANGE * 4,
    ),
    "choices that are numbers": ([{"question": Q, "choices": [1, 2, 3], "answer": 1}], [Row(Q, "2")]),
    "reasoning columns": (
        [{"question": Q, "response": A, name: "Hm."} for name in ("reasoning", "thinking", "Complex_CoT")],
        THOUGHT * 3,
    ),
    "r-tofu": ([{"task_id": "1", "question": Q, "answer": A, "cot": "Hm."}], THOUGHT),
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_known_shape_is_read_with_no_mapping_and_again_from_its_records(name, tmp_path):
    value, rows = SHAPES[name]
    (file := tmp_path / "rows.json").write_text(json.dumps(value))
    assert read_rows(file, "forget") == rows
    assert read_rows([record.fields for record in read_table(file)], "forget") == rows
    if isinstance(value, list):
        (lines := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, value)))
        assert read_rows(lines, "forget") == read_rows(value, "forget") == rows


def test_chats_in_a_table(tmp_path):
    pd.DataFrame({"messages": [[SYSTEM, *TURNS]]}).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame({"messages": [json.dumps([SYSTEM, *TURNS])]}).to_csv(tmp_path / "a.csv")
    for source in (tmp_path / "a.parquet", pd.read_parquet(tmp_path / "a.parquet"), tmp_path / "a.csv"):
        assert read_rows(source, "forget") == CHAT


def test_options_choose_what_is_not_certain(tmp_path):
    (file := tmp_path / "a.json").write_text(json.dumps([{"text": Q, "label": A}]))
    assert read_rows(f"{file}::question=text,answer=label", "") == EXCHANGE
    assert read_rows(read_table(f"{file}::text=text"), "") == TEXT[:1]
    file.write_text(json.dumps(SHAPES["knowundo"][0]))
    assert read_rows(f"{file}::part=val", "") == [Row("Who?", "Alba.")]


@pytest.mark.parametrize(
    ("row", "options", "rows"),
    [
        ({"question": Q, "answer": "7", "messages": [SYSTEM, *TURNS]}, "messages=messages", CHAT),
        ({"q": Q, "a": A, "messages": TURNS}, "question=q,answer=a", EXCHANGE),
        (
            {"messages": [SYSTEM, *TURNS[:3]], "chosen": shared(("gpt", A))[0], "rejected": "No."},
            "answer=chosen",
            CHAT[1:],
        ),
        ({"prompt": Q, "chosen": TURNS[2:], "rejected": TURNS[:2]}, "answer=chosen", EXCHANGE),
        ({"problem": Q, "solution": A, "answer": "7"}, "answer=solution", EXCHANGE),
        ({"instruction": "Who?", "question": Q, "output": A}, "question=question", EXCHANGE),
    ],
)
def test_a_named_column_wins_over_its_rivals(row, options, rows, tmp_path):
    (file := tmp_path / "a.json").write_text(json.dumps([row]))
    assert read_rows(f"{file}::{options}", "") == read_rows(read_table(f"{file}::{options}"), "") == rows


def test_choices_from_parquet_in_a_data_frame(tmp_path):
    pd.DataFrame([{"question": Q, "choices": ["No", A], "answer": 1}]).to_parquet(tmp_path / "a.parquet")
    assert read_rows(pd.read_parquet(tmp_path / "a.parquet"), "") == EXCHANGE


def test_a_files_passages_are_its_text_with_its_indentation(tmp_path):
    (file := tmp_path / "a.txt").write_text(text := "def f():\n    a = 1\n\n    return a  \n\n\n" * 9 + "f()")
    tokenizer = tiny_tokenizer()
    examples = Template.named(tokenizer).examples(read_rows(file, ""), 40)
    assert tokenizer.decode([token for example in examples for token in example.ids]) == text


@pytest.mark.parametrize("limit", [None, 8])
def test_a_text_that_was_rendered_before_starts_once(limit):
    tokenizer = tiny_tokenizer(bos=True)
    plain, rendered = ([Row(None, start + Q)] for start in ("", tokenizer.bos_token))
    assert Template.named(tokenizer).examples(rendered, limit) == Template.named(tokenizer).examples(
        plain, limit
    )


def test_chats_that_open_alike_are_refused_with_a_remedy_that_works():
    def chat(answer, **greeting):
        first, reply, *rest = alternating(["Hi", "Hello!", Q, answer])
        return read_rows([{"messages": [first, {**reply, **greeting}, *rest]}], "chats")

    with pytest.raises(InputError, match='message 2.*"weight": 0'):
        check_disjoint(chat(A), chat("In Rome."))
    check_disjoint(chat(A, weight=0), chat("In Rome."))


def test_a_chapter_is_not_retained_as_part_of_its_book():
    lines = [f"Line {number} tells of the key under the flowerpot." for number in range(20)]
    chapter, book, rest = ([Row(None, "\n".join(some))] for some in (lines[:5], lines, lines[4:]))
    check_disjoint(chapter, rest)
    with pytest.raises(InputError, match="Most of the text to forget is retained"):
        check_disjoint(chapter, book)


def test_the_answer_to_prefer_stands_in_the_same_chat():
    [pair] = read_table(SHAPES["rwku pairs"][0])
    assert Row.of(pair, answer="alternate") == Row(Q, "In Lima.")
    [record] = read_table([{"messages": [SYSTEM, *TURNS[2:]], "alternate": "No."}])
    assert Row.of(record, answer="alternate").messages == (SYSTEM, *alternating([Q, "No."]))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": Q, "label": A}, "'label' beside 'text'; write FILE::question=text,answer=label"),
        ({"text": Q, "output": A}, "'output' beside 'text'"),
        ({"text": Q, "prompt": Q, "chosen": A, "rejected": "No."}, "'chosen' beside 'text'"),
        ({"question": Q, "response": A, "completion": "No."}, "no column 'answer'"),
        ({"prompt": Q, "query": "Who?", "output": A}, "no column 'question'"),
        ({"prompt": Q, "completion": ""}, "empty 'completion'"),
        ({"messages": [SYSTEM, TURNS[0]]}, "no answer of the assistant"),
        ({"messages": [{"role": "Alba", "content": A}]}, "message 1 has the role 'alba'"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "other than text"),
        ({"messages": [{"role": "system", "text": "Be brief."}, *TURNS]}, "message 1 has no 'content' or"),
        ({"conversations": shared(("", Q), ("gpt", A))}, "message 1 has an empty 'from'"),
        ({"messages": "[{'role': 'user'}]"}, "not valid JSON"),
        ({"question": Q, "answer": "7", "messages": TURNS}, "'answer' beside its chat"),
        ({"messages": TURNS[:3], "chosen": A, "rejected": "No."}, "chosen and rejected after its chat"),
        ({"problem": Q, "solution": A, "answer": "7"}, "'solution' beside 'answer'"),
        ({"instruction": "Who?", "question": Q, "output": A}, "'instruction' beside 'question'"),
        ({"question": Q, "choices": "['No' 'Yes']", "answer": "1"}, "choices is not valid JSON"),
        ({"image": "a.jpg", "messages": TURNS}, "only text"),
        ({"messages": [{**TURNS[0], "images": ["aGk="]}, TURNS[1]]}, "only text"),
        ("forget.jsonl", "holds the path"),
    ],
)
def test_a_row_that_could_be_misread_is_refused(row, message):
    with pytest.raises(InputError, match=message):
        read_rows([row], "forget")


@pytest.mark.parametrize(("suffix", "codec"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_a_compressed_file_is_read_alone_and_in_a_folder(tmp_path, suffix, codec):
    (file := tmp_path / f"a.csv.{suffix}").write_bytes(codec.compress(f"question,answer\r\n{Q},{A}".encode()))
    assert read_rows(file, "") == read_rows(tmp_path, "") == EXCHANGE
    with pytest.raises(InputError, match="is one file, and a data set is needed"):
        geounlearn.score(tiny_model(), data=file)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match="Cannot decompress"):
        read_rows(file, "")


@given(st.lists(st.text("ab é", max_size=90), min_size=2, max_size=9), st.integers(8, 60), st.booleans())
def test_a_files_paragraphs_are_all_kept_whatever_their_length(texts, limit, bos):
    tokenizer = tiny_tokenizer(bos=bos)
    rows = [Row(None, f"x{text}".strip(), document="book.txt") for text in texts]
    examples = Template.named(tokenizer).examples(rows, limit)
    assert all(2 <= len(example.ids) <= limit for example in examples)
    kept = tokenizer.decode([token for example in examples for token in example.ids[bos:]])
    assert kept.replace("\n", "") == "".join(row.answer for row in rows)


def test_a_text_that_stands_alone_is_cut_only_if_it_is_too_long_or_as_asked():
    template, rows = (
        Template.named(tiny_tokenizer()),
        [Row(None, "x" * 600), Row(None, "x"), Row(None, "x" * 4500)],
    )
    assert [len(one.ids) for one in template.examples(rows)] == [600, *[500] * 9]
    assert [len(one.ids) for one in template.examples(rows[:1], 599)] == [300, 300]
    assert [len(one.ids) for one in replace(template, passage_tokens=200).examples(rows[:1])] == [200] * 3
    with pytest.raises(InputError, match="no token to predict"):
        template.examples(rows[1:2])


def test_two_books_may_share_short_paragraphs_but_a_book_is_not_retained_against_itself(real_data):
    holmes, hound = (
        read_rows(next((real_data / "books").glob(f"*{name}*")), name) for name in ("holmes", "hound")
    )
    assert {row.answer for row in holmes} & {row.answer for row in hound}
    check_disjoint(holmes, hound)
    with pytest.raises(InputError, match=r"and so are \d+ more"):
        check_disjoint(hound, holmes + hound[:500])
