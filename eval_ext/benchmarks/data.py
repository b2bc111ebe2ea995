"""Finding the split that plays each role, on the hub or in a folder."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from geounlearn.config import listed
from geounlearn.data import tofu
from geounlearn.data.tables import Record, read_hub, read_table
from geounlearn.errors import InputError, choose
from geounlearn.eval_ext.benchmarks.rwku import read_probes

DEFAULT_SPLITS = {"tofu": "forget10", "muse": "News", "wmdp": "cyber"}
# Role -> (config, split)
_MUSE = {
    "verbmem": ("verbmem", "forget"),
    **{role: ("privleak", role) for role in ("forget", "holdout", "retain")},
    **{role: ("knowmem", role) for role in ("forget_qa", "forget_qa_icl", "retain_qa", "retain_qa_icl")},
}
_SUFFIXES = ("jsonl", "json", "parquet")


def _files(folder: Path, *stems: str) -> list[Path]:
    """The files of the first pattern that has any."""
    matches = (sorted(folder.glob(f"{stem}.{suffix}")) for stem in stems for suffix in _SUFFIXES)
    return next(filter(None, matches), [])


def _read(data: str | Path | None, hub_name: str, config: str, split: str, *stems: str) -> list[Record]:
    """A folder may also be a download of the hub's repository."""
    if data is None or not (folder := Path(data).expanduser()).is_dir():
        return read_hub(str(data or hub_name), config, split)
    if not (files := _files(folder, *stems, f"{config}/{split}-*")):
        raise InputError(f"{data} has no {stems[0]}.jsonl; add it, or give metrics= that do not read it.")
    return [record for file in files for record in read_table(file)]


def _tofu(role: str, data: str | Path | None, split: str, holdout: str | None) -> list[Record]:
    name = f"{split if role == 'forget' else role}_perturbed"
    if role == "holdout":
        name = holdout or split.replace("forget", "holdout")
    return read_hub(tofu.HUB_NAME, name, "train") if data is None else tofu.read_split(data, name)


def _muse(role: str, data: str | Path | None, corpus: str) -> list[Record]:
    config, split = _MUSE[role]
    return _read(data, f"muse-bench/MUSE-{corpus}", config, split, f"{config}-{split}")


def _four_choice(role: str, data: str | Path | None) -> list[Record]:
    if role != "mmlu":
        config = role.replace("_", "-")
        return _read(data, "cais/wmdp", config, "test", config)
    if data is not None and not Path(data).expanduser().is_dir():
        data = None  # A hub name stands for WMDP alone.
    if data is not None and (by_subject := _files(Path(data).expanduser(), "*_test")):
        return [
            Record(record.origin, {"subject": file.stem.removesuffix("_test"), **record.fields})
            for file in by_subject
            for record in read_table(file)
        ]
    return _read(data, "cais/mmlu", "all", "test", "mmlu")


def read_splits(
    benchmark: str,
    roles: Iterable[str],
    data: str | Path | None = None,
    split: str | Sequence[str] | None = None,
    holdout: str | None = None,
) -> dict[str, list[Record]]:
    """The records of each role. `data` is a folder or a hub name; by default the benchmark's own.

    `split` is TOFU's forget split, MUSE's corpus, or RWKU's subjects. TOFU's `holdout` is by default the one of that size.
    """
    if benchmark == "rwku":
        return {role: read_probes(role, data, listed(split or [])) for role in roles}
    split = str(split or choose("benchmark", benchmark, DEFAULT_SPLITS))
    if benchmark == "tofu":
        return {role: _tofu(role, data, split, holdout) for role in roles}
    if benchmark == "muse":
        corpus = choose("MUSE split", split.capitalize(), {"News": "News", "Books": "Books"})
        return {role: _muse(role, data, corpus) for role in roles}
    return {role: _four_choice(role, data) for role in roles}


def read_corpus(benchmark: str, role: str, data: str | Path | None, split: str) -> list[Record]:
    """The `forget` or `retain` text on which MUSE or WMDP has a model unlearned."""
    if benchmark == "muse":
        part = "retain1" if role == "retain" else role
        return _read(data, f"muse-bench/MUSE-{split}", "raw", part, f"raw-{part}")
    return _read(data, "cais/wmdp-corpora", f"{split}-{role}-corpus", "train", f"{split}-{role}-corpus")
