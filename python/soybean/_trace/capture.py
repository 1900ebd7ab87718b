"""One form of a step: a loss function traced for one set of shapes and modes."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from soybean import _native
from soybean._batch import Batch
from soybean._trace.calls import Call, Flattener
from soybean._trace.host import Host, HostProgram, is_random
from soybean._trace.problems import Problems
from soybean._trace.reading import Reading

# The argument of each that has its probability.
DROPOUTS = dict.fromkeys(("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"), "p") | {
    "scaled_dot_product_attention": "dropout_p"
}


def _has_free_size(meta: Any) -> bool:
    if isinstance(meta, (list, tuple)):
        return any(map(_has_free_size, meta))
    sizes = meta.shape if isinstance(meta, torch.Tensor) else [meta]
    return any(isinstance(size, (torch.SymInt, torch.SymFloat, torch.SymBool)) for size in sizes)


def _dropout_of(call: Call) -> float:
    name = DROPOUTS.get(call.name.removesuffix("_"))
    return float(call.arguments().get(name, 0)) if name and call.arguments().get("train", True) else 0


@dataclass
class _Constant:
    key: int
    tensor: torch.Tensor
    values: torch.Tensor
    # None once it may have been written through `.data`, which leaves no mark.
    stamp: tuple[int, int] | None


def stamp_of(x: torch.Tensor) -> tuple[int, int]:
    return x._version, x.data_ptr()


class Capture:
    def __init__(
        self,
        program: torch.export.ExportedProgram,
        batch: Batch,
        tensors: Mapping[str, torch.Tensor],
        *,
        held: Collection[str],
        others: Sequence[torch.Tensor],
        changing: Collection[int],
        device: torch.device,
        trains: bool,
        problems: Problems,
        with_dropout: bool = True,
    ) -> None:
        """`tensors` are the model's, of which the engine has those that are `held`.

        The rest, and any `others` that the script has, are constants unless they are `changing`. Raises InputError.
        """
        self.samples = batch.samples
        self.elements = sum(x.numel() for x in batch.tensors)
        self.trains = trains
        self.only_plans = device.type == "meta"
        self.host = HostProgram(device)
        # For each call that the engine does not compute: the name of a tensor that it holds, or PyTorch's work.
        self.given: dict[Call, str | Host] = {}
        # What a step adds to each buffer that only counts.
        self.counters: dict[str, int] = {}
        self._constants: list[_Constant] = []

        flat = Flattener(program.graph_module)
        self.result = flat.result
        self.calls = self._live_calls(flat)
        self.has_dropout = any(map(_dropout_of, self.calls))
        for call in self.calls:
            if not with_dropout and _dropout_of(call):
                first, *rest = (call.arguments() | {DROPOUTS[call.name.removesuffix("_")]: 0.0}).items()
                call.args, call.kwargs = (first[1],), dict(rest)
        self._add_placeholders(program, flat, tensors, held, others, changing, problems)
        for call in self.calls:
            self._place(call, problems)

        reading = Reading(self, problems)
        _native.try_model(lambda builder: reading.build(builder, {}), self.samples)
        problems.require_none()
        self.parameters = reading.parameters
        self._fed = reading.fed
        self._fixed = reading.graph.fixed
        self._schedule = self.host.schedule(self._fed.values())

    @staticmethod
    def _live_calls(flat: Flattener) -> list[Call]:
        live = {flat.result}
        for call in reversed(flat.calls):
            draws = is_random(call) and call.name.removesuffix("_") not in DROPOUTS
            if call in live or draws or (call.name == "batch_norm" and call.args[5]):
                live.update([call, *call.inputs()])
        return [call for call in flat.calls if call in live]

    def _add_placeholders(
        self,
        program: torch.export.ExportedProgram,
        flat: Flattener,
        tensors: Mapping[str, torch.Tensor],
        held: Collection[str],
        others: Sequence[torch.Tensor],
        changing: Collection[int],
        problems: Problems,
    ) -> None:
        def identity(x: torch.Tensor) -> tuple[Any, ...]:
            return id(x.untyped_storage()), x.storage_offset(), x.shape, x.stride()

        # A tied weight appears under one of its names, and one that a closure holds under none.
        names = {identity(x): name for name, x in tensors.items()}
        # An export may hold only an alias, which would not see the script's tensor get other memory.
        originals = {identity(x): x for x in (*others, *tensors.values()) if x.layout == torch.strided}
        read = {earlier for call in self.calls for earlier in call.inputs()} | {flat.result}
        statistics = {x for call in self.calls if call.name == "batch_norm" and call.args[5] for x in call.args[3:5]}
        written = dict(flat.changed_placeholders())
        for spec in program.graph_signature.input_specs:
            call = flat.placeholders[spec.arg.name]
            if spec.kind == InputKind.USER_INPUT:
                self.given[call] = self.host.add_input(call)
                continue
            tensor = (
                program.constants[spec.target] if spec.target in program.constants else program.state_dict[spec.target]
            )
            name = names.get(identity(tensor))
            if call in written and (call in read or not self._counts(name, call, written[call])):
                problems.add(
                    f"a change to {name or 'a tensor outside the model'} in the forward pass", written[call].line
                )
            if call not in read:
                continue
            if name is not None and (name in held or call in statistics):
                self.given[call] = name
                continue
            if call in statistics:
                problems.add("a batch norm in training mode that is not part of the model")
            source = originals.get(identity(tensor), tensor)
            key = id(source if identity(tensor) in originals else source.untyped_storage())
            self.given[call] = self.host.add_tensor(call.key, source, key not in changing)
            if key not in changing and not source.is_meta:
                self._constants.append(_Constant(key, source, source.detach().clone(), stamp_of(source)))

    def _counts(self, name: str | None, first: Call, last: Call) -> bool:
        """Notes a buffer to which the function only adds whole numbers, as a batch norm counts its batches."""
        if name is None or first.meta.is_floating_point():
            return False
        while last is not first:
            if last.name != "add_" or not isinstance(last.args[1], int) or last.kwargs:
                return False
            self.counters[name] = self.counters.get(name, 0) + last.args[1]
            last = last.args[0]
        return True

    def _place(self, call: Call, problems: Problems) -> None:
        if _has_free_size(call.meta) and not any(_has_free_size(earlier.meta) for earlier in call.inputs()):
            call.problem = f"{call.name}, whose result or its size depends on a tensor's values"
        inputs = [self.given.get(earlier) for earlier in call.inputs()]
        hosts = [host for host in inputs if isinstance(host, Host)]
        is_region = isinstance(call.op, torch._ops.HigherOrderOperator)
        if call.problem:
            problems.add(call.problem, call.line)
        elif isinstance(call.meta, torch.Tensor) and not _has_free_size(call.meta) and call.meta.numel() == 0:
            shape, dtype, device = call.meta.shape, call.meta.dtype, self.host.device
            self.given[call] = self.host.derive(call.key, lambda: torch.empty(shape, dtype=dtype, device=device))
        elif len(hosts) == len(inputs) and not is_region:
            self.given[call] = self.host.add_call(call, hosts)
        elif call.is_unseen_write:
            problems.add("a write under no_grad to a tensor that has a gradient", call.line)

    def distrust_constants(self) -> None:
        for constant in self._constants:
            constant.stamp = None

    def changed_constants(self) -> list[int]:
        """Those that have been given other values since the trace, as `changing` has them."""
        for constant in self._constants:
            if constant.stamp != stamp_of(constant.tensor) and torch.equal(constant.tensor, constant.values):
                constant.stamp = stamp_of(constant.tensor)
        return [constant.key for constant in self._constants if constant.stamp != stamp_of(constant.tensor)]

    def build(self, builder: _native.Builder, settings: Mapping[str, int], also: Mapping[str, Sequence[int]]) -> None:
        """`settings` has a place for each parameter that trains. The engine `also` holds some that it does not read."""
        problems = Problems()
        reading = Reading(self, problems)
        reading.build(builder, settings)
        problems.require_none()
        for name, shape in also.items():
            reading.parameter(name, shape)

    def inputs(self, batch: Batch, seed: int) -> dict[str, torch.Tensor]:
        """All that the engine is fed for a step. Raises InputError."""
        values = self.host.run(self._schedule, batch.tensors, seed)
        return self._fixed | {name: x.value if x.is_constant else values[x] for name, x in self._fed.items()}
