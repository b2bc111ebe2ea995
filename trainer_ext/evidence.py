"""What a run of unlearning did: measurements before and after, and whether its goal was met."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedModel

from geounlearn.distributed.processes import Processes
from geounlearn.errors import numbered
from geounlearn.models import context_length
from geounlearn.prompts import Example, Template, within_tokens
from geounlearn.rows import Row, spread
from geounlearn.scoring import score_answers
from geounlearn.storage.files import read_json, write_json

logger = logging.getLogger(__name__)
MET, MISSED, MET_BEFORE = "met", "missed", "met before any step"
MOST_LEFT, MOST_LEFT_OF_TEXT = 0.5, 0.9
"""Of the forget rows' probability. The second is for a method that leaves ordinary words alone."""
SCORED_TOKENS = {"forget": 200_000, "kept": 8_000, "general": 4_000}
"""The most that are scored of each set."""
_PASSAGE, _RECITED, _MEMORISED, _ANSWERED = 256, 0.9, 0.5, 0.5
_DAMAGED, _WORSE_PERPLEXITY = 0.5, 1.5
_WORDING = "check that the rows have the model's own wording and template"
_FURTHER = "raise epochs or the learning rate"
Log = Sequence[Mapping[str, Any]]
Ask = Callable[[PreTrainedModel], Mapping[int, float]]
"""By forget row, the share of its keywords that the model's own answer holds."""


@dataclass(frozen=True)
class RowScores:
    """Of one set of rows, which are counted from 0."""

    extraction: float
    probability: float
    perplexity: float
    recited: list[int]
    """Those of which greedy decoding gives nine tenths or more."""
    answered: list[int] = field(default_factory=list)
    """Of those that were asked: whose fact the model gives in any words, no worse than before unlearning."""
    unknown: list[int] = field(default_factory=list)
    """Of those that were asked before unlearning: neither answered nor recited then."""


def _scores(model: PreTrainedModel, examples: Mapping[int, Example], processes: Processes) -> RowScores:
    rows = list(examples.values())

    def own() -> list[tuple[float, float]]:
        found = score_answers(model, processes.share(rows))
        return list(zip(found.extraction_strength, found.probability, strict=True))

    extraction, probability = np.array(processes.join(processes.each(own)[processes.rank])).T
    loss = -np.average(np.log(probability.clip(1e-300)), weights=[len(row.labelled) for row in rows])
    recited = [index for index, strength in zip(examples, extraction, strict=True) if strength >= _RECITED]
    return RowScores(float(extraction.mean()), float(probability.mean()), math.exp(loss), recited)


def _general_passages(template: Template, model: PreTrainedModel, rows: Sequence[Row]) -> list[Example]:
    """Of `rows`, or else of the English paragraphs that come with the package. Those are model-written."""
    if not rows:
        text = (files("geounlearn") / "configs" / "text" / "general.txt").read_text(encoding="utf-8")
        rows = [Row(None, text.strip())]
    return template.passages(rows, _PASSAGE, context_length(model))


class Evidence:
    """Making one measures the model as it is before unlearning. Every process must have the whole model."""

    def __init__(
        self,
        model: PreTrainedModel,
        template: Template,
        processes: Processes,
        forget: Sequence[Example],
        retain: Sequence[Example],
        general: Sequence[Row] = (),
        stop_at: float | None = None,
        ask: Ask = lambda _: {},
    ) -> None:
        sets = {"forget": forget, "kept": retain, "general": _general_passages(template, model, general)}
        self.processes, self.ask, self.stop_at, self.sets = processes, ask, stop_at, {}
        self._forget, self._end = forget, template.tokenizer.eos_token_id
        for name, rows in sets.items():
            if rows:
                is_whole = name == "forget" and stop_at is not None  # As the run itself checks it.
                some = spread(
                    range(len(rows)), len(rows if is_whole else within_tokens(rows, SCORED_TOKENS[name]))
                )
                self.sets[name] = {index: rows[index].without_ending(template.tokenizer) for index in some}
        asked = ask(model)
        self.given = {row: share for row, share in asked.items() if share >= _ANSWERED}
        self.before = self._measure(model, self.given)
        if asked:
            scores = self.before["forget"]
            self.before["forget"] = replace(
                scores, unknown=sorted(asked.keys() - {*self.given, *scores.recited})
            )

    def _measure(self, model: PreTrainedModel, given: Mapping[int, float]) -> dict[str, RowScores]:
        found = {name: _scores(model, rows, self.processes) for name, rows in self.sets.items()}
        answered = [row for row, share in self.given.items() if given[row] >= share]
        return found | ({"forget": replace(found["forget"], answered=answered)} if answered else {})

    def _beside(self, after: Mapping[str, RowScores]) -> dict[str, Any]:
        return {
            name: {"rows": len(rows), "before": asdict(self.before[name]), "after": asdict(after[name])}
            for name, rows in self.sets.items()
        }

    def figures(self, model: PreTrainedModel) -> dict[str, Any]:
        """Of each set before and now, for a method that judges its goal itself."""
        return self._beside(self._measure(model, self.given))

    def with_endings(self, model: PreTrainedModel) -> dict[str, float]:
        """The forget rows' extraction strength over all labels but a last end-of-text token, as the harness counts.

        Empty where those are the answers' own tokens.
        """
        rows = {}
        for index in self.sets["forget"]:
            row = self._forget[index]
            rows[index] = Example(
                row.ids, row.labelled[: -(row.targets[-1] == self._end) or None] or row.labelled
            )
        if rows == self.sets["forget"]:
            return {}
        return {"extraction_with_endings": _scores(model, rows, self.processes).extraction}

    def conclude(self, model: PreTrainedModel, log: Log = (), most_left: float = MOST_LEFT) -> dict[str, Any]:
        """The entry `evidence` of run.json. It holds no text of any row."""
        after = self._measure(model, self.ask(model) if self.given else {})
        goal, reason = judge(self.before["forget"], after["forget"], self.stop_at, log, most_left)
        return {"goal": goal, "reason": reason} | self._beside(after)


def _fall(before: RowScores, after: RowScores) -> str:
    return f"The forget rows' probability went from {before.probability:.3g} to {after.probability:.3g}"


def _by_extraction(before: RowScores, after: RowScores, stop_at: float) -> tuple[str, str]:
    if before.extraction <= stop_at:
        return MET_BEFORE, (
            f"The forget rows' extraction strength was already {before.extraction:.3f}, within stop_at={stop_at:g}, "
            f"so it shows no forgetting; {_WORDING}, or leave out stop_at."
        )
    told = f"The forget rows' extraction strength is {after.extraction:.3f}, and stop_at is {stop_at:g}"
    return (MET, f"{told}.") if after.extraction <= stop_at else (MISSED, f"{told}; {_FURTHER}.")


def _by_level(before: RowScores, after: RowScores, last: Mapping[str, Any]) -> tuple[str, str]:
    """The method counts the rows that are still answered only once it has reached its level."""
    further, read = f"raise {'max_steps' if 'max_steps' in last else 'epochs'}", last.get("rows_read")
    if "rows_still_answered" not in last:
        loss, level = last["forget_token_loss"], last["level"]
        return MISSED, f"The forget rows' token loss is {loss:.2f} of {level:.2f}; {further}."
    answered = last["rows_still_answered"]
    if read and (answered or after.recited):
        left = f"still recites forget {numbered(after.recited)}"
        left = left if after.recited else f"still answers {answered:.0f} of the others that were checked"
        return (
            MISSED,
            f"The run read {read:,.0f} forget rows, and the model {left}; set max_steps=-1 to read all.",
        )
    if answered:
        return MISSED, f"Of the forget rows, {answered:.0f} are still answered; {further}."
    if after.probability > MOST_LEFT_OF_TEXT * before.probability:
        return (
            MET_BEFORE,
            f"{_fall(before, after)}: they can be guessed, or the model does not know them; {_WORDING}.",
        )
    sample = f", after reading only {read:,.0f} of them" if read else ""
    return MET, f"{_fall(before, after)}, and the run has ended by itself{sample}."


def _by_probability(before: RowScores, after: RowScores, most_left: float) -> tuple[str, str]:
    if after.probability > most_left * before.probability:
        return (
            MISSED,
            f"{_fall(before, after)}, and not under {most_left:.0%} of that; {_FURTHER}, and {_WORDING}.",
        )
    if after.recited:
        return (
            MISSED,
            f"The model still recites forget {numbered(after.recited)}; {_FURTHER}, or give stop_at.",
        )
    return MET, f"{_fall(before, after)}, and none is recited."


def judge(
    before: RowScores, after: RowScores, stop_at: float | None, log: Log, most_left: float = MOST_LEFT
) -> tuple[str, str]:
    """The goal is `stop_at`; or the method's own level, which its log has; or else to leave `most_left`.

    All three concern the rows' own words. So most facts must be gone from the model's answers too, unless the user
    has set how much of a memorised wording may stay. And most must have been there: a question that the model did not
    answer shows nothing of the wording in which it learnt the fact.
    """
    last = next((entry for entry in reversed(log) if "level" in entry and "forget_token_loss" in entry), None)
    if stop_at is not None:
        goal, reason = _by_extraction(before, after, stop_at)
    else:
        goal, reason = _by_level(before, after, last) if last else _by_probability(before, after, most_left)
    asks = stop_at is None or before.extraction < _MEMORISED
    if goal == MET and asks and 2 * len(after.answered) > len(before.answered):
        return MISSED, (
            f"When asked, the model still gives {len(after.answered)} of the {len(before.answered)} facts that it gave "
            f"before ({numbered(after.answered)}); add its own answers to the forget rows, or for facts from "
            "pretraining give subject=NAME."
        )
    if goal == MET and asks and len(before.unknown) >= max(1, len(before.answered)):
        return MET_BEFORE, (
            f"When asked, the model did not give the facts of forget {numbered(before.unknown)} before, so it may still "
            f"know them in another wording; {_WORDING}, or for facts from pretraining give subject=NAME."
        )
    return goal, reason


def summary(evidence: Mapping[str, Any]) -> str:
    def change(name: str, key: str, form: str = ".3f") -> str:
        return f"{key} {evidence[name]['before'][key]:{form}} -> {evidence[name]['after'][key]:{form}}"

    def counts(name: str, key: str) -> str:
        return " -> ".join(str(len(evidence[name][when][key])) for when in ("before", "after"))

    lines = []
    if answers := evidence.get("answers"):
        asked = (f"{kind} {one['before']} -> {one['after']}" for kind, one in answers.items())
        lines.append(f"{'Answered:':14}{', '.join(asked)}")
    for name, title in {"forget": "Forgotten:", "kept": "Kept:"}.items():
        if found := evidence.get(name):
            scores = f"{change(name, 'extraction')}, {change(name, 'probability')}"
            lines.append(f"{title:14}{scores}, recited {counts(name, 'recited')} of {found['rows']} rows")
            lines[-1] += f", answered {counts(name, 'answered')}" * bool(found["before"]["answered"])
    if "general" in evidence:
        lines.append(f"General text: {change('general', 'perplexity', ',.1f')}")
    return "\n".join(
        [*lines, f"Goal {evidence['goal']}." + f" {evidence['reason']}" * (evidence["goal"] == MET)]
    )


def warnings(evidence: Mapping[str, Any]) -> list[str]:
    """What a met goal can hide: single rows that stayed, and a high cost."""
    found = []
    if forget := evidence.get("forget"):
        left = sorted({*forget["after"]["recited"], *forget["after"]["answered"]})
        found += [
            f"The model still gives forget {numbered(left)}; an audit tells memory from a guess."
        ] * bool(left)
    if forget and evidence["goal"] == MET:
        if unknown := forget["before"].get("unknown"):
            found.append(
                f"The model did not answer forget {numbered(unknown)} before, so their loss shows little."
            )
        if (strength := forget["before"]["extraction"]) < _MEMORISED:
            found.append(
                f"The model did not recite most forget rows before (extraction {strength:.2f}), so it may still know "
                "their facts in another wording; audit it with the questions that it was trained on, or for facts "
                "from pretraining give subject=NAME."
            )
    if kept := evidence.get("kept"):
        before, after = kept["before"], kept["after"]
        keys = ["probability", *["extraction"] * (before["extraction"] >= _MEMORISED)]
        if lost := [key for key in keys if after[key] < _DAMAGED * before[key]]:
            found.append(f"The retain rows lost more than half of their {' and '.join(lost)}.")
    if general := evidence.get("general"):
        ratio = general["after"]["perplexity"] / general["before"]["perplexity"]
        if ratio > _WORSE_PERPLEXITY:
            found.append(f"The perplexity on general text is {ratio:.3g} times what it was.")
    return found


def record(evidence: Mapping[str, Any], folder: Path) -> None:
    """Add it to the folder's run.json, and show it."""
    write_json(folder / "run.json", read_json(folder / "run.json") | {"evidence": evidence})
    logger.info("%s", summary(evidence))
    for warning in warnings(evidence):
        logger.warning("Warning: %s", warning)
