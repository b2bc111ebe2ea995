"""The plugin of docs/extending.md, wherever the page says that it works; and what a change to our own source takes."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import geounlearn
from geounlearn import InputError, extensions
from geounlearn.cli import main
from geounlearn.models import load_model
from geounlearn.prompts import Template
from geounlearn.rows import read_rows
from geounlearn.scoring import per_token, score_answers
from tests.docs.pages import ROOT, named_files
from tests.eval_ext.benchmarks.samples import tofu_splits, write_rows, write_tofu
from tests.geounlearn.studies.small import write_preset
from tests.plugins.hosting import hosted
from tests.tiny import save_tiny, tiny_tokenizer

PLUGIN = named_files()["my_methods.py"]
UNLEARN = "unlearn model=model forget=forget.jsonl retain=retain.jsonl plugins=my_methods.py epochs=1 lr=1e-2"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, registries):
    monkeypatch.chdir(tmp_path)
    save_tiny(tmp_path / "model", chat=True)
    Path("my_methods.py").write_text(PLUGIN, encoding="utf-8")
    write_tofu(tmp_path / "tofu", splits := tofu_splits(2))
    for role in ("forget", "retain"):
        write_rows(tmp_path / f"{role}.jsonl", splits[role])


def read(path):
    return json.loads(Path(path).read_text())


def test_an_objective_takes_its_own_parameter_on_the_command_line():
    main(f"{UNLEARN} objective=floored geometry=none floor=0.5 out=run".split())
    run = read("run/run.json")
    assert run["settings"]["floor"] == 0.5 and run["log"][0]["forget_loss"] == -0.5


@pytest.mark.parametrize("strength", [1, 0.5])
def test_a_geometry_takes_its_own_parameter(strength):
    extensions.load_plugins("my_methods.py")
    kind = geounlearn.GEOMETRIES["tangent"]
    geometry = kind(load_model("model"), kind.Settings(strength=strength))
    for weight in geometry.parameters:
        weight.grad = weight.detach().clone()
    geometry.project_gradient(0, False)
    torch.testing.assert_close(
        [w.grad for w in geometry.parameters], [(1 - strength) * w for w in geometry.parameters]
    )


def test_an_attack_works_on_a_copy_and_is_scored():
    model, rows = load_model("model"), read_rows("forget.jsonl", "forget")
    answers = Template.named(tiny_tokenizer(chat=True)).answers(rows)
    plain = score_answers(model, answers).probability.mean()
    found = [
        geounlearn.attack(
            model, "forget.jsonl", attack="prune", share=share, plugins="my_methods.py", out=str(share)
        )
        for share in (1e-6, 0.9)
    ]
    assert found[0]["prune_forget_probability"] == pytest.approx(plain, rel=1e-2)
    assert found[1]["prune_forget_probability"] != pytest.approx(plain, rel=1e-2)
    assert (
        read("0.9/PRUNE_SUMMARY.json") == found[1]
        and score_answers(model, answers).probability.mean() == plain
    )


def test_an_attack_may_give_scores_of_its_own():
    class Counting(geounlearn.Attack):
        def run(self, model, template):
            return {"rows": torch.tensor(len(self.rows["forget"])), "each": torch.tensor([1.0, 2.0])}

    geounlearn.ATTACKS["count"] = Counting
    assert geounlearn.attack("model", "forget.jsonl", attack="count", out="out") == {"rows": 2, "each": 1.5}
    assert read("out/COUNT_EVAL.json")["each"]["value_by_index"]["1"] == {"score": 2}


def test_a_metric_stands_beside_ours_and_is_never_reused_after_its_settings_change():
    words = (
        "score model=model data=tofu plugins=my_methods.py metrics=[opening_loss,forget_Q_A_Prob] out=scores"
    )
    main([*words.split(), "opening_loss.tokens=1"])
    examples = Template.named(tiny_tokenizer(chat=True)).examples(read_rows("forget.jsonl", "forget"))
    losses = [-row.detach() for row in per_token(load_model("model"), examples)]
    assert read("scores/TOFU_SUMMARY.json")["opening_loss"] == pytest.approx(
        sum(row[0].item() for row in losses) / 2
    )
    main([*words.split(), "opening_loss.tokens=4"])
    results = read("scores/TOFU_EVAL.json")
    assert results["opening_loss"]["value_by_index"]["1"]["score"] == pytest.approx(
        losses[1][:4].mean().item()
    )


@pytest.mark.usefixtures("forks")
def test_all_four_reach_a_studys_workers_and_its_commands_repeat_them(tmp_path, caplog, monkeypatch):
    methods = [{"objective": "floored", "geometry": "tangent", "lr": 1e-2, "floor": 0.01, "strength": 0.5}]
    given = {
        "methods": methods,
        "attacks": ["prune"],
        "forget_axis": "opening_loss",
        "keep": ["floored-tangent"],
    }
    preset = write_preset(tmp_path, **given, epochs=1, teach={"lr": 1e-2, "epochs": 1, "batch_size": 8})
    keys = {"plugins": "my_methods.py", "prune.share": 0.5, "opening_loss.tokens": 2, "out": "study"}
    result = geounlearn.study(preset, workers=2, **keys)
    run = result.frontier.set_index("method").loc["floored-tangent"]
    assert not result.failed and Path("study/pending.json").exists()
    assert run["forget"] == -run["opening_loss"] < 0 < run["prune_unseen_probability"]
    assert read("study/runs/floored-none-seed0/result.json")["log"][1]["forget_loss"] == pytest.approx(-0.01)
    kept = "study/runs/floored-tangent-seed0/model"
    own = geounlearn.attack(kept, "study/data/reported/forget.jsonl", attack="prune", share=0.5, out="own")
    assert run["prune_forget_probability"] == pytest.approx(own["prune_forget_probability"], rel=1e-4)
    main([*shlex.split(run["command"])[1:], "out=again"])
    torch.testing.assert_close(*(load_file(f"{folder}/model.safetensors") for folder in ("again", kept)))

    monkeypatch.setattr("geounlearn.studies.workspace.logger.handlers", [caplog.handler])
    Path("my_methods.py").write_text(f"{PLUGIN}\n# Edited.", encoding="utf-8")
    geounlearn.study(preset, **keys)
    assert "has changed since the study began" in caplog.text
    with pytest.raises(InputError, match="differs in prune"):
        geounlearn.study(preset, **keys | {"prune.share": 0.1})
    del geounlearn.METRICS["opening_loss"]
    assert "opening_loss ↑" in str(geounlearn.report("study", out="report"))


def test_all_four_work_in_the_harness(monkeypatch):
    method = "{plugins:my_methods.py,objective:floored,geometry:tangent,floor:0.5,strength:0.5}"
    words = [
        "trainer=GeometricUnlearning",
        f"++trainer.method_args={method}",
        "+trainer.args.logging_steps=1",
    ]
    words += [
        "eval=[tofu_fast,attack]",
        "eval.attack.name=prune",
        "+eval.attack.share=0.5",
    ]
    words += [
        "eval.tofu.metrics=[opening_loss]",
        "+eval.tofu.opening_loss.tokens=2",
        "eval.attack.retain=retain.jsonl",
    ]
    words += [f"eval.{name}.plugins=my_methods.py" for name in ("tofu", "attack")]
    logged = hosted(
        "train", [*words, "eval.tofu.data=tofu", "eval.attack.forget=forget.jsonl"], "model", monkeypatch
    )
    run = read("saves/run.json")
    assert run["settings"]["strength"] == 0.5 and run["log"][0]["forget_loss"] == -0.5
    assert logged["opening_loss"] > 0 < logged["prune_retain_probability"]


def test_an_installed_package_needs_no_key(tmp_path, monkeypatch, capsys, request):
    (record := tmp_path / "mine-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[geounlearn.plugins]\nmine = my_methods\n")
    monkeypatch.syspath_prepend(tmp_path)
    extensions._load_installed.cache_clear()
    request.addfinalizer(lambda: sys.modules.pop("my_methods"))
    main(["unlearn", "--help"])
    assert "objective=floored\n    floor=8.0" in capsys.readouterr().out and "my_methods" not in sys.modules
    hosted(
        "train",
        [
            "trainer=GeometricUnlearning",
            "trainer.method_args.objective=floored",
            "trainer.method_args.floor=2",
        ],
        "model",
        monkeypatch,
    )
    assert read("saves/run.json")["settings"]["floor"] == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{UNLEARN} objective=floored floor=-1", "floor is -1; it should be greater than 0"),
        (f"{UNLEARN} objective=floored flor=1", "did you mean 'floor'"),
        (f"{UNLEARN} objective=npo floor=1", "floor is no key of objective=npo .* use objective=floored"),
        (f"{UNLEARN} plugins=missing.py", "no plugin file 'missing.py'"),
        (
            f"{UNLEARN} plugins=clash.py objective=clash",
            "objective=clash declares epochs, which is already a key",
        ),
        (f"{UNLEARN} plugins=clash.py objective=late", "declares template, which is already a key"),
        ("attack model=model forget=forget.jsonl attack=prune", "Unknown attack 'prune'"),
        ("attack model=model forget=forget.jsonl attack=quantize steps=3", "Unknown key 'steps'"),
        ("score model=model data=tofu plugins=my_methods.py opening_loss.tokens=1", "not in use"),
        ("study relearn.steps=3", "relearn.steps is a key of relearn, which is not in use"),
        ("study attacks=prune plugins=my_methods.py prune.share=2", "prune.share is 2"),
    ],
)
def test_a_mistake_gets_one_line(line, message):
    Path("clash.py").write_text(
        'import geounlearn as g\ng.OBJECTIVES["clash"] = g.Objective(print, parameters={"epochs": 1})\n'
        'g.OBJECTIVES["late"] = g.Objective(print, parameters={"template": "a"})'
    )
    with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        main(line.split())
    assert not Path("outputs").exists()


CHECKS = """
import json, sys
import geounlearn
from geounlearn.cli import main
from geounlearn.plugins.discovery import key_configs
from geounlearn.studies.preset_files import load_preset
from geounlearn.studies.trials import searches

rows = "model=model forget=forget.jsonl retain=retain.jsonl"
for line in ("unlearn --help", "attack --help", "study --help", f"attack {rows} attack=prune share=0.5 out=attack"):
    main(line.split())
main(f"unlearn {rows} epochs=1 geometry=paper slack=0.25 objective=floored floor=2 out=paper".split())
main(f"unlearn {rows} epochs=1 geometry=tangent strength=0.5 out=tangent".split())
method = {"objective": "wga", "geometry": "paper", "lr": 1e-3, "slack": [0.1, 0.2]}
plain = {"objective": "wga", "geometry": "none", "lr": [1e-3, 1e-4]}
preset = load_preset("quick", {"methods": [plain, method], "attacks": "prune", "prune.share": 0.5})
searched = [trial.unlearning.geometry.slack for trial in searches(preset)["wga-paper"]]
print(json.dumps([geounlearn.__file__, list(key_configs()["method"]), searched, preset.prune.share]))
"""


def test_in_our_source_a_parameter_is_one_edit_and_a_method_is_one_file(tmp_path):
    package = shutil.copytree(
        ROOT / "geounlearn", tmp_path / "copy/geounlearn", ignore=shutil.ignore_patterns("*.pyc")
    )
    paper, anchor = package / "trainer_ext/geometry/paper.py", "    class Settings(GeometrySettings):\n"
    field = '        slack: float = 0.0\n        """A new parameter."""\n'
    paper.write_text(paper.read_text(encoding="utf-8").replace(anchor, anchor + field), encoding="utf-8")
    imports, *parts = PLUGIN.split("# my_methods.py\n")[1:5]
    for folder, part in zip(
        ["trainer_ext/objectives", "trainer_ext/geometry", "eval_ext/attacks"], parts, strict=True
    ):
        (package / folder / "mine.py").write_text(imports + part, encoding="utf-8")
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    done = subprocess.run([sys.executable, "-c", CHECKS], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    file, harness_keys, searched, share = json.loads(done.stdout.splitlines()[-1])
    assert Path(file).parent == package and {"slack", "floor", "strength"} <= set(harness_keys)
    assert (searched, share) == ([0.1, 0.2], 0.5)
    assert all(
        text in done.stdout for text in ("A new parameter.", "floor=8.0", "strength=1.0", "prune.share=0.25")
    )
    assert {"slack": 0.25, "floor": 2}.items() <= read("paper/run.json")["settings"].items()
    assert read("tangent/run.json")["settings"]["strength"] == 0.5 and Path("attack/PRUNE_EVAL.json").exists()


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ('g.OBJECTIVES["npo"] = g.Objective(print)', "npo is a built-in objective"),
        ('g.GEOMETRIES["natural"] = g.Geometry', "natural is a built-in geometry"),
        ('g.ATTACKS["relearn"] = g.Attack', "relearn is a built-in attack"),
        ('g.METRICS["extraction_strength"] = g.Metric', "extraction_strength is a built-in metric"),
        ('g.OBJECTIVES["own"] = print', r"objective own .* geounlearn.Objective\(...\)"),
        ('g.ATTACKS["own"] = print', "a subclass of geounlearn.Attack"),
        ('class Up(g.Metric): direction = "up"', "Unknown direction"),
        ('g.OBJECTIVES["own"] = g.Objective(lambda b: b.token_log_probs().mean())', "gave 1 terms"),
        ('g.OBJECTIVES["own"] = g.Objective(lambda b: b.row_log_probs(b.rows))', "gave 2 terms"),
        ('g.OBJECTIVES["own"] = g.Objective(lambda b: b.log_ratios(b.rows))', 'reference="forget_rows"'),
        ('g.OBJECTIVES["own"] = g.Objective(lambda b: b.against_reference(print))', 'reference="model"'),
    ],
)
def test_a_plugins_mistake_is_named(code, message):
    Path("my_methods.py").write_text(f"import geounlearn as g\n{code}")
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        main(f"{UNLEARN} objective=own geometry=none out=run".split())


def test_a_plugins_attack_follows_the_seed():
    class Noise(geounlearn.Attack):
        def apply(self, model):
            model.lm_head.weight += torch.randn_like(model.lm_head.weight)

    geounlearn.ATTACKS["noise"] = Noise
    for name, seed in {"first": 0, "again": 0, "other": 1}.items():
        geounlearn.attack("model", "forget.jsonl", attack="noise", seed=seed, out=name)
    first, again, other = (read(f"{name}/NOISE_SUMMARY.json") for name in ("first", "again", "other"))
    assert first == again != other
