#!/bin/sh
# Runs tests on the lowest versions that pyproject.toml allows, laid over the active environment. That keeps its
# torch, and its Lhotse, since the samplers of Lhotse before 1.33 do not work with a recent torch.
# Needs Python 3.11, the newest that they all have wheels for. Arguments go to pytest, in place of the quick selection.
set -eu
cd "$(dirname "$0")/.."
pins=$(python -c '
import tomllib
for line in tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"]:
    if ">=" in line and not line.startswith(("torch", "lhotse")):
        print(line.replace(">=", "=="))')
lightning=$(echo "$pins" | sed -n 's/^pytorch-//p')
overlay="${TMPDIR:-/tmp}/memguard-lowest-$(echo "$pins" | cksum | cut -d' ' -f1)"

if [ ! -e "$overlay/ready" ]; then
    install="python -m pip install --quiet --no-compile --upgrade --target $overlay"
    $install $(echo "$pins" | grep -v lightning)
    $install --no-deps "pytorch-$lightning" "$lightning" # Or pip would fetch another torch.
    touch "$overlay/ready"
fi
export PYTHONPATH="$PWD/src:$overlay"

[ $# -gt 0 ] && exec python -m pytest "$@"
python -m pytest -q tests/trainer/test_callback.py tests/trainer/test_evaluation.py tests/cli/test_report.py \
    tests/stacks/test_ecosystem.py tests/stacks/test_tuner.py
MEMGUARD_TEST_LIGHTNING=lightning.pytorch python -m pytest -q tests/trainer/test_failures.py \
    tests/stacks/test_refit.py tests/sampling/test_guarded.py tests/sampling/test_resume.py tests/sampling/test_iterators.py \
    -k 'test_failures or test_refit or adopting or mid_epoch or after_validation'
