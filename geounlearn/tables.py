"""Reading a file of records, with every scalar kept as the text that was written."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from geounlearn.errors import InputError, choose, first_line

# Lines above one that names a column of ours are a title.
_HEADER = re.compile(r'(^|[,;\t])[\s"]*(question|text|term)[\s"]*([,;\t]|$)', re.IGNORECASE)
_MOST_TITLE_LINES = 10


@dataclass(frozen=True)
class Record:
    """One row of a file. Column names are in lower case, with `_` between words."""

    origin: str
    """Where it stands, for messages: `forget.csv, line 3`."""
    fields: Mapping[str, Any]

    def has(self, column: str) -> bool:
        value = self.fields.get(column)
        return value is not None and (not isinstance(value, str) or bool(value.strip()))

    def text(self, column: str) -> str:
        """A column that must hold one piece of text, without the space around it."""
        if column not in self.fields:
            found = ", ".join(self.fields)
            raise InputError(f"{self.origin} has no column {column!r} (it has: {found}); add or rename it.")
        value = self.fields[column]
        if not self.has(column):
            raise InputError(f"{self.origin} has an empty {column!r}; fill it in or remove the row.")
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            raise InputError(f"{self.origin} has a {type(value).__name__} as {column!r}; give it as text.")
        return str(value).strip()


def column_name(name: object) -> str:
    return "_".join(str(name).lower().split())


def as_record(origin: str, row: object) -> Record:
    if not isinstance(row, Mapping):
        raise InputError(f"{origin} is not an object with named columns; write each row as {{...}}.")
    return Record(origin, _named(origin, row.items()))


def _named(origin: str, cells: Iterable[tuple[object, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in cells:
        column = column_name(name)
        if column and column in fields:
            raise InputError(f"{origin} has the column {column!r} twice; remove or rename one.")
        fields[column] = value
    return fields


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}); check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8.") from error


def _json(path: Path) -> Iterator[Record]:
    """Objects one after another, as in JSON Lines, or arrays of them."""
    text = read_text(path)
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
    non_space = re.compile(r"\S")
    end, line, counted = 0, 1, 0
    while found := non_space.search(text, end):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {error.lineno} is not valid JSON ({error.msg}); mend it."
            ) from error
        if isinstance(value, list):
            yield from (as_record(f"{path}, row {n}", row) for n, row in enumerate(value, 1))
        else:
            yield as_record(f"{path}, line {line}", value)


def _delimited(path: Path) -> Iterator[Record]:
    text = read_text(path)
    lines = io.StringIO(text).readlines()
    filled = [index for index, line in enumerate(lines) if line.strip()][:_MOST_TITLE_LINES] or [0]
    titles = next((index for index in filled if lines and _HEADER.search(lines[index])), filled[0])
    delimiter = max(
        "\t,;" if path.suffix.lower() == ".tsv" else ",;\t", key="".join(lines[titles:][:1]).count
    )
    reader = csv.reader(lines[titles:], delimiter=delimiter, skipinitialspace=True, strict=True)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    header: list[str] | None = None
    try:
        for cells in reader:
            origin = f"{path}, line {titles + reader.line_num}"
            if not any(cell.strip() for cell in cells):
                continue
            if header is None:
                header = cells
            elif any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(
                    f"{origin} has {len(cells)} cells under a header of {len(header)}; "
                    f"name each column, and quote text that holds {delimiter!r}."
                )
            else:
                yield Record(origin, _named(origin, zip(header, cells + [""] * len(header), strict=False)))
    except csv.Error as error:
        raise InputError(
            f"{path}, line {titles + reader.line_num} has a stray quote ({error}); mend it."
        ) from error


def _parquet(path: Path) -> Iterator[Record]:
    from pyarrow import ArrowInvalid, parquet

    try:
        rows = parquet.read_table(path).to_pylist()
    except ArrowInvalid as error:
        raise InputError(f"{path} is not a Parquet file ({first_line(error)}); save it again.") from error
    yield from (as_record(f"{path}, row {n}", row) for n, row in enumerate(rows, 1))


_READERS = {".jsonl": _json, ".json": _json, ".csv": _delimited, ".tsv": _delimited, ".parquet": _parquet}

Table = str | Path | Iterable[Mapping[str, Any]]


def read_table(source: Table, name: str = "rows") -> list[Record]:
    """The records of a file, or of dictionaries in memory, which messages call `name`. Never empty."""
    if isinstance(source, str | Path):
        path = Path(source).expanduser()
        if not path.is_file():
            raise InputError(f"There is no file {str(source)!r} for {name}; check the path.")
        records = list(choose("file type", path.suffix.lower(), _READERS)(path))
        name = str(source)
    else:
        records = [as_record(f"{name}, row {n}", row) for n, row in enumerate(source, 1)]
    if not records:
        raise InputError(f"{name} holds no rows; give at least one.")
    return records


def read_hub(dataset: str, config: str | None, split: str) -> list[Record]:
    """The records of one split of a hub data set."""
    from datasets import load_dataset

    try:
        rows = load_dataset(dataset, config, split=split)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{dataset!r} is no folder, and the hub did not give its {config or split!r} "
            f"({first_line(error)}); give data= a folder that holds the files."
        ) from error
    return read_table(rows, f"{dataset} {config or split}")
