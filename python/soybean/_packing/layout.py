"""Where a tensor has the tokens of a batch."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from soybean._record.tree import SampleAxis

SAMPLES, POSITIONS = "samples", "positions"
# The factors of one dimension, from the outermost: those two, and numbers.
Factors = tuple[int | str, ...]
# A shape with factors in place of the dimensions that have tokens. It is the same for a batch of any size and length.
Outline = tuple[int | Factors, ...]


class Unpackable(Exception):
    """A call may let one token reach another, or let one that counts for nothing reach a result."""


def _size(factors: Factors, counts: Mapping[str, int]) -> int:
    return math.prod(counts[factor] if isinstance(factor, str) else factor for factor in factors)


class Layout(NamedTuple):
    # The dimensions that have tokens, counted from the end. A batch of one sample has no factor for that.
    dims: tuple[tuple[int, Factors], ...]
    samples: int
    # The tensor has so many positions, from `start` on.
    length: int
    start: int = 0

    @staticmethod
    def of_rows(samples: int, length: int, after: int) -> Layout:
        """For [samples, positions], and so many dimensions after those."""
        dims = ((-2 - after, (SAMPLES,)), (-1 - after, (POSITIONS,)))
        return Layout(dims[samples == 1 :], samples, length)

    def size(self, factors: Factors) -> int:
        return _size(factors, {SAMPLES: self.samples, POSITIONS: self.length})

    def moved(self, places: Mapping[int, int]) -> Layout:
        return self._replace(dims=tuple(sorted((places[dim], factors) for dim, factors in self.dims)))

    def dim_of(self, factor: str) -> int | None:
        """That which is nothing but the samples, or the positions."""
        return next((dim for dim, factors in self.dims if factors == (factor,)), None)


@functools.lru_cache(maxsize=4096)
def spans(layout: Layout, shape: Sequence[int]) -> bool:
    """Whether a tensor has every token, and is not broadcast over any."""
    return all(dim >= -len(shape) and shape[dim] == layout.size(factors) for dim, factors in layout.dims)


def is_shared(layout: Layout, shape: Sequence[int]) -> bool:
    """Whether a tensor is broadcast over all tokens."""
    return all(dim < -len(shape) or shape[dim] == 1 for dim, _ in layout.dims)


@functools.lru_cache(maxsize=4096)
def outline_of(layout: Layout, shape: Sequence[int]) -> Outline:
    outline: list[int | Factors] = [*[1] * (-layout.dims[0][0] - len(shape)), *shape]
    for dim, factors in layout.dims:
        outline[dim] = factors
    return tuple(outline)


def shape_of(outline: Outline, samples: int, length: int) -> list[int]:
    return [x if isinstance(x, int) else _size(x, {SAMPLES: samples, POSITIONS: length}) for x in outline]


def samples_in(outline: Outline, length: int) -> SampleAxis | None:
    for dim, factors in enumerate(outline):
        if not isinstance(factors, int) and SAMPLES in factors:
            return SampleAxis(dim, _size(factors[: factors.index(SAMPLES)], {POSITIONS: length}))
    return None


def _joined(factors: Sequence[int | str]) -> Factors:
    joined: list[int | str] = []
    for factor in factors:
        if isinstance(factor, int) and joined and isinstance(last := joined[-1], int):
            joined[-1] = last * factor
        elif factor != 1:
            joined.append(factor)
    return tuple(joined)


@functools.lru_cache(maxsize=4096)
def reshaped(layout: Layout, old: Sequence[int], new: Sequence[int]) -> Layout:
    pending = deque(_joined([x for dim in outline_of(layout, old) for x in ((dim,) if isinstance(dim, int) else dim)]))
    dims = []
    for dim, size in enumerate(new, -len(new)):
        factors: list[int | str] = []
        while size > 1:
            factor = pending.popleft()
            if size % layout.size((factor,)) != 0:
                if isinstance(factor, str) or factor % size != 0:
                    raise Unpackable
                pending.appendleft(factor // size)
                factor = size
            factors.append(factor)
            size //= layout.size((factor,))
        dims += [(dim, _joined(factors))] if any(isinstance(factor, str) for factor in factors) else []
    return layout._replace(dims=tuple(dims))


def _factors_of(outline: Outline) -> list[int | str]:
    """With the samples first if it has none."""
    factors = [x for dim in outline for x in ((dim,) if isinstance(dim, int) else dim)]
    return factors if SAMPLES in factors else [SAMPLES, *factors]


def by_token(x: torch.Tensor, layout: Layout) -> torch.Tensor:
    """As [samples, positions, ...]. It may be broadcast over either."""
    outline = outline_of(layout, x.shape)
    factors = _factors_of(outline)
    whole = x.expand(shape_of(outline, layout.samples, layout.length))
    parts = whole.reshape([layout.size((factor,)) for factor in factors])
    return parts.movedim((factors.index(SAMPLES), factors.index(POSITIONS)), (0, 1))


def laid_out(x: torch.Tensor, outline: Outline) -> torch.Tensor:
    """The reverse, for any number of samples and positions."""
    factors = _factors_of(outline)
    return x.movedim((0, 1), (factors.index(SAMPLES), factors.index(POSITIONS))).reshape(
        shape_of(outline, *x.shape[:2])
    )
