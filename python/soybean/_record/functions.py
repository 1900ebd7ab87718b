"""Records an autograd.Function as one op, which PyTorch later runs on a worker's tile."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction
from torch.nn.modules._functions import BackwardHookFunction
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointFunction

from soybean._foreign.applied import Applied
from soybean._foreign.watch import OutOfReach, Watch, drawn_like, gradients_of, on_own_thread
from soybean._live import plainly, this_thread
from soybean._record.deferred import PLAIN, tensors_in
from soybean._record.shapes import Outcome, without_elements

if TYPE_CHECKING:
    from soybean._record.recorder import Recorder

aten = torch.ops.aten
PLAIN_SETUP = torch.autograd.Function.setup_context
MOST_KNOWN = 512


class Trial(NamedTuple):
    """What a Function did with some values."""

    # What it returned, with tensors that have no elements, and for each of those whether it had a gradient.
    returned: Any
    has_gradient: list[bool]
    # By operand: whether its backward pass gave None, and for one that it wrote to, any output that is that operand.
    gets_none: set[int]
    written: dict[int, int | None]
    # The operands that either pass wrote to.
    changed: set[int]
    stashes: bool
    # Whether other values may give other shapes.
    depends_on_values: bool


class _Writes(TorchDispatchMode):  # type: ignore[misc]
    """Stops a write to any tensor that was there before, but for the operands."""

    def __init__(self, operands: Sequence[Any]) -> None:
        super().__init__()
        self.is_dynamic = False
        #: The places of the operands that have been written to.
        self.written: set[int] = set()
        self._places = {x.untyped_storage()._cdata: i for i, x in enumerate(operands) if isinstance(x, torch.Tensor)}
        self._own = set(self._places)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.is_dynamic = self.is_dynamic or torch.Tag.dynamic_output_shape in op.tags
        with torch._C.DisableTorchFunction():
            named = dict(zip((spec.name for spec in op._schema.arguments), args, strict=False)) | (kwargs or {})
            targets = tensors_in([named.get(spec.name) for spec in op._schema.arguments if spec.is_write])
            storages = {x.untyped_storage()._cdata for x in targets if x.numel()}
            if not storages <= self._own:
                raise OutOfReach("writes to a tensor that is not among its arguments")
            self.written.update(self._places[each] for each in storages if each in self._places)
            result = op(*args, **(kwargs or {}))
            if not op.is_view or op is aten.lift_fresh.default:
                self._own.update(x.untyped_storage()._cdata for x in tensors_in(result) if x.layout == torch.strided)
        return result


def _try(op: Applied, values: Sequence[Any], flags: Sequence[bool], watch: Watch) -> Trial:
    leaves = {i: x.detach().requires_grad_() for i, (x, flag) in enumerate(zip(values, flags, strict=True)) if flag}
    own = [leaves.get(i, x).clone() if isinstance(x, torch.Tensor) else x for i, x in enumerate(values)]
    with (writes := _Writes(own)), watch:
        returned = op.returned(*own)
    parts = returned if isinstance(returned, tuple) else (returned,)
    outputs = [y for y in parts if isinstance(y, torch.Tensor)]
    written = {i: next((number for number, y in enumerate(outputs) if y is own[i]), None) for i in writes.written}
    shapes = {(), *(x.shape for x in tensors_in(own))}
    is_open = (watch.has_read or writes.is_dynamic) and any(y.shape not in shapes for y in outputs)
    starts = [y for y in outputs if y.requires_grad]
    kept = [x for y in starts for x in getattr(y.grad_fn, "__dict__", {}).values()]
    with writes, watch:
        gradients = gradients_of(starts, list(map(torch.ones_like, starts)), list(leaves.values()))
    outline = [without_elements(y) if isinstance(y, torch.Tensor) else y for y in parts]
    return Trial(
        tuple(outline) if isinstance(returned, tuple) else outline[0],
        [y.requires_grad for y in outputs],
        {i for i, gradient in zip(leaves, gradients, strict=True) if gradient is None and not watch.has_read},
        written,
        writes.written,
        any(type(x) not in PLAIN | {bool, float} for x in kept),
        is_open or any(y is not None and not isinstance(y, torch.Tensor) for y in parts),
    )


_trials: OrderedDict[Hashable, Trial] = OrderedDict()


def _trial_of(recorder: Recorder, op: Applied, operands: Sequence[Any]) -> Trial:
    """On random values if that will do, since the true ones cost a forward pass."""
    recording, device = recorder.recording, recorder.recording.catalogue.device
    device = torch.device("cpu") if device.type == "meta" else device
    variables = [
        recording.variable_of(x) if isinstance(x, torch.Tensor) and recorder.is_deferred(x) else None for x in operands
    ]
    flags = [x is not None and torch.is_grad_enabled() and recording.requires_grad(x) for x in variables]
    held = recording.catalogue.entries

    def attempt(values: Sequence[Any]) -> Trial:
        return on_own_thread(lambda: _try(op, values, flags, Watch(lambda x: id(x) in held)), device)

    def drawn(seed: int) -> list[Any]:
        generator = torch.Generator().manual_seed(seed)
        with plainly():
            pairs = zip(operands, variables, strict=True)
            return [x if v is None else drawn_like(v.meta, device, generator) for x, v in pairs]

    def twice(first: Sequence[Any], second: Sequence[Any]) -> Trial:
        """The first run may fill a cache."""
        attempt(first)
        state = op.surroundings()
        found = attempt(second)
        if op.surroundings() != state:
            raise OutOfReach(
                "changes a Python object as it runs, though SoyBean runs it several times; do that outside"
            )
        return found

    key = op, tuple(flags), tuple((x.shape, x.dtype, x.device) for x in tensors_in(operands))
    trial = _trials.pop(key, None)
    if trial is None:
        try:
            trial = twice(drawn(0), drawn(1))
        except OutOfReach:
            raise
        except Exception:
            trial = twice(values := recorder.with_values(operands), values)
    _trials[key] = trial
    if len(_trials) > MOST_KNOWN:
        _trials.popitem(last=False)
    return attempt(recorder.with_values(operands)) if trial.depends_on_values else trial


def _record(recorder: Recorder, kind: Any, args: Any, kwargs: Any) -> Any:
    recording = recorder.recording
    op, given = Applied.of(kind, args, kwargs)
    operands = [recorder.writing.stand_in(x) if isinstance(x, torch.Tensor) else x for x in given]
    try:
        trial = _trial_of(recorder, op, operands)
    except OutOfReach as error:
        raise recorder.autograd.refusal(f"{op.__name__}, which {error}") from None
    if any(not recorder.is_deferred(operands[i]) or recorder.writing.is_on_held(operands[i]) for i in trial.changed):
        raise recorder.autograd.refusal(f"{op.__name__}, which writes to a parameter, a buffer or the batch")
    inputs = [x.detach() if i in trial.gets_none else x for i, x in enumerate(operands)]
    metas = [y for y in tensors_in(trial.returned) if y.is_meta]
    outcome = Outcome(metas, ((False, False),) * len(metas))
    with torch._C.DisableTorchFunction():
        outputs = recording.apply(dataclasses.replace(op, stashes=trial.stashes), tuple(inputs), {}, outcome)
    outputs = [y if has_gradient else y.detach() for y, has_gradient in zip(outputs, trial.has_gradient, strict=True)]
    for place, number in trial.written.items():
        if number is not None:
            outputs[number] = given[place].copy_(outputs[number])
        else:
            with torch._C.DisableTorchFunction():
                recording.apply(aten.zero_.default, (operands[place],), {})
            recording.node.problem = f"a use of a tensor after {op.__name__} has written to it"
    made = iter(outputs)
    if not isinstance(trial.returned, tuple):
        return next(made, trial.returned)
    return tuple(next(made) if isinstance(y, torch.Tensor) else y for y in trial.returned)


def _replace(kind: type, **functions: Any) -> Callable[[], None]:
    """Returns what puts the class's own back."""
    own = {name: vars(kind).get(name) for name in functions}
    ours = {name: staticmethod(function) for name, function in functions.items()}

    def restore() -> None:
        for name in (name for name in own if vars(kind).get(name) is ours[name]):
            delattr(kind, name) if own[name] is None else setattr(kind, name, own[name])

    for name, function in ours.items():
        setattr(kind, name, function)
    return restore


def _before_forward(context: Any) -> None:
    """`apply` makes a context, and then looks up the class's `forward`. So this sees every use of a Function, even
    through an `apply` that was put aside before we were imported."""
    recorder, kind = this_thread.recorder, getattr(context, "_forward_cls", None)
    if recorder is None or kind in (None, CheckpointFunction, BackwardHookFunction):
        return
    if torch._C._are_functorch_transforms_active() or not torch._C._is_fwd_grad_enabled():
        return
    forward, setup, records_gradient = kind.forward, kind.setup_context, torch.is_grad_enabled()

    def stand_in(*given: Any, **kwargs: Any) -> Any:
        restore()
        # Otherwise PyTorch has seen the class's `setup_context` already, and calls that next.
        has_context = bool(given) and given[0] is context
        args = given[has_context:]
        if this_thread.recorder is recorder and any(
            recorder.is_deferred(x) or recorder.writing.is_target(x) for x in tensors_in((args, kwargs))
        ):
            with torch.autograd.forward_ad._set_fwd_grad_enabled(True), torch.set_grad_enabled(records_gradient):
                returned = _record(recorder, kind, args, kwargs)
            context.mark_non_differentiable(*tensors_in(returned))
            if not has_context:
                undo: Callable[[], None] = _replace(kind, setup_context=lambda *_: undo())
            return returned
        if setup == PLAIN_SETUP or not has_context:
            return forward(*given, **kwargs)
        returned = forward(*args, **kwargs)
        setup(context, (*args, *kwargs.values()), returned)
        return returned

    restore = _replace(kind, forward=stand_in, setup_context=PLAIN_SETUP)


BackwardCFunction.__init__ = _before_forward
