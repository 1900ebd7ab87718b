"""Our versions of functions that transformers' models define. Each stands in only for one that it is seen to equal."""

from __future__ import annotations

import math
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from soybean._blocks import ops


class Unsuited(Exception):
    """The model's own function is to make this call."""


def _segments_of(others: dict[str, Any], length: int) -> Tensor | None:
    """A number for each position, from either of the ways in which a script says how a row is packed."""
    if (numbers := others.get("seq_idx")) is not None:
        return numbers
    ends = next((others[name] for name in ("cu_seqlens", "cu_seq_lens_q") if others.get(name) is not None), None)
    if ends is None:
        return None
    return torch.bucketize(torch.arange(length, device=ends.device), ends, right=True)[None]


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    return x.float() if x.shape[2] == heads else x.float().repeat_interleave(heads // x.shape[2], 2)


def causal_conv(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **others: Any,
) -> Tensor:
    x, taps = hidden_states.transpose(1, 2), weight.shape[1]
    length = x.shape[1]
    segments = _segments_of(others, length)
    if segments is None:
        padded = functional.pad(x, (0, 0, (taps - 1) * dilation, 0)).transpose(1, 2)
        y = functional.conv1d(padded, weight.unsqueeze(1), bias, dilation=dilation, groups=len(weight))
    else:
        # A cache may have put earlier positions first.
        segments = functional.pad(segments, (length - segments.shape[1], 0), value=-1)
        y = x * weight[:, -1] + (0 if bias is None else bias)
        for tap in range(1, taps):
            back = tap * dilation
            earlier = functional.pad(x, (0, 0, back, 0))[:, :length]
            y = y + earlier * ops.goes_on(segments, back)[..., None] * weight[:, -1 - tap]
        y = y.transpose(1, 2)
    return y if activation is None else sys.modules["transformers.activations"].ACT2FN[activation](y)


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    if initial_state is not None:
        raise Unsuited
    width = query.shape[-1]
    scales = width**-0.5, 1
    if use_qk_l2norm_in_kernel:
        query, key = (functional.rms_norm(x.float(), [width], None, 1e-6 / width) for x in (query, key))
        scales = 1 / width, width**-0.5
    q, k = (_for_each_head(x * scale, value.shape[2]) for x, scale in zip((query, key), scales, strict=True))
    y, state = ops.scan(q, k, value.float(), g.float(), beta.float(), _segments_of(others, q.shape[1]))
    return y.to(value.dtype), state if output_final_state else None


def mamba2_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **others: Any,
) -> Any:
    if initial_states is not None or others.get("z") is not None:
        raise Unsuited
    x, heads = hidden_states.float(), hidden_states.shape[2]
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (functional.softplus(dt) if dt_softplus else dt).clamp(*dt_limit).float()
    q, k = _for_each_head(C, heads), _for_each_head(B, heads)
    y, state = ops.scan(q, k, x * dt[..., None], A * dt, None, _segments_of(others, x.shape[1]))
    y = y if D is None else y + D[..., None] * x
    return (y, state.mT) if return_final_states else y


def mamba_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **others: Any,
) -> Any:
    """The states are [samples, positions, a channel's states, channels]."""
    x, dt = hidden_states.mT.float(), dt.mT if delta_bias is None else dt.mT + delta_bias
    dt = functional.softplus(dt) if delta_softplus else dt
    factors = torch.exp(dt[:, :, None] * A.T)
    if (segments := _segments_of(others, x.shape[1])) is not None:
        factors = factors * ops.goes_on(segments)[..., None, None]
    states = ops.recurrence((dt * x)[:, :, None] * B.mT[..., None], factors, 1)
    y = (states * C.mT[..., None]).sum(2)
    y = (y if D is None else y + x * D).mT.to(hidden_states.dtype)
    y = y if z is None else y * functional.silu(z)
    return (y, states[:, -1].mT) if return_last_state else y


def eager_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **others: Any
) -> tuple[Tensor, None]:
    cap, sinks, scale = others.get("softcap") or 0.0, getattr(module, "sinks", None), others.get("scaling")
    # The weights are never made, so nothing may be waiting for them.
    is_wanted = others.get("output_attentions") or getattr(getattr(module, "config", None), "output_attentions", False)
    hooks = [hook for hook in module._forward_hooks.values() if not hook.__module__.startswith("transformers.")]
    has_more = any(isinstance(x, Tensor) and x.is_floating_point() and x is not sinks for x in others.values())
    if not (cap or sinks is not None) or scale is None or is_wanted or hooks or has_more:
        raise Unsuited
    dropout = float(others.get("dropout", 0)) if module.training else 0.0
    return ops.attention(query, key, value, attention_mask, dropout, scale, cap, sinks).transpose(1, 2), None


def _attention_samples(draw: Callable[..., Tensor]) -> list[Any]:
    def sample(sinks: Tensor | None, **named: Any) -> Any:
        module = types.SimpleNamespace(num_key_value_groups=2, training=False, sinks=sinks, _forward_hooks={})
        return (module, draw(2, 4, 5, 3), draw(2, 2, 5, 3), draw(2, 2, 5, 3), draw(2, 1, 5, 5)), {
            "scaling": 0.7,
            **named,
        }

    return [sample(None, softcap=1.5), sample(sinks := draw(4), s_aux=sinks)]


def _delta_samples(draw: Callable[..., Tensor]) -> list[Any]:
    tensors = draw(2, 5, 2, 3), draw(2, 5, 2, 3), draw(2, 5, 2, 4), -draw(2, 5, 2).abs(), draw(2, 5, 2).sigmoid()
    return [(tensors, {"output_final_state": True, "use_qk_l2norm_in_kernel": True})]


def _mamba2_samples(draw: Callable[..., Tensor]) -> list[Any]:
    tensors = draw(2, 5, 4, 3), draw(2, 5, 4), -draw(4).abs(), draw(2, 5, 2, 6), draw(2, 5, 2, 6)
    named = {"D": draw(4), "dt_bias": draw(4), "dt_softplus": True, "dt_limit": (0.3, 1.0), "return_final_states": True}
    return [(tensors, {"chunk_size": 4, **named})]


def _mamba_samples(draw: Callable[..., Tensor]) -> list[Any]:
    tensors = draw(2, 4, 5), draw(2, 4, 5), -draw(4, 3).abs(), draw(2, 3, 5), draw(2, 3, 5), draw(4), draw(2, 4, 5)
    return [(tensors, {"delta_bias": draw(4), "delta_softplus": True, "return_last_state": True})]


class Version(NamedTuple):
    function: Callable[..., Any]
    # Gives the arguments and keywords of the calls on which the two are compared, from a source of random tensors.
    samples: Callable[[Callable[..., Tensor]], list[Any]]
    # Which of those must agree for a call.
    needs: Callable[..., list[int]] = lambda *args, **kwargs: [0]


def _attention_needs(module: Any, *args: Any, **kwargs: Any) -> list[int]:
    return [0] * bool(kwargs.get("softcap")) + [1] * (getattr(module, "sinks", None) is not None)


VERSIONS = {
    "causal_conv1d_fn": Version(
        causal_conv, lambda draw: [((draw(2, 3, 7), draw(3, 4), draw(3)), {"activation": "silu"})]
    ),
    "torch_chunk_gated_delta_rule": Version(delta_rule, _delta_samples),
    "mamba2_chunk_scan": Version(mamba2_scan, _mamba2_samples),
    "mamba_selective_scan": Version(mamba_scan, _mamba_samples),
    "eager_attention_forward": Version(eager_attention, _attention_samples, _attention_needs),
}
# These run a whole layer in another package's kernel. Without that, they return None and the model goes step by step.
FUSED = ("mamba2_split_conv1d_scan_combined", "mamba_inner_fn")
