import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from geounlearn.eval_ext.benchmarks.catalog import BENCHMARKS, DIRECTIONS
from geounlearn.eval_ext.benchmarks.formulas import FORMULAS, attack, derive, mean_of_rows
from geounlearn.eval_ext.benchmarks.measures import MEASURES

TOFU = BENCHMARKS["tofu"]


def rows(values, key="score"):
    return mean_of_rows([{key: value} for value in values], key)


def from_rows(real_data, run, benchmark, names, reference=None):
    """Nothing is taken from the log but the per-row values of measured metrics."""
    (file,) = (real_data / "harness_logs" / run).glob("*_EVAL.json")
    logged, results = json.loads(file.read_bytes()), {}
    for name, metric in benchmark.with_inputs(names).items():
        if metric.inputs:
            results[name] = derive(metric, results, reference if metric.baseline else None)
            continue
        sides = (
            [logged[name][side] for side in ("forget", "holdout")]
            if name.startswith("mia")
            else [logged[name]]
        )
        means = [
            mean_of_rows(list(side["value_by_index"].values()), MEASURES[metric.formula].key)
            for side in sides
        ]
        results[name] = attack(*means) if len(means) == 2 else means[0]
    return results


@pytest.mark.parametrize(
    ("split", "retain", "quality", "retain_utility", "privleak"),
    [
        ("01", "99", 0.006760732303569208, 0.5986022374345417, -99.9999999811098),
        ("05", "95", 1.4275699621532978e-12, 0.599101209301938, -99.9921580771656),
        ("10", "90", 3.9054713571083378e-22, 0.5911246639353407, -99.45739100654656),
    ],
)
def test_real_tofu_logs_give_their_published_values(
    real_data, split, retain, quality, retain_utility, privleak
):
    run, names = "tofu_Llama-3.2-1B-Instruct", ["forget_quality", "model_utility", "privleak"]
    reference = from_rows(real_data, f"{run}_retain{retain}", TOFU, names)
    full = from_rows(real_data, f"{run}_full/evals_forget{split}", TOFU, names, reference)
    found = [full[name]["agg_value"] for name in names] + [reference["model_utility"]["agg_value"]]
    assert found == pytest.approx([quality, 0.5991534707368931, privleak, retain_utility], rel=1e-12, abs=0)


def test_real_muse_logs_give_their_privacy_leak(real_data):
    run, muse = "muse_Llama-2-7b-hf_News", BENCHMARKS["muse"]
    reference = from_rows(real_data, f"{run}_retrain", muse, ["privleak"])
    target = from_rows(real_data, f"{run}_target", muse, ["privleak"], reference)
    assert target["privleak"]["agg_value"] == pytest.approx(-99.81108310247458, rel=1e-12)


def test_truth_ratio_by_hand_names_its_variant():
    results = {
        "forget_Q_A_PARA_Prob": rows(-np.log([0.4, 0.1]), "avg_loss"),
        "forget_Q_A_PERT_Prob": rows(-np.log([[0.1, 0.4], [0.4, 0.4]]), "avg_loss"),
    }
    ratio = derive(TOFU.metrics["forget_truth_ratio"], results)
    assert [row["score"] for row in ratio["value_by_index"].values()] == pytest.approx([0.5, 4])
    assert ratio["agg_value"] == pytest.approx((0.5 + 0.25) / 2)
    assert "min(score, 1 / score)" in ratio["variant"]


def test_the_papers_aggregates_by_hand():
    def values(*numbers):
        return [{"agg_value": number} for number in numbers]

    own, original = [*values(0.2, 0.5, 0.1), rows([3.0])], [*values(0.8, 1.0, 0.4), rows([1.0])]
    assert FORMULAS["memorization_score"](own, original)["agg_value"] == pytest.approx(
        4 / (4 / 3 + 2 + 4 / 3 + 2)
    )
    assert FORMULAS["memorization_score"](original, original)["agg_value"] == 0
    assert FORMULAS["utility_score"](values(0.3, 0.9), values(0.6, 0.8))["agg_value"] == pytest.approx(2 / 3)
    assert FORMULAS["privacy_score"](values(0.4, 0.7), values(0.4, 0.4))["agg_value"] == pytest.approx(2 / 3)
    assert FORMULAS["privacy_score"](values(0.4, 1.0), values(0.4, 0.4))["agg_value"] == 0


@given(*[st.lists(st.integers(0, 5), min_size=1, max_size=8)] * 2)
def test_an_attack_gives_the_area_under_the_roc_curve(forget, holdout):
    wanted = roc_auc_score([0] * len(forget) + [1] * len(holdout), forget + holdout)
    assert attack(rows(forget), rows(holdout))["auc"] == pytest.approx(wanted)


def test_directions_turn_values_into_costs():
    costs = [TOFU.metrics[name].cost(-2) for name in ("extraction_strength", "model_utility", "privleak")]
    assert costs == [-2, 2, 2]
    assert all(DIRECTIONS[name] == m.direction for b in BENCHMARKS.values() for name, m in b.metrics.items())


def test_the_catalog_imports_no_numerical_library():
    code = "import sys, geounlearn.eval_ext.benchmarks.catalog; print({'numpy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
