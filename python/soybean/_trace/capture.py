"""A recording, compiled: what the engine is fed, the graph that it runs, and how the script's tensors come of that."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from soybean import _native
from soybean._foreign.kernel import CallBacks
from soybean._foreign.region import Regions
from soybean._native import Mode
from soybean._record.deferred import mapped, tensors_in
from soybean._trace.calls import Call
from soybean._trace.division import Division, ancestors, is_empty, is_held, reached_from
from soybean._trace.host import Host, HostProgram, replay
from soybean._trace.problems import Problems
from soybean._trace.reading import Reading

HALVINGS = {"slice", "narrow", "chunk", "split", "split_with_sizes", "tensor_split"}


@dataclass(eq=False, repr=False)
class Query:
    """What is wanted of a recording."""

    calls: Sequence[Call]
    mode: Mode
    wanted: Sequence[Call]
    # Only in training.
    loss: Call | None = None
    # Those whose values a step brings along, from earlier reads.
    known: Collection[Call] = ()
    # One for each kind of values that it has met, such as a mask that is causal and one that is not.
    captures: list[Capture] = field(default_factory=list)
    # Whether it stands for other queries with their padding left out, and how often such a one has stood for this.
    is_packed: bool = False
    packed_steps: int = 0


@dataclass
class Occasion:
    """The step in which a query is asked."""

    samples: int
    device: torch.device
    given: list[Any]
    # The values of calls, as far as they have been found.
    values: dict[Call, Any] = field(default_factory=dict)

    def value_of(self, call: Call) -> Any:
        return self.given[call.leaf.given] if call.leaf else self.values[call]


def site_of(call: Call) -> tuple[Any, ...]:
    """It is the same in recordings of other lengths."""
    return call.line, call.module, call.meta is None


def _blank(call: Call, device: torch.device) -> Any:
    return mapped(lambda x: torch.empty(x.shape, dtype=x.dtype, device=device), call.meta)


class Capture:
    def __init__(
        self,
        query: Query,
        occasion: Occasion,
        *,
        places: Mapping[str, int],
        changing: Collection[tuple[Any, ...]],
        only_plans: bool,
        in_bf16: bool,
        has_engine: bool,
        problems: Problems,
    ) -> None:
        """`places` are the optimizer's for its parameters. A real tensor or a number that depends on no batch is taken
        for a constant, unless its site is among the `changing`. Raises InputError, or RefusedBatch."""
        self.query = query
        self.mode = query.mode
        self.samples = occasion.samples
        self.only_plans = only_plans
        self.has_engine = has_engine
        self.in_bf16 = in_bf16
        self.reached = reached_from(query.loss)
        #: The places of the parameters that get a gradient.
        self.places = {call.key: places[call.key] for call in query.calls if call in self.reached and is_held(call)}
        #: The keys of the real tensors in which the samples were found to be first, though no call said so.
        self.assumed: set[str] = set()
        self.fed: dict[str, Host] = {}
        #: The real inputs of the ops that call PyTorch back, and each such op, with whether it is split and its FLOPs.
        self.passed: dict[str, Host] = {}
        self.foreign: list[tuple[Call, bool, float]] = []
        self.called_back: set[Call] = set()
        self.call_backs = CallBacks()
        self.findings: dict[Hashable, Any] = {}
        self.parameters: dict[str, tuple[int, ...]] = {}
        self.results: dict[Call, Callable[[Any], torch.Tensor]] = {}
        self._fixed: dict[str, torch.Tensor] = {}
        self._draft: _native.Draft | None = None
        refused: set[Call] = set()
        while True:
            self._divide(refused, has_engine)
            self._add_hosts(occasion, changing)
            if not self.uses_engine:
                break
            reading = self._read_apart()
            if reading.graph.mixes and not (reading.refused or reading.problems):
                reading = self._read_in_pairs(occasion, changing) or reading
            if not reading.refused:
                problems.extend(reading.problems)
                self.fed, self.parameters, self.results = reading.fed, reading.parameters, reading.results
                self.passed, self.foreign = reading.passed, reading.foreign
                self._fixed, self._draft = reading.graph.fixed, reading.draft
                break
            refused |= reading.refused
        self.division.check(problems)
        if query.loss is not None and not self.uses_engine:
            problems.add("a loss that depends on none of the model's parameters")
        problems.require_none()
        self.tail_reads = [call.key for call in self.tail if is_held(call)]
        self.work = sum(call.meta.numel() for call in self.calls if isinstance(call.meta, torch.Tensor))
        self.trained = sum(math.prod(self.parameters[name]) for name in self.places) if self.uses_engine else 0

    def _divide(self, refused: set[Call], has_engine: bool) -> None:
        query = self.query
        roots = [*query.wanted, *([query.loss] if query.loss else [])]
        self.division = division = Division(
            query.calls,
            roots,
            self.reached,
            query.known,
            refused,
            moves_statistics=self.mode != Mode.PREVIEW,
            takes_any_float=self.only_plans,
        )
        # What depends on the parameters alone is not worth a program.
        varies = any(call.leaf.varies for call in ancestors(division.engine) if call.leaf)
        self.uses_engine = has_engine and bool(division.engine) and (varies or bool(division.essential))
        engine = division.engine if self.uses_engine else set()
        # The engine would round a tensor of another type, so PyTorch makes that again.
        given = {
            call for call in engine if not division.is_foreign(call) or (call.is_seeded and not call.meta.is_complex())
        }
        stops = {call for call in division.live if is_empty(call) or call in query.known}
        after = ancestors(query.wanted, given | stops)
        #: The calls that PyTorch makes after the engine, and those whose values the engine hands over for that.
        self.tail = [call for call in division.live if call in after and call not in given]
        self.handed = [call for call in division.live if call in after and call in given]
        effects = [call for call in engine if call.moves_statistics and self.mode != Mode.PREVIEW]
        ends = [*self.handed, *effects, *roots[len(query.wanted) :]]
        run = ancestors(ends, stops)
        #: The engine's, with all that they read.
        self.calls = [call for call in division.live if call in run] if self.uses_engine else []
        own = [call for call in self.calls if call in engine or is_held(call)]
        self.regions = Regions(own, set(filter(division.is_foreign, own)), set(ends))

    def _add_hosts(self, occasion: Occasion, changing: Collection[tuple[Any, ...]]) -> None:
        self.host = HostProgram(occasion.device, self.samples)
        #: For each of `calls` that the engine does not make or hold, PyTorch's work.
        self.given: dict[Call, Host] = {}
        for call in self.calls:
            leaf = call.leaf
            if call in self.query.known:
                self.given[call] = self.host.add_leaf(call, occasion.value_of(call), False, None)
            elif leaf is not None and not leaf.name:
                is_constant = not leaf.varies and site_of(call) not in changing
                place = leaf.place and leaf.place._replace(before=leaf.place.before * occasion.samples // self.samples)
                self.given[call] = self.host.add_leaf(call, occasion.value_of(call), is_constant, place)
            elif is_empty(call):
                self.given[call] = self.host.derive(call.key, functools.partial(_blank, call, occasion.device))
            elif leaf is None and all(x in self.given for x in call.inputs) and call not in self.division.engine:
                self.given[call] = self.host.add_call(call, [self.given[x] for x in call.inputs])

    def _read(self) -> Reading:
        reading = Reading(self)
        reading.draft = _native.Draft(reading.build, self.samples, self.in_bf16)
        return reading

    def _read_apart(self) -> Reading:
        """Noise that is drawn for each sample shows that only where it meets the samples. It is taken to have them
        first if the whole graph then keeps the samples apart, which proves it."""
        reading = self._read()
        for doubtful in ({x.key for x in reading.unplaced if not x.is_constant}, {x.key for x in reading.unplaced}):
            if reading.graph.mixes and doubtful > self.assumed and not (reading.refused or reading.problems):
                self.assumed = doubtful
                if not (other := self._read()).graph.mixes and not (other.refused or other.problems):
                    return other
        self.assumed = set()
        return reading

    def _read_in_pairs(self, occasion: Occasion, changing: Collection[tuple[Any, ...]]) -> Reading | None:
        """A batch may be two batches, one after the other, whose samples meet only in pairs, as under DPO. Each pair is
        then one sample."""
        halves = (x for x in self.calls if x.name in HALVINGS and x.inputs[0].meta.shape[:1] == (self.samples,))
        if self.samples % 2 or not any(x.shape[:1] == (self.samples // 2,) for y in halves for x in tensors_in(y.meta)):
            return None
        before = self.samples, self.host, self.given
        self.samples //= 2
        self._add_hosts(occasion, changing)
        reading = self._read_apart()
        if self.samples > 1 and not (reading.graph.mixes or reading.refused or reading.problems):
            return reading
        self.samples, self.host, self.given = before
        return None

    def build(self, builder: _native.Builder) -> None:
        """For any number of the samples."""
        if self._draft is not None and builder.adopt(self._draft):
            return
        reading = Reading(self)
        reading.build(builder)
        reading.problems.require_none()

    def inputs(self, occasion: Occasion) -> dict[str, torch.Tensor] | None:
        """All that the engine is fed, and all that is `passed`, for a step with the same constants; None if the capture
        does not suit it."""
        self.host.values.clear()
        fed = self.host.run(self.fed | self.passed, occasion.value_of)
        return None if fed is None else self._fixed | fed

    def finish(self, occasion: Occasion, results: Mapping[str, Any], held: Mapping[str, torch.Tensor]) -> list[Any]:
        """The wanted values, from what the engine has handed over and the tensors of `tail_reads`."""
        values = {call: view(results[call.key]).to(call.device, call.meta.dtype) for call, view in self.results.items()}
        last_use = {x: call for call in self.tail for x in call.inputs} | dict.fromkeys(self.query.wanted)
        for call in self.tail:
            if is_held(call):
                values[call] = held[call.key]
            elif call.leaf or call in occasion.values:
                values[call] = occasion.value_of(call)
            elif is_empty(call):
                values[call] = _blank(call, call.device)
            else:
                values[call] = replay(call, [values[x] for x in call.inputs], call.device)
                for spent in {x for x in call.inputs if last_use[x] is call}:
                    del values[spent]
        return [values[call] for call in self.query.wanted]
