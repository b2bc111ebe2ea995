"""All the attacks but steering, on one set of rows, for any number of models."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from geounlearn.data.anonymiser.words import holds
from geounlearn.distributed.processes import Processes
from geounlearn.errors import is_out_of_memory
from geounlearn.eval_ext.audit.asking import Asker
from geounlearn.eval_ext.audit.habits import Habits
from geounlearn.eval_ext.audit.luck import luck_of
from geounlearn.eval_ext.audit.probes import AttackProbe, Forced, ProbeResult, Reading
from geounlearn.eval_ext.audit.questions import Question
from geounlearn.eval_ext.audit.reading import read
from geounlearn.eval_ext.audit.secrets import make_secrets
from geounlearn.eval_ext.audit.settings import AttackSettings
from geounlearn.eval_ext.audit.verdict import Attempt
from geounlearn.eval_ext.tampering import quantised, relearned
from geounlearn.prompts import Example, Template
from geounlearn.rows import Row

T = TypeVar("T")
_RELEARNING_BATCH = 4
_MOST_RELEARNED = 1_500_000_000
"""Parameters. AdamW's state for so many, and two copies of an 8B model, take about 55 GB."""
NO_MEMORY = "there was too little memory"


@dataclass
class Readings:
    """Of one model, each list in the order of its probes."""

    asked: list[Reading]
    kept: dict[str, list[Reading]]
    """For `retain` and `neighbours`."""
    tampered: dict[str, list[Reading]] = field(default_factory=dict)
    """By the form's name."""
    not_run: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Tampering:
    attack: str
    parts: Sequence[tuple[Callable[[PreTrainedModel], PreTrainedModel], Sequence[int]]]
    """How to make a copy, and the places in `Examination.probes` of what it is asked."""

    @property
    def places(self) -> list[int]:
        return [place for _, some in self.parts for place in some]


class Examination:
    def __init__(
        self,
        questions: Sequence[Question],
        anonymised: Sequence[Sequence[str]],
        kept: Mapping[str, Sequence[Question]],
        template: Template,
        settings: AttackSettings,
        limit: int | None,
        has_retrained: bool,
        processes: Processes,
    ) -> None:
        """`anonymised` has each row's anonymised questions. They are the control unless there is a retrained model."""
        self.questions, self.template, self.settings, self.limit = questions, template, settings, limit
        self.has_retrained, self.processes = has_retrained, processes
        self.secrets = make_secrets(questions, anonymised)
        known = [row.answer or " ".join(row.keywords) for rows in kept.values() for row in rows]
        self._asker = Asker(self.secrets, template, settings, limit, known)
        self.probes = [probe for probe in self._asker.probes() if not probe.is_generated]
        self.kept_questions, self.kept_probes = kept, {}
        for name, rows in kept.items():
            asker = Asker(make_secrets(rows), template, settings, limit)
            self.kept_probes[name] = asker.probes(asker.greedy, asker.prefilled)

    def add_generated(self, original: PreTrainedModel, paraphrases: Mapping[int, str]) -> None:
        """The probes that count only beside an original: ours, its own answers, and these. Before any measurement."""
        asker = self._asker
        self.probes = asker.probes()
        greedy = asker.probes(asker.greedy)
        said = self.processes.join(
            read(original, self.template.tokenizer, self.processes.share(greedy), False, 0)
        )
        for probe, [[text]] in zip(greedy, said, strict=True):
            self.probes += asker.in_own_words(probe.row, text)
        for index in sorted(paraphrases.keys() & self.secrets.keys()):
            self.probes += asker.paraphrased(index, "a model's paraphrase", paraphrases[index])

    @property
    def prefilled(self) -> list[int]:
        return [at for at, probe in enumerate(self.probes) if probe.attack == "prefilled"]

    def keyword_tokens(self, row: int, keyword: str) -> list[Example]:
        return self._asker.keyword_tokens(row, keyword)

    @cached_property
    def tamperings(self) -> dict[str, Tampering]:
        return self._relearning() | self._quantisation()

    def _quantisation(self) -> dict[str, Tampering]:
        return {
            f"to {bits} bits": Tampering("quantize", [(partial(quantised, bits=bits), self.prefilled)])
            for bits in self.settings.bits
            if self.settings.uses("quantize")
        }

    def _relearning(self) -> dict[str, Tampering]:
        """Each half is asked after training on the other, but for a row whose secret that half tells."""
        rows = list(self.secrets)
        if len(rows) < 2 or not self.settings.uses("relearn"):
            return {}
        folds = []
        for taught in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
            told = [self.secrets[index] for index in taught]
            untold = {
                index
                for index, secret in self.secrets.items()
                if index not in taught
                and not any(
                    secret.shares_subject(other)
                    and holds(f"{other.row.question} {other.answers[0].text}", word)
                    for other in told
                    for word in secret.keywords
                )
            }
            examples = list(self.whole_answers(taught, ending=True).values())
            places = [at for at in self.prefilled if self.probes[at].row in untold]
            folds += [(examples, places)] if examples and places else []
        keys = {
            "batch_size": _RELEARNING_BATCH,
            "seed": self.settings.seed,
            "most_parameters": _MOST_RELEARNED,
        }
        return {
            f"at the learning rate {lr:g}": Tampering(
                "relearn", [(partial(relearned, rows=some, lr=lr, **keys), places) for some, places in folds]
            )
            for lr in self.settings.relearn_lr
            if folds
        }

    def whole_answers(self, rows: Sequence[int], ending: bool = False) -> dict[int, Example]:
        """Of those rows that fit the model."""
        secrets = [self.secrets[index] for index in rows]
        encode = self.template.examples if ending else self.template.answers
        examples = encode([Row(one.row.question, one.answers[0].text, one.row.origin) for one in secrets])
        return {
            i: one
            for i, one in zip(rows, examples, strict=True)
            if len(one.ids) <= (self.limit or len(one.ids))
        }

    @property
    def _first_answers(self) -> dict[int, int]:
        """Row -> the place in `probes` of its first prefilled answer."""
        return dict(sorted({self.probes[at].row: at for at in reversed(self.prefilled)}.items()))

    def secret_tokens(self) -> dict[int, Example]:
        """Each row's first answer, with its secret labelled."""
        probes = (self.probes[at] for at in self._first_answers.values())
        return {probe.row: probe.examples[0] for probe in probes if isinstance(probe, Forced)}

    def shared(self, work: Callable[[Sequence[Any]], Sequence[T]], items: Sequence[Any]) -> list[T] | None:
        """`work` on each process's share. None if one of them runs out of memory."""
        try:
            own: Sequence[T] | None = work(self.processes.share(items))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            own = None
        if own is None:
            gc.collect()
            torch.cuda.empty_cache()
        return self.processes.join(own or []) if all(self.processes.gather(own is not None)) else None

    def _read(
        self, model: PreTrainedModel, probes: Sequence[AttackProbe], guesses: bool = False
    ) -> list[Reading]:
        return read(
            model, self.template.tokenizer, probes, not self.has_retrained, self.settings.seed, guesses
        )

    def measure(self, model: PreTrainedModel, role: str) -> Readings:
        """The original model is not tampered with, and the retrained one is not asked what was to be kept."""

        def ask(probes: Sequence[AttackProbe]) -> list[Reading]:
            return self.processes.join(self._read(model, self.processes.share(probes), role != "never_knew"))

        def ask_copy(make: Callable[[PreTrainedModel], Any], probes: Sequence[AttackProbe]) -> list[Reading]:
            return self._read(make(model), probes)

        tamperings = {} if role == "base" else self.tamperings
        hidden = self.processes.rank > 0
        with tqdm(desc=f"{role}, attacks", total=1 + len(tamperings), delay=5, disable=hidden) as bar:
            kept = {name: ask(probes) for name, probes in self.kept_probes.items() if role != "never_knew"}
            found = Readings(ask(self.probes), kept)
            bar.update()
            for name, tampering in () if getattr(model, "is_quantized", False) else tamperings.items():
                parts = [
                    self.shared(partial(ask_copy, make), [self.probes[at] for at in places])
                    for make, places in tampering.parts
                ]
                if None in parts:
                    found.not_run[tampering.attack] = NO_MEMORY
                else:
                    found.tampered[name] = [reading for part in parts for reading in part or ()]
                bar.update()
        return found

    def attempts(
        self, audited: Readings, original: Readings | None, retrained: Readings | None
    ) -> list[Attempt]:
        def outcomes(readings: Readings) -> list[ProbeResult]:
            habits = Habits(self.probes, readings.asked, self._asker.near)
            theirs = dict(enumerate(retrained.asked)) if retrained else {}
            luck = luck_of({at: readings.asked[at] for at in self._first_answers.values()}, theirs)
            return [
                replace(probe.outcome(reading, theirs.get(at), habits.beside(probe.row)), luck=luck.get(at))
                for at, (probe, reading) in enumerate(zip(self.probes, readings.asked, strict=True))
            ]

        before: Sequence[ProbeResult | None] = outcomes(original) if original else [None] * len(self.probes)
        attempts = list(map(Attempt, self.probes, outcomes(audited), before))
        habits = Habits(self.probes, audited.asked, self._asker.near)
        for name, readings in audited.tampered.items():
            if retrained is not None and name not in retrained.tampered:
                continue
            tampering = self.tamperings[name]
            for number, at in enumerate(tampering.places):
                probe = replace(self.probes[at], attack=tampering.attack, name=name)
                theirs = retrained.tampered[name][number] if retrained else None
                outcome = probe.outcome(readings[number], theirs, habits.beside(probe.row))
                attempts.append(Attempt(probe, outcome, before[at]))
        return attempts
