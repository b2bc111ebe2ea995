"""Reading the results of the reference or the original model. This imports no numerical library."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from geounlearn.errors import InputError, first_line


def read_results(path: str | Path, benchmark: str, kind: str) -> dict[str, Any]:
    """An `_EVAL.json` of ours or of the harness, or the folder that holds it."""
    file = Path(path).expanduser()
    file = file / f"{benchmark}_EVAL.json" if file.is_dir() else file
    remedy = f"give that model's {benchmark}_EVAL.json"
    try:
        results = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read the {kind}'s results in {file} ({first_line(error)}); {remedy}."
        ) from error
    if not isinstance(results, dict) or not all(isinstance(result, dict) for result in results.values()):
        raise InputError(f"{file} holds no per-row results for the {kind}; {remedy}.")
    return results


def names_results(given: object) -> bool:
    """Whether this is a result file, or a folder that is no model."""
    if not isinstance(given, str | Path):
        return False
    path = Path(given).expanduser()
    return not (path / "config.json").exists() if path.is_dir() else path.is_file() or path.suffix == ".json"


def check_result(result: Any, rows: Mapping[str, int], has_scores: bool, title: str) -> None:
    """`rows` gives the row counts expected: under "forget" and "holdout" for an attack, else under "" alone."""
    try:
        sides = {side: (result[side] if side else result)["value_by_index"].values() for side in rows}
        numbers = [
            result["agg_value"],
            *(row["score"] for values in sides.values() for row in values if has_scores),
        ]
        sound = all(math.isfinite(number) for number in numbers)
    except (KeyError, TypeError, AttributeError):
        sound = False
    if not sound:
        raise InputError(f"{title} has missing or non-finite values; score that model again.")
    for side, values in sides.items():
        if len(values) != rows[side]:
            raise InputError(
                f"{title} has {len(values)} {side or 'forget'} rows and this split has {rows[side]}; "
                "give results for the same split."
            )
