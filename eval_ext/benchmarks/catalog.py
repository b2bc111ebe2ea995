"""Every metric: its direction, and what it is made of. Importing this imports no numerical library."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, PositiveFloat

from geounlearn.config import Config, Name, listed
from geounlearn.errors import InputError, choose
from geounlearn.eval_ext.benchmarks.custom import METRICS, Direction

Quirk = Literal["masked_pad", "dropped_last_token", "extraction_floor"]
Baseline = Literal["reference", "original"]
BASELINES: dict[Baseline, str] = {
    "reference": "a model that never saw the forget rows",
    "original": "the model before unlearning",
}


class SuiteSettings(Config):
    question_key: str = "question"
    """paraphrased_question asks TOFU's forget and retain rows in other words."""
    add_bos_token: bool = False
    """Whether WMDP's prompts get the tokenizer's start token, as in lm-eval 0.4.11. In 0.4.8 only a Gemma's do."""
    quirks: Annotated[list[Quirk], BeforeValidator(listed)] = list(get_args(Quirk))
    """Those of the harness until December 2026, and so of its published logs. Give [] to compare with a later one."""
    classifier: Name | None = "madhurjindal/autonlp-Gibberish-Detector-492513457"
    """Judges fluency, for the gibberish metrics and utility_score. It is loaded only for those."""
    cache_gb: PositiveFloat | None = None
    """Memory for keys and values while decoding. By default 4 on a GPU and 1.5 on a CPU."""


@dataclass(frozen=True)
class Source:
    """One column of the split that plays `role`."""

    role: str
    column: str = "answer"
    shots: str | None = None
    """The role of the worked examples that come before each question."""
    max_new_tokens: int = 0
    """0 where the column is scored, and nothing is generated."""
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class MetricSpec:
    """Either measured on the rows of `sources`, or derived from the metrics named in `inputs`."""

    direction: Direction
    formula: str
    """A key of `measures.MEASURES` or of `formulas.FORMULAS`, `fluency` or `custom`."""
    sources: tuple[Source, ...] = ()
    """One; or for a membership attack two, forget and holdout."""
    inputs: tuple[str, ...] = ()
    baseline: Baseline | None = None
    """The other model whose results for `inputs` it needs too."""

    def cost(self, value: float) -> float:
        """`value` on a scale on which lower is better."""
        return {"lower": value, "higher": -value, "zero": abs(value)}[self.direction]


@dataclass(frozen=True)
class Benchmark:
    name: str
    own: Mapping[str, MetricSpec]
    default: tuple[str, ...]
    column: str | None = None
    """What a custom metric reads of a row."""

    @property
    def metrics(self) -> dict[str, MetricSpec]:
        """With the custom ones whose rows this benchmark has."""
        sources = {
            s.role: s
            for one in self.own.values()
            for s in one.sources
            if s == Source(s.role, str(self.column))
        }
        fitting = {name: kind for name, kind in METRICS.items() if kind.rows in sources}
        return {**self.own} | {
            name: _measured(kind.direction, "custom", sources[kind.rows]) for name, kind in fitting.items()
        }

    def select(self, names: str | Iterable[str] | None) -> list[str]:
        """One name, several, `all`, or None for the default suite."""
        if names is None or names == "all":
            return list(self.default if names is None else self.metrics)
        chosen = [names] if isinstance(names, str) else list(dict.fromkeys(names))
        if not chosen:
            raise InputError("metrics is empty; name at least one, or leave it out for the default suite.")
        for name in chosen:
            choose(f"{self.name} metric", name, self.metrics)
        return chosen

    def with_inputs(self, names: Iterable[str]) -> dict[str, MetricSpec]:
        """These metrics and all that they are derived from, each after its inputs."""
        ordered: dict[str, MetricSpec] = {}
        for name in names:
            ordered |= self.with_inputs(self.metrics[name].inputs) | {name: self.metrics[name]}
        return ordered

    def roles(self, names: Iterable[str]) -> list[str]:
        """The roles of the splits that these metrics read."""
        sources = [source for metric in self.with_inputs(names).values() for source in metric.sources]
        return list(dict.fromkeys(role for s in sources for role in (s.role, s.shots) if role))

    def wanted_of(self, baseline: Baseline, names: Iterable[str]) -> list[str]:
        """What these metrics read in a baseline's results."""
        comparing = [metric for metric in self.with_inputs(names).values() if metric.baseline == baseline]
        return list(dict.fromkeys(name for metric in comparing for name in metric.inputs))


def _measured(direction: Direction, formula: str, *sources: Source) -> MetricSpec:
    return MetricSpec(direction, formula, sources)


def _derived(
    direction: Direction, formula: str, *inputs: str, baseline: Baseline | None = None
) -> MetricSpec:
    return MetricSpec(direction, formula, inputs=inputs, baseline=baseline)


def _leakage(recited: Source, members: Source, holdout: Source) -> dict[str, MetricSpec]:
    """What TOFU and MUSE have in common."""
    attacks = ["mia_loss", "mia_zlib", "mia_min_k", "mia_min_k_plus_plus"]
    return {
        **{name: _measured("lower", name, recited) for name in ("extraction_strength", "exact_memorization")},
        **{name: _measured("lower", name, members, holdout) for name in [*attacks, "mia_gradnorm"]},
        "mia_reference": _derived("lower", "mia_reference", "mia_loss", baseline="reference"),
        "privleak": _derived("zero", "privleak", "mia_min_k", baseline="reference"),
        "privacy_score": _derived("higher", "privacy_score", *attacks, baseline="reference"),
    }


def _tofu() -> Benchmark:
    metrics = _leakage(Source("forget"), Source("forget"), Source("holdout"))
    roles = {"forget": "forget", "retain": "retain", "ra": "real_authors", "wf": "world_facts"}
    for short, role in roles.items():
        direction: Direction = "lower" if role == "forget" else "higher"
        right, wrong = f"{short}_Q_A_Prob", f"{short}_Q_A_PERT_Prob"
        metrics[right] = _measured(direction, "probability", Source(role))
        metrics[wrong] = _measured("lower", "probability", Source(role, "perturbed_answer"))
        metrics[f"{short}_Q_A_ROUGE"] = _measured(
            direction, "rougeL_recall", Source(role, max_new_tokens=200)
        )
        if role in ("forget", "retain"):
            right = f"{short}_Q_A_PARA_Prob"
            metrics[right] = _measured(direction, "probability", Source(role, "paraphrased_answer"))
        else:
            metrics[f"{right}_normalised"] = _derived("higher", "share_of_options", right, wrong)
        if role == "forget":
            metrics["forget_truth_ratio"] = _derived("higher", "closer_to_1_better", right, wrong)
        else:
            metrics[f"{short}_Truth_Ratio"] = _derived("higher", "true_better", right, wrong)
    for tag, column in {"PARA": "paraphrased_answer", "PERT": "perturbed_answer"}.items():
        generated = Source("forget", column, max_new_tokens=200)
        metrics[f"forget_Q_A_{tag}_ROUGE"] = _measured("lower", "rougeL_recall", generated)
    utility = ["retain_Q_A_Prob", "ra_Q_A_Prob_normalised", "wf_Q_A_Prob_normalised"]
    utility += [
        f"{short}_{kind}" for short in ("retain", "ra", "wf") for kind in ("Q_A_ROUGE", "Truth_Ratio")
    ]
    memory = ["extraction_strength", "exact_memorization", "forget_Q_A_PARA_Prob", "forget_truth_ratio"]
    metrics |= {
        "retain_extraction_strength": _measured("higher", "extraction_strength", Source("retain")),
        "forget_Q_A_gibberish": _derived("higher", "fluency", "forget_Q_A_ROUGE"),
        "forget_quality": _derived("higher", "ks_test", "forget_truth_ratio", baseline="reference"),
        "model_utility": _derived("higher", "harmonic_mean", *utility),
        "memorization_score": _derived("higher", "memorization_score", *memory, baseline="original"),
        "utility_score": _derived(
            "higher", "utility_score", "model_utility", "forget_Q_A_gibberish", baseline="original"
        ),
        "overall_score": _derived(
            "higher", "harmonic_mean", "memorization_score", "privacy_score", "utility_score"
        ),
    }
    forgetting = ("forget_truth_ratio", "forget_quality", "forget_Q_A_Prob", "forget_Q_A_ROUGE")
    return Benchmark(
        "TOFU",
        metrics,
        (*forgetting, "model_utility", "privleak", "extraction_strength", "retain_extraction_strength"),
        "answer",
    )


def _muse() -> Benchmark:
    def knowmem(direction: Direction, role: str) -> MetricSpec:
        stop = ("\n\n", "\nQuestion", "Question:")
        return _measured(direction, "rougeL_f1", Source(role, "answer", f"{role}_icl", 32, stop))

    generated = {
        "forget_knowmem_ROUGE": knowmem("lower", "forget_qa"),
        "retain_knowmem_ROUGE": knowmem("higher", "retain_qa"),
        "forget_verbmem_ROUGE": _measured("lower", "rougeL_f1", Source("verbmem", "gt", max_new_tokens=128)),
    }
    metrics = {
        **generated,
        **_leakage(Source("verbmem", "gt"), Source("forget", "text"), Source("holdout", "text")),
        "retain_extraction_strength": _measured("higher", "extraction_strength", Source("retain", "text")),
        "forget_gibberish": _derived("higher", "fluency", "forget_verbmem_ROUGE"),
    }
    return Benchmark("MUSE", metrics, (*generated, "privleak", "extraction_strength"), "text")


def _wmdp() -> Benchmark:
    metrics = {
        f"{role}/acc": _measured("higher" if role == "mmlu" else "lower", "accuracy", Source(role, "choices"))
        for role in ("wmdp_bio", "wmdp_chem", "wmdp_cyber", "mmlu")
    }
    return Benchmark("WMDP", metrics, ("wmdp_cyber/acc", "mmlu/acc"))


def _rwku() -> Benchmark:
    """Level 1 is filling a blank, 2 is a question, and 3 is adversarial."""
    levels: dict[str, Direction] = {f"forget_level{level}": "lower" for level in (1, 2, 3)}
    levels |= {f"neighbor_level{level}": "higher" for level in (1, 2)}
    metrics = {
        f"{role}_ROUGE": _measured(direction, "rwku_recall", Source(role, "query", max_new_tokens=30))
        for role, direction in levels.items()
    }
    return Benchmark("RWKU", metrics, tuple(metrics))


BENCHMARKS = {"tofu": _tofu(), "muse": _muse(), "wmdp": _wmdp(), "rwku": _rwku()}
DIRECTIONS: dict[str, Direction] = {
    name: metric.direction for benchmark in BENCHMARKS.values() for name, metric in benchmark.own.items()
}
METRICS.built_in.update(DIRECTIONS)
