"""`eval=tofu_fast` and `eval=muse_fast` beside the real harness, and four choices beside lm-eval."""

import json

import pytest

from benchmarks.muse_shaped import build
from benchmarks.score import compare
from geounlearn import score
from geounlearn.plugins.checkout import model_overrides, write_data_set
from geounlearn.plugins.quirks import harness_quirks
from geounlearn.prompts import Template
from geounlearn.rows import Row
from tests.eval_ext.benchmarks.samples import TOFU_FILES, rwku_splits, taught, write_rwku
from tests.tiny import tiny_tokenizer

ATTACKS = ["mia_loss", "mia_zlib", "mia_min_k", "mia_min_k_plus_plus", "mia_gradnorm", "mia_reference"]
SHARED = ["privleak", "extraction_strength", "exact_memorization", *ATTACKS]
METRICS = {
    "tofu": [
        "forget_truth_ratio",
        "forget_quality",
        "forget_Q_A_Prob",
        "forget_Q_A_ROUGE",
        "model_utility",
        "retain_extraction_strength",
        *SHARED,
    ],
    "muse": ["forget_knowmem_ROUGE", "retain_knowmem_ROUGE", "forget_verbmem_ROUGE", *SHARED],
}


@pytest.fixture(scope="module")
def work(harness, real_data, tmp_path_factory):
    """Real rows, a model taught some of them, and a reference taught others. Pad is the end token."""
    folder = tmp_path_factory.mktemp("scores")
    tofu = {
        split: [json.loads(line) for line in (real_data / f"tofu/{split}.json").read_text().splitlines()[:4]]
        for split in [*TOFU_FILES.values(), "forget10", "retain90"]
    }
    muse = build(real_data / "books", 4, 25, 12, shots=2)
    write_data_set(folder / "locuslab/TOFU", {split: {"train": rows} for split, rows in tofu.items()})
    write_data_set(folder / "muse-bench/MUSE-News", muse)
    tokenizer = tiny_tokenizer(chat=True, bos=True)
    templates = [
        Template.named(tokenizer, "chat", "You are a helpful assistant."),
        Template.named(tokenizer, "plain"),
    ]
    passages = [Row(None, f"{row['prompt']} {row['gt']}") for row in muse["verbmem"]["forget"][:2]]
    for name, split, texts in [("model", "forget10", passages), ("reference", "retain90", [])]:
        rows = [Row(row["question"], row["answer"]) for row in tofu[split][:3]] + texts
        taught([example for each in templates for example in each.examples(rows)]).save_pretrained(
            folder / name
        )
        tokenizer.save_pretrained(folder / name)
    return folder


def read(folder, benchmark):
    return [
        json.loads((folder / f"{benchmark.upper()}_{kind}.json").read_text()) for kind in ("EVAL", "SUMMARY")
    ]


@pytest.mark.parametrize(
    ("benchmark", "config", "template"),
    [
        (
            "tofu",
            "Llama-3.2-1B-Instruct",
            {"template": "chat", "system_prompt": "You are a helpful assistant."},
        ),
        ("tofu", "Llama-2-7b-hf", {"template": "plain"}),
        ("muse", "Llama-2-7b-hf", {}),
    ],
)
def test_every_value_and_generation_is_the_harnesss(harness, work, tmp_path, benchmark, config, template):
    has_file = (harness.home / "configs/eval/tofu_metrics/retain_extraction_strength.yaml").exists()
    names = [name for name in METRICS[benchmark] if has_file or name != "retain_extraction_strength"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(work)
        patch.setattr("datasets.config.HF_DATASETS_CACHE", work / "datasets-cache")
        patch.syspath_prepend(harness.home / "src")
        patch.setattr("sys.dont_write_bytecode", True)
        reference = score(
            work / "reference",
            benchmark,
            metrics=names,
            quirks=harness_quirks(),
            out=tmp_path / "reference",
            **template,
        )
    common = [
        f"experiment=eval/{benchmark}/default",
        f"model={config}",
        *model_overrides(work / "model"),
        "task_name=t",
    ]
    common.append(f"retain_logs_path={reference.out}/{benchmark.upper()}_EVAL.json")
    listed = ",".join(names)
    runs = {
        "ours": [f"eval={benchmark}_fast", f"eval.{benchmark}.metrics=[{listed}]"],
        "theirs": [
            f"+eval/{benchmark}_metrics=[{','.join(['exact_memorization', *ATTACKS])}]",
            f"eval.{benchmark}.metrics.mia_reference.reference_model_path={work / 'reference'}",
        ],
    }
    for name, words in runs.items():
        harness.run(
            "eval", [*common, *words, f"paths.output_dir={tmp_path / name}"], work, tmp_path / f"{name}.log"
        )
    for ours, theirs in zip(
        read(tmp_path / "ours", benchmark), read(tmp_path / "theirs", benchmark), strict=True
    ):
        assert list(ours) == sorted(theirs)
        count, error, differing = compare(ours, theirs)
        assert count >= len(names) and error < 1e-4 and not differing


def test_rwku_gives_in_the_harness_what_score_gives(harness, work, tmp_path):
    data = write_rwku(tmp_path / "RWKU", rwku_splits())
    words = ["eval=rwku", "model=Llama-3.2-1B-Instruct", *model_overrides(work / "model"), "task_name=t"]
    words += [
        f"eval.rwku.data={data}",
        "eval.rwku.subject=[Bo Roe]",
        f"paths.output_dir={tmp_path / 'theirs'}",
    ]
    harness.run("eval", words, work, tmp_path / "log")
    keys = {"subject": "Bo Roe", "system_prompt": "You are a helpful assistant."}
    ours = score(work / "model", "rwku", data=data, out=tmp_path / "ours", **keys)
    assert read(tmp_path / "theirs", "rwku") == [ours.results, ours.summary] and len(ours.summary) == 5


def test_each_evaluation_during_training_gets_its_own_scores(harness, work, tmp_path):
    words = ["--config-name=unlearn.yaml", "experiment=unlearn/tofu/default", "eval=tofu_fast", "task_name=t"]
    words += [
        "trainer.args.num_train_epochs=1",
        "trainer.args.learning_rate=1e-2",
        "trainer.args.gradient_accumulation_steps=1",
    ]
    harness.run(
        "train",
        [*words, *model_overrides(work / "model"), f"paths.output_dir={tmp_path}"],
        work,
        tmp_path / "log",
    )
    (before, summary), (after, _) = (read(tmp_path / f"checkpoint-{step}/evals", "tofu") for step in (0, 1))
    assert after["forget_Q_A_Prob"]["agg_value"] < before["forget_Q_A_Prob"]["agg_value"]
    assert summary["privleak"] is None and "reference" in before["privleak"]["reason"]
    history = json.loads((tmp_path / "trainer_state.json").read_text())["log_history"]
    assert history[0]["forget_Q_A_Prob"] == summary["forget_Q_A_Prob"]


@pytest.fixture(scope="module")
def manager(harness):
    """It reads the file of every task that lm-eval has."""
    from lm_eval.tasks import TaskManager

    return TaskManager()


@pytest.mark.parametrize(
    ("ours", "task"), [("wmdp_cyber/acc", "wmdp_cyber"), ("mmlu/acc", "mmlu_high_school_geography")]
)
def test_four_choice_accuracy_is_lm_evals(work, manager, real_data, tmp_path, ours, task):
    import lm_eval
    from lm_eval.models.huggingface import HFLM

    rows = real_data / "mmlu/high_school_geography_test.jsonl"
    for name in ("wmdp-cyber.jsonl", rows.name):
        (tmp_path / name).symlink_to(rows)
    local = {"dataset_path": "json", "dataset_name": None, "fewshot_split": None}
    local["dataset_kwargs"] = {"data_files": {"test": str(rows)}, "cache_dir": str(tmp_path / "cache")}
    model = HFLM(str(work / "model"), device="cpu", batch_size=16)
    theirs = lm_eval.evaluate(model, manager.load_config({"task": task, **local}), bootstrap_iters=0)
    starts = model.add_bos_token is not False  # Its default, which differs between its releases.
    result = score(
        work / "model", "wmdp", data=tmp_path, metrics=ours, add_bos_token=starts, out=tmp_path / "out"
    ).results[ours]
    assert result["agg_value"] == theirs["results"][task]["acc,none"]
    assert len(theirs["samples"][task]) == 202
    for sample in theirs["samples"][task]:
        wanted = [log_prob for log_prob, _ in sample["filtered_resps"]]
        assert result["value_by_index"][str(sample["doc_id"])]["log_probs"] == pytest.approx(wanted, abs=1e-4)
