"""Builds one of the engine's graphs from a capture's calls."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from soybean._foreign.reading import read_region
from soybean._foreign.region import Region
from soybean._native import Builder, Draft, InputError, Tensor, ops
from soybean._record.deferred import mapped
from soybean._record.tree import SampleAxis
from soybean._rules import rule_of
from soybean._stored import ELEMENT_TYPES, Nf4
from soybean._trace.calls import RESHAPES, Call
from soybean._trace.host import Host, RefusedBatch, without_repeats
from soybean._trace.problems import Problems
from soybean._trace.value import Graph, Shape, Value

if TYPE_CHECKING:
    from soybean._trace.capture import Capture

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
LINED_UP = {
    "where",
    "masked_fill",
    "masked_fill_",
    "cat",
    "stack",
    "mse_loss",
    "l1_loss",
    "slice_scatter",
    "with_values",
}
MIXING_TOTAL = "a sum or a mean that mixes the samples of a batch"


class _Unknown:
    """The result of a call that was refused."""


def _viewer(x: Value) -> Callable[[Any], torch.Tensor]:
    """Gives PyTorch's view of the elements of the engine's tensor, for the whole batch."""
    sizes, strides, shape = [factor.size for factor in x.factors], [factor.stride for factor in x.factors], x.shape
    return lambda elements: torch.from_numpy(elements).as_strided(sizes, strides).contiguous().view(shape)


def _lines_up(call: Call) -> bool:
    """Whether its operands are lined up by their last dimensions."""
    return torch.Tag.pointwise in getattr(call.op, "tags", ()) or call.name in LINED_UP


class Reading:
    """What a rule works with. A rule raises InputError, as the end of "<op> with ...", to leave a call to PyTorch."""

    graph: Graph
    call: Call

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.derive = capture.host.derive
        self.observe = capture.host.observe
        self.problems = Problems()
        #: The calls that its rules have refused, and that PyTorch can make in the engine's place.
        self.refused: set[Call] = set()
        self.parameters: dict[str, Shape] = {}
        self.fed: dict[str, Host] = {}
        self.passed: dict[str, Host] = {}
        self.foreign: list[tuple[Call, bool, float]] = []
        self.results: dict[Call, Callable[[Any], torch.Tensor]] = {}
        #: Real tensors that are not known to have the samples, though their first dimension is as long.
        self.unplaced: list[Host] = []
        self.draft: Draft | None = None
        self.layer = ""
        self._terms: dict[Call, Any] = {}
        # The layers that have ops.
        self._layers: set[str] = set()
        # The calls whose mean over the micro-batches is the whole batch's value.
        self._totals: set[Call] = set()
        # The calls that the engine computes from a parameter that trains.
        self._from_trained: set[Call] = set()
        # The running statistics that the step moves, by name and by the engine's id.
        self._statistics = {x.key for call in capture.calls if call.moves_statistics for x in call.args[3:5]}
        self._moving: set[int] = set()
        # An operand of the present call that has the samples, with which the others are lined up.
        self._beside: Value | None = None

    def build(self, builder: Builder) -> None:
        capture = self.capture
        self.graph = Graph(builder, capture.samples, builder.samples())
        module = None
        newest = -1
        for call in capture.calls:
            if call.key in capture.places or not self._from_trained.isdisjoint(call.inputs):
                self._from_trained.add(call)
        for unit in capture.regions.order:
            call = unit.lead if isinstance(unit, Region) else unit
            if call.op is None or call in self._terms:
                continue
            self.call = call
            self.graph.may_mix = call not in capture.division.optional
            if call.module != module:
                module = call.module
                self._begin_layer()
            try:
                terms = self._call_back(unit) if isinstance(unit, Region) else self._read(call)
            except InputError as error:
                if builder.samples() != capture.samples:
                    return self.problems.add(str(error), call.line)
                if call in capture.division.optional:
                    self.refused.add(call)
                else:
                    self.problems.add(str(error), call.line)
                terms = {x: self._stand_in(x.key, x.meta) for x in (unit.calls if isinstance(unit, Region) else [call])}
            self._terms.update(terms)
            if (latest := max((x.tensor.id for x in terms.values() if isinstance(x, Value)), default=-1)) > newest:
                newest = latest
                self._layers.add(self.layer)
        return None if self.problems or self.refused else self._finish(builder)

    def _finish(self, builder: Builder) -> None:
        capture = self.capture
        if capture.query.loss is not None:
            loss = self._term(capture.query.loss)
            if isinstance(loss, Host):
                return self.problems.add("a loss that depends on none of the model's parameters")
            is_total = not loss.tensor.shape and loss.tensor.is_computed
            builder.loss(loss.tensor if is_total else ops.mean(loss.tensor))
        for call in capture.handed:
            x = self._terms[call]
            builder.result(call.key, x.tensor if x.tensor.is_computed else ops.own_copy(x.tensor), x.is_batched)
            self.results[call] = _viewer(x)
        if capture.query.loss is None and not capture.handed:
            # It only moves statistics, and a graph must give something.
            builder.result("nothing", ops.own_copy(builder.constant([], 0)), False)
        for call in capture.query.calls if capture.places.keys() - self.parameters.keys() else ():
            if call.key in capture.places:
                self.parameter(call)
        return builder.find_patterns()

    def _begin_layer(self) -> None:
        """A plan passes from one graph to another by its layers' names, so no name comes twice."""
        name = self.call.module or "loss"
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
        if (term := self._terms.get(call)) is not None:
            return term
        return self.capture.given.get(call) or self.parameter(call)

    def _read(self, call: Call) -> dict[Call, Any]:
        if any(isinstance(self._terms.get(earlier), _Unknown) for earlier in call.inputs) and not call.problem:
            return {call: self._stand_in(call.key, call.meta)}
        if call.op is operator.getitem:
            if call.args[0] in self._totals:
                self._totals.add(call)
            return {call: self._term(call.args[0])[call.args[1]]}
        region = functools.partial(self.capture.regions.around, call)
        if self.capture.division.suits_rule(call):
            try:
                term = self._by_rule(call)
                parts = [term[x.args[1]] for x in region().calls[1:]] if isinstance(term, list) else []
                if None not in parts:
                    return {call: term}
            except InputError:
                # Every graph of a capture has the same ops.
                if self.graph.samples != self.graph.batch and call not in self.capture.called_back:
                    raise
        if not self.graph.may_mix:
            raise InputError(f"the op {call.name}")
        self.capture.called_back.add(call)
        return self._call_back(region())

    def _call_back(self, region: Region) -> dict[Call, Any]:
        if any(isinstance(self._terms.get(earlier), _Unknown) for earlier in region.inputs):
            return {x: self._stand_in(x.key, x.meta) for x in region.calls}
        self._beside = None
        if not self._totals.isdisjoint(region.inputs):
            self.graph.keep_batch_whole(MIXING_TOTAL)
        terms = {x: self._term(x) for x in region.inputs}
        for x in [x for x in region.inputs if x not in self.capture.reached and x in self._from_trained]:
            terms[x] = self._detached(terms[x])
        return dict.fromkeys(region.calls) | read_region(self, region, terms)

    def _by_rule(self, call: Call) -> Any:
        rule = rule_of(call)
        assert rule is not None
        terms = [self._terms.get(x) for x in call.inputs] if _lines_up(call) else []
        self._beside = next((x for x in terms if isinstance(x, Value) and x.is_batched), None)
        try:
            arguments = {key: self._argument(arg, key in rule.hosts) for key, arg in call.arguments().items()}
            first = arguments.pop(next(iter(arguments)))
            if unknown := arguments.keys() - rule.arguments:
                raise InputError(" and ".join(sorted(unknown)))
            totals = self.graph.totals
            result = rule.read(self, first, **arguments)
            if self._reads_totals(call) or self.graph.totals > totals:
                self._totals.add(call)
        except InputError as error:
            raise InputError(f"{call.name} with {error}") from None
        if isinstance(result, Value):
            assert result.shape == self.shape, (call.key, result.shape, self.shape)
            # A rule leaves out a copy or a factor of 1, but this tensor changes within the step.
            if result.tensor.id in self._moving and call.op._schema.returns[0].alias_info is None:
                return result.map(lambda x: ops.scale(x, 1))
        return result

    def _reads_totals(self, call: Call) -> bool:
        """A step runs in one piece unless it is linear in them."""
        places = [i for i, earlier in enumerate(call.inputs) if earlier in self._totals]
        if not places:
            return False
        name = call.name.removesuffix("_")
        is_linear = name in LINEAR or (name == "mul" and len(places) == 1) or (name == "div" and places == [0])
        terms = map(self._term, call.inputs)
        if not is_linear or any(x.is_batched if isinstance(x, Value) else self._has_samples(x) for x in terms):
            self.graph.keep_batch_whole(MIXING_TOTAL)
        return True

    def _has_samples(self, x: Any) -> bool:
        return isinstance(x, Host) and self.place_of(x) is not None

    def _detached(self, term: Any) -> Any:
        if not isinstance(term, Value):
            return term
        return term.map(lambda x: self.graph.once(("detach", x.id), lambda: [ops.detach(x)])[0])

    def _argument(self, argument: Any, keeps_hosts: bool) -> Any:
        def convert(arg: Call) -> Any:
            term = self._term(arg)
            if isinstance(term, Host):
                return term.value if term.is_number and term.is_constant else term if keeps_hosts else self.value(term)
            # A gradient stops where PyTorch's does, and nowhere else is there an op for that.
            reached = self.capture.reached
            if self.call in reached and arg not in reached and arg in self._from_trained:
                return self._detached(term)
            return term

        return convert(argument) if type(argument) is Call else mapped(convert, argument, Call)

    @property
    def shape(self) -> Shape:
        """That of the present call's result."""
        return tuple(self.call.meta.shape)

    def key(self, purpose: str) -> str:
        return f"{self.call.key} {purpose}"

    def declared(self, call: Call) -> Tensor:
        """A held tensor as the engine keeps it: in the shape that its op reads, and as words if it is NF4."""
        assert call.leaf is not None
        name, shape, stored = call.key, tuple(call.meta.shape), call.leaf.stored
        self.parameters[name] = shape
        builder, place = self.graph.builder, self.capture.places.get(name, -1)
        laid = list(call.leaf.laid_as or shape) or [1]

        def declare() -> list[Tensor]:
            if not isinstance(stored, Nf4):
                kind = torch.float32 if stored is None or call.needs_gradient else stored
                return [builder.parameter(name, laid, place, ELEMENT_TYPES[kind])]
            if place >= 0:
                self.problems.add(f"training {name}, which is quantised; unfreeze it before you call parallelize")
            return [builder.parameter(name, stored.words_laid_as(laid), -1, ops.ElementType.INT32)]

        return self.graph.once(("parameter", name), declare)[0]

    def parameter(self, call: Call) -> Value:
        assert call.leaf is not None
        tensor, stored = self.declared(call), call.leaf.stored
        if isinstance(stored, Nf4):
            words = tensor
            [tensor] = self.graph.once(
                ("values", words.id), lambda: [ops.from_nf4(ops.reshape(words, stored.words), stored.block)]
            )
        if call.key in self._statistics:
            self._moving.add(tensor.id)
        x = Value.of(self.graph, tensor, False)
        return x.transpose(0, 1) if isinstance(stored, Nf4) and stored.is_transposed else x.reshape(*call.meta.shape)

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

    def place_of(self, host: Host) -> SampleAxis | None:
        """Where the operand beside it has the samples, or else where its own calls have put them."""
        shape = host.shape
        if host.is_constant and shape:
            shape = self.derive(host.key + " once", without_repeats, host).shape
        if self.graph.batch == 1:
            return None if host.is_constant or not shape else SampleAxis(0, 1)
        if (beside := self._beside) is not None and (place := beside.batch_place()) is not None:
            dim = place[0] + len(shape) - beside.rank
            if dim >= 0 and shape[dim] == beside.shape[place[0]]:
                return SampleAxis(dim, place[1])
        if host.place is None and shape[:1] == (self.graph.batch,):
            self.unplaced.append(host)
            return SampleAxis(0, 1) if host.key in self.capture.assumed else None
        return host.place

    def lay_out(self, host: Host) -> tuple[Host, bool, Callable[[Value], Value]]:
        """`host` with any samples first, whether it has such, and the way back to its own shape.

        The way back keeps any last dimensions that an op has added.
        """
        place, batch = self.place_of(host), self.graph.batch
        once = self.derive(host.key + " once", without_repeats, host) if host.is_constant else host
        shape = once.shape
        if place is None:
            laid = self.derive(host.key + " laid", torch.atleast_1d, once)
            parts, order = list(laid.shape), list(range(len(laid.shape)))
        else:
            dim, before = place
            around = (before, batch, shape[dim] // (before * batch))
            parts = [*shape[:dim], *(size for i, size in enumerate(around) if i == 1 or size > 1), *shape[dim + 1 :]]
            at = dim + (before > 1)
            order = [at, *range(at), *range(at + 1, len(parts))]
            laid = self.derive(f"{host.key} laid by {dim} {before}", lambda x: x.reshape(parts).permute(order), once)

        def back(x: Value) -> Value:
            added = x.shape[len(parts) :]
            x = x.permute(*map(order.index, range(len(parts))), *range(len(parts), x.rank))
            return x.reshape(*shape, *added).expand(*host.shape, *added)

        return laid, place is not None, back

    def value(self, term: Host | Value | float) -> Value:
        """As real numbers."""
        if not isinstance(term, Host):
            return term if isinstance(term, Value) else self.number(term)
        if term.is_number:
            term = self.derive(
                term.key + " tensor", lambda number: torch.tensor(number, dtype=torch.float32, device="cpu"), term
            )
        if math.prod(term.shape) == 0 or term.value.is_complex():
            raise InputError("an empty or complex tensor")
        laid, is_batched, back = self.lay_out(term)
        if is_batched or not term.is_constant:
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
            counted = x if ignored is None else x.masked_fill(x == ignored, 0)
            for value in map(int, torch.aminmax(counted)):
                if not (-count if wraps else 0) <= value < count:
                    raise RefusedBatch(f"{what} must be from 0 to {count - 1}, but one is {value}, at {line}")
            return x % count if wraps else x

        return self.derive(self.key(f"checked {term.key}"), check, term)
