"""How a model is split, beside the baselines."""

import html
import json
import math
import operator
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from soybean import _memory, _native
from soybean._live import plainly
from soybean._trace.capture import Capture
from soybean._trainer import Trainer


def _pytorch_ops(session: _native.Session, capture: Capture | None) -> list[dict[str, Any]]:
    """One for each line of the script that has any, the largest first."""
    by_line = defaultdict(list)
    for call, is_split, flops in capture.foreign if capture is not None else ():
        by_line[call.name, str(call.line).partition(": ")[0], is_split].append(flops)
    total = max(session.flops_per_step(), 1) if by_line else 1
    ops = [
        {"op": name, "line": line, "split_by_sample": is_split, "calls": len(each), "share": min(sum(each) / total, 1)}
        for (name, line, is_split), each in by_line.items()
    ]
    return sorted(ops, key=operator.itemgetter("share"), reverse=True)


def _parameter_count(trainer: Trainer) -> int:
    forms, entries = trainer.state.forms, trainer.catalogue.entries.values()
    with plainly():
        found = [(forms.get(entry.name), entry.held.reference()) for entry in entries]
        kept = [
            form or x for form, x in found if isinstance(x, torch.nn.Parameter) and not torch.nn.parameter.is_lazy(x)
        ]
        return sum(math.prod(each.shape) for each in kept)


class Plan:
    """Prints as `soybean plan` does, and draws itself in a notebook.

    The keys of `soybean plan --json`, such as `bytes_per_step` and `predicted_seconds`, are its attributes.
    """

    def __init__(self, session: _native.Session, trainer: Trainer) -> None:
        outside = trainer.stepped_by_pytorch()
        host_bytes = _memory.host_bytes(trainer.catalogue, trainer.updates, trainer.moments, outside)
        self._text, self._full_text, self._json, self._page = session.report(
            type(trainer.model).__name__, host_bytes, _parameter_count(trainer)
        )
        # The gradients one way, and the weights the other.
        self._optimizer_bytes = sum(2 * x.numel() * x.element_size() for x in outside)
        self._pytorch_ops = _pytorch_ops(session, trainer.engine.planned)
        #: The training graph, with a line for each of the engine's ops.
        self.graph = session.graph()

    def as_dict(self) -> dict[str, Any]:
        return dict(
            json.loads(self._json), pytorch_ops=self._pytorch_ops, optimizer_bytes_per_step=self._optimizer_bytes
        )

    def save_html(self, path: str | Path) -> None:
        """Writes a page that draws where each tensor lies and where the bytes go."""
        Path(path).write_text(self._page, encoding="utf-8")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in (keys := self.as_dict()):
            raise AttributeError(f"a plan has no {name!r}")
        return keys[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.as_dict()]

    def in_full(self) -> str:
        """As it prints, but with a row for every layer, however many there are."""
        return self._with_notes(self._full_text)

    def __repr__(self) -> str:
        return self._with_notes(self._text)

    def _with_notes(self, text: str) -> str:
        lines = [text.rstrip("\n")]
        if self._optimizer_bytes:
            size = _memory.as_text(self._optimizer_bytes)
            lines.append(f"\nPyTorch runs the optimizer, so each step also copies {size} to and from each process.")
        if self._pytorch_ops:
            lines.append("\nPyTorch's own kernels compute these ops. Each has its share of the step's work:")
        for op in self._pytorch_ops:
            how = "split by sample" if op["split_by_sample"] else "whole, on one device"
            lines.append(f"  {op['share']:6.1%}  {op['op']} \u00d7 {op['calls']}, {how}, at {op['line']}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles to itself.
        style = "width: 100%; height: 40em; border: 0"
        return f'<iframe sandbox title="SoyBean\'s plan" style="{style}" srcdoc="{html.escape(self._page)}"></iframe>'
