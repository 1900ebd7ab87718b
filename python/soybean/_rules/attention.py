"""scaled_dot_product_attention, and our own form of it with a soft cap or sinks."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import torch

from soybean._native import InputError, ops
from soybean._rules.arithmetic import plus, times, where
from soybean._rules.elementwise import dropped
from soybean._rules.masks import MaskForm, form_of, seen_keys, segments_of
from soybean._rules.movement import joined, padded, repeat_each, sliced
from soybean._rules.products import product
from soybean._rules.rows import along, vector
from soybean._rules.table import rule
from soybean._trace.alignment import Alignment
from soybean._trace.host import Host
from soybean._trace.value import Value

if TYPE_CHECKING:
    from soybean._native import Tensor
    from soybean._trace.reading import Reading


class Masking(NamedTuple):
    """A mask in the terms of the engine's op."""

    form: MaskForm
    # Each [samples, positions], where the form has them.
    keys: Host | None = None
    segments: Host | None = None


class Extras(NamedTuple):
    scale: float
    dropout: float
    cap: float = 0
    sinks: Value | None = None


def _masking_of(
    r: Reading, mask: Host | Value | None, is_causal: bool, queries: int, keys: int, has_sinks: bool
) -> Masking | None:
    if not isinstance(mask, Host):
        return Masking(MaskForm(is_causal)) if mask is None else None
    key = f"{mask.key} for {queries} by {keys}{' and sinks' * has_sinks}"
    form = r.observe(key, lambda x: form_of(x, queries, keys, has_sinks), mask)
    if form is None:
        return None
    return Masking(
        form._replace(is_causal=is_causal or form.is_causal),
        r.derive(f"keys of {mask.key}", seen_keys, mask) if form.hides_keys else None,
        r.derive(f"segments of {mask.key}", segments_of, mask) if form.has_segments else None,
    )


def _distinct_heads(x: Value) -> Value:
    """Without the repeats by which neighbouring heads share their keys."""
    heads = x.dims[-3]
    own = heads[:-1] if heads and not heads[-1].stride else heads
    return Value(x.graph, x.tensor, (*x.dims[:-3], own, *x.dims[-2:]), x.is_batched)


def _as_tokens(x: Value) -> Value:
    return x.transpose(-3, -2).reshape(*x.shape[:-3], x.shape[-2], x.shape[-3] * x.shape[-1])


def _fused(
    r: Reading, q: Value, k: Value, v: Value, masking: Masking, extras: Extras, bias: Value | None
) -> Value | None:
    """None for a mask or a bias over several rows of each sample."""
    q, k, v = (x.map(ops.before_casts) for x in (q, k, v))
    if _distinct_heads(k).shape[:-1] == _distinct_heads(v).shape[:-1]:
        k, v = _distinct_heads(k), _distinct_heads(v)
    # The op has one width for all three.
    wanted, width = v.shape[-1], max(q.shape[-1], v.shape[-1])
    q, k, v = (padded(x, {x.rank - 1: (0, width - x.shape[-1])}, 0) if x.shape[-1] < width else x for x in (q, k, v))
    aligned = Alignment([_as_tokens(x) for x in (q, k, v)], [-2, -1], rows=True)
    form = masking.form
    if (form.varies or bias) and len(aligned.outer_shape()) > 1:
        return None
    shape = (q.shape[0], k.shape[-2])

    def fed(host: Host) -> Tensor:
        whole = r.derive(f"{host.key} for {shape}", lambda x: x.expand(shape), host)
        return r.feed(whole, aligned.is_batched, torch.int32)

    added = None
    if bias is not None:
        bias = (bias if aligned.is_batched else bias.unbatched()).expand(*q.shape[:-1], k.shape[-2])
        if aligned.is_batched and not bias.is_batched and any(factor.stride for factor in bias.dims[0]):
            return None
        repeats, whole = aligned.is_batched and not bias.is_batched, bias
        # The layers of a model share one.
        [added] = r.graph.once(("bias", bias.tensor.id, bias.dims, repeats), lambda: [whole.dense(repeats)])
    mask, segments = (host and fed(host) for host in (masking.keys, masking.segments))
    heads = q.shape[-3], k.shape[-3]
    settings = ops.AttentionSettings(
        *heads, form.is_causal, extras.scale, extras.dropout, r.call.noise, form.window, extras.cap
    )
    y = aligned.leave(ops.attention(*aligned.entered(), settings, mask, segments, added, vector(extras.sinks)))
    return sliced(y.reshape(*y.shape[:-1], q.shape[-3], width), -1, range(wanted)).transpose(-3, -2)


def _bias_of(r: Reading, mask: Host | Value) -> Value:
    if r.call.arguments()["attn_mask"].meta.dtype != torch.bool:
        return r.value(mask)
    if isinstance(mask, Value):
        return where(mask, 0, -math.inf)
    return r.value(r.derive(f"{mask.key} to add", lambda x: torch.where(x, 0.0, -math.inf), mask))


def _attend(
    r: Reading, q: Value, k: Value, v: Value, mask: Host | Value | None, is_causal: bool, extras: Extras
) -> Value:
    queries, keys = q.shape[-2], k.shape[-2]
    masking = _masking_of(r, mask, is_causal, queries, keys, extras.sinks is not None)
    if masking and not masking.form.varies and q.rank < 4:
        q, k, v = (x.unsqueeze(-3) for x in (q, k, v))
    bias = None if masking or mask is None else _bias_of(r, mask)
    is_plain = q.rank >= 4 and k.shape[:-1] == v.shape[:-1] and q.shape[:-3] == k.shape[:-3]
    takes_bias = q.rank == 4 and not extras.cap and extras.sinks is None and extras.scale != 0
    suits = (q.rank == 4 or not masking.form.varies) if masking else takes_bias
    if is_plain and suits and q.shape[-3] % k.shape[-3] == 0:
        fused = _fused(r, q, k, v, masking or Masking(MaskForm(is_causal)), extras, bias)
        if fused is not None:
            return fused.reshape(*r.shape)

    if min(q.rank, k.rank, v.rank) > 2:
        k, v = (
            repeat_each(r, x, q.shape[-3] // x.shape[-3], -3) if 1 < x.shape[-3] < q.shape[-3] else x for x in (k, v)
        )
    scores = times(product(q, k.transpose(-2, -1)), extras.scale)
    if extras.cap:
        scores = times(times(scores, 1 / extras.cap).map(ops.tanh), extras.cap)
    if is_causal:
        triangle = r.derive(f"triangle {queries} by {keys}", lambda: torch.ones(queries, keys).tril())
        scores = where(r.value(triangle), scores, -math.inf)
    if mask is not None:
        is_flags = r.call.arguments()["attn_mask"].meta.dtype == torch.bool
        scores = where(r.value(mask), scores, -math.inf) if is_flags else plus(scores, r.value(mask))
    if extras.sinks is not None:
        scores = joined([scores, extras.sinks.reshape(*extras.sinks.shape, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    weights = sliced(along(ops.softmax, scores, -1), -1, range(keys))
    return product(dropped(r, weights, extras.dropout), v).reshape(*r.shape)


@rule("scaled_dot_product_attention", hosts=("attn_mask",))
def _attention(
    r: Reading,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Host | Value | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    extras = Extras(query.shape[-1] ** -0.5 if scale is None else scale, dropout_p)
    return _attend(r, query, key, value, attn_mask, is_causal, extras)


@rule("soybean::attention", hosts=("attn_mask",))
def _attention_with_extras(
    r: Reading,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Host | Value | None,
    dropout_p: float,
    scale: float,
    cap: float,
    sinks: Value | None,
) -> Value:
    return _attend(r, query, key, value, attn_mask, False, Extras(scale, dropout_p, cap, sinks))


@rule("soybean::packed_attention", hosts=("segments", "keys"))
def _packed_attention(
    r: Reading,
    query: Value,
    key: Value,
    value: Value,
    segments: Host,
    keys: Host | None,
    is_causal: bool,
    window: int,
    scale: float,
    cap: float,
    sinks: Value | None,
) -> Value:
    masking = Masking(MaskForm(is_causal, keys is not None, True, window), keys, segments)
    is_plain = key.shape[:-1] == value.shape[:-1] and query.shape[1] % key.shape[1] == 0
    fused = _fused(r, query, key, value, masking, Extras(scale, 0, cap, sinks), None) if is_plain else None
    if fused is None:
        raise InputError("heads that cannot be grouped")
    return fused.reshape(*r.shape)
