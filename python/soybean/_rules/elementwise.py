"""Ops of one element of each operand."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from soybean._native import InputError, Tensor, ops
from soybean._rules.arithmetic import Operand, clip, combine, divide, minus, plus, reduce, times, where
from soybean._rules.table import rule
from soybean._trace.host import Host
from soybean._trace.value import Value

if TYPE_CHECKING:
    from soybean._trace.reading import Reading


def _add_unary(name: str, function: Callable[[Value], Value]) -> None:
    rule(name)(lambda r, x: function(x))


def _add_binary(names: str, op: Callable[[Tensor, Tensor], Tensor]) -> None:
    rule(*names.split())(lambda r, x, other: combine(op, x, other))


def _mapping(op: Callable[[Tensor], Tensor]) -> Callable[[Value], Value]:
    return lambda x: x.map(op)


def _is_zero(x: Tensor) -> Tensor:
    is_zero: Tensor = ops.equal(x, ops.number_like(x, 0))
    return is_zero


def _is_true(x: Tensor) -> Tensor:
    return _is_zero(_is_zero(x))


for _name in ("relu", "sigmoid", "tanh", "silu", "exp", "expm1", "log", "log1p", "sqrt", "erf", "abs", "sin", "cos"):
    _add_unary(_name, _mapping(getattr(ops, _name)))
_add_unary("hardswish", _mapping(ops.hard_swish))
_add_unary("logical_not", _mapping(_is_zero))
_add_unary("neg", lambda x: times(x, -1))
_add_unary("square", lambda x: times(x, x))
_add_unary("reciprocal", lambda x: divide(1, x))
_add_unary("rsqrt", lambda x: divide(1, x.map(ops.sqrt)))
# A gradient is stopped where a call that has one reads the result.
_add_unary("detach", lambda x: x)
_add_unary("relu6", lambda x: clip(x, 0, 6))
_add_unary("hardsigmoid", lambda x: clip(plus(times(x, 1 / 6), 0.5), 0, 1))
_add_unary("mish", lambda x: times(x, x.map(ops.softplus).map(ops.tanh)))
_add_unary("log_sigmoid", lambda x: times(times(x, -1).map(ops.softplus), -1))
_add_unary("selu", lambda x: times(_elu(x, 1.6732632423543772), 1.0507009873554805))
_add_binary("maximum", ops.maximum)
_add_binary("minimum", ops.minimum)
_add_binary("eq", ops.equal)
_add_binary("ne", lambda a, b: _is_zero(ops.equal(a, b)))
_add_binary("lt", ops.less)
_add_binary("le", ops.less_equal)
_add_binary("gt", lambda a, b: ops.less(b, a))
_add_binary("ge", lambda a, b: ops.less_equal(b, a))
_add_binary("logical_and", lambda a, b: ops.minimum(_is_true(a), _is_true(b)))
_add_binary("logical_or", lambda a, b: ops.maximum(_is_true(a), _is_true(b)))


@rule("bitwise_not", "bitwise_and", "bitwise_or", "__and__", "__or__")
def _logic(r: Reading, x: Value, other: Operand = 0) -> Value:
    if r.call.meta.dtype != torch.bool:
        raise InputError("whole numbers")
    return (
        x.map(_is_zero)
        if "not" in r.call.name
        else combine(ops.minimum if "and" in r.call.name else ops.maximum, x, other)
    )


def _scaled(x: Operand, alpha: float) -> Operand:
    return times(x, alpha) if isinstance(x, Value) else x * alpha


@rule("add")
def _add(r: Reading, x: Value, other: Operand, alpha: float = 1) -> Value:
    if r.call.meta.dtype == torch.bool:
        return combine(ops.maximum, x, other)
    return plus(x, _scaled(other, alpha))


@rule("sub")
def _sub(r: Reading, x: Value, other: Operand, alpha: float = 1) -> Value:
    return minus(x, _scaled(other, alpha))


@rule("rsub")
def _rsub(r: Reading, x: Value, other: Operand, alpha: float = 1) -> Value:
    return minus(other, times(x, alpha))


@rule("mul", "multiply")
def _mul(r: Reading, x: Value, other: Operand) -> Value:
    return times(x, other)


@rule("div", "true_divide", "divide")
def _div(r: Reading, x: Value, other: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode is not None:
        raise InputError(f"rounding_mode={rounding_mode!r}")
    return divide(x, other)


@rule("pow")
def _pow(r: Reading, x: Operand, exponent: Operand) -> Value:
    return times(x, x) if isinstance(x, Value) and exponent == 2 else combine(ops.power, x, exponent)


@rule("addcmul")
def _addcmul(r: Reading, x: Value, tensor1: Value, tensor2: Value, value: float = 1) -> Value:
    return plus(x, times(times(tensor1, tensor2), value))


@rule("lerp")
def _lerp(r: Reading, x: Value, end: Value, weight: Operand) -> Value:
    """From the nearer end, as PyTorch does."""
    if isinstance(weight, Value) or abs(weight) < 0.5:
        return plus(x, times(minus(end, x), weight))
    return minus(end, times(minus(end, x), 1 - weight))


@functools.cache
def _slope_at(is_tensor: bool) -> float:
    """Of a clamp. It has changed between PyTorch's versions, so the one that is running is asked."""
    x = torch.zeros((), device="cpu")
    with torch.inference_mode(False), torch.enable_grad():
        return float(torch.autograd.grad(x.requires_grad_().clamp(min=x.detach() if is_tensor else 0), x)[0])


@rule("clamp", "clip", "clamp_min", "clamp_max")
def clamp(r: Reading, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    is_tensor = r.call.name.startswith("cl") and any(each.meta is not None for each in r.call.inputs[1:])
    for bound, is_least in ((min, True), (max, False)):
        if bound is None:
            continue
        if (slope := _slope_at(is_tensor)) == 0.5:
            x = combine(ops.maximum if is_least else ops.minimum, x, bound)
        else:
            is_past = ops.less if slope else ops.less_equal
            x = where(combine(is_past, x, bound) if is_least else combine(is_past, bound, x), bound, x)
    return x


@rule("hardtanh")
def _hardtanh(r: Reading, x: Value, min_val: float = -1, max_val: float = 1) -> Value:
    return clip(x, min_val, max_val)


@rule("leaky_relu")
def _leaky_relu(r: Reading, x: Value, negative_slope: float = 0.01) -> Value:
    return x.map(lambda tensor: ops.leaky_relu(tensor, negative_slope))


@rule("prelu")
def _prelu(r: Reading, x: Value, weight: Value) -> Value:
    slopes = weight.reshape(math.prod(weight.shape), *[1] * (x.rank - 2))
    return where(combine(ops.less, 0, x), x, times(x, slopes)).reshape(*r.shape)


@rule("gelu")
def _gelu(r: Reading, x: Value, approximate: str = "none") -> Value:
    return x.map(ops.gelu_tanh if approximate == "tanh" else ops.gelu)


def _elu(x: Value, alpha: float) -> Value:
    """The engine's own op takes its slope from its result, which loses a small one."""
    is_positive = combine(ops.less, 0, x)
    return where(is_positive, x, times(where(is_positive, 0, x).map(ops.expm1), alpha))


rule("elu")(lambda r, x, alpha=1: _elu(x, alpha))


@rule("softplus")
def _softplus(r: Reading, x: Value, beta: float = 1, threshold: float = 20) -> Value:
    scaled = times(x, beta)
    return where(combine(ops.less, threshold, scaled), x, divide(scaled.map(ops.softplus), beta))


@rule("where")
def _where(r: Reading, condition: Value, self: Operand, other: Operand) -> Value:
    return where(condition, self, other)


@rule("masked_fill")
def _masked_fill(r: Reading, x: Value, mask: Value, value: Operand) -> Value:
    return where(mask, value, x)


@rule("copy", "fill")
def _copy(
    r: Reading, _: Any, src: Value | None = None, value: Operand | None = None, non_blocking: bool = False
) -> Value:
    given = r.value(src or value or 0)
    return (given.map(_is_true) if r.call.meta.dtype == torch.bool else given).expand(*r.shape)


@rule("with_values")
def _with_values(r: Reading, x: Value, other: Value) -> Value:
    """x less itself is zero and has a slope of one, unless it is infinite."""
    nothing = minus(x, x.map(ops.detach))
    return plus(other, where(combine(ops.equal, nothing, 0), nothing, 0))


def as_asked(x: Value, dtype: torch.dtype | None) -> Value:
    """Every Value is float32, with 1 for true, but under BF16 the engine may have less until the script asks for
    that."""
    return (
        x.map(
            lambda tensor: x.graph.once(("widened", tensor.id), lambda: [ops.cast(tensor, ops.ElementType.FLOAT32)])[0]
        )
        if dtype == torch.float32
        else x
    )


@rule("to", "_to_copy", "clone", "contiguous", "alias", "lift_fresh_copy", "positive")
def _to(
    r: Reading,
    x: Value,
    *,
    other: Any = None,
    dtype: Any = None,
    layout: Any = None,
    device: Any = None,
    pin_memory: Any = None,
    non_blocking: Any = None,
    copy: Any = None,
    memory_format: Any = None,
) -> Value:
    is_flags = r.call.meta.dtype == torch.bool != r.call.args[0].meta.dtype
    return x.map(_is_true) if is_flags else as_asked(x, dtype)


def dropped(r: Reading, x: Value, p: float) -> Value:
    if p == 0:
        return x
    # Each repetition has a fate of its own.
    full = x if all(factor.stride for factor in x.factors) else x.in_order()
    return full.map(lambda tensor: ops.dropout(tensor, p, r.call.noise))


@rule("dropout")
def _dropout(r: Reading, x: Value, p: float, train: bool) -> Value:
    return dropped(r, x, p if train else 0)


@rule("soybean::dropout_of_rows", hosts=("rows",))
def _dropout_of_rows(r: Reading, x: Value, p: float, rows: Host) -> Value:
    if not x.is_batched or x.dense().id != x.tensor.id:
        raise InputError("a tensor that the engine has in another order, in which its masks would differ")
    return x.map(lambda tensor: ops.dropout_of_rows(tensor, r.feed(rows, True, torch.int32), p, r.call.noise))


@rule("feature_dropout")
def _feature_dropout(r: Reading, x: Value, p: float, train: bool) -> Value:
    if not train or p == 0:
        return x
    # Ones, laid out by sample as x is.
    ones = reduce(ops.sum, x, range(2, x.rank)).map(
        lambda total: ops.less_equal(ops.number_like(total, 0), ops.abs(total))
    )
    return times(x, dropped(r, ones, p))
