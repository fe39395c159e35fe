"""Running backward through stand-ins for the parameters, which DDP's reducer does not see."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from memguard.errors import MemGuardError


@contextmanager
def aliased(
    module: nn.Module, wanted: Sequence[nn.Parameter], on_gradient: Callable[[Tensor, Tensor], None] | None = None
) -> Iterator[list[nn.Parameter]]:
    """Swap each trained parameter for one with the same storage but its own place in autograd.

    Yields the stand-ins of ``wanted``, whose gradients go to the real parameters at the end. The others'
    are shown to ``on_gradient``, after their real parameter, and thrown away.
    """
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    aliases = {id(parameter): _alias(parameter) for parameter in trained}
    for parameter in wanted:
        aliases[id(parameter)].grad = parameter.grad
    kept = set(map(id, wanted))
    for parameter in trained:
        if id(parameter) not in kept:
            show = on_gradient and partial(on_gradient, parameter)
            aliases[id(parameter)].register_post_accumulate_grad_hook(partial(_drop_gradient, show))
    with ExitStack() as undo:
        for parameter in trained:
            undo.callback(parameter.register_hook(_refuse).remove)
        for child in module.modules():
            _swap(vars(child), aliases, undo.callback, depth=3)
        yield [aliases[id(parameter)] for parameter in wanted]
    for parameter in wanted:
        parameter.grad = aliases[id(parameter)].grad


def _alias(parameter: nn.Parameter) -> nn.Parameter:
    alias = parameter.detach().as_subclass(type(parameter)).requires_grad_()
    vars(alias).update(vars(parameter))
    for hook in (parameter._backward_hooks or {}).values():  # The user's gradient hooks, which have no public list.
        alias.register_hook(hook)
    assert isinstance(alias, nn.Parameter)
    return alias


def _swap(holder: Any, aliases: dict[int, nn.Parameter], on_exit: Callable[..., Any], depth: int) -> None:
    """Replace parameters among a module's attributes: its own table of them, and any plain list, tuple or dict."""
    for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
        if id(value) in aliases:
            swapped: Any = aliases[id(value)]
        elif type(value) is tuple and any(id(item) in aliases for item in value):
            swapped = tuple(aliases.get(id(item), item) for item in value)
        else:
            if isinstance(value, dict | list) and depth > 1:
                _swap(value, aliases, on_exit, depth - 1)
            continue
        holder[key] = swapped
        on_exit(holder.__setitem__, key, value)


def _drop_gradient(show: Callable[[Tensor], None] | None, parameter: Tensor) -> None:
    if show is not None and parameter.grad is not None:
        show(parameter.grad)
    parameter.grad = None


def _refuse(_: Tensor) -> None:
    raise MemGuardError(
        "memguard cannot finish this DDP step: the model reaches a parameter by a reference that is not an attribute "
        "of a module, such as a closure. Read the parameter from its module in forward."
    )


class Touch(torch.autograd.Function):
    """A scalar whose backward gives each input a gradient of zeros that takes no memory."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.zeros = [tensor.new_zeros(()).expand_as(tensor) for tensor in tensors]
        return tensors[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor, ...]:
        return tuple(ctx.zeros)
