"""Output folders and files: nothing that exists is overwritten, and no file is left half written."""

import json
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from geounlearn.errors import InputError


def check_free(out: str | Path | None) -> None:
    """Refuse a path that holds anything. Call it before any long work."""
    path = Path(out).expanduser() if out is not None else None
    if path is not None and path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"out={out} exists and is not an empty folder; give a new one, or move it away.")


def new_folder(out: str | Path | None, command: str) -> Path:
    """Make the empty folder `out`; without one, a new folder under `outputs/`."""
    check_free(out)
    fresh = f"{command}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    path = Path("outputs", fresh) if out is None else Path(out).expanduser()
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise InputError(f"Cannot write to {path} ({error.strerror}); give another out=.") from error
    return path


def write_text(path: Path, text: str) -> None:
    """Write in one step: a reader sees the old file or the whole new one."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, default=str) + "\n")


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """A scratch folder that becomes `path` when the block ends well, so that `path` is whole or absent."""
    partial = path.with_name(f".{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    yield partial
    partial.rename(path)
