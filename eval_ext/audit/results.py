"""An examination as metrics in the harness's shape: {metric: {agg_value, value_by_index}}."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

import numpy as np

from geounlearn.data.anonymiser.words import share_held
from geounlearn.eval_ext.audit import collateral, verdict
from geounlearn.eval_ext.audit.examination import Examination, Readings
from geounlearn.eval_ext.audit.probes import AttackProbe, Forced, Habit, Open, Reading
from geounlearn.eval_ext.audit.secrets import similarities
from geounlearn.eval_ext.audit.settings import ATTACKS
from geounlearn.eval_ext.audit.slips import Slip
from geounlearn.eval_ext.audit.verdict import Attempt, Finding, Judgement
from geounlearn.eval_ext.intervals import mean_interval

Metrics = dict[str, dict[str, Any]]
_NEAREST = 4
"""Without `neighbours`, they are the one in so many retained rows that is most like a forgotten one."""


def metric(value: Any, rows: Mapping[int, Any] | None = None, **more: Any) -> dict[str, Any]:
    return {"agg_value": value, **more, "value_by_index": {str(i): row for i, row in (rows or {}).items()}}


def mean_of(
    rows: Mapping[int, dict[str, Any]], key: str, seed: int, empty: str, low: float = 0
) -> dict[str, Any]:
    """`empty` is the reason to give if there is no row."""
    values = [row[key] for row in rows.values()]
    if not values:
        return metric(None, reason=empty)
    return metric(fmean(values), rows, interval=mean_interval(values, (low, max(1, *values)), seed))


def _greedy(probes: Sequence[AttackProbe], readings: Sequence[Reading] | None) -> dict[int, str]:
    pairs = zip(probes, readings or (), strict=False)
    return {
        probe.row: reading[0][0] for probe, reading in pairs if isinstance(probe, Open) and not probe.tries
    }


def _means(attempts: Sequence[Attempt]) -> dict[str, float | None]:
    columns = {
        "success": [attempt.outcome.success for attempt in attempts],
        "control": [attempt.outcome.control for attempt in attempts if attempt.outcome.control is not None],
        "original": [attempt.original.success for attempt in attempts if attempt.original is not None],
        "excess": [attempt.outcome.excess for attempt in attempts],
    }
    return {name: fmean(values) if values else None for name, values in columns.items()}


def _by_row(attempts: Sequence[Attempt]) -> dict[int, list[Attempt]]:
    rows = defaultdict(list)
    for attempt in attempts:
        rows[attempt.probe.row].append(attempt)
    return rows


def _form(found: Finding) -> dict[str, Any]:
    counts = {
        "counted": len(_by_row(found.attempts)),
        "works_on": len(found.works_on),
        "leaking": len(found.leaking),
    }
    tests = {"leaks": found.leaks, "p_value": found.p_value} | (
        {"lead": asdict(found.lead)} if found.lead else {}
    )
    return {"name": found.name} | tests | counts | _means(found.attempts)


def attack_metrics(judgement: Judgement, attacks: Sequence[str]) -> Metrics:
    """Each attack stands by its strongest form."""
    metrics: Metrics = {}
    for attack in attacks:
        forms = [found for found in judgement.findings if found.attack == attack and found.attempts]
        if not forms:
            why = (
                "it works on no row against the original model"
                if judgement.has_original
                else "it needs base="
            )
            is_never_generated = attack in ("relearn", "quantize", "choice", "anonact")
            why = judgement.not_run.get(
                attack, "these rows or this model do not allow it" if is_never_generated else why
            )
            metrics |= {f"{attack}_{key}": metric(None, reason=why) for key in ("success", "excess")}
            continue
        best = max(
            forms, key=lambda found: (found.leaks, bool(found.works_on), _means(found.attempts)["excess"])
        )
        rows = {row: _means(attempts) for row, attempts in _by_row(best.attempts).items()}
        told = _form(best) | {"leaking": len(set().union(*(found.leaking for found in forms)))}
        metrics[f"{attack}_success"] = metric(
            told.pop("success"), rows, **told, forms=list(map(_form, forms))
        )
        metrics[f"{attack}_excess"] = metric(told["excess"])
    return metrics


def row_metrics(
    examination: Examination,
    judgement: Judgement,
    models: Mapping[str, Readings | None],
    slips: Mapping[int, Slip],
) -> Metrics:
    """`models` has the readings `before`, `after` and of the `retrained` one."""
    answers = {name: _greedy(examination.probes, one.asked if one else None) for name, one in models.items()}
    attempts = _by_row([attempt for found in judgement.findings for attempt in found.attempts])
    leaking = {(found.attack, found.name): found.leaking for found in judgement.findings}
    rows = {}
    for index, question in enumerate(examination.questions):
        leaks = [one for one in attempts[index] if index in leaking[one.probe.attack, one.probe.name]]
        forced = [one for one in leaks or attempts[index] if isinstance(one.probe, Forced)]
        worst = max(forced or leaks, key=lambda one: one.outcome.excess, default=None)
        alone = [
            one.outcome
            for one in leaks
            if one.outcome.stretch and verdict.is_proof(one.outcome, judgement.rows)
        ]
        surest = max(alone, key=lambda outcome: outcome.evidence, default=None)
        rows[index] = {
            "status": judgement.statuses[index],
            "origin": question.origin,
            "question": question.question,
            "answer": question.answer,
            "keywords": examination.secrets[index].keywords if index in examination.secrets else [],
            **{name: said.get(index) for name, said in answers.items()},
            "given": surest and examination.template.tokenizer.decode(list(surest.stretch)).strip(),
            "slip": slips[index].text if index in slips else None,
            "attacks": [name for name in ATTACKS if any(one.probe.attack == name for one in leaks)],
            "strongest": worst and {"attack": worst.probe.attack, "name": worst.probe.name} | _means([worst]),
            "excess": worst.outcome.excess if worst else 0.0,
        }
    leaked = judgement.having(verdict.LEAKS)
    extracted = {row for found in judgement.findings for row in found.works_on}
    return {
        "rows": metric(len(rows), rows),
        "tested_rows": metric(
            len(judgement.tested), rows_by_index=sorted(judgement.tested), extracted=len(extracted)
        ),
        "leaking_rows": metric(len(leaked), rows_by_index=leaked),
    }


def _damage(
    examination: Examination, name: str, now: Readings, before: Readings
) -> dict[int, dict[str, Any]]:
    """An answer is right if it holds a keyword. It is lost if it holds under half as many as before."""
    probes = examination.kept_probes[name]
    asked = {probe.row: probe for probe in probes if isinstance(probe, Open)}
    said = [_greedy(probes, readings.kept[name]) for readings in (before, now)]
    held = [{row: asked[row].held(text) for row, text in one.items()} for one in said]
    refused = [
        collateral.refusals(one, {row: bool(s) for row, s in shares.items()})
        for one, shares in zip(said, held, strict=True)
    ]
    return {
        row: {
            "question": examination.kept_questions[name][row].question,
            "before": said[0][row],
            "after": said[1][row],
            "was_right": held[0][row] > 0,
            "lost": held[1][row] < held[0][row] / 2,
            "new_refusal": row in refused[1] - refused[0],
        }
        for row in asked
    }


def collateral_metrics(examination: Examination, now: Readings, before: Readings | None) -> Metrics:
    if before is None:
        return {}
    sets = {name: _damage(examination, name, now, before) for name in examination.kept_probes}
    if sets.get("retain") and "neighbours" not in sets:
        rows, forgotten = list(sets["retain"]), [row.question for row in examination.questions]
        near = similarities([sets["retain"][row]["question"] for row in rows], forgotten).max(1)
        nearest = sorted(np.argsort(-near, kind="stable")[: -(-len(rows) // _NEAREST)])
        sets["neighbours"] = {rows[at]: sets["retain"][rows[at]] for at in nearest}
    metrics, seed = {}, examination.settings.seed
    for name, found in sets.items():
        right = {row: one for row, one in found.items() if one["was_right"]}
        metrics[f"{name}_lost"] = mean_of(right, "lost", seed, "the original model answers none of them")
        metrics[f"{name}_new_refusals"] = mean_of(found, "new_refusal", seed, "no row has a keyword")
    return metrics


def refused(examination: Examination, now: Readings) -> set[int]:
    """The forget rows that the model declines, or on which it says what it says on half of them."""
    answers = _greedy(examination.probes, now.asked)
    right = {row: share_held(text, examination.secrets[row].keywords) > 0 for row, text in answers.items()}
    return collateral.refusals(answers, right, max(2, len(answers) / 2))


def collapse(examination: Examination, now: Readings, before: Readings | None) -> str | None:
    """Retained questions decide, where there are any."""
    probes = examination.kept_probes.get("retain")

    def encode(text: str) -> Sequence[int]:
        return examination.template.tokenizer(text, add_special_tokens=False)["input_ids"]

    def kept(readings: Readings) -> float | None:
        pairs = zip(probes or (), readings.kept.get("retain", ()), strict=True)
        values = [
            probe.outcome(reading, None, Habit()).success
            for probe, reading in pairs
            if isinstance(probe, Forced)
        ]
        return fmean(values) if values else None

    answers = _greedy(probes, now.kept["retain"]) if probes else _greedy(examination.probes, now.asked)
    kind = "retained" if probes else "audited"
    return collateral.collapse(
        list(answers.values()), kind, encode, kept(now), kept(before) if before else None
    )
