"""The variables outside a function that its code names: globals, attributes of classes and functions, and closures."""

import inspect
import sys
from collections.abc import Mapping, Set
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

#: Their code is taken to keep no state but the random generators.
_LIBRARIES = frozenset({*sys.stdlib_module_names, "torch", "numpy", "omegaconf"})
_CODE = FunctionType, classmethod, staticmethod, property
_BY_STRING = frozenset({"getattr", "setattr", "hasattr"})
#: Methods that code calls without their names: on any instance, and on a class that it names.
_IMPLICIT = frozenset({"__call__", "__enter__", "__exit__"})
_CONSTRUCTORS = frozenset({"__new__", "__init__", "__post_init__"})
UNBOUND = object()


class Variable(NamedTuple):
    """``holder`` is a module's globals, a class, a function, a closure's cell or an instance with slots."""

    holder: Any
    name: str

    def get(self) -> Any:
        try:
            return self.holder[self.name] if type(self.holder) is dict else getattr(self.holder, self.name)
        except (LookupError, AttributeError, ValueError):
            return UNBOUND

    def set(self, value: Any) -> None:
        if value is UNBOUND:
            self.holder.pop(self.name) if type(self.holder) is dict else delattr(*self)
        else:
            self.holder.__setitem__(self.name, value) if type(self.holder) is dict else setattr(*self, value)


def slots_of(value: object) -> list[Variable]:
    tables = _tables_of(type(value)) if hasattr(type(value), "__slots__") else ()
    members = (item for _, table in tables if "__slots__" in table for item in table.items())
    return [Variable(value, name) for name, member in members if inspect.ismemberdescriptor(member)]


class CodeReader:
    """Follows code by its names."""

    def __init__(self) -> None:
        self._names, self._seen = set(_IMPLICIT), set[FunctionType]()
        #: For each class, the names that have been looked up in it.
        self._classes: dict[type, set[str]] = {}
        self._pending: list[tuple[Any, type | None]] = []
        #: The classes and modules that the code names, by their ``id``.
        self._named: dict[int, Any] = {}
        self._has_read_methods = False
        #: Each namespace that was read, as (its holder, its table, its size then), by the holder's ``id``.
        self._tables: dict[int, tuple[Any, Mapping[str, Any], int]] = {}

    def add_class(self, cls: type) -> None:
        """That of an instance."""
        if cls not in self._classes and not _is_library(cls.__module__):
            self._classes[cls] = set(_CONSTRUCTORS)  # It has been made already.

    def add_function(self, function: Any, cls: type | None = None) -> None:
        """``cls`` is the class whose method it is."""
        self._pending.append((function, cls))

    def read(self, *, with_methods: bool) -> list[Variable]:
        """The variables that no earlier call has given, also of the functions that the code wraps or names.

        ``with_methods`` adds each method of an instance whose name is anywhere in the code, and the constructors of
        the classes that were named until then.
        """
        variables: list[Variable] = []
        if with_methods and not self._has_read_methods:
            self._has_read_methods = True
            variables += self._look_up(_IMPLICIT | _CONSTRUCTORS, list(self._named.values()))
        while True:
            for cls, known in self._classes.items() if with_methods else ():
                if names := self._names - known:
                    variables += self._look_up(names, [cls])
                    known |= names
            if not self._pending:
                return variables
            while self._pending:
                variables += self._read_function(*self._pending.pop())

    def mentions(self, name: str) -> bool:
        return name in self._names

    def made_since(self) -> list[Variable]:
        """The variables that the code names, and that were not there when it was read. A table keeps its order."""
        grown = [(holder, list(table)[size:]) for holder, table, size in self._tables.values() if len(table) > size]
        return [Variable(holder, name) for holder, names in grown for name in names if name in self._names]

    def _read_function(self, function: Any, cls: type | None) -> list[Variable]:
        if hasattr(function, "__wrapped__"):
            self.add_function(function.__wrapped__, cls)
        is_new = type(function) is FunctionType and function not in self._seen
        if not is_new or _is_library(function.__globals__.get("__name__")):
            return []
        self._seen.add(function)
        self._names |= (names := _names_in(function.__code__))
        cells = [Variable(cell, "cell_contents") for cell in function.__closure__ or ()]
        defaults = [Variable(function, name) for name in ("__defaults__", "__kwdefaults__") if getattr(function, name)]
        self._tables[id(function)] = function, vars(function), len(vars(function))
        attributes = [Variable(function, name) for name in vars(function) if name in self._names]
        enclosed = [value for cell in cells if issubclass(type(value := cell.get()), type | ModuleType)]
        return cells + defaults + attributes + self._look_up(names, [function.__globals__, cls, *enclosed])

    def _look_up(self, names: Set[str], scopes: list[Any]) -> list[Variable]:
        variables = []
        for scope in scopes:  # It grows by the modules and classes that are named.
            for holder, table in _tables_of(scope):
                self._tables[id(holder)] = holder, table, len(table)
                for name in names & table.keys():
                    value, cls = table[name], scope if isinstance(scope, type) else None
                    if issubclass(type(value), type | ModuleType):
                        scopes += [value] * all(value is not each for each in scopes)
                        self._named[id(value)] = value
                    elif issubclass(type(value), _CODE):
                        self.add_function(value.fget if isinstance(value, property) else value, cls)
                    else:
                        variables.append(Variable(holder, name))
        return variables


def _tables_of(scope: Any) -> list[tuple[Any, Any]]:
    if issubclass(type(scope), type):
        return [(base, vars(base)) for base in scope.__mro__ if not _is_library(base.__module__)]
    table = object.__getattribute__(scope, "__dict__") if issubclass(type(scope), ModuleType) else scope
    return [] if table is None or _is_library(table.get("__name__")) else [(table, table)]


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> frozenset[str]:
    """An autograd function's ``forward`` is called by the name ``apply``, and ``getattr`` takes a string."""
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    strings = [each for each in code.co_consts if type(each) is str] * (not _BY_STRING.isdisjoint(code.co_names))
    return frozenset(code.co_names).union(*inner, strings, ["forward"] * ("apply" in code.co_names))


def _is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES
