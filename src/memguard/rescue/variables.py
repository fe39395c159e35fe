"""The variables outside a function that its code names: globals, class attributes and closure variables."""

import inspect
import sys
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

#: Their code is taken to keep no state but the random generators.
_LIBRARIES = frozenset({*sys.stdlib_module_names, "torch", "numpy"})


class Variable(NamedTuple):
    """``holder`` is a module's globals, a class, a closure's cell or an instance with slots."""

    holder: Any
    name: str

    def get(self) -> Any:
        try:
            return self.holder[self.name] if type(self.holder) is dict else getattr(self.holder, self.name)
        except (LookupError, AttributeError, ValueError):  # It is not bound.
            return None

    def set(self, value: Any) -> None:
        self.holder.__setitem__(self.name, value) if type(self.holder) is dict else setattr(*self, value)


def slots_of(value: object) -> list[Variable]:
    members = (item for _, table in _tables_of(type(value)) if "__slots__" in table for item in table.items())
    return [Variable(value, name) for name, member in members if inspect.ismemberdescriptor(member)]


def variables_of(function: Any, cls: type | None = None) -> list[Variable]:
    """Also those of the functions and methods that it names. ``cls`` is the class whose method it is."""
    variables, seen, pending = [], set(), [(inspect.unwrap(function), cls)]
    while pending:
        function, cls = pending.pop()
        if type(function) is not FunctionType or function in seen or _is_library(function.__globals__.get("__name__")):
            continue
        seen.add(function)
        variables += [Variable(cell, "cell_contents") for cell in function.__closure__ or ()]
        names, scopes = _names_in(function.__code__), [function.__globals__, cls]
        for scope in scopes:  # It grows by the modules and classes that are named.
            for holder, table in _tables_of(scope):
                for name in names & table.keys():
                    value = table[name]
                    if issubclass(type(value), type | ModuleType):
                        scopes += [value] * all(value is not each for each in scopes)
                    elif issubclass(type(value), FunctionType | classmethod | staticmethod | property):
                        inner = value.fget if isinstance(value, property) else inspect.unwrap(value)
                        pending.append((inner, scope if isinstance(scope, type) else None))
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
    """An autograd function's ``forward`` is called by the name ``apply``."""
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(code.co_names).union(*inner, ["forward"] * ("apply" in code.co_names))


def _is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES
