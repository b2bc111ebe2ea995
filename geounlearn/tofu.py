"""The splits of TOFU (Maini et al., 2024), from a folder or from the hub."""

from pathlib import Path

from geounlearn.tables import Record, read_hub, read_table

HUB_NAME = "locuslab/TOFU"
ROWS_PER_AUTHOR = 20


def read_split(data: str | Path, split: str) -> list[Record]:
    """`data` is a hub name, or a folder that holds `<split>.json`."""
    folder = Path(data).expanduser()
    if folder.is_dir():
        return read_table(folder / f"{split}.json", f"the TOFU split {split}")
    return read_hub(str(data), split, "train")
