"""Ops that pick elements by indices, which PyTorch works out from the batch."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch

from soybean._native import InputError, ops
from soybean._rules.arithmetic import combine, reduce, where
from soybean._rules.movement import sliced
from soybean._rules.table import rule
from soybean._trace.alignment import Alignment
from soybean._trace.host import Host
from soybean._trace.value import Value

if TYPE_CHECKING:
    from soybean._trace.reading import Reading


def _rows_of(r: Reading, table: Value, places: Host, padding: int | None = None) -> Value:
    laid, is_batched, back = r.lay_out(places)
    rows = table.reshape(table.shape[0], math.prod(table.shape[1:])).whole()
    found = ops.embedding(r.feed(laid, is_batched, torch.int32), rows, padding)
    return back(Value.of(r.graph, found, is_batched)).reshape(*places.shape, *table.shape[1:])


@rule("embedding", hosts=("indices",))
def _embedding(
    r: Reading,
    weight: Value,
    indices: Host | Value,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    if scale_grad_by_freq or sparse:
        raise InputError("sparse=True" if sparse else "scale_grad_by_freq=True")
    places = r.places(indices, weight.shape[0], "the indices of an embedding")
    return _rows_of(r, weight, places, padding_idx if padding_idx >= 0 else None)


def _taken(r: Reading, x: Value, dim: int, places: Host) -> Value:
    """The same places of every row along `dim`."""
    if dim == 0 and not x.is_batched:
        return _rows_of(r, x, places)
    aligned = Alignment([x], [dim])
    flat = r.feed(r.derive(r.key("places"), torch.flatten, places), False, torch.int32)
    y = aligned.leave(ops.gather(aligned.enter(), flat, aligned.place(dim)))
    return y.reshape(*x.shape[:dim], *places.shape, *x.shape[dim + 1 :])


def picked(r: Reading, x: Value, dim: int, places: Host) -> Value:
    """As torch.gather, with `places` broadcast. It compares each with every place, so it is for a few to a row."""
    dim %= x.rank
    size = x.shape[dim]
    numbers = r.derive(f"up to {size}", lambda: torch.arange(size))
    each = r.value(numbers).reshape(size, *[1] * (x.rank - 1 - dim))
    hits = combine(ops.equal, r.value(places).unsqueeze(dim + 1), each)
    return reduce(ops.sum, where(hits, x.unsqueeze(dim), 0), [dim + 1]).squeeze(dim + 1)


@rule("gather", "take_along_dim", hosts=("index", "indices"))
def _gather(
    r: Reading,
    x: Value,
    dim: int,
    index: Host | Value | None = None,
    indices: Host | Value | None = None,
    sparse_grad: bool = False,
) -> Value:
    given = index or indices
    assert given is not None
    for other, size in enumerate(r.shape):
        if other != dim % x.rank and size < x.shape[other]:
            x = sliced(x, other, range(size))
    return picked(r, x, dim, r.places(given, x.shape[dim], "the indices of a gather"))


@rule("index_select", hosts=("index",))
def _index_select(r: Reading, x: Value, dim: int, index: Host | Value) -> Value:
    return _taken(r, x, dim % x.rank, r.places(index, x.shape[dim], "indices")).reshape(*r.shape)


def _names_each_row(r: Reading, first: Host, rows: int) -> bool:
    is_column = math.prod(first.shape) == rows and first.shape[:1] == (rows,)
    return is_column and r.observe(r.key("rows"), lambda x: x.flatten().tolist() == list(range(rows)), first)


@rule("index", hosts=("indices",))
def _index(r: Reading, x: Value, indices: list[Host | Value | None]) -> Value:
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    places = [r.places(index, x.shape[dim], "indices", wraps=True) for dim, index in enumerate(indices) if index]
    if dims != list(range(dims[0], dims[-1] + 1)):
        # NumPy's rule: indices that are apart come first.
        x = x.permute(*dims, *(dim for dim in range(x.rank) if dim not in dims))
        dims = list(range(len(dims)))
    sizes, after = x.shape[dims[0] : dims[-1] + 1], x.shape[dims[-1] + 1 :]
    if dims == [0, 1] and _names_each_row(r, places[0], sizes[0]) and len(places[0].shape) >= len(places[1].shape):
        shape = torch.broadcast_shapes(places[0].shape, places[1].shape)
        own = r.derive(r.key("own"), lambda p: p.expand(shape).reshape(shape[0], -1, *[1] * len(after)), places[1])
        return picked(r, x, 1, own).reshape(*r.shape)

    def flat(*parts: torch.Tensor) -> torch.Tensor:
        return sum(part.to(parts[0].device).long() * math.prod(sizes[i + 1 :]) for i, part in enumerate(parts))

    merged = x.reshape(*x.shape[: dims[0]], math.prod(sizes), *after)
    return _taken(r, merged, dims[0], r.derive(r.key("flat"), flat, *places))


@rule("index_put", hosts=("indices",))
def _index_put(
    r: Reading, x: Value, indices: list[Host | Value | None], values: Value, accumulate: bool = False
) -> Value:
    mask = indices[0]
    is_masked = len(indices) == 1 and mask is not None and r.call.args[1][0].meta.dtype == torch.bool
    if mask is None or not is_masked or accumulate or values.rank > x.rank - len(mask.shape):
        raise InputError("anything but a mask and one value for all that it picks")
    return where(r.value(mask).reshape(*mask.shape, *[1] * (x.rank - len(mask.shape))), values, x)
