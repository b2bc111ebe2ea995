"""The error that users are meant to read, and the checks that raise it."""

import difflib
import math
from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


class InputError(ValueError):
    """A mistake that the user can mend. The message is one line: the cause, then the remedy."""


def unknown(kind: str, name: object, valid: Iterable[str]) -> InputError:
    """The error for a name outside `valid`, with the nearest valid one."""
    names = list(valid)
    nearest = difflib.get_close_matches(str(name), names, n=1)
    hint = f" (did you mean {nearest[0]!r}?)" if nearest else ""
    return InputError(f"Unknown {kind} {name!r}{hint}; choose from: {', '.join(names) or 'none'}.")


def choose(kind: str, name: str, options: Mapping[str, T]) -> T:
    """Look `name` up, and answer an unknown one with the valid ones."""
    if name not in options:
        raise unknown(kind, name, options)
    return options[name]


def check_range(name: str, value: float, low: float, high: float = math.inf, *, above: bool = False) -> None:
    """Require a finite number in [low, high], or in (low, high] with `above`."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
    if not is_number or not low <= value <= high or (above and value == low):
        lower = f"above {low:g}" if above else f"of at least {low:g}"
        upper = f" and at most {high:g}" if high < math.inf else ""
        raise InputError(f"{name} is {value!r}; give a number {lower}{upper}.")


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote in one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
