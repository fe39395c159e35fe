"""Keep a speech training run from running out of GPU memory.

Names load on first use, so that ``import memguard`` does not pay for torch, Lightning or Lhotse.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from memguard._version import __version__ as __version__

if TYPE_CHECKING:
    from memguard.adapters.lightning import MemGuard as MemGuard
    from memguard.adapters.plain import Guard as Guard
    from memguard.adapters.plain import StepResult as StepResult
    from memguard.adapters.protect import protect as protect
    from memguard.adapters.transformers import guard_trainer as guard_trainer
    from memguard.batches.layout import Layout as Layout
    from memguard.batches.registry import register_layout as register_layout
    from memguard.batches.registry import signature_of as signature_of
    from memguard.batches.registry import split_batch as split_batch
    from memguard.batches.signature import Example as Example
    from memguard.batches.signature import Signature as Signature
    from memguard.diagnostics.oom import is_oom as is_oom
    from memguard.errors import MemGuardError as MemGuardError
    from memguard.errors import UnknownLayoutError as UnknownLayoutError
    from memguard.formats.dump import Dump as Dump
    from memguard.formats.dump import load_dump as load_dump
    from memguard.memory.model import MemoryModel as MemoryModel
    from memguard.sampling.cuts import MemoryBucketingSampler as MemoryBucketingSampler
    from memguard.sampling.samplers import MemoryBatchSampler as MemoryBatchSampler
    from memguard.splitting.step import is_trial as is_trial
    from memguard.splitting.step import whole_batch as whole_batch

_HOMES = {
    "Dump": "formats.dump",
    "Example": "batches.signature",
    "Layout": "batches.layout",
    "Guard": "adapters.plain",
    "MemGuard": "adapters.lightning",
    "MemGuardError": "errors",
    "MemoryBatchSampler": "sampling.samplers",
    "MemoryBucketingSampler": "sampling.cuts",
    "MemoryModel": "memory.model",
    "Signature": "batches.signature",
    "StepResult": "adapters.plain",
    "UnknownLayoutError": "errors",
    "guard_trainer": "adapters.transformers",
    "is_oom": "diagnostics.oom",
    "is_trial": "splitting.step",
    "load_dump": "formats.dump",
    "protect": "adapters.protect",
    "register_layout": "batches.registry",
    "signature_of": "batches.registry",
    "split_batch": "batches.registry",
    "whole_batch": "splitting.step",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'memguard' has no attribute {name!r}")
    return getattr(import_module(f"memguard.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
