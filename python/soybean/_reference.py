"""PyTorch's own step from a trainer's latest values, made on copies of them."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from soybean._batch import Batch
from soybean._catalogue import Entry
from soybean._copies import Copies
from soybean._live import OUTLINES, plainly
from soybean._optimizer import STATE_KEYS, kind_of
from soybean._quantised import as_plain_layers
from soybean._record.carried import Carried
from soybean._record.deferred import mapped, tensors_in
from soybean._record.effects import Writes
from soybean._record.reals import statistics_of, written_by
from soybean._record.widening import buffers_widened, call_mixed, without_narrow_types
from soybean._run import Loss, split_result, uncompiled
from soybean._stored import Weight, widened
from soybean._trainer import Trainer

# Where each takes its probability.
DROPOUTS = {
    **dict.fromkeys((functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d), (1, "p")),
    **dict.fromkeys((functional.alpha_dropout, functional.feature_alpha_dropout, torch.dropout), (1, "p")),
    functional.scaled_dot_product_attention: (4, "dropout_p"),
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), (5, "dropout")),
    functional.multi_head_attention_forward: (10, "dropout_p"),
}


class _WithoutDropout(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in DROPOUTS:
            place, name = DROPOUTS[function]
            # A packed sequence comes with its sizes.
            place += name == "dropout" and isinstance(args[4], bool)
            if place < len(args):
                args = (*args[:place], 0.0, *args[place + 1 :])
            else:
                kwargs = kwargs | {name: 0.0}
        return function(*args, **kwargs)


def without_dropout(loss: Loss) -> Loss:
    def call(*given: Any) -> Any:
        with _WithoutDropout():
            return loss(*given)

    return call


def _rounded(x: torch.Tensor, bits: int, draw: random.Random) -> torch.Tensor:
    """To so many significant bits, on a grid that is drawn anew. Equal elements stay equal, as the rows of a mask
    must."""
    scale = draw.uniform(0.5, 1)
    fraction, exponent = torch.frexp(x * scale)
    rounded = torch.ldexp((fraction * 2**bits).round() / 2**bits, exponent) / scale
    return torch.where(rounded.isfinite(), rounded, x)


class _Rounding(torch.autograd.Function):  # type: ignore[misc]
    """Rounds a value, and its gradient."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, bits: int, draw: random.Random) -> torch.Tensor:
        context.settings = bits, draw
        return _rounded(x, bits, draw)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        with torch._C.DisableTorchFunction():
            return _rounded(gradient, *context.settings), None, None


class _AsTheEngine(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Gives every call copies of the held tensors, however the loss has reached them, and a batch norm one micro-batch
    at a time. It sees 16-bit types as a recording does. With `bits`, it rounds what is computed from the copies."""

    def __init__(self, trainer: Trainer, copies: Copies, samples: int, bits: int | None, draw: random.Random) -> None:
        super().__init__()
        self.writes = Writes()
        self._catalogue = trainer.catalogue
        self._copies = copies
        self._samples = samples
        self._parts = min(trainer.options.microbatches, samples)
        self._bits = bits
        self._draw = draw
        # What a recording would defer.
        self._derived = WeakIdKeyDictionary()

    def _entry_of(self, x: torch.Tensor) -> Entry | None:
        entry = self._catalogue.entries.get(id(x))
        return None if entry is None or entry.is_packed else entry

    def _copy_of(self, x: torch.Tensor) -> torch.Tensor:
        if (entry := self._entry_of(x)) is not None:
            return self.copy_of(entry)
        # Another model's parameter must get no gradient.
        return x.detach() if isinstance(x, torch.nn.Parameter) and x.requires_grad else x

    def copy_of(self, entry: Entry) -> torch.Tensor:
        copy = self._copies[entry.name]
        self._derived[copy] = True
        return copy

    def _call(self, function: Any, args: Any, kwargs: Any, is_derived: bool) -> Any:
        written = written_by(function, args, kwargs) + statistics_of(function, args, kwargs)
        for x in written:
            if not self._copies.keep_if_own(x) and not x.requires_grad:
                self.writes.expect(x)
        if self._catalogue.widens and is_derived:
            function = torch.Tensor.float if function in (torch.Tensor.half, torch.Tensor.bfloat16) else function
            args, kwargs = mapped(lambda x: x if any(x is y for y in written) else widened(x), (args, kwargs))
            args, kwargs = without_narrow_types((args, kwargs))
        if function is functional.batch_norm and self._parts > 1 and len(args[0]) % self._samples == 0:
            parts = args[0].unflatten(0, (self._samples, -1)).tensor_split(self._parts)
            return torch.cat([function(part.flatten(0, 1), *args[1:], **kwargs) for part in parts])
        return call_mixed(function, args, kwargs, written)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        entry = self._entry_of(args[0]) if args else None
        if function in OUTLINES and (entry is None or not self._copies.is_kept(entry.name)):
            answer = function(*args, **(kwargs or {}))
            return without_narrow_types(answer) if entry is not None else answer
        args, kwargs = mapped(self._copy_of, (args, kwargs or {}))
        operands = tensors_in((args, kwargs))
        is_derived = any(x in self._derived for x in operands)
        result = self._call(function, args, kwargs, is_derived)
        if (
            self._bits is not None
            and isinstance(result, torch.Tensor)
            and result.dtype == torch.float32
            and result.ndim
        ):
            is_new = not any(torch._C._is_alias_of(x, result) for x in operands)
            result = _Rounding.apply(result, self._bits, self._draw) if is_new and is_derived else result
        for x in tensors_in(result) if is_derived else ():
            self._derived[x] = True
        return result


@contextlib.contextmanager
def _in_full_precision() -> Iterator[None]:
    backends = (
        torch.backends.cuda.matmul,
        torch.backends.cudnn.conv,
        torch.backends.mkldnn.matmul,
        torch.backends.mkldnn.conv,
    )
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


@dataclass(frozen=True)
class ReferenceStep:
    loss: float
    # These are on the host. A parameter that gets no gradient is not among them.
    gradients: Mapping[str, torch.Tensor]
    statistics: Mapping[str, torch.Tensor]
    # Unless they were rounded: the parameters that get a gradient, after anything that the loss itself writes to them.
    weights: Mapping[str, torch.Tensor]


class Reference:
    def __init__(self, trainer: Trainer, loss: Loss, batch: Batch, checked: Collection[str]) -> None:
        """Only the `checked` parameters get gradients."""
        self._trainer = trainer
        self._loss = loss
        self._batch = batch
        self._checked = checked
        state, entries = trainer.state, trainer.catalogue.entries.values()
        states = [f"{name}.{key}" for name in checked for key in STATE_KEYS if f"{name}.{key}" in state.held]
        with state.turn(), plainly():
            names = [*(entry.name for entry in entries), *states]
            self._latest = state.weights(name for name in names if state.held[name].values() is not None)
            self._statistics = [entry.name for entry in entries if entry.is_statistic]
            #: The running statistics.
            self.before = {name: self._latest[name].as_seen().cpu() for name in self._statistics}

    def _copy(self, name: str, bits: int | None, seed: int) -> torch.Tensor:
        with plainly():
            x = self._latest[name].as_seen()
            if bits is not None and name not in self.before:
                return _rounded(x, bits, random.Random(f"{seed} {name}"))
            return x.clone() if torch._C._is_alias_of(x, self._latest[name].values) else x

    def step(self, bits: int | None, seed: int) -> ReferenceStep:
        """Up to the gradients. With `bits`, weights, values and gradients are rounded to so many, in a way that `seed`
        draws."""
        trainer = self._trainer
        copies = Copies(lambda name: self._copy(name, bits, seed))
        with plainly():
            named = {name: copies.keep(name) for name in (*self._checked, *self._statistics)}
            for name in self._checked:
                named[name].requires_grad_(trainer.state.held[name].values().requires_grad)
            batch = self._batch.copied().with_tensors(
                x.detach().clone().requires_grad_(x.requires_grad) for x in self._batch.tensors
            )
        mode = _AsTheEngine(trainer, copies, batch.samples, bits, random.Random(seed))

        def matrix_of(packed: torch.Tensor) -> torch.Tensor:
            return mode.copy_of(trainer.catalogue.entries[id(packed)])

        carried = Carried(self._loss, trainer.model)
        with plainly():
            for own, key in trainer.catalogue.narrow_buffers:
                mode.writes.expect(own[key])
        try:
            with (
                buffers_widened(trainer.catalogue.narrow_buffers),
                uncompiled(),
                _in_full_precision(),
                torch.inference_mode(False),
                torch.enable_grad(),
                as_plain_layers(trainer.catalogue.packed, matrix_of),
                copies.saved_by_name(),
                mode,
                _WithoutDropout(),
            ):
                loss = split_result(self._loss(trainer.model, *batch.arguments))[0].sum()
                # Unlike `backward`, this leaves the modes on, for a checkpoint's second run.
                torch.autograd.graph._engine_run_backward(
                    (loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True
                )
        finally:
            with plainly():
                carried.undo()
                mode.writes.undo()
        with plainly():
            gradients = {name: named[name].grad.cpu() for name in self._checked if named[name].grad is not None}
            statistics = {name: named[name].cpu() for name in self._statistics}
            weights = {name: named[name].detach().cpu() for name in gradients if bits is None}
            return ReferenceStep(float(loss), gradients, statistics, weights)

    def updates(
        self, gradients: Mapping[str, Any], norm: float | None, weights: Mapping[str, torch.Tensor]
    ) -> Iterator[tuple[str, str, torch.Tensor, torch.Tensor]]:
        """What the optimizer makes of some gradients, of which all have that `norm`: for each parameter, itself and its
        states by name, before and after."""
        updates, limit = self._trainer.updates, self._trainer.options.clip_norm
        plain = {"foreach": False, "fused": None, "capturable": False}
        for name, gradient in gradients.items():
            twin = (weights[name] if name in weights else self._latest[name].as_seen()).to("cpu", copy=True)
            twin.grad = torch.tensor(gradient, device="cpu").view(twin.shape)
            if norm is not None:
                torch.nn.utils.clip_grads_with_norm_([twin], limit, torch.tensor(norm, device="cpu"))
            place = updates.places[name]
            optimizer = kind_of(updates.optimizer)([updates.group_of(place) | plain | {"params": [twin]}])
            before = {name: twin.clone()}
            for key, x in updates.optimizer.state.get(updates.parameters[place], {}).items():
                if isinstance(x, torch.Tensor):
                    before[f"{name}.{key}"] = self._latest.get(f"{name}.{key}", Weight(x)).as_seen().cpu()
                    optimizer.state[twin][key] = before[f"{name}.{key}"].clone()
            optimizer.step()
            yield name, name, before[name], twin
            for key in updates.states_at(place):
                after = optimizer.state[twin][key]
                yield name, f"{name}.{key}", before.get(f"{name}.{key}", torch.zeros_like(after)), after
