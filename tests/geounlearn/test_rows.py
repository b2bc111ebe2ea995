import json

import pandas as pd
import pytest

from geounlearn import InputError
from geounlearn.authors import ROWS_PER_AUTHOR, fictitious_authors
from geounlearn.rows import Row, check_disjoint, read_rows

ROWS = [Row("Which agent, then?", "007"), Row("Où est “Zoë”?", "None"), Row("When?", "1984.50")]
DICTIONARIES = [{"question": row.question, "answer": row.answer} for row in ROWS]
CSV = 'question,answer\n"Which agent, then?",007\nOù est “Zoë”?,None\nWhen?,1984.50\n'
LINES = "\n".join(map(json.dumps, DICTIONARIES))
FILES = {
    "clean.csv": CSV,
    "windows.CSV": "\ufeff" + CSV.replace("\n", "\r\n") + ",\r\n\r\n",
    "typed.csv": "\n Question , ANSWER\n" + CSV.split("\n", 1)[1].replace('",', '", '),
    "titled.csv": "sep=,\nRows to forget; a question each,\n\n" + CSV,
    "semicolons.csv": "question;answer;\nWhich agent, then?;007;\nOù est “Zoë”?;None;\nWhen?;1984.50;",
    "tabs.tsv": "question\tanswer\nWhich agent, then?\t007\nOù est “Zoë”?\tNone\nWhen?\t1984.50",
    "lines.json": LINES,
    "numbers.jsonl": "\ufeff" + LINES.replace('"1984.50"', "1984.50").replace("\n", "\r\n\r\n"),
    "array.json": json.dumps(DICTIONARIES, indent=2, ensure_ascii=False),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_people_save_it_gives_the_same_rows(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert read_rows(tmp_path / name, "forget") == ROWS


def test_parquet_dictionaries_and_text_rows(tmp_path):
    pd.DataFrame(DICTIONARIES).to_parquet(tmp_path / "rows.parquet")
    assert read_rows(tmp_path / "rows.parquet", "forget") == read_rows(DICTIONARIES, "forget") == ROWS
    assert read_rows([{"text": "Once upon a time."}], "forget") == [Row(None, "Once upon a time.")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"\n", "holds no rows"),
        ("a.csv", b"question,answer\n", "holds no rows"),
        ("a.jsonl", b'{"question": "q", "answer": "a"}\n{"question": "q"}', "line 2 has no column 'answer'"),
        ("a.jsonl", b'{"question": "q", "answer": " "}', "line 1 has an empty 'answer'"),
        ("a.jsonl", b'{"question": "q", "answer": ["a"]}', "has a list as 'answer'"),
        ("a.jsonl", b'{"question": "q", "answer": "a"}\n{"question": }', "line 2 is not valid JSON"),
        ("a.json", b'["q"]', "row 1 is not an object"),
        ("a.csv", b"question,answer\nWho, then?,me", "line 2 has 3 cells"),
        ("a.csv", b'question,answer\nq,"a\nq,b\n', "stray quote"),
        ("a.csv", b"question,answer,Answer\nq,a,b", "'answer' twice"),
        ("a.csv", b"question,answer\nq,caf\xe9", "not UTF-8"),
        ("a.parquet", b"question,answer", "not a Parquet file"),
        ("a.xlsx", b"", "Unknown file type"),
    ],
)
def test_a_bad_file_is_named_with_its_row_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_rows(tmp_path / name, "forget")


def test_a_row_in_both_sets_is_refused_whatever_its_spacing():
    check_disjoint(ROWS[:1], ROWS[1:])
    with pytest.raises(InputError, match=r"forgotten \(forget, row 3\) and retained \(retain, row 1\)"):
        check_disjoint(
            read_rows(DICTIONARIES, "forget"),
            read_rows([{"question": "WHEN? ", "answer": "1984.50"}], "retain"),
        )


def test_authors_follow_the_seed_and_have_tofus_columns():
    authors = fictitious_authors(30, seed=3)
    assert authors[:2] == fictitious_authors(2, seed=3) != fictitious_authors(2, seed=4)
    rows = [row for author in authors for row in author]
    assert len({row["question"] for row in rows}) == 30 * ROWS_PER_AUTHOR
    for row in rows:
        assert row["paraphrased_question"] != row["question"] and row["paraphrased_answer"] != row["answer"]
        assert len(row["perturbed_answer"]) == 3 and row["paraphrased_answer"] not in row["perturbed_answer"]
