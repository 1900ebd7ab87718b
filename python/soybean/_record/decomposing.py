"""PyTorch's own decompositions of the ops that have no rule, where they lead to a few that do."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from soybean._record.deferred import mapped, tensors_in
from soybean._record.shapes import frozen
from soybean._rules import has_rule
from soybean._trace.calls import name_of

# A longer one is slower than PyTorch's own kernel, as a recurrent layer's loop over time is.
MOST_PARTS = 16
MOST_KNOWN = 4096
_known: dict[Hashable, bool] = {}


def _is_composite(op: Any) -> bool:
    """Autograd then sees only its parts, so they have its gradient too."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return op.namespace == "aten" and bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


class _Parts(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(op)
        self._count += not op.is_view
        is_factory = not tensors_in((args, kwargs)) or name.endswith("_like") or name.startswith("new_")
        if (
            self._count > MOST_PARTS
            or name.startswith(("empty", "resize"))
            or any(x.is_out for x in op._schema.arguments)
        ):
            raise NotImplementedError
        if has_rule(name) or is_factory:
            return op(*args, **(kwargs or {}))
        if not _is_composite(op):
            raise NotImplementedError
        with self:
            return op.decompose(*args, **(kwargs or {}))


def _leads_to_rules(op: Any, args: Any, kwargs: Any) -> bool:
    def outline(x: torch.Tensor) -> tuple[Any, ...]:
        return x.shape, x.stride(), x.dtype

    key = op, frozen(mapped(outline, (args, kwargs)))
    if key not in _known:
        if len(_known) >= MOST_KNOWN:
            _known.clear()
        args, kwargs = mapped(
            lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"), (args, kwargs)
        )
        try:
            with _Parts():
                op.decompose(*args, **kwargs)
            _known[key] = True
        except Exception:
            _known[key] = False
    return _known[key]


def _layer_by_layer(
    op: Any,
    x: torch.Tensor,
    states: Any,
    weights: Sequence[torch.Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    is_bidirectional: bool,
    batch_first: bool,
) -> tuple[torch.Tensor, ...]:
    """So a plan can put the layers of a recurrent network in stages, and the dropout between them is the engine's."""
    count, ways, lasts = len(weights) // layers, 1 + is_bidirectional, []
    for layer in range(layers):
        x = torch.dropout(x, dropout, train) if layer and dropout else x
        first = mapped(functools.partial(torch.narrow, dim=0, start=layer * ways, length=ways), states)
        own = weights[layer * count : (layer + 1) * count]
        x, *last = op(x, first, own, has_biases, 1, 0.0, train, is_bidirectional, batch_first)
        lasts.append(last)
    return x, *map(torch.cat, zip(*lasts, strict=True))


def decomposition_of(op: Any, args: Any, kwargs: Any) -> Callable[..., Any] | None:
    name = name_of(op)
    if name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        return functools.partial(_layer_by_layer, op) if op._overloadname == "input" and args[4] > 1 else None
    if name == "einsum" and len(args[1]) == 1:
        # It may give a view.
        return op.decompose  # type: ignore[no-any-return]
    if has_rule(name) or not _is_composite(op) or any(x.is_complex() for x in tensors_in(args)):
        return None
    return op.decompose if _leads_to_rules(op, args, kwargs) else None
