#!/bin/sh
# Prints the root of a glibc 2.28 to link against and to run with.
set -eu

home=$("$(dirname "$0")/setup-conda.sh" glibc-2.28 sysroot_linux-64=2.28)
echo "$home/x86_64-conda-linux-gnu/sysroot"
