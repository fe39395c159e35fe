"""What the server that forks the ranks imports, so that no rank has to."""

import gc

import lhotse  # noqa: F401
import torch._dynamo
import torch.distributed.fsdp
import torch.distributed.tensor  # noqa: F401

import memguard

for name in memguard.__all__:
    getattr(memguard, name)
gc.freeze()
