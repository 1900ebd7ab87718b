"""Automatic parallel training of PyTorch models.

step = soybean.parallelize(model, optimizer, loss, example=(x, y))
for x, y in loader:
    step(x, y)
"""

# PyTorch comes first, so that the engine shares the libraries that it opens, such as NVIDIA's.
import torch  # noqa: F401

from soybean._api import parallelize, plan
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
    "rank",
    "ranks",
]
