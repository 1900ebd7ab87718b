"""Experts and scans."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

import torch

from soybean._native import InputError, Tensor, ops
from soybean._rules.picking import as_indices
from soybean._rules.rows import along
from soybean._rules.table import rule
from soybean._stored import Nf4
from soybean._trace.alignment import Alignment
from soybean._trace.host import Host
from soybean._trace.value import Value

if TYPE_CHECKING:
    from soybean._trace.reading import Reading


def _words_of(r: Reading, names: tuple[str, str], group: int) -> list[tuple[Tensor, int]] | None:
    """Each weight's, with its block, if both are NF4 and a `group` of the first one's columns has whole blocks."""
    calls = [r.call.arguments()[name] for name in names]
    forms: list[Any] = [call.leaf.stored if call.leaf else None for call in calls]
    if not all(isinstance(form, Nf4) and form.stack for form in forms) or group % forms[0].block:
        return None
    return [(r.declared(call), form.block) for call, form in zip(calls, forms, strict=True)]


def _adapter(left: Value | None, right: Value | None, transposed: bool, *outputs: int) -> Any:
    if left is None or right is None:
        return ops.ExpertsAdapter()
    inner, outer = (left.transpose(1, 2), right) if transposed else (right, left.transpose(1, 2))
    return ops.ExpertsAdapter(inner.whole(), outer.reshape(*outer.shape[:2], *outputs).whole())


@rule("soybean::experts")
def _experts(
    r: Reading,
    x: Value,
    chosen: Value,
    gates: Value,
    up: Value,
    down: Value,
    bias: Value | None,
    factors: list[Value | None],
    transposed: bool,
    pairs: str,
    activation: str,
    a: float,
    b: float,
    limit: float,
    shift: float,
) -> Value:
    count, hidden, channels = down.shape[0], down.shape[1 if transposed else 2], x.shape[-1]
    parts = 2 if pairs == "HALVES" else 1
    width = hidden * (2 if pairs == "INTERLEAVED" else 1)
    weights = _words_of(r, ("up", "down"), math.gcd(hidden, 64) * width // hidden if transposed else channels)
    if weights is None:
        shape = (count, channels, parts, width) if transposed else (count, parts, width, channels)
        weights = [(up.reshape(*shape).whole(), 0), (down.whole(), 0)]
    (first, up_block), (second, down_block) = weights
    kinds = getattr(ops.Pairs, pairs), getattr(ops.Activation, activation)
    settings = ops.ExpertsSettings(hidden, *kinds, a, b, limit, shift, transposed, up_block, down_block)
    aligned = Alignment([x.map(ops.before_casts), chosen, gates], [-1], last=True, full=True)
    tokens, choices, shares = aligned.entered()
    added = None if bias is None else bias.reshape(count, parts, width).whole()
    on_up = _adapter(factors[0], factors[1], transposed, parts, width)
    adapters = on_up, _adapter(factors[2], factors[3], transposed, channels)
    return aligned.leave(ops.experts(tokens, as_indices(choices), shares, first, second, settings, added, *adapters))


@rule("soybean::scan", hosts=("segments",))
def _scan(
    r: Reading, q: Value, k: Value, v: Value, decay: Value, beta: Value | None, segments: Host | Value | None
) -> list[Value]:
    if isinstance(segments, Value) or any(
        call.op is operator.getitem and call.args == (r.call, 1) for call in r.capture.reached
    ):
        raise InputError("a gradient for its last state, or segments from the model")
    samples, length, heads, keys = k.shape
    operands = [x.reshape(samples, length, math.prod(x.shape[2:])) for x in (q, k, v, decay, beta) if x is not None]
    aligned = Alignment(operands, [1, 2], rows=True)
    if len(aligned.outer_shape()) > 1 and segments is not None:
        raise InputError("segments, and several rows for each sample")
    tensors: list[Tensor | None] = [*aligned.entered(), None][:5]
    if segments is not None:
        whole = r.derive(f"{segments.key} for {samples} rows", lambda x: x.expand(samples, length), segments)
        tensors.append(r.feed(whole, aligned.is_batched, torch.int32))
    y, states = ops.scan(*[*tensors, None][:6])
    last = ops.detach(states)
    last = r.graph.reshape(ops.slice(last, 2, last.shape[2] - 1, 1, 1), [last.shape[0], heads, last.shape[3]])
    return [aligned.leave(y).reshape(*v.shape), aligned.leave(last).reshape(samples, heads, keys, v.shape[3])]


@rule("soybean::recurrence")
def _recurrence(r: Reading, x: Value, factors: Value, dim: int) -> Value:
    aligned = Alignment([x, factors], [dim], full=True)
    terms, multipliers = aligned.entered()
    return aligned.leave(ops.recurrence(terms, aligned.place(dim), multipliers))


@rule("cumsum")
def _cumsum(r: Reading, x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    return along(lambda terms, place: ops.recurrence(terms, place, None), x, dim)
