"""PyTorch's tensors as views of the engine's.

A reshape, a transpose or an expansion adds no op: it only changes which factors each dimension is made of. The
engine's tensor keeps the samples as its first dimension wherever PyTorch has put them, so one recording serves
micro-batches of any size, and batch and sequence stay apart for the planner.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from soybean._native import Builder, InputError, Tensor, ops

Shape = tuple[int, ...]
# Of one of the engine's tensors.
MOST_DIMS = 6
# A model's layers repeat a few shapes, so what depends on shapes alone is worked out once.
MOST_KNOWN = 1024


class Factor(NamedTuple):
    size: int
    # In the engine's tensor, taken as row-major; 0 for a repetition.
    stride: int
    is_batch: bool = False

    def continues_with(self, inner: Factor) -> bool:
        return not self.is_batch and not inner.is_batch and self.stride == inner.stride * inner.size


Run = tuple[Factor, ...]
Dims = tuple[Run, ...]


class Graph:
    """One of the engine's graphs, for `samples` of the `batch` that was recorded."""

    def __init__(self, builder: Builder, batch: int, samples: int) -> None:
        self.builder = builder
        self.batch = batch
        self.samples = samples
        # How many means over a micro-batch have been taken for the whole batch's.
        self.totals = 0
        # Whether any op has mixed the samples, and whether the present one may.
        self.mixes = False
        self.may_mix = True
        # The constants that are fed, by their names.
        self.fixed: dict[str, torch.Tensor] = {}
        self._constants: dict[int, tuple[str, torch.Tensor]] = {}
        # Two readers of one view get one tensor, as patterns need.
        self._made: dict[tuple[object, ...], list[Tensor]] = {}

    def once(self, key: tuple[object, ...], make: Callable[[], list[Tensor]]) -> list[Tensor]:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def constant(self, key: str, value: torch.Tensor) -> Tensor:
        def declare() -> list[Tensor]:
            self.fixed[name] = value
            tensor = self.builder.fixed_input(name, value.cpu())
            self._constants[tensor.id] = (key, value)
            return [tensor]

        name = f"{key} {list(value.shape)}"
        return self.once((name,), declare)[0]

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        if x.id in self._constants and shape:
            key, value = self._constants[x.id]
            return self.constant(key, value.view(*shape))
        return self.once(("reshape", x.id, *shape), lambda: [ops.reshape(x, shape)])[0]

    def permute(self, x: Tensor, order: Sequence[int]) -> Tensor:
        return self.once(("permute", x.id, *order), lambda: [ops.permute(x, order)])[0]

    def reorder(self, x: Tensor, stored: list[Run], wanted: list[Run]) -> Tensor:
        """Permutes x, whose elements are in the order `stored`. The result may have any shape."""

        def permuted(blocks: list[Run], order: list[int]) -> Tensor:
            return self.permute(self.reshape(x, [math.prod(self.counts(block)) for block in blocks]), order)

        if len(stored) <= MOST_DIMS:
            return permuted(stored, [stored.index(run) for run in wanted])
        # A pass of its own puts one run behind the one that it is to follow, and so leaves one fewer.
        i = next(i for i in range(len(wanted) - 1) if not (wanted[i][0].is_batch or wanted[i + 1][0].is_batch))
        first, second = wanted[i : i + 2]
        place, source = stored.index(first), stored.index(second)
        edges = sorted({0, 1, place + 1, source, source + 1, len(stored)})
        blocks = [sum(stored[start:end], ()) for start, end in itertools.pairwise(edges)]
        order = list(range(len(blocks)))
        order.insert(edges.index(place + 1) - (source < place), order.pop(edges.index(source)))
        joined = [
            [first + second if run == first else run for run in runs if run != second] for runs in (stored, wanted)
        ]
        return self.reorder(permuted(blocks, order), *joined)

    def counts(self, factors: Iterable[Factor]) -> list[int]:
        return [self.samples if factor.is_batch else factor.size for factor in factors]

    def keep_batch_whole(self, cause: str = "an op that mixes the samples of a batch") -> None:
        if self.samples != self.batch or not self.may_mix:
            raise InputError(f"{cause}, which micro-batches would keep apart")
        self.mixes = True
        self.builder.keep_batch_whole()


@functools.lru_cache(maxsize=MOST_KNOWN)
def _regroup(old: Dims, shape: Shape) -> Dims | None:
    pending = deque(factor for dim in old for factor in dim)
    dims = []
    for size in shape:
        dim = []
        while size > 1:
            factor = pending.popleft()
            if size % factor.size == 0:
                dim.append(factor)
                size //= factor.size
            elif factor.size % size == 0 and not factor.is_batch:
                rest = factor.size // size
                dim.append(Factor(size, factor.stride * rest))
                pending.appendleft(Factor(rest, factor.stride))
                size = 1
            elif pending and factor.continues_with(pending[0]):
                pending[0] = Factor(factor.size * pending[0].size, pending[0].stride)
            else:
                return None
        dims.append(tuple(dim))
    return tuple(dims)


def _runs(factors: Iterable[Factor]) -> list[Factor]:
    runs: list[Factor] = []
    for factor in factors:
        joins = runs and runs[-1].continues_with(factor)
        runs.append(Factor(runs.pop().size * factor.size, factor.stride) if joins else factor)
    return runs


@functools.lru_cache(maxsize=MOST_KNOWN)
def _shape_of(dims: Dims) -> Shape:
    return tuple(math.prod(factor.size for factor in dim) for dim in dims)


@functools.lru_cache(maxsize=MOST_KNOWN)
def _dims_of(shape: Shape, batch: int) -> Dims:
    """Of one of the engine's tensors. `batch` is 0 if it has no samples."""
    sizes = (batch, *shape[1:]) if batch else shape
    factors = [Factor(size, math.prod(shape[i + 1 :]), bool(batch) and i == 0) for i, size in enumerate(sizes)]
    return tuple((factor,) if factor.size > 1 else () for factor in factors)


class Value:
    """It never changes."""

    __slots__ = ("dims", "graph", "is_batched", "shape", "tensor")

    def __init__(self, graph: Graph, tensor: Tensor, dims: Dims, is_batched: bool) -> None:
        self.graph = graph
        self.tensor = tensor
        # Extents of 1 have no factors. Neither has a batch of one sample.
        self.dims = dims
        self.is_batched = is_batched
        self.shape = _shape_of(dims)

    def _seen_as(self, dims: Dims) -> Value:
        return self if dims == self.dims else Value(self.graph, self.tensor, dims, self.is_batched)

    @staticmethod
    def of(graph: Graph, tensor: Tensor, is_batched: bool) -> Value:
        return Value(graph, tensor, _dims_of(tuple(tensor.shape), graph.batch if is_batched else 0), is_batched)

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def factors(self) -> list[Factor]:
        return [factor for dim in self.dims for factor in dim]

    def batch_place(self) -> tuple[int, int] | None:
        """The dimension that has the batch, and the size of its factors before that."""
        for number, dim in enumerate(self.dims):
            for i, factor in enumerate(dim):
                if factor.is_batch:
                    return number, math.prod(earlier.size for earlier in dim[:i])
        return None

    def unbatched(self) -> Value:
        """With the samples as a dimension like any other. The step then runs in one piece."""
        if not self.is_batched:
            return self
        self.graph.keep_batch_whole()
        dims = tuple(tuple(Factor(factor.size, factor.stride) for factor in dim) for dim in self.dims)
        return Value(self.graph, self.tensor, dims, False)

    def map(self, function: Callable[[Tensor], Tensor]) -> Value:
        """Applies an op of one element."""
        return Value(self.graph, function(self.tensor), self.dims, self.is_batched)

    def reshape(self, *shape: int) -> Value:
        dims = _regroup(self.dims, shape)
        if dims is not None:
            return self._seen_as(dims)
        dims = _regroup((copy := self.in_order()).dims, shape)
        return copy._seen_as(dims) if dims is not None else copy.unbatched().reshape(*shape)

    def permute(self, *order: int) -> Value:
        return self._seen_as(tuple(self.dims[dim] for dim in order))

    def transpose(self, first: int, second: int) -> Value:
        order = list(range(self.rank))
        order[first], order[second] = order[second], order[first]
        return self.permute(*order)

    def move(self, source: int, target: int) -> Value:
        order = list(range(self.rank))
        order.insert(target % self.rank, order.pop(source))
        return self.permute(*order)

    def unsqueeze(self, dim: int) -> Value:
        dim %= self.rank + 1
        return self._seen_as((*self.dims[:dim], (), *self.dims[dim:]))

    def squeeze(self, dim: int) -> Value:
        return self._seen_as(tuple(kept for i, kept in enumerate(self.dims) if i != dim % self.rank))

    def with_rank(self, rank: int) -> Value:
        return self._seen_as(((),) * (rank - self.rank) + self.dims)

    def expand(self, *shape: int) -> Value:
        own = self.with_rank(len(shape)).dims
        dims = tuple(dim if dim or size == 1 else (Factor(size, 0),) for dim, size in zip(own, shape, strict=True))
        return self._seen_as(dims)

    def in_order(self) -> Value:
        """A view of a tensor that has all its elements, and each sample's in the order of its dimensions."""
        sizes = [factor.size for factor in self.factors]
        place = next((i for i, factor in enumerate(self.factors) if factor.is_batch), 0)
        batch = self.graph.batch if self.is_batched else 1
        before = math.prod(sizes[:place])
        rows = self.reshape(before, batch, math.prod(sizes) // (before * batch)).transpose(0, 1)
        return Value.of(self.graph, rows.dense(), self.is_batched).transpose(0, 1).reshape(*self.shape)

    def _dims_with_batch(self) -> list[tuple[Factor, ...]]:
        """A batch of one keeps its dimension, so that its graph is like that of any other."""
        dims = list(self.dims)
        if self.is_batched and self.graph.batch == 1 and dims and not dims[0]:
            dims[0] = (Factor(1, math.prod(self.tensor.shape), True),)
        return dims

    def dense(self, samples: bool = False) -> Tensor:
        """A tensor with its dimensions and all its elements. With `samples`, the first is repeated for each sample."""
        graph = self.graph
        if not samples and self.dims == _dims_of(tuple(self.tensor.shape), graph.batch if self.is_batched else 0):
            return self.tensor
        dims = self._dims_with_batch()
        if samples:
            dims[0] = (Factor(graph.batch, 0, True),)
        runs = _runs(factor for dim in dims for factor in dim)
        held = [run for run in runs if run.stride]
        stored = sorted(held, key=lambda run: (run.is_batch, run.stride), reverse=True)
        x = self.tensor
        if stored != held:
            own = Value.of(graph, x, self.is_batched)._dims_with_batch()
            if sorted(own) == sorted(dims):
                places = {dim: deque(i for i, other in enumerate(own) if other == dim) for dim in own}
                x = graph.permute(x, [places[dim].popleft() for dim in dims])
            else:
                x = graph.reorder(x, [(run,) for run in stored], [(run,) for run in held])
        shape = [math.prod(graph.counts(dim)) for dim in dims]
        if held != runs:
            is_plain = all(len({factor.stride > 0 for factor in dim}) < 2 for dim in dims)
            parts = dims if is_plain else [(run,) for run in runs]
            full = [math.prod(graph.counts(part)) for part in parts]
            once = [size if part and part[0].stride else 1 for part, size in zip(parts, full, strict=True)]
            x = ops.expand(graph.reshape(x, once), full)
        return graph.reshape(x, shape)

    def whole(self) -> Tensor:
        """As a weight is read."""
        return self.unbatched().dense()
