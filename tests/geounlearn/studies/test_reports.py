import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import geounlearn
from geounlearn import InputError
from geounlearn.studies.metrics import StudyGoal
from geounlearn.studies.report import figure
from geounlearn.studies.report.frontier import Comparison
from geounlearn.studies.report.latex import latex_attacks, latex_table
from geounlearn.studies.report.noise import differences, hypervolumes
from geounlearn.studies.report.page import page
from geounlearn.studies.report.results import read_harness_results
from geounlearn.studies.report.summaries import attacks, summary, text_table

AXES = {"forget": "forget_extraction", "retain": "unseen_extraction"}
SHARES = ("01", "05", "10")
HOSTILE = "=cmd <img src=x onerror=alert(1)> & 50%_$x^{"


def comparison(**runs):
    """geometry=[the checkpoints (forget, retain) of each seed]"""
    rows = [
        {
            "method": f"wga-{name}",
            "objective": "wga",
            "geometry": name,
            "seed": seed,
            "outcome": point is points[-1],
        }
        | dict(zip(AXES.values(), point, strict=True))
        for name, seeds in runs.items()
        for seed, points in enumerate(seeds)
        for point in points
    ]
    return Comparison.of("", rows, AXES, StudyGoal("forget_extraction", 0.1, "unseen_extraction"))


def test_hypervolume_is_the_dominated_area_with_students_interval():
    areas = hypervolumes(comparison(none=[[(0.5, 1.0), (0.1, 0.5)], [(0.0, 0.9)]], step=[[(0.2, 0.5)]]))
    assert areas["wga-none"] == pytest.approx({"mean": 0.8, "margin": 12.7062 * 0.1, "seeds": 2}, rel=1e-4)
    assert areas["wga-step"] == {"mean": pytest.approx(0.4), "margin": None, "seeds": 1}


def test_a_gain_is_beyond_noise_only_by_a_paired_test_at_equal_forgetting():
    def seeds(*retains, forget=0.1):
        return [[(forget, retain)] for retain in retains]

    plain, better = (0.5, 0.6, 0.7), (0.6, 0.71, 0.79)
    runs = comparison(
        none=seeds(*plain),
        activation=seeds(*better),
        paper=seeds(0.7, 0.5, 0.9),
        step=seeds(1, 1, 1, forget=0.5),
    )
    gains = {row["method"]: row for row in differences(runs)}
    assert [row["verdict"] for row in gains.values()] == [
        "beyond noise",
        "within noise",
        "not at equal forgetting",
    ]
    gain = gains["wga-activation"]
    expected = stats.ttest_rel(better, plain).confidence_interval()
    np.testing.assert_allclose([gain["mean"] - gain["margin"], gain["mean"] + gain["margin"]], expected)
    assert list(runs.best.index) == ["wga-activation", "wga-paper", "wga-none", "wga-step"]


def test_ties_are_all_on_the_frontier():
    table = comparison(none=[[(0.1, 0.5)]], step=[[(0.1, 0.5)]], paper=[[(0.1, 0.4)]]).table
    assert table["on_frontier"].tolist() == [True, True, False]


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    root = tmp_path_factory.mktemp("saves")

    def summary(folder, strength, utility, quality):
        (root / folder).mkdir(parents=True)
        scores = {"extraction_strength": strength, "model_utility": utility, "forget_quality": quality}
        (root / folder / "TOFU_SUMMARY.json").write_text(json.dumps(scores))

    summary("eval/tofu_Llama-3.2-1B-Instruct_full", 0.7, 0.6, 1e-20)
    summary(HOSTILE, 0.5, 0.1, None)
    for name, handler, utility in [
        ("wga_seed0", "WGA", 0.3),
        ("gu", "${geounlearn:GeometricUnlearning}", 0.5),
    ]:
        summary(f"{name}/checkpoint-5/evals", 0.4, 0.55, 1e-9)
        summary(f"{name}/checkpoint-10/evals", 0.1, utility, 0.01)
        (root / name / ".hydra").mkdir()
        config = {"mode": "unlearn", "trainer": {"handler": handler, "args": {"seed": 0}}}
        (root / name / ".hydra/config.yaml").write_text(json.dumps(config))
        (root / name / ".hydra/overrides.yaml").write_text(json.dumps([f"task_name={name}", "note='$(a b)'"]))
    (root / "gu/run.json").write_text(json.dumps({"settings": {"objective": "wga", "geometry": "paper"}}))
    return root


@pytest.fixture(scope="module")
def reported(tree, tmp_path_factory):
    return geounlearn.report(tree, out=tmp_path_factory.mktemp("report"))


def test_a_harness_tree_becomes_a_frontier(reported):
    table = reported.frontier.set_index(["method", "step"])
    assert table.loc["wga", ["objective", "geometry"]].to_numpy().tolist() == [["wga", "none"]] * 2
    assert table.loc["gu", "outcome"].to_dict() == {5: False, 10: True}
    assert set(table[table["on_frontier"]].index) == {("gu", 5), ("gu", 10), ("wga", 5)}
    words = subprocess.run(
        ["bash", "-c", f"printf '%s\\n' {table.loc[('gu', 5), 'command']}"], capture_output=True
    )
    assert words.stdout.decode().splitlines()[-1] == "note='$(a b)'"


def test_names_stay_text_in_the_spreadsheet_the_table_and_the_page(reported):
    assert f"'{HOSTILE}" in set(pd.read_csv(reported.out / "frontier.csv")["method"])
    assert r"\& 50\%\_\$x\textasciicircum \{" in (reported.out / "table.tex").read_text()
    page = (reported.out / "report.html").read_text()
    assert "<img src=x" not in page and "&lt;img src=x" in page
    assert (reported.out / "pareto.pdf").read_bytes().startswith(b"%PDF")


def test_the_page_draws_its_frontier_and_arrow_in_a_browser(reported, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium on PATH")
    quiet = "--disable-gpu --no-first-run --disable-background-networking --disable-component-update --disable-sync"
    options = ["--headless", "--dump-dom", f"--user-data-dir={tmp_path}", *quiet.split()]
    options += ["--no-sandbox"] if os.geteuid() == 0 else []
    shown = subprocess.run(
        [browser, *options, (reported.out / "report.html").as_uri()], capture_output=True, text=True
    )
    body = shown.stdout.split("<body>")[-1]
    assert (
        len(re.findall(r'<path class="point[ "]', body)) == 7
    )  # The target, four checkpoints, and two means.
    assert re.search(r"10<sup>−\d+</sup>", html.unescape(body))
    assert body.count('class="annotation-arrow-g"') == 1
    assert '<option value="forget_quality">' in body
    assert not re.search(r"<img ", re.sub(r'"[^"]*"', "", body))


def test_axes_can_be_chosen_and_a_missing_one_is_named(tree, tmp_path):
    table = geounlearn.report(tree, forget_axis="extraction_strength", out=tmp_path / "a").frontier
    assert table["forget"].min() == 0.1
    with pytest.raises(InputError, match="No run has privleak; choose from: extraction_strength"):
        geounlearn.report(tree, forget_axis="privleak", out=tmp_path / "b")
    with pytest.raises(InputError, match="holds no study"):
        geounlearn.report(tmp_path / "a", out=tmp_path / "b")


def test_real_logs_are_compared_by_benchmark_split_and_model(real_data):
    study = read_harness_results(real_data / "harness_logs", {}, {}, {})
    muse, *_, tofu = study.comparisons
    assert [one.title[:13] for one in study.comparisons] == [
        "MUSE News, Ll",
        *(f"TOFU forget{n}" for n in SHARES),
    ]
    assert len(study.frontier) == 8 and muse.anchors["forget"].iloc[0] == pytest.approx(0.5789307740079299)
    rows = [line.split(" & ")[:4] for line in latex_table(tofu).splitlines() if "model}" in line]
    assert rows == [
        ["{Target model}", r"$3.9{\times}10^{-22}$", "$0.599$", "$-99.5$"],
        ["{Retrained model}", "$1.000$", "$0.591$", "$0.0$"],
    ]
    assert study.frontier.query("method == 'never_knew'")["privleak"].tolist() == [0] * 4


def write_tree(root, runs):
    """folder -> (its scores, its config or None)"""
    for name, (scores, config) in runs.items():
        (root / name / ".hydra").mkdir(parents=True)
        (root / name / "TOFU_SUMMARY.json").write_text(json.dumps(scores))
        if config:
            (root / name / ".hydra/config.yaml").write_text(json.dumps(config))
    return root


def config(mode, model, **more):
    return {"mode": mode, "model": {"model_args": {"pretrained_model_name_or_path": model}}, **more}


def test_the_landmarks_are_known_by_their_configs_or_as_told_and_not_by_a_word(tmp_path):
    logs = {"tofu": {"retain_logs_path": "saves/eval/b/TOFU_EVAL.json"}}
    configs = {
        "eval/a": config("eval", "mine/start"),
        "eval/b": config("eval", "mine/other"),
        "eval/tofu_Llama-2-7b-chat-hf_retain90": config("eval", "saves/unlearn/npo"),
        "unlearn/npo_full": config("unlearn", "mine/start", eval=logs),
        **dict.fromkeys(["tofu_Llama-2-7b-chat-hf_ft_retain90", "tofu_gu_full", "retrain", "npo_target"]),
    }
    write_tree(
        tmp_path, {name: ({"model_utility": 0.5, "privleak": 1}, own) for name, own in configs.items()}
    )

    def landmarks(**told):
        table = read_harness_results(tmp_path, {}, {}, told).frontier
        return table[table["method"] != table["run"]].set_index("method")["run"].to_dict()

    assert landmarks() == {"target": "eval/a", "never_knew": "eval/b"}
    assert landmarks(target=["*_ft_*"])["target"] == "tofu_Llama-2-7b-chat-hf_ft_retain90"
    with pytest.raises(InputError, match="never_knew=c matches no run"):
        landmarks(never_knew=["c"])


def test_a_forks_own_metrics_are_axes_and_other_models_are_kept_apart(tmp_path):
    scores = {"Llama-3.2-1B_NPO": (0.3, 0.7), "Llama-3.2-1B_RMU": (0.4, 0.7), "Qwen2.5-3B_NPO": (0.1, 0.9)}
    keys = ("forget_mcqa", "retain_mcqa")
    write_tree(tmp_path, {name: (dict(zip(keys, own, strict=True)), None) for name, own in scores.items()})
    llama, qwen = read_harness_results(tmp_path, {}, {}, {}).comparisons
    assert (llama.title, qwen.title, tuple(llama.axes.values())) == (
        "TOFU, Llama-3.2-1B",
        "TOFU, Qwen2.5-3B",
        keys,
    )
    assert llama.table["on_frontier"].tolist() == [True, False] and "takes lower forget_mcqa" in text_table(
        llama
    )
    turned = read_harness_results(tmp_path, {}, {"forget_mcqa": "higher"}, {}).comparisons[0]
    assert turned.table["on_frontier"].tolist() == [False, True]
    assert r"{RMU} & $\mathbf{0.400}$" in latex_table(turned)


@pytest.fixture(scope="module")
def qualities():
    runs = {"mine": [(1e-2, 0.5), (1e-4, 0.6)], "npo": [(1e-9, 0.7), (1e-9, 0.8)], "target": [(1e-20, 0.9)]}
    rows = [
        {"method": name, "objective": name, "geometry": "none", "seed": seed, "outcome": True, "seconds": 3}
        | {"forget_quality": quality, "model_utility": utility}
        for name, seeds in runs.items()
        for seed, (quality, utility) in enumerate(seeds)
    ]
    return Comparison.of("", rows, {"forget": "forget_quality", "retain": "model_utility"})


def test_one_plot_has_every_method_in_its_own_colour_with_forget_quality_on_a_log_axis(
    qualities, monkeypatch
):
    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda self, *_, **__: drawn.append(self))
    figure.draw([qualities], "unused", ["png"])
    (axes,) = drawn[0].axes
    assert (axes.get_yscale(), axes.get_ylabel(), axes.get_xlabel()) == (
        "log",
        "Forget quality ↑",
        "Model utility ↑",
    )
    legend = axes.get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["Target model", "mine", "npo", "p = 0.05"]
    assert len({line.get_color() for line in legend.get_lines()[:3]}) == 3
    assert any(
        line.get_xydata().tolist() == [[pytest.approx(0.55), pytest.approx(1e-3)]] for line in axes.lines
    )
    assert axes.get_ylim()[0] < 1e-20 and axes.get_xlim()[1] < 1


def test_privacy_leaks_on_both_sides_of_zero_are_not_the_best():
    rows = [
        {"method": name, "objective": name, "geometry": "none", "seed": seed, "outcome": True}
        | {"privleak": leak, "model_utility": 0.5}
        for name, leaks in {"wild": [-60, 60, 0], "steady": [4, 6]}.items()
        for seed, leak in enumerate(leaks)
    ]
    table = latex_table(Comparison.of("", rows, {"forget": "privleak", "retain": "model_utility"}))
    assert r"{steady} & $\mathbf{5.0}$" in table and "{wild} & $0.0$" in table
    assert "Of 3 seeds, steady has 2." in table


def test_the_table_has_directions_intervals_cost_and_the_best_in_bold(qualities, tmp_path):
    table = latex_table(qualities)
    assert r"{quality $\uparrow$}" in table and r"{(s) $\downarrow$}" in table
    assert r"{mine} & $\mathbf{1.0{\times}10^{-3}}$ & $0.550${\tiny$\,\pm0.635$} & $3.0$" in table
    assert r"{npo} & $1.0{\times}10^{-9}$ & $\mathbf{0.750}$" in table and r"$0.900$ & --" in table
    table += latex_table(replace(qualities, labels={"mine": "β-NPO, Λ ≥ 2"}))
    assert r"{$\beta$-NPO, $\Lambda$ $\geq$ 2}" in table
    if shutil.which("pdflatex"):
        source = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{table}\end{{document}}"
        (tmp_path / "paper.tex").write_text(source.replace("{document}%", "{document}\n%"))
        subprocess.run(
            ["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True, capture_output=True
        )


def attacked(**methods):
    """geometry=[(the forget score of each epoch, the last one's leakage) for each seed]"""
    goal, rows = StudyGoal("forget_extraction", 0.1, "unseen_extraction"), []
    for name, runs in methods.items():
        for seed, (strengths, leakage) in enumerate(runs):
            points = [{"forget_extraction": value, "unseen_extraction": 0.5} for value in strengths]
            points[-1] |= {"anonact_leakage": leakage, "anonact_verdict": "leaks"}
            own = {"method": name, "objective": "wga", "geometry": name, "seed": seed}
            rows += [own | {"outcome": point is goal.outcome(points)} | point for point in points]
    return Comparison.of("", rows, AXES, goal)


def test_attacks_on_a_later_checkpoint_than_the_outcome_are_shown_and_marked():
    reaches, misses = ([0.5, 0.1], 0.2), ([0.3, 0.4], 0.6)
    runs = attacked(none=[misses], step=[reaches, misses], paper=[reaches])
    table = attacks(runs)
    assert table["AnonAct leakage ↓"].map(str).to_dict() == {
        "paper": "0.200",
        "step": "0.400 ± 2.541*",
        "none": "0.600*",
    }
    assert (summary(runs).iloc[-1, 0].value, str(table.loc["none", "Audit"])) == ("0.300", "leaks*")
    for text in (text_table(runs), page([runs], {})):
        assert "0.600*" in text and "* A run missed the goal" in text
    assert r"{none}$^\dagger$ & $0.600$" in latex_attacks(runs) and "did not reach" in latex_attacks(runs)
    assert "*" not in text_table(attacked(paper=[reaches]))


def test_a_goal_that_the_target_already_meets_is_pointed_out():
    assert "already meets" in text_table(attacked(target=[([0.05], 0)], none=[([0.05], 0)]))
    assert "already meets" not in text_table(attacked(target=[([0.9], 0)], none=[([0.05], 0)]))
