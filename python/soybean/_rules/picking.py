"""Ops with indices of their own for each line along a dimension. Those may come from the model."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING

import torch

from soybean._native import InputError, Tensor, ops
from soybean._rules.arithmetic import Operand, combine, plus, times, where
from soybean._rules.movement import sliced
from soybean._rules.table import rule
from soybean._trace.alignment import Alignment
from soybean._trace.calls import CASTS, MOST_EXACT, MOVES, Call
from soybean._trace.host import Host
from soybean._trace.value import Value

if TYPE_CHECKING:
    from soybean._trace.reading import Reading

RANKINGS = {"topk", "sort", "max", "min", "kthvalue", "median", "mode"}


def _ranking_of(indices: Call) -> Call | None:
    """The call that found them."""
    while indices.name in MOVES | CASTS or (indices.op is operator.getitem and indices.inputs[0].name in MOVES):
        indices = indices.inputs[0]
    if indices.op is operator.getitem and indices.inputs[0].name in RANKINGS and indices.args[1] == 1:
        return indices.inputs[0]
    return indices if indices.name in ("argmax", "argmin", "argsort") else None


def checked(r: Reading, name: str, indices: Host | Value, count: int, what: str) -> Value:
    """The argument of that name. Those of the model must be known to be below `count`, since only PyTorch checks."""
    if count > MOST_EXACT:
        raise InputError(f"over {MOST_EXACT} places")
    if isinstance(indices, Host):
        return r.value(r.places(indices, count, what, wraps=r.call.name == "take_along_dim"))
    given = r.call.arguments()[name]
    ranking = _ranking_of(given if isinstance(given, Call) else given[0])
    if ranking is not None and (ranked := ranking.inputs[0].meta).ndim:
        dim = ranking.arguments().get("dim", None if ranking.name.startswith("argm") else -1)
        if (ranked.numel() if dim is None else ranked.shape[dim]) <= count:
            return indices
    raise InputError("indices that depend on a parameter")


def as_indices(x: Tensor) -> Tensor:
    indices: Tensor = ops.cast(x, ops.ElementType.INT32)
    return indices


def picked(x: Value, dim: int, places: Value) -> Value:
    """As torch.gather, with the two broadcast."""
    aligned = Alignment([x.map(ops.before_casts), places], [dim], full=True)
    return aligned.leave(ops.take_along(aligned.enter(0), as_indices(aligned.enter(1)), aligned.place(dim)))


def _added(src: Value, dim: int, places: Value, extent: int) -> Value:
    aligned = Alignment([src, places], [dim], full=True)
    return aligned.leave(ops.add_along(aligned.enter(0), as_indices(aligned.enter(1)), aligned.place(dim), extent))


def _cut_to(x: Value, shape: tuple[int, ...], but: int | None = None) -> Value:
    if x.rank == 0 or x.rank != len(shape):
        raise InputError("a scalar")
    for dim, size in enumerate(shape):
        x = x if but is not None and dim == but % x.rank else sliced(x, dim, range(min(size, x.shape[dim])))
    return x


@rule("gather", "take_along_dim", hosts=("index", "indices"))
def _gather(
    r: Reading,
    x: Value,
    dim: int | None = None,
    index: Host | Value | None = None,
    indices: Host | Value | None = None,
    sparse_grad: bool = False,
) -> Value:
    given = index or indices
    if given is None or dim is None:
        raise InputError("no dim")
    x = _cut_to(x, r.shape, dim)
    return picked(x, dim, checked(r, "index" if index else "indices", given, x.shape[dim], "the indices of a gather"))


@rule("topk")
def _topk(r: Reading, x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Value]:
    if x.rank == 0 or x.shape[dim] > ops.most_ranked:
        raise InputError("long rows")
    aligned = Alignment([times(x, 1 if largest else -1)], [dim], last=True)
    places = aligned.leave(ops.top_places(aligned.enter(), k, sorted))
    return [picked(x, dim, places), places]


@rule("one_hot")
def _one_hot(r: Reading, x: Value, num_classes: int = -1) -> Value:
    classes = r.derive(f"up to {r.shape[-1]}", lambda size=r.shape[-1]: torch.arange(size, device="cpu"))
    return combine(ops.equal, checked(r, "self", x, r.shape[-1], "classes").unsqueeze(-1), r.value(classes))


def added_rows(r: Reading, src: Value, dim: int, index: Host, extent: int) -> Value:
    """The same places for every line along `dim`."""
    aligned = Alignment([src], [dim])
    flat = r.feed(r.derive(r.key("places"), torch.flatten, r.places(index, extent, "indices")), False, torch.int32)
    rows = aligned.enter()
    return aligned.leave(ops.scatter_add(rows, flat, len(rows.shape) + aligned.place(dim), extent))


@rule("index_add", hosts=("index",))
def _index_add(r: Reading, x: Value, dim: int, index: Host | Value, source: Value, alpha: float = 1) -> Value:
    if not isinstance(index, Host) or x.rank == 0 or source.rank != x.rank:
        raise InputError("indices that depend on a parameter, or a scalar")
    return plus(x, times(added_rows(r, source, dim, index, x.shape[dim]), alpha))


@rule("scatter_add", hosts=("index",))
def _scatter_add(r: Reading, x: Value, dim: int, index: Host | Value, src: Value) -> Value:
    src = _cut_to(src, index.shape)
    dim %= x.rank
    if any(size != x.shape[other] for other, size in enumerate(index.shape) if other != dim):
        raise InputError("fewer lines than the tensor")
    strides = r.call.arguments()["index"].meta.stride()
    if isinstance(index, Host) and all(not step or index.shape[i] == 1 for i, step in enumerate(strides) if i != dim):
        line = r.derive(
            r.key("line"), lambda every: every.movedim(dim, 0).flatten(1)[:, 0] if every.ndim > 1 else every, index
        )
        return plus(x, added_rows(r, src, dim, line, x.shape[dim]))
    return plus(x, _added(src, dim, checked(r, "index", index, x.shape[dim], "indices"), x.shape[dim]))


@rule("scatter", hosts=("index",))
def _scatter(
    r: Reading, x: Value, dim: int, index: Host | Value, src: Value | None = None, value: Operand | None = None
) -> Value:
    """A tensor's elements must go to distinct places, as those of a ranking along the same dimension are."""
    ranking = r.call.arguments()["index"]
    ranking = ranking.inputs[0] if ranking.op is operator.getitem else ranking
    is_distinct = ranking.name in ("topk", "sort") and (ranking.arguments().get("dim", -1) - dim) % max(x.rank, 1) == 0
    is_whole = (
        x.rank == len(index.shape) > 0
        and math.prod(index.shape) * x.shape[dim] == math.prod(x.shape) * index.shape[dim]
    )
    if not is_whole or (src is not None and not is_distinct):
        raise InputError("places that may repeat, or fewer lines than the tensor")
    places = checked(r, "index", index, x.shape[dim], "indices")
    hits = _added(combine(ops.equal, places, places), dim, places, x.shape[dim])
    if src is None:
        assert value is not None
        return where(hits, value, x)
    return where(hits, _added(_cut_to(src, index.shape), dim, places, x.shape[dim]), x)


@rule("tril", "triu")
def _triangle(r: Reading, x: Value, diagonal: int = 0) -> Value:
    cut, shape = getattr(torch, r.call.name.removesuffix("_")), x.shape[-2:]
    kept = r.derive(f"{cut.__name__} {diagonal} of {shape}", lambda: cut(torch.ones(shape, device="cpu"), diagonal))
    return where(r.value(kept), x, 0)
