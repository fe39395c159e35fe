"""Turning off a step's dropout and normal noise without leaving training mode, where its loss may have other terms."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from memguard.patches import Patches
from memguard.splitting.attributes import is_in_backward

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


@contextmanager
def without_noise(module: nn.Module) -> Iterator[None]:
    """The functions are replaced, since a torch function mode would not hold where checkpointing runs them again."""
    thread = threading.get_ident()

    def replace(owner: object, name: str, quiet: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            is_steps = threading.get_ident() == thread or is_in_backward()
            return (partial(quiet, original) if is_steps else original)(*args, **kwargs)

        patches.set(owner, name, call)

    with Patches() as patches:
        for name in _DROPOUTS:
            replace(functional, name, _unchanged)
        for name in ("randn", "randn_like"):
            replace(torch, name, lambda draw, *args, **kwargs: draw(*args, **kwargs).zero_())
        replace(functional, "scaled_dot_product_attention", _attention)
        for child in module.modules():
            if isinstance(child, nn.RNNBase):
                patches.set(child, "dropout", 0.0)
        yield


def _unchanged(_: object, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return input


def _attention(attend: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    return (
        attend(*args[:4], 0.0, *args[5:], **kwargs) if len(args) > 4 else attend(*args, **kwargs | {"dropout_p": 0.0})
    )
