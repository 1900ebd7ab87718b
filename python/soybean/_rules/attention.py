"""scaled_dot_product_attention."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import torch

from soybean._native import ops
from soybean._rules.arithmetic import plus, times, where
from soybean._rules.elementwise import dropped
from soybean._rules.movement import repeat_each
from soybean._rules.products import product
from soybean._rules.rows import along
from soybean._rules.table import rule
from soybean._trace.alignment import Alignment
from soybean._trace.host import Host, without_repeats
from soybean._trace.value import Value

if TYPE_CHECKING:
    from soybean._trace.reading import Reading


class MaskKind(NamedTuple):
    """A mask that the engine's op can stand for."""

    is_causal: bool
    # For a mask that hides keys too, as padding does.
    of_keys: Host | None = None


def _seen(mask: torch.Tensor) -> torch.Tensor:
    mask = without_repeats(mask, by_value=False)
    return (mask if mask.dtype == torch.bool else mask == 0).view(*[1] * (4 - mask.ndim), *mask.shape)


def _kind_of(mask: torch.Tensor, queries: int, keys: int) -> tuple[bool, bool] | None:
    """Whether it is causal and whether it hides keys, if it does nothing else."""
    seen = _seen(mask)
    if mask.dtype != torch.bool:
        # A score that is only lowered still counts where all of its row are.
        mask = without_repeats(mask, by_value=False)
        if not ((mask == 0) | (mask <= -1e30)).all() or not seen.any(-1).all():
            return None
    # The last query sees every key that any does.
    of_keys = seen[..., :1, -1:, :]
    triangle = torch.ones(queries, keys, dtype=torch.bool, device=mask.device).tril()
    for is_causal in (False, True):
        if torch.equal(*torch.broadcast_tensors(seen, of_keys & triangle if is_causal else of_keys)):
            return is_causal, not of_keys.all()
    return None


def _kind_of_mask(r: Reading, mask: Host | Value | None, is_causal: bool, queries: int, keys: int) -> MaskKind | None:
    if not isinstance(mask, Host):
        return MaskKind(is_causal) if mask is None else None
    kind = r.observe(f"{mask.key} for {queries} by {keys}", lambda x: _kind_of(x, queries, keys), mask)
    return kind and MaskKind(is_causal or kind[0], mask if kind[1] else None)


def _distinct_heads(x: Value) -> Value:
    """Without the repeats by which neighbouring heads share their keys."""
    heads = x.dims[-3]
    own = heads[:-1] if heads and not heads[-1].stride else heads
    return Value(x.graph, x.tensor, (*x.dims[:-3], own, *x.dims[-2:]), x.is_batched)


def _as_tokens(x: Value) -> Value:
    return x.transpose(-3, -2).reshape(*x.shape[:-3], x.shape[-2], x.shape[-3] * x.shape[-1])


def _fused(r: Reading, q: Value, k: Value, v: Value, masking: MaskKind, scale: float, dropout: float) -> Value | None:
    """None for a mask over several rows of each sample."""
    q, k, v = (x.map(ops.before_casts) for x in (q, k, v))
    if _distinct_heads(k).shape == _distinct_heads(v).shape:
        k, v = _distinct_heads(k), _distinct_heads(v)
    aligned = Alignment([_as_tokens(x) for x in (q, k, v)], [-2, -1], rows=True)
    mask = None
    if masking.of_keys:
        if len(aligned.outer_shape()) > 1:
            return None
        shape = (q.shape[0], k.shape[-2])
        keys = r.derive(
            f"keys of {masking.of_keys.key} for {shape}", lambda x: _seen(x)[:, 0, -1].expand(shape), masking.of_keys
        )
        mask = r.feed(keys, aligned.is_batched, torch.int32)
    settings = ops.AttentionSettings(q.shape[-3], k.shape[-3], masking.is_causal, scale, dropout, r.call.noise)
    y = aligned.leave(ops.attention(*aligned.entered(), settings, mask))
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
    masking = _kind_of_mask(r, attn_mask, is_causal, queries, keys)
    if masking and not masking.of_keys and query.rank < 4:
        query, key, value = (x.unsqueeze(-3) for x in (query, key, value))
    is_plain = query.rank >= 4 and key.shape == value.shape and query.shape[:-3] == key.shape[:-3]
    if masking and is_plain and query.shape[-3] % key.shape[-3] == 0 and (query.rank == 4 or not masking.of_keys):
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
