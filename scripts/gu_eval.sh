#!/usr/bin/env bash
# Runs `geounlearn study` with the given arguments, after installing it if need be.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/venv.sh"
exec "$python" -m geounlearn study "$@"
