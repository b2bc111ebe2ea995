"""`trainer=WhoIsHarryPotter` in the real harness."""

import json

import pytest

from geounlearn import InputError
from tests.plugins.hosting import BRIEF_ANSWERS
from tests.plugins.test_harness_commands import NO_EVALUATION, train  # noqa: F401


def test_the_harness_reinforces_labels_trains_and_evaluates(train):  # noqa: F811
    (train.cwd / "anchors.csv").write_text("term,stand_ins\nHsiao Yun-Hwa,Mia Lopez;Ann Berg\n")
    words = ["experiment=unlearn/tofu/default", "trainer=WhoIsHarryPotter", *BRIEF_ANSWERS]
    out, changed, log = train("whp", *words, "trainer.method_args.anchors=anchors.csv")
    assert "model.embed_tokens.weight" in changed and log["forget_loss"] > 0 and "retain_loss" not in log
    assert json.loads((out / "run.json").read_text())["settings"]["strength"] == 5
    assert "Mia Lopez" in out.with_name(f"{out.name}.anchors.jsonl").read_text()
    assert (out / "checkpoint-1/evals/TOFU_SUMMARY.json").exists()


def test_a_checkpoint_does_not_resume_towards_other_labels(train):  # noqa: F811
    (train.cwd / "anchors.csv").write_text("term,stand_ins\nHsiao Yun-Hwa,Mia Lopez;Ann Berg\n")
    words = [
        "experiment=unlearn/tofu/default",
        "trainer=WhoIsHarryPotter",
        "trainer.method_args.anchors=anchors.csv",
    ]
    words += ["trainer.args.save_strategy=epoch", "trainer.args.save_only_model=false", *NO_EVALUATION]
    train("resumed", *words)
    with pytest.raises(InputError):
        train(
            "resumed", *words, "+trainer.args.resume_from_checkpoint=true", "trainer.method_args.strength=1"
        )
    assert "from a run with other labels" in (train.cwd / "resumed.log").read_text()
