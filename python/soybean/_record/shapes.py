"""What an ATen call gives, but for the elements. PyTorch is asked once for all calls that are alike."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from soybean._record.deferred import mapped, tensors_in
from soybean._record.tree import Variable

aten = torch.ops.aten
# Each new length of a language model adds about a hundred.
MOST_KNOWN = 20_000


class Outcome(NamedTuple):
    meta: Any
    # For each tensor of the result: whether it is the first operand itself, and whether it shares that one's memory.
    relations: tuple[tuple[bool, bool], ...]


class NeedsValues(Exception):
    """PyTorch cannot tell the result, or its shape, without the operands' elements."""


_known: dict[Hashable, Outcome | None] = {}


def without_elements(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def frozen(value: Any, of_variable: Any = None) -> Any:
    """As a key, in which 1, 1.0 and True differ."""
    kind = type(value)
    if kind is Variable:
        return of_variable(value) if of_variable else value
    if kind is list or kind is tuple:
        return tuple([x if type(x) is int else frozen(x, of_variable) for x in value])
    if kind is dict:
        return tuple([(key, frozen(item, of_variable)) for key, item in value.items()]) if value else ()
    return repr(value) if kind is float or kind is bool else value


def _ask(op: Any, args: Any, kwargs: Any, numbers: dict[Variable, Any]) -> Outcome | None:
    def stand_in(item: Any) -> Any:
        if isinstance(item, torch.device):
            return torch.device("meta")
        return numbers[item] if item.meta is None else without_elements(item.meta)

    args, kwargs = mapped(stand_in, (args, kwargs), (Variable, torch.device))
    # A device's own kernels may give other strides, with which a view is possible that is not here.
    asked = aten.reshape.default if op is aten.view.default else op
    try:
        result = asked(*args, **kwargs)
    except Exception:
        # A kernel for the meta device may also be stricter than a real one, whose error is the one to give.
        return None
    first = next(iter(tensors_in(args)), None)
    relations = tuple(
        (x is first, first is not None and (asked is not op or torch._C._is_alias_of(x, first)))
        for x in tensors_in(result)
    )
    return Outcome(mapped(without_elements, result), relations)


def outcome_of(op: Any, args: Any, kwargs: Any, numbers: dict[Variable, Any]) -> Outcome:
    """Raises NeedsValues, also for operands that do not fit."""
    key = (op, frozen((args, kwargs), lambda x: type(numbers[x]) if x.meta is None else x.outline))
    try:
        outcome = _known[key]
    except KeyError:
        if len(_known) >= MOST_KNOWN:
            _known.clear()
        outcome = _known[key] = _ask(op, args, kwargs, numbers)
    if outcome is None:
        raise NeedsValues
    return outcome
