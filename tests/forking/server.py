"""Imports the libraries, and forks for each process that `site/sitecustomize.py` hands over. It ends with its input."""

import atexit
import gc
import io
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import datasets
import numpy as np
import torch
from hydra._internal.hydra import Hydra

LIBRARIES = [
    "accelerate.commands.launch",
    "deepspeed",
    "deepspeed.runtime.zero.muon.muon_optimizer",  # It imports torch's compiler.
    "faker",
    "matplotlib.figure",
    "peft",
    "scipy.stats",
    "torch.distributed.run",
    "transformers.models.gpt_neox.modeling_gpt_neox",
    "transformers.models.llama.modeling_llama",
    "transformers.trainer",
]
OF_THE_HARNESS = ["lm_eval.models.hf_vlms", "rouge_score.rouge_scorer", "torch.utils.tensorboard"]


def supervise(connection, worker):
    """Tell the client how the worker ended, or end the worker if the client ends first."""

    def end_with_the_client():
        with suppress(OSError):
            connection.recv(1)
        with suppress(ProcessLookupError):
            os.kill(worker, signal.SIGTERM)

    threading.Thread(target=end_with_the_client, daemon=True).start()
    code = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    try:
        connection.sendall(str(code).encode())
    finally:
        os._exit(0)


def serve(listener):
    """Returns only in a worker, with its order."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection:
            if os.fork():
                continue
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            streams = socket.recv_fds(connection, 1, 3)[1]
            with connection.makefile() as file:
                order = json.loads(file.readline())
            if worker := os.fork():
                supervise(connection, worker)
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
                os.close(stream)
            return order
    os._exit(0)


def run(words, path, variables, cwd, dont_write_bytecode):
    # The server's own stream objects remember whether their files could seek.
    sys.stdin = io.TextIOWrapper(io.BufferedReader(io.FileIO(0, closefd=False)))
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(io.FileIO(number, "w", closefd=False), errors=errors, write_through=True)
        for number, errors in [(1, "strict"), (2, "backslashreplace")]
    )
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    sys.dont_write_bytecode = dont_write_bytecode
    if "HF_DATASETS_CACHE" in variables:
        datasets.config.HF_DATASETS_CACHE = Path(variables["HF_DATASETS_CACHE"])
    np.random.seed()
    torch.default_generator.seed()
    if words[0] == "-m":
        sys.argv, sys.path[:] = words[1:], [cwd, *path]
        sys.modules.pop(words[1], None)
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[:] = words, [str(Path(words[0]).resolve().parent), *path]
        runpy.run_path(str(Path(words[0]).absolute()), run_name="__main__")


def status(order):
    try:
        run(**order)
    except SystemExit as exit:
        if isinstance(exit.code, int | None):
            return exit.code or 0
        print(exit.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    else:
        return 0
    return 1


if __name__ == "__main__":
    for name in LIBRARIES + OF_THE_HARNESS * ("OPEN_UNLEARNING_HOME" in os.environ):
        with suppress(ImportError):
            import_module(name)
    # Hydra composes the whole config once more to read `hydra.mode`, which no config here sets.
    Hydra.get_mode = lambda *_, **__: None
    gc.freeze()
    code = status(serve(socket.socket(fileno=int(sys.argv[1]))))
    # As Python ends, but without taking the libraries apart, which is slow and makes Triton report leaks.
    threading._shutdown()
    atexit._run_exitfuncs()
    gc.collect()
    os._exit(code)
