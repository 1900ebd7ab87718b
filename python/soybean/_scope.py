"""How much of a step `verify` has the memory to check."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from soybean import _native, _ranks
from soybean._batch import Batch
from soybean._live import plainly
from soybean._native import InputError
from soybean._trace.capture import Capture
from soybean._trace.problems import Problems
from soybean._trainer import Trainer

# How many float32 copies the check makes of a parameter that it compares: gradients, updates and states, ours and those
# of PyTorch's five runs.
COPIES = 16


@dataclass(frozen=True)
class Scope:
    batch: Batch
    parameters: list[str]
    has_all_parameters: bool
    # In words.
    left_out: str


def _bytes_per_sample(capture: Capture) -> float:
    """Of all that PyTorch would compute on the way to the loss, which is more than it keeps."""
    made = [call for call in capture.reached if isinstance(call.op, torch._ops.OpOverload) and not call.op.is_view]
    return 4.0 * sum(call.meta.numel() for call in made if isinstance(call.meta, torch.Tensor)) / capture.samples


def _spread(sizes: dict[str, int], most: float) -> list[str]:
    """As many as fit, from all over the model: those whose places have the most factors of 2 come first."""
    chosen = set()
    for place, name in sorted(enumerate(sizes), key=lambda item: -(item[0] & -item[0] or len(sizes))):
        if sizes[name] <= most:
            most -= sizes[name]
            chosen.add(place)
    return [name for place, name in enumerate(sizes) if place in chosen]


def scope_of(trainer: Trainer, batch: Batch) -> Scope:
    """All ranks call it at once. Raises InputError if nothing fits."""
    trainer.follow_optimizer(problems := Problems())
    problems.require_none()
    with plainly():
        parameters = {name: trainer.updates.parameters[place] for name, place in trainer.updates.places.items()}
        sizes = {
            name: 4 * x.numel() if x.requires_grad and not torch.nn.parameter.is_lazy(x) else 0
            for name, x in parameters.items()
        }
    # The ranks may share a machine.
    on_host = _ranks.least(_native.available_memory()) // _native.ranks()
    on_device = _ranks.least(torch.cuda.mem_get_info(trainer.device)[0]) if trainer.device.type == "cuda" else on_host
    # The step is undone from a copy of all that trains, and PyTorch then fetches the weights.
    undoing = sum(sizes.values()) * (1 + (trainer.updates.moments if trainer.updates.optimizer.state else 0))
    chosen = _spread(sizes, min(on_host - undoing, on_device) / 2 / COPIES)
    if any(sizes.values()) and not any(sizes[name] for name in chosen):
        raise InputError(
            f"verify needs over {undoing / 2**30:.1f} GiB of host memory to undo its step, and {on_host / 2**30:.1f} "
            "GiB is free. Verify the same script on a model of fewer layers."
        )
    planned = trainer.engine.planned
    each = _bytes_per_sample(planned) if planned is not None else 0
    samples = min(max(math.floor(on_device / 2 / max(each, 1)), 1), batch.samples)

    parts = []
    if len(chosen) < len(sizes):
        counts = [sum(sizes[name] > 0 for name in names) for names in (chosen, sizes)]
        parts.append("{} of the {} trained tensors".format(*counts))
    if samples < batch.samples:
        parts.append(f"the first {samples} of the {batch.samples} samples")
        batch = batch.with_tensors(x[:samples] if x.shape[:1] == (batch.samples,) else x for x in batch.tensors)
    left_out = f"The memory that is free held only {' and '.join(parts)}." if parts else ""
    return Scope(batch, chosen, len(chosen) == len(sizes), left_out)
