"""A call of an autograd.Function, as an op."""

from __future__ import annotations

import inspect
import itertools
import types
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from soybean._record.deferred import mapped
from soybean._record.tree import Operand

# Of the items of one container.
MOST_COMPARED = 200


def _key_of(value: Any) -> Any:
    """An object that cannot be a key counts by its identity."""
    if type(value) in (tuple, list):
        return type(value), tuple(map(_key_of, value))
    if type(value) is dict:
        return dict, _key_of(list(value.items()))
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value


def _state_of(value: Any, depth: int) -> Any:
    """It is equal for as long as nothing changes within so many steps of an object. A tensor counts by its identity."""
    if isinstance(value, (int, float, str)):
        return repr(value)
    if depth == 0 or isinstance(value, (torch.Tensor, types.ModuleType, types.FunctionType)):
        return id(value)
    if isinstance(value, (list, tuple, set, deque)):
        return len(value), [_state_of(item, depth - 1) for item in itertools.islice(value, MOST_COMPARED)]
    own = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return len(own), [_state_of(item, depth - 1) for item in itertools.islice(own.values(), MOST_COMPARED)]


@dataclass(frozen=True)
class Applied:
    """It takes the Function's tensors and floats, and gives a list of the tensors that that returns."""

    kind: Any
    key: Hashable
    # The Function's own arguments and keywords, with an Operand for each of ours.
    template: tuple[Any, Any] = field(compare=False)
    # Whether it keeps a tensor for its backward pass other than by `save_for_backward`.
    stashes: bool = True

    @staticmethod
    def of(kind: Any, args: Any, kwargs: Any) -> tuple[Applied, list[Any]]:
        """With its operands."""
        operands: list[Any] = []

        def note(operand: Any) -> Operand:
            operands.append(operand)
            return Operand(len(operands) - 1)

        template = mapped(note, (args, kwargs), (torch.Tensor, float))
        return Applied(kind, _key_of(template), template), operands

    @property
    def __name__(self) -> str:
        """No rule has such a name."""
        return f"{self.kind.__name__}.apply"

    def surroundings(self) -> Any:
        """The state of its class, of its other arguments, and of the objects that its code names."""
        methods = (inspect.unwrap(getattr(self.kind, name)) for name in ("forward", "setup_context", "backward"))
        named = [inspect.getclosurevars(method) for method in methods if inspect.isfunction(method)]
        objects = [x for each in named for x in (*each.nonlocals.values(), *each.globals.values())]
        return [_state_of(x, 3) for x in (self.kind, *self.template[0], *self.template[1].values(), *objects)]

    def returned(self, *operands: Any) -> Any:
        args, kwargs = mapped(lambda each: operands[each.number], self.template, Operand)
        return self.kind.apply(*args, **kwargs)

    def __call__(self, *operands: Any) -> list[torch.Tensor]:
        returned = self.returned(*operands)
        return [x for x in (returned if isinstance(returned, tuple) else [returned]) if isinstance(x, torch.Tensor)]
