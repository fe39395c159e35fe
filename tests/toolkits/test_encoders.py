import pytest
import torch

from memguard import MemGuard
from tests.toolkits.encoders import ENCODERS
from tests.toy import ROOMY, lengths, loader, pl, trainer


class Recognizer(pl.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def training_step(self, batch, batch_idx):
        return self.network(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)


@pytest.mark.parametrize(("batch_norm", "dropout"), [(False, 0.0), (True, 0.1)])
@pytest.mark.parametrize("toolkit", ENCODERS)
def test_a_run_that_fits_ends_with_the_unguarded_weights(tmp_path, toolkit, batch_norm, dropout):
    def build():
        return ENCODERS[toolkit](batch_norm=batch_norm, dropout=dropout)

    def train(*callbacks):
        network = build()
        trainer(tmp_path, *callbacks).fit(Recognizer(network), loader(lengths(24), batch_size=6))
        return network.state_dict()

    guard = MemGuard(memory_limit=ROOMY)
    guarded = train(guard)
    torch.testing.assert_close(guarded, train(), rtol=0, atol=0)
    assert guard.stats.examples == 24
    assert not torch.equal(guarded["head.weight"], build().head.weight)
    assert any("running_mean" in name for name in guarded) == batch_norm
