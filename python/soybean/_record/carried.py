"""Takes back what a run of the loss would carry over to the next, where that run is not to count.

Modules are put back whole. Elsewhere only tensors and generators are, so a counter or a log still shows the run.
"""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy
import torch

from soybean._record.deferred import PLAIN, tensors_in

# From the loss or a module, through variables, attributes and items.
MOST_DEPTH = 5
# A longer container is data, and not state.
MOST_ITEMS = 10_000
LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
ABSENT = object()


@functools.cache
def _is_the_scripts(module: str) -> bool:
    """A library's objects, such as a loader's queues, may be in use by other threads."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_library = file.startswith(LIBRARIES) or module.partition(".")[0] in {"soybean", *sys.stdlib_module_names}
    return not is_library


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
        self._has_replaced = False
        seen: dict[int, Any] = {}
        pending = deque((root, 0) for root in roots)
        while pending:
            value, depth = pending.popleft()
            if type(value) not in PLAIN and id(value) not in seen and depth <= MOST_DEPTH:
                seen[id(value)] = value
                parts = self._note(value)
                pending.extend((part, 0 if isinstance(part, torch.nn.Module) else depth + 1) for part in parts)

    def undo(self) -> bool:
        """Returns whether any tensor had been replaced."""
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
            homes = [vars(value), *(each for each in vars(value).values() if isinstance(each, dict))]
            return [part for home in homes for part in self._note_dict(home, None, is_whole=True)]
        if isinstance(value, (dict, list, deque, tuple)):
            return self._note_container(value) if len(value) <= MOST_ITEMS else ()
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
        elif type(value) is types.SimpleNamespace or _is_the_scripts(type(value).__module__):
            return self._note_dict(getattr(value, "__dict__", {}), None)
        return ()

    def _note_dict(self, home: dict[Any, Any], names: Iterable[str] | None, is_whole: bool = False) -> Iterable[Any]:
        before = dict(home) if names is None else {name: home[name] for name in names if name in home}

        def undo() -> None:
            keys = {**before, **home} if names is None else names
            _restore(
                home, before, (key for key in keys if self._is_other_tensor(before.get(key), home.get(key)) or is_whole)
            )

        self._undoings.append(undo)
        return before.values()

    def _note_container(self, items: Any) -> Iterable[Any]:
        if isinstance(items, dict):
            return self._note_dict(items, None)
        before = list(items)

        def undo() -> None:
            # A list that has grown is a log.
            is_log = isinstance(items, list) and len(items) > len(before)
            pairs = zip([*before, None], [*items, None], strict=False)
            if not is_log and any(self._is_other_tensor(*pair) for pair in pairs):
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
        names = function.__code__.co_names if _is_the_scripts(function.__module__ or "") else ()
        return *before, *(function.__defaults__ or ()), *self._note_dict(function.__globals__, names)
