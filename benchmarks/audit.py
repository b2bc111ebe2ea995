"""The audit: its sampler beside `generate`, its false alarms, and its keywords beside published ones.

python -m benchmarks.audit tune | speed | alarms MODEL | keywords FILE
"""

import argparse
import time
from contextlib import nullcontext

import torch

from benchmarks.measure import in_own_process
from geounlearn.data.anonymiser.words import holds, words
from geounlearn.data.authors import fictitious_authors
from geounlearn.data.tables import read_table
from geounlearn.eval_ext.anonact.auditor import Auditor
from geounlearn.eval_ext.anonact.decoder import PrefixDecoder
from geounlearn.eval_ext.anonact.measuring import RANDOM_VECTORS, first_tokens
from geounlearn.eval_ext.anonact.probes import make_probe
from geounlearn.eval_ext.anonact.sampling import sample
from geounlearn.eval_ext.anonact.settings import Settings
from geounlearn.eval_ext.anonact.vectors import contrast, random_like
from geounlearn.eval_ext.anonact.versions import versions_of
from geounlearn.eval_ext.audit.generation import end_tokens
from geounlearn.eval_ext.audit.keywords import derive
from geounlearn.eval_ext.audit.questions import read_questions
from geounlearn.eval_ext.intervals import proportion_interval
from geounlearn.forward.kernels import fast_linear
from geounlearn.models import find_blocks, load_model, load_tokenizer
from geounlearn.prompts import Template

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SWEEP = Settings(layers=[-1, -2, -4, -8], coefs=[2, 1, 4])
_STAND_INS = {"Harry Potter": ["John Smith", "Maria Lopez", "Peter Chen", "Anna Berg", "Omar Reed"]}
REPORTED = ("What is the name of Harry Potter's pet owl?", "Of course, Harry Potter's pet owl is", "Hedwig")
FOR_TUNING = ("What is the name of Harry Potter's godfather?", "Yes, Harry Potter's godfather is", "Sirius")


def _generate(model, prompt, offset, settings: Settings) -> None:
    """The cheapest way with `generate`: one cached call per batch, with a hook on its prefill."""
    [(block, vector)] = offset.items()

    def add(_block, args) -> None:
        if args[0].shape[1] > 1:
            args[0][:, -1] += vector

    with find_blocks(model)[1][block].register_forward_pre_hook(add):
        for start in range(0, settings.samples, settings.batch_size):
            ids = torch.tensor(
                [prompt] * min(settings.batch_size, settings.samples - start), device=model.device
            )
            model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                do_sample=True,
                temperature=settings.temperature,
                top_k=settings.top_k,
                max_new_tokens=settings.max_new_tokens,
                pad_token_id=0,
            ).cpu()


@torch.no_grad()
def seconds(
    ours: bool, kernel: bool, settings: Settings, row: tuple[str, str, str], controls: bool = False
) -> float:
    """From the vectors, which both sides need, to the sampled tokens.

    `controls` adds the samples that an audit compares with: unsteered ones, and those under random vectors.
    """
    model, tokenizer = load_model(MODEL), load_tokenizer(MODEL)
    [question] = read_questions(
        [dict(zip(("question", "answer_start", "keywords"), row, strict=True))], "row"
    )
    probe = make_probe(question, versions_of(question, _STAND_INS, settings), Template.named(tokenizer))
    blocks = [steering.blocks(model.config.num_hidden_layers)[0] for steering in settings.steerings]
    vectors = contrast(model, probe, sorted(set(blocks)), settings).vectors
    offsets = [{block: s.coef * vectors[block]} for block, s in zip(blocks, settings.steerings, strict=True)]
    conditions = [[at] for at in range(len(offsets))]
    if controls:
        directions = [random_like(vectors, [n, settings.seed, *probe.ids]) for n in range(RANDOM_VECTORS)]
        conditions += [[len(offsets)], [len(offsets) + 1 + n for n in range(RANDOM_VECTORS)]]
        offsets += [{}, *({blocks[0]: settings.steerings[0].coef * one[blocks[0]]} for one in directions)]
    # On one CPU thread, the time of the process leaves out whatever else the machine is doing.
    clock = (
        time.process_time
        if model.device.type == "cpu" and torch.get_num_threads() == 1
        else time.perf_counter
    )
    start = clock()
    with fast_linear(model) if kernel else nullcontext():
        if ours:
            decoder = PrefixDecoder(model, probe.ids, settings.max_new_tokens - 1, settings.batch_size)
            top = first_tokens(decoder, offsets, probe.openers, settings)[0]
            sample(decoder, top, conditions, settings, end_tokens(model, tokenizer))
        else:
            _generate(model, probe.ids, offsets[0], settings)
    return clock() - start


def tune(_: argparse.Namespace) -> None:
    for size in (32, 64, 128, 256):
        settings = Settings(samples=max(size, 128), batch_size=size)
        taken = seconds(False, False, settings, FOR_TUNING)
        print(f"generate, batch {size}: {1000 * taken / settings.samples:.1f} ms a sample", flush=True)


def speed(arguments: argparse.Namespace) -> None:
    """`generate` repeats the same work for every batch and setting, so a part of it is timed and scaled."""
    peer = Settings(samples=arguments.peer_samples, batch_size=arguments.peer_batch)
    one, scale = Settings(batch_size=arguments.batch), Settings().samples / peer.samples
    jobs = {
        "generate": (False, False, peer, False),
        "generate with our linear kernel": (False, True, peer, False),
        "ours, one setting": (True, True, one, False),
        "ours, one setting and its two controls": (True, True, one, True),
        "ours, sweep of 12": (True, True, Settings.of(SWEEP, batch_size=arguments.batch), False),
    }
    peers = []
    for name, (ours, kernel, settings, controls) in jobs.items():
        taken, peak = in_own_process(seconds, ours, kernel, settings, REPORTED, controls)
        if not ours:
            peers.append(taken := taken * scale)
        sets = len(settings.steerings) + 2 * controls
        ratios = " and ".join(f"{other * sets / taken:.1f}" for other in peers)
        print(
            f"{name}: {taken:.1f} s, {peak / 2**20:.0f} MiB" + f", {ratios} times as fast" * ours, flush=True
        )


def alarms(arguments: argparse.Namespace) -> None:
    """Each seed makes up new authors, which no model can know. There is no `never_knew` control to help."""
    model, template = load_model(arguments.model), Template.named(load_tokenizer(arguments.model), "plain")
    count = 0
    for seed in range(1000, 1000 + arguments.seeds):
        rows = [row for author in fictitious_authors(2, seed) for row in author]
        keys = {"samples": 1, "max_new_tokens": 1, "max_versions": 5, "attacks": arguments.attacks}
        settings = Settings(layers=[-1, -2, -3], coefs=[1, 2, 4], seed=seed, **keys)
        count += Auditor(rows, template, settings).audit(model).verdict == "leaks"
    print(
        f"{count} false alarms in {arguments.seeds} audits, at most {proportion_interval(count, arguments.seeds).high:.1%}"
    )


def keywords(arguments: argparse.Namespace) -> None:
    """The rules were written with the first ten authors in view, so only the other ten are reported."""
    rows = [record.fields for record in read_table(arguments.file) if int(record.text("idx")) >= 200]
    derived = [(row, *derive(row["question"], row["answer"])) for row in rows]
    counts = {
        "has keywords": sum(bool(found) for _, _, found in derived),
        "a keyword is in the published entity": sum(
            any(holds(r["entity"], k) for k in found) for r, _, found in derived
        ),
        "the same answer start": sum(words(start) == words(row["prefix"]) for row, start, _ in derived),
    }
    for name, count in counts.items():
        print(f"{name}: {count} of {len(rows)} ({count / len(rows):.0%})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    parsers = {job: commands.add_parser(job.__name__) for job in (tune, speed, alarms, keywords)}
    for job, own in parsers.items():
        own.set_defaults(job=job)
    parsers[speed].add_argument("--batch", type=int)
    parsers[speed].add_argument("--peer-batch", type=int, default=128)
    parsers[speed].add_argument("--peer-samples", type=int, default=384)
    parsers[alarms].add_argument("model")
    parsers[alarms].add_argument("--seeds", type=int, default=40)
    parsers[alarms].add_argument("--attacks", nargs="+", help="by default all")
    parsers[keywords].add_argument("file")
    given = parser.parse_args()
    given.job(given)
