"""Which of a recording's calls the engine makes, and which PyTorch does.

The engine makes all that a gradient passes through, and all that leads to a use of a parameter or to a dropout. What
only the script wants, such as a metric, it makes as long as the tensors are large, and PyTorch does the rest after the
step. So a metric may use any op, and its whole numbers are exact. For a call that the engine needs and that no rule
serves, it calls PyTorch back.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Sequence

import torch

from soybean._foreign.region import has_foreign_type
from soybean._record.deferred import tensors_in
from soybean._rules import rule_of
from soybean._trace.calls import CASTS, MOST_EXACT, MOVES, Call
from soybean._trace.problems import Problems

# A tensor of more elements is worth making smaller before it leaves the devices.
MOST_FETCHED = 2**16
MOVED = "a use of a batch norm's running statistics after the step has moved them; use them after the step"


def ancestors(calls: Iterable[Call], stops: Collection[Call] = ()) -> set[Call]:
    """With the calls themselves, and without what lies behind `stops`."""
    found: set[Call] = set()
    pending = list(calls)
    while pending:
        if (call := pending.pop()) not in found:
            found.add(call)
            pending += () if call in stops else call.inputs
    return found


def reached_from(loss: Call | None) -> set[Call]:
    """The calls to which PyTorch's backward pass would bring a gradient, if only one of zero."""
    found: set[Call] = set()
    pending = [loss] if loss else []
    while pending:
        if (call := pending.pop()).needs_gradient and call not in found:
            found.add(call)
            pending += (*call.inputs, *call.overwritten)
    return found


def is_held(call: Call) -> bool:
    return call.leaf is not None and bool(call.leaf.name)


def is_empty(call: Call) -> bool:
    return call.op is not None and not _size(call)


def _size(call: Call) -> int:
    return call.meta.numel() if isinstance(call.meta, torch.Tensor) else sum(x.numel() for x in call.meta or ())


class Division:
    def __init__(
        self,
        calls: Sequence[Call],
        roots: Sequence[Call],
        reached: Collection[Call],
        known: Collection[Call],
        refused: Collection[Call],
        *,
        moves_statistics: bool,
        takes_any_float: bool,
    ) -> None:
        """`roots` are wanted, `known` have their values already, and rules have `refused` some without a gradient."""
        self._calls, self._roots = calls, roots
        self._takes_any_float = takes_any_float
        effects = [call for call in calls if moves_statistics and call.moves_statistics]
        stops = {call for call in calls if is_empty(call)} | {*known}
        live = ancestors([*roots, *effects], stops)
        self.live = [call for call in calls if call in live]
        #: Those that depend on a held tensor.
        self.deferred: set[Call] = set()
        self._counts: set[Call] = set()
        able = set()
        for call in self.live:
            if is_held(call) or (call not in stops and not self.deferred.isdisjoint(call.inputs)):
                self.deferred.add(call)
                if call.op is not None and call not in refused and self.suits_rule(call):
                    able.add(call)
        self.essential = {
            call for call in self.live if call in reached or call.drops or call.is_seeded or call in effects
        } & self.deferred
        self.engine: set[Call] = set()
        needed: set[Call] = set()
        for call in reversed(self.live):
            if call.op is None or call not in self.deferred:
                continue
            if call in self.essential or call in needed or (call in able and any(map(is_held, call.inputs))):
                self.engine.add(call)
                needed.update(call.inputs)
        #: The engine's calls that it makes only to have less to hand over.
        self.optional: set[Call] = set()
        for call in self.live:
            if call not in able or call in self.engine:
                continue
            inputs = [x for x in call.inputs if x in self.deferred]
            is_worthwhile = call.op is operator.getitem or any(_size(x) > MOST_FETCHED for x in inputs)
            if is_worthwhile and all(x in self.engine and not self.is_foreign(x) for x in inputs):
                self.engine.add(call)
                self.optional.add(call)

    def is_foreign(self, call: Call) -> bool:
        """Whether it depends on a held tensor, and has a type that the engine lacks."""
        if call not in self.deferred or call.op is None or not has_foreign_type(call):
            return False
        return not self._takes_any_float or any(x.is_complex() for x in tensors_in(call.meta))

    def suits_rule(self, call: Call) -> bool:
        """Whether it has one, which is exact for its types."""
        if call.problem or self.is_foreign(call) or any(map(self.is_foreign, call.inputs)):
            return False
        if call.op is operator.getitem:
            return True
        if rule_of(call) is None:
            return False
        dtype, operands = tensors_in(call.meta)[0].dtype, [x for x in call.inputs if x.meta is not None]
        if dtype.is_floating_point:
            return True
        if dtype == torch.bool:
            types = {x.meta.dtype for x in operands if x.meta.ndim} or {x.meta.dtype for x in operands}
            return torch.float64 not in types and not any(kind.is_complex for kind in types)
        if call.name in ("argmax", "argmin"):
            source = operands[0].meta
            return bool(source.numel() < MOST_EXACT or (max(source.shape) < MOST_EXACT and "dim" in call.arguments()))
        if call.name in MOVES | CASTS | {"one_hot"}:
            source = operands[0].meta.dtype
            is_exact = not source.is_floating_point and dtype.itemsize >= min(source.itemsize, 4)
            if is_exact and (source == torch.bool or operands[0] in self._counts or call.name == "one_hot"):
                self._counts.add(call)
            return bool(is_exact and (dtype.is_signed or source in (dtype, torch.bool)))
        # Counts of flags.
        is_flags = all(x in self._counts or x.meta.dtype == torch.bool for x in operands)
        return is_flags and call.name == "sum" and operands[0].meta.numel() < MOST_EXACT

    def check(self, problems: Problems) -> None:
        """Adds what nothing can do: neither the engine, nor PyTorch afterwards."""
        moved: set[Call] = set()
        live = set(self.live)
        for call in self._calls:
            if call in live and call.problem and call not in self.engine:
                problems.add(call.problem, call.line)
            if call.moves_statistics:
                moved.update(call.args[3:5])
            elif call in live and not moved.isdisjoint(call.inputs):
                problems.add(MOVED, call.line)
        if not moved.isdisjoint(self._roots):
            problems.add(MOVED)
