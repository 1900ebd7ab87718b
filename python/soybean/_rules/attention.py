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
from soybean._trace.frame import Frame
from soybean._trace.host import Host
from soybean._trace.value import Value

if TYPE_CHECKING:
    from soybean._trace.reading import Reading

CONJUNCTIONS = ("__and__", "bitwise_and", "logical_and")


class Sight(NamedTuple):
    """A mask that the engine's op can stand for."""

    is_causal: bool
    # Each is true for the keys that a sample's queries see.
    keys: list[Host]


def _conditions(mask: Host) -> list[Host]:
    """Masks that give this one together."""
    call = mask.call
    if mask.is_constant or call is None or call.name not in {"expand", "to", "contiguous", *CONJUNCTIONS}:
        return [mask]
    is_pair = call.name in CONJUNCTIONS
    if len(mask.inputs) != 1 + is_pair or any(x.value.dtype != torch.bool for x in (mask, *mask.inputs)):
        return [mask]
    return [condition for earlier in mask.inputs for condition in _conditions(earlier)]


def _kind_of_constant(mask: torch.Tensor, queries: int, keys: int) -> torch.Tensor:
    """Whether it hides nothing, and whether it is the causal triangle."""
    for dim in range(mask.ndim):
        mask = mask.narrow(dim, 0, 1) if mask.stride(dim) == 0 else mask
    seen, hidden = (mask, ~mask) if mask.dtype == torch.bool else (mask == 0, mask <= -1e30)
    triangle = torch.ones(queries, keys, dtype=torch.bool, device=mask.device).tril()
    return torch.stack([seen.all(), torch.where(triangle, seen, hidden).all()])


def _sight_of(r: Reading, mask: Host | Value | None, is_causal: bool, queries: int, keys: int) -> Sight | None:
    if isinstance(mask, Value):
        return None
    of_keys = []
    for part in _conditions(mask) if mask is not None else []:
        if part.is_constant:
            kind = r.derive(f"{part.key} for {queries} by {keys}", lambda x: _kind_of_constant(x, queries, keys), part)
            hides_nothing, is_triangle = kind.value.tolist()
            if not hides_nothing and not is_triangle:
                return None
            is_causal = is_causal or not hides_nothing
        elif part.value.dtype == torch.bool and math.prod(part.shape[-3:-1]) == 1:
            of_keys.append(part)
        else:
            return None
    return Sight(is_causal, of_keys)


def _distinct_heads(x: Value) -> Value:
    """Without the repeats by which neighbouring heads share their keys."""
    heads = x.dims[-3]
    own = heads[:-1] if heads and not heads[-1].stride else heads
    return Value(x.graph, x.tensor, (*x.dims[:-3], own, *x.dims[-2:]), x.is_batched)


def _as_tokens(x: Value) -> Value:
    return x.transpose(-3, -2).reshape(*x.shape[:-3], x.shape[-2], x.shape[-3] * x.shape[-1])


def _fused(r: Reading, q: Value, k: Value, v: Value, sight: Sight, scale: float, dropout: float) -> Value | None:
    """None for a mask over several rows of each sample."""
    if _distinct_heads(k).shape == _distinct_heads(v).shape:
        k, v = _distinct_heads(k), _distinct_heads(v)
    frame = Frame([_as_tokens(x) for x in (q, k, v)], [-2, -1], rows=True)
    mask = None
    if sight.keys:
        if len(frame.outer_shape()) > 1:
            return None
        shape = (q.shape[0], 1, 1, k.shape[-2])

        def seen(*parts: torch.Tensor) -> torch.Tensor:
            return torch.stack([part.expand(shape) for part in parts]).all(0).flatten(1)

        name = f"keys of {' and '.join(part.key for part in sight.keys)} for {shape}"
        mask = r.feed(r.derive(name, seen, *sight.keys), frame.is_batched, torch.int32)
    settings = ops.AttentionSettings(q.shape[-3], k.shape[-3], sight.is_causal, scale, dropout, r.random_key())
    y = frame.leave(ops.attention(*frame.entered(), settings, mask))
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
    sight = _sight_of(r, attn_mask, is_causal, queries, keys)
    if sight and not sight.keys and query.rank < 4:
        query, key, value = (x.unsqueeze(-3) for x in (query, key, value))
    is_plain = query.rank >= 4 and key.shape == value.shape and query.shape[:-3] == key.shape[:-3]
    if sight and is_plain and query.shape[-3] % key.shape[-3] == 0 and (query.rank == 4 or not sight.keys):
        fused = _fused(r, query, key, value, sight, scale, dropout_p)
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
