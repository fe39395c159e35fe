"""``keep_batches`` on NeMo's CTC model under DDP, whose encoder by default sends a collective in every forward."""

from unittest import mock

import torch

from memguard import MemGuard
from tests.nemo import tiny
from tests.nemo.ranks import ddp, run_ranks
from tests.toy import events, trainer

ENCODER = {"n_layers": 2, "ff_expansion_factor": 384, "conv_norm_type": "layer_norm"}


def update(folder, corpus, *guards):
    """Only the third step logs a WER."""
    options = {"max_steps": 4, "limit_val_batches": 0, "log_every_n_steps": 3, "use_distributed_sampler": False}
    fitter, data = trainer(folder, *guards, **options, **ddp()), tiny.asr_data(corpus, max_duration=0.9)
    with mock.patch.dict(tiny._ENCODER, ENCODER, sync_max_audio_length=True):
        model = tiny.ctc(corpus, fitter, data | {"batch_size": 8})
    model.setup_optimization({"name": "sgd", "lr": 0.01})
    start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    fitter.fit(model)
    return (torch.nn.utils.parameters_to_vector(model.parameters()).detach() - start).tolist()


def compare(rank, folder, corpus):
    guard = MemGuard(memory_limit=("16MiB", "1GiB")[rank], keep_batches=True)
    return update(folder, corpus), update(folder, corpus, guard)


def test_ranks_with_different_memory_get_an_unguarded_runs_update(tmp_path, tmp_path_factory):
    for outcome in run_ranks(compare, tmp_path, tiny.corpus(tmp_path_factory)):
        expected, found = map(torch.tensor, outcome.value)
        assert torch.dist(found, expected) < 1e-3 * expected.norm()
    assert [step["pieces"] > 1 for step in events(tmp_path, "step")] == [True] * 4
