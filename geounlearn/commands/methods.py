"""`unlearn(method=...)`: the methods besides `gu`, each a function with keys of its own."""

import functools
from collections.abc import Callable, Collection
from typing import Any, ParamSpec, TypeVar, cast

from geounlearn.commands.rome import rome
from geounlearn.commands.subject import subject
from geounlearn.commands.whp import whp
from geounlearn.errors import choose

P = ParamSpec("P")
T = TypeVar("T")

METHODS: dict[str, Callable[..., Any]] = {"rome": rome, "subject": subject, "whp": whp}


def function_of(method: str | None, gu: Callable[..., Any], keys: Collection[str] = ()) -> Callable[..., Any]:
    """Without a method, the key `subject` chooses its own."""
    return choose("method", method or ("subject" if "subject" in keys else "gu"), {"gu": gu, **METHODS})


def with_other_methods(gu: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(gu)
    def unlearn(*args: Any, method: str | None = None, **keys: Any) -> Any:
        return function_of(method, gu, keys)(*args, **keys)

    return cast(Callable[P, T], unlearn)
