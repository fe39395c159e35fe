"""A snapshot of what some code may read and change, which can be put back.

It starts from a few roots, such as a module or a call's arguments, and keeps four kinds of things:

1. The attributes of every module that it reaches, and the values of their buffers and other small tensors.
2. The objects that those hold, a few levels deep: lists, dicts, sets, arrays and instances of plain classes.
3. The random generators: the global ones, and any among the above.
4. With ``follows_code``, the variables that the code of its objects and functions names, and what those hold.

Parameters and large tensors are not copied. An edit of one is seen, and cannot be put back. One through ``.data`` is
seen only inside ``seeing_data_edits``.
"""

import logging
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy as shallow_copy
from dataclasses import dataclass
from functools import partial
from operator import is_
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, Literal, cast

import numpy as np
import torch
from torch import Tensor, nn

from memguard.memory.footprint import storages_of
from memguard.patches import Patches
from memguard.private.torch import CALL_OVERRIDE, MODULE_TABLES, forward_hook_tables, version_of
from memguard.rescue.generators import RandomSource, as_source, random_sources
from memguard.rescue.variables import UNBOUND, CodeReader, Variable, slots_of
from memguard.units import MIB

_MOST_COPIED_BYTES = 4 * MIB
_DEEPEST = 3
_MOST_OPENED = 20_000  # A container with more items, such as a lexicon, would take too long.
_MODULE_MACHINERY = frozenset(vars(nn.Module())) | {CALL_OVERRIDE}
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
#: They have state that cannot be put back, or that the thread of a backward would not find.
_CLOSED: tuple[type, ...] = (Iterator, queue.SimpleQueue, threading.local, *weakref.ProxyTypes)
#: What their objects lead to is no state of a step: FSDP's hooks, a log's stream, the deeper nodes of a config.
_TRUSTED_LIBRARIES = ("torch", "logging", "omegaconf")


@dataclass(frozen=True)
class Edit:
    """Something that differs from the snapshot."""

    #: An ``"attribute"`` of a module, a copied ``"tensor"``, a held ``"object"``, or a ``"parameter"`` or large tensor.
    kind: Literal["attribute", "tensor", "object", "parameter"]
    #: The module or root that holds it, and under which name.
    owner: object
    name: str


class State:
    """What ``roots`` reach now. With a ``device``, also the global generators of the host and of that device.

    Instances of the ``opaque`` classes are not looked into.
    """

    def __init__(
        self,
        roots: Iterable[object],
        device: torch.device | None = None,
        *,
        opaque: tuple[type, ...] = (),
        follows_code: bool = False,
    ) -> None:
        self._opaque, self._follows_code, self._seen = opaque, follows_code, set[int]()
        self._tables: list[tuple[dict[str, Any], dict[str, Any], nn.Module]] = []
        self._held: list[tuple[Any, Any, object, str]] = []
        #: With the memory that each had, since an assignment to ``.data`` gives it another.
        self._copied: list[tuple[Tensor, tuple[Tensor, Tensor], object, str]] = []
        self._versions: list[tuple[Tensor, int, object, str]] = []
        self._variables: list[tuple[Variable, Any]] = []
        self._sources: list[RandomSource] = [] if device is None else random_sources((), device)
        #: The ``id`` of each object that can be reached without being looked into, as that of a bound method can.
        self._reached: list[int | None] = []
        self._code = CodeReader()
        for root in roots:
            self._add(root, root, "", 0)
        self._read_code(with_methods=False)
        #: With ``follows_code``: it has met no callback, iterator or other state that it cannot put back.
        self.is_complete = self._seen.issuperset(self._reached)
        self._read_code(with_methods=True)  # Most of those never run, so only an edit counts against them.
        self._parameters = [each for each in self.uncopied_tensors if isinstance(each, nn.Parameter)]
        self._take()

    @property
    def uncopied_tensors(self) -> list[Tensor]:
        """Those for which ``edits`` goes by the version counter, which an edit through ``.data`` does not move."""
        return [tensor for tensor, *_ in self._versions]

    @property
    def copied_tensors(self) -> tuple[Tensor, ...]:
        return tuple(tensor for tensor, *_ in self._copied)

    @property
    def may_use_data(self) -> bool:
        """With ``follows_code``: whether any of that code names the attribute ``data``."""
        return self._code.mentions("data")

    def restore(self) -> None:
        """Put everything back, in place. It can be done more than once."""
        for table, copy, _ in self._tables:
            if (table or copy) and not _is_same(table, copy):
                table.clear()
                table.update(copy)
        for held, copy, _, _ in self._held:
            if not _is_same(held, copy):
                _refill(held, copy)
        for variable, value in self._variables:
            if variable.get() is not value:
                variable.set(value)
        for tensor, (data, value), _, _ in self._copied:
            tensor.data = data.copy_(value)  # Through .data, since autograd may have saved it, and checks its version.
        for parameter, requires_grad in self._trained:
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad_(requires_grad)
        self.restore_generators()

    def retaken(self) -> "State":
        """A snapshot of the same things as they are now, whether or not the roots still reach them."""
        self._variables += [(variable, UNBOUND) for variable in self._code.made_since()]
        now = shallow_copy(self)
        now._take()
        return now

    def give_up_replaced(self) -> list[tuple[dict[str, Any], str, Tensor]]:
        """Forget the uncopied tensors that are no longer attributes. Returns each after its table and its name."""
        uncopied, replaced = {id(each) for each in self.uncopied_tensors if type(each) is Tensor}, []
        for table, copy, _ in self._tables if uncopied else ():
            for name in [name for name, old in copy.items() if id(old) in uncopied and table.get(name) is not old]:
                replaced.append((table, name, copy.pop(name)))
        gone = {id(tensor) for *_, tensor in replaced}
        self._versions = [entry for entry in self._versions if id(entry[0]) not in gone]
        return replaced

    def restore_generators(self) -> None:
        for source, state in zip(self._sources, self._random, strict=True):
            source.set_state(state)

    def lasting_edits(self) -> Iterator[Edit]:
        """Of held objects and parameters. It does not wait for the device."""
        for held, copy, owner, name in self._held:
            if not _is_same(held, copy):
                yield Edit("object", owner, name)
        for variable, value in self._variables:
            if not _is_same_value(variable.get(), value):
                yield Edit("object", *variable)
        yield from (Edit("object", *variable) for variable in self._code.made_since())
        yield from self.edited_parameters()

    def edited_parameters(self) -> Iterator[Edit]:
        for tensor, version, owner, name in self._versions:
            if version_of(tensor) != version:
                yield Edit("parameter", owner, name)

    def edits(self) -> Iterator[Edit]:
        """All of them, the generators aside. Comparing tensors waits for the device."""
        for table, copy, module in self._tables:
            for name in {**copy, **table}:
                if name not in table or name not in copy or not _is_same_value(table[name], copy[name]):
                    yield Edit("attribute", module, name)
        yield from self.lasting_edits()
        for tensor, (_, value), owner, name in self._copied:
            if tensor.shape != value.shape or not bool(((tensor == value) | (value != value)).all()):
                yield Edit("tensor", owner, name)

    def _take(self) -> None:
        self._tables = [(table, dict(table) if table else {}, module) for table, _, module in self._tables]
        self._held = [(held, _copy(held), owner, name) for held, _, owner, name in self._held]
        self._copied = [(each, (each.data, each.clone()), owner, name) for each, _, owner, name in self._copied]
        self._variables = [(variable, variable.get()) for variable, _ in self._variables]
        self._trained = [(each, each.requires_grad) for each in self._parameters]
        self._random = [source.get_state() for source in self._sources]

    def _add(self, value: Any, owner: object, name: str, depth: int) -> None:
        if type(value) in _SCALARS or id(value) in self._seen or isinstance(value, self._opaque):
            return
        self._seen.add(id(value))
        if self._follows_code and not isinstance(value, Tensor):
            self._add_code(value, depth)
        if isinstance(value, Tensor):
            self._add_tensor(value, owner, name)
        elif isinstance(value, nn.Module):
            self._add_module(value)
        elif (source := as_source(value)) is not None:
            self._sources.append(source)
        elif isinstance(value, np.ndarray):
            if value.nbytes <= _MOST_COPIED_BYTES and value.flags.writeable:
                self._held.append((value, None, owner, name))
            elif value.flags.writeable:
                self._reached.append(None)
        elif (contents := _contents(value)) is not None:
            if not isinstance(contents, tuple):
                self._held.append((contents, None, owner, name))
            count = len(self._reached)
            items = contents.values() if isinstance(contents, dict) else contents
            is_plain = all(cls in _SCALARS or issubclass(cls, np.generic) for cls in set(map(type, items)))
            if not is_plain and len(contents) > _MOST_OPENED:
                self._reached.append(None)
            for item in () if is_plain or len(contents) > _MOST_OPENED else list(items):
                if depth < _DEEPEST:
                    self._add(item, owner, name, depth + 1)
                elif not isinstance(item, tuple) and _contents(item) is not None:
                    self._reached.append(id(item))
            if type(value).__module__.partition(".")[0] in _TRUSTED_LIBRARIES:
                del self._reached[count:]

    def _add_code(self, value: Any, depth: int) -> None:
        """What can be reached through ``value``, beside its attributes."""
        self._code.add_class(cls := type(value))
        if issubclass(cls, nn.Module):
            self._code.add_function(getattr(cls, "forward", None), cls)
        elif cls is FunctionType:
            self._code.add_function(value)
        elif cls is partial:
            for each in (value.func, *value.args, *value.keywords.values()):
                self._add(each, value, "", depth)
        elif cls in (MethodType, BuiltinMethodType):
            if not isinstance(bound := value.__self__, type | ModuleType | None):
                self._reached.append(id(bound))
            function = getattr(value, "__func__", None)
            self._code.add_function(function, bound if isinstance(bound, type) else None)
        elif issubclass(cls, weakref.ref):
            self._reached.append(id(value()))
        elif cls is ContextVar:
            self._add(value.get(None), value, "", depth)
        elif issubclass(cls, _CLOSED):
            self._reached.append(None)
        self._add_variables(slots_of(value))

    def _read_code(self, *, with_methods: bool) -> None:
        while variables := self._code.read(with_methods=with_methods):
            self._add_variables(variables)

    def _add_variables(self, variables: list[Variable]) -> None:
        for variable in variables:
            self._variables.append((variable, None))
            self._add(variable.get(), None, variable.name, 0)

    def _add_module(self, module: nn.Module) -> None:
        attributes = vars(module)
        self._tables.append((attributes, {}, module))
        if self._follows_code:
            self._tables += [(table, {}, module) for table in forward_hook_tables(module)]
        items = [item for item in attributes.items() if item[0] not in _MODULE_MACHINERY]
        for table in (attributes[name] for name in MODULE_TABLES):
            items += table.items()
            if isinstance(table, dict):  # TorchScript's are views of its own module.
                self._tables.append((table, {}, module))
        for name, value in items:
            if type(value) not in _SCALARS:
                self._add(value, module, name, 0)

    def _add_tensor(self, tensor: Tensor, owner: object, name: str) -> None:
        if nn.parameter.is_lazy(tensor) or tensor.is_inference():
            return
        is_counter = type(tensor) is nn.Parameter and tensor.dtype in (torch.int32, torch.int64, torch.bool)
        is_plain = is_counter or (
            type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.requires_grad
        )
        # A constant may be an expanded view, which cannot be written.
        is_writable = is_plain and (tensor.is_contiguous() or (not tensor.is_nested and 0 not in tensor.stride()))
        if is_writable and tensor.nbytes <= _MOST_COPIED_BYTES and isinstance(owner, nn.Module):
            self._copied.append((tensor, (tensor, tensor), owner, name))
        else:
            self._versions.append((tensor, version_of(tensor), owner, name))


@contextmanager
def seeing_data_edits(tensors: list[Tensor]) -> Iterator[Callable[[], bool]]:
    """Yields a function that tells whether any of ``tensors`` has been edited through ``.data``.

    That attribute gives a new tensor, with a count of edits of its own. A function mode could see it too, but would
    change which kernels run and what is compiled.
    """
    storages, plain = set(storages_of(tensors)), cast(Any, Tensor).data
    aliases, assigned = list[Tensor](), set[object]()

    def get(tensor: Tensor) -> Any:
        alias = plain.__get__(tensor)
        if not (tensor.is_inference() or storages.isdisjoint(storages_of([tensor]))):
            aliases.append(alias)
        return alias

    def assign(tensor: Tensor, value: Tensor) -> None:
        assigned.update(storages.intersection(storages_of([tensor])))
        plain.__set__(tensor, value)

    with Patches() as patches:
        patches.set(Tensor, "data", property(get, assign))
        yield lambda: bool(assigned) or any(map(version_of, aliases))


def _contents(value: Any) -> Any:
    """The container that holds its state, or None if it has none that a step could change."""
    if isinstance(value, dict | list | tuple | set | deque):
        return value
    return vars(value) if _has_state(type(value)) else None


def _has_state(cls: type) -> bool:
    is_code = cls.__module__ == "builtins" or issubclass(cls, type | ModuleType | logging.Logger)
    return bool(cls.__dictoffset__) and not is_code


def _copy(contents: Any) -> Any:
    if isinstance(contents, np.ndarray):
        return contents.copy()
    # By its items, since a subclass may make something new of a value that is looked up, as transformers' ACT2FN does.
    return dict(contents.items()) if isinstance(contents, dict) else list(contents)


def _is_same(contents: Any, copy: Any) -> bool:
    if isinstance(contents, np.ndarray):
        return bool(contents.tobytes() == copy.tobytes())
    if len(contents) != len(copy) or not all(map(is_, contents, copy)):
        return False
    if not isinstance(contents, dict):
        return True
    return all(map(is_, contents.values(), copy.values())) or all(map(_is_same_value, contents.values(), copy.values()))


def _is_same_value(value: object, other: object) -> bool:
    return value is other or (type(value) is type(other) and type(value) in _SCALARS and value == other)


def _refill(contents: Any, copy: Any) -> None:
    if isinstance(contents, np.ndarray):
        contents[...] = copy
        return
    contents.clear()
    if isinstance(contents, dict):
        for key, value in copy.items():  # Not update(), with which a Counter adds.
            contents[key] = value
    elif isinstance(contents, set):
        contents.update(copy)
    else:
        contents.extend(copy)
