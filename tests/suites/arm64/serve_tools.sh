#!/bin/bash
# serve_tools.sh FOLDER: runs the tools that ask_host.sh asks for, until it is killed. The compilers build for arm64.
# As in the distributions that Grace hosts run, functions sign their return addresses.
set -u

scripts=$(cd "$(dirname "$0")/../../../scripts" && pwd)

tool() {
    case $1 in
        cc) aarch64-linux-gnu-gcc -mbranch-protection=standard "${@:2}" ;;
        c++) aarch64-linux-gnu-g++ -mbranch-protection=standard "${@:2}" ;;
        # The guest's variables do not get here, and the test of mangled names needs a nightly option.
        rustc) RUSTC_BOOTSTRAP=1 "$("$scripts/setup-rustc.sh" aarch64)" --target aarch64-unknown-linux-gnu -C linker=aarch64-linux-gnu-gcc "${@:2}" ;;
        go) GOARCH=arm64 CGO_ENABLED=1 CC=aarch64-linux-gnu-gcc go "${@:2}" ;;
        node) node "${@:2}" ;;
        *) echo "the host does not run $1" >&2; return 127 ;;
    esac
}

# serve PLACE FOLDER TOOL ARGUMENT...: meanwhile, the folder also has the path of the test's own in the guest.
serve() (
    if [[ $1 == /tmp/profd-test-* ]] && ln -sT "$2" "$1"; then
        link=$1
        trap 'rm "$link"' EXIT
    fi
    cd "$2" && tool "${@:3}"
)

while sleep 0.1; do
    for ready in "$1"/*/ready; do
        request=${ready%/*}
        if [ -e "$ready" ] && [ ! -e "$request/status" ]; then
            mapfile -d '' arguments <"$request/arguments"
            serve "$(<"$request/place")" "$request/folder" "${arguments[@]}" >"$request/output" 2>"$request/errors"
            echo $? >"$request/status"
        fi
    done
done
