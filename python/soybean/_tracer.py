"""Traces a loss function for each form of batch that comes, and keeps the latest few."""

from __future__ import annotations

import contextlib
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from soybean import _optimizer
from soybean._batch import Batch
from soybean._hooks import check_hooks
from soybean._trace.capture import Capture
from soybean._trace.export import Loss, export
from soybean._trace.problems import Problems
from soybean._watch import Watch

MOST_CAPTURES = 8
TOO_MANY_FORMS = (
    f"SoyBean has met over {MOST_CAPTURES} forms of step, and each new one is traced and prepared again, which is "
    "slow. Pad sequences to a few lengths, as with tokenizer(..., padding='max_length', max_length=512) or "
    "pad_to_multiple_of=128, and give the padding the label -100. Pass a number that changes from step to step as a "
    "tensor among the step's arguments, and leave out what the loss does not read, such as file names."
)


class _WithoutArithmetic(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, problems: Problems) -> None:
        super().__init__()
        self.problems = problems

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.problems.add("a module whose eval() works on its tensors; call step.sync(), and evaluate in PyTorch")
        raise self.problems.error()


@contextlib.contextmanager
def _evaluating(model: torch.nn.Module, problems: Problems) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        with _WithoutArithmetic(problems):
            model.eval()
        yield
    finally:
        # A module's own `train` may do more than set its mode.
        model.train(modes[0][1])
        for module, mode in modes:
            module.training = mode


class Tracer:
    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        loss: Loss,
        tensors: dict[str, torch.Tensor],
        *,
        runs: bool = True,
    ) -> None:
        self.model = model
        self.loss = loss
        self._optimizer = optimizer
        self._tensors = tensors
        self._runs = runs
        self._watch = Watch(model, loss)
        self._outline = _optimizer.outline(optimizer)
        self._captures: OrderedDict[Hashable, Capture] = OrderedDict()
        self._changing: set[int] = set()
        self._has_warned = False
        norms = [module for module in model.modules() if isinstance(module, torch.nn.modules.batchnorm._BatchNorm)]
        held = [*model.parameters(), *_optimizer.parameters_of(optimizer)]
        held_ids = {id(x) for x in held} | {id(x) for norm in norms for x in (norm.running_mean, norm.running_var)}
        self._held = {name: x for name, x in tensors.items() if id(x) in held_ids}
        self.device = next((x.device for x in self._held.values()), torch.device("cpu"))

    def is_outdated(self) -> bool:
        return self._watch.has_changed() or _optimizer.outline(self._optimizer) != self._outline

    def _check_tensors(self, problems: Problems) -> None:
        owners: dict[int, str] = {}
        for name, x in self._held.items():
            if isinstance(x, torch.nn.parameter.UninitializedTensorMixin):
                problems.add("lazy parameters; run the model once first")
                raise problems.error()
            if x.dtype != torch.float32 and (self._runs or not x.is_floating_point()):
                problems.add(
                    f"weights of type {x.dtype}; call model.float(), and pass precision='bf16' to train in that"
                )
            if x.is_meta and self._runs:
                problems.add("weights on the meta device, which only soybean.plan takes")
            if x.device != self.device:
                problems.add("weights on several devices; SoyBean places them itself")
            if not x.is_meta and x.numel() and owners.setdefault(x.data_ptr(), name) != name:
                problems.add(f"{name}, which shares its memory with {owners[x.data_ptr()]}; tie them as one Parameter")

    def _trace(self, batch: Batch, trains: bool, with_dropout: bool) -> Capture:
        problems = Problems()
        _optimizer.check(self._optimizer, problems)
        check_hooks(self.model, problems)
        self._check_tensors(problems)
        trained = {id(x) for x in _optimizer.parameters_of(self._optimizer) if x.requires_grad}
        if not trained:
            problems.add("an optimizer whose parameters are all frozen")
        if self.device.type == "meta" and self._runs:
            raise problems.error()
        with contextlib.nullcontext() if trains else _evaluating(self.model, problems):
            program = export(self.model, self.loss, batch, self.device, problems, self._watch)
        with torch.inference_mode(False), torch.no_grad():
            capture = Capture(
                program,
                batch,
                self._tensors,
                held=self._held,
                others=self._watch.tensors,
                changing=self._changing,
                device=self.device,
                trains=trains,
                problems=problems,
                with_dropout=with_dropout,
            )
        if trains and trained.isdisjoint(id(self._tensors[name]) for name in capture.parameters):
            problems.add("an optimizer that has none of the parameters that the loss reads")
        problems.require_none()
        return capture

    def capture(
        self, batch: Batch, *, trains: bool, with_dropout: bool = True, forget: Callable[[Capture], None] | None = None
    ) -> Capture:
        """`forget` is given those that make room for it. Raises InputError."""

        def key() -> Hashable:
            return batch.form, self._watch.values(), self._watch.modes() if trains else None, with_dropout

        known = self._captures.get(before := key())
        changed = known.changed_constants() if known else []
        if known and not changed:
            self._captures.move_to_end(before)
            return known
        # A buffer that has changed once is read at every step from now on.
        self._changing.update(changed)
        capture = self._trace(batch, trains, with_dropout)
        self._captures.pop(before, None)
        if known is None and len(self._captures) == MOST_CAPTURES:
            known = self._captures.popitem(last=False)[1]
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(TOO_MANY_FORMS, RuntimeWarning, stacklevel=4)
        if known and forget:
            forget(known)
        # A first forward pass may have set attributes.
        self._captures[key()] = capture
        return capture

    def captures(self) -> list[Capture]:
        return list(self._captures.values())
