"""Takes back a loss's draws and its writes to tensors, where its run is not to count."""

from __future__ import annotations

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch


class Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    seed: Callable[[int], Any]

    def as_bytes(self) -> bytes:
        state = self.get_state()
        return pickle.dumps(state.numpy() if isinstance(state, torch.Tensor) else state)


def torch_generators(device: torch.device) -> list[Generator]:
    own = [torch.default_generator, *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else [])]
    return [Generator(each.get_state, each.set_state, each.manual_seed) for each in own]


def global_generators(device: torch.device) -> list[Generator]:
    return [
        *torch_generators(device),
        Generator(random.getstate, random.setstate, random.seed),
        Generator(numpy.random.get_state, numpy.random.set_state, lambda seed: numpy.random.seed(seed % 2**32)),
    ]


@contextlib.contextmanager
def generators_kept(generators: Sequence[Generator], seed: int | None = None) -> Iterator[None]:
    """Puts them back afterwards."""
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators if seed is not None else ():
            generator.seed(seed or 0)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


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
            if all(stride or size <= 1 for size, stride in zip(memory.shape, memory.stride(), strict=True)):
                memory.copy_(values)
            x.data = memory
        self.earlier.clear()
