"""Builds one of the engine's graphs from a capture's calls."""

from __future__ import annotations

import inspect
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from soybean._native import Builder, InputError, Tensor, ops
from soybean._rules import RULES
from soybean._trace.calls import RESHAPES, Call, name_of
from soybean._trace.host import Host
from soybean._trace.problems import Problems
from soybean._trace.value import Graph, Shape, Value

if TYPE_CHECKING:
    from soybean._trace.capture import Capture

REFUSALS = {
    "wrap_with_autocast": "autocast; pass precision='bf16' in its place",
    "cond": "torch.cond, a branch that depends on a tensor's values",
}
# In all their operands together.
LINEAR = RESHAPES | {
    "add",
    "sub",
    "rsub",
    "neg",
    "sum",
    "mean",
    "stack",
    "cat",
    "select",
    "expand",
    "detach",
    "clone",
    "to",
    "alias",
}


class _Unknown:
    """The result of a call that was refused."""


def _without_repeats(x: torch.Tensor) -> torch.Tensor:
    for dim in range(x.ndim):
        first = x.narrow(dim, 0, 1)
        if x.stride(dim) == 0 or torch.equal(x, first.expand_as(x)):
            x = first
    return x


class Reading:
    """What a rule works with. Rules raise InputError, as the end of "<op> with ..."."""

    graph: Graph
    call: Call

    def __init__(self, capture: Capture, problems: Problems) -> None:
        self.capture = capture
        self.derive = capture.host.derive
        self.parameters: dict[str, Shape] = {}
        self.fed: dict[str, Host] = {}
        self.layer = ""
        self._problems = problems
        self._settings: Mapping[str, int] = {}
        self._terms: dict[Call, Any] = {}
        # Those that have ops.
        self._layers: set[str] = set()
        # Those whose mean over the micro-batches is the whole batch's value.
        self._totals: set[Call] = set()
        self._draws: Counter[str] = Counter()

    def build(self, builder: Builder, settings: Mapping[str, int]) -> None:
        self.graph = Graph(builder, self.capture.samples, builder.samples())
        self._settings = settings
        module = None
        newest = -1
        for call in self.capture.calls:
            if call in self.capture.given:
                continue
            self.call = call
            if call.module != module:
                module = call.module
                self._begin_layer()
            try:
                self._terms[call] = self._read(call)
            except InputError as error:
                self._problems.add(str(error), call.line)
                self._terms[call] = self._stand_in(call.key, call.meta)
            if isinstance(term := self._terms[call], Value) and term.tensor.id > newest:
                newest = term.tensor.id
                self._layers.add(self.layer)
        loss = self._term(self.capture.result)
        if isinstance(loss, Host):
            self._problems.add("a loss that depends on none of the model's parameters")
        elif isinstance(loss, Value):
            is_total = not loss.tensor.shape
            builder.loss(loss.tensor if is_total else ops.mean_of_all(loss.tensor))
        builder.find_patterns()

    def _begin_layer(self) -> None:
        """A plan passes from one graph to another by its layers' names, so no name comes twice."""
        name = self.call.module.removeprefix("model").removeprefix(".") or ("model" if self.call.module else "loss")
        names = itertools.chain([name], (f"{name} ({visit})" for visit in itertools.count(2)))
        self.layer = next(name for name in names if name not in self._layers)
        self.graph.builder.layer(self.layer)

    def _stand_in(self, key: str, meta: Any) -> Any:
        """Lets the calls after one that was refused be checked too."""
        if not isinstance(meta, torch.Tensor) or not all(isinstance(size, int) and size for size in meta.shape):
            return _Unknown()
        if not meta.is_floating_point():
            return _Unknown()
        tensor = ops.own_copy(self.graph.builder.whole_input(key, [meta.numel()], False))
        return Value.of(self.graph, tensor, False).reshape(*meta.shape)

    def _term(self, call: Call) -> Any:
        given = self.capture.given.get(call)
        if isinstance(given, str):
            return self.parameter(given, call.meta.shape)
        return self._terms[call] if given is None else given

    def _read(self, call: Call) -> Any:
        if call.problem:
            return self._stand_in(call.key, call.meta)
        is_known = not any(isinstance(self._terms.get(earlier), _Unknown) for earlier in call.inputs())
        if call.op is operator.getitem:
            part = self._term(call.args[0])[call.args[1]] if is_known else _Unknown()
            if part is None:
                raise InputError(f"the indices that {call.args[0].name} gives")
            return part
        name = name_of(call.op)
        rule = RULES.get(name if name.startswith("__") else name.removesuffix("_"))
        if rule is None:
            if not is_known and not isinstance(call.meta, torch.Tensor):
                return _Unknown()
            raise InputError(REFUSALS.get(name, f"the op {name}"))
        if not is_known:
            return self._stand_in(call.key, call.meta)
        arguments = {key: self._argument(arg, key in rule.hosts) for key, arg in call.arguments().items()}
        first = arguments.pop(next(iter(arguments)))
        try:
            if unknown := arguments.keys() - inspect.signature(rule.read).parameters.keys():
                raise InputError(" and ".join(sorted(unknown)))
            totals = self.graph.totals
            result = rule.read(self, first, **arguments)
            if self._reads_totals(call, [first, *arguments.values()]) or self.graph.totals > totals:
                self._totals.add(call)
        except InputError as error:
            raise InputError(f"{name} with {error}") from None
        if isinstance(result, Value):
            assert result.shape == self.shape, (call.key, result.shape, self.shape)
        if call.has_gradient:
            return result
        return map_aggregate(result, lambda x: x.map(ops.detach) if isinstance(x, Value) else x)

    def _reads_totals(self, call: Call, arguments: list[Any]) -> bool:
        """A step runs in one piece unless it is linear in them."""
        places = [i for i, earlier in enumerate(call.inputs()) if earlier in self._totals]
        name = call.name.removesuffix("_")
        is_linear = name in LINEAR or (name == "mul" and len(places) == 1) or (name == "div" and places == [0])
        if places and (not is_linear or any(isinstance(x, Value) and x.is_batched for x in tree_leaves(arguments))):
            self.graph.keep_batch_whole("a sum or a mean that mixes the samples of a batch")
        return bool(places)

    def _argument(self, argument: Any, keeps_hosts: bool) -> Any:
        def convert(arg: Any) -> Any:
            term = self._term(arg) if isinstance(arg, Call) else arg
            return self.value(term) if isinstance(term, Host) and not keeps_hosts else term

        return map_aggregate(argument, convert)

    @property
    def shape(self) -> Shape:
        """That of the present call's result."""
        return tuple(self.call.meta.shape)

    def key(self, purpose: str) -> str:
        return f"{self.call.key} {purpose}"

    def random_key(self) -> str:
        self._draws[self.layer] += 1
        return f"{self.layer} {self._draws[self.layer]}"

    def parameter(self, name: str, shape: Sequence[int]) -> Value:
        self.parameters[name] = tuple(shape)
        builder = self.graph.builder
        declare = lambda: [builder.parameter(name, list(shape) or [1], self._settings.get(name, -1))]  # noqa: E731
        return Value.of(self.graph, self.graph.once(("parameter", name), declare)[0], False).reshape(*shape)

    def number(self, value: float) -> Value:
        return Value.of(self.graph, self.graph.builder.constant([], value), False)

    def feed(self, host: Host, is_batched: bool, dtype: torch.dtype) -> Tensor:
        """An input of the engine's, in the shape that `host` has."""

        def declare() -> list[Tensor]:
            self.fed[name] = self.derive(name, lambda x: x.to(dtype).contiguous(), host)
            if is_batched:
                return [self.graph.builder.input(name, host.shape[1:], dtype == torch.int32)]
            return [self.graph.builder.whole_input(name, host.shape, dtype == torch.int32)]

        name = f"{host.key} as {str(dtype).removeprefix('torch.')}{'' if is_batched else ', whole'}"
        return self.graph.once((name,), declare)[0]

    def lay_out(self, host: Host) -> tuple[Host, bool, Callable[[Value], Value]]:
        """`host` with anything that may be its samples first, whether it has such, and the way back to its own shape.

        The way back keeps any last dimensions that an op has added. A wrong guess costs only the freedom to choose
        micro-batches, since a Frame finds it out.
        """
        shape, batch = host.shape, self.graph.batch
        if host.is_constant:
            once = self.derive(host.key + " once", _without_repeats, host)
            laid = self.derive(host.key + " laid", torch.atleast_1d, once)

            def repeated(x: Value) -> Value:
                added = x.shape[len(laid.shape) :]
                return x.reshape(*once.shape, *added).expand(*shape, *added)

            return laid, False, repeated
        dim = shape.index(batch) if batch in shape else 0
        is_batched = bool(shape) and shape[dim] % batch == 0
        moved = [shape[dim], *shape[:dim], *shape[dim + 1 :]] if shape else [1]
        stored = [batch, moved[0] // batch, *moved[1:]] if is_batched and moved[0] != batch else moved
        laid = self.derive(host.key + " laid", lambda x: torch.atleast_1d(x).movedim(dim, 0).reshape(stored), host)

        def back(x: Value) -> Value:
            added = x.shape[len(stored) :]
            return x.reshape(*moved, *added).move(0, dim).reshape(*shape, *added)

        return laid, is_batched, back

    def value(self, term: Host | Value | float) -> Value:
        """As real numbers."""
        if not isinstance(term, Host):
            return term if isinstance(term, Value) else self.number(term)
        if math.prod(term.shape) == 0 or term.value.is_complex():
            raise InputError("an empty or complex tensor")
        laid, is_batched, back = self.lay_out(term)
        if not term.is_constant:
            return back(Value.of(self.graph, self.feed(laid, is_batched, torch.float32), is_batched))
        if laid.value.numel() == 1:
            return self.number(float(laid.value)).expand(*term.shape)
        real = self.derive(laid.key + " real", lambda x: x.float().contiguous(), laid)
        return back(Value.of(self.graph, self.graph.constant(term.key, real.value), False))

    def places(
        self, term: Host | Value, count: int, what: str, *, wraps: bool = False, ignored: int | None = None
    ) -> Host:
        """Indices, which each step checks to be below `count`. If it `wraps`, they may count from the end."""
        if not isinstance(term, Host) or term.value.dtype == torch.bool:
            raise InputError("indices that depend on a parameter")
        line = self.call.line

        def check(x: torch.Tensor) -> torch.Tensor:
            if x.is_meta:
                return x
            counted = x if ignored is None else x.masked_fill(x == ignored, 0)
            for value in map(int, torch.aminmax(counted)):
                if not (-count if wraps else 0) <= value < count:
                    raise InputError(f"{what} must be from 0 to {count - 1}, but one is {value}, at {line}")
            return x % count if wraps else x

        return self.derive(self.key(f"checked {term.key}"), check, term)
