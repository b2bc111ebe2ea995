"""The built wheel, outside the checkout, beside a minimal host and beside another Hydra program."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.geounlearn.studies.small import write_preset

ROOT = Path(__file__).resolve().parents[2]
MAPPED = ("configs", "eval_ext", "plugins", "trainer_ext")


def tracked(*paths):
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", *paths]
    listed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    return listed.stdout.splitlines()


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in tracked():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name, follow_symlinks=False)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=source, check=True)
    return next(source.glob("dist/*.whl"))


@pytest.fixture(scope="module")
def python(wheel, tmp_path_factory):
    """Runs Python with the wheel and the dependencies. `-S` hides the editable install of the checkout."""
    site = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, wheel], check=True)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), sysconfig.get_path("purelib")])}

    def run(*words, cwd):
        done = subprocess.run(
            [sys.executable, "-SB", *words], cwd=cwd, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done

    return run


def test_the_wheel_holds_every_tracked_file_under_two_names(wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    own = [name for name in tracked("geounlearn", "hydra_plugins") if not (ROOT / name).is_symlink()]
    assert names == {*own, *(f"geounlearn/{name}" for name in tracked(*MAPPED))}
    assert len([name for name in names if not name.startswith("geounlearn/")]) == 1


def sweep(python, folder, *words):
    python(Path(__file__).parent / "host/src/train.py", "--multirun", *words, cwd=folder)
    results = (folder / "results.jsonl").read_text().splitlines()
    return [tuple(json.loads(line).values()) for line in results]


def test_both_trainers_run_at_their_own_rate_under_every_experiment(python, tmp_path):
    ours = [f"geounlearn/{name}" for name in ("tofu", "muse_news", "muse_books", "wmdp")]
    experiments = ["unlearn/tofu/default", "unlearn/wmdp/default", *ours]
    results = sweep(
        python, tmp_path, f"experiment={','.join(experiments)}", "trainer=GeometricUnlearning,ActivationGU"
    )
    assert results[::2] == [(1e-5, "Paper", None)] * len(experiments)
    assert results[1::2] == [(1.0, "Natural", None)] * len(experiments)
    assert (tmp_path / "saves/checkpoint-2/evals/stamp").read_text() == "the template"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_in_a_new_environment_runs_a_study_and_is_found(source, wheel, tmp_path):
    """The environment borrows the dependencies, through a path entry that runs none of their `.pth` files."""
    venv.create(home := tmp_path / "new")
    python = home / "bin/python"
    (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def run(*words, cwd=tmp_path):
        done = subprocess.run(words, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    if source == "git":
        tree = wheel.parents[1]
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=", "commit", "-mtest"],
        ):
            run("git", *words, cwd=tree)
    given = wheel if source == "wheel" else f"git+{tree.as_uri()}"
    run(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", given)
    assert str(home) in run(python, "-c", "import geounlearn.trainer_ext as found; print(found.__file__)")
    run(
        home / "bin/geounlearn",
        "study",
        f"preset={write_preset(tmp_path, epochs=1)}",
        "teach.epochs=1",
        "out=study",
    )
    assert "wga-activation" in (tmp_path / "study/frontier.csv").read_text()
    host = Path(os.environ.get("OPEN_UNLEARNING_HOME", Path(__file__).parent / "host"))
    words = ["--config-name=unlearn.yaml", "trainer=ActivationGU", "--cfg=job", "--package=trainer"]
    assert "geometry: default" in run(python, "-B", host / "src/train.py", *words)


def test_a_typed_rate_wins_and_a_named_trainer_gets_its_own_defaults(python, tmp_path):
    words = ["experiment=unlearn/tofu/default", "trainer=ActivationGU", "trainer.args.learning_rate=7e-5"]
    results = sweep(python, tmp_path, *words, "trainer.method_args.trainer=null,Difference")
    assert results == [(7e-5, "Activation", None), (7e-5, "Activation", 3.0)]


def test_another_hydra_program_is_left_alone(python, tmp_path):
    (tmp_path / "config.yaml").write_text("eval: false\ntrainer: mine\n")
    (tmp_path / "app.py").write_text(
        "import sys, hydra\n"
        "@hydra.main(version_base=None, config_path='.', config_name='config')\n"
        "def main(config):\n"
        "    print(config.eval, config.trainer, [m for m in sys.modules if 'geounlearn' in m or m == 'torch'])\n"
        "main()\n"
    )
    done = python("app.py", "eval=true", "trainer=other", cwd=tmp_path)
    assert done.stdout == "True other ['hydra_plugins.geounlearn_searchpath']\n"
    assert "geounlearn" not in done.stderr


def test_help_imports_no_torch(python, tmp_path):
    done = python("-X", "importtime", "-m", "geounlearn", "unlearn", "--help", cwd=tmp_path)
    assert "Example:" in done.stdout
    assert " torch\n" not in done.stderr
