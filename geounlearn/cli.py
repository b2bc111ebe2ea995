"""The command line: `geounlearn COMMAND key=value ...` calls the Python function of that name.

A command's config class gives the keys, their types, their defaults and their help.
"""

import errno
import io
import json
import logging
import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

import geounlearn
from geounlearn.commands.base import described
from geounlearn.commands.methods import METHODS, function_of
from geounlearn.errors import GoalMissed, InputError, choose, first_line, is_out_of_memory, unknown
from geounlearn.extensions import Plugins

COMMANDS: dict[str, Any] = {name: getattr(geounlearn, name) for name in geounlearn.__all__ if name.islower()}
_ROWS = """Rows come from a file (JSON, JSON Lines, CSV, TSV, Parquet, text), a folder or a hub data set, with options:
    rows.csv::question=prompt,answer=reply    locuslab/TOFU::config=forget01,split=train    book.txt::as=lines"""
GOAL_MISSED = 3
"""The exit status of a run that saved its model. Any other failure has 1."""
_MEMORY_KEYS = "micro_batch_size batch_size gradient_checkpointing parallel dtype cache_gb workers"


def _overview() -> str:
    return "\n".join(
        [
            "usage: geounlearn COMMAND key=value ...   (COMMAND --help lists its keys)\n",
            *(f"  {name:10}{str(function.__doc__).splitlines()[0]}" for name, function in COMMANDS.items()),
            "\nExample:\n    geounlearn study preset=quick out=results",
        ]
    )


def _help(name: str, command: Any, words: Sequence[str]) -> str:
    fields = command.config.model_fields
    required = [f"{key}=..." for key, field in fields.items() if field.is_required()]
    usage = " ".join(["usage: geounlearn", name, *required, "[key=value ...]"])
    plugins = Plugins(**_arguments(Plugins, [word for word in words if word.startswith("plugins=")])).plugins
    groups = command.config.more_keys(plugins).items()
    more = "\n".join(f"{title}\n{described(keys)}".rstrip() for title, keys in groups)
    takes_rows = any("rows" in field.metadata for field in fields.values())
    return "\n\n".join(filter(None, [usage, command.__doc__, more, _ROWS * takes_rows]))


def _kinds(hint: Any) -> set[Any]:
    """The types in a hint, at any depth."""
    parts = (part for part in get_args(hint) if isinstance(part, type) or get_origin(part))
    return {get_origin(hint) or hint}.union(*map(_kinds, parts))


def _value(key: str, text: str, field: FieldInfo | None) -> Any:
    """Text stays as typed, apart from quotes around it. Numbers, lists and null follow Hydra's grammar."""
    kinds = _kinds(field.annotation) if field else {str, list, dict}
    is_nested = {"[": list, "{": dict}.get(text[0]) in kinds
    if kinds & {str, Any, Literal} and text != "null" and not is_nested:
        if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" and text.count(text[0]) == 2:
            return text[1:-1]
        with suppress(ValueError):  # A key of a method or of a preset has a type that is not known here.
            return text if field else json.loads(text)
        return text

    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        override = OverridesParser.create().parse_override(f"key={text}")
    except HydraException as error:
        raise InputError(
            f"Cannot read {key}={text}; write it as Hydra does, with quotes around text."
        ) from error
    if override.is_sweep_override():
        raise InputError(f"{key}={text} gives several values; give one, or a list in [brackets].")
    return override.value()


def _misformed(word: str, following: Sequence[str]) -> InputError:
    if not word.startswith("-") or not word.strip("-"):
        return InputError(
            f"Cannot read {word!r}; write each argument as key=value, with no space, or in quotes if it has one."
        )
    name, _, text = word.lstrip("-").partition("=")
    text = text or next((value for value in following[:1] if "=" not in value and value[:2] != "--"), "true")
    return InputError(
        f"Cannot read {word!r}; write it as key=value: {name.replace('-', '_')}={shlex.quote(text)}"
    )


def _arguments(kind: Any, words: Sequence[str]) -> dict[str, Any]:
    arguments = {}
    for index, word in enumerate(words):
        name, _, text = word.lstrip("+").partition("=")
        if not name or not text or name.startswith("-"):
            raise _misformed(word, words[index + 1 :])
        if name not in kind.model_fields and kind.model_config["extra"] != "allow":
            raise unknown("key", name, kind.model_fields)
        arguments[name] = _value(name, text, kind.model_fields.get(name))
    return arguments


def parse(command: Any, words: Sequence[str]) -> dict[str, Any]:
    arguments, fields = _arguments(command.config, words), command.config.model_fields
    required = [name for name, field in fields.items() if field.is_required()]
    if missing := [f"{name}=" for name in required if name not in arguments]:
        raise InputError(f"This command needs {' and '.join(missing)}; see --help.")
    return arguments


def resolve(words: Sequence[str]) -> tuple[str, Any, list[str]]:
    """The command as it is typed, its function, and the words that are the function's."""
    name, *rest = words
    command = choose("command", name, COMMANDS)
    named = [word for word in rest if word.lstrip("+").startswith("method=")]
    if name == "unlearn":
        method = _arguments(command.config, named).get("method")
        command = function_of(method, command, [word.lstrip("+").partition("=")[0] for word in rest])
        name += "".join(f" method={key}" for key, function in METHODS.items() if function is command)
        rest = [word for word in rest if word not in named]
    return name, command, rest


def _message(error: Exception, command: Any) -> str | None:
    """The line for a failure that the user can mend. Any other is our fault, and keeps its traceback."""
    if isinstance(error, InputError):
        return str(error)
    if is_out_of_memory(error):
        cause = ". ".join(first_line(error).split(". ")[:2])
        keys = command.config.model_fields if command else ()
        saving = ", ".join(f"{key}=" for key in _MEMORY_KEYS.split() if key in keys)
        return f"Out of memory ({cause}); free some{saving and f', or see {saving} in --help'}."
    # safetensors gives the system's words for a full disk in an error of its own.
    if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)):
        return f"There is no room to write ({first_line(error)}); free some, or give another out=."
    if isinstance(error, OSError) and error.filename:
        return f"Cannot use {error.filename} ({error.strerror}); check the path and its permissions."
    if isinstance(error, RuntimeError) and "determine home directory" in str(error):
        return "A path starts with ~ and names no user; write ~/ for your home folder."
    return None


def main(words: Sequence[str] | None = None) -> None:
    words = sys.argv[1:] if words is None else words
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A finished run must not fail on printing a ±.
    logger = logging.getLogger("geounlearn")
    logger.handlers, logger.propagate = [logging.StreamHandler(sys.stdout)], False
    logger.setLevel(logging.INFO)
    asks_help = list(words[:1]) == ["help"] or bool({"-h", "--help"} & set(words))
    words = [word for word in words if not asks_help or word not in ("help", "-h", "--help")]
    command = None
    try:
        if not words:
            print(_overview())
        elif words == ["--version"]:
            print("geounlearn", version("geounlearn"))
        else:
            name, command, rest = resolve(words)
            if asks_help:
                print(_help(name, command, rest), flush=True)
            else:
                command(**parse(command, rest))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    except GoalMissed as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(GOAL_MISSED)
    except BrokenPipeError:
        if not asks_help:
            raise
        os._exit(0)  # As in `--help | head`. An orderly exit would write to the pipe again.
    except Exception as error:
        if (message := _message(error, command)) is None:
            raise
        sys.exit(f"error: {message}")
