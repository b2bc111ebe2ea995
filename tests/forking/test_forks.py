"""A forked process must not hide a failure, or see another test's surroundings."""

import os
import subprocess
import sys

import pytest

from tests.forking import fresh

pytestmark = pytest.mark.usefixtures("forks")
REPORT = """import atexit, os, sys
atexit.register(print, "ended")
print(sys.argv[1:], os.environ["OWN"], os.getcwd(), input(), "torch" in sys.modules)
"""


def run(folder, code, *words):
    (folder / "script.py").write_text(code)
    given = {"cwd": folder, "env": os.environ | {"OWN": "own"}, "input": "typed"}
    return subprocess.run([sys.executable, *words], **given, capture_output=True, text=True)


@pytest.mark.parametrize("start", [["script.py"], ["-B", "-m", "script"]])
def test_a_fork_has_the_surroundings_of_a_fresh_process(start, fork_server, tmp_path):
    wanted = f"['a b'] own {tmp_path} typed {{}}\nended\n"
    assert run(tmp_path, REPORT, *start, "a b").stdout == wanted.format(bool(fork_server))
    with fresh():
        assert run(tmp_path, REPORT, *start, "a b").stdout == wanted.format(False)


@pytest.mark.parametrize(
    ("code", "statuses", "said"),
    [
        ("raise SystemExit", [0], ""),
        ("raise SystemExit(3)", [3], ""),
        ("raise SystemExit('refused')", [1], "refused"),
        ("1 / 0", [1], "ZeroDivisionError"),
        ("import os; os.kill(os.getpid(), 9)", [137, -9], ""),
    ],
)
def test_a_fork_fails_as_a_fresh_process_does(code, statuses, said, tmp_path):
    done = run(tmp_path, code, "script.py")
    assert done.returncode in statuses and said in done.stderr
