"""Some metrics of one benchmark, encoded once and then computed for any number of models."""

from collections.abc import Iterable, Mapping
from typing import Any

from transformers import PreTrainedModel

from geounlearn.data.tables import Table, read_table
from geounlearn.distributed.processes import Processes
from geounlearn.errors import InputError, choose
from geounlearn.eval_ext.benchmarks import passes
from geounlearn.eval_ext.benchmarks.baselines import check_result
from geounlearn.eval_ext.benchmarks.catalog import BENCHMARKS, Baseline, MetricSpec, SuiteSettings
from geounlearn.eval_ext.benchmarks.custom import METRICS, custom_settings
from geounlearn.eval_ext.benchmarks.decoding import GreedyDecoder, Prompt
from geounlearn.eval_ext.benchmarks.encoding import Encoder
from geounlearn.eval_ext.benchmarks.fluency import MAX_TOKENS, Fluency
from geounlearn.eval_ext.benchmarks.formulas import Result, Results, attack, derive, mean_of_rows, null
from geounlearn.eval_ext.benchmarks.measures import MEASURES, Observed, counted, prompt_of
from geounlearn.extensions import load_plugins, sections
from geounlearn.forward.kernels import fast_linear
from geounlearn.models import context_length, evaluating
from geounlearn.prompts import Example, Template

CACHE_GB = {"cpu": 1.5, "cuda": 4.0}


class Suite:
    """Call it with a model.

    Args:
        benchmark: tofu, muse, wmdp or rwku.
        splits: Role -> records, dictionaries or a file. Only the roles that `metrics` read are needed.
        metrics: Names from `catalog`, or `all`. By default the harness's default suite.
        processes: Those that share the rows. Each gets all the results.
        keys: Those of `SuiteSettings`, and under a custom metric's name its own.
    """

    def __init__(
        self,
        benchmark: str,
        splits: Mapping[str, Table],
        template: Template,
        metrics: str | Iterable[str] | None = None,
        *,
        processes: Processes | None = None,
        progress: bool = False,
        **keys: Any,
    ) -> None:
        load_plugins()
        self.settings = SuiteSettings.take(keys)
        self.benchmark = choose("benchmark", benchmark, BENCHMARKS)
        self.names = self.benchmark.select(metrics)
        self.metrics = self.benchmark.with_inputs(self.names)
        self.template, self.tokenizer = template, template.tokenizer
        self.processes, self.progress = processes or Processes(), progress
        own = sections(keys, custom_settings(self.names), METRICS)
        self.custom = {name: METRICS[name](settings, self.tokenizer) for name, settings in own.items()}
        roles = self.benchmark.roles(self.names)
        if missing := [role for role in roles if role not in splits]:
            raise InputError(
                f"These metrics read the split {missing[0]!r}; give it, or choose other metrics."
            )
        encoder = Encoder(template, {role: read_table(splits[role], role) for role in roles}, self.settings)
        sources = dict.fromkeys(source for metric in self.metrics.values() for source in metric.sources)
        self.items = {source: encoder.items(source) for source in sources}
        classifier = self.settings.classifier
        judged = classifier and any(metric.formula == "fluency" for metric in self.metrics.values())
        self._fluency = Fluency(str(classifier), MAX_TOKENS[self.benchmark.name]) if judged else None
        pad, end = self.tokenizer.pad_token_id, self.tokenizer.eos_token_id
        is_masked = benchmark in ("tofu", "muse") and "masked_pad" in self.settings.quirks
        self.hidden: int | None = (end if pad is None else pad) if is_masked else None

    def __call__(
        self,
        model: PreTrainedModel,
        reference: Results | None = None,
        original: Results | None = None,
        known: Results | None = None,
    ) -> dict[str, Result]:
        """The results of the metrics, and of those that they are derived from.

        `reference` and `original` are results of those models, from this call or from an `_EVAL.json`.
        `known` are results of this very model, which are not measured again.
        """
        baselines: dict[Baseline | None, Results | None] = {"reference": reference, "original": original}
        self.check_baseline("reference", reference)
        self.check_baseline("original", original)
        return self._compute(model, self.metrics, baselines, known or {})

    def baseline(self, model: PreTrainedModel, kind: Baseline = "reference") -> dict[str, Result]:
        """Only what the metrics read in the results of the reference or the original model."""
        return self._compute(
            model, self.benchmark.with_inputs(self.benchmark.wanted_of(kind, self.names)), {}, {}
        )

    def summary(self, results: Results) -> dict[str, float | None]:
        return {name: results[name]["agg_value"] for name in sorted(self.names)}

    def check_baseline(self, kind: Baseline, results: Results | None) -> None:
        """Refuse results that are malformed, or of a split of another size."""
        for name in self.benchmark.wanted_of(kind, self.names):
            if results is None or (result := results.get(name, {})).get("agg_value") is None:
                continue
            metric = self.metrics[name]
            sources = (
                self.metrics[metric.inputs[0]].sources if name == "forget_truth_ratio" else metric.sources
            )
            sides = ("forget", "holdout") if len(sources) == 2 else ("",)
            rows = {side: len(self.items[source]) for side, source in zip(sides, sources, strict=False)}
            has_scores = len(sources) == 2 or name == "forget_truth_ratio"
            check_result(result, rows, has_scores, f"The {kind}'s {name}")

    def check_fits(self, model: PreTrainedModel) -> None:
        limit, vocabulary = context_length(model), model.get_input_embeddings().num_embeddings
        for source, items in self.items.items():
            for item in items:
                length = max(len(item.prompt) + source.max_new_tokens, *(len(a.ids) for a in item.answers))
                if limit is not None and length - 1 > limit:
                    raise InputError(
                        f"{item.origin} needs {length} tokens with its answer and the model takes {limit}; "
                        "shorten the row, or use a model with a longer context."
                    )
                if max(max(answer.ids) for answer in item.answers) >= vocabulary:
                    raise InputError(
                        "The tokenizer has tokens that the model lacks; give the model's own tokenizer."
                    )

    def _compute(
        self,
        model: PreTrainedModel,
        metrics: Mapping[str, MetricSpec],
        baselines: Mapping[Baseline | None, Results | None],
        known: Results,
    ) -> dict[str, Result]:
        self.check_fits(model)
        measured = {name: metric for name, metric in metrics.items() if metric.sources and name not in known}
        custom = {name: self._custom(model, name) for name in measured if name in self.custom}
        results = {
            **known,
            **custom,
            **self._measure(model, {n: m for n, m in measured.items() if n not in custom}),
        }
        for name, metric in metrics.items():
            if metric.formula == "fluency":
                judge = self._fluency or (lambda _: null("It needs a classifier, and none was given."))
                results[name] = judge(results[metric.inputs[0]])
            elif metric.inputs:
                results[name] = derive(metric, results, baselines.get(metric.baseline))
        return {name: results[name] for name in sorted(metrics)}

    def _custom(self, model: PreTrainedModel, name: str) -> Result:
        examples = [
            item.answers[0] for item in self.processes.share(self.items[self.metrics[name].sources[0]])
        ]
        with evaluating(model), fast_linear(model):
            values = self.custom[name].measure(model, examples) if examples else []
        if len(values) != len(examples):
            raise InputError(
                f"The metric {name} gave {len(values)} values for {len(examples)} rows; give one a row."
            )
        return mean_of_rows(self.processes.join([{"score": float(value)} for value in values]), "score")

    def _observe(self, model: PreTrainedModel, metrics: Iterable[MetricSpec]) -> Observed:
        texts: dict[str, list[Example]] = {}
        drafts: dict[Prompt, tuple[int, ...]] = {}
        for metric in metrics:
            for source in metric.sources:
                for item in self.processes.share(self.items[source]):
                    if not source.max_new_tokens:
                        texts.setdefault(metric.formula, []).extend(item.answers)
                    elif (prompt := prompt_of(item, source)) not in drafts:
                        # After a prompt that ends inside a token, the answer's tokens are no likely draft.
                        ids, start = item.answers[0].ids, len(item.prompt)
                        drafts[prompt] = ids[start:] if ids[:start] == item.prompt else ()
        differentiated, quirks = texts.pop("mia_gradnorm", []), self.settings.quirks
        unended = [Example(t.ids, t.labelled[counted(t, self.tokenizer, quirks)]) for t in differentiated]
        cache_gb = self.settings.cache_gb or CACHE_GB.get(model.device.type, CACHE_GB["cpu"])
        decoder = GreedyDecoder(model, self.tokenizer, self.hidden, cache_gb * 2**30)
        with evaluating(model):
            all_texts = [text for group in texts.values() for text in group]
            with fast_linear(model):
                shown = self.progress and self.processes.is_first
                scored = passes.run(decoder, all_texts, drafts, "mia_min_k_plus_plus" in texts, shown)
            norms = dict(zip(differentiated, passes.gradient_norms(model, unended, self.hidden), strict=True))
        return Observed(self.tokenizer, quirks, scored, decoder.tokens, norms)

    def _measure(self, model: PreTrainedModel, metrics: Mapping[str, MetricSpec]) -> dict[str, Result]:
        if not metrics:
            return {}
        seen = self._observe(model, metrics.values())
        results = {}
        for name, metric in metrics.items():
            measure, sides = MEASURES[metric.formula], []
            for source in metric.sources:
                rows = [measure.row(seen, item, source) for item in self.processes.share(self.items[source])]
                sides.append(mean_of_rows(self.processes.join(rows), measure.key))
            results[name] = attack(*sides) if len(sides) == 2 else sides[0]
        return results
