"""One run of a loss function, as ATen calls: where it is in the tree, and the tensors that it has been given."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Hashable, Iterator
from types import FrameType
from typing import Any

import torch

from soybean._catalogue import Catalogue
from soybean._foreign.applied import Applied
from soybean._record import stack
from soybean._record.deferred import Deferred, mapped, tensors_in
from soybean._record.reals import Origins
from soybean._record.shapes import Outcome, frozen, outcome_of, without_elements
from soybean._record.tree import AFTER_BACKWARD, Node, Operand, Shortcut, Variable
from soybean._stored import NARROW, widened
from soybean._trace.calls import CASTS, DETACHES, name_of, writes_first
from soybean._trace.problems import Problems

# The arguments of each op that its rule takes as a tensor too, so that a number there may change from step to step.
OPERANDS = {
    **dict.fromkeys(("add", "sub", "rsub", "mul", "multiply", "div", "divide", "true_divide"), ("other",)),
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), ("other",)),
    **dict.fromkeys(("clamp", "clip", "clamp_min", "clamp_max"), ("min", "max")),
    **dict.fromkeys(("masked_fill", "fill"), ("value",)),
    "where": ("self", "other"),
    "pow": ("self", "exponent"),
    "lerp": ("weight",),
    "cross_entropy_loss": ("label_smoothing",),
}

_make = torch.Tensor._make_wrapper_subclass


def _is_inexact(x: torch.Tensor) -> bool:
    return bool(x.is_floating_point() or x.is_complex())


def _leaves_behind(x: torch.Tensor) -> Iterator[torch.Tensor]:
    """Those to which PyTorch would bring its gradient."""
    if x.grad_fn is None:
        yield x
    pending, seen = [x.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            yield from [node.variable] if hasattr(node, "variable") else ()
            pending.extend(earlier for earlier, _ in node.next_functions)


class Recording:
    def __init__(self, root: Node, catalogue: Catalogue, samples: int, keeps_casts: bool, recorder: Any) -> None:
        """With `keeps_casts`, a cast of a tensor to its own type is a call too, since the engine's may be narrower."""
        self.node = root
        self.catalogue = catalogue
        self.samples = samples
        self.problems = Problems()
        self.origins = Origins(samples)
        #: The real tensors and numbers, as they were when they were used.
        self.given: list[Any] = []
        #: The values that have been read, until the next write.
        self.known: dict[Variable, torch.Tensor] = {}
        #: The frame that called the loss.
        self.outermost: FrameType | None = None
        #: What the Python call that is under way has done, for its Shortcut.
        self.numbers: list[Any] = []
        self.writes: list[tuple[Variable, bool]] = []
        #: Whether a script expects gradients for all that requires one, and not only for an optimizer's parameters.
        self.passes_gradients_on = False
        #: The real tensors that a model has made and set to require a gradient, as some do for their checkpoints.
        self.own_leaves: list[torch.Tensor] = []
        self._keeps_casts = keeps_casts
        self._recorder = recorder
        self._deferred: list[weakref.ref[Deferred]] = []
        # By id, each with its variable.
        self._reals: dict[int, tuple[torch.Tensor, Variable]] = {}
        # Where requires_grad is no longer what the variable was made with.
        self._flags: dict[Variable, bool] = {}

    def close(self) -> None:
        self._recorder = self.outermost = None
        for each in (self._reals, self.origins, self.given, self.known, self.own_leaves):
            each.clear()
        del self.catalogue

    def line(self) -> Any:
        return stack.whereabouts(self.outermost, {})[0]

    def make(self, variable: Variable) -> Deferred:
        x: Deferred = _make(Deferred, *variable.outline)
        x._variable = variable
        x._recorder = self._recorder
        self._deferred.append(weakref.ref(x))
        return x

    def alive(self) -> list[Deferred]:
        """The deferred tensors that anything still holds, the oldest first."""
        found = [x for reference in self._deferred if type(x := reference()) is Deferred]
        self._deferred = list(map(weakref.ref, found))
        return found

    def operands(self, since: Node) -> list[Variable]:
        """Those of the calls after a node."""
        found: list[Variable] = []
        for node in itertools.takewhile(lambda node: node is not since, reversed(self.node.path())):
            mapped(found.append, (node.args, node.kwargs), Variable)
        return found

    def maker_of(self, x: Deferred) -> Node | None:
        """The call that made it, unless anything has been written to since."""
        node: Node | None = self.node
        while node is not None and not writes_first(node.op):
            if x._variable in node.outputs:
                return node
            node = node.parent
        return None

    def refuse_narrow_since(self, start: Node) -> None:
        """After a call under autocast. PyTorch's kernels would compute all that follows, on one device."""
        node: Node | None = self.node
        while node is not None and node is not start:
            if any(x.meta.dtype in NARROW for x in node.outputs):
                node.problem = "autocast; pass precision='bf16' in its place"
            node = node.parent

    def requires_grad(self, variable: Variable) -> bool:
        flag = self._flags.get(variable)
        return flag if flag is not None else variable.requires_grad or self._flags.get(variable.base, False)

    def set_requires_grad(self, variable: Variable, flag: bool) -> None:
        """That starts no gradient for any parameter, but a checkpoint goes by it."""
        self._go_to(("requires_grad", variable, flag))
        self._flags[variable] = flag

    def note_backward(self) -> None:
        self.known.clear()
        self._go_to(AFTER_BACKWARD)

    def moves_statistics(self) -> bool:
        """Whether a batch norm is yet to move its own."""
        return any(
            name_of(node.op) == "batch_norm" and node.args[5] and node.args[3] for node in self.node.since_backward()
        )

    def _go_to(self, key: Hashable) -> bool:
        """Returns whether the node is new."""
        parent = self.node
        if (child := parent.children.get(key)) is not None:
            self.node = child
            return False
        self.node = node = parent.children[key] = Node(parent, key)
        node.line, node.module = stack.whereabouts(self.outermost, self.catalogue.modules)
        return True

    def variable_of(self, x: torch.Tensor) -> Variable:
        if type(x) is Deferred:
            return x._variable
        entry = self.catalogue.find(x)
        return self.real(x) if entry is None else self.catalogue.variable_of(entry, self.problems)

    def real(self, x: torch.Tensor) -> Variable:
        """Makes a real tensor an input, with the values that it has now."""
        if (known := self._reals.get(id(x))) is not None:
            return known[1]
        if x.layout != torch.strided or x.is_nested or torch._C._functorch.is_functorch_wrapped_tensor(x):
            self.problems.add("a sparse or nested tensor, or one of torch.func's, beside a parameter", self.line())
            raise self.problems.error()
        origin = self.origins[x]
        # A parameter of another model is likely to change, and too large to keep a copy of.
        varies = origin.varies or isinstance(self.origins.root_of(x), torch.nn.Parameter)
        flag = x.requires_grad
        if flag and torch.is_grad_enabled():
            if not self.passes_gradients_on:
                self._require_no_parameter_behind(x)
            elif not all(any(leaf is own for own in self.own_leaves) for leaf in _leaves_behind(x)):
                self.problems.add(
                    "a tensor that requires a gradient, and that PyTorch computed before a prepared model was called; "
                    "compute it after that call, prepare the model that it comes from, or detach it",
                    self.line(),
                )
        # Another step may have newer values.
        values = widened(x.detach()) if self.catalogue.widens else x.detach()
        # NumPy may share its memory, and write there unseen before the backward pass.
        if (
            self.passes_gradients_on
            and not isinstance(x, torch.nn.Parameter)
            and not values.untyped_storage().resizable()
        ):
            values = values.clone()
        if self._go_to((x.shape, values.stride(), values.dtype, x.device, flag, varies, origin.place)):
            meta = without_elements(values)
            self.node.leaves = (
                Variable(meta, x.device, flag, given=len(self.given), varies=varies, place=origin.place),
            )
        self.node.leaves[0].first_given = len(self.given) if varies else math.inf
        self.given.append(values)
        self._reals[id(x)] = (x, self.node.leaves[0])
        return self.node.leaves[0]

    def _require_no_parameter_behind(self, x: torch.Tensor) -> None:
        for leaf in _leaves_behind(x) if x.grad_fn is not None else ():
            for entry in self.catalogue.entries.values():
                if entry.held.values() is leaf or entry.held.reference() is leaf:
                    self.problems.add(
                        f"a tensor that PyTorch computed from {entry.name} outside the loss, or in another thread or "
                        "in TorchScript; compute it in the loss, or detach it",
                        self.line(),
                    )
                    return

    def keep_values(self, x: torch.Tensor) -> None:
        """Before a write to a real tensor, or to its shape."""
        for key, (other, variable) in list(self._reals.items()):
            if other is x or any(torch._C._is_alias_of(each, x) for each in (other, self.given[variable.given])):
                self.given[variable.given] = self.given[variable.given].clone()
                del self._reals[key]

    def _lift(self, op: Any, args: Any, kwargs: Any) -> tuple[Any, Any, list[Any]]:
        """With an Operand in place of each number that may change, and those numbers."""
        names = OPERANDS.get(name_of(op).removesuffix("_"))
        numbers: list[Any] = []
        if isinstance(op, Applied):
            numbers = [x for x in args if isinstance(x, float)]
            places = itertools.count()
            return tuple(Operand(next(places)) if isinstance(x, float) else x for x in args), kwargs, numbers
        if not names:
            return args, kwargs, numbers

        def lifted(name: str, value: Any) -> Any:
            if name not in names or type(value) not in (int, float):
                return value
            numbers.append(value)
            return Operand(len(numbers) - 1)

        given = tuple(lifted(spec.name, value) for spec, value in zip(op._schema.arguments, args, strict=False))
        return given, {name: lifted(name, value) for name, value in kwargs.items()}, numbers

    def apply(self, op: Any, args: Any, kwargs: Any, outcome: Outcome | None = None) -> Any:
        """Records a call. Unless its `outcome` is given, it raises NeedsValues where PyTorch needs values for that."""
        operands: list[Any] = []
        inputs: list[Variable] = []

        def variable_of(x: torch.Tensor) -> Variable:
            operands.append(x)
            inputs.append(variable := self.variable_of(x))
            return variable

        args, kwargs, numbers = self._lift(op, mapped(variable_of, args), mapped(variable_of, kwargs))
        records_gradient = torch.is_grad_enabled()
        key = (op, records_gradient, frozen((args, kwargs)), *map(type, numbers))
        if outcome is not None:
            key += tuple((y.shape, y.dtype) for y in tensors_in(outcome.meta))
        node = self.node.children.get(key)
        if node is None:
            leaves = tuple(Variable(None, given=len(self.given) + i) for i in range(len(numbers)))
            args, kwargs = (
                mapped(lambda each: leaves[each.number], (args, kwargs), Operand) if leaves else (args, kwargs)
            )
            outcome = outcome or outcome_of(op, args, kwargs, dict(zip(leaves, numbers, strict=True)))
            if not outcome.relations:
                return outcome.meta
            is_kept_cast = self._keeps_casts and name_of(op) in CASTS and torch.float32 in (*args, *kwargs.values())
            # A recording does not know which tensors are only marked as conjugates.
            is_resolving = name_of(op).startswith("resolve_") and operands[0].is_complex()
            if (
                outcome.relations == ((True, True),)
                and not writes_first(op)
                and not (is_kept_cast or is_resolving)
                and self._stays(args, kwargs)
            ):
                return operands[0]
            node = self.add(key, args, kwargs, leaves, inputs, outcome)
        self.node = node
        self.given += numbers
        self.numbers += numbers
        if writes_first(op):
            self._note_write(node, inputs)
            return operands[0]
        made = iter(node.outputs)
        return mapped(lambda _: self.make(next(made)), node.meta)

    def add(
        self,
        key: tuple[Any, ...],
        args: Any,
        kwargs: Any,
        leaves: tuple[Variable, ...],
        inputs: list[Variable],
        outcome: Outcome,
    ) -> Node:
        """Goes on to a new node. Its key starts with its op, and whether it records a gradient."""
        self._go_to(key)
        node = self.node
        node.op, node.records_gradient = key[:2]
        node.args, node.kwargs, node.meta, node.leaves = args, kwargs, outcome.meta, leaves
        self._add_outputs(node, inputs, outcome.relations)
        return node

    @staticmethod
    def _stays(args: Any, kwargs: Any) -> bool:
        """Whether a call names no other device than that of its first operand."""
        device = args[0].device if isinstance(args[0], Variable) else None
        return all(each == device for each in (*args, *kwargs.values()) if isinstance(each, torch.device))

    def _add_outputs(self, node: Node, inputs: list[Variable], relations: tuple[tuple[bool, bool], ...]) -> None:
        first, sources, first_given = inputs[0], 0, math.inf
        for x in inputs:
            sources |= x.sources | x.root.sources
            first_given = min(first_given, x.first_given, x.root.first_given)
        if writes_first(node.op):
            first.first_given = first.root.first_given = first_given
            first.sources |= sources
            first.root.sources |= sources
            return
        is_detach = name_of(node.op) in DETACHES
        flag = node.records_gradient and not is_detach and any(map(self.requires_grad, inputs))
        devices = [each for each in (*node.args, *node.kwargs.values()) if isinstance(each, torch.device)]
        device = devices[0] if devices else next((x.device for x in inputs if x.given < 0), first.device)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        outputs = []
        for number, (meta, (_, is_view)) in enumerate(zip(tensors_in(node.meta), relations, strict=True)):
            outputs.append(
                y := Variable(meta, device, flag and _is_inexact(meta), sources=sources, first_given=first_given)
            )
            if is_view and device == first.device and node.args[0] is first and first.given < 0:
                y.view, y.root, y.base = (node, number), first.root, y if is_detach else first.base
        node.outputs = tuple(outputs)

    def _note_write(self, node: Node, inputs: list[Variable]) -> None:
        gains = node.records_gradient and _is_inexact(inputs[0].meta) and any(map(self.requires_grad, inputs))
        self.writes.append((inputs[0], gains))
        self._write(inputs[0], gains)

    def _write(self, variable: Variable, gains: bool) -> None:
        self.known.clear()
        if gains:
            self._flags[variable] = self._flags[variable.base] = True

    def take(self, shortcut: Shortcut, operands: list[Any]) -> Any:
        self.node, result, numbers, writes = shortcut
        if numbers:
            self.given += numbers
        for variable, gains in writes:
            self._write(variable, gains)
        if type(result) is Variable:
            return self.make(result)
        if type(result) is Operand:
            return operands[result.number]
        return mapped(
            lambda each: self.make(each) if type(each) is Variable else operands[each.number],
            result,
            (Variable, Operand),
        )
