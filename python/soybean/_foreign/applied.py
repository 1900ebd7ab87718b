"""A call of an autograd.Function, as an op."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from soybean._record.deferred import mapped
from soybean._record.tree import Operand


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

    def returned(self, *operands: Any) -> Any:
        args, kwargs = mapped(lambda each: operands[each.number], self.template, Operand)
        return self.kind.apply(*args, **kwargs)

    def __call__(self, *operands: Any) -> list[torch.Tensor]:
        returned = self.returned(*operands)
        return [x for x in (returned if isinstance(returned, tuple) else [returned]) if isinstance(x, torch.Tensor)]
