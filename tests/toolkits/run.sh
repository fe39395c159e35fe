#!/bin/sh
# Runs the tests on ESPnet, SpeechBrain and TRL, in an environment laid over the active one, whose torch it shares.
# TOOLKITS_VENV says where to keep it. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/../.."
venv="${TOOLKITS_VENV:-${TMPDIR:-/tmp}/memguard-toolkits}"

if [ ! -e "$venv/ready" ]; then
    . tests/overlay.sh
    make_overlay
    # Their own requirements would bring another torch, and much that these tests never import.
    add_packages --no-deps espnet==202511 speechbrain==1.1.2 trl==1.21.0 peft==0.22.0
    add_packages datasets humanfriendly hyperpyyaml joblib librosa torch-complex typeguard
    # SpeechBrain imports torchaudio, which has no build for this torch, and its encoders use none of it.
    echo '__version__ = "2.9.0"' > "$own/torchaudio.py"
    touch "$venv/ready"
fi

export PYTHONPATH="$PWD/src" OMP_NUM_THREADS=1
"$venv/bin/python" -c "import espnet2, speechbrain, trl" # Or the tests would be skipped, and that would pass.
exec "$venv/bin/python" -m pytest tests/toolkits "$@"
