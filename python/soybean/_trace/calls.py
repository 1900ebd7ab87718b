"""An exported graph as a flat list of calls, none of which changes its arguments."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx.node import map_aggregate

aten = torch.ops.aten

# Ops that read only the shape and the type of one argument.
LIKE_FIRST = re.compile(r"new_\w+|\w+_like|bernoulli_|normal_|uniform_|random_|fill_?|zero_|copy_?")
LIKE_OTHER = {"type_as", "view_as", "reshape_as", "expand_as"}
RESHAPES = {"view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"}
IDENTITIES = {"alias", "contiguous", "to", "type_as", "dropout", "feature_dropout"}
# Of the annotation in which each node has its source line.
LINE_KEY = "soybean_line"


@dataclass(frozen=True)
class Like:
    """A tensor whose elements are not read."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(eq=False)
class Call:
    """An op on earlier calls, or with no `op` one of the graph's placeholders."""

    key: str
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    # A tensor without elements, or a list of them.
    meta: Any = None
    module: str = ""
    line: str = ""
    has_gradient: bool = True
    # Whether it changes, under no_grad, a tensor from outside that.
    is_unseen_write: bool = False
    # Why it cannot be honoured, should the loss need it.
    problem: str = ""

    @property
    def name(self) -> str:
        return name_of(self.op)

    def inputs(self) -> list[Call]:
        found: list[Call] = []
        map_aggregate((self.args, self.kwargs), lambda arg: found.append(arg) if isinstance(arg, Call) else None)
        return found

    def arguments(self) -> dict[str, Any]:
        """Those that were given, by their names in the op's schema."""
        return (
            dict(zip((argument.name for argument in self.op._schema.arguments), self.args, strict=False)) | self.kwargs
        )


def name_of(op: Any) -> str:
    """As in "add_" for aten.add_.Tensor."""
    if isinstance(op, torch._ops.OpOverload):
        return str(op._schema.name).removeprefix("aten::")
    return str(getattr(op, "__name__", op))


def writes_first(op: Any) -> bool:
    alias = (
        op._schema.arguments[0].alias_info if isinstance(op, torch._ops.OpOverload) and op._schema.arguments else None
    )
    return alias is not None and bool(alias.is_write)


def _shares_memory(a: Any, b: Any) -> bool:
    return isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and a.untyped_storage() is b.untyped_storage()


class Flattener:
    """Inlines regions such as no_grad's, and carries each write in place to the views that share its memory."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        self.calls: list[Call] = []
        self._present: dict[torch.fx.Node, Any] = {}
        # For a view: its parent, and the call that first made it.
        self._views: dict[torch.fx.Node, tuple[torch.fx.Node, Call | None]] = {}
        self._made_from: dict[torch.fx.Node, Call] = {}
        self._regions: dict[torch.fx.Node, list[torch.fx.Node]] = {}
        self._module = module
        self.placeholders = {}
        for node in module.graph.find_nodes(op="placeholder"):
            self._present[node] = self.placeholders[node.name] = Call(node.name, None, (), meta=node.meta.get("val"))
        (result,) = self._inline(module, has_gradient=True)
        self.result: Call = self._read(result)

    def changed_placeholders(self) -> Iterator[tuple[Call, Call]]:
        """Each that was written to, with its last value."""
        for node in self._module.graph.find_nodes(op="placeholder"):
            if self._present[node] is not self.placeholders[node.name]:
                yield self.placeholders[node.name], self._present[node]

    def _add(self, like: Call, **changes: Any) -> Call:
        self.calls.append(replace(like, key=f"{like.key.split('#')[0]}#{len(self.calls)}", **changes))
        return self.calls[-1]

    def _join(self, node: torch.fx.Node, same: torch.fx.Node) -> None:
        self._views[node] = (same, None)

    def _root(self, node: torch.fx.Node) -> torch.fx.Node:
        return self._root(self._views[node][0]) if node in self._views else node

    def _read(self, node: torch.fx.Node) -> Any:
        if node in self._views:
            parent, view = self._views[node]
            base = self._read(parent)
            if view is None:
                return base
            if self._made_from[node] is not base:
                self._made_from[node] = base
                self._present[node] = self._add(view, args=(base, *view.args[1:]))
        return self._present[node]

    def _write(self, node: torch.fx.Node, value: Call) -> None:
        self._present[node] = value
        if node not in self._views:
            return
        parent, view = self._views[node]
        self._write(parent, value if view is None else self._into_parent(view, self._read(parent), value))
        self._made_from[node] = self._read(parent)

    def _into_parent(self, view: Call, parent: Call, value: Call) -> Call:
        def add(op: Any, *args: Any, problem: str = "") -> Call:
            return self._add(value, op=op, args=args, kwargs={}, meta=parent.meta, problem=problem)

        rest = view.args[1:]
        if view.name in IDENTITIES:
            return value
        if view.name in RESHAPES:
            return add(aten.reshape.default, value, list(parent.meta.shape))
        if view.name in {"slice", "select"}:
            return add(getattr(aten, view.name + "_scatter").default, parent, value, *rest)
        if view.name in {"t", "transpose"}:
            return add(view.op, value, *rest)
        if view.name == "permute":
            order = [dim % len(rest[0]) for dim in rest[0]]
            return add(view.op, value, [order.index(dim) for dim in range(len(order))])
        return add(aten.alias.default, parent, problem=f"a write in place through {view.name}")

    def _inline(self, module: torch.fx.GraphModule, has_gradient: bool) -> list[torch.fx.Node]:
        for node in module.graph.nodes:
            if node.op == "output":
                results = node.args[0]
                return list(results) if isinstance(results, (tuple, list)) else [results]
            if node.op == "get_attr":
                self._present[node] = getattr(module, node.target)
            elif node.op == "call_function":
                self._visit(node, has_gradient)
        return []

    def _visit(self, node: torch.fx.Node, has_gradient: bool) -> None:
        name = name_of(node.target)
        if node.target is operator.getitem and node.args[0] in self._regions:
            return self._join(node, self._regions[node.args[0]][node.args[1]])
        is_grad_region = name == "wrap_with_set_grad_enabled"
        if is_grad_region or (name == "wrap_with_autocast" and not node.args[2]):
            body, *given = node.args[1 if is_grad_region else 4 :]
            for inner, outer in zip(self._present[body].graph.find_nodes(op="placeholder"), given, strict=True):
                self._join(inner, outer)
            self._regions[node] = self._inline(self._present[body], node.args[0] if is_grad_region else has_gradient)
            return None
        call = self._call(node, name, has_gradient)
        first = node.args[0] if node.args and isinstance(node.args[0], torch.fx.Node) else None
        if first is not None and writes_first(node.target) and torch.Tag.inplace_view not in node.target.tags:
            call.is_unseen_write = not has_gradient and self._present[self._root(first)].has_gradient
            self._write(first, call)
            return self._join(node, first)
        self._present[node] = call
        parts = call.meta if isinstance(call.meta, (list, tuple)) else [call.meta]
        is_view = first is not None and any(_shares_memory(part, first.meta.get("val")) for part in parts)
        if is_view or (node.target is operator.getitem and first in self._views):
            self._views[node] = (first, call)
            self._made_from[node] = self._read(first)
        return None

    def _call(self, node: torch.fx.Node, name: str, has_gradient: bool) -> Call:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self._read)
        args = list(args)
        if LIKE_FIRST.fullmatch(name) or name in LIKE_OTHER:
            place = 1 if name in LIKE_OTHER else 0
            args[place] = Like(tuple(args[place].meta.shape), args[place].meta.dtype)
        modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        line = node.meta.get("custom", {}).get(LINE_KEY, "")
        call = Call(node.name, node.target, tuple(args), dict(kwargs), node.meta.get("val"))
        return self._add(call, module=modules[-1] if modules else "", line=line, has_gradient=has_gradient)
