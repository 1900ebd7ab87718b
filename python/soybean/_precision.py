"""The precision of a run whose script names none."""

from __future__ import annotations

from dataclasses import replace

import torch

from soybean import _native, _ranks
from soybean._engine import Options


def _of_pytorch() -> str | None:
    """None is its default, which has TF32 in a GPU's convolutions alone."""
    if torch.backends.cudnn.conv.fp32_precision != "tf32":
        return "fp32"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else None


def with_default_precision(options: Options, is_narrow: bool, runs: bool) -> Options:
    if options.precision is not None:
        return options
    objections = set() if is_narrow and _native.multiplies_bfloat16(options.settings(runs)) else {"no"}
    is_refused = _ranks.union(objections) if runs else objections
    return replace(options, precision=_of_pytorch() if is_refused else "bf16")
