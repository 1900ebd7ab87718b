"""Follows the tokens through a query's calls, to prove that only attention lets one reach another, and that they reach
the results only through sums in which the step's own labels or masks say which count."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from soybean._foreign.region import has_foreign_type
from soybean._packing.layout import POSITIONS, SAMPLES, Layout, Unpackable, is_shared, reshaped, spans
from soybean._rules import has_rule
from soybean._trace.calls import CASTS, DETACHES, RESHAPES, Call
from soybean._trace.division import is_empty, is_held

COPIES = CASTS | DETACHES | {"alias", "clone", "contiguous"}
ON_EACH = COPIES | {
    "dropout",
    "where",
    "masked_fill",
    "gelu",
    "silu",
    "softplus",
    "log_sigmoid",
    "relu6",
    "mish",
    "elu",
}
ATTENTIONS = {"scaled_dot_product_attention", "soybean::attention"}
# Each works along the dimensions that its `dim` names, or else along these.
ALONG = {
    **dict.fromkeys(("softmax", "log_softmax", "sum", "mean", "amax", "amin", "argmax", "logsumexp", "var"), None),
    **dict.fromkeys(("linalg_vector_norm", "gather", "scatter", "scatter_add", "select", "narrow", "max"), None),
    **dict.fromkeys(("slice", "split", "split_with_sizes", "chunk", "unbind", "cat", "stack"), 0),
    **dict.fromkeys(("topk", "glu"), -1),
}
# They work on each row of the first so many operands, after any bias. Their other operands are weights.
ON_ROWS = {"linear": 1, "matmul": 1, "mm": 1, "addmm": 1, "layer_norm": 1, "rms_norm": 1, "soybean::experts": 3}
KEEP_ZEROS = COPIES | RESHAPES | {"neg", "transpose", "permute", "mT", "sum"}


class Real(NamedTuple):
    """A real tensor, as one call lines it up with the tokens."""

    leaf: Call
    layout: Layout
    # The value with which it makes that call give zero, if any does.
    dead: Any = None


def _shape(call: Call) -> Any:
    return (call.meta if isinstance(call.meta, torch.Tensor) else call.meta[0]).shape


def _is_real(x: Any) -> bool:
    return type(x) is Call and x.leaf is not None and not is_held(x) and x.meta is not None


class Tokens:
    """Raises Unpackable. The tokens are those of the first embedding's indices."""

    def __init__(self, calls: Sequence[Call], results: Sequence[Call], samples: int) -> None:
        self.samples, self.length = samples, 0
        self.layouts: dict[Call, Layout] = {}
        #: By call and operand.
        self.reals: dict[tuple[Call, Call], Real] = {}
        #: The calls that only pass an operand on, once every position is there.
        self.aliases: dict[Call, Call] = {}
        self.attentions: list[Call] = []
        #: For each sum that tokens end in: a token counts in it unless one of these is dead there.
        self.sums: list[tuple[Real, ...]] = []
        #: The numbers that must be zero for that.
        self.zeros: set[Call] = set()
        # By call, the same for its being zero.
        self._gates: dict[Call, tuple[Real, ...]] = {}
        for call in calls:
            if call.op is None:
                continue
            name = call.name.removesuffix("_")
            if call.problem or call.overwritten or (name != "cat" and any(map(is_empty, call.inputs))):
                raise Unpackable
            if tokens := [x for x in call.inputs if x in self.layouts]:
                self._follow(call, name, tokens)
            elif not (name == "embedding" and self._starts(call)):
                self._require_no_samples(call)
        if not self.sums or any(x in self.layouts for x in results):
            raise Unpackable

    @staticmethod
    def _require_no_samples(call: Call) -> None:
        if call.is_seeded or any(_is_real(x) and x.leaf and x.leaf.varies and x.meta.numel() > 1 for x in call.inputs):
            raise Unpackable

    def _starts(self, call: Call) -> bool:
        indices = call.args[1]
        if not _is_real(indices) or not indices.meta.ndim or call.arguments().get("scale_grad_by_freq"):
            return False
        *rows, length = indices.meta.shape
        if rows not in ([], [1], [self.samples]) or length < 2 or length != (self.length or length):
            return False
        self.length = length
        self.layouts[call] = Layout.of_rows(self.samples, length, 1)
        self.reals[call, indices] = Real(indices, Layout.of_rows(self.samples, length, 0))
        return True

    def _follow(self, call: Call, name: str, tokens: list[Call]) -> None:
        first = tokens[0]
        layout = self.layouts[first]
        if call.op is operator.getitem:
            self.layouts[call] = layout
            return
        if not has_rule(name) or has_foreign_type(call) or not hasattr(call.op, "tags"):
            raise Unpackable
        if name in ATTENTIONS:
            return self._attend(call)
        if any(self.layouts[x] != layout for x in tokens[1:]):
            raise Unpackable
        if name in ON_EACH or torch.Tag.pointwise in call.op.tags:
            return self._on_each(call, name, first, layout)
        if not all(spans(layout, _shape(x)) for x in tokens):
            raise Unpackable
        if name == "cross_entropy_loss":
            return self._by_labels(call, layout)
        if name == "sum" and not call.meta.ndim and first in self._gates:
            return self.sums.append(self._gates[first])
        self.layouts[call] = after = self._layout_after(call, name, tokens, layout)
        if not spans(after, _shape(call)):
            raise Unpackable
        if name in KEEP_ZEROS and first in self._gates:
            self._gates[call] = self._gates[first]
        return None

    def _layout_after(self, call: Call, name: str, tokens: list[Call], layout: Layout) -> Layout:
        rank = len(_shape(tokens[0]))
        if name in RESHAPES:
            return reshaped(layout, _shape(tokens[0]), call.meta.shape)
        if name in ("transpose", "permute", "mT"):
            order = [dim % rank for dim in call.args[1]] if name == "permute" else list(range(rank))
            if name != "permute":
                a, b = call.args[1:] or (-2, -1)
                order[a], order[b] = order[b], order[a]
            return layout.moved({dim - rank: place - rank for place, dim in enumerate(order)})
        if name in ("expand", "repeat"):
            return layout
        if name in ALONG:
            return self._along(call, name, tokens, layout)
        if name not in ON_ROWS or tokens != list(call.args[name == "addmm" :][: ON_ROWS[name]]):
            raise Unpackable
        along = len(call.args[1]) if name.endswith("norm") else 1
        is_batched = name == "matmul" and call.args[1].meta.ndim != 2
        if layout.dims[-1][0] >= -along or is_batched or (name == "addmm" and call.args[0].meta.ndim > 1):
            raise Unpackable
        return layout

    def _line_up(self, call: Call, layout: Layout, gate: Any = None, dead: Any = None) -> None:
        """Its other operands are real, or the same for every token."""
        for x in call.inputs:
            if x not in self.layouts and x.meta is not None and not is_shared(layout, x.meta.shape):
                if not _is_real(x) or call.inputs.count(x) > 1:
                    raise Unpackable
                self.reals[call, x] = Real(x, layout, dead if x is gate else None)

    def _on_each(self, call: Call, name: str, first: Call, layout: Layout) -> None:
        self.layouts[call] = layout
        if call.is_seeded and (name != "dropout" or layout != Layout.of_rows(self.samples, self.length, 1)):
            raise Unpackable
        if call.is_seeded and not (call.meta.ndim == 3 and spans(layout, call.meta.shape)):
            raise Unpackable
        gate, dead = None, None
        if name == "mul":
            gate, dead = call.args[call.args[0] is first], 0
        elif name == "masked_fill" and type(value := call.args[2]) is Call and value.meta is None:
            gate, dead = call.args[1], True
        self._line_up(call, layout, gate, dead)
        is_scaled = name == "div" and call.args[0] is first and not call.kwargs and call.args[1].meta is None
        keeps_zeros = name in KEEP_ZEROS or name == "mul" or is_scaled
        gates = self._gates.get(first, ()) if keeps_zeros else ()
        if (real := self.reals.get((call, gate))) is not None and spans(layout, call.meta.shape):  # type: ignore[arg-type]
            gates += (real,)
            self.zeros.update([call.args[2]] if name == "masked_fill" else ())
        if gates:
            self._gates[call] = gates

    def _along(self, call: Call, name: str, tokens: list[Call], layout: Layout) -> Layout:
        rank, added = len(_shape(tokens[0])), len(_shape(call)) - len(_shape(tokens[0]))
        given = call.arguments().get("dim", ALONG[name])
        if given is None or given == []:
            raise Unpackable
        rank += name == "stack"
        along = [dim % rank - rank for dim in ([given] if isinstance(given, int) else given)]
        parts = [x for x in call.inputs if x.meta is not None and x.meta.numel()]
        if name == "cat" and parts == tokens[:1]:
            # The others are empty, as a new cache is.
            self.aliases[call] = tokens[0]
            return layout
        if name == "slice" and along == [layout.dim_of(POSITIONS)]:
            named = call.arguments()
            part = range(layout.length)[named.get("start") : named.get("end") : named.get("step")]
            if part.step != 1 or len(part) < 2:
                raise Unpackable
            self.aliases[call] = tokens[0]
            return layout._replace(start=layout.start + part.start, length=len(part))
        if name != "stack" and any(dim in along for dim, _ in layout.dims):
            raise Unpackable
        if not all(spans(layout, x.meta.shape) for x in parts) or any(map(is_empty, call.inputs)):
            raise Unpackable
        self._line_up(call, layout)
        if name == "stack":
            return layout.moved({dim: dim - (dim <= along[0]) for dim, _ in layout.dims})
        return layout.moved({dim: dim + sum(other > dim for other in along) * (added < 0) for dim, _ in layout.dims})

    def _by_labels(self, call: Call, layout: Layout) -> None:
        named = call.arguments()
        scores, labels = call.args[:2]
        classes = 1 - scores.meta.ndim
        if classes >= 0 or scores not in self.layouts or not _is_real(labels) or labels.meta.is_floating_point():
            raise Unpackable
        if any(dim == classes for dim, _ in layout.dims):
            raise Unpackable
        layout = layout.moved({dim: dim + (dim < classes) for dim, _ in layout.dims})
        self.reals[call, labels] = real = Real(labels, layout, named.get("ignore_index", -100))
        if call.meta.ndim:
            self.layouts[call], self._gates[call] = layout, (real,)
        else:
            self.sums.append((real,))

    def _attend(self, call: Call) -> None:
        named, dims = call.arguments(), ((-4, (SAMPLES,)), (-2, (POSITIONS,)))
        layout = Layout(dims[self.samples == 1 :], self.samples, self.length)
        is_plain = all(self.layouts.get(x) == layout and spans(layout, x.meta.shape) for x in call.args[:3])
        mask = named.get("attn_mask")
        if not is_plain or call.drops or not (mask is None or _is_real(mask)) or named.get("sinks") in self.layouts:
            raise Unpackable
        if any(x.meta.ndim != 4 or len(x.meta) != self.samples for x in call.args[:3]):
            raise Unpackable
        self.layouts[call] = layout
        self.attentions.append(call)
