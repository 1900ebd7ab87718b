"""Holds one of the engine's steps against PyTorch's own."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from soybean._batch import Batch
from soybean._engine import Options
from soybean._optimizer import give_state, kind_of
from soybean._state import State
from soybean._trace.host import seeded
from soybean._tracer import Tracer

TOLERANCE = 1e-3
# A gradient that is only rounding, as that of a bias before a batch norm is, counts against all of its kind together.
FLOOR = 1e-3
# A deep network magnifies rounding, and a ReLU whose input is zero but for rounding may go either way. To see how much
# that counts, PyTorch's step is run twice more, from weights that are moved one way and the other by at least this
# share.
LEAST_DISTURBANCE = 2**-17
MARGIN = 4
# However much that is, a missing or a doubled gradient never passes.
MOST_TOLERANCE = 0.5

# Where each takes its probability.
DROPOUTS = {
    **dict.fromkeys((functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d), (1, "p")),
    **dict.fromkeys((functional.alpha_dropout, functional.feature_alpha_dropout, torch.dropout), (1, "p")),
    functional.scaled_dot_product_attention: (4, "dropout_p"),
    functional.multi_head_attention_forward: (10, "dropout_p"),
}

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Verification:
    loss: float
    reference_loss: float
    #: For the loss, and for the change to each weight, statistic and optimizer state: its distance from PyTorch's,
    #: as a share of that one's size. The worst comes first.
    errors: dict[str, float]
    tolerance: float

    @property
    def error(self) -> float:
        return next(iter(self.errors.values()))

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return (
            f"The step {'agrees with' if self.passed else 'differs from'} PyTorch's: "
            f"the loss is {self.loss:.6g} against {self.reference_loss:.6g}, and the worst error is {self.error:.2g}, "
            f"in {next(iter(self.errors))}, where {self.tolerance:.2g} is allowed."
        )


class _AsTheEngine(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Turns dropout off, and gives a batch norm one micro-batch at a time."""

    def __init__(self, samples: int, microbatches: int) -> None:
        super().__init__()
        self._samples = samples
        self._parts = min(microbatches, samples)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.batch_norm and self._parts > 1 and len(args[0]) % self._samples == 0:
            parts = args[0].unflatten(0, (self._samples, -1)).tensor_split(self._parts)
            return torch.cat([function(part.flatten(0, 1), *args[1:], **kwargs) for part in parts])
        if function in DROPOUTS:
            place, name = DROPOUTS[function]
            if place < len(args):
                args = (*args[:place], 0.0, *args[place + 1 :])
            else:
                kwargs = kwargs | {name: 0.0}
        return function(*args, **kwargs)


def _norm(x: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(x, dtype=torch.float64))


class Reference:
    """PyTorch's eager step from the latest values, of which no engine may have newer ones."""

    def __init__(self, tracer: Tracer, state: State, batch: Batch, options: Options, seed: int, in_tf32: bool) -> None:
        self._tracer = tracer
        self._state = state
        self._batch = batch
        self._options = options
        self._seed = seed
        self._rounding = 2**-8 if options.precision == "bf16" else 2**-11 if in_tf32 else LEAST_DISTURBANCE

    def _before(self, key: str) -> torch.Tensor:
        known = self._state.latest(key)
        return self._state.blank(key).zero_() if known is None else known.detach().cpu()

    @contextlib.contextmanager
    def _with_values(self, values: Tensors) -> Iterator[None]:
        """The loss function may reach the model's tensors by any way, so they themselves get the values for a while."""
        own = {name: x.data for name, x in self._state.tensors.items()}
        try:
            for name, x in self._state.tensors.items():
                x.data = values[name]
            yield
        finally:
            for name, x in self._state.tensors.items():
                x.data = own[name]
            self._state.restamp()

    def _loss(self) -> torch.Tensor:
        model, batch = self._tracer.model, self._batch
        tensors = [x.detach().to(self._tracer.device, copy=True) for x in batch.tensors]
        with seeded(self._tracer.device, self._seed), _AsTheEngine(batch.samples, self._options.microbatches):
            return self._tracer.loss(model, *batch.arguments(tensors)).sum()

    def _step(self, disturbance: float) -> tuple[float, Tensors]:
        """The loss, and by how much each tensor changes."""
        state, updates = self._state, self._state.updates
        values = {name: self._before(name).to(x.device, copy=True) for name, x in state.tensors.items()}
        if disturbance:
            with seeded(self._tracer.device, 0):
                for name in updates.places:
                    values[name] += values[name] * torch.randn_like(values[name]) * disturbance
        starts = {name: x.clone() for name, x in values.items()}
        with self._with_values(values), torch.enable_grad():
            loss = self._loss()
            gradients = torch.autograd.grad(loss, [state.tensors[name] for name in updates.places], allow_unused=True)
        for name, gradient in zip(updates.places, gradients, strict=True):
            values[name].grad = gradient
        if self._options.clip_norm:
            torch.nn.utils.clip_grad_norm_([values[name] for name in updates.places], self._options.clip_norm)

        twins = {id(x): values[name] for name, x in state.tensors.items()}
        plain = {"foreach": False, "fused": None, "capturable": False}
        groups = [
            group | plain | {"params": [twins[id(p)] for p in group["params"]]}
            for group in updates.optimizer.param_groups
        ]
        twin = kind_of(updates.optimizer)(groups)
        for name, place in updates.places.items():
            for key in updates.states if updates.counts[place] else ():
                give_state(twin, values[name], (key,), updates.counts[place])[key].copy_(self._before(f"{name}.{key}"))
        twin.step()
        changes = {name: (x - starts[name]).cpu() for name, x in values.items() if x.is_floating_point()}
        for name in updates.places:
            for key, x in twin.state.get(values[name], {}).items():
                if key in updates.states and x is not None:
                    changes[f"{name}.{key}"] = x.cpu() - self._before(f"{name}.{key}")
        return float(loss.detach()), changes

    def _errors(self, tested: tuple[float, Tensors], reference: tuple[float, Tensors]) -> dict[str, float]:
        (loss, ours), (reference_loss, theirs) = tested, reference
        updates = self._state.updates

        def kind(key: str) -> str:
            return "weights" if key in updates.places else "" if key in self._state.tensors else key.rpartition(".")[2]

        sizes = {key: _norm(x) for key, x in theirs.items()}
        totals = {
            each: math.hypot(*(sizes[key] for key in sizes if kind(key) == each)) for each in set(map(kind, sizes))
        }
        errors = {"the loss": abs(loss - reference_loss) / max(abs(reference_loss), FLOOR)}
        for key, expected in theirs.items():
            difference = ours[key] - expected if key in ours else expected
            if (first := f"{key}.exp_avg") in ours and first in theirs:
                # Adam blows a gradient that is only rounding up to a whole step. The moments are checked by themselves.
                moment = theirs[first] + self._before(first)
                difference = difference * ((ours[first] - theirs[first]).abs() <= TOLERANCE / 4 * moment.abs())
            # A change is known only to the last bit of what it is added to.
            distance = _norm(difference) - 2**-23 * _norm(self._before(key))
            errors[key] = 0 if distance <= 0 else distance / (sizes[key] + FLOOR * totals[kind(key)] or 1e-30)
        errors = {key: math.inf if math.isnan(error) else error for key, error in errors.items()}
        return dict(sorted(errors.items(), key=lambda item: -item[1]))

    def compare(self, loss: float, after: Tensors) -> Verification:
        with torch.inference_mode(False), torch.no_grad():
            reference = self._step(0)
            errors = self._errors((loss, {key: x - self._before(key) for key, x in after.items()}), reference)
            tolerance = TOLERANCE
            for disturbance in (self._rounding, -self._rounding):
                if tolerance < max(errors.values()) < math.inf:
                    tolerance = max(tolerance, MARGIN * max(self._errors(self._step(disturbance), reference).values()))
        return Verification(loss, reference[0], errors, min(tolerance, MOST_TOLERANCE))
