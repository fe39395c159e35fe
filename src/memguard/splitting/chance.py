"""A step's random numbers, when the step is called on parts of its batch.

1. A *choice* is drawn once a batch, as LayerDrop's is. All micro-batches must make the same one.
2. *Noise* is drawn for each example, as dropout's masks and SpecAugment's are. Each micro-batch needs its own.
3. Two trial runs of different sizes tell them apart, since only noise depends on the size.
4. A trial run makes the batch's choices, and has no noise, so that its gradient can be compared with another's.
5. A generator that makes only choices is rewound for each micro-batch. Where one of torch's makes noise too, the
   first micro-batch's choices are handed to the others. Python's and NumPy's cannot do both.
"""

import inspect
import pickle
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from memguard.patches import Patches
from memguard.private.torch import TorchDispatchMode, is_in_backward, operator_name, schema_of
from memguard.rescue.generators import RandomSource, random_sources
from memguard.splitting.step import CannotSplitError

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
#: What an operator's noise is replaced by, from its arguments. Any other, such as a permutation, stays random.
_USUAL: dict[str, Callable[[dict[str, Any]], Any]] = {
    "rand": lambda _: 0.5,
    "randn": lambda _: 0,
    "exponential": lambda _: 1,
    "normal": lambda given: given.get("mean", 0),
    "uniform": lambda given: (given.get("from", 0) + given.get("to", 1)) / 2,
    "randint": lambda given: (given.get("low", 0) + given["high"]) // 2,
    "bernoulli": lambda given: given.get("p", given["self"]) >= 0.5,
}
#: An operator, and the line of the model that called it.
Site = tuple[Hashable, str, int]
#: One batch's, by their site, place and shape.
Choices = dict[Hashable, Tensor]
#: Sees an operator and its arguments before it runs. It shares a mode with the draws, since each slows every operator.
OperatorHook = Callable[[Any, Any, dict[str, Any]], None]


@dataclass
class Drawn:
    """What one trial run drew."""

    #: From torch's generators: the shape and the type of device of each draw.
    by_site: dict[Site, list[tuple[torch.Size, str]]] = field(default_factory=lambda: defaultdict(list))
    #: From the others: the module that drew, the generator's owner, and its state afterwards.
    trail: list[tuple[nn.Module, int, bytes]] = field(default_factory=list)
    #: The bounds that torch's choices were drawn between. Those of a chunk size may follow the padded length.
    bounds: set[tuple[float, ...]] = field(default_factory=set)


class Chance:
    """What is known of one model's random numbers."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._module, self._device = module, device
        #: Where torch has drawn while this batch's choices were handed on. One at a new site was not.
        self.sites_used: set[Site] = set()
        #: The sites at which torch makes choices, with the type of device, and the types on which it makes noise.
        self._choices: dict[Site, str] = {}
        self._noisy_devices: set[str] = set()
        #: The ids of the owners of the other generators that make noise.
        self._noisy_owners: set[int] = set()
        #: The modules that draw such noise, and whether they stop out of training mode.
        self._augmenting: dict[nn.Module, bool] = {}
        #: Each generator, with its state before the first micro-batch of the batch in hand.
        self._starts: list[tuple[RandomSource, bytes]] = []

    def learn(self, first: Drawn, second: Drawn) -> bool:
        """From trial runs of different sizes. Returns whether they have to be run again with what was learned."""
        known, has_modules = dict(self._choices), bool(self._noisy_owners)
        for site in {*first.by_site, *second.by_site}:
            draws, others = first.by_site[site], second.by_site[site]
            if draws == others:
                self._choices[site] = draws[0][1]
            else:
                self._noisy_devices.add((draws or others)[0][1])
        for one, other in zip_longest(first.trail, second.trail):
            module, owner, _ = one or other
            if one != other:
                self._noisy_owners.add(owner)
                if not has_modules:
                    return True
                is_news = self._augmenting.get(module, True)
                self._augmenting[module] = module not in self._augmenting
                return is_news or known != self._choices
            if owner in self._noisy_owners and any(self._augmenting.values()):
                raise CannotSplitError("one random generator serves both for each example and for the whole batch")
        return known != self._choices

    @contextmanager
    def trial(self, choices: Choices, drawn: Drawn, hook: OperatorHook) -> Iterator[TorchDispatchMode]:
        """Around one trial run, which enters the mode. The batch's first fills ``choices``, and the others read it."""
        with Patches() as patches:
            self._turn_off_dropout(patches)
            self._follow_other_generators(patches, drawn)
            yield _TorchDraws(self._choices, choices, set(), drawn, hook)

    def sharing(self) -> Callable[[], ExitStack]:
        """Call before a batch's first micro-batch. The function that it returns makes the context of each."""
        choosing, sources = set(self._choices.values()), random_sources(self._module.modules(), self._device)
        self._starts = [(source, _state_of(source)) for source in sources]
        states = [(source, source.get_state()) for source in sources if self._is_rewound(source, choosing)]
        choices: Choices = {}
        self.sites_used.clear()

        def microbatch() -> ExitStack:
            for source, state in states:
                source.set_state(state)
            stack = ExitStack()
            if choosing & self._noisy_devices:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                stack.enter_context(_TorchDraws(self._choices, choices, self.sites_used))
            return stack

        return microbatch

    def generators_used(self) -> tuple[bool, ...]:
        """For each generator, whether the micro-batches have drawn on it since ``sharing``."""
        return tuple(_state_of(source) != state for source, state in self._starts)

    def _is_rewound(self, source: RandomSource, choosing: set[str]) -> bool:
        if (device := source.device_type) is None:
            return id(source.owner) not in self._noisy_owners
        return device not in self._noisy_devices and (device in choosing or device != self._device.type)

    def _turn_off_dropout(self, patches: Patches) -> None:
        """In training mode, where the loss may have other terms. Checkpointing runs these again in backward."""
        thread = threading.get_ident()

        def replace(name: str, quiet: Callable[..., Any]) -> None:
            @wraps(original := getattr(functional, name))
            def call(*args: Any, **kwargs: Any) -> Any:
                is_steps = threading.get_ident() == thread or is_in_backward()
                return (partial(quiet, original) if is_steps else original)(*args, **kwargs)

            patches.set(functional, name, call)

        def note(has_noise: object) -> None:
            self._noisy_devices.update([self._device.type] if has_noise else [])

        def keep(_: object, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
            note(p and training)
            return input

        def attend(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
            note(args[4] if len(args) > 4 else kwargs.pop("dropout_p", 0))
            return original(*args[:4], *[0.0] * (len(args) > 4), *args[5:], **kwargs)

        for name in _DROPOUTS:
            replace(name, keep)
        replace("scaled_dot_product_attention", attend)
        for child in self._module.modules():
            if isinstance(child, nn.RNNBase):
                note(child.dropout)
                patches.set(child, "dropout", 0.0)

    def _follow_other_generators(self, patches: Patches, drawn: Drawn) -> None:
        sources = random_sources(self._module.modules(), self._device)
        sources = [source for source in sources if source.device_type is None]
        states, stack = [*map(_state_of, sources)], [self._module]
        quiet = {module for module, stops in self._augmenting.items() if stops}

        def look() -> None:
            for index, source in enumerate(sources):
                if (state := _state_of(source)) != states[index]:
                    states[index] = state
                    drawn.trail.append((stack[-1], id(source.owner), state))

        def enter(module: nn.Module, _: object) -> None:
            module.training &= module not in quiet  # The step may have called train().
            if not is_in_backward():
                look()
                stack.append(module)

        def leave(*_: object) -> None:
            if not is_in_backward():
                look()
                stack.pop()

        for module in quiet:
            patches.set(module, "training", False)  # Not eval(), which some modules override to merge weights.
        if self._noisy_owners:
            patches.callback(nn.modules.module.register_module_forward_pre_hook(enter).remove)
            patches.callback(nn.modules.module.register_module_forward_hook(leave, always_call=True).remove)
        patches.callback(look)


class _TorchDraws(TorchDispatchMode):
    """Repeats the choices that an earlier call made. With ``drawn``, it records all draws, and takes the noise out."""

    supports_higher_order_operators = True

    def __init__(
        self,
        sites: dict[Site, str],
        choices: Choices,
        used: set[Site],
        drawn: Drawn | None = None,
        hook: OperatorHook | None = None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sites, self._choices, self._used, self._drawn, self._hook = sites, choices, used, drawn, hook
        #: The place of each choice in this call, by its generator's state. A recomputed block comes back to a state.
        self._places: dict[bytes, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._hook is not None:
            self._hook(func, args, kwargs)
        result = func(*args, **kwargs)
        if not _is_random(func) or not isinstance(result, Tensor):
            return result
        site, device = (func, *_calling_line()), result.device
        self._used.add(site)
        if self._drawn is not None and not is_in_backward():
            self._drawn.by_site[site].append((result.shape, device.type))
            if site in self._sites:
                self._drawn.bounds.add(tuple(each for each in args if isinstance(each, int | float)))
        if site in self._sites:
            owner = torch if device.type == "cpu" else torch.get_device_module(device)
            state = kwargs["generator"].get_state() if kwargs.get("generator") else owner.get_rng_state()
            place = self._places.setdefault(state.numpy().tobytes(), len(self._places))
            result.copy_(self._choices.setdefault((site, place, result.shape), result.clone()))
        elif self._drawn is not None and (usual := _USUAL.get(operator_name(func).removesuffix("_like").rstrip("_"))):
            given = dict(zip((argument.name for argument in schema_of(func).arguments), args, strict=False))
            result[...] = usual(given | kwargs)
        return result


@cache
def _is_random(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())


def _state_of(source: RandomSource) -> bytes:
    state = source.get_state()
    return bytes(state.tolist()) if isinstance(state, Tensor) else pickle.dumps(state)


def _calling_line() -> tuple[str, int]:
    frame: Any = inspect.currentframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(("torch.", "memguard.")):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
