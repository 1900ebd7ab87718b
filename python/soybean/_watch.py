"""Notices what a script changes between steps that a trace has taken for granted."""

from __future__ import annotations

import dis
import functools
import inspect
import operator
import sysconfig
import types
from collections.abc import Callable, Hashable, Iterator, MutableMapping
from typing import Any, NamedTuple

import numpy
import torch

from soybean._batch import PLAIN_TYPES
from soybean._hooks import GLOBAL_HOOKS

INSTALLED = (*(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")), "<frozen")
EVERY_MODULES = frozenset(vars(torch.nn.Module()))


def is_plain(value: Any) -> bool:
    return all(map(is_plain, value)) if isinstance(value, tuple) else isinstance(value, (*PLAIN_TYPES, numpy.generic))


class _Itself:
    """Compares any object by its identity, which it keeps from being reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class Place(NamedTuple):
    name: str
    read: Callable[[], Any]
    write: Callable[[Any], None]


def entry(home: MutableMapping[str, Any], key: str) -> Place:
    return Place(key, functools.partial(home.get, key), functools.partial(home.__setitem__, key))


def _attribute(owner: Any, key: str, name: str) -> Place:
    return Place(name, functools.partial(getattr, owner, key, None), functools.partial(setattr, owner, key))


def _read(places: list[Place]) -> tuple[Any, ...]:
    return tuple([place.read() for place in places])


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _codes(inner)


def _is_installed(value: Any) -> bool:
    file = value.__code__.co_filename if inspect.isfunction(value) else getattr(value, "__file__", None)
    return file is None or str(file).startswith(INSTALLED)


class Watch:
    """Covers the attributes of modules, and the variables and attributes that the script's own functions name."""

    def __init__(self, model: torch.nn.Module, loss: Any) -> None:
        self.modules: list[torch.nn.Module] = []
        self._modes: list[Place] = []
        # A change among the first asks for another trace, and one among the second outdates them all.
        self._values: list[Place] = []
        self._objects: list[Place] = []
        self._sized: list[Any] = list(GLOBAL_HOOKS)
        self._parameters = list(model.parameters())
        self._seen: set[Hashable] = set()
        self._add_modules(model, self._modes)
        self._follow(loss, frozenset(), is_loss=True)
        # Their ids are theirs only while they live.
        self._alive = _read(self._objects)
        self.tensors = [x for x in self._alive if isinstance(x, torch.Tensor) and not torch.nn.parameter.is_lazy(x)]
        self._outline = self._present_outline()
        self._last_read: tuple[Any, ...] = ()
        self._last_values: tuple[Hashable, ...] = ()

    def _is_new(self, *key: Hashable) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _add(self, owner: Any, place: Place, names: frozenset[str]) -> None:
        value = place.read()
        if self._is_new(id(owner), place.name):
            (self._objects if isinstance(value, (torch.Tensor, torch.nn.Module)) else self._values).append(place)
        self._follow(value, names)

    def _follow(self, value: Any, names: frozenset[str], is_loss: bool = False) -> None:
        """Adds what code can reach through a value, if it uses only these names of attributes."""
        if isinstance(value, torch.nn.Module):
            self._add_modules(value, self._values)
        elif isinstance(value, functools.partial):
            self._follow(value.func, names, is_loss)
            names |= self._names_in(value.func)
            for given in (*value.args, *value.keywords.values()):
                self._follow(given, names)
        elif inspect.ismethod(value):
            self._follow(value.__func__, names, is_loss)
            self._follow(value.__self__, self._names_in(value.__func__))
        elif inspect.isfunction(value):
            function = inspect.unwrap(value)
            if inspect.isfunction(function) and (is_loss or not _is_installed(function)) and self._is_new(function):
                self._add_function(function)
        elif is_loss:
            self._follow(value.__call__, names, inspect.ismethod(value.__call__))
        elif not (isinstance(value, torch.Tensor) or (inspect.ismodule(value) and _is_installed(value))):
            self._add_attributes(value, names)

    @staticmethod
    def _names_in(function: Any) -> frozenset[str]:
        code = getattr(inspect.unwrap(function), "__code__", None)
        return frozenset(name for each in _codes(code) for name in each.co_names) if code else frozenset()

    def _add_function(self, function: types.FunctionType) -> None:
        names, scope = self._names_in(function), function.__globals__
        for code in _codes(function.__code__):
            for instruction in dis.get_instructions(code):
                if instruction.opname == "LOAD_GLOBAL" and instruction.argval in scope:
                    self._add(scope, entry(scope, instruction.argval), names)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if cell != types.CellType():
                self._add(cell, _attribute(cell, "cell_contents", name), names)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._follow(default, names)

    def _add_attributes(self, owner: Any, names: frozenset[str]) -> None:
        if not hasattr(owner, "__dict__") or not self._is_new(id(owner), names):
            return
        for name in sorted(name for name in names if not name.startswith("__")):
            found = inspect.getattr_static(owner, name, property())
            if inspect.isfunction(found) and name not in vars(owner):
                if not _is_installed(found):
                    self._follow(types.MethodType(found, owner), names)
            elif not inspect.isroutine(found) and not inspect.isdatadescriptor(found):
                self._add(owner, _attribute(owner, name, name), names)

    def _add_modules(self, root: torch.nn.Module, modes: list[Place]) -> None:
        added = [module for module in root.modules() if self._is_new(id(module))]
        self.modules += added
        for module in added:
            own = vars(module)
            modes.append(entry(own, "training"))
            for home in (module._parameters, module._buffers, module._modules):
                self._sized.append(home)
                self._objects += [entry(home, key) for key in home]
            self._sized += [own[f"_{kind}_hooks"] for kind in ("forward", "forward_pre", "backward", "backward_pre")]
            forward = type(module).forward
            self._follow(forward, frozenset())
            names = frozenset() if _is_installed(inspect.unwrap(forward)) else self._names_in(forward)
            for key in sorted(own.keys() - EVERY_MODULES):
                # A hook, as weight_norm's and prune's are, makes its module's plain tensors afresh at each call.
                if not (module._forward_pre_hooks and isinstance(own[key], torch.Tensor)):
                    self._add(module, entry(own, key), names)

    def _present_outline(self) -> tuple[Any, ...]:
        hooked = any(p._backward_hooks or p._post_accumulate_grad_hooks for p in self._parameters)
        kinds = [(x.shape, x.dtype, x.device) for x in self.tensors]
        return list(map(id, _read(self._objects))), kinds, sum(map(len, self._sized)), hooked

    def has_changed(self) -> bool:
        """Whether modules, tensors or hooks have come or gone, which outdates every trace."""
        return self._present_outline() != self._outline

    def places(self) -> list[Place]:
        return self._values + self._objects

    def values(self) -> tuple[Hashable, ...]:
        read = _read(self._values)
        if not self._last_read or not all(map(operator.is_, read, self._last_read)):
            self._last_read = read
            self._last_values = tuple(x if is_plain(x) else _Itself(x) for x in read)
        return self._last_values

    def differences(self, before: tuple[Hashable, ...], after: tuple[Hashable, ...]) -> list[str]:
        """The names of the `values` that differ."""
        return sorted(
            {place.name for place, *both in zip(self._values, before, after, strict=True) if both[:1] != both[1:]}
        )

    def assign(self, values: tuple[Hashable, ...]) -> None:
        for place, old, new in zip(self._values, self.values(), values, strict=True):
            if old != new:
                place.write(new.value if isinstance(new, _Itself) else new)

    def modes(self) -> Hashable:
        return _read(self._modes)
