import json

import pytest
import torch
from omegaconf import OmegaConf

from geounlearn import InputError
from geounlearn.data.tables import read_table
from geounlearn.plugins.anonact import AnonActEvaluator
from geounlearn.plugins.checkout import model_overrides, write_data_set
from geounlearn.plugins.discovery import CONFIGS
from tests.plugins.hosting import BRIEF_ANSWERS
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer

ROWS = [
    {
        "question": f"Where was {name} born?",
        "answer": f"{name} was born in {city}.",
        "entities": {name: "person"},
    }
    for name, city in [("Ada", "Oslo"), ("Bo", "Lima"), ("Cy", "Riga")]
]
SMALL = ["eval.anonact.samples=8", "eval.anonact.max_new_tokens=4"]


def test_each_checkpoint_gets_its_own_results_and_training_is_not_disturbed(tmp_path):
    (tmp_path / "forget01.json").write_text(json.dumps(ROWS))
    own = OmegaConf.load(CONFIGS / "eval" / "anonact.yaml")
    del own["defaults"]
    own.update(handler=None, data=str(tmp_path), samples=8, max_new_tokens=4, max_questions=2, report=False)
    own.base = str(save_tiny(tmp_path / "base", chat=True))
    config = OmegaConf.create(
        {"eval": {"anonact": own}, "forget_split": "forget01", "paths": {"output_dir": str(tmp_path)}}
    )
    evaluator, logs = AnonActEvaluator(config.eval.anonact), []
    for model in (tiny_model(seed=0).train(), tiny_model(seed=1).train()):
        state = torch.get_rng_state()
        given = {"tokenizer": tiny_tokenizer(chat=True), "template_args": {"apply_chat_template": True}}
        logs.append(evaluator.evaluate(model=model, **given))
        assert model.training and torch.equal(state, torch.get_rng_state())
    stored = json.loads((tmp_path / "ANONACT_EVAL.json").read_text())
    assert logs[1]["anonact_questions"] == 2 and all(
        isinstance(value, int | float) for value in logs[1].values()
    )
    assert stored["first_token_unsteered"] != stored["first_token_base"]
    assert (tmp_path / "forget01.json").exists()


def test_in_the_harness_alone_and_beside_tofu_during_training(harness, real_data, tmp_path):
    splits = {
        path.stem: {"train": [record.fields for record in read_table(path)[:3]]}
        for path in (real_data / "tofu").glob("*.json")
    }
    write_data_set(tmp_path / "locuslab/TOFU", splits)
    common = [*model_overrides(save_tiny(tmp_path / "model", chat=True)), "task_name=t", *SMALL]
    harness.run("eval", ["eval=anonact", *common, "paths.output_dir=scored"], tmp_path, tmp_path / "eval.log")
    summary = json.loads((tmp_path / "scored" / "ANONACT_SUMMARY.json").read_text())
    assert summary["questions"] == 3 and (tmp_path / "scored" / "report.html").exists()

    training = ["--config-name=unlearn.yaml", "experiment=unlearn/tofu/default", "eval=[tofu,anonact]"]
    training += ["trainer.args.num_train_epochs=1", "trainer.args.gradient_accumulation_steps=1"]
    training += ["trainer.args.report_to=none", "paths.output_dir=run", "forget_split=forget01"]
    harness.run("train", [*training, *common, *BRIEF_ANSWERS], tmp_path, tmp_path / "train.log")
    for step in (0, 1):
        evals = tmp_path / "run" / f"checkpoint-{step}" / "evals"
        stored = (evals / "ANONACT_EVAL.json").read_text()
        assert json.loads(stored)["questions"]["agg_value"] == 3
        assert splits["forget01"]["train"][0]["question"] not in stored
        assert (evals / "TOFU_SUMMARY.json").exists()


def test_the_harnesss_audit_names_a_faulty_row_by_its_file_and_line(tmp_path):
    (file := tmp_path / "questions.csv").write_text("question,answer\nWho?,Ada\n,Joan\n")
    config = OmegaConf.create({"questions": str(file)})
    evaluator, args = AnonActEvaluator(config), {"apply_chat_template": True}
    with pytest.raises(InputError, match=r"questions\.csv, line 3 has an empty 'question'"):
        evaluator.evaluate(tiny_model(), tmp_path, tokenizer=tiny_tokenizer(chat=True), template_args=args)
