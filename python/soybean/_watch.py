"""Notices what a script changes between steps that a trace has taken for granted."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch.nn.modules import module as modules

from soybean._batch import PLAIN_TYPES
from soybean._trace.problems import Problems, defined_at

GLOBAL_HOOKS = (
    modules._global_forward_hooks,
    modules._global_forward_pre_hooks,
    modules._global_backward_hooks,
    modules._global_backward_pre_hooks,
)


def _gradient_hooks(parameter: torch.Tensor) -> list[Any]:
    kinds = (parameter._backward_hooks, parameter._post_accumulate_grad_hooks)
    return [hook for hooks in kinds if hooks for hook in hooks.values()]


def check_hooks(model: torch.nn.Module, problems: Problems) -> None:
    """Those that no trace of the forward pass can see."""
    for hook in (hook for hooks in GLOBAL_HOOKS for hook in hooks.values()):
        problems.add("a hook on all modules", defined_at(hook))
    for name, module in model.named_modules():
        for hook in (*module._backward_hooks.values(), *module._backward_pre_hooks.values()):
            problems.add(f"a backward hook on {name or 'the model'}", defined_at(hook))
    for name, parameter in model.named_parameters():
        for hook in _gradient_hooks(parameter):
            problems.add(f"a hook on the gradient of {name}", defined_at(hook))


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, mode in modes:
            module.training = mode


class _Places:
    """Entries of dictionaries, which can be read again quickly."""

    def __init__(self) -> None:
        self.homes: list[dict[str, Any]] = []
        self.keys: list[str] = []

    def add(self, home: dict[str, Any], key: str) -> None:
        self.homes.append(home)
        self.keys.append(key)

    def read(self) -> tuple[Any, ...]:
        return tuple(map(dict.get, self.homes, self.keys))


class Watch:
    """Covers the attributes of the model's modules, and the variables that the loss function itself names."""

    def __init__(self, model: torch.nn.Module, loss: Any) -> None:
        self._modes, self._numbers, self._objects = _Places(), _Places(), _Places()
        self._sized: list[Any] = list(GLOBAL_HOOKS)
        self._parameters = list(model.parameters())
        function = inspect.unwrap(loss.func if isinstance(loss, functools.partial) else loss)
        self._cells = [cell for cell in getattr(function, "__closure__", None) or () if cell != type(cell)()]
        named = [cell.cell_contents for cell in self._cells]
        scope = getattr(function, "__globals__", {})
        for key in getattr(getattr(function, "__code__", None), "co_names", ()):
            named.append(scope.get(key))
            self._add(scope, key)
        owner = getattr(function, "__self__", function)
        roots = [model, *(x for x in (owner, *named) if isinstance(x, torch.nn.Module) and x is not model)]
        for root in roots:
            for module in root.modules():
                self._add_module(module, root is model)
        for key in getattr(owner, "__dict__", ()) if not isinstance(owner, torch.nn.Module) else ():
            self._add(vars(owner), key)
        # Their ids are theirs only while they live.
        self._alive = self._watched_objects()
        self._outline = self._present_outline()

    def _add(self, home: dict[str, Any], key: str) -> None:
        if isinstance(home.get(key), (bool, int, float, str)):
            self._numbers.add(home, key)
        elif isinstance(home.get(key), (torch.Tensor, torch.nn.Module)):
            self._objects.add(home, key)

    def _add_module(self, module: torch.nn.Module, is_models: bool) -> None:
        own = vars(module)
        # A hook, as weight_norm's and prune's are, makes its module's plain tensors afresh at each call.
        for key in own.keys() - {"training"}:
            if not (module._forward_pre_hooks and isinstance(own[key], torch.Tensor)):
                self._add(own, key)
        (self._modes if is_models else self._numbers).add(own, "training")
        for home in (module._parameters, module._buffers, module._modules):
            self._sized.append(home)
            for key in home:
                self._objects.add(home, key)
        self._sized += [own[f"_{kind}_hooks"] for kind in ("forward", "forward_pre", "backward", "backward_pre")]

    def _watched_objects(self) -> list[Any]:
        held = (cell.cell_contents for cell in self._cells)
        return [*self._objects.read(), *(x for x in held if isinstance(x, (torch.Tensor, torch.nn.Module)))]

    def _present_outline(self) -> tuple[Any, ...]:
        hooked = any(p._backward_hooks or p._post_accumulate_grad_hooks for p in self._parameters)
        return list(map(id, self._watched_objects())), sum(map(len, self._sized)), hooked

    def has_changed(self) -> bool:
        """Whether modules, tensors or hooks have come or gone, which outdates every trace."""
        return self._present_outline() != self._outline

    def numbers(self) -> tuple[Any, ...]:
        held = (cell.cell_contents for cell in self._cells)
        values = (*self._numbers.read(), *(x for x in held if isinstance(x, PLAIN_TYPES)))
        return tuple(x if isinstance(x, PLAIN_TYPES) else (id(x),) for x in values)

    def differences(self, before: tuple[Any, ...], after: tuple[Any, ...]) -> list[str]:
        """The names of the `numbers` that differ."""
        names = itertools.chain(self._numbers.keys, itertools.repeat("a variable"))
        return sorted({name for name, old, new in zip(names, before, after, strict=False) if old != new})

    def assign(self, numbers: tuple[Any, ...]) -> None:
        for home, key, value in zip(self._numbers.homes, self._numbers.keys, numbers, strict=False):
            if isinstance(value, PLAIN_TYPES):
                home[key] = value

    def modes(self) -> Hashable:
        return self._modes.read()
