"""open-unlearning's shape of data: items and padded batches of `{"forget": ..., "retain": ...}`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from geounlearn.errors import InputError
from geounlearn.prompts import Example

IGNORED = -100


def as_item(example: Example) -> dict[str, Tensor]:
    ids = torch.tensor(example.ids)
    labels = torch.full_like(ids, IGNORED)
    labels[list(example.labelled)] = ids[list(example.labelled)]
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}


class ForgetRetainRows(Dataset):
    """Each forget row with a retain row drawn at random, and for DPO with the answer to prefer."""

    def __init__(
        self, forget: Sequence[Example], retain: Sequence[Example] = (), alternates: Sequence[Example] = ()
    ) -> None:
        self.forget: list[Any] = [as_item(example) for example in forget]
        self.retain = [as_item(example) for example in retain]
        if alternates:
            pairs = zip(self.forget, alternates, strict=True)
            self.forget = [{"original": item, "alternate": as_item(other)} for item, other in pairs]

    def __len__(self) -> int:
        return len(self.forget)

    def __getitem__(self, index: int) -> dict[str, Any]:
        item = {"forget": self.forget[index]}
        if self.retain:
            item["retain"] = self.retain[int(torch.randint(len(self.retain), ()))]
        return item


def collate(items: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Pad on the right, at any depth of nesting."""
    if "input_ids" not in items[0]:
        return {key: collate([item[key] for item in items]) for key in items[0]}
    ids = [torch.as_tensor(item["input_ids"]) for item in items]
    labels = [torch.as_tensor(item["labels"]) for item in items]
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
    }


def original(part: Mapping[str, Any]) -> Mapping[str, Any]:
    """The forget rows themselves, whether or not they come paired with alternates."""
    return part.get("original", part)


def examples_of(batch: Mapping[str, Any]) -> list[Example]:
    """The rows without their padding. A row with no labelled token has no place in any loss, and is left out.

    A row runs from its first attended token to its last labelled one. The mask is not read in between:
    made from `ids != pad`, it hides real end tokens when the pad token is the end token.
    """
    starts = [0] * len(batch["input_ids"])
    if "attention_mask" in batch and batch["attention_mask"].numel():
        starts = batch["attention_mask"].long().argmax(-1).tolist()
    examples = []
    # The harness's last chunk of a text can be empty, and padding takes its dtype, float32, if it comes first.
    for ids, labels, start in zip(
        batch["input_ids"].long().tolist(), batch["labels"].tolist(), starts, strict=True
    ):
        labelled = tuple(at for at, label in enumerate(labels[start:]) if at and label != IGNORED)
        if labelled:
            examples.append(Example(tuple(ids[start : start + labelled[-1] + 1]), labelled))
    return examples


def all_examples(dataset: Any, part: str) -> list[Example]:
    """Every forget or retain row of a data set, without disturbing the draws of training."""
    with torch.random.fork_rng(devices=[]):
        rows = getattr(dataset, part, None)
        items = (
            [rows[i] for i in range(len(rows))] if rows else [dataset[i][part] for i in range(len(dataset))]
        )
    examples = [example for item in items for example in examples_of(collate([original(item)]))]
    if not examples:
        raise InputError(f"No {part} row has a labelled token; check the data and its maximum length.")
    return examples


def split(batch: Mapping[str, Any], size: int) -> Iterator[dict[str, Any]]:
    """Micro-batches of `size` rows, each with no more padding than the collator would have given it."""

    def rows(part: Mapping[str, Any], start: int) -> dict[str, Any]:
        if "input_ids" not in part:
            return {key: rows(value, start) for key, value in part.items()}
        cut = {key: value[start : start + size] for key, value in part.items()}
        used = (cut["attention_mask"].bool() | (cut["labels"] != IGNORED)).any(0).nonzero()
        columns = slice(int(used[0]), int(used[-1]) + 1)
        return {
            key: value[:, columns].contiguous() if value.dim() > 1 else value for key, value in cut.items()
        }

    for start in range(0, len(original(batch["forget"])["input_ids"]), size):
        yield rows(batch, start)
