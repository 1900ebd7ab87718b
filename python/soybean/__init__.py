"""Automatic parallel training of PyTorch models.

model, optimizer = soybean.prepare(model, optimizer)  # or: trainer = soybean.prepare(trainer)
"""

# PyTorch comes first, so that the engine shares the libraries that it opens, such as NVIDIA's.
import torch  # noqa: F401

from soybean import _torchrun  # noqa: F401
from soybean._api import parallelize, plan, plan_of, prepare, sync
from soybean._native import InputError, RunError, rank, ranks
from soybean._native import version as __version__
from soybean._plan import Plan
from soybean._step import Step
from soybean._verify import Verification

__all__ = [
    "InputError",
    "Plan",
    "RunError",
    "Step",
    "Verification",
    "__version__",
    "parallelize",
    "plan",
    "plan_of",
    "prepare",
    "rank",
    "ranks",
    "sync",
]
