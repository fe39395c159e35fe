#!/bin/sh
# Runs the sampler tests on Lhotse 1, laid over the active environment.
# Arguments go to pytest, in place of the quick selection.
set -eu
cd "$(dirname "$0")/.."
version=1.33.0
overlay="${TMPDIR:-/tmp}/memguard-lhotse-$version"

if [ ! -e "$overlay/ready" ]; then
    python -m pip install --quiet --no-compile --no-deps --upgrade --target "$overlay" "lhotse==$version"
    touch "$overlay/ready"
fi
export PYTHONPATH="$overlay${PYTHONPATH:+:$PYTHONPATH}"

[ $# -gt 0 ] && exec python -m pytest "$@"
exec python -m pytest -q tests/batches/test_k2.py tests/sampling/test_samplers.py tests/sampling/test_pipelines.py \
    tests/sampling/test_loaders.py tests/sampling/test_iterators.py tests/sampling/test_resume.py \
    tests/sampling/test_constraints.py tests/sampling/test_scale.py tests/sampling/test_guarded.py tests/private/test_lhotse.py \
    tests/sampling/test_fused.py tests/sampling/test_turns.py tests/loops/test_steering.py \
    -k 'not two_ranks and (not test_guarded or adopt)'
