"""A small model whose memory grows like a transducer's, and whose loss does not depend on padding."""

import gc
import hashlib
import json
import logging
import os
import random
from importlib import import_module

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from memguard import MemGuard
from memguard.patches import Wrapped

pl = import_module(os.environ.get("MEMGUARD_TEST_LIGHTNING", "pytorch_lightning"))
for package in ("pytorch_lightning", "lightning.pytorch"):
    logging.getLogger(package).setLevel(logging.WARNING)

FEATURES, VOCABULARY, MOST_EXAMPLES = 8, 12, 4096
ROOMY = "1GiB"
#: Past ``ROOMY``, and within its standing reserve. A spike's memory is never touched, so it takes no RAM.
SPIKE_BYTES = 9 * 2**27


def lengths(count, seed=0, frames=(20, 120), tokens_a_frame=(0.05, 0.2)):
    rng = random.Random(seed)
    sizes = [rng.randint(*frames) for _ in range(count)]
    return [(size, max(round(size * rng.uniform(*tokens_a_frame)), 1)) for size in sizes]


class Utterances(torch.utils.data.Dataset):
    def __init__(self, sizes):
        self.sizes = sizes
        self.frames, self.tokens = zip(*sizes, strict=True)

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        frames, tokens = self.sizes[index]
        features = torch.randn(frames, FEATURES, generator=generator)
        return features, torch.randint(1, VOCABULARY, (tokens,), generator=generator), index


def collate(items):
    features, tokens, indices = zip(*items, strict=True)
    return {
        "features": pad_sequence(features, batch_first=True),
        "feature_lens": torch.tensor([len(row) for row in features]),
        "tokens": pad_sequence(tokens, batch_first=True),
        "token_lens": torch.tensor([len(row) for row in tokens]),
        "ids": [str(index) for index in indices],
    }


def loader(sizes, batch_size=8, **options):
    if "batch_sampler" not in options:
        options["batch_size"] = batch_size
    return DataLoader(Utterances(sizes), collate_fn=collate, **options)


class Spike(torch.autograd.Function):
    """Passes its input on, and briefly needs real memory in forward or in backward."""

    @staticmethod
    def forward(ctx, tensor, forward_bytes, backward_bytes):
        ctx.backward_bytes = backward_bytes
        torch.empty(forward_bytes, dtype=torch.uint8, device=tensor.device)
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx, gradient):
        torch.empty(ctx.backward_bytes, dtype=torch.uint8, device=gradient.device)
        return gradient, None, None


class Toy(pl.LightningModule):
    """``spike(batch)`` gives (place, bytes) for a burst of memory: "forward", or "early", "middle" or "late" in
    backward. ``times_trained`` counts, through the gradient, how often each example has been trained."""

    def __init__(self, reduction="mean", width=32, spike=None, checkpointing=None, optimizer="sgd"):
        super().__init__()
        torch.manual_seed(0)
        self.reduction, self.spike, self.checkpointing, self.optimizer_name = reduction, spike, checkpointing, optimizer
        self.front, self.block = nn.Linear(FEATURES, width), nn.Linear(width, width)
        self.embed, self.join = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
        self.tally = nn.Parameter(torch.zeros(MOST_EXAMPLES))
        self.times_trained = torch.zeros(MOST_EXAMPLES, dtype=torch.long)
        self.gradients, self.batches = [], []

    def token_losses(self, batch):
        place, size = (self.spike and self.spike(batch)) or (None, 0)

        def burst(tensor, here):
            if place == "forward" and here == "middle":
                return Spike.apply(tensor, size, 0)
            return Spike.apply(tensor, 0, size) if place == here else tensor

        hidden = burst(self.front(batch["features"]), "late")
        for layer in range(2):  # One block twice, so that its weights get their gradient in two parts.
            if self.checkpointing is None:
                hidden = self.block(hidden).tanh()
            else:
                hidden = checkpoint(self.block, hidden, use_reentrant=self.checkpointing == "reentrant").tanh()
            hidden = burst(hidden, "middle") if layer == 0 else hidden
        tokens = batch["tokens"]
        joint = burst(self.join((hidden[:, :, None] + self.embed(tokens)[:, None]).tanh()), "early")
        losses = -joint.float().log_softmax(-1).gather(-1, tokens[:, None, :, None].expand(*joint.shape[:3], 1))[..., 0]
        frame_mask = torch.arange(joint.shape[1], device=self.device) < batch["feature_lens"][:, None]
        token_mask = torch.arange(joint.shape[2], device=self.device) < batch["token_lens"][:, None]
        return (losses * frame_mask[..., None]).sum(1) / batch["feature_lens"][:, None] * token_mask

    def loss(self, batch):
        rows = torch.tensor([int(index) for index in batch["ids"]], device=self.device)
        losses = self.token_losses(batch).sum(1) + (self.tally[rows] - self.tally[rows].detach())
        count = {"mean": len(losses), "token_mean": batch["token_lens"].sum(), "sum": 1}[self.reduction]
        return losses.sum() / count

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def on_train_batch_start(self, batch, batch_idx):
        if isinstance(batch, dict) and "ids" in batch:
            self.batches.append([int(index) for index in batch["ids"]])

    def on_before_optimizer_step(self, optimizer):
        if self.tally.grad is not None:
            self.times_trained += (self.tally.grad != 0).cpu()
        if len(self.gradients) < 12:  # As lists, which take none of the metered memory.
            self.gradients.append([p.grad.flatten().tolist() for p in self.parameters() if p.grad is not None])

    def configure_optimizers(self):
        if self.optimizer_name == "adam":
            return torch.optim.Adam(self.parameters(), lr=1e-3)
        return torch.optim.SGD(self.parameters(), lr=0.002)


def trainer(folder, *callbacks, **options):
    defaults = {
        "accelerator": "cpu",
        "devices": 1,
        "max_epochs": -1 if "max_steps" in options else 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return pl.Trainer(default_root_dir=folder, callbacks=list(callbacks), **defaults | options)


def fit(folder, model, data, limit=ROOMY, guard=None, **options):
    """Train under a guard, and return the guard."""
    guard = MemGuard(memory_limit=limit, **(guard or {}))
    trainer(folder, guard, *options.pop("callbacks", ()), **options).fit(model, data)
    return guard


def too_many(most, place, size=SPIKE_BYTES):
    """A spike that only batches of more than ``most`` examples meet."""
    return lambda batch: (place, size) if len(batch["ids"]) > most else None


def gradient_error(model, reference):
    """The largest relative error of any parameter's gradient, over the recorded steps."""
    assert len(model.gradients) == len(reference.gradients) > 0
    pairs = [
        (torch.tensor(ours), torch.tensor(theirs))
        for steps in zip(model.gradients, reference.gradients, strict=True)
        for ours, theirs in zip(*steps, strict=True)
    ]
    return max(float((ours - theirs).norm() / theirs.norm().clamp(min=1e-12)) for ours, theirs in pairs)


def what_training_left(model):
    """Its weights and buffers to the bit, and the state of each global generator."""
    tensors = {name: tensor.detach().cpu().reshape(-1).view(torch.uint8) for name, tensor in model.state_dict().items()}
    tensors["torch's generator"] = torch.get_rng_state()
    digests = {name: hashlib.sha256(tensor.numpy().tobytes()).hexdigest() for name, tensor in tensors.items()}
    return digests | {"Python's generator": random.getstate(), "NumPy's generator": np.random.get_state()[1].tolist()}


def seed_generators():
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(1)


def allocate(size_bytes=SPIKE_BYTES):
    torch.empty(size_bytes, dtype=torch.uint8)


def assert_nothing_is_left(*owners):
    """Of a guard: in this thread's dispatcher, in torch's classes, and on these objects."""
    assert torch._C._len_torch_dispatch_stack() == 0
    assert "resize_" not in vars(torch.UntypedStorage)
    assert [name for owner in owners for name, value in vars(owner).items() if isinstance(value, Wrapped)] == []
    for owner in owners:
        assert not any(vars(owner).get(name) for name in ("_compiled_call_impl", "_optimizer_step_pre_hooks"))


def events(folder, kind, rank=0):
    lines = (folder / "memguard" / f"run-rank{rank}.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def dumps(folder):
    return sorted((folder / "memguard").glob("oom-*.pt"))


def empty_gpu_cache():
    """cuBLAS's workspaces may lie in a large segment and keep it, so they are made anew, for forward and backward."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    nn.Linear(16, 16, device="cuda")(torch.ones(16, 16, device="cuda", requires_grad=True)).sum().backward()
