#!/bin/sh
# Installs PyTorch for the demo and the tests, and prints the path of its Python.
set -eu

home=${PROFD_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/profd-test}/torch

if [ ! -e "$home/installed" ]; then
    rm -rf "$home"
    if command -v micromamba >/dev/null; then
        echo "Installing PyTorch from conda-forge (about 335 MB) in $home" >&2
        micromamba create --yes --quiet --prefix "$home" --override-channels --channel conda-forge \
            python=3.12 pytorch-cpu numpy >&2
    else
        echo "Installing PyTorch from PyPI (about 3 GB; with micromamba it is a tenth) in $home" >&2
        python3 -m venv "$home"
        "$home/bin/pip" install --quiet torch numpy >&2
    fi
    touch "$home/installed"
fi
echo "$home/bin/python"
