#!/bin/sh
# check.sh PROCESSOR: in the root with the oldest glibc, installs the tarball and the wheel as docs/install.md says, and
# records with each. It leaves a capture and its report in /work, and reports on the other processor's.
set -eu

cd /tmp
python=/python/bin/python3
$python -c 'import os; assert os.confstr("CS_GNU_LIBC_VERSION") == "glibc 2.28"'
cat >job.py <<'END'
import time

def train_step():
    end = time.thread_time() + 0.1
    while time.thread_time() < end:
        sum(range(1000))

for _ in range(10):
    train_step()
END

# check NAME FOLDER
check() {
    "$2/profd" --version
    "$2/profctl" run --strict -o "$1" -- $python job.py >summary
    "$2/profctl" report "$1" --view functions >table
    grep -q train_step table || { cat summary table; exit 1; }
    "$2/profctl" env --install "/tmp/$1-library" >/dev/null
    $python -c "import ctypes; ctypes.CDLL('/tmp/$1-library/libprofd_inject.so').InitializeInjection"
    echo "ok $1"
}

mkdir local
tar -x -z -f /work/profd-*-"$1"-linux.tar.gz -C local --strip-components 1
check tarball local/bin

$python -m venv --system-site-packages --without-pip environment
environment/bin/python -m pip install --quiet --no-index /work/profd-*_"$1".whl
check wheel environment/bin

# A report quotes the source only on the machine that recorded it.
$python -c 'import socket; socket.sethostname("elsewhere")'
cat wheel/*.profd >"/work/$1.profd"
for capture in /work/*.profd; do
    for view in summary functions; do local/bin/profctl report "$capture" --view $view; done >"${capture%.profd}.read-on-$1"
done
