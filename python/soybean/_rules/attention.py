"""scaled_dot_product_attention."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch

from soybean._native import ops
from soybean._rules.arithmetic import plus, times, where
from soybean._rules.elementwise import dropped
from soybean._rules.masks import MaskForm, form_of, seen_keys, segments_of
from soybean._rules.movement import repeat_each
from soybean._rules.products import product
from soybean._rules.rows import along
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
    # What the keys that are hidden, and the segments, are found from at each step.
    source: Host | None = None


def _masking_of(r: Reading, mask: Host | Value | None, is_causal: bool, queries: int, keys: int) -> Masking | None:
    if not isinstance(mask, Host):
        return Masking(MaskForm(is_causal)) if mask is None else None
    form = r.observe(f"{mask.key} for {queries} by {keys}", lambda x: form_of(x, queries, keys), mask)
    if form is None:
        return None
    return Masking(form._replace(is_causal=is_causal or form.is_causal), mask if form.varies else None)


def _distinct_heads(x: Value) -> Value:
    """Without the repeats by which neighbouring heads share their keys."""
    heads = x.dims[-3]
    own = heads[:-1] if heads and not heads[-1].stride else heads
    return Value(x.graph, x.tensor, (*x.dims[:-3], own, *x.dims[-2:]), x.is_batched)


def _as_tokens(x: Value) -> Value:
    return x.transpose(-3, -2).reshape(*x.shape[:-3], x.shape[-2], x.shape[-3] * x.shape[-1])


def _fused(r: Reading, q: Value, k: Value, v: Value, masking: Masking, scale: float, dropout: float) -> Value | None:
    """None for a mask over several rows of each sample."""
    q, k, v = (x.map(ops.before_casts) for x in (q, k, v))
    if _distinct_heads(k).shape == _distinct_heads(v).shape:
        k, v = _distinct_heads(k), _distinct_heads(v)
    aligned = Alignment([_as_tokens(x) for x in (q, k, v)], [-2, -1], rows=True)
    form, source = masking
    if source and len(aligned.outer_shape()) > 1:
        return None
    shape = (q.shape[0], k.shape[-2])

    def fed(name: str, find: Callable[[torch.Tensor], torch.Tensor]) -> Tensor:
        assert source is not None
        found = r.derive(f"{name} of {source.key} for {shape}", lambda x: find(x).expand(shape), source)
        return r.feed(found, aligned.is_batched, torch.int32)

    mask = fed("keys", seen_keys) if form.hides_keys else None
    segments = fed("segments", segments_of) if form.has_segments else None
    settings = ops.AttentionSettings(
        q.shape[-3], k.shape[-3], form.is_causal, scale, dropout, r.call.noise, form.window
    )
    y = aligned.leave(ops.attention(*aligned.entered(), settings, mask, segments))
    return y.reshape(*y.shape[:-1], q.shape[-3], q.shape[-1]).transpose(-3, -2)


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
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    queries, keys = query.shape[-2], key.shape[-2]
    masking = _masking_of(r, attn_mask, is_causal, queries, keys)
    if masking and not masking.source and query.rank < 4:
        query, key, value = (x.unsqueeze(-3) for x in (query, key, value))
    is_plain = query.rank >= 4 and key.shape == value.shape and query.shape[:-3] == key.shape[:-3]
    if masking and is_plain and query.shape[-3] % key.shape[-3] == 0 and (query.rank == 4 or not masking.source):
        fused = _fused(r, query, key, value, masking, scale, dropout_p)
        if fused is not None:
            return fused.reshape(*r.shape)

    if enable_gqa:
        key, value = (repeat_each(r, x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = times(product(query, key.transpose(-2, -1)), scale)
    if is_causal:
        triangle = r.derive(f"triangle {queries} by {keys}", lambda: torch.ones(queries, keys).tril())
        scores = where(r.value(triangle), scores, -math.inf)
    if attn_mask is not None:
        is_flags = r.call.arguments()["attn_mask"].meta.dtype == torch.bool
        scores = where(r.value(attn_mask), scores, -math.inf) if is_flags else plus(scores, r.value(attn_mask))
    return product(dropped(r, along(ops.softmax, scores, -1), dropout_p), value).reshape(*r.shape)
