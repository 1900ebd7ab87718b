"""What a loss function does in Python, which happens at the trace and at no step."""

from __future__ import annotations

import contextlib
import pickle
import random
from collections.abc import Collection, Iterator
from typing import Any

import numpy
import torch
from torch.utils._pytree import tree_leaves

from soybean._trace.problems import Problems, defined_at
from soybean._watch import Watch, entry, is_plain


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(value) if isinstance(x, torch.Tensor)]


@contextlib.contextmanager
def refusing_draws(loss: Any, problems: Problems) -> Iterator[None]:
    def states() -> bytes:
        return pickle.dumps((random.getstate(), numpy.random.get_state()))

    before = states()
    yield
    if states() != before:
        problems.add(
            "a number from random or numpy.random, which would be drawn only once; "
            "use torch.rand, or pass it as a tensor",
            defined_at(loss),
        )


class Assignments:
    """The objects that a forward pass stores in variables and attributes, from now on."""

    def __init__(self, watch: Watch) -> None:
        self._before = [(place, place.read()) for place in watch.places()]
        self._dictionaries = [(vars(module), dict(vars(module))) for module in watch.modules]

    def _changed(self) -> list[tuple[Any, Any]]:
        """Each place, with what it held."""
        others = [
            (entry(home, key), before.get(key))
            for home, before in self._dictionaries
            for key, value in home.items()
            if value is not before.get(key) and tensors_in(value)
        ]
        return others + [
            (place, old) for place, old in self._before if place.read() is not old and not is_plain(place.read())
        ]

    def store_tensors(self) -> bool:
        return any(tensors_in(place.read()) for place, _ in self._changed())

    def carried(self, read: Collection[int]) -> set[str]:
        """Those that pass a value from step to step: the tensor that they held is among the ids that were `read`."""
        return {place.name for place, old in self._changed() if any(id(x) in read for x in tensors_in(old))}

    def undo(self) -> None:
        """A trace's tensors have no elements, so none may stay."""
        changed = self._changed()
        for place, old in changed:
            place.write(old)
        for home, before in self._dictionaries:
            for key in {place.name for place, _ in changed} & (home.keys() - before.keys()):
                del home[key]
