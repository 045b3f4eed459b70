#!/bin/sh
# Installs the Python linter, and prints its path.
set -eu

home=${PROFD_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/profd-test}/ruff

if [ ! -x "$home/bin/ruff" ]; then
    python3 -m venv "$home"
    "$home/bin/pip" install --quiet 'ruff==0.14.*' >&2
fi
echo "$home/bin/ruff"
