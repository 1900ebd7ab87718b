"""Ops on x[n, c, ...]."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from soybean._native import InputError, Mode, Tensor, ops
from soybean._rules.products import product
from soybean._rules.rows import along, first_largest, vector
from soybean._rules.table import rule
from soybean._trace.alignment import Alignment, as_computed
from soybean._trace.value import Value

if TYPE_CHECKING:
    from soybean._trace.reading import Reading

Sizes = Sequence[int]


def _on_channels(x: Value, op: Callable[[Tensor], Tensor]) -> Value:
    aligned = Alignment([x], range(1, x.rank), rows=True)
    return aligned.leave(op(as_computed(aligned.enter(), aligned.is_batched)))


def _is_flat(r: Reading) -> bool:
    return r.call.name.endswith("1d")


def _on_images(r: Reading, x: Value, op: Callable[[Tensor], Tensor]) -> Value:
    """One of a single dimension is an image of one row."""
    shape = r.call.meta[0].shape if isinstance(r.call.meta, (list, tuple)) else r.shape
    return _on_channels((x.unsqueeze(-2) if _is_flat(r) else x).with_rank(4), op).reshape(*shape)


def _pair(r: Reading, given: Sizes, of_one_row: int) -> tuple[int, int]:
    return of_one_row if _is_flat(r) else given[0], given[-1]


def _windows(r: Reading, size: Sizes, stride: Sizes, padding: Sizes | str, dilation: Sizes, ceil: bool = False) -> Any:
    windows = []
    for dim in range(2):
        own, step, spacing = (_pair(r, given, 1)[dim] for given in (size, stride or size, dilation))
        if isinstance(padding, str):
            before, more = divmod((own - 1) * spacing if padding == "same" else 0, 2)
        else:
            before, more = _pair(r, padding, 0)[dim], 0
        windows.append(ops.Window(own, step, before, spacing, ceil, more))
    return windows


def _with_bias(y: Tensor, bias: Value | None) -> Tensor:
    return y if bias is None else ops.add_bias(y, bias.whole())


@rule("conv1d", "conv2d")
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
    filters = weight.unsqueeze(2) if _is_flat(r) else weight
    windows = _windows(r, weight.shape[2:], stride, padding, dilation)
    return _on_images(r, x, lambda images: _with_bias(ops.conv(images, filters.whole(), windows, groups), bias))


@rule("conv_transpose1d", "conv_transpose2d")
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
    filters = weight.unsqueeze(2) if _is_flat(r) else weight
    windows, extra = _windows(r, weight.shape[2:], stride, padding, dilation), _pair(r, output_padding, 0)
    return _on_images(
        r, x, lambda images: _with_bias(ops.conv_transpose(images, filters.whole(), windows, groups, extra), bias)
    )


@rule("max_pool1d", "max_pool2d")
def _max_pool(
    r: Reading,
    x: Value,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Value:
    windows = _windows(r, kernel_size, stride, padding, dilation, ceil_mode)
    return _on_images(r, x, lambda images: ops.max_pool(images, windows))


@rule("avg_pool1d", "avg_pool2d")
def _avg_pool(
    r: Reading,
    x: Value,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    if divisor_override is not None:
        raise InputError("divisor_override")
    windows = _windows(r, kernel_size, stride, padding, (1,), ceil_mode)
    return _on_images(r, x, lambda images: ops.avg_pool(images, windows, count_include_pad))


@rule("adaptive_avg_pool1d", "adaptive_avg_pool2d")
def _adaptive_avg_pool(r: Reading, x: Value, output_size: Sizes) -> Value:
    if x.shape == r.shape:
        return x
    return _on_images(r, x, lambda images: ops.adaptive_avg_pool(images, _pair(r, output_size, 1)))


@rule("adaptive_max_pool1d", "adaptive_max_pool2d")
def _adaptive_max_pool(r: Reading, x: Value, output_size: Sizes) -> list[Value | None]:
    sizes = x.shape[-len(output_size) :]
    if any(size % bins for size, bins in zip(sizes, output_size, strict=True)):
        raise InputError("bins of unequal sizes")
    if max(output_size) == 1:
        return [first_largest(r, x, range(-len(sizes), 0)), None]
    return [_max_pool(r, x, [size // bins for size, bins in zip(sizes, output_size, strict=True)]), None]


@rule("upsample_nearest1d", "upsample_nearest2d", "upsample_linear1d", "upsample_bilinear2d")
def _upsample(
    r: Reading,
    x: Value,
    output_size: Sizes | None,
    align_corners: bool = False,
    scale_factors: Sequence[float] | None = None,
) -> Value:
    is_linear = "linear" in r.call.name
    for dim in range(2, x.rank):
        old, new = x.shape[dim], r.shape[dim]
        step = 1 / scale_factors[dim - 2] if scale_factors else old / new
        if align_corners:
            step = (old - 1) / (new - 1) if new > 1 else 0
        settings = (new, step, step / 2 - 0.5 if is_linear and not align_corners else 0, is_linear)
        if old != new:
            x = along(lambda y, place, given=settings: ops.resample(y, place, ops.Resampling(*given)), x, dim)  # type: ignore[misc]
    return x


@rule("upsample_bicubic2d", "_upsample_bicubic2d_aa", "_upsample_bilinear2d_aa", "_upsample_nearest_exact2d")
def _resize(
    r: Reading,
    x: Value,
    output_size: Sizes | None,
    align_corners: bool | None = None,
    scale_factors: Sequence[float] | None = None,
) -> Value:
    """Along each dimension it is a matrix, which PyTorch gives by resizing the identity."""

    def matrix(dim: int, old: int) -> torch.Tensor:
        sizes = None if scale_factors else [r.shape[dim] if other == dim else old for other in (2, 3)]
        scales = [scale_factors[dim - 2] if other == dim else 1.0 for other in (2, 3)] if scale_factors else None
        resized = r.call.op(
            torch.eye(old)[None, None], sizes, *([] if align_corners is None else [align_corners]), scales
        )
        return resized[0, 0].movedim(dim - 2, 1)

    for dim in (2, 3):
        weights = r.derive(r.key(f"along {dim}"), functools.partial(matrix, dim, x.shape[dim]))
        x = product(x.move(dim, -1), r.value(weights)).move(-1, dim)
    return x


@rule("batch_norm")
def _batch_norm(
    r: Reading,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Value:
    tensors = [
        vector(given) or r.graph.builder.constant([x.shape[1]], fill) for given, fill in ((weight, 1), (bias, 0))
    ]
    # A read in the middle of a step must leave the statistics as they are.
    if not training or r.capture.mode != Mode.PREVIEW:
        tensors += [given.whole() for given in (running_mean, running_var) if given is not None]
    if training:
        if x.is_batched and math.prod(x.shape) * r.graph.samples == x.shape[1] * r.graph.batch:
            raise InputError("a micro-batch that has only one value for each channel")
        return _on_channels(x, lambda y: ops.batch_norm(y, ops.BatchNormTensors(*tensors), eps, momentum))
    return _on_channels(x, lambda y: ops.frozen_batch_norm(y, ops.BatchNormTensors(*tensors), eps))


@rule("group_norm")
def _group_norm(
    r: Reading,
    x: Value,
    num_groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Value:
    return _on_channels(x, lambda y: ops.group_norm(y, num_groups, vector(weight), vector(bias), eps))


@rule("instance_norm")
def _instance_norm(
    r: Reading,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Value:
    if running_mean is not None:
        raise InputError("track_running_stats=True")
    return _group_norm(r, x, x.shape[1], weight, bias, eps)
