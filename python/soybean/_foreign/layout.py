"""How a region's tensors lie in the engine's operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from soybean._record.tree import SampleAxis
from soybean._trace.calls import Call


@dataclass(frozen=True)
class Slot:
    """One tensor. In the engine it has any samples first."""

    call: Call
    place: SampleAxis | None
    # Those of the recording.
    batch: int

    @property
    def own_shape(self) -> tuple[int, ...]:
        """Of one sample, whose dimension is two: what comes before the samples there, and what comes after."""
        shape = tuple(self.call.meta.shape)
        if self.place is None:
            return shape
        dim, before = self.place
        return *shape[:dim], before, shape[dim] // (before * self.batch), *shape[dim + 1 :]

    @property
    def size(self) -> int:
        return math.prod(self.own_shape)

    def taken(self, rows: torch.Tensor) -> torch.Tensor:
        """As PyTorch has it, from a row for each sample."""
        if self.place is None:
            return rows.reshape(self.own_shape)
        dim = self.place.dim
        return rows.reshape(len(rows), *self.own_shape).movedim(0, dim + 1).flatten(dim, dim + 2)

    def by_sample(self, x: torch.Tensor, samples: int) -> torch.Tensor:
        """The reverse, but for the shape of a row."""
        if self.place is None:
            return x.unsqueeze(0)
        dim, before = self.place
        return x.unflatten(dim, (before, samples, -1)).movedim(dim + 1, 0)


# The tensors of one of the engine's operands. Several are joined, row by row.
Pack = list[Slot]


def packed(inputs: Sequence[Slot], outputs: Sequence[Slot], most: int) -> tuple[list[Pack], list[Pack]]:
    """Joins the smallest until there are few enough."""
    kinds = [[[x] for x in inputs if x.place is None], [[x] for x in inputs if x.place], [[y] for y in outputs]]
    while sum(map(len, kinds)) > most:
        for packs in kinds:
            packs.sort(key=_elements)
        packs = min((packs for packs in kinds if len(packs) > 1), key=lambda packs: _elements(packs[0] + packs[1]))
        packs[:2] = [packs[0] + packs[1]]
    return kinds[1] + kinds[0], kinds[2]


def _elements(pack: Pack) -> int:
    return sum(slot.call.meta.numel() for slot in pack)


def parts_of(pack: Pack, tile: torch.Tensor, samples: int) -> Sequence[torch.Tensor]:
    """Views with a row for each of the samples."""
    rows = tile.view(samples if pack[0].place else 1, -1)
    return [rows] if len(pack) == 1 else list(rows.split([slot.size for slot in pack], 1))
