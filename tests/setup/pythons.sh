#!/bin/sh
# Installs the builds of CPython that the tests read stacks from, and lists them in pythons.txt.
set -eu

cache=${PROFD_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/profd-test}
mkdir -p "$cache"
list=$cache/pythons.txt

{
    echo /usr/bin/python3
    for python in "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.*/bin/python3; do
        if "$python" -c 'import sys; sys.exit(not 8 <= sys.version_info[1] <= 15)' 2>/dev/null; then
            echo "$python"
        fi
    done
    if command -v micromamba >/dev/null; then
        for version in 3.8 3.9 3.10 3.11 3.12 3.13 3.13t 3.14 3.14t 3.15; do
            case $version in
                *t) package=python-freethreading=${version%t} ;;
                *) package=python=$version ;;
            esac
            home=$cache/python$version
            [ -x "$home/bin/python3" ] || micromamba create --yes --quiet --prefix "$home" \
                --override-channels --channel conda-forge "$package" >&2
            echo "$home/bin/python3"
        done
    else
        echo "NOT TESTED: conda-forge's CPython 3.8 to 3.15, because micromamba is missing" >&2
    fi
} >"$list.new"
mv "$list.new" "$list"

if [ ! -d "$cache/greenlet" ]; then
    python3 -m venv "$cache/greenlet.venv"
    "$cache/greenlet.venv/bin/pip" --python /usr/bin/python3 install --quiet \
        --target "$cache/greenlet" greenlet >&2
fi
