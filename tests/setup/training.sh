#!/bin/sh
# training.sh [--with-model]
# Installs the training stacks on top of the tests' PyTorch, and prints their Python.
set -eu

packages="transformers==5.27.1 accelerate==1.16.0 lightning==2.6.6 deepspeed==0.20.4 setproctitle==1.3.8"
packages="$packages ipykernel==7.4.0"
here=$(cd "$(dirname "$0")" && pwd)
home=${PROFD_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/profd-test}/training
torch=$("$here/../../scripts/setup-torch.sh")

if [ "$(cat "$home/installed" 2>/dev/null)" != "$packages" ]; then
    echo "Installing $packages in $home" >&2
    "$torch" -m venv --clear "$home"
    # Not --system-site-packages: if PyTorch is itself in a venv, that would name the wrong Python's.
    site='import sysconfig; print(sysconfig.get_path("purelib"))'
    "$torch" -c "$site" >"$("$home/bin/python" -c "$site")/torch.pth"
    # shellcheck disable=SC2086 # a list of words
    "$home/bin/pip" install --quiet --no-compile $packages >&2
    echo "$packages" >"$home/installed"
fi
if [ "${1-}" = --with-model ] && [ ! -e "$home/distilgpt2/model.safetensors" ]; then
    echo "Downloading distilgpt2 (350 MB) from Hugging Face" >&2
    "$home/bin/python" -c 'import sys, huggingface_hub as hub
for name in "config.json", "model.safetensors":
    hub.hf_hub_download("distilbert/distilgpt2", name, local_dir=sys.argv[1])' "$home/distilgpt2" >&2
fi
echo "$home/bin/python"
