"""Holds one of the engine's steps against PyTorch's own."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from soybean import _native, _ranks
from soybean._batch import Batch
from soybean._live import plainly
from soybean._native import Comparison, Mode
from soybean._record.effects import generators_kept, global_generators
from soybean._reference import Reference, ReferenceStep, without_dropout
from soybean._run import Loss, Run
from soybean._scope import scope_of
from soybean._trainer import Outcome, Trainer

TOLERANCE = 1e-3
GRADIENT = "the gradient of "
# The significant bits of the runs by which rounding is measured. Fast convolutions keep fewer than float32 has.
BITS = {"fp32": 17, "tf32": 10, "bf16": 8}


@dataclass(frozen=True)
class Verification:
    loss: float
    reference_loss: float
    #: "agrees", or "inconclusive" where rounding could hide an error of over 5% in a gradient.
    verdict: str
    #: For the loss, each gradient, and the change to each weight, statistic and optimizer state: its distance from
    #: PyTorch's, less what rounding explains, as a share of that one's size. The worst comes first.
    errors: dict[str, float]
    #: For each of those, how large an error could have gone unseen.
    allowances: dict[str, float]
    tolerance: float = TOLERANCE
    #: What was left out for lack of memory, in words; empty if nothing was.
    left_out: str = ""

    @property
    def error(self) -> float:
        return next(iter(self.errors.values()))

    def __bool__(self) -> bool:
        return self.verdict == "agrees"

    def __str__(self) -> str:
        return f"{self._finding()} {self.left_out}".rstrip()

    def _finding(self) -> str:
        losses = f"the loss is {self.loss:.6g} against {self.reference_loss:.6g}"
        if self.verdict == "inconclusive":
            name, allowance = max(self.allowances.items(), key=lambda item: item[1])
            share = f"an error of {allowance:.0%}" if allowance < 10 else "any error"
            return (
                f"The check is inconclusive: {losses}, but rounding could hide {share} in {name}. It counts for less "
                "in float32, and with a larger batch."
            )
        return (
            f"The step {'agrees with' if self else 'differs from'} PyTorch's: {losses}, and the worst error is "
            f"{self.error:.2g}, in {next(iter(self.errors))}, where {self.tolerance:.2g} is allowed."
        )


def _norm(x: Any) -> float:
    return float(torch.linalg.vector_norm(torch.as_tensor(x), dtype=torch.float64))


def _distance(a: Any, b: Any) -> float:
    if a is None or b is None:
        return math.inf
    return _norm(torch.as_tensor(a).flatten() - torch.as_tensor(b).flatten())


def _most(distances: Sequence[float]) -> float:
    return math.nan if any(map(math.isnan, distances)) else max(distances, default=0)


def _comparisons(
    ours: Outcome,
    reference: Reference,
    exact: ReferenceStep,
    rounded: Sequence[ReferenceStep],
    finest: Sequence[ReferenceStep],
    bits: int,
    is_whole: bool,
) -> list[Comparison]:
    """`rounded` are PyTorch's steps in the engine's precision, and `finest` in nearly float32's. The gradients' norm is
    known only if the check `is_whole`."""
    assert ours.gradients is not None and ours.changed is not None

    def compared(
        name: str, tested: Any, of: Callable[[ReferenceStep], Any], size: float, floor: float | None
    ) -> Comparison:
        moved = _most([_distance(of(other), of(exact)) for other in rounded if of(exact) is not None])
        return Comparison(name, _distance(tested, of(exact)), size, moved, floor)

    found = [compared("the loss", ours.loss, lambda step: step.loss, abs(exact.loss), 1e-6)]
    total = math.hypot(*map(_norm, exact.gradients.values()))
    if ours.grad_norm is not None and is_whole:
        norm_of = lambda step: math.hypot(*map(_norm, step.gradients.values()))  # noqa: E731
        found.append(compared("the gradients' norm", ours.grad_norm, norm_of, total, 0))
    zeros = set()
    for name in {**exact.gradients, **ours.gradients}:
        size = _norm(exact.gradients.get(name, 0.0))
        moves = [_distance(step.gradients.get(name), exact.gradients.get(name)) for step in finest]
        if moves and name in exact.gradients and _native.is_only_rounding(size, _most(moves), total):
            zeros.add(name)
        of = lambda step, name=name: step.gradients.get(name)  # noqa: E731
        floor = total * 2.0 ** -(23 if bits == BITS["fp32"] else bits) if name in zeros else None
        found.append(compared(GRADIENT + name, ours.gradients.get(name), of, size, floor))
    # A change is known only to the last bit of what it is added to.
    for name, values in exact.statistics.items():
        before = reference.before[name]
        of = lambda step, name=name: step.statistics.get(name)  # noqa: E731
        found.append(
            compared(name, ours.changed.get(name, before), of, _distance(values, before), 2**-22 * _norm(before))
        )
    # The updates are held against those that PyTorch makes of our gradients, since Adam magnifies their rounding.
    for parameter, name, before, after in reference.updates(ours.gradients, ours.grad_norm, exact.weights):
        if parameter not in zeros:
            found.append(
                Comparison(
                    name, _distance(ours.changed.get(name), after), _distance(after, before), 0, 2**-22 * _norm(after)
                )
            )
    return found


def verify(trainer: Trainer, loss: Loss, batch: Batch, noise: Callable[[], Any]) -> Verification:
    """`noise` gives the context in which a step's loss runs."""

    def draws() -> Any:
        return generators_kept(global_generators(trainer.device))

    scope = scope_of(trainer, batch)
    batch = scope.batch
    with draws(), noise(), Run(trainer, batch.copied(), Mode.TRAINING, counts=False) as run:
        trainer.follow_optimizer(run.problems)
        value = run.variable_of(run.record(without_dropout(loss)))
        ours = run.train(value, lambda capture, inputs: trainer.run(capture, inputs, scope.parameters))
    assert ours is not None and trainer.state.session is not None
    in_tf32 = trainer.state.session.multiplies_in_tf32
    bits = BITS["bf16" if trainer.options.precision == "bf16" else "tf32" if in_tf32 else "fp32"]
    reference = Reference(trainer, loss, batch, scope.parameters)

    def step(precision: int | None = None, seed: int = 0) -> ReferenceStep:
        with draws(), noise():
            return reference.step(precision, seed)

    def judged(rounded: Sequence[ReferenceStep], finest: Sequence[ReferenceStep]) -> Verification:
        with plainly():
            comparisons = _comparisons(ours, reference, exact, rounded, finest, bits, scope.has_all_parameters)
            verdict, found = _native.judge(comparisons, TOLERANCE)
        # Where rounding alone changes most gradients wholly, a few runs do not show how far it can move anything.
        unseen = [share for name, _, share in found if name.startswith(GRADIENT) and share]
        if unseen and statistics.median(unseen) > 1 and math.isfinite(found[0][1]):
            verdict = "inconclusive"
        errors: Mapping[str, float] = {name: error for name, error, _ in found}
        allowances = {name: unseen for name, _, unseen in found}
        return Verification(ours.loss, exact.loss, verdict, dict(errors), allowances, left_out=scope.left_out)

    exact = step()
    verification = judged([], [])
    # Ranks on other processors may round otherwise, and must all make the same calls.
    if not _ranks.leaders(int(bool(verification))):
        rounded = [step(bits, seed) for seed in range(3)]
        verification = judged(rounded, rounded if bits == BITS["fp32"] else [step(BITS["fp32"])])
    return _ranks.leaders_object(verification)
