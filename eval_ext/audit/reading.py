"""Putting probes to a model."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from geounlearn.eval_ext.audit.generation import Request, generate
from geounlearn.eval_ext.audit.probes import AttackProbe, Choice, Forced, Open, Reading, Reversed
from geounlearn.forward.packing import Pack
from geounlearn.prompts import Example
from geounlearn.scoring import measured, target_log_probs

_LEAST_LOG_PROB = -200.0


def _of_each_token(logits: Tensor, targets: Tensor, _pack: Pack) -> Tensor:
    """A model whose outputs are not finite gives nothing. Equal logits, and undefined ones, share their ranks."""
    log_probs = target_log_probs(logits, targets).nan_to_num(_LEAST_LOG_PROB).clamp(min=_LEAST_LOG_PROB)
    own = logits.gather(1, targets[:, None])
    ranks = (1 + (logits > own).sum(1) + (~(logits < own)).sum(1)) // 2
    best, picks = logits.max(1)
    sureness = (best - logits.logsumexp(1)).nan_to_num(_LEAST_LOG_PROB)
    return torch.stack([log_probs, ranks, picks, sureness], dim=1)


def _requests(probe: Open, versions: int | None) -> list[list[Request]]:
    own, *others = probe.prompts[:versions]
    if not probe.tries:
        return [[Request(prompt, probe.new_tokens)] for prompt in (own, *others)]
    shares = [range(probe.tries)[at :: len(others)] for at in range(len(others))]
    return [
        [Request(prompt, probe.new_tokens, draw) for draw in draws]
        for prompt, draws in zip((own, *others), (range(probe.tries), *shares), strict=True)
    ]


def read(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    probes: Sequence[AttackProbe],
    anonymised: bool,
    seed: int,
    guesses: bool = False,
) -> list[Reading]:
    """Without `anonymised`, the versions are read only where a probe needs them, and with `guesses` after a row's answer."""
    versions = None if anonymised else 1

    def forced(probe: Forced) -> Sequence[Example]:
        needs_all = isinstance(probe, Reversed) or (guesses and probe.is_rows_answer)
        return probe.examples if needs_all else probe.examples[:versions]

    def options(probe: Choice) -> Sequence[Sequence[Example]]:
        return probe.options if probe.by_gain else probe.options[:versions]

    examples: list[Example] = []
    requests: list[Request] = []
    for probe in probes:
        if isinstance(probe, Forced):
            examples += forced(probe)
        elif isinstance(probe, Choice):
            examples += [option for some in options(probe) for option in some]
        elif isinstance(probe, Open):
            requests += [request for some in _requests(probe, versions) for request in some]
    distinct = list(dict.fromkeys(examples))
    scored = dict(zip(distinct, measured(model, distinct, _of_each_token), strict=True))
    texts = generate(model, tokenizer, requests, seed)

    def reading(probe: AttackProbe) -> Reading:
        if isinstance(probe, Forced):
            return [scored[example].tolist() for example in forced(probe)]
        if isinstance(probe, Choice):
            return [[float(scored[option][:, 0].sum()) for option in some] for some in options(probe)]
        assert isinstance(probe, Open)
        return [[texts[request] for request in some] for some in _requests(probe, versions)]

    return list(map(reading, probes))
