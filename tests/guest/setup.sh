#!/bin/sh
# Unpacks QEMU, BusyBox and Debian's own kernel into the test cache, and prints that folder.
# They are not installed, so the machine's packages and boot files stay as they are.
set -eu

home=${PROFD_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/profd-test}/guest

if [ ! -e "$home/unpacked" ]; then
    rm -rf "$home"
    mkdir -p "$home/debs/partial"
    cd "$home/debs"
    kernel=$(apt-cache depends linux-image-cloud-amd64 | sed -n 's/.*Depends: \(linux-image.*\)/\1/p')
    [ -n "$kernel" ] || { echo "The guest tests need Debian's package lists: run apt-get update" >&2; exit 1; }
    needed=$(apt-get install --simulate --no-install-recommends qemu-system-x86 | awk '/^Inst/ { print $2 }')
    # shellcheck disable=SC2086 # a list of words
    apt-get download -qq "$kernel" busybox-static qemu-system-x86 qemu-system-data seabios $needed >&2
    for package in *.deb; do dpkg -x "$package" "$home"; done
    rm -rf "$home/debs"
    touch "$home/unpacked"
fi
echo "$home"
