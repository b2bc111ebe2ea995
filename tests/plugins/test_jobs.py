"""The configs and command lines that we write for the harness."""

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from geounlearn import InputError
from geounlearn.plugins.checkout import Checkout, quoted
from geounlearn.plugins.jobs import trainer_config
from geounlearn.plugins.survey import check_arguments, survey
from geounlearn.training.settings import Schedule
from tests.plugins.hosting import HOST


def test_a_stock_trainer_without_a_rate_keeps_the_harnesss():
    def args(geometry, rate):
        return trainer_config({"objective": "wga", "geometry": geometry}, Schedule(lr=rate), {})[1]["args"]

    assert "learning_rate" not in args("none", None)
    assert args("none", 3e-5)["learning_rate"] == 3e-5
    assert args("paper", None)["learning_rate"] is None


def test_a_stock_trainer_has_our_objectives_defaults_whatever_the_harnesss_are():
    _, config = trainer_config({"objective": "satimp", "geometry": "none", "beta2": 2}, Schedule(), {})
    assert config["method_args"] == {"beta1": 5, "beta2": 2, "gamma": 0.1, "alpha": 1}


@pytest.mark.parametrize("text", ["it's, a=b", "ends in \\", "a\\'b"])
def test_hydra_reads_quoted_text_back(text):
    assert OverridesParser.create().parse_override(f"key={quoted(text)}").value() == text


@pytest.mark.usefixtures("forks")
def test_a_forks_trainer_is_found_checked_and_run_as_it_is_or_under_a_geometry():
    theirs = survey(Checkout.find(HOST), ["Difference"])["trainers"]["Difference"]
    assert theirs["keys"] == ["weight"]
    with pytest.raises(InputError, match="Unknown key of Difference 'wieght' .did you mean 'weight'"):
        check_arguments("Difference", theirs, {"wieght": 2})
    with pytest.raises(InputError, match="has no default for weight"):
        check_arguments("Difference", theirs | {"required": ["weight"]}, {})
    with pytest.raises(InputError, match=r"write \[\[2]]"):
        check_arguments("Difference", theirs | {"lists": ["weight"]}, {"weight": 2})
    method = {"trainer": "Difference", "geometry": "none"}
    name, plain = trainer_config(method | {"weight": 2}, Schedule(), {}, theirs)
    assert (name, plain["handler"], plain["method_args"]) == ("Difference", "Difference", {"weight": 2})
    name, wrapped = trainer_config(method | {"geometry": "step"}, Schedule(), {}, theirs)
    assert (name, wrapped["method_args"]) == (
        "GeometricUnlearning",
        method | {"geometry": "step", "weight": 3.0},
    )
