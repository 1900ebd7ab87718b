"""The forms in which the engine keeps a frozen weight, and how it reads one out of PyTorch's memory."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from soybean._native import Source, ops

# Inside a loss, a weight of one of these types is seen as float32.
NARROW = {torch.bfloat16: ops.ElementType.BFLOAT16, torch.float16: ops.ElementType.FLOAT16}
ELEMENT_TYPES = NARROW | {torch.float32: ops.ElementType.FLOAT32}
# So many elements share a scale in what we quantise.
RUN = 64


@dataclass(frozen=True)
class Nf4:
    """A linear layer's matrix, or those of experts one after the other, in bitsandbytes' 4-bit values."""

    outputs: int
    inputs: int
    # Whether the script's tensor lies by inputs, as in transformers' Conv1D.
    is_transposed: bool = False
    # Set where bitsandbytes has quantised it already: how many of its elements share a scale.
    packed_run: int = 0
    # For experts, their number.
    stack: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        """As the loss sees it."""
        if self.stack:
            return self.stack, self.outputs // self.stack, self.inputs
        return (self.inputs, self.outputs) if self.is_transposed else (self.outputs, self.inputs)

    @property
    def block(self) -> int:
        """The engine keeps a scale for each block, and no block crosses the end of a row."""
        return math.gcd(self.inputs, RUN, self.packed_run)

    @property
    def words(self) -> list[int]:
        """The shape of the engine's tensor."""
        return [self.outputs, self.inputs // self.block, 1 + math.ceil(self.block / 8)]

    def words_laid_as(self, shape: Sequence[int]) -> list[int]:
        """For experts, whose op reads rows of whole blocks in this shape, if they are such."""
        if not self.stack or shape[-1] % self.block:
            return self.words
        return [*shape[:-1], shape[-1] // self.block * self.words[2]]

    def reshaped(self, shape: Sequence[int]) -> Nf4:
        if self.stack:
            return Nf4(shape[0] * shape[1], shape[2], stack=shape[0])
        outputs, inputs = shape[:: -1 if self.is_transposed else 1][:2]
        return Nf4(outputs, inputs, self.is_transposed)


@dataclass(frozen=True)
class Weight:
    """PyTorch's memory for one of the engine's tensors. It is used `plainly`."""

    values: torch.Tensor
    form: Nf4 | None = None
    # bitsandbytes' QuantState, where `values` are its packed codes.
    packing: Any = None

    def scales_as_stored(self) -> list[torch.Tensor]:
        state = self.packing
        return [] if state is None else [state.absmax, *([state.state2.absmax, state.offset] if state.nested else [])]

    def _scales(self) -> torch.Tensor:
        state = self.packing
        scales = state.absmax
        if state.nested:
            scales = sys.modules["bitsandbytes"].functional.dequantize_blockwise(scales, state.state2) + state.offset
        return scales.to("cpu", torch.float32).contiguous()

    def source(self) -> Source:
        """It reads nothing yet of a tensor that lies densely on the host."""
        x, form = self.values, self.form
        data = x.cpu().contiguous().view(-1).view(torch.uint8)
        if form is None:
            return Source.plain(data, ELEMENT_TYPES[x.dtype])
        if form.packed_run:
            return Source.repacked(data, self._scales(), form.packed_run, form.block)
        return Source.quantised(data, ELEMENT_TYPES[x.dtype], form.is_transposed, form.block)

    def as_seen(self) -> torch.Tensor:
        """The float32 values that a loss computes with. For a float32 weight, that is its own memory."""
        if (form := self.form) is None:
            return widened(self.values)
        matrix = torch.empty(form.outputs, form.inputs, dtype=torch.float32, device="cpu")
        self.source().widen_nf4(form.block, matrix)
        return (matrix.T if form.is_transposed else matrix.view(form.shape)).to(self.values.device).contiguous()


def widened(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.dtype in NARROW else x
