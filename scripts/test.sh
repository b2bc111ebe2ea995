#!/usr/bin/env bash
# Runs the tests with the given arguments for pytest, after installing what they need.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/venv.sh"
install_extras
cd "$root"
OMP_NUM_THREADS=1 exec "$python" -m pytest --numprocesses=logical --maxprocesses=4 --dist=loadfile "$@"
