"""Takes back what a run of the loss would carry over to the next, where that run is not to count.

Modules are put back whole. Elsewhere only tensors and generators are, so a counter or a log still shows the run.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy
import torch

from soybean._record.deferred import PLAIN, tensors_in
from soybean._trace.problems import is_users

# From the loss or a module, through variables, attributes and items.
MOST_DEPTH = 6
# A longer container is data, and not state.
MOST_ITEMS = 10_000
MOST_OBJECTS = 500_000
CLOSED_PACKAGES = {"soybean", "torch", *sys.stdlib_module_names}
WITHOUT_PARTS = {*PLAIN, bool, float, set, torch.Tensor, torch.nn.Parameter}
ABSENT = object()


def _is_open(value: Any) -> bool:
    """Whether to look at its attributes. A queue or a loader may be in use by other threads, and cannot go back."""
    package = type(value).__module__.partition(".")[0]
    return type(value) is types.SimpleNamespace or not (package in CLOSED_PACKAGES or hasattr(type(value), "__next__"))


def _restore(home: dict[Any, Any], before: dict[Any, Any], keys: Iterable[Any]) -> None:
    for key in [key for key in keys if home.get(key, ABSENT) is not before.get(key, ABSENT)]:
        if key in before:
            home[key] = before[key]
        else:
            del home[key]


class Carried:
    """All that can be reached from a loss function and a model, as it is now."""

    def __init__(self, *roots: Any) -> None:
        self._undoings: list[Callable[[], Any]] = []
        # A module has a dozen dicts, nearly all empty, and a model a thousand modules.
        self._empty: list[dict[Any, Any]] = []
        self._homes: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self._has_replaced = False
        seen: dict[int, Any] = {}
        pending = deque((root, 0) for root in roots)
        while pending and len(seen) < MOST_OBJECTS:
            value, depth = pending.popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                depth = 1 if isinstance(value, torch.nn.Module) else depth + 1
                parts = self._note(value) if depth <= MOST_DEPTH else ()
                pending.extend([(part, depth) for part in parts if type(part) not in WITHOUT_PARTS])

    def undo(self) -> bool:
        """Returns whether any tensor had been replaced."""
        for home, before in [*self._homes, *((home, {}) for home in self._empty if home)]:
            if len(home) != len(before) or not all(map(operator.is_, home.values(), before.values())):
                keys = [*{**before, **home}]
                self._has_replaced |= any(self._is_other_tensor(before.get(key), home.get(key)) for key in keys)
                _restore(home, before, keys)
        for undoing in self._undoings:
            undoing()
        return self._has_replaced

    def _is_other_tensor(self, old: Any, new: Any) -> bool:
        is_other = old is not new and bool(tensors_in((old, new)))
        self._has_replaced |= is_other
        return is_other

    def _note(self, value: Any) -> Iterable[Any]:
        """Returns its parts."""
        if isinstance(value, torch.nn.Module):
            return self._note_module(value)
        if isinstance(value, (dict, list, deque, tuple)):
            return () if len(value) > MOST_ITEMS else value if isinstance(value, tuple) else self._note_container(value)
        if isinstance(value, types.FunctionType):
            return self._note_function(value)
        if isinstance(value, types.MethodType):
            return value.__self__, value.__func__
        if isinstance(value, functools.partial):
            return value.func, *value.args, *value.keywords.values()
        if isinstance(value, torch.Generator):
            self._undoings.append(functools.partial(value.set_state, value.get_state()))
        elif isinstance(value, numpy.random.RandomState):
            self._undoings.append(functools.partial(value.set_state, value.get_state(legacy=False)))
        elif isinstance(value, numpy.random.Generator):
            self._undoings.append(functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif type(value) is random.Random:
            self._undoings.append(functools.partial(value.setstate, value.getstate()))
        elif _is_open(value) and type(home := getattr(value, "__dict__", None)) is dict:
            return self._note_dict(home, None, is_object=True)
        return ()

    def _note_module(self, module: torch.nn.Module) -> Iterable[Any]:
        own = [each for each in vars(module).values() if isinstance(each, dict)]
        self._empty += [home for home in own if not home]
        homes = [vars(module), *filter(None, own)]
        self._homes += [(home, dict(home)) for home in homes]
        parts = [part for part in vars(module).values() if not isinstance(part, dict)]
        return parts + [part for home in homes[1:] for part in home.values()]

    def _note_dict(
        self, home: dict[Any, Any], names: Iterable[str] | None, *, is_object: bool = False
    ) -> Iterable[Any]:
        """An object's flags and counts go back with its tensors."""
        before = dict(home) if names is None else {name: home[name] for name in names if name in home}

        def undo() -> None:
            keys = [*{**before, **home}] if names is None else names
            replaced = [key for key in keys if self._is_other_tensor(before.get(key), home.get(key))]
            _restore(home, before, keys if is_object and replaced else replaced)

        self._undoings.append(undo)
        return before.values()

    def _note_container(self, items: Any) -> Iterable[Any]:
        if isinstance(items, dict):
            return self._note_dict(items, None)
        before = list(items)

        def undo() -> None:
            if isinstance(items, list) and len(items) > len(before):
                # It is a log, unless it has grown by objects that hold tensors, as a cache does by its layers.
                pairs = [(None, getattr(item, "__dict__", None)) for item in items[len(before) :] if _is_open(item)]
            else:
                pairs = list(itertools.zip_longest(before, items))
            if any(self._is_other_tensor(*pair) for pair in pairs):
                items.clear()
                items.extend(before)

        self._undoings.append(undo)
        return before

    def _note_function(self, function: types.FunctionType) -> Iterable[Any]:
        cells, before = [], []
        for cell in function.__closure__ or ():
            # A variable may have no value yet.
            with contextlib.suppress(ValueError):
                before.append(cell.cell_contents)
                cells.append(cell)

        def undo() -> None:
            for cell, old in zip(cells, before, strict=True):
                if self._is_other_tensor(old, cell.cell_contents):
                    cell.cell_contents = old

        self._undoings.append(undo)
        names = function.__code__.co_names if is_users(function.__code__.co_filename) else ()
        return *before, *(function.__defaults__ or ()), *self._note_dict(function.__globals__, names)
