#!/bin/sh
# Runs the tests on the oldest Python, torch, Lhotse and Lightning that are supported, in an environment of their own.
# PYTHON names a Python 3.10. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
venv="${OLDEST_VENV:-${TMPDIR:-/tmp}/memguard-oldest}"

if [ ! -e "$venv/ready" ]; then
    "${PYTHON:-python3.10}" -m venv "$venv"
    "$venv/bin/pip" install torch==2.8.0 torchaudio==2.8.0 lhotse==1.27.0 pytorch-lightning==2.4.0 lightning==2.4.0 \
        "rich<14" --editable ".[dev]"
    touch "$venv/ready"
fi
export PATH="$venv/bin:$PATH" OMP_NUM_THREADS=1
exec python -m pytest "$@"
