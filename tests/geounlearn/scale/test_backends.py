"""Two CPU processes under each backend, beside one."""

import pytest

from tests.geounlearn.scale import comparing
from tests.geounlearn.scale.cases import CASES
from tests.trainer_ext.running import GEOMETRIES

backends = pytest.mark.parametrize("backend", comparing.BACKENDS)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return comparing.run_all(tmp_path_factory.mktemp("runs"), "cpu")


@backends
@pytest.mark.parametrize("name", CASES)
def test_the_backend_ran_and_divided_the_state(runs, backend, name):
    comparing.assert_backend_ran(runs, backend, name)


@backends
@pytest.mark.parametrize("name", comparing.FULL)
def test_two_processes_end_where_one_does(runs, backend, name):
    comparing.assert_as_one_process(runs, backend, name)


@pytest.mark.parametrize("geometry", GEOMETRIES[1:])
def test_a_geometry_that_did_nothing_would_not_pass(runs, geometry):
    assert comparing.distance(*(comparing.saved(runs / "one" / name) for name in ("none", geometry))) > 5e-4


@backends
@pytest.mark.parametrize("name", comparing.HALF)
def test_small_steps_survive_in_bf16(runs, backend, name):
    comparing.assert_small_steps_survive(runs, backend, name)


@backends
def test_natural_makes_the_same_change_in_bf16(runs, backend):
    comparing.assert_same_change_in_bf16(runs, backend, "bf16_natural")


@pytest.mark.parametrize("backend", ["one", *comparing.BACKENDS])
@pytest.mark.parametrize("name", comparing.RESUMED)
def test_a_resumed_run_ends_on_the_same_bits(runs, backend, name):
    comparing.assert_resumes(runs, backend, name)
