"""A process may end right after a collective. As a script: pairs of them, under the worst scheduling."""

import atexit
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.launching import ENVIRONMENT, ROOT

PAIRS = 5


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="later releases park such threads")
@pytest.mark.skipif(not hasattr(os, "SCHED_IDLE"), reason="it needs Linux's scheduler")
def test_gloo_threads_that_run_late_do_not_abort_the_process(tmp_path):
    command = [sys.executable, "-m", __name__, str(tmp_path)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    assert done.stdout.split() == ["0"] * 2 * PAIRS, done.stderr


def hold_the_gil():
    end = time.perf_counter() + 0.05
    while time.perf_counter() < end:
        pass


def pairs(folder):
    import torch
    import torch.distributed as dist

    from geounlearn.distributed.processes import Processes

    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for pair in range(PAIRS):
        children = []
        for rank in range(2):
            if child := os.fork():
                children.append(child)
                continue
            dist.init_process_group("gloo", f"file://{folder}/{pair}", rank=rank, world_size=2)
            for thread in {int(task.name) for task in Path("/proc/self/task").iterdir()} - {os.getpid()}:
                os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
            sys.setswitchinterval(1)
            Processes.launched().sum(torch.ones(3))
            return
        print(*(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children), flush=True)


if __name__ == "__main__":
    atexit.register(hold_the_gil)  # The first to be registered runs last.
    pairs(sys.argv[1])
