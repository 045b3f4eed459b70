# shellcheck shell=sh
# For login shells: ln -s /usr/share/profd/preload/login.sh /etc/profile.d/profd.sh
export CUDA_INJECTION64_PATH="${CUDA_INJECTION64_PATH:-/usr/lib/profd/libprofd_inject.so}"
export NVTX_INJECTION64_PATH="${NVTX_INJECTION64_PATH:-/usr/lib/profd/libprofd_inject.so}"
