"""Has PyTorch turn a call of Python's into ATen calls, and sorts those into real and recorded ones."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import torch

from soybean._foreign.samples import RECURRENT
from soybean._foreign.watch import drawn_like
from soybean._live import plainly
from soybean._record import stack
from soybean._record.decomposing import decomposition_of
from soybean._record.deferred import mapped, tensors_in
from soybean._record.shapes import NeedsValues, Outcome, without_elements
from soybean._record.tree import Variable
from soybean._record.widening import without_narrow_types
from soybean._trace.calls import DROPOUTS, also_written, argument_names, name_of, on_copies, writes_first

if TYPE_CHECKING:
    from soybean._record.recorder import Recorder

aten = torch.ops.aten

# Ops that read only the shape, the type and the device of their first operand, or of their second.
LIKE_FIRST = re.compile(r"new_\w+|\w+_like")
LIKE_SECOND = {"type_as", "view_as", "reshape_as", "expand_as"}
# They draw every element anew, so the draw itself is real.
DRAWS_IN_PLACE = {
    "bernoulli_",
    "normal_",
    "uniform_",
    "random_",
    "exponential_",
    "cauchy_",
    "log_normal_",
    "geometric_",
}
# No gradient passes through these, whatever their operands require.
PURE_DRAWS = {"bernoulli", "multinomial", "normal", "poisson", "binomial"}
# Their results' shapes depend on their whole numbers alone, or on any of their values.
SHAPED_BY_INDICES = {"repeat_interleave", "ctc_loss", "_ctc_loss", "_pack_padded_sequence", "_pad_packed_sequence"}
SHAPED_BY_INDICES |= {"segment_reduce", "lstm", "gru", "rnn_tanh", "rnn_relu", "one_hot"}
SHAPED_BY_VALUES = {"where", "nonzero_numpy", "argwhere", "unique_dim_consecutive", "linalg_lstsq", "combinations"}
# Views whose places are given as a tensor: the same op for Python's numbers, and where those stand.
BY_NUMBERS = {
    aten.narrow.Tensor: (aten.narrow.default, 2),
    aten.tensor_split.tensor_indices_or_sections: (aten.tensor_split.sections, 1),
}
MASKS = (torch.bool, torch.uint8)


def _blank(x: Variable) -> torch.Tensor:
    return torch.empty_strided(x.meta.shape, x.meta.stride(), dtype=x.meta.dtype, device=x.device)


class Dispatch:
    """A dispatch mode. Below autograd, an op such as `linear` arrives whole, and not as the ops that it is made of."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._recording = recorder.recording
        # Whether the call so far has depended on no values, and done nothing but record.
        self._is_pure = True

    def expand(self, function: Any, args: Any, kwargs: Any) -> tuple[Any, bool]:
        """The result, and whether the call was pure."""
        outer, self._is_pure = self._is_pure, True
        with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
            torch._C._push_on_torch_dispatch_stack(self)
            try:
                result = function(*args, **kwargs)
            finally:
                torch._C._pop_torch_dispatch_stack(None)
        is_pure, self._is_pure = self._is_pure, outer and self._is_pure
        return result, is_pure

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return self._call(op, args, kwargs or {})

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        self._is_pure = False
        return self._recorder.run(op, args, kwargs, tensors_in((args, kwargs)))

    def _call(self, op: Any, args: Any, kwargs: Any) -> Any:
        recorder, recording, name = self._recorder, self._recording, name_of(op)
        target = args[0] if args else None
        if recorder.writing.targets:
            args, kwargs = mapped(recorder.writing.stand_in, (args, kwargs))
        if not any(map(recorder.is_deferred, tensors_in((args, kwargs)))):
            return self._run(op, args, kwargs)
        if recording.catalogue.widens and op is not aten.view.dtype:
            args, kwargs = without_narrow_types((args, kwargs))
        if LIKE_FIRST.fullmatch(name) and recorder.is_deferred(args[0]):
            return self._call(op, (_blank(recording.variable_of(args[0])), *args[1:]), kwargs)
        if name in LIKE_SECOND:
            return self._call(*self._without_second(name, args[0], args[1]), {})
        # Every gradient is dense.
        flags = [spec in ("sparse", "sparse_grad") for spec in argument_names(op)]
        if any(flags):
            args = tuple(False if is_flag else x for x, is_flag in zip(args, flags, strict=False))
            kwargs = {key: x for key, x in kwargs.items() if key != "sparse_grad"}
        if op in BY_NUMBERS:
            plain, place = BY_NUMBERS[op]
            numbers = recorder.with_values(args[place]).tolist()
            self._is_pure = False
            plain = aten.tensor_split.indices if isinstance(numbers, list) else plain
            return self._call(plain, (*args[:place], numbers, *args[place + 1 :]), kwargs)
        if name == "broadcast_tensors":
            # Whole numbers among them then stay PyTorch's.
            shape = list(torch.broadcast_shapes(*(x.shape for x in args[0])))
            return [self._call(aten.expand.default, (x, shape), {}) for x in args[0]]
        if (parts := decomposition_of(op, args, kwargs)) is not None:
            return self.expand(parts, args, kwargs)[0]
        if name in DRAWS_IN_PLACE and len(tensors_in((args, kwargs))) == 1:
            drawn = self._run(op, (_blank(recording.variable_of(args[0])), *args[1:]), kwargs)
            return self._call(aten.copy_.default, (target, drawn), {})
        if any(spec.is_out for spec in op._schema.arguments) or (writes_first(op) and isinstance(target, list)):
            recording.problems.add(f"{name} with an out= that it must resize, or in place on a list", recording.line())
            raise recording.problems.error()
        if name == "batch_norm" and args[5]:
            args = self._with_statistics(args)
        if written := also_written(op, args, kwargs):
            args, kwargs = self._after_writes(op, args, kwargs, written)
        if writes_first(op):
            if not recorder.is_deferred(args[0]):
                args = (recorder.writing.defer(args[0]), *args[1:])
                self._is_pure = False
            if recorder.writing.is_on_held(args[0]) or torch.Tag.inplace_view in op.tags:
                recording.problems.add(f"{name}, which changes a parameter or a tensor's shape", recording.line())
                raise recording.problems.error()
        given = len(recording.given) - len(recording.numbers)
        # A draw is made once, by PyTorch, however often its result is asked for.
        is_draw = torch.Tag.nondeterministic_seeded in op.tags and name.removesuffix("_") not in DROPOUTS
        if is_draw and name not in RECURRENT and (name in PURE_DRAWS or not self._has_gradient((args, kwargs))):
            with torch.no_grad():
                drawn = self._run(op, *on_copies(op, *recorder.with_values((args, kwargs))))
                return self._call(aten.copy_.default, (target, drawn), {}) if writes_first(op) else drawn
        try:
            result = recording.apply(op, args, kwargs)
        except NeedsValues:
            self._is_pure = False
            result = self._with_values(op, name, args, kwargs)
        self._is_pure = self._is_pure and given == len(recording.given) - len(recording.numbers)
        return target if result is args[0] else result

    def _without_second(self, name: str, x: torch.Tensor, other: torch.Tensor) -> tuple[Any, tuple[Any, ...]]:
        if name == "type_as":
            variable = self._recording.variable_of(other) if self._recorder.is_deferred(other) else None
            device, dtype = (other.device, other.dtype) if variable is None else (variable.device, variable.meta.dtype)
            is_same = dtype == x.dtype and device == x.device
            return (aten.alias.default, (x,)) if is_same else (aten.to.device, (x, device, dtype))
        return getattr(aten, name.removesuffix("_as")).default, (x, list(other.shape))

    def _with_statistics(self, args: Any) -> Any:
        """A batch norm in training moves its statistics, and does so again for each checkpoint around it."""
        for x in tensors_in(args[3:5]):
            if not self._recorder.is_deferred(x):
                self._recording.catalogue.adopt(x)
                self._is_pure = False
        again = stack.checkpoints_around(self._recording.outermost) if torch.is_grad_enabled() else 0
        if not again or args[3] is None:
            return args
        self._is_pure = False
        module = stack.running_module(self._recording.outermost)
        if getattr(module, "running_mean", None) is args[3] and module.num_batches_tracked is not None:
            self._run(aten.add_.Scalar, (module.num_batches_tracked, again), {})
        return (*args[:6], 1 - (1 - args[6]) ** (1 + again), *args[7:])

    def _after_writes(self, op: Any, args: Any, kwargs: Any, written: list[torch.Tensor]) -> tuple[Any, Any]:
        """PyTorch makes them now, which costs a forward pass. The call is then recorded with the values from before."""
        recorder = self._recorder
        if any(map(recorder.is_deferred, written)):
            raise recorder.autograd.refusal(f"{name_of(op)}, which changes a parameter or an output besides its result")
        earlier = {id(x): self._run(aten.clone.default, (x,), {}) for x in written}
        values, named = recorder.with_values((args, kwargs))
        for x in written:
            recorder.writing.expect(x)
        with torch.no_grad(), torch.random.fork_rng([]):
            self._run(op, (values[0].clone(), *values[1:]), named)
        args, kwargs = mapped(lambda x: earlier.get(id(x), x), (args, kwargs))
        return args, kwargs

    def _has_gradient(self, arguments: Any) -> bool:
        variables = map(self._recording.variable_of, filter(self._recorder.is_deferred, tensors_in(arguments)))
        return torch.is_grad_enabled() and any(map(self._recording.requires_grad, variables))

    def _with_values(self, op: Any, name: str, args: Any, kwargs: Any) -> Any:
        """For a call that has no shape without values. It may cost a forward pass."""
        recorder, recording = self._recorder, self._recording
        if name == "masked_select":
            shape = list(torch.broadcast_shapes(args[0].shape, args[1].shape)) or [1]
            x, mask = (self._call(aten.expand.default, (each, shape), {}) for each in args)
            return self._call(aten.index.Tensor, (x, [mask]), {})
        if name == "index" and any(index is not None and index.dtype in MASKS for index in args[1]):
            indices: list[Any] = []
            for index in recorder.with_values(args[1], lambda x: x.dtype in MASKS):
                is_mask = index is not None and index.dtype in MASKS
                indices += self._run(aten.nonzero_numpy.default, (index,), {}) if is_mask else [index]
            return self._call(op, (args[0], indices), kwargs)
        if name == "index_put_" or name == "index_put":
            args = (args[0], recorder.with_values(args[1], lambda x: x.dtype in MASKS), *args[2:])

        tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
        # Other libraries' ops seldom have tags.
        is_open = (op.namespace != "aten" or not tags.isdisjoint(op.tags)) and name not in SHAPED_BY_INDICES
        is_open = is_open or name in SHAPED_BY_VALUES or not any("Tensor" in str(x.type) for x in op._schema.returns)
        trial = None if is_open else self._trial(op, args, kwargs)
        if trial is None:
            trial = self._run(op, *on_copies(op, *recorder.with_values((args, kwargs))))
            is_inexact = any(x.is_floating_point() or x.is_complex() for x in tensors_in(trial))
            if not writes_first(op) and not (is_inexact and self._has_gradient((args, kwargs))):
                return trial
        parts = tensors_in(trial)
        if op.is_view or any(x.layout != torch.strided or x.is_nested or x.is_quantized for x in parts):
            recording.problems.add(
                f"{name}, which gives a sparse, nested or quantised tensor, or an odd view", recording.line()
            )
            raise recording.problems.error()
        outcome = Outcome(mapped(without_elements, trial), ((writes_first(op), writes_first(op)),) * len(parts))
        return recording.apply(op, args, kwargs, outcome)

    def _trial(self, op: Any, args: Any, kwargs: Any) -> Any:
        """The result on random values in place of the model's real numbers; None if PyTorch refuses those."""
        recorder, generator = self._recorder, torch.Generator().manual_seed(0)
        if name_of(op) in SHAPED_BY_INDICES:
            args, kwargs = recorder.with_values((args, kwargs), lambda x: not (x.is_floating_point() or x.is_complex()))

        def drawn(x: torch.Tensor) -> torch.Tensor:
            if not recorder.is_deferred(x):
                return x
            variable = self._recording.variable_of(x)
            return drawn_like(variable.meta, variable.device, generator)

        args, kwargs = on_copies(op, *mapped(drawn, (args, kwargs)))
        try:
            with plainly(), torch.random.fork_rng([]):
                return op(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError):
            # A view looks at no values, so the error is the script's own.
            if op.is_view:
                raise
            return None
