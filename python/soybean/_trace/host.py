"""What PyTorch works out for a step: the inputs that the engine is fed, and the calls that it leaves."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from soybean._record.deferred import mapped
from soybean._record.reals import place_after
from soybean._record.tree import SampleAxis
from soybean._trace.calls import Call, Like, on_copies


class RefusedBatch(Exception):
    """PyTorch would refuse these values too. It is no InputError, which a rule raises for what it cannot do."""


@dataclass(eq=False, repr=False)
class Host:
    """A real tensor or a number, or a function of such."""

    key: str
    # Itself if it is a constant, and otherwise only its shape and type, or 0 for a number.
    value: Any
    is_constant: bool
    # Where it has the samples, if that is known.
    place: SampleAxis | None = None
    function: Callable[..., Any] | None = None
    inputs: Sequence[Host] = ()

    @property
    def is_number(self) -> bool:
        return not isinstance(self.value, torch.Tensor)

    @property
    def shape(self) -> tuple[int, ...]:
        return () if self.is_number else tuple(self.value.shape)


def _on_real_parts(op: Any, x: torch.Tensor, part: torch.Tensor, dim: int = 0, *rest: Any) -> torch.Tensor:
    """A write to a slice, for which PyTorch has no gradient in complex numbers."""
    whole, own = (torch.view_as_real(each.resolve_conj()) for each in (x, part))
    return torch.view_as_complex(op(whole, own, dim % x.ndim, *rest).contiguous())


def replay(call: Call, values: Iterable[Any], device: torch.device, moves: bool = False) -> Any:
    """Has PyTorch make a call on the values of its inputs. It changes none of them. If it `moves`, any device that the
    call names stands for this one."""
    given = iter(values)

    def real(arg: Call | Like | torch.device) -> Any:
        if isinstance(arg, torch.device):
            return device if moves else arg
        return next(given) if isinstance(arg, Call) else torch.empty(arg.shape, dtype=arg.dtype, device=device)

    args, kwargs = mapped(real, (call.args, call.kwargs), (Call, Like, torch.device))
    if call.moves_statistics:
        args = (*args[:3], None, None, *args[5:])
    op = torch.ops.aten.reshape.default if call.op is torch.ops.aten.view.default else call.op
    args, kwargs = on_copies(op, args, kwargs)
    if call.name in ("slice_scatter", "select_scatter") and args[0].is_complex():
        op = functools.partial(_on_real_parts, op)
    try:
        return op(*args, **kwargs)
    except Exception as error:
        raise RefusedBatch(f"PyTorch refuses this batch, at {call.line}: {error}") from error


def without_repeats(x: torch.Tensor, by_value: bool = True) -> torch.Tensor:
    for dim in range(x.ndim if x.numel() else 0):
        first = x.narrow(dim, 0, 1)
        if x.stride(dim) == 0 or (by_value and torch.equal(x, first.expand_as(x))):
            x = first
    return x


def _outline(value: Any) -> Any:
    if isinstance(value, (int, float)):
        return 0
    return mapped(lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), value)


def _value_of(host: Host, values: dict[Host, Any]) -> Any:
    if host.is_constant:
        return host.value
    if host not in values:
        assert host.function is not None
        values[host] = host.function(*(_value_of(each, values) for each in host.inputs))
    return values[host]


class HostProgram:
    """It is made during one step, whose values it goes by. Any other step must meet what it has taken for granted."""

    def __init__(self, device: torch.device, samples: int) -> None:
        self.device = device
        #: Those of the step that it is being made in.
        self.values: dict[Host, Any] = {}
        self._samples = samples
        self._hosts: dict[str, Host] = {}
        self._leaves: dict[Call, Host] = {}
        self._facts: dict[Host, Any] = {}

    def add_leaf(self, call: Call, value: Any, is_constant: bool, place: SampleAxis | None) -> Host:
        if is_constant and isinstance(value, torch.Tensor):
            value = without_repeats(value, by_value=False).clone().expand(value.shape)
        host = self._leaves[call] = Host(call.key, value if is_constant else _outline(value), is_constant, place)
        self.values[host] = value
        return host

    def add_call(self, call: Call, inputs: Sequence[Host]) -> Host:
        return self.derive(call.key, lambda *values: replay(call, values, self.device), *inputs)

    def derive(self, key: str, function: Callable[..., Any], *inputs: Host) -> Host:
        """A function of others. A key that is known gives what it gave before."""
        if key not in self._hosts:
            is_constant = all(host.is_constant for host in inputs)
            value = function(*(host.value if host.is_constant else self.values[host] for host in inputs))
            host = self._hosts[key] = Host(
                key, value if is_constant else _outline(value), is_constant, None, function, inputs
            )
            self.values[host] = value
            for earlier in inputs if isinstance(value, torch.Tensor) and value.numel() else ():
                if host.place is None and earlier.place is not None:
                    host.place = place_after("", earlier.shape, earlier.place, host.shape, self._samples)
        return self._hosts[key]

    def observe(self, key: str, function: Callable[..., Any], *inputs: Host) -> Any:
        """Something about this step's values. What is built on it serves only the steps of which it is true."""
        if key not in self._hosts:
            host = self.derive(key, function, *inputs)
            self._facts[host] = self.values[host]
        return self._facts[self._hosts[key]]

    def changed_constants(self, value_of: Callable[[Call], Any]) -> list[Call]:
        def is_same(kept: Any, value: Any) -> bool:
            if not isinstance(kept, torch.Tensor):
                return repr(kept) == repr(value)
            if 0 not in value.stride():
                return bool(torch.equal(kept, value))
            return bool(
                torch.equal(*torch.broadcast_tensors(without_repeats(kept, False), without_repeats(value, False)))
            )

        return [
            call for call, host in self._leaves.items() if host.is_constant and not is_same(host.value, value_of(call))
        ]

    def run(self, wanted: Mapping[str, Host], value_of: Callable[[Call], Any]) -> dict[str, Any] | None:
        """The values for another step with the same constants; None if anything that was observed is not true of it."""
        values = {host: value_of(call) for call, host in self._leaves.items() if not host.is_constant}
        if any(not host.is_constant and _value_of(host, values) != fact for host, fact in self._facts.items()):
            return None
        return {name: _value_of(host, values) for name, host in wanted.items()}
