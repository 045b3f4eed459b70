#!/bin/sh
# Installs real servers, and prints the folder that holds them. llama.cpp needs micromamba.
set -eu

packages="fastapi==0.170.4 uvicorn==0.58.0 uvloop==0.24.0 httptools==0.9.0 onnxruntime==1.32.0"
packages="$packages huggingface_hub==2.8.0 gguf==0.19.0"
home=${PROFD_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/profd-test}/servers

if [ "$(cat "$home/installed" 2>/dev/null)" != "$packages" ]; then
    echo "Installing $packages and llama.cpp in $home" >&2
    python3 -m venv --clear "$home/py"
    # shellcheck disable=SC2086 # a list of words
    "$home/py/bin/pip" install --quiet --no-compile $packages >&2
    "$home/py/bin/python" -c 'import sys, huggingface_hub as hub
hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", local_dir=sys.argv[1])' "$home/minilm" >&2
    micromamba create --quiet --yes --prefix "$home/llama" --override-channels --channel conda-forge 'llama.cpp=9222=cpu*' >&2
    echo "$packages" >"$home/installed"
fi
echo "$home"
