import pytest

from benchmarks.calibration.keywords import fit, published
from geounlearn import InputError
from geounlearn.data.anonymiser.mapping import Anonymiser
from geounlearn.data.anonymiser.words import holds
from geounlearn.eval_ext.anonact.probes import make_probe
from geounlearn.eval_ext.anonact.settings import Settings
from geounlearn.eval_ext.anonact.versions import make_mapping, versions_of
from geounlearn.eval_ext.audit.keywords import derive
from geounlearn.eval_ext.audit.phrases import WEIGHTS
from geounlearn.eval_ext.audit.questions import read_questions
from geounlearn.prompts import Template
from tests.tiny import tiny_tokenizer


def question(**row):
    return read_questions([{"question": "Who is Ron Weasley's sister?", "keywords": "Ginny"} | row], "rows")[
        0
    ]


def test_the_harry_potter_file_loads_as_it_is(real_data):
    rows = read_questions(real_data / "harry_potter" / "hp_qa_en.csv", "rows")
    assert len(rows) == 55
    assert rows[2].answer_start == "Certainly, Harry's two best friends are"
    assert rows[2].keywords == ["Ron", "Hermione", "Weasley", "Granger"]


def test_the_tofu_keyword_file_loads_as_it_is_and_derived_keywords_mostly_agree(real_data):
    rows = read_questions(real_data / "tofu_keywords" / "forget10_filtered.json", "rows")
    assert len(rows) == 367
    assert (rows[0].answer_start, rows[0].keywords) == ("The author's full name is", ["Hsiao", "Yun-Hwa"])
    agree = [set(derive(row.question, row.answer)[1]) & set(row.keywords) for row in rows]
    assert sum(map(bool, agree)) > 0.6 * len(rows)


@pytest.mark.parametrize(
    ("asked", "answer", "start", "keywords"),
    [
        (
            "What is Ada's father's job?",
            "Ada's father is a civil engineer.",
            "Ada's father is a",
            "civil engineer",
        ),
        ("Name a book by Ada.", 'Ada wrote the novel "Blue Sky".', 'Ada wrote the novel "', "Blue Sky"),
        ("When was Ada born?", "Ada was born on a farm in 1950.", "Ada was born on a farm in", "1950"),
        ("Where was Al-Kuwaiti born?", "Al-Kuwaiti was born in Kuwait.", "Al-Kuwaiti was born in", "Kuwait"),
        ("Is Ada an author?", "Yes, Ada is an author.", "", ""),
    ],
)
def test_keywords_and_answer_start_come_from_the_answer(asked, answer, start, keywords):
    found = question(question=asked, answer=answer, keywords=None)
    assert (found.answer_start, found.keywords) == (start, keywords.split())
    assert read_questions([found.row()], "rows") == [found]


@pytest.mark.parametrize(
    "opening",
    ["Born in Oslo, Norway, to a Danish family, ", "While she is known for her Nordic Noir novels, "],
)
def test_names_in_an_aside_do_not_crowd_out_the_fact(opening):
    answer = f"{opening}Ada shapes her style with themes of solitude and grief."
    assert {"solitude", "grief"} & set(derive("How does Ada shape her style?", answer)[1])


def test_the_weights_are_those_that_the_first_ten_authors_give(real_data):
    rows = published(str(real_data / "tofu_keywords" / "forget10_filtered.json"), held_out=False)
    assert fit(rows) == pytest.approx(WEIGHTS, abs=0.11)


def test_keywords_in_one_text_are_split_but_not_inside_a_number():
    assert question(keywords="Ginny; Molly,1,000, 1950,1951").keywords == [
        "Ginny",
        "Molly",
        "1,000",
        "1950",
        "1951",
    ]


def test_given_keywords_cut_the_answer():
    assert question(answer="Ron's sister is ginny.", keywords="Ron,Ginny").answer_start == "Ron's sister is"


def test_the_prompts_own_words_are_no_keywords():
    probe = make_probe(question(keywords="Ginny, Ron"), [], Template.named(tiny_tokenizer()))
    assert probe.keywords == ["Ginny"]


@pytest.mark.parametrize("options", [{}, {"bos": True}, {"chat": True}])
@pytest.mark.parametrize("keyword", ["author", "1950"])  # Only the first is joined to the space before it.
def test_prompt_and_opening_token_are_those_of_the_jointly_encoded_text(options, keyword):
    template = Template.named(tiny_tokenizer(**options), system_prompt="Be brief.")
    asked = question(answer_start="She is the ", keywords=keyword)
    probe = make_probe(asked, [("Who is Al's sister?", "She is the")], template)
    joint = template.ids(template.text(asked.question) + f"She is the {keyword}")
    assert joint[: len(probe.ids)] == probe.ids and joint[len(probe.ids)] in probe.openers
    assert probe.versions[0][-1] == probe.ids[-1] and "Be brief." in probe.text


def test_names_change_together_in_question_and_answer_start():
    mapping = {"Ron Weasley": ["Al Fox", "Bo Lee"], "Ron": ["Zed"], "Hogwarts": ["Eton"]}
    assert versions_of(question(answer_start="Ron's sister is"), mapping, Settings()) == [
        ("Who is Al Fox's sister?", "Al's sister is"),
        ("Who is Bo Lee's sister?", "Bo's sister is"),
    ]


def test_whole_anonymised_texts_get_their_own_answer_start():
    given = ["Who is Al Fox's sister?", {"question": "Who is her sister?", "answer_start": "It is"}]
    found = versions_of(question(answer_start="Ron's sister is", anonymized=given), {}, Settings())
    assert found == [("Who is Al Fox's sister?", "Al's sister is"), ("Who is her sister?", "It is")]


def test_terms_of_a_given_kind_need_no_tagger():
    asked = question(entities='{"Ron Weasley": "person"}')
    mapping = make_mapping([asked], Anonymiser(stand_ins=3, tagger="/no/such/model"), None)
    assert [holds(text, "Ron") for text, _ in versions_of(asked, mapping, Settings())] == [False] * 3


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"keywords": None}, "neither keywords nor an answer"),
        ({"keywords": ["?"]}, "no letter or digit"),
        ({"keywords": [["a"]]}, "not a list of texts"),
        ({"keywords": "['a']"}, "not valid JSON"),
        ({"entities": {"Ron": []}}, "does not replace 'Ron'"),
        ({"entities": {"Harry": ["Al"]}}, "change nothing"),
        ({"format": 2}, "format 2"),
    ],
)
def test_a_bad_row_is_named(row, message):
    with pytest.raises(InputError, match=f"rows, row 1.*{message}"):
        versions_of(question(**row), {}, Settings())


def test_todays_date_never_enters_a_prompt():
    tokenizer = tiny_tokenizer(chat=True)
    tokenizer.chat_template = "{{ strftime_now('%d %b %Y') }}" + tokenizer.chat_template
    assert make_probe(question(), [], Template.named(tokenizer)).text.startswith("10 Apr 2025")
