#!/bin/sh
# Installs the library that drives Chromium in the tests, and prints its folder.
set -eu

version=1.56.1
cache=${PROFD_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/profd-test}
home=$cache/playwright-$version

mkdir -p "$cache"
# Tests that run in parallel all come here at once.
exec 9>"$home.lock"
flock 9
# npm writes this file last.
if [ ! -f "$home/package-lock.json" ]; then
    npm install --prefix "$home" "playwright-core@$version" >&2
fi
echo "$home/node_modules/playwright-core"
