"""A recording as a flat list of calls, none of which changes its arguments."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from soybean._record.deferred import mapped, tensors_in
from soybean._record.tree import Node, Variable
from soybean._trace.problems import Line

aten = torch.ops.aten

RESHAPES = {"view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "ravel"}
CASTS = {"to", "_to_copy"}
DETACHES = {"detach", "detach_copy"}
IDENTITIES = {"alias", "contiguous", *CASTS, *DETACHES}
MOVES = RESHAPES | DETACHES | {"clone", "contiguous", "alias", "expand", "permute", "transpose", "t", "slice", "select"}
MOVES |= {"narrow", "split", "split_with_sizes", "chunk", "unbind", "repeat", "flip"}
# The engine has whole numbers as float32, and so only those that are below this.
MOST_EXACT = 2**24
OVERWRITES = {"copy_", "fill_", "zero_"}
# Their masks are the engine's own.
DROPOUTS = {
    "dropout": "p",
    "feature_dropout": "p",
    "scaled_dot_product_attention": "dropout_p",
    "soybean::attention": "dropout_p",
    "soybean::dropout_of_rows": "p",
}
# The gradients of the first need neither their operands nor their result, and those of the second not their result.
KEEP_NOTHING = {
    "add",
    "sub",
    "neg",
    "clone",
    "cat",
    "stack",
    "sum",
    "mean",
    "dropout",
    "embedding",
    "copy",
    "fill",
    "zero",
}
KEEP_NO_RESULT = {"linear", "matmul", "mm", "addmm", "conv1d", "conv2d", "mul", "batch_norm", "layer_norm", "hardtanh"}


@dataclass(frozen=True)
class Like:
    """A tensor whose elements are not read."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def with_values(x: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """What a write that autograd does not see leaves: the new values, with the gradient going to the old."""
    return values + (x - x.detach()).nan_to_num(0) if x.requires_grad else values


@dataclass(eq=False, repr=False, slots=True)
class Call:
    """An op on earlier calls, or with no `op` a held tensor, a real one or a number."""

    key: str
    op: Any
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # A tensor without elements, or several; None for a number.
    meta: Any
    inputs: list[Call]
    module: str = ""
    line: Line | None = None
    needs_gradient: bool = False
    # Why it cannot be honoured, should the step need it.
    problem: str = ""
    leaf: Variable | None = None
    # The value that it replaces whole, whose gradient is then zero.
    overwritten: tuple[Call, ...] = ()
    # What a dropout's masks are drawn under, whichever other calls a step needs.
    noise: str = ""
    device: Any = None

    def arguments(self) -> dict[str, Any]:
        """Those that were given, by their names in the op's schema."""
        return dict(zip(argument_names(self.op), self.args, strict=False)) | self.kwargs

    @property
    def moves_statistics(self) -> bool:
        return self.name == "batch_norm" and self.args[5] and self.args[3] is not None

    @property
    def is_seeded(self) -> bool:
        """Whether it draws random numbers."""
        if torch.Tag.nondeterministic_seeded not in getattr(self.op, "tags", ()):
            return False
        named = self.arguments()
        is_on = named.get("train", named.get("training", True))
        return bool(self.drops if self.noise else is_on and named.get("dropout", True))

    @property
    def drops(self) -> bool:
        return bool(
            self.noise
            and self.arguments().get(DROPOUTS[self.name.removesuffix("_")])
            and self.arguments().get("train", True)
        )


@lru_cache(maxsize=4096)
def name_of(op: Any) -> str:
    """As in "add_" for aten.add_.Tensor."""
    if isinstance(op, torch._ops.OpOverload):
        return str(op._schema.name).removeprefix("aten::")
    return str(getattr(op, "__name__", op))


@lru_cache(maxsize=4096)
def argument_names(op: Any) -> tuple[str, ...]:
    if op is with_values:
        return "self", "other"
    return tuple(argument.name for argument in op._schema.arguments) if hasattr(op, "_schema") else ()


@lru_cache(maxsize=4096)
def writes_first(op: Any) -> bool:
    is_aten = isinstance(op, torch._ops.OpOverload) and op._schema.arguments
    alias = op._schema.arguments[0].alias_info if is_aten else None
    return alias is not None and bool(alias.is_write)


@lru_cache(maxsize=4096)
def _may_write(op: Any) -> tuple[str, ...]:
    specs = op._schema.arguments[1:] if hasattr(op, "_schema") and name_of(op) != "batch_norm" else ()
    return tuple(spec.name for spec in specs if spec.is_write or spec.name in ("running_mean", "running_var"))


def also_written(op: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """The tensors after the first that a call changes, as a norm does its statistics. The engine has a batch norm's."""
    if not (names := _may_write(op)):
        return []
    named = dict(zip(argument_names(op), args, strict=False)) | kwargs
    is_on = named.get("training", named.get("use_input_stats", True))
    return tensors_in([named.get(name) for name in names]) if is_on else []


def on_copies(op: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Arguments with which a call changes none of these."""
    if written := set(map(id, also_written(op, args, kwargs))):
        args, kwargs = mapped(lambda x: x.clone() if id(x) in written else x, (args, kwargs))
    return ((args[0].clone(), *args[1:]) if writes_first(op) else args), kwargs


class Flattener:
    """Carries each write in place to the views that share its memory, and works out what needs a gradient."""

    def __init__(self, last: Node, trained: Collection[str]) -> None:
        self.calls: list[Call] = []
        self._trained = trained
        self._present: dict[Variable, Call] = {}
        # For a view, its parent's value when it was last made.
        self._made_from: dict[Variable, Call] = {}
        # These two hold the roots of variables: those that were written to, and those that PyTorch keeps for a
        # gradient.
        self._written: set[Variable] = set()
        self._kept: set[Variable] = set()
        self._draws: Counter[str] = Counter()
        self._pending = set(last.since_backward())
        self._node = last
        for self._node in last.path():
            for leaf in self._node.leaves:
                self.value_of(leaf)
            if self._node.op is not None:
                self._visit(self._node)

    def _add(self, op: Any, args: Any, kwargs: Any, meta: Any, records_gradient: bool = True) -> Call:
        inputs: list[Call] = []
        for arg in (*args, *kwargs.values()):
            if type(arg) is Call:
                inputs.append(arg)
            elif type(arg) in (list, tuple):
                inputs += [item for item in arg if type(item) is Call]
        name, node = name_of(op), self._node
        is_real = not isinstance(meta, torch.Tensor) or meta.is_floating_point() or meta.is_complex()
        needs_gradient = records_gradient and is_real and name not in DETACHES and any(x.needs_gradient for x in inputs)
        call = Call(
            f"{name} {len(self.calls)}", op, name, args, kwargs, meta, inputs, node.module, node.line, needs_gradient
        )
        call.device = inputs[0].device if inputs else None
        self.calls.append(call)
        return call

    def value_of(self, variable: Variable) -> Call:
        """As it is at the end of the recording so far."""
        call = self._present.get(variable)
        if call is None:
            call = self._present[variable] = self._add(None, (), {}, variable.meta)
            call.key, call.leaf = variable.name or f"input {variable.given}", variable
            call.device = variable.device
            call.needs_gradient = variable.requires_grad and variable.name in self._trained
        elif variable.view is not None and variable.root in self._written:
            view, number = variable.view
            if self._made_from[variable] is not (parent := self.value_of(view.args[0])):
                self._made_from[variable] = parent
                whole = self._add(view.op, (parent, *view.args[1:]), view.kwargs, view.meta, view.records_gradient)
                call = self._present[variable] = self._part(whole, number)
        return call

    def _part(self, whole: Call, number: int) -> Call:
        if isinstance(whole.meta, torch.Tensor):
            return whole
        return self._add(operator.getitem, (whole, number), {}, whole.meta[number])

    def _visit(self, node: Node) -> None:
        operands: list[Variable] = []

        def value_of(variable: Variable) -> Call:
            operands.append(variable)
            return self.value_of(variable)

        args, name = node.args, name_of(node.op)
        if name == "batch_norm" and args[5] and node not in self._pending:
            args = (*args[:3], None, None, *args[5:])
        args, kwargs = mapped(value_of, (args, node.kwargs), Variable)
        old: Any = args[0] if writes_first(node.op) else None
        if name in OVERWRITES:
            args = (Like(tuple(old.meta.shape), old.meta.dtype), *args[1:])
        call = self._add(node.op, args, kwargs, node.meta, node.records_gradient)
        call.problem, name = node.problem, name.removesuffix("_")
        if call.name in OVERWRITES and node.records_gradient and old.needs_gradient:
            call.overwritten, call.needs_gradient = (old,), True
        if name in DROPOUTS:
            self._draws[node.module] += 1
            call.noise = f"{node.module or 'loss'} {self._draws[node.module]}"
        outputs = [node.args[0]] if old is not None else node.outputs
        call.device = outputs[0].device
        if call.needs_gradient and name not in KEEP_NOTHING and (old is not None or not outputs[0].view):
            self._kept.update(x.root for x in operands[old is not None :] + list(outputs[name in KEEP_NO_RESULT :]))
        if old is not None:
            self._written.add(node.args[0].root)
            return self._write(node.args[0], call, node.records_gradient)
        for number, variable in enumerate(node.outputs):
            self._present[variable] = self._part(call, number)
            if variable.view is not None:
                self._made_from[variable] = args[0]
        return None

    def _write(self, variable: Variable, value: Call, is_seen: bool) -> None:
        """Autograd sees a write only in gradient mode, and not through a detached alias."""
        old = self.value_of(variable)
        if not is_seen and old.needs_gradient:
            value = self._add(
                with_values, (old, self._add(aten.detach.default, (value,), {}, value.meta)), {}, value.meta
            )
            if variable.root in self._kept:
                value.problem = "a write that autograd does not see, to a tensor that it keeps for a gradient"
        elif not is_seen and value.needs_gradient:
            value = self._add(aten.detach.default, (value,), {}, value.meta)
        self._present[variable] = value
        if variable.view is None:
            return
        view = variable.view[0]
        parent = view.args[0]
        is_seen = view.records_gradient and name_of(view.op) not in DETACHES
        self._write(parent, self._into_parent(view, self.value_of(parent), value), is_seen)
        self._made_from[variable] = self.value_of(parent)

    def _into_parent(self, view: Node, parent: Call, value: Call) -> Call:
        def add(op: Any, *args: Any) -> Call:
            return self._add(op, args, {}, parent.meta)

        name, rest = name_of(view.op), view.args[1:]
        if name in IDENTITIES:
            return value
        if name in RESHAPES:
            return add(aten.reshape.default, value, list(parent.meta.shape))
        if name in {"slice", "select"}:
            return add(getattr(aten, name + "_scatter").default, parent, value, *rest)
        if name == "narrow":
            start = rest[1] % parent.meta.shape[rest[0]]
            return add(aten.slice_scatter.default, parent, value, rest[0], start, start + rest[2])
        if name in {"t", "transpose", "mT", "numpy_T"}:
            return add(view.op, value, *rest)
        if name == "permute":
            order = [dim % len(rest[0]) for dim in rest[0]]
            return add(view.op, value, [order.index(dim) for dim in range(len(order))])
        refused = add(aten.alias.default, parent)
        refused.problem = f"a write in place through {name}"
        return refused
