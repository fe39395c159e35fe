"""The toy model without Lightning, and the parts of a loop like icefall's."""

from collections import defaultdict

import torch
from torch import nn

from memguard import Guard
from tests.toy import FEATURES, MOST_EXAMPLES, ROOMY, SPIKE_BYTES, VOCABULARY, Spike


class Net(nn.Module):
    """Gives each example's loss. ``spike(ids)`` gives "forward" or "backward" for an OOM there. ``tally`` gets a
    gradient for each example that is trained."""

    def __init__(self, spike=None, width=16, spike_bytes=SPIKE_BYTES):
        super().__init__()
        torch.manual_seed(0)
        self.spike, self.spike_bytes = spike, spike_bytes
        self.front, self.embed = nn.Linear(FEATURES, width), nn.Embedding(VOCABULARY, width)
        self.join = nn.Linear(width, VOCABULARY)
        self.tally = nn.Parameter(torch.zeros(MOST_EXAMPLES))
        self.register_buffer("scale", torch.ones(()))

    def forward(self, batch):
        rows, device = ids_of(batch), self.tally.device
        place = self.spike and self.spike(rows)
        features, tokens = batch["features"].to(device), batch["tokens"].to(device)
        frame_lens, token_lens = batch["feature_lens"].to(device), batch["token_lens"].to(device)
        sizes = (self.spike_bytes * (place == phase) for phase in ("forward", "backward"))
        hidden = Spike.apply(self.front(features), *sizes)
        joint = self.join((hidden[:, :, None] + self.embed(tokens)[:, None]).tanh()).float() * self.scale
        losses = -joint.log_softmax(-1).gather(-1, tokens[:, None, :, None].expand(*joint.shape[:3], 1))[..., 0]
        frame_mask = torch.arange(joint.shape[1], device=device) < frame_lens[:, None]
        token_mask = torch.arange(joint.shape[2], device=device) < token_lens[:, None]
        losses = (losses * frame_mask[..., None]).sum(1) / frame_lens[:, None] * token_mask
        return losses.sum(1) + (self.tally[rows] - self.tally[rows].detach())


class Metrics(defaultdict):
    """Like icefall's ``MetricsTracker``."""

    def __init__(self):
        super().__init__(int)

    def __add__(self, other):
        total = Metrics()
        for name, value in [*self.items(), *other.items()]:
            total[name] += value
        return total


def ids_of(batch):
    return [int(index) for index in batch["ids"]]


def summed(model):
    def compute_loss(batch):
        loss, info = model(batch).sum(), Metrics()
        info["frames"] = int(batch["feature_lens"].sum())
        info["utterances"] = len(batch["ids"])
        info["loss"] = loss.item()
        info["duration"] = int(batch["feature_lens"].sum()) / 100
        return loss, info

    return compute_loss


def crowded(place, rows=None, most=2):
    """An OOM in each batch of over ``most`` examples, or only in those that hold one of ``rows``."""
    return lambda ids: place if len(ids) > most and (rows is None or set(rows) & set(ids)) else None


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=2**-7)


def guarded(folder, model, optimizer, **options):
    return Guard(model, optimizer, **{"memory_limit": ROOMY, "dump_dir": folder / "memguard", **options})


class Unguarded:
    """What each call of a guard stands for."""

    def __init__(self, backward=torch.Tensor.backward):
        self._backward = backward

    def batches(self, loader):
        return loader

    def backward(self, batch, compute_loss):
        returned = compute_loss(batch)
        loss, outputs = returned if isinstance(returned, tuple) else (returned, None)
        self._backward(loss)
        return type("Result", (), {"loss": loss.detach(), "outputs": outputs})

    @torch.no_grad()
    def evaluate(self, batch, fn):
        return fn(batch)


def weights_of(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()]).cpu()


def assert_same_training(found, expected):
    assert not torch.equal(expected, weights_of(Net()))
    assert torch.equal(found, expected)


def times_trained(model, count):
    """After ``sgd`` on a summed loss."""
    return (model.tally.detach()[:count] * -(2**7)).round().int().tolist()
