import json

import pytest

from benchmarks import one_in_ten, rescue
from benchmarks.loops import INTERFACES
from benchmarks.store import Store

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*use of fork")]


def run(capsys, options):
    rescue.main(f"--tiny --repeats 1 --steps 2 {options}".split())
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize(
    ("model", "interface"), [("whisper", "plain"), *(("conformer", interface) for interface in INTERFACES)]
)
def test_a_batch_that_does_not_fit_is_recomputed_to_the_same_gradient(capsys, model, interface):
    (large,) = run(capsys, f"--multiples 2 --shares --models {model} --interfaces {interface}")
    assert (large["later_recomputes"], large["later_offloads"], large["gradient_error"]) == (1, 0, 0)


@pytest.mark.parametrize("model", rescue.MODELS)
def test_a_run_that_fits_gets_no_help(capsys, model):
    (fitting,) = run(capsys, f"--multiples --shares 0.9 --models {model}")
    assert (fitting["recomputes"], fitting["offloads"]) == (0, 0)


def test_memguard_recomputes_one_batch_in_ten(tmp_path, capsys):
    one_in_ten.main(f"--tiny --rounds 1 --models conformer --out {tmp_path}".split())
    ours, checkpointing, _ = Store(tmp_path).read("one_in_ten")
    assert (ours["recomputes"], ours["offloads"]) == (1, 0)
    assert f"**{checkpointing['round_seconds'] / ours['round_seconds']:.2f}**" in capsys.readouterr().out


@pytest.mark.parametrize(("model", "blocks"), [("conformer", 12), ("whisper", 24)])
def test_the_checkpointing_peer_runs_every_block_twice(model, blocks):
    network, calls = rescue.MODELS[model](is_tiny=True), []
    for name, layer in network.named_modules():
        if name.endswith(("first_half", "self_attn")):
            layer.register_forward_hook(lambda *_: calls.append(None))
    one_in_ten.checkpoint_blocks(network)
    network(**network.batch(2, 1.0)).backward()
    assert len(calls) == 2 * blocks
