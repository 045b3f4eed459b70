#!/bin/sh
# setup-conda.sh NAME PACKAGE...: installs from conda-forge into the cache's folder NAME, and prints that.
set -eu

home=${PROFD_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/profd-test}/$1
shift

if [ ! -e "$home/installed" ]; then
    command -v micromamba >/dev/null || { echo "Install micromamba, which fetches $* from conda-forge" >&2; exit 1; }
    rm -rf "$home"
    micromamba create --yes --quiet --prefix "$home" --override-channels --channel conda-forge "$@" >&2
    touch "$home/installed"
fi
echo "$home"
