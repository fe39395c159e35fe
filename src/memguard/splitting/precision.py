"""Computing in full precision for a while, whatever the step asks for."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def full_precision(device: torch.device, *, keeps_autocast: bool) -> Iterator[None]:
    """Without TF32, and without autocast unless it is kept."""
    with ExitStack() as stack:
        if device.type == "cuda":
            _turn_off_tf32(stack)
        if not keeps_autocast:
            for device_type in ("cpu", "cuda"):
                if torch.is_autocast_enabled(device_type):
                    stack.enter_context(torch.autocast(device_type, enabled=False))
            # The step enters an autocast of its own, which turns itself on through this function.
            set_enabled: Callable[..., None] = torch.set_autocast_enabled
            stack.callback(setattr, torch, "set_autocast_enabled", set_enabled)
            torch.set_autocast_enabled = lambda *args: set_enabled(*args[:-1], False)
        yield


def _turn_off_tf32(stack: ExitStack) -> None:
    backends: Any = torch.backends
    try:
        matmul, cudnn = torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32
    except RuntimeError:  # The user chose by torch's newer settings, and it refuses a mix of both.
        for backend in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        return
    if matmul != "highest":
        stack.callback(torch.set_float32_matmul_precision, matmul)
        torch.set_float32_matmul_precision("highest")
    stack.callback(setattr, backends.cudnn, "allow_tf32", cudnn)
    backends.cudnn.allow_tf32 = False
