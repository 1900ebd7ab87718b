"""Ops that only move elements."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from soybean._native import InputError, ops
from soybean._rules.arithmetic import times
from soybean._rules.table import rule
from soybean._trace.alignment import Alignment, as_computed
from soybean._trace.calls import RESHAPES
from soybean._trace.host import Host
from soybean._trace.value import Value

if TYPE_CHECKING:
    from soybean._trace.reading import Reading

# Up to so many equal parts, such as queries, keys and values, are cut by one op.
FEW_PARTS = 4


@rule(*RESHAPES)
def _reshape(
    r: Reading,
    x: Value,
    *,
    size: Any = None,
    shape: Any = None,
    sizes: Any = None,
    dim: Any = None,
    start_dim: Any = None,
    end_dim: Any = None,
) -> Value:
    return x.reshape(*r.shape)


@rule("expand", "broadcast_to")
def _expand(r: Reading, x: Value, *, size: Any = None, implicit: Any = None) -> Value:
    return x.expand(*r.shape)


@rule("permute")
def _permute(r: Reading, x: Value, dims: list[int]) -> Value:
    return x.permute(*dims)


@rule("transpose", "swapdims", "mT")
def _transpose(r: Reading, x: Value, dim0: int = -2, dim1: int = -1) -> Value:
    return x.transpose(dim0, dim1) if x.rank else x


@rule("swapaxes")
def _swapaxes(r: Reading, x: Value, axis0: int, axis1: int) -> Value:
    return _transpose(r, x, axis0, axis1)


@rule("t", "numpy_T")
def _reverse_dims(r: Reading, x: Value) -> Value:
    return x.permute(*reversed(range(x.rank)))


@rule("movedim", "moveaxis")
def _movedim(r: Reading, x: Value, source: int | list[int], destination: int | list[int]) -> Value:
    sources, targets = ([dim % x.rank for dim in ([d] if isinstance(d, int) else d)] for d in (source, destination))
    rest = (dim for dim in range(x.rank) if dim not in sources)
    return x.permute(*(sources[targets.index(dim)] if dim in targets else next(rest) for dim in range(x.rank)))


@rule("repeat")
def _repeat(r: Reading, x: Value, repeats: list[int]) -> Value:
    sizes = x.with_rank(len(repeats)).shape
    spaced = x.reshape(*(extent for size in sizes for extent in (1, size)))
    return spaced.expand(*itertools.chain(*zip(repeats, sizes, strict=True))).reshape(*r.shape)


@rule("repeat_interleave")
def repeat_each(r: Reading, x: Value, repeats: Any, dim: int | None = None, output_size: Any = None) -> Value:
    if not isinstance(repeats, int) or dim is None:
        raise InputError("a tensor of repeats, or no dim")
    dim %= x.rank
    before, size, after = x.shape[:dim], x.shape[dim], x.shape[dim + 1 :]
    return x.unsqueeze(dim + 1).expand(*before, size, repeats, *after).reshape(*before, size * repeats, *after)


@rule("pixel_shuffle")
def _pixel_shuffle(r: Reading, x: Value, upscale_factor: int) -> Value:
    blocks = x.reshape(math.prod(x.shape[:-3]), r.shape[-3], upscale_factor, upscale_factor, *x.shape[-2:])
    return blocks.permute(0, 1, 4, 2, 5, 3).reshape(*r.shape)


def sliced(x: Value, dim: int, places: range) -> Value:
    if places == range(x.shape[dim]):
        return x
    if not places:
        raise InputError("an empty result")
    dim %= x.rank
    if (place := x.batch_place()) is not None and place[0] == dim and place[1] > 1 and places.step == 1:
        # Of batches that were joined, such as chosen and rejected answers, it may take whole ones.
        size = x.shape[dim] // place[1]
        if places.start % size == 0 and places.stop % size == 0:
            batches = x.reshape(*x.shape[:dim], place[1], size, *x.shape[dim + 1 :])
            some = sliced(batches, dim, range(places.start // size, places.stop // size))
            return some.reshape(*x.shape[:dim], len(places), *x.shape[dim + 1 :])
    aligned = Alignment([x], [dim])
    return aligned.leave(ops.slice(aligned.enter(), aligned.place(dim), places.start, len(places), places.step))


def unbound(x: Value, dim: int) -> list[Value]:
    aligned = Alignment([x], [dim])
    whole, place = aligned.enter(), aligned.place(dim)
    parts = x.graph.once(("unbind", whole.id, place), lambda: ops.unbind(whole, place))
    shape = list(whole.shape)
    shape[place] = 1
    return [aligned.leave(x.graph.reshape(part, shape)).squeeze(dim) for part in parts]


def joined(parts: Sequence[Value], dim: int) -> Value:
    if len(parts) == 1:
        return parts[0]
    # The engine never joins along its first dimension.
    aligned = Alignment(parts, [dim], full=True)
    tensors = [as_computed(x, aligned.is_batched) for x in aligned.entered()]
    place = len(tensors[0].shape) + aligned.place(dim)
    if place > 0:
        return aligned.leave(ops.concat(tensors, place))
    graph = aligned.graph
    whole = ops.concat([graph.reshape(x, [1, *x.shape]) for x in tensors], 1)
    return aligned.leave(graph.reshape(whole, whole.shape[1:]))


@rule("slice")
def _slice(
    r: Reading, x: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    return sliced(x, dim, range(x.shape[dim])[start:end:step])


@rule("narrow")
def _narrow(r: Reading, x: Value, dim: int, start: int, length: int) -> Value:
    return sliced(x, dim, range(x.shape[dim])[start:][:length])


@rule("select")
def _select(r: Reading, x: Value, dim: int, index: int) -> Value:
    if 1 < x.shape[dim] <= FEW_PARTS:
        return unbound(x, dim)[index]
    return sliced(x, dim, range(x.shape[dim])[index:][:1]).squeeze(dim)


@rule("unbind")
def _unbind(r: Reading, x: Value, dim: int = 0) -> list[Value]:
    return unbound(x, dim)


def _parts(x: Value, dim: int, sizes: Sequence[int]) -> list[Value]:
    dim %= x.rank
    if 1 < len(sizes) <= FEW_PARTS and len(set(sizes)) == 1:
        return unbound(x.reshape(*x.shape[:dim], len(sizes), sizes[0], *x.shape[dim + 1 :]), dim)
    return [sliced(x, dim, range(*ends)) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


@rule("split", "split_with_sizes", "chunk", "tensor_split")
def _split(
    r: Reading,
    x: Value,
    *,
    dim: int = 0,
    split_size: Any = None,
    split_sizes: Any = None,
    chunks: Any = None,
    sections: Any = None,
    indices: Sequence[int] = (),
) -> list[Value | None]:
    """An empty part is no tensor of the engine's."""
    sizes = [part.shape[dim] for part in r.call.meta]
    if sum(sizes) != x.shape[dim]:
        raise InputError("parts that overlap")
    parts = iter(_parts(x, dim, [size for size in sizes if size]))
    return [next(parts) if size else None for size in sizes]


@rule("glu")
def _glu(r: Reading, x: Value, dim: int = -1) -> Value:
    value, gate = _parts(x, dim, [r.shape[dim]] * 2)
    return times(value, gate.map(ops.sigmoid))


@rule("cat", "concat", "concatenate", hosts=("tensors",))
def _cat(r: Reading, tensors: list[Host | Value], dim: int = 0) -> Value:
    return joined([r.value(x) for x in tensors if math.prod(x.shape) > 0], dim)


@rule("stack")
def _stack(r: Reading, tensors: list[Value], dim: int = 0) -> Value:
    return joined([x.unsqueeze(dim) for x in tensors], dim)


@rule("slice_scatter")
def _slice_scatter(
    r: Reading, x: Value, src: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    size = x.shape[dim]
    places = range(size)[start:end:step]
    if step != 1:
        raise InputError("a step")
    before, after = ([sliced(x, dim, rest)] if rest else [] for rest in (range(places.start), range(places.stop, size)))
    return joined([*before, src, *after], dim)


@rule("select_scatter")
def _select_scatter(r: Reading, x: Value, src: Value, dim: int, index: int) -> Value:
    index %= x.shape[dim]
    return _slice_scatter(r, x, src.unsqueeze(dim), dim, index, index + 1)


@rule("flip")
def _flip(r: Reading, x: Value, dims: list[int]) -> Value:
    return functools.reduce(lambda y, dim: sliced(y, dim, range(y.shape[dim])[::-1]), dims, x)


@rule("roll")
def _roll(r: Reading, x: Value, shifts: list[int], dims: Sequence[int] = ()) -> Value:
    if not dims:
        raise InputError("no dims")
    for shift, dim in zip(shifts, dims, strict=True):
        places = range(x.shape[dim])
        cut = -shift % len(places)
        x = joined([sliced(x, dim, part) for part in (places[cut:], places[:cut]) if part], dim)
    return x


def _padded_from_itself(x: Value, dim: int, before: int, after: int, mode: str) -> Value:
    places = range(x.shape[dim])
    if mode == "replicate":
        ends = [(sliced(x, dim, end), count) for end, count in ((places[:1], before), (places[-1:], after))]
        sides = [[end.expand(*x.shape[:dim], count, *x.shape[dim + 1 :])] if count else [] for end, count in ends]
    else:
        circular = (places[len(places) - before :], places[:after])
        reflected = (places[1 : before + 1][::-1], places[::-1][1 : after + 1])
        sides = [[sliced(x, dim, side)] if side else [] for side in (circular if mode == "circular" else reflected)]
    return joined([*sides[0], x, *sides[1]], dim)


@rule("pad", "constant_pad_nd")
def _pad(r: Reading, x: Value, pad: list[int], mode: str = "constant", value: float | None = None) -> Value:
    sides = {}
    for i, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        dim = x.rank - 1 - i
        x = sliced(x, dim, range(max(-before, 0), x.shape[dim] + min(after, 0)))
        if max(before, after) > 0:
            sides[dim] = (max(before, 0), max(after, 0))
    if mode != "constant" or not sides:
        return functools.reduce(lambda y, dim: _padded_from_itself(y, dim, *sides[dim], mode), sides, x)
    return padded(x, sides, value or 0)


def padded(x: Value, sides: Mapping[int, tuple[int, int]], value: float) -> Value:
    aligned = Alignment([x], list(sides))
    inner = as_computed(aligned.enter(), aligned.is_batched)
    starts, ends = [0] * len(inner.shape), [0] * len(inner.shape)
    for dim, added in sides.items():
        starts[aligned.place(dim)], ends[aligned.place(dim)] = added
    return aligned.leave(ops.pad_dims(inner, starts, ends, value))
