"""Our own ops, as PyTorch knows them. Each has a rule; its definition here is what PyTorch would do in its place."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_library = torch.library.Library("soybean", "DEF")


def _define(schema: str, outline: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    def register(function: Callable[..., Any]) -> Any:
        name = _library.define(schema)
        _library.impl(
            name, lambda x, *rest: (outline if x.is_meta else function)(x, *rest), "CompositeImplicitAutograd"
        )
        return getattr(torch.ops.soybean, name).default

    return register


class Unit(NamedTuple):
    """A hidden unit of an expert, as the engine's ExpertsSettings describes it."""

    pairs: str
    activation: str
    a: float = 1.0
    b: float = 0.0
    limit: float = math.inf
    shift: float = 0.0

    def __call__(self, z: Tensor) -> Tensor:
        g, u = z.chunk(2, -1) if self.pairs == "HALVES" else (z[..., ::2], z[..., 1::2])
        g = (z if self.pairs == "NONE" else g).clamp(max=self.limit)
        if self.activation == "SELF_GATE":
            value = g * torch.sigmoid(self.a * g + self.b * g**3)
        else:
            value = functional.gelu(g) if self.activation == "GELU" else g.relu() ** (2 - (self.activation == "RELU"))
        return value if self.pairs == "NONE" else value * (u.clamp(-self.limit, self.limit) + self.shift)


def _like_first(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape)


@_define(
    "experts(Tensor x, Tensor chosen, Tensor gates, Tensor up, Tensor down, Tensor? bias, Tensor?[] factors, "
    "bool transposed, str pairs, str activation, float a, float b, float limit, float shift) -> Tensor",
    _like_first,
)
def experts(
    x: Tensor,
    chosen: Tensor,
    gates: Tensor,
    up: Tensor,
    down: Tensor,
    bias: Tensor | None,
    factors: list[Tensor | None],
    transposed: bool,
    *unit: Any,
) -> Tensor:
    """x is [tokens, channels], and `chosen` and `gates` are [tokens, choices]. For each of the two weights, `factors`
    has None twice, or two stacks of matrices whose product is added to it."""
    pairs = zip((up, down), factors[::2], factors[1::2], strict=True)
    up, down = (w if left is None else w + left @ right for w, left, right in pairs)
    y = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(*(w if transposed else w.mT for w in (up, down)), strict=True)):
        tokens, choices = torch.where(chosen == expert)
        hidden = Unit(*unit)(x[tokens] @ first + (0 if bias is None else bias[expert]))
        y = y.index_add(0, tokens, hidden @ second * gates[tokens, choices, None])
    return y


def _scan_outline(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return v.new_empty(v.shape), v.new_empty(len(v), *k.shape[2:], v.shape[3])


@_define(
    "scan(Tensor q, Tensor k, Tensor v, Tensor decay, Tensor? beta, Tensor? segments) -> (Tensor, Tensor)",
    _scan_outline,
)
def scan(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor | None, segments: Tensor | None
) -> tuple[Tensor, Tensor]:
    """As the engine's, on tensors [samples, positions, heads, ...]. It also gives the last state."""
    state, outputs = _scan_outline(q, k, v)[1].zero_(), []
    left = decay.exp() if segments is None else decay.exp() * goes_on(segments)[..., None]
    for t in range(q.shape[1]):
        state = state * left[:, t, :, None, None]
        u = v[:, t] if beta is None else beta[:, t, :, None] * (v[:, t] - (state * k[:, t, ..., None]).sum(-2))
        state = state + k[:, t, ..., None] * u[..., None, :]
        outputs.append((state * q[:, t, ..., None]).sum(-2))
    return torch.stack(outputs, 1), state


def goes_on(segments: Tensor, back: int = 1) -> Tensor:
    """Whether each position is in the segment of the one so far back."""
    starts = functional.pad(segments[:, 1:] != segments[:, :-1], (1, 0)).cumsum(1)
    return starts == functional.pad(starts, (back, 0))[:, :-back]


@_define("recurrence(Tensor x, Tensor factors, int dim) -> Tensor", _like_first)
def recurrence(x: Tensor, factors: Tensor, dim: int) -> Tensor:
    """y[t] = factors[t] * y[t - 1] + x[t]"""
    sums: list[Tensor] = []
    for term, factor in zip(x.unbind(dim), factors.unbind(dim), strict=True):
        sums.append(factor * sums[-1] + term if sums else term)
    return torch.stack(sums, dim)


def _attention_outline(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Tensor:
    return query.new_empty(*query.shape[:-1], value.shape[-1])


@_define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p, float scale, float cap, "
    "Tensor? sinks) -> Tensor",
    _attention_outline,
)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    scale: float,
    cap: float,
    sinks: Tensor | None,
) -> Tensor:
    """As scaled_dot_product_attention with grouped heads and a mask that is added. A `cap` of 0 is none."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * scale
    scores = (cap * torch.tanh(scores / cap) if cap else scores) + (0 if attn_mask is None else attn_mask)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    return functional.dropout(scores.softmax(-1)[..., : key.shape[2]], dropout_p) @ value


@_define(
    "packed_attention(Tensor query, Tensor key, Tensor value, Tensor segments, Tensor? keys, bool is_causal, "
    "int window, float scale, float cap, Tensor? sinks) -> Tensor",
    _attention_outline,
)
def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Tensor, keys: Tensor | None, *rest: Any
) -> Tensor:
    """A query sees the `keys` of its own segment. Both are [samples, positions]."""
    is_causal, window, *settings = rest
    seen = (segments[:, :, None] == segments[:, None]) & (True if keys is None else keys[:, None])
    seen = seen.tril() if is_causal else seen
    seen = seen.triu(1 - window).tril(window - 1) if window else seen
    mask = torch.where(seen, 0, torch.finfo(query.dtype).min)[:, None].to(query.device)
    return attention(query, key, value, mask, 0.0, *settings) * seen.any(2)[:, None, :, None].to(query.device)


@_define("dropout_of_rows(Tensor x, float p, Tensor rows) -> Tensor", _like_first)
def dropout_of_rows(x: Tensor, p: float, rows: Tensor) -> Tensor:
    """The engine gives each row of x[samples, positions, channels] the mask that it had before it was packed."""
    return functional.dropout(x, p)
