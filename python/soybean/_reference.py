"""PyTorch's own step from a trainer's latest values, made on copies of them."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from soybean._batch import Batch
from soybean._live import OUTLINES, plainly
from soybean._optimizer import kind_of
from soybean._record.carried import Carried
from soybean._record.deferred import mapped, tensors_in
from soybean._record.effects import Writes
from soybean._record.reals import statistics_of, written_by
from soybean._run import Loss, split_result, uncompiled
from soybean._trainer import Trainer

# Where each takes its probability.
DROPOUTS = {
    **dict.fromkeys((functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d), (1, "p")),
    **dict.fromkeys((functional.alpha_dropout, functional.feature_alpha_dropout, torch.dropout), (1, "p")),
    functional.scaled_dot_product_attention: (4, "dropout_p"),
    functional.multi_head_attention_forward: (10, "dropout_p"),
}


class _WithoutDropout(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in DROPOUTS:
            place, name = DROPOUTS[function]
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
    at a time. With `bits`, it rounds what is computed from them."""

    def __init__(
        self, copies: dict[int, torch.Tensor], samples: int, microbatches: int, bits: int | None, draw: random.Random
    ) -> None:
        super().__init__()
        self.writes = Writes()
        self._copies = copies
        self._samples = samples
        self._parts = min(microbatches, samples)
        self._bits = bits
        self._draw = draw
        self._own = set(map(id, copies.values()))
        self._own_memory = {x.untyped_storage().data_ptr() for x in copies.values()}

    def _copy_of(self, x: torch.Tensor) -> torch.Tensor:
        if id(x) in self._copies:
            return self._copies[id(x)]
        # Another model's parameter must get no gradient.
        return x.detach() if isinstance(x, torch.nn.Parameter) else x

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in OUTLINES and args and id(args[0]) not in self._copies:
            return function(*args, **(kwargs or {}))
        args, kwargs = mapped(self._copy_of, (args, kwargs or {}))
        for x in written_by(function, args, kwargs) + statistics_of(function, args, kwargs):
            if not x.requires_grad and x.untyped_storage().data_ptr() not in self._own_memory:
                self.writes.expect(x)
        if function is functional.batch_norm and self._parts > 1 and len(args[0]) % self._samples == 0:
            parts = args[0].unflatten(0, (self._samples, -1)).tensor_split(self._parts)
            result = torch.cat([function(part.flatten(0, 1), *args[1:], **kwargs) for part in parts])
        else:
            result = function(*args, **kwargs)
        if (
            self._bits is None
            or not isinstance(result, torch.Tensor)
            or result.dtype != torch.float32
            or not result.ndim
        ):
            return result
        operands = tensors_in((args, kwargs))
        is_new = not any(torch._C._is_alias_of(x, result) for x in operands)
        is_engines = result.requires_grad or any(id(x) in self._own for x in operands)
        return _Rounding.apply(result, self._bits, self._draw) if is_new and is_engines else result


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
    def __init__(self, trainer: Trainer, loss: Loss, batch: Batch) -> None:
        self._trainer = trainer
        self._loss = loss
        self._batch = batch
        state = trainer.state
        with state.turn(), plainly():
            self._latest = state.tensors(name for name, held in state.held.items() if held.values() is not None)
            self._statistics = [entry.name for entry in trainer.catalogue.entries.values() if entry.is_statistic]
            #: The running statistics.
            self.before = {name: self._latest[name].cpu() for name in self._statistics}

    def step(self, bits: int | None, seed: int) -> ReferenceStep:
        """Up to the gradients. With `bits`, weights, values and gradients are rounded to so many, in a way that `seed`
        draws."""
        trainer, draw = self._trainer, random.Random(seed)
        named, copies = {}, {}
        with plainly():
            for key, entry in trainer.catalogue.entries.items():
                x = self._latest[entry.name]
                copy = x.clone() if bits is None or entry.is_statistic else _rounded(x, bits, draw)
                named[entry.name] = copies[key] = copy.requires_grad_(entry.held.values().requires_grad)
            batch = self._batch.copied().with_tensors(
                x.detach().clone().requires_grad_(x.requires_grad) for x in self._batch.tensors
            )
        mode = _AsTheEngine(copies, batch.samples, trainer.options.microbatches, bits, draw)
        carried = Carried(self._loss, trainer.model)
        try:
            with (
                uncompiled(),
                _in_full_precision(),
                torch.inference_mode(False),
                torch.enable_grad(),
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
            gradients = {
                name: named[name].grad.cpu() for name in trainer.updates.places if named[name].grad is not None
            }
            statistics = {name: named[name].cpu() for name in self._statistics}
            weights = {name: named[name].detach().cpu() for name in gradients if bits is None}
            return ReferenceStep(float(loss), gradients, statistics, weights)

    def updates(
        self, gradients: Mapping[str, Any], weights: Mapping[str, torch.Tensor]
    ) -> Iterator[tuple[str, str, torch.Tensor, torch.Tensor]]:
        """What the optimizer makes of these: for each parameter, itself and its states by name, before and after."""
        updates = self._trainer.updates
        twins = {name: weights.get(name, self._latest[name]).to("cpu", copy=True) for name in gradients}
        for name, twin in twins.items():
            twin.grad = torch.tensor(gradients[name], device="cpu").view(twin.shape)
        if self._trainer.options.clip_norm:
            torch.nn.utils.clip_grad_norm_(twins.values(), self._trainer.options.clip_norm)
        plain = {"foreach": False, "fused": None, "capturable": False}
        for name, twin in twins.items():
            place = updates.places[name]
            optimizer = kind_of(updates.optimizer)([updates.group_of(place) | plain | {"params": [twin]}])
            before = {name: twin.clone()}
            for key, x in updates.optimizer.state.get(updates.parameters[place], {}).items():
                if isinstance(x, torch.Tensor):
                    before[f"{name}.{key}"] = self._latest.get(f"{name}.{key}", x).cpu()
                    optimizer.state[twin][key] = before[f"{name}.{key}"].clone()
            optimizer.step()
            yield name, name, before[name], twin
            for key in updates.states_at(place):
                after = optimizer.state[twin][key]
                yield name, f"{name}.{key}", before.get(f"{name}.{key}", torch.zeros_like(after)), after
