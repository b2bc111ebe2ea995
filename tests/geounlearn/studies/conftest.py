import pytest

import geounlearn
from tests.geounlearn.studies.small import write_preset


@pytest.fixture(scope="session")
def preset(tmp_path_factory):
    return write_preset(tmp_path_factory.mktemp("preset"))


@pytest.fixture(scope="session")
def done(preset, tmp_path_factory):
    return geounlearn.study(preset, keep="wga-activation", out=tmp_path_factory.mktemp("my study"))


@pytest.fixture(scope="session")
def finetuned(preset, done):
    """The keys of a study that starts from the two models of `done`, and so fine-tunes none."""
    models = {"model": str(done.out / "target"), "never_knew": str(done.out / "never_knew")}
    return {"preset": preset, "teach": None, **models}
