"""Takes back what a run of the loss did beside giving its value, where that run is not to count."""

from __future__ import annotations

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch

from soybean._record.deferred import Deferred, tensors_in


def _generators(device: torch.device) -> list[Any]:
    return [torch.default_generator, *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else [])]


def random_state(device: torch.device) -> bytes:
    states = [generator.get_state().numpy() for generator in _generators(device)]
    return pickle.dumps((states, random.getstate(), numpy.random.get_state()))


@contextlib.contextmanager
def generators_kept(device: torch.device, seed: int | None = None, *, seeds_all: bool = False) -> Iterator[None]:
    """Puts the global generators back afterwards. A `seed` is for PyTorch's, or for Python's and NumPy's too."""
    generators = _generators(device)
    states = [generator.get_state() for generator in generators]
    keeps_all = seed is None or seeds_all
    others = (random.getstate(), numpy.random.get_state()) if keeps_all else None
    try:
        for generator in generators if seed is not None else ():
            generator.manual_seed(seed)
        if seed is not None and seeds_all:
            random.seed(seed)
            numpy.random.seed(seed % 2**32)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        if others is not None:
            random.setstate(others[0])
            numpy.random.set_state(others[1])


class Writes:
    """The values that tensors had before a run wrote to them."""

    def __init__(self) -> None:
        # By id: the tensor, another on the memory that it had, and a copy.
        self.earlier: dict[int, tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = {}

    def expect(self, x: torch.Tensor) -> None:
        if id(x) not in self.earlier:
            self.earlier[id(x)] = (x, x.data, x.detach().clone())

    def undo(self) -> None:
        for x, memory, values in reversed(self.earlier.values()):
            # Nothing can be written to one whose elements repeat, so nothing was.
            if 0 not in memory.stride() or memory.numel() <= 1:
                memory.copy_(values)
            x.data = memory
        self.earlier.clear()


def _is_carried(old: Any, new: Any, is_computed: Callable[[torch.Tensor], bool]) -> bool:
    kinds = (torch.Tensor, float, int)
    is_alike = any(isinstance(old, kind) and isinstance(new, kind) for kind in kinds) and not isinstance(old, bool)
    return is_alike or any(map(is_computed, tensors_in(new)))


class Attributes:
    """The counters and averages that a model's modules carry from one forward pass to the next, as they are now."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._modules = [[(home, dict(home)) for home in (vars(each), each._buffers)] for each in model.modules()]

    def undo(self, is_computed: Callable[[torch.Tensor], bool] = lambda x: type(x) is Deferred) -> None:
        """Of numbers and tensors that have changed, and of tensors that were computed from a parameter. A module that
        has set anything else, such as a cache and its flag, is left whole."""
        for homes in self._modules:
            changes = [
                (home, before, key) for home, before in homes for key in home if home[key] is not before.get(key, ...)
            ]
            if all(_is_carried(before.get(key), home[key], is_computed) for home, before, key in changes):
                for home, before, key in changes:
                    if key in before:
                        home[key] = before[key]
                    else:
                        del home[key]
