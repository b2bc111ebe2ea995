"""The result files of one folder, and which of their results may be used again.

`<NAME>_FINGERPRINTS.json` holds one hash per measured metric, of all that its result depends on and of the
result itself. So neither another model's results nor a file that another program rewrote can pass.
"""

import logging
from dataclasses import astuple
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import get_args

from transformers import PreTrainedModel

from geounlearn.eval_ext.benchmarks.catalog import Quirk
from geounlearn.eval_ext.benchmarks.formulas import Result, Results
from geounlearn.eval_ext.benchmarks.suite import Suite
from geounlearn.eval_ext.privacy import storable
from geounlearn.models import fingerprint
from geounlearn.storage.files import FORMAT, read_json, store, write_json
from geounlearn.storage.identity import architecture, json_digest

logger = logging.getLogger(__name__)


def _model_hash(model: PreTrainedModel) -> str:
    return json_digest(
        fingerprint(model),
        repr(architecture(model)),
        model.generation_config.to_dict(),
        model.config._attn_implementation,
        model.device.type,
        [version(name) for name in ("geounlearn", "torch", "transformers")],
    )


def _input_hashes(suite: Suite, model: PreTrainedModel) -> dict[str, str]:
    """The token ids stand for the data, the template and the tokenizer's encoding."""
    tokenizer, mended = suite.tokenizer, sorted({*get_args(Quirk)} - {*suite.settings.quirks})
    shared = json_digest(
        _model_hash(model), suite.hidden, tokenizer.get_vocab(), tokenizer.all_special_ids, *mended
    )
    rows = {
        source: json_digest(
            astuple(source), [(i.prompt, [a.ids for a in i.answers], i.correct) for i in items]
        )
        for source, items in suite.items.items()
    }
    return {
        name: json_digest(shared, metric.formula, [rows[source] for source in metric.sources])
        for name, metric in suite.metrics.items()
        if metric.sources and name not in suite.custom  # A plugin's code may have changed.
    }


def _is_null(result: object) -> bool:
    return isinstance(result, dict) and set(result) == {"agg_value", "reason"}


def _set_aside(paths: list[Path]) -> None:
    for number in count(1):
        moves = {path: path.with_name(f"{path.name}.{number}") for path in paths if path.exists()}
        if not any(target.exists() for target in moves.values()):
            break
    for path, target in moves.items():
        path.rename(target)
    logger.info("%s held other results, which are now in %s", paths[0], moves[paths[0]].name)


def score_into(
    folder: Path,
    suite: Suite,
    model: PreTrainedModel,
    reference: Results | None = None,
    original: Results | None = None,
    overwrite: bool = False,
) -> dict[str, Result]:
    """Compute what `folder` does not hold already, and write the files. Other results are set aside.

    With `overwrite`, nothing is reused and nothing is kept. In a model's folder no text is written.
    """
    paths = [folder / f"{suite.benchmark.name}_{kind}.json" for kind in ("EVAL", "SUMMARY", "FINGERPRINTS")]
    is_first = suite.processes.is_first
    inputs = _input_hashes(suite, model) if is_first else {}
    old, prints = ({}, {}) if overwrite or not is_first else (read_json(paths[0]), read_json(paths[2]))
    known = {
        name: old[name]
        for name in inputs
        if name in old
        and prints.get("format") == FORMAT
        and prints.get(name) == json_digest(inputs[name], old[name])
    }
    if known:
        logger.info("Reusing %d of %d measurements from %s", len(known), len(inputs), paths[0])
    results = suite(model, reference, original, suite.processes.gather(known)[0])
    if is_first:
        stored = storable(results, folder)
        kept = old and all(
            _is_null(result) or result in (stored.get(name), results.get(name))
            for name, result in old.items()
        )
        if paths[0].exists() and not overwrite and not kept:
            _set_aside(paths)
        write_json(paths[0], stored, private=True)
        write_json(paths[1], suite.summary(results))
        store(paths[2], {name: json_digest(inputs[name], stored[name]) for name in inputs})
    return results


def describe(suite: Suite, results: Results) -> str:
    """One line per metric: its value and its direction, or why it has none."""
    width, lines = max(map(len, suite.names)), []
    for name, value in suite.summary(results).items():
        direction = suite.metrics[name].direction.replace("zero", "nearer 0")
        shown = (
            f"null: {results[name]['reason']}" if value is None else f"{value:<11.4g} {direction} is better"
        )
        lines.append(f"{name:{width}}  {shown}")
    if "extraction_strength" in suite.names:
        lines.append(
            "extraction_strength is the harness's. It can count end tokens, which the evidence of a run does not."
        )
    return "\n".join(lines)
