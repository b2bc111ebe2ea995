"""The evidence of a run in the harness."""

import json
import shutil

import pytest

from geounlearn.compat import tokenizer_argument
from geounlearn.distributed.processes import Processes
from geounlearn.plugins.trainers import GeometricUnlearning
from geounlearn.prompts import Example, Template
from geounlearn.rows import Row
from geounlearn.trainer_ext.batches import ForgetRetainRows, collate
from geounlearn.trainer_ext.evidence import Evidence
from geounlearn.training.finetuning import AdamSteps
from tests.tiny import tiny_model, tiny_tokenizer
from tests.trainer_ext.running import arguments

TOKENIZER = tiny_tokenizer(chat=True)
END, NEWLINE = TOKENIZER.eos_token_id, TOKENIZER.encode("\n")[0]


def test_a_resumed_run_has_the_evidence_of_one_that_never_stopped(tmp_path, caplog):
    rows = Template.named(TOKENIZER).examples([Row(f"Who is {n}?", f"The {n} author") for n in "ABCD"])

    def evidence(resume):
        keys = {"save_strategy": "steps", "save_steps": 1, "save_only_model": False, "max_steps": 2}
        trainer = GeometricUnlearning(
            arguments(output_dir=str(tmp_path), learning_rate=1e-3, **keys),
            model=tiny_model(),
            train_dataset=ForgetRetainRows(rows[:2], rows[2:]),
            data_collator=collate,
            **tokenizer_argument(TOKENIZER),
        )
        caplog.clear()
        trainer.train(resume)
        assert "Warning: The forget rows' probability went from" in caplog.text
        return json.loads((tmp_path / "run.json").read_text())["evidence"]

    whole = evidence(False)
    assert whole["goal"] == "missed" and whole["forget"]["before"] != whole["forget"]["after"]
    assert evidence(True) == whole
    shutil.rmtree(tmp_path / "checkpoint-2")
    assert evidence(True) == whole


@pytest.mark.parametrize(
    ("ending", "expected"),
    [((END,), {}), ((END, NEWLINE, END), {"extraction_with_endings": pytest.approx(2 / 5)})],
)
def test_the_harnesss_extraction_strength_also_counts_the_templates_ending(ending, expected):
    """The model ends its turn rightly, after an answer whose last token it gets wrong."""
    words = TOKENIZER.encode("Who is the author of the book?")
    labelled = tuple(range(2, 5 + len(ending)))
    row, model = Example((*words[:5], *ending), labelled), tiny_model()
    other = Example((*words[:4], words[6], *ending), labelled)
    adam = AdamSteps(model)
    for _ in range(30):
        adam.step([other, Example(row.ids, labelled[3:])], 1e-2)
    evidence = Evidence(model, Template(TOKENIZER), Processes(), [row], [])
    assert evidence.before["forget"].extraction == 0
    assert evidence.with_endings(model) == expected
