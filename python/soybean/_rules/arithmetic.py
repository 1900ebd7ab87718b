"""Arithmetic on Values and numbers, for rules to spell their formulas with."""

import math
from collections.abc import Callable, Sequence

from soybean._native import Tensor, ops
from soybean._trace.alignment import Alignment
from soybean._trace.value import Value

Operand = Value | float


def combine(op: Callable[..., Tensor], *operands: Operand) -> Value:
    """An op of one element of each, at least one of which is a Value."""
    values = [x for x in operands if isinstance(x, Value)]

    def apply(tensors: list[Tensor]) -> Tensor:
        given = iter(tensors)
        return op(*(next(given) if isinstance(x, Value) else ops.number_like(tensors[0], x) for x in operands))

    if all(x is values[0] for x in values):
        return values[0].map(lambda tensor: apply([tensor] * len(values)))
    aligned = Alignment(values)
    return aligned.leave(apply(aligned.entered()))


def plus(a: Operand, b: Operand) -> Value:
    return a if isinstance(a, Value) and b == 0 else combine(ops.plus, a, b)


def minus(a: Operand, b: Operand) -> Value:
    return combine(ops.minus, a, b)


def times(a: Value, b: Operand) -> Value:
    if isinstance(b, Value):
        return combine(ops.times, a, b)
    return a if b == 1 else a.map(lambda x: ops.scale(x, b))


def divide(a: Operand, b: Operand) -> Value:
    if isinstance(a, Value) and not isinstance(b, Value) and b != 0:
        return times(a, 1 / b)
    return combine(ops.divide, a, b)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    return combine(ops.where, condition, a, b)


def clip(x: Value, least: float = -math.inf, most: float = math.inf) -> Value:
    return x.map(lambda tensor: ops.clip(tensor, least, most))


def mean_of_all(x: Value) -> Value:
    """Over a micro-batch it stands for the whole batch's, as long as all that follows is linear."""
    x.graph.totals += x.is_batched
    return Value.of(x.graph, ops.mean(x.tensor) if x.tensor.shape else x.tensor, False)


def sum_of_all(x: Value) -> Value:
    return mean_of_all(times(x, math.prod(x.shape)))


def reduce(op: Callable[[Tensor, list[int]], Tensor], x: Value, dims: Sequence[int]) -> Value:
    """It leaves each of `dims` with one element."""
    if x.rank == 0:
        return x
    if len(dims) == x.rank and op in (ops.sum, ops.mean):
        x = x.unbatched()
        return (sum_of_all(x) if op is ops.sum else mean_of_all(x)).with_rank(x.rank)
    aligned = Alignment([x], dims)
    return aligned.leave(op(aligned.enter(), [aligned.place(dim) for dim in dims]))
