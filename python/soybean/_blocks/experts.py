"""transformers' modules of experts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from soybean._blocks import ops
from soybean._blocks.ops import Unit
from soybean._live import plainly
from soybean._record.deferred import Deferred

GELU_TANH = 2 * math.sqrt(2 / math.pi)
# They all compute what the module's own loop does.
IMPLEMENTATIONS = {None, "eager", "auto", "batched_mm", "grouped_mm", "deepgemm", "sonicmoe"}


def is_experts(module: torch.nn.Module) -> bool:
    """Whether it has transformers' common interface for them."""
    return {"has_gate", "is_transposed", "has_bias"}.issubset(vars(module))


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def weights_of(module: Any) -> list[Any]:
    """The two parameters, or None for one that is computed."""
    return [module._parameters.get(name) for name in weight_names(module)]


def _numbers_of(module: Any) -> tuple[tuple[str, float], ...]:
    owners = [module, *module.children()]
    return tuple((name, x) for owner in owners for name, x in vars(owner).items() if type(x) in (int, float))


def _candidates(module: Any) -> Iterator[Unit]:
    numbers = _numbers_of(module)
    gates = [(1.0, 0.0), (GELU_TANH, 0.044715 * GELU_TANH), (1.702, 0.0)]
    gates += [(float(x), 0.0) for name, x in numbers if "alpha" in name]
    activations: list[tuple[Any, ...]] = [("SELF_GATE", *gate) for gate in gates]
    activations += [(name, 1.0, 0.0) for name in ("GELU", "RELU", "SQUARED_RELU")]
    limits = [math.inf, *(float(x) for name, x in numbers if "limit" in name)]
    for pairs, activation, limit, shift in itertools.product(
        ("HALVES", "INTERLEAVED") if module.has_gate else ("NONE",), activations, limits, (0.0, 1.0)
    ):
        yield Unit(pairs, *activation)._replace(limit=limit, shift=shift)


def _find_unit(module: Any) -> Unit | None:
    """By what the module does to values of all sizes."""
    generator = torch.Generator().manual_seed(0)
    sizes = torch.logspace(-1, 4, 64, device="cpu")[:, None]
    z = torch.randn(64, 16, generator=generator, device="cpu") * sizes
    try:
        expected = module._apply_gate(z.clone()) if module.has_gate else module.act_fn(z.clone())
    except (AttributeError, RuntimeError, TypeError):
        return None
    for unit in _candidates(module):
        if (found := unit(z)).shape == expected.shape and torch.allclose(found / sizes, expected / sizes, 1e-5, 2e-6):
            return unit
    return None


_units: dict[Any, Unit | None] = {}


def unit_of(module: Any) -> Unit | None:
    """None if the engine's op cannot stand for the module."""
    own = vars(module)
    if own.get("has_post_expert_norm") or own.get("_is_expert_parallel") or "_apply_gate" in own:
        return None
    act = getattr(module, "act_fn", None)
    if isinstance(act, torch.nn.Module) and (act._parameters or act._buffers or act._forward_hooks):
        return None
    kind = type(act) if isinstance(act, torch.nn.Module) else act
    key = type(module)._apply_gate, module.has_gate, kind, getattr(act, "approximate", None), _numbers_of(module)
    if key not in _units:
        with plainly():
            _units[key] = _find_unit(module)
    return _units[key]


def _with_factors(weight: torch.Tensor) -> tuple[Any, Any, Any]:
    """peft adds an adapter's product to all the experts' weights, which the engine's op need not do."""
    node = weight._recorder.recording.maker_of(weight) if type(weight) is Deferred else None
    if node is None or node.op is not torch.ops.aten.baddbmm.default or node.kwargs.get("beta", 1) != 1:
        return weight, None, None
    if node.records_gradient != torch.is_grad_enabled() or any(x.given >= 0 for x in node.args):
        return weight, None, None
    base, left, right = map(weight._recorder.recording.make, node.args)
    scale = node.kwargs.get("alpha", 1)
    return (base, left, right * scale) if base.shape == weight.shape else (weight, None, None)


def forward(module: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
    """In place of the module's `own`."""
    unit = unit_of(module) if module.config._experts_implementation in IMPLEMENTATIONS else None
    if unit is None or len(args) != 3 or kwargs or args[0].ndim != 2 or args[1].shape != args[2].shape:
        return own(*args, **kwargs)
    x, chosen, gates = args
    up, down = weight_names(module)
    bias = getattr(module, f"{up}_bias") if module.has_bias else None
    (first, *on_first), (second, *on_second) = (_with_factors(getattr(module, name)) for name in (up, down))
    y = ops.experts(x, chosen, gates, first, second, bias, on_first + on_second, module.is_transposed, *unit)
    if bias is not None:
        y = y + gates.new_zeros(len(x), len(bias)).scatter_add(1, chosen, gates) @ module.down_proj_bias
    return y


def shapes_of(module: Any) -> dict[int, tuple[int, ...]]:
    """By id, the shape in which the engine's op reads each weight."""
    unit = unit_of(module)
    up, down = weights_of(module)
    if up is None or down is None or up.ndim != 3 or down.ndim != 3:
        return {}
    parts = 2 if unit is not None and unit.pairs == "HALVES" else 1
    count, rows, columns = up.shape
    first = (count, rows, parts, columns // parts) if module.is_transposed else (count, parts, rows // parts, columns)
    return {id(up): first, id(down): tuple(down.shape)}
