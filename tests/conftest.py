import compileall
import gc
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, settings

import geounlearn
from geounlearn.plugins.checkout import Checkout
from tests.forking import forked, serving
from tests.launching import ROOT

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_sessionstart():
    """Also where Python is told to write no bytecode: each process that a test starts would compile the package."""
    for name in ("geounlearn", "eval_ext", "plugins", "trainer_ext"):
        compileall.compile_dir(ROOT / name, quiet=2)


def pytest_runtest_setup():
    """Each trainer collects garbage, and going through the libraries' objects takes longer than its steps."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    """Or Triton reports what was frozen as leaked."""
    gc.unfreeze()


@pytest.fixture(scope="session")
def fork_server():
    with serving() as address:
        yield address


@pytest.fixture(scope="module")
def forks(fork_server):
    """From here to the module's end, Python processes start as `tests.forking` describes."""
    with forked(fork_server):
        yield


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """No test reads or fills the user's cache of covariances."""
    with pytest.MonkeyPatch.context() as changes:
        changes.setenv("GEOUNLEARN_CACHE", str(tmp_path_factory.mktemp("cache")))
        # Most tests make a few steps on a random model. tests/geounlearn/test_evidence.py has the default.
        changes.setenv("GEOUNLEARN_ON_MISS", "warn")
        yield


@pytest.fixture(scope="session")
def real_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data is not in ../shared/data")
    return folder


@pytest.fixture(scope="module")
def harness(request):
    if not os.environ.get("OPEN_UNLEARNING_HOME"):
        pytest.skip("OPEN_UNLEARNING_HOME is not set")
    request.getfixturevalue("forks")
    return Checkout.find()


@pytest.fixture
def registries(monkeypatch):
    """What a test's plugins add is gone afterwards."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    with ExitStack() as stack:
        for name in ("OBJECTIVES", "GEOMETRIES", "ATTACKS", "METRICS"):
            stack.enter_context(patch.dict(getattr(geounlearn, name)))
        yield
