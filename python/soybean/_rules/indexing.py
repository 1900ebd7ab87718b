"""Ops that pick elements by indices, which PyTorch works out from the batch."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch

from soybean._native import InputError, ops
from soybean._rules.arithmetic import where
from soybean._rules.picking import as_indices, checked, picked
from soybean._rules.table import rule
from soybean._trace.alignment import Alignment
from soybean._trace.host import Host, without_repeats
from soybean._trace.value import Value

if TYPE_CHECKING:
    from soybean._trace.reading import Reading


def _rows_of(r: Reading, table: Value, places: Host, padding: int | None = None) -> Value:
    laid, is_batched, back = r.lay_out(places)
    rows = table.reshape(table.shape[0], math.prod(table.shape[1:])).whole()
    found = ops.embedding(r.feed(laid, is_batched, torch.int32), rows, padding)
    return back(Value.of(r.graph, found, is_batched)).reshape(*places.shape, *table.shape[1:])


def _rows_by_model(r: Reading, table: Value, indices: Value, padding: int | None = None) -> Value:
    known = checked(r, "indices", indices, table.shape[0], "indices")
    aligned = Alignment([known.unsqueeze(-1)], [-1], last=True, full=True)
    ids = aligned.enter()
    rows = table.reshape(table.shape[0], math.prod(table.shape[1:])).whole()
    found = ops.embedding(as_indices(r.graph.reshape(ids, ids.shape[:-1])), rows, padding)
    return aligned.leave(found).reshape(*r.shape)


@rule("embedding", hosts=("indices",))
def _embedding(
    r: Reading,
    weight: Value,
    indices: Host | Value,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    if scale_grad_by_freq:
        raise InputError("scale_grad_by_freq=True")
    if isinstance(indices, Value):
        return _rows_by_model(r, weight, indices, padding_idx if padding_idx >= 0 else None)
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


@rule("index_select", hosts=("index",))
def _index_select(r: Reading, x: Value, dim: int, index: Host | Value) -> Value:
    x = x.with_rank(max(x.rank, 1))
    return _taken(r, x, dim % x.rank, r.places(index, x.shape[dim], "indices")).reshape(*r.shape)


def _names_each_row(r: Reading, first: Host, rows: int) -> bool:
    is_column = math.prod(first.shape) == rows and first.shape[:1] == (rows,)
    return is_column and r.observe(r.key("rows"), lambda x: x.flatten().tolist() == list(range(rows)), first)


@rule("index", hosts=("indices",))
def _index(r: Reading, x: Value, indices: list[Host | Value | None]) -> Value:
    if len(indices) == 1 and isinstance(indices[0], Value) and not x.is_batched:
        return _rows_by_model(r, x, indices[0])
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
        return picked(x, 1, r.value(own)).reshape(*r.shape)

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


@rule("masked_scatter", hosts=("mask",))
def _masked_scatter(r: Reading, x: Value, mask: Host | Value, source: Value) -> Value:
    """For a mask of whole rows, as that of the tokens which stand for an image's patches."""
    if not isinstance(mask, Host) or x.rank < 2 or x.shape != r.shape or math.prod(source.shape) % x.shape[-1]:
        raise InputError("a mask that depends on a parameter, or parts of rows")
    shape, count = x.shape, math.prod(source.shape) // x.shape[-1]

    def is_of_rows(flags: torch.Tensor) -> bool:
        return bool(flags.ndim > 0 and len(without_repeats(flags.movedim(-1, 0))) == 1)

    if not r.observe(r.key("whole rows"), is_of_rows, mask):
        raise InputError("parts of rows")
    rows = r.derive(r.key("rows"), lambda flags: flags.expand(shape)[..., 0], mask)
    places = r.derive(r.key("sources"), lambda flags: (flags.flatten().cumsum(0).view(flags.shape) - 1) * flags, rows)
    found = _rows_of(r, source.reshape(count, shape[-1]), r.places(places, count, "the rows that a mask picks"))
    return where(r.value(rows).unsqueeze(-1), found, x)
