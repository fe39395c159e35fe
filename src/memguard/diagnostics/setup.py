"""What the user already has, so that no remedy recommends it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Setup:
    """The defaults are for a run of which nothing is known."""

    #: Whoever turned them on.
    has_expandable_segments: bool = False
    #: ``allocator="auto"``.
    has_auto_allocator: bool = False
    #: One of memguard's samplers makes the batches of this stage, and the guard resizes them.
    has_sampler: bool = False
    has_signature_fn: bool = False
    #: The guard saw the batch. In a script with no DataLoader it does not.
    has_batch: bool = True
    #: The failure ends the run, so the sampler learns nothing from it.
    is_stopping: bool = False
    #: FSDP or DeepSpeed.
    is_sharded: bool = False
    #: The guard's own pools, which torch's message counts among the private ones.
    host_reserve_bytes: int = 0
    #: ``CUDA_LAUNCH_BLOCKING=1``.
    has_blocking_launches: bool = False


UNKNOWN_SETUP = Setup()
