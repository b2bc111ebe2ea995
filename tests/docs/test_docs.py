"""Every command and Python example of the README and the docs, with a tiny model and a few rows put in."""

import argparse
import os
import re
import runpy
import shutil
import subprocess
import sys
from importlib.metadata import metadata
from pathlib import Path

import pytest

import geounlearn
from geounlearn.cli import COMMANDS, main, parse, resolve
from geounlearn.commands.methods import METHODS
from geounlearn.plugins.checkout import CPU_OVERRIDES, model_overrides
from tests.docs.pages import PAGES, RELEASED, ROOT, blocks, commands
from tests.docs.small import FORGET, MODEL, RETAIN, lay_out, shrunk
from tests.eval_ext.benchmarks.samples import tofu_splits
from tests.plugins.hosting import hosted
from tests.tiny import tiny_model, tiny_tokenizer
from tests.trainer_ext.running import pairs

SHELL = commands()
HOST = ROOT / "tests/plugins/host"
pytestmark = pytest.mark.usefixtures("registries")


@pytest.fixture(scope="module")
def laid_out(tmp_path_factory):
    lay_out(folder := tmp_path_factory.mktemp("small"))
    return folder


@pytest.fixture
def cwd(laid_out, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(laid_out, tmp_path / "cwd", symlinks=True))
    return Path.cwd()


def run_ours(words):
    if "--help" in words:
        return main(words)
    _, command, rest = resolve(words)
    keys = parse(command, rest)
    if "harness" in keys:  # tests/plugins runs such a study to its end, which takes a minute.
        keys |= {"harness": os.environ.get("OPEN_UNLEARNING_HOME", HOST), "dry_run": True}
    result = shrunk(command)(**keys)
    assert not getattr(result, "failed", None)
    assert "out" not in keys or not hasattr(result, "out") or any(Path(keys["out"]).iterdir())


def lighter(words):
    """A short audit, and no tagger."""
    more = {"anonact": ["eval.anonact.samples=2", "eval.anonact.max_new_tokens=2"]}
    more["WhoIsHarryPotter"] = ["trainer.method_args.anchors=anchors.csv"]
    return [word for name in more if name in " ".join(words) for word in more[name]]


def run_the_harness(script, words, home, cwd):
    words = [*words, *lighter(words), *model_overrides(cwd / MODEL), *CPU_OVERRIDES[script.stem]]
    if script.stem == "train":
        words += ["++trainer.args.max_steps=1", "trainer.args.eval_on_start=false"]
        evaluates = any(word.startswith("eval=") for word in words)
        words += ["trainer.args.eval_strategy=no", f"trainer.args.do_eval={evaluates}"]
    if any("RMU" in word for word in words):
        words += ["++trainer.method_args.module_regex=model.layers.1"]
    environment = os.environ | {"HF_DATASETS_CACHE": str(cwd / "datasets-cache")}
    subprocess.run([sys.executable, "-B", home / script, *words], cwd=cwd, env=environment, check=True)
    assert list(cwd.glob("saves/**/*.json"))


def parse_only(module, words, monkeypatch):
    """A benchmark's arguments. Its run takes minutes."""

    def stop(parser, *_):
        assert not parser.parse_known_args(words)[1]
        raise StopIteration

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", stop)
    monkeypatch.delitem(sys.modules, module, raising=False)
    with pytest.raises(StopIteration):
        runpy.run_module(module, run_name="__main__")


@pytest.mark.parametrize("name", SHELL, ids=lambda name: name[:90])
def test_a_documented_command_runs(name, cwd, request, monkeypatch):
    """What a launcher such as torchrun starts runs as one process."""
    words = list(SHELL[name])
    while re.match(r"[A-Z_]+=", words[0]):
        variable, _, value = words.pop(0).partition("=")
        if variable.startswith("GEOUNLEARN_"):
            monkeypatch.setenv(variable, value)
    if words[:2] == ["pip", "install"]:  # tests/plugins/test_installed.py installs it.
        assert re.fullmatch(r"\.(\[[\w,]+\])?", words[2])
        assert set(re.findall(r"\w+", words[2])) <= set(metadata("geounlearn").get_all("Provides-Extra"))
        return
    if words[:2] == ["bash", "scripts/test.sh"] or words[:3] == ["python", "-m", "pytest"]:
        paths = [word for word in words if word.startswith(("scripts/", "tests/"))]
        assert paths and all((ROOT / path).exists() for path in paths)
        return
    for index, word in enumerate(words):
        rest = words[index + 1 :]
        if word in ("geounlearn", "scripts/gu_eval.sh"):
            return run_ours(rest if word == "geounlearn" else ["study", *rest])
        if word in ("src/train.py", "src/eval.py"):
            if os.environ.get("OPEN_UNLEARNING_HOME"):
                return run_the_harness(Path(word), rest, request.getfixturevalue("harness").home, cwd)
            hosted(Path(word).stem, [*rest, *lighter(rest)], MODEL, monkeypatch)
            assert list(cwd.glob("saves/**/*.json"))
            return
        if word.startswith("benchmarks."):
            return parse_only(word, rest, monkeypatch)
    pytest.fail(f"This test does not know how to run {words}.")


def run_python(page, monkeypatch):
    """A page's examples run in order, among the names that the docs take as given."""
    names = {"model": tiny_model(num_hidden_layers=4), "tokenizer": tiny_tokenizer(), "items": pairs()}
    names |= {"rows": FORGET, "retain": RETAIN, "models": [names["model"]]}
    names |= dict.fromkeys(["retrained", "retain_model"], tiny_model(seed=1, num_hidden_layers=4))
    names |= {f"{role}_rows": split for role, split in tofu_splits(2).items()}
    for name, command in (COMMANDS | METHODS).items():
        monkeypatch.setattr(geounlearn, name, shrunk(command))
    if page.name == "tutorial.md":  # Its shell commands write these.
        for folder in ("finetuned", "unlearned"):
            shutil.copytree(MODEL, folder)
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), names)
    return names


@pytest.mark.parametrize(
    "page", [page for page in [*PAGES, RELEASED] if blocks(page, "python")], ids=lambda page: page.name
)
def test_a_pages_python_runs(page, cwd, monkeypatch):
    run_python(page, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        assert (target := page.parent / file if file else page).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
