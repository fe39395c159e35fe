"""Small summaries of a block's outputs and weights, by which a replay is compared with its call.

Making and comparing them never waits for the device. Only reading the answer does.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from memguard.memory.footprint import span_of
from memguard.private.torch import norms_of, without_dispatch

# Of an output and of a weight. They are primes, so that a sample does not follow the rows of a tensor.
_SAMPLED_ELEMENTS, _SAMPLED_WEIGHTS = 2039, 509


@torch.no_grad()
def sample_of(outputs: list[Tensor]) -> Tensor:
    """Some elements of each output that has a gradient. The others, such as a cache, may be none of its making."""
    tensors = [each for each in outputs if each.requires_grad and type(each) is Tensor]
    strided = [each for each in tensors if each.layout is torch.strided and not each.is_nested]
    # In the order of memory, or a transposed one would be copied.
    dense = [each.permute(sorted(range(each.ndim), key=each.stride, reverse=True)).flatten() for each in strided]
    parts = [each[:: len(each) // _SAMPLED_ELEMENTS | 1].real.to(dense[0].device) for each in dense]
    return torch.cat(parts).nan_to_num(0, 0, 0) if parts else torch.zeros(0)


def is_off(sample: Tensor, first: Tensor, residual: Tensor, tolerance: float) -> Tensor:
    """By what the block has added to its input, where that is less than its output, as it is under LayerScale."""
    size: Tensor = first.float().norm()
    is_residual = (residual.shape, residual.device) == (first.shape, first.device)
    own_size = (first - residual).float().norm().minimum(size) if is_residual else size
    allowed: Tensor = tolerance * own_size + 2 * torch.finfo(first.dtype).eps * size
    return allowed.lt((sample - first).float().norm())


def can_fingerprint(weight: Tensor) -> bool:
    is_plain = type(weight) in (Tensor, nn.Parameter) and weight.layout is torch.strided and weight.grad_fn is None
    return is_plain and weight.is_floating_point() and weight.itemsize > 1  # torch has no norm of float8.


@torch.no_grad()
def fingerprint_of(weights: list[Tensor]) -> Tensor:
    """Their norms, which show an edit of any one element, and some of their elements, which show a reordering."""
    if not (weights := [each for each in weights if each.untyped_storage().nbytes()]):
        return torch.zeros(0)
    with without_dispatch():
        samples = list(map(_some_of, weights))
    norms = norms_of(weights)
    if len({each.get_device() for each in weights}) > 1:
        norms, samples = ([each.to(weights[0].device) for each in part] for part in (norms, samples))
    # They are joined apart, since tensors of one dtype take one kernel.
    return torch.cat([torch.stack(list(norms)), torch.cat(samples)]).nan_to_num()


def _some_of(weight: Tensor) -> Tensor:
    """A view in the order of memory, with about one element of each row at least."""
    count = weight.numel() if weight.is_contiguous() else min(weight.numel(), span_of(weight))
    stride = count // max([_SAMPLED_WEIGHTS, *weight.shape]) | 1
    return weight.as_strided((count // stride,), (stride,))


def read_later(flag: Tensor) -> Callable[[], bool]:
    """Reading waits only for the work that is queued now. The GPU has the rest to do while the update is launched."""
    if flag.is_cpu:
        return flag.__bool__
    copy = flag.to("cpu", non_blocking=True)
    copied = torch.accelerator.current_stream(flag.device).record_event()

    def read() -> bool:
        copied.synchronize()
        return bool(copy)

    return read
