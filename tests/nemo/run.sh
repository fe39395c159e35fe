#!/bin/sh
# Runs the NeMo tests on this checkout. NeMo pins Lightning 2.4, so it gets an environment of its own, laid over the
# active one, whose torch it shares. NEMO_VENV says where to keep it. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/../.."
venv="${NEMO_VENV:-${TMPDIR:-/tmp}/memguard-nemo}"

if [ ! -e "$venv/ready" ]; then
    . tests/overlay.sh
    make_overlay
    add_packages "nemo_toolkit[asr]==3.0.0" "peft<=0.18.0"
    touch "$venv/ready"
fi

export PYTHONPATH="$PWD/src" MEMGUARD_TEST_LIGHTNING=lightning.pytorch OMP_NUM_THREADS=1 NUMBA_NUM_THREADS=1
"$venv/bin/python" -c "import nemo" # Or the tests would be skipped, and that would pass.
exec "$venv/bin/python" -m pytest tests/nemo -m "" "$@"
