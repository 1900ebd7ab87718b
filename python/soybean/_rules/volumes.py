"""Ops on x[n, c, d, h, w], as the engine's ops on its planes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from soybean._native import InputError, Tensor, ops
from soybean._rules.arithmetic import plus
from soybean._rules.movement import joined, padded, sliced
from soybean._rules.products import product
from soybean._rules.table import rule
from soybean._trace.alignment import Alignment, as_computed
from soybean._trace.value import Value

if TYPE_CHECKING:
    from soybean._trace.reading import Reading

Sizes = Sequence[int]


def _three(sizes: Sizes) -> list[int]:
    return list(sizes) * (3 // len(sizes))


def _on_planes(x: Value, dims: Sizes, op: Callable[[Tensor], Tensor]) -> Value:
    """`dims` are the channels' and two more."""
    aligned = Alignment([x], dims, rows=True)
    return aligned.leave(op(as_computed(aligned.enter(), aligned.is_batched)))


def _with_bias(y: Value, bias: Value | None) -> Value:
    return y if bias is None else plus(y, bias.reshape(*bias.shape, 1, 1, 1))


@rule("conv3d")
def _conv(
    r: Reading,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sizes = (1,),
    padding: Sizes | str = (0,),
    dilation: Sizes = (1,),
    groups: int = 1,
) -> Value:
    """The planes that a filter reaches are the channels of one image."""
    if groups != 1 or isinstance(padding, str):
        raise InputError("groups, or padding by name")
    x, sizes = x.with_rank(5), weight.shape[2:]
    stride, padding, dilation = _three(stride), _three(padding), _three(dilation)
    if sizes == x.shape[2:] and not any(padding):
        # A model's patches, one to a sample.
        size = math.prod(x.shape[1:])
        y = product(x.reshape(x.shape[0], size), weight.reshape(weight.shape[0], size).transpose(0, 1))
        return (y if bias is None else plus(y, bias)).reshape(*r.shape)
    deep = padded(x, {2: (padding[0], padding[0])}, 0) if padding[0] else x
    planes = [
        sliced(deep, 2, range(tap * dilation[0], deep.shape[2], stride[0])[: r.shape[-3]]) for tap in range(sizes[0])
    ]
    filters = weight.transpose(1, 2).reshape(weight.shape[0], sizes[0] * weight.shape[1], *sizes[1:]).whole()
    windows = [ops.Window(sizes[i], stride[i], padding[i], dilation[i], False, 0) for i in (1, 2)]

    def convolved(images: Tensor) -> Tensor:
        y: Tensor = ops.conv(images, filters, windows, 1)
        return y if bias is None else ops.add_bias(y, bias.whole())

    return _on_planes(joined(planes, 1), [1, 3, 4], convolved).reshape(*r.shape)


@rule("conv_transpose3d")
def _conv_transpose(
    r: Reading,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sizes = (1,),
    padding: Sizes = (0,),
    output_padding: Sizes = (0,),
    groups: int = 1,
    dilation: Sizes = (1,),
) -> Value:
    """Each place becomes a block of its own."""
    sizes = weight.shape[2:]
    if groups != 1 or _three(stride) != list(sizes) or any(padding) or any(output_padding) or max(dilation) > 1:
        raise InputError("blocks that overlap or have gaps, or groups")
    x, outputs = x.with_rank(5), weight.shape[1]
    y = product(x.move(1, -1), weight.move(1, -1).reshape(weight.shape[0], math.prod(weight.shape[1:])))
    blocks = y.reshape(*y.shape[:-1], *sizes, outputs).permute(0, 1, 4, 2, 5, 3, 6, 7)
    return _with_bias(blocks.reshape(x.shape[0], *r.shape[-3:], outputs).in_order().move(-1, 1), bias).reshape(*r.shape)


@rule("max_pool3d", "avg_pool3d")
def _pool(
    r: Reading,
    x: Value,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    """Within each plane, and then across them."""
    if divisor_override is not None:
        raise InputError("divisor_override")
    settings = zip(*map(_three, (kernel_size, stride or kernel_size, padding, dilation)), strict=True)
    deep, *flat = (ops.Window(*each, ceil_mode, 0) for each in settings)

    def pool(windows: list[Any]) -> Callable[[Tensor], Tensor]:
        if r.call.name == "max_pool3d":
            return lambda images: ops.max_pool(images, windows)
        return lambda images: ops.avg_pool(images, windows, count_include_pad)

    y = _on_planes(x.with_rank(5), [1, 3, 4], pool(flat))
    lines = y.reshape(*y.shape[:3], math.prod(y.shape[3:]))
    return _on_planes(lines, [1, 2, 3], pool([deep, ops.Window(1, 1, 0, 1, False, 0)])).reshape(*r.shape)
