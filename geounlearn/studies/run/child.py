"""One piece of a study in a process of its own: a trial on several GPUs, or a script of the harness.

python -m geounlearn.studies.run.child ORDER.json [SCRIPT.py WORD ...]
python -m geounlearn.studies.run.child - SCRIPT.py WORD ...
"""

import os
import sys
import threading
from pathlib import Path


def _end_with_the_study() -> None:
    """The study holds our standard input open. If it is killed, we must not go on writing in its folder."""
    while os.read(0, 1):
        pass
    os._exit(1)


def main(order: str, *command: str) -> None:
    threading.Thread(target=_end_with_the_study, daemon=True).start()

    from geounlearn.plugins.checkout import run_script

    if order == "-":
        return run_script(command)

    from geounlearn.distributed.processes import Processes
    from geounlearn.storage.files import store
    from geounlearn.studies.run.execution import read_order
    from geounlearn.studies.run.hosted import Hosted
    from geounlearn.studies.run.local import OUTCOME
    from geounlearn.studies.run.workers import make_runner

    processes = Processes.launched()
    space, execution, (trial,) = read_order(Path(order))
    folder = Path(order).parent
    runner = make_runner(space, execution)
    result = runner.observe(trial, command) if isinstance(runner, Hosted) else runner.train(trial, folder)
    if processes.is_first:
        store(folder / OUTCOME, result)


if __name__ == "__main__":
    main(*sys.argv[1:])
