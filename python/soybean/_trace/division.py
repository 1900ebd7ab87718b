"""Which of a recording's calls the engine makes, and which PyTorch does.

The engine makes all that a gradient passes through, and all that leads to a use of a parameter or to a dropout. What
only the script wants, such as a metric, it makes as long as the tensors are large, and PyTorch does the rest after the
step. So a metric may use any op, and its whole numbers are exact. Where a call that the engine cannot make has no
gradient but the engine needs its result, that is worked out first, at the price of a forward pass.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Sequence

import torch

from soybean._rules import rule_of
from soybean._trace.calls import CASTS, RESHAPES, Call
from soybean._trace.problems import Problems

# A tensor of more elements is worth making smaller before it leaves the devices.
MOST_FETCHED = 2**16
# The engine has whole numbers as float32.
MOST_EXACT = 2**24
MOVES = RESHAPES | {"clone", "contiguous", "detach", "alias", "expand", "permute", "transpose", "slice", "select"}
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
        stops = {call for call in calls if call.op is not None and not _size(call)} | {*known}
        live = ancestors([*roots, *effects], stops)
        self.live = [call for call in calls if call in live]
        #: Those that depend on a held tensor.
        self.deferred: set[Call] = set()
        self._counts: set[Call] = set()
        able = set()
        for call in self.live:
            if is_held(call) or (call not in stops and not self.deferred.isdisjoint(call.inputs)):
                self.deferred.add(call)
                if call.op is not None and call not in refused and not self.objection(call):
                    able.add(call)
        #: A refusal of one of these is final.
        self.essential = {
            call for call in self.live if call in reached or call.drops or call in effects
        } & self.deferred
        #: Those that the engine needs and cannot make.
        self.first: list[Call] = []
        self.engine: set[Call] = set()
        needed: set[Call] = set()
        as_indices: set[Call] = set()
        for call in reversed(self.live):
            if call.op is None or call not in self.deferred:
                continue
            is_able = (
                call in able and call not in as_indices and (call.op is not operator.getitem or call.inputs[0] in able)
            )
            if call in self.essential or (is_able and (call in needed or any(map(is_held, call.inputs)))):
                self.engine.add(call)
                needed.update(call.inputs)
                as_indices.update(self._indices_of(call))
            elif call in needed:
                self.first.append(call)
        #: The engine's calls that it makes only to have less to hand over.
        self.optional: set[Call] = set()
        for call in self.live:
            if call not in able or call in self.engine or call in needed:
                continue
            inputs = [x for x in call.inputs if x in self.deferred]
            is_worthwhile = call.op is operator.getitem or any(_size(x) > MOST_FETCHED for x in inputs)
            if is_worthwhile and all(x in self.engine for x in inputs):
                self.engine.add(call)
                self.optional.add(call)

    def _indices_of(self, call: Call) -> list[Call]:
        """The whole numbers from the model that its rule wants from PyTorch."""
        rule = rule_of(call)
        given = [arg for name, arg in call.arguments().items() if name in rule.hosts] if rule and rule.hosts else []
        found = [x for arg in given for x in (arg if isinstance(arg, list) else [arg]) if isinstance(x, Call)]
        return [
            x for x in found if x in self.deferred and not x.meta.is_floating_point() and x.meta.dtype != torch.bool
        ]

    def objection(self, call: Call) -> str:
        """Why the engine cannot make a call, or not exactly."""
        if call.problem or (call.op is not operator.getitem and rule_of(call) is None):
            return call.problem or f"the op {call.name}"
        dtype = (call.meta if isinstance(call.meta, torch.Tensor) else call.meta[0]).dtype
        if dtype == torch.float32 or (self._takes_any_float and dtype.is_floating_point):
            return ""
        if dtype.is_floating_point or dtype.is_complex:
            advice = (
                "call .float() on what has that type" if dtype.itemsize > 4 else "pass precision='bf16' in its place"
            )
            return f"{call.name} with dtype={dtype}; {advice}"
        operands = [x.meta for x in call.inputs if isinstance(x.meta, torch.Tensor)]
        if dtype == torch.bool:
            types = {x.dtype for x in operands if x.ndim} or {x.dtype for x in operands}
            is_exact = torch.float64 not in types and (torch.float32 in types or types <= {torch.bool})
        elif call.name in ("argmax", "argmin") or call.op is operator.getitem:
            is_exact = all(
                _size(x) <= MOST_EXACT or max(x.meta.shape) <= MOST_EXACT for x in call.inputs if call.name != "getitem"
            )
            is_exact = is_exact and all(x.dtype == torch.float32 for x in operands)
        else:
            # Flags, and counts of them.
            is_flags = all(x in self._counts or x.meta.dtype == torch.bool for x in call.inputs if x.meta is not None)
            is_exact = is_flags and (
                call.name in MOVES | CASTS or (call.name == "sum" and operands[0].numel() <= MOST_EXACT)
            )
            if is_exact and call.name != "sum":
                self._counts.add(call)
        return "" if is_exact else f"{call.name} on whole numbers"

    def check(self, problems: Problems) -> None:
        """Adds what nothing can do: neither the engine, nor PyTorch afterwards."""
        moved: set[Call] = set()
        live = set(self.live)
        for call in self._calls:
            if call in live and call.problem and call not in self.essential:
                problems.add(call.problem, call.line)
            if call.moves_statistics:
                moved.update(call.args[3:5])
            elif call in live and not moved.isdisjoint(call.inputs):
                problems.add(MOVED, call.line)
        if not moved.isdisjoint(self._roots):
            problems.add(MOVED)
