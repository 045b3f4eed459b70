#!/bin/sh
# Runs a test as root, with the tools and the cache of the user who built it.
exec sudo -E env "PATH=$PATH" "HOME=$HOME" "$@"
