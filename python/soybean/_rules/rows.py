"""Reductions, softmax and norms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from soybean._native import InputError, Tensor, ops
from soybean._rules.arithmetic import clip, combine, divide, mean_of_all, minus, plus, reduce, sum_of_all, times, where
from soybean._rules.elementwise import as_asked
from soybean._rules.table import rule
from soybean._trace.alignment import Alignment
from soybean._trace.value import Value

if TYPE_CHECKING:
    from soybean._trace.reading import Reading

Dims = int | Sequence[int] | None


def _listed(x: Value, dim: Dims) -> list[int]:
    """PyTorch lets a scalar be reduced along 0 or -1."""
    if x.rank == 0:
        return []
    return [dim] if isinstance(dim, int) else list(dim or range(x.rank))


def _extreme(x: Value, dims: Sequence[int], sign: int) -> Value:
    return times(reduce(ops.largest, times(x, sign), dims), sign)


def first_largest(r: Reading, x: Value, dims: Sequence[int]) -> Value:
    """As an op that also gives an index, it passes its gradient to only the first of equals."""
    shape = [size if any(dim % x.rank == i for dim in dims) else 1 for i, size in enumerate(x.shape)]
    earliness = r.derive(r.key("earliness"), lambda: torch.arange(math.prod(shape), 0, -1.0, device="cpu").view(shape))
    values = x.map(ops.detach)
    ranks = times(combine(ops.equal, values, reduce(ops.largest, values, dims)), r.value(earliness))
    return reduce(ops.largest, where(combine(ops.equal, ranks, reduce(ops.largest, ranks, dims)), x, -math.inf), dims)


@rule("argmax", "argmin")
def _argmax(r: Reading, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return _first_place(times(x, 1 if r.call.name == "argmax" else -1), dim).reshape(*r.shape)


def _first_place(x: Value, dim: int | None) -> Value:
    """Of the largest."""
    if dim is None or x.rank == 0:
        x, dim = x.reshape(math.prod(x.shape)), 0
    aligned = Alignment([x.map(ops.before_casts)], [dim], last=True)
    return aligned.leave(ops.argmax(aligned.enter()))


@rule("sum", "mean")
def _sum(r: Reading, x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    if len(_listed(x, dim)) >= x.rank:
        return (sum_of_all if r.call.name == "sum" else mean_of_all)(x).reshape(*r.shape)
    return reduce(ops.sum if r.call.name == "sum" else ops.mean, x, _listed(x, dim)).reshape(*r.shape)


@rule("amax", "amin", "max", "min")
def _max(r: Reading, x: Value, dim: Dims = None, keepdim: bool = False, other: Value | None = None) -> Any:
    is_max = r.call.name.endswith("max")
    if other is not None:
        return combine(ops.maximum if is_max else ops.minimum, x, other)
    sign = 1 if is_max else -1
    if isinstance(r.call.meta, torch.Tensor):
        return _extreme(x, _listed(x, dim), sign).reshape(*r.shape)
    assert isinstance(dim, int)
    parts = times(first_largest(r, times(x, sign), _listed(x, dim)), sign), _first_place(times(x, sign), dim)
    return [part.reshape(*r.call.meta[0].shape) for part in parts]


@rule("logsumexp")
def _logsumexp(r: Reading, x: Value, dim: Dims, keepdim: bool = False) -> Value:
    dims = _listed(x, dim)
    top = clip(_extreme(x, dims, 1), -3e38, 3e38).map(ops.detach)
    return plus(reduce(ops.sum, minus(x, top).map(ops.exp), dims).map(ops.log), top).reshape(*r.shape)


@rule("var", "std", "var_mean", "std_mean")
def _var(
    r: Reading,
    x: Value,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: float | None = None,
) -> Any:
    dims = _listed(x, dim)
    count = math.prod(x.shape[dim] for dim in dims)
    mean = reduce(ops.mean, x, dims)
    centred = minus(x, mean)
    y = divide(
        reduce(ops.mean, times(centred, centred), dims), 1 - (unbiased if correction is None else correction) / count
    )
    y = _root(y) if r.call.name.startswith("std") else y
    if r.call.name.endswith("mean"):
        return [part.reshape(*r.call.meta[0].shape) for part in (y, mean)]
    return y.reshape(*r.shape)


def _root(x: Value) -> Value:
    """The floor gives zeros a gradient of 0, as PyTorch's norms do."""
    return where(x, clip(x, 1.2e-38).map(ops.sqrt), 0)


def length(x: Value, dims: Sequence[int], order: float = 2) -> Value:
    if order == 2:
        return _root(reduce(ops.sum, times(x, x), dims))
    if order == 1:
        return reduce(ops.sum, x.map(ops.abs), dims)
    if order == math.inf:
        return _extreme(x.map(ops.abs), dims, 1)
    raise InputError(f"the order {order}")


@rule("linalg_vector_norm", "linalg_norm", "norm")
def _norm(
    r: Reading,
    x: Value,
    ord: float | None = None,
    p: float | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Value:
    order = next((given for given in (ord, p) if given is not None), 2)
    if r.call.name == "linalg_norm" and ord is not None and len(_listed(x, dim)) > 1:
        raise InputError("an order for matrices")
    return length(x, _listed(x, dim), order).reshape(*r.shape)


@rule("cosine_similarity")
def _cosine_similarity(r: Reading, x1: Value, x2: Value, dim: int = 1, eps: float = 1e-8) -> Value:
    shape = torch.broadcast_shapes(x1.shape, x2.shape)
    a, b = (divide(x, clip(length(x, [dim]), eps)) for x in (x1.expand(*shape), x2.expand(*shape)))
    return reduce(ops.sum, times(a, b), [dim]).reshape(*r.shape)


@rule("pairwise_distance")
def _pairwise_distance(
    r: Reading, x1: Value, x2: Value, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Value:
    return length(plus(minus(x1, x2), eps), [-1], p).reshape(*r.shape)


def along(op: Callable[[Tensor, int], Tensor], x: Value, dim: int) -> Value:
    if x.rank == 0:
        return along(op, x.unsqueeze(0), 0).squeeze(0)
    aligned = Alignment([x], [dim])
    return aligned.leave(op(aligned.enter(), aligned.place(dim)))


@rule("softmax", "log_softmax")
def _softmax(r: Reading, x: Value, dim: int, dtype: Any = None) -> Value:
    return along(ops.softmax if r.call.name == "softmax" else ops.log_softmax, as_asked(x, dtype), dim)


def vector(x: Value | None) -> Tensor | None:
    return None if x is None else x.reshape(math.prod(x.shape)).whole()


def _on_last(x: Value, shape: Sequence[int], op: Callable[[Tensor], Tensor]) -> Value:
    aligned = Alignment([x.reshape(*x.shape[: -len(shape)], math.prod(shape))], [-1], last=True)
    return aligned.leave(op(aligned.enter())).reshape(*x.shape)


@rule("layer_norm")
def _layer_norm(
    r: Reading,
    x: Value,
    normalized_shape: list[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Value:
    return _on_last(x, normalized_shape, lambda rows: ops.layer_norm(rows, vector(weight), vector(bias), eps))


@rule("rms_norm")
def _rms_norm(
    r: Reading, x: Value, normalized_shape: list[int], weight: Value | None = None, eps: float | None = None
) -> Value:
    least = torch.finfo(torch.float32).eps if eps is None else eps
    return _on_last(x, normalized_shape, lambda rows: ops.rms_norm(rows, vector(weight), least))


@rule("_weight_norm")
def _weight_norm(r: Reading, v: Value, g: Value, dim: int = 0) -> Value:
    return times(v, divide(g, length(v, [other for other in range(v.rank) if other != dim])))
