"""Python processes that start as forks of one that has imported the libraries, which saves most of their time.

Within `forked`, `python script.py` and `python -m module` do so, whoever starts them: a test, our code, a shell
script or torchrun. They get their own arguments, variables, folder, streams and seeds, and import geounlearn and the
harness themselves. They share the seed of `hash` and what libraries read from variables on import, and
their ids are not those that their parents see. A test that depends on one of these, or on the order of imports,
must start its processes within `fresh`.
"""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.launching import ENVIRONMENT, ROOT

ADDRESS = "TESTS_FORK_SERVER"


@contextmanager
def serving():
    """Yields the server's socket file, or None beside a GPU: CUDA does not survive a fork."""
    import torch

    if sys.platform != "linux" or torch.cuda.is_available():
        yield None
        return
    with tempfile.TemporaryDirectory() as folder:
        with socket.create_server(address := f"{folder}/forks", family=socket.AF_UNIX) as listener:
            server = subprocess.Popen(
                [sys.executable, "-u", "-m", "tests.forking.server", str(listener.fileno())],
                cwd=ROOT,
                env=os.environ | ENVIRONMENT,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
            )
        with server:
            yield address


@contextmanager
def forked(address):
    with pytest.MonkeyPatch.context() as patch:
        if address:
            patch.setenv(ADDRESS, address)
            patch.setenv("PYTHONPATH", str(Path(__file__).with_name("site")), prepend=os.pathsep)
        yield


@contextmanager
def fresh():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(ADDRESS, raising=False)
        yield
