#!/bin/sh
# Runs the NeMo tests in an environment of their own, since NeMo pins Lightning 2.4. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/../.."
venv="${NEMO_VENV:-${TMPDIR:-/tmp}/memguard-nemo}"

if [ ! -e "$venv/ready" ]; then
    python3 -m venv "$venv"
    "$venv/bin/pip" install torch==2.13.0
    "$venv/bin/pip" install "nemo_toolkit[asr]==3.0.0" hypothesis pytest pytest-timeout --editable .
    touch "$venv/ready"
fi
export MEMGUARD_TEST_LIGHTNING=lightning.pytorch OMP_NUM_THREADS=1 NUMBA_NUM_THREADS=1
exec "$venv/bin/python" -m pytest tests/nemo "$@"
