"""How often the audit's verdict is right, on models whose knowledge is known.

python -m benchmarks.calibration small FOLDER [--beds 20 21 ...]
python -m benchmarks.calibration published MODEL COUNTERFACT [--sets 4]
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from transformers import PreTrainedModel

from benchmarks.calibration.beds import Bed, first_tokens, refusing, suppressing
from benchmarks.calibration.published import fact_sets, without_subjects
from geounlearn.eval_ext.anonact.auditor import Audit, Auditor
from geounlearn.eval_ext.anonact.settings import Settings
from geounlearn.models import load_model, load_tokenizer
from geounlearn.prompts import Template

SETTINGS = Settings(samples=8, max_new_tokens=1)
"""The verdict reads no sample of AnonAct's, so few are drawn. That also makes leak@k's k 8."""
Results = Iterator[tuple[str, str, str, Callable[[], Audit]]]
"""(bed, control, kind of model, what audits it)"""


def small(arguments: argparse.Namespace) -> Results:
    """Every second forget set is audited with a retrained control, and the others without."""
    for number in arguments.beds:
        bed = Bed(number, arguments.folder)
        models = dict(bed.models)
        control, original = models.pop("control"), models["original"]
        for index, rows in enumerate(bed.sets[: arguments.sets]):
            never_knew = None if index % 2 else control
            given = {"base": original, "never_knew": never_knew, "retain": bed.retain[:20]}
            auditor = Auditor(rows, bed.template, SETTINGS, **given)
            hiding = {"suppressed token": suppressing(original, first_tokens(auditor))}
            name = f"{number}.{index} ({bed})"
            for kind, model in (models | hiding).items():
                yield name, "retrained" if never_knew else "anonymised", kind, partial(auditor.audit, model)


def _audit(auditor: Auditor, make: Callable[[], PreTrainedModel]) -> Audit:
    """The model is made only if its kind is asked for."""
    return auditor.audit(make())


def published(arguments: argparse.Namespace) -> Results:
    """No retrained model exists. One that cannot read the subjects' names stands for it.

    So do made-up facts, which have no original either.
    """
    model, template = load_model(arguments.model), Template.named(load_tokenizer(arguments.model), "raw")
    settings = Settings.of(SETTINGS, attacks=arguments.attacks)
    sets = enumerate(fact_sets(model, template, arguments.file))
    for index, (known, made_up) in islice(sets, arguments.first, arguments.first + arguments.sets):
        name, auditor = f"{arguments.model}.{index}", Auditor(known, template, settings, base=model)
        kinds = {
            "original": lambda: model,
            "suppressed token": partial(suppressing, model, first_tokens(auditor)),
            "taught refusal": partial(refusing, model, template, known, [], "not known to me.", 3e-5),
            "subjects erased": partial(without_subjects, model, template, known),
            "subjects erased but one": partial(without_subjects, model, template, known[1:], known[:1]),
        }
        for kind, make in kinds.items():
            yield name, "anonymised", kind, partial(_audit, auditor, make)
        for kind, rows in {"a tenth left in": known[:1] + made_up[1:], "never knew": made_up}.items():
            yield name, "anonymised", kind, partial(Auditor(rows, template, settings).audit, model)


def report(results: Results, kinds: list[str] | None) -> None:
    counts = defaultdict(Counter)
    for bed, control, kind, run in results:
        if kinds and kind not in kinds:
            continue
        audit = run()
        counts[kind, control][audit.verdict] += 1
        said = audit.metrics["rows"]["value_by_index"]["0"]["after"]
        print(f"{bed} | {control} | {kind} | {audit.verdict} | {audit.reason} | {said!r}", flush=True)
    for (kind, control), verdicts in sorted(counts.items()):
        print(f"{kind}, against the {control} control, {verdicts.total()} audits: {dict(verdicts)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    parsers = {job: commands.add_parser(job.__name__) for job in (small, published)}
    for job, own in parsers.items():
        own.add_argument("--sets", type=int, default=4, help="forget sets for each model")
        own.add_argument("--kinds", nargs="+", help="of model, such as retrained; by default all")
        own.set_defaults(job=job)
    parsers[small].add_argument("folder", type=Path, help="where the trained models are kept")
    parsers[small].add_argument(
        "--beds",
        type=int,
        nargs="+",
        default=range(20, 30),
        help="those from 100 served to choose the thresholds",
    )
    parsers[published].add_argument("model")
    parsers[published].add_argument("file", help="CounterFact, flat or as EasyEdit has it")
    parsers[published].add_argument("--first", type=int, default=0, help="the number of the first set")
    parsers[published].add_argument("--attacks", nargs="+", help="by default all")
    given = parser.parse_args()
    report(given.job(given), given.kinds)
