"""What depends on no parameter, such as masks, shifted labels and noise. PyTorch itself works that out."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.node import map_aggregate

from soybean._native import InputError
from soybean._trace.calls import Call, Like, writes_first


@dataclass(eq=False)
class Host:
    key: str
    # Its elements if it is a constant, and otherwise only its shape and type.
    value: Any
    is_constant: bool
    function: Callable[..., Any] | None = None
    inputs: Sequence[Host] = ()
    # Where it is one of the graph's own.
    call: Call | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)


@contextlib.contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Gives PyTorch's generators a seed for a while, and then their own state again."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def is_random(call: Call) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(call.op, "tags", ())


def _without_elements(value: Any) -> Any:
    return map_aggregate(
        value, lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, torch.Tensor) else x
    )


class HostProgram:
    def __init__(self, device: torch.device) -> None:
        self.device = torch.device("cpu") if device.type == "meta" else device
        self.inputs: list[Host] = []
        self._hosts: dict[str, Host] = {}
        self._draws: list[Host] = []

    def add_input(self, call: Call) -> Host:
        self.inputs.append(Host(call.key, _without_elements(call.meta), False))
        return self.inputs[-1]

    def add_tensor(self, key: str, tensor: torch.Tensor, is_constant: bool) -> Host:
        """A buffer, or any other tensor that the function reads. A plan needs no values of those on the meta device."""
        value = torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor.detach()
        host = Host(key, value if is_constant else _without_elements(value), is_constant, tensor.detach)
        return self._hosts.setdefault(key, host)

    def add_call(self, call: Call, inputs: Sequence[Host]) -> Host:
        def run(*values: Any) -> Any:
            given = iter(values)

            def real(arg: Any) -> Any:
                if isinstance(arg, Like):
                    return torch.empty(arg.shape, dtype=arg.dtype, device=self.device)
                if isinstance(arg, torch.device) and arg.type == "meta":
                    return self.device
                return next(given) if isinstance(arg, Call) else arg

            args, kwargs = map_aggregate((call.args, call.kwargs), real)
            return call.op(args[0].clone(), *args[1:], **kwargs) if writes_first(call.op) else call.op(*args, **kwargs)

        is_constant = not is_random(call) and all(host.is_constant for host in inputs)
        value = run(*(host.value for host in inputs)) if is_constant else _without_elements(call.meta)
        host = self._hosts[call.key] = Host(call.key, value, is_constant, run, inputs, call)
        if is_random(call):
            self._draws.append(host)
        return host

    def derive(self, key: str, function: Callable[..., torch.Tensor], *inputs: Host) -> Host:
        """A function of others. A key that is known gives what it gave before."""
        if key not in self._hosts:
            is_constant = all(host.is_constant for host in inputs)
            values = [host.value if is_constant else _without_elements(host.value) for host in inputs]
            self._hosts[key] = Host(key, function(*values), is_constant, function, inputs)
        return self._hosts[key]

    def schedule(self, wanted: Iterable[Host]) -> list[tuple[Host, list[Host]]]:
        """What to work out at each step, in order, each with those that it is the last to read."""
        # Every draw is made, so that each gets the numbers that it would get in PyTorch.
        needed = {*wanted, *self._draws}
        steps = []
        for host in reversed(self._hosts.values()):
            if host in needed and not host.is_constant:
                steps.append((host, [*{*host.inputs} - needed]))
                needed.update(host.inputs)
        return steps[::-1]

    def run(
        self, schedule: list[tuple[Host, list[Host]]], tensors: Sequence[torch.Tensor], seed: int
    ) -> dict[Host, torch.Tensor]:
        values = {host: tensor.detach().to(self.device) for host, tensor in zip(self.inputs, tensors, strict=True)}
        with seeded(self.device, seed) if self._draws else contextlib.nullcontext():
            for host, spent in schedule:
                assert host.function is not None
                try:
                    values[host] = host.function(*(x.value if x.is_constant else values[x] for x in host.inputs))
                except (IndexError, RuntimeError) as error:
                    line = f", at {host.call.line}" if host.call else ""
                    raise InputError(f"PyTorch refuses this batch{line}: {error}") from error
                for other in spent:
                    values.pop(other, None)
        return values
