"""What TRL's trainers need beyond transformers' own."""

from __future__ import annotations

import functools
import operator
import sys
from types import FrameType
from typing import Any

import torch
from torch.nn import functional

from soybean._live import this_thread
from soybean._native import InputError
from soybean._record.deferred import Deferred


class Later:
    """What TRL computes from the model's outputs only to log it. The backward pass brings those for nothing, where
    reading them at once would cost a forward pass. It is worked out once the step has ended, or when it is needed."""

    def __init__(self, function: Any, *operands: Any) -> None:
        self.value = functools.cache(lambda: function(*(x.value() if isinstance(x, Later) else x for x in operands)))

    @staticmethod
    def suits(caller: FrameType) -> bool:
        trainer = caller.f_locals.get("self") if caller.f_globals.get("__name__", "").startswith("trl.") else None
        return getattr(trainer, "_soybean_settles_metrics", False)

    def __getattr__(self, name: str) -> Any:
        if name in ("item", "sum", "mean", "float", "detach"):
            return lambda *given, **named: Later(operator.methodcaller(name, *given, **named), self)
        return getattr(self.value(), name)


def _postponed(operation: Any, is_reflected: bool) -> Any:
    return lambda self, other: Later(operation, other, self) if is_reflected else Later(operation, self, other)


def _at_once(operation: Any) -> Any:
    return lambda self, *others: Later(operation, self, *others).value()


for _name in ("add", "sub", "mul", "truediv", "floordiv", "pow"):
    setattr(Later, f"__{_name}__", _postponed(getattr(operator, _name), is_reflected=False))
    setattr(Later, f"__r{_name}__", _postponed(getattr(operator, _name), is_reflected=True))
for _operation in (
    *operator.attrgetter("lt", "le", "gt", "ge", "eq", "ne", "neg", "getitem")(operator),
    bool,
    int,
    float,
    len,
    format,
    round,
    repr,
):
    setattr(Later, f"__{_operation.__name__}__", _at_once(_operation))


def postpone_gathering(accelerator: Any) -> None:
    """Every rank then gathers its metrics once the step has ended."""

    def postponing(gather: Any) -> Any:
        def call(x: Any, *given: Any, **named: Any) -> Any:
            is_later = type(x) is Deferred and Later.suits(sys._getframe(1))
            return Later(lambda: gather(x, *given, **named)) if is_later else gather(x, *given, **named)

        return call

    accelerator.gather, accelerator.gather_for_metrics = map(
        postponing, (accelerator.gather, accelerator.gather_for_metrics)
    )


def settle_metrics(trainer: Any) -> None:
    for metrics in trainer._metrics.values():
        for values in metrics.values():
            values[:] = [each.value() if isinstance(each, Later) else each for each in values]


def _log_probabilities(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    temperature: float,
    chunk_size: int,
    softcap: float | None,
    logit_scale: float,
    outputs: tuple[str, ...],
    support_ids: Any = None,
    score_ids: Any = None,
    words: int | None = None,
) -> tuple[torch.Tensor | None, ...]:
    """TRL's fused head in ordinary ops, which the engine can split."""
    if support_ids is not None or score_ids is not None:
        raise InputError("SoyBean has TRL's fused head only without support_ids and score_ids")
    logits = functional.linear(hidden, weight, bias)
    logits = logits if words in (None, len(weight)) else logits[:, :words]
    logits = logits if logit_scale == 1 else logits * logit_scale
    logits = logits if softcap is None else (logits / softcap).tanh() * softcap
    logits = logits if temperature == 1 else logits / temperature
    formulas: dict[str, Any] = {
        "entropy": lambda: -((scores := logits.log_softmax(-1)).exp() * scores).sum(-1),
        "log_sum_sq_probs": lambda: (2 * logits.detach().log_softmax(-1)).logsumexp(-1),
        "mean_logits": lambda: logits.detach().mean(-1),
        "is_top1": lambda: logits.argmax(-1) == targets,
    }
    others = (formula() if name in outputs else None for name, formula in formulas.items())
    return -functional.cross_entropy(logits, targets, reduction="none"), *others, None


@functools.cache
def replace_fused_head() -> None:
    """Only while a recording is under way."""
    module: Any = sys.modules["trl.trainer.utils"]
    if not hasattr(module, "_ChunkedLogProbFunction"):
        return
    fused, uses_triton = module._ChunkedLogProbFunction, module._use_triton

    def apply(*given: Any) -> Any:
        return (fused.apply if this_thread.recorder is None else _log_probabilities)(*given)

    module._ChunkedLogProbFunction = type(fused.__name__, (), {"apply": staticmethod(apply)})
    # With Triton, it picks out the labelled positions, and so has other shapes at each step.
    module._use_triton = lambda device: this_thread.recorder is None and uses_triton(device)
