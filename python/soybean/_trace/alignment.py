"""Lines up the operands of one op as tensors of the engine, moving as few elements as it can."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from soybean._native import Tensor, ops
from soybean._trace.value import MOST_DIMS, Factor, Value


class Axis(NamedTuple):
    """A factor of one of PyTorch's dimensions, or all of one that the op works along."""

    dim: int
    factor: Factor
    is_along: bool = False


class Alignment:
    """The order in memory of the largest operand, with the samples first.

    The operands broadcast, except `along` the dimensions that the op works on. Each of those becomes one dimension of
    the engine's. With `last` they come last and in that order, after at least one other; with `rows`, after exactly
    one. With `full`, nothing is left to broadcasting.
    """

    def __init__(
        self,
        operands: Sequence[Value],
        along: Sequence[int] = (),
        *,
        last: bool = False,
        rows: bool = False,
        full: bool = False,
    ) -> None:
        self.graph = operands[0].graph
        self._rank = max(x.rank for x in operands)
        self._along = [dim % self._rank for dim in along]
        self._rows = rows
        self._last = last or rows
        self._full = full or rows
        padded = [x.with_rank(self._rank) for x in operands]
        self._shape = [max(sizes) for sizes in zip(*(x.shape for x in padded), strict=True)]
        self._operands: list[Value] = [x.expand(*self._shape_with(x.shape)) for x in padded]
        if not self._keeps_samples_apart():
            self._operands = [x.unbatched() for x in self._operands]
        self.is_batched = any(x.is_batched for x in self._operands)

        lead = max(self._operands, key=self._size_held)
        whole = self._operands
        self._follow(lead, whole)
        if len(self._groups) > MOST_DIMS:
            ordered = lead.in_order()
            self._follow(ordered, [ordered if x is lead else x for x in whole])

    def _follow(self, lead: Value, operands: list[Value]) -> None:
        self._axes = [axis for dim in range(self._rank) for axis in self._axes_of(lead, dim)]
        self._operands = [x.reshape(*self._refined(x.shape)) for x in operands]
        self._groups = self._group(lead)

    def _shape_with(self, own: Sequence[int]) -> list[int]:
        return [own[dim] if dim in self._along else size for dim, size in enumerate(self._shape)]

    def _refined(self, own: Sequence[int]) -> list[int]:
        return [own[axis.dim] if axis.is_along else axis.factor.size for axis in self._axes]

    def _size_held(self, x: Value) -> tuple[bool, int]:
        outer = (factor for dim in range(self._rank) if dim not in self._along for factor in x.dims[dim])
        return x.is_batched, math.prod(factor.size for factor in outer if factor.stride)

    def _keeps_samples_apart(self) -> bool:
        places = {place for x in self._operands if (place := x.batch_place())}
        if len(places) != 1:
            return not places
        ((dim, before),) = places
        if dim in self._along:
            return False
        for x in self._operands:
            start = 1
            for factor in () if x.is_batched else x.dims[dim]:
                if factor.stride and start < before * self.graph.batch and start * factor.size > before:
                    return False
                start *= factor.size
        return True

    def _axes_of(self, lead: Value, dim: int) -> list[Axis]:
        if dim not in self._along:
            return [Axis(dim, factor) for factor in lead.dims[dim]]
        return [Axis(dim, Factor(lead.shape[dim], max((f.stride for f in lead.dims[dim]), default=0)), True)]

    def _varies(self, number: int) -> list[bool]:
        return [self._full or any(factor.stride for factor in x.dims[number]) for x in self._operands]

    def _group(self, lead: Value) -> list[list[int]]:
        """For each dimension of the engine's, the axes that it joins."""
        keys: list[tuple[int, float]] = []
        stride = math.inf
        for axis in self._axes:
            # An axis that the lead lacks stays behind the one before it.
            stride = stride if axis.factor.is_batch else axis.factor.stride or stride
            place = 1 + self._along.index(axis.dim) if axis.is_along and self._last else 0
            keys.append((-1 if axis.factor.is_batch else place, -stride))
        starts = {math.prod(lead.tensor.shape[dim:]) for dim in range(len(lead.tensor.shape))}
        groups: list[list[int]] = []
        for number in sorted(range(len(keys)), key=keys.__getitem__):
            axis, before = self._axes[number], self._axes[groups[-1][-1]] if groups else None
            joins = (
                before is not None
                and not (axis.is_along or before.is_along)
                and before.factor.continues_with(axis.factor)
                and before.factor.stride not in starts
                and self._varies(number) == self._varies(groups[-1][-1])
            )
            groups.append([*groups.pop(), number] if joins else [number])
        lacks_batch = self.is_batched and self.graph.batch == 1
        if lacks_batch or (self._last and len(groups) == len(self._along)):
            groups.insert(0, [])
        return groups

    def place(self, dim: int) -> int:
        """That of a dimension that the op works along, counted from the end."""
        number = next(i for i, axis in enumerate(self._axes) if axis.dim == dim % self._rank)
        return self._groups.index([number]) - len(self._groups)

    def _is_outer(self, group: list[int]) -> bool:
        return not group or not self._axes[group[0]].is_along

    def enter(self, i: int = 0) -> Tensor:
        x = self._operands[i]
        dims = [tuple(factor for number in group for factor in x.dims[number]) for group in self._groups]
        if not self._full:
            is_idle = [
                self._is_outer(g) and not any(f.stride for f in d) for g, d in zip(self._groups, dims, strict=True)
            ]
            dims = [() if idle else dim for idle, dim in zip(is_idle, dims, strict=True)]
            while not x.is_batched and not self._along and dims and not dims[0]:
                dims.pop(0)
        repeats = self._full and self.is_batched and not x.is_batched
        tensor = Value(x.graph, x.tensor, tuple(dims), x.is_batched).dense(samples=repeats)
        if not self._rows:
            return tensor
        inner = len(tensor.shape) - len(self._along)
        return self.graph.reshape(tensor, [math.prod(tensor.shape[:inner]), *tensor.shape[inner:]])

    def entered(self) -> list[Tensor]:
        return [self.enter(i) for i in range(len(self._operands))]

    def outer_shape(self) -> list[int]:
        """The engine's dimensions before those that come `last`, for the whole batch."""
        return [math.prod(self._axes[i].factor.size for i in group) for group in self._groups if self._is_outer(group)]

    def arrange(self, x: torch.Tensor) -> torch.Tensor:
        """Lays out like an operand a tensor that has the operands' rank, and one of the dimensions that come `last`."""
        x = x.expand(self._shape_with(x.shape)).reshape(self._refined(x.shape))
        return x.permute([number for group in self._groups for number in group]).reshape(*self.outer_shape(), -1)

    def leave(self, y: Tensor) -> Value:
        """The result, which may have other extents along the op's dimensions."""
        if self._rows:
            outer = self.outer_shape()
            outer[0] = self.graph.samples if self.is_batched else outer[0]
            y = self.graph.reshape(y, [*outer, *y.shape[1:]])
        stored = Value.of(self.graph, y, self.is_batched).with_rank(len(self._groups))
        sizes = {}
        for group, size in zip(self._groups, stored.shape, strict=True):
            for number in group:
                sizes[number] = self._axes[number].factor.size if self._is_outer(group) else size
        order = list(sizes)
        grouped = stored.expand(*(math.prod(sizes[number] for number in group) for group in self._groups))
        refined = grouped.reshape(*sizes.values()).permute(*map(order.index, range(len(order))))
        along = {axis.dim: sizes[number] for number, axis in enumerate(self._axes) if axis.is_along}
        return refined.reshape(*(along.get(dim, size) for dim, size in enumerate(self._shape)))


def as_computed(x: Tensor, is_batched: bool) -> Tensor:
    """For an op that reads through a window, which no parameter can follow."""
    return x if is_batched else ops.own_copy(x)
