"""Whether an op's arguments show that it keeps samples apart. A probe can then only confirm that."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from soybean._record.deferred import tensors_in
from soybean._trace.calls import CASTS, DETACHES, RESHAPES, name_of, with_values

MOVES = re.compile(
    r"alias|clone|contiguous|copy|fill|zero|expand|permute|t|transpose|view_as_(real|complex)|real|imag|_?conj(_physical)?"
    r"|resolve_(conj|neg)|complex|polar|(zeros|ones|full)_like|new_(zeros|ones|full)|where|masked_fill|floor_divide"
    r"|one_hot|embedding|bucketize|is\w+|__(r?shift|lshift|xor|and|or)__"
)
ALONG = ("dim", "dims", "dim0", "dim1", "dim2", "dimension")
# Their `dim` is the one dimension that they do not work along, or they compare whole slices.
ACROSS = re.compile(r"renorm|_weight_norm\w*|norm_except_dim|_?unique\w*")
# These work on each of their first operand's first dimension by itself.
ON_IMAGES = re.compile(
    r"conv(_transpose)?[123]d|_?(adaptive_|fractional_)?(max|avg)_(un)?pool[123]d\w*|_?upsample_\w+|grid_sampler\w*"
    r"|(reflection|replication)_pad[123]d|im2col|col2im|pixel_(un)?shuffle|channel_shuffle|group_norm|affine_grid_generator"
    r"|(lstm|gru|rnn_tanh|rnn_relu)_cell|bilinear"
)
ON_MATRICES = re.compile(
    r"linalg_(cholesky|det|eig|inv|lu|matrix_(exp|power)|pinv|qr|slogdet|solve|svd)\w*|cholesky\w*|inverse|(log)?det"
    r"|tri[lu]|cdist|b(add)?bmm|bmm|matmul"
)
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
ON_ROWS = {"linear": "input", "mm": "self", "addmm": "mat1"}
# In a backward pass, a weight's gradient is a sum over the samples, and may then pass through these.
SUMS = {"sum", "mm", "bmm", "matmul"}
LINEAR = RESHAPES | CASTS | DETACHES | {"t", "transpose", "permute", "neg", "clone", "alias", "sum", "add"}


class Seen(NamedTuple):
    """A call, with a shape in place of each tensor."""

    op: Any
    arguments: Mapping[str, Any]
    inputs: list[tuple[str, torch.Size]]
    outputs: list[torch.Size]
    # The earlier calls that it reads, by their numbers, and whether it is part of a backward pass.
    sources: Sequence[int] = ()
    is_backward: bool = False

    @staticmethod
    def of(op: Any, args: Any, kwargs: Any, result: Any) -> Seen:
        specs = op._schema.arguments if hasattr(op, "_schema") else ()
        named = {spec.name: spec.default_value for spec in specs if spec.has_default_value()}
        named |= dict(zip((spec.name for spec in specs), args, strict=False)) | kwargs
        inputs = [(name, x.shape) for name, value in named.items() for x in tensors_in(value)]
        plain = {name: value for name, value in named.items() if not tensors_in(value)}
        return Seen(op, plain, inputs, [x.shape for x in tensors_in(result)])


def changed_dims(whole: Sequence[int], part: Sequence[int]) -> list[int]:
    if len(whole) != len(part):
        return [-1, -1]
    return [dim for dim, (a, b) in enumerate(zip(whole, part, strict=True)) if a != b]


def _spares(seen: Seen, operand: str, rank: int, dim: int) -> bool:
    """Whether it treats each place along that dimension of an operand by itself."""
    name = name_of(seen.op)
    name = name if name.startswith("__") else name.removesuffix("_")
    if torch.Tag.pointwise in seen.op.tags or name in RESHAPES | CASTS | DETACHES or MOVES.fullmatch(name):
        return True
    if name in RECURRENT:
        batch = 1 if operand == "hx" or not seen.arguments.get("batch_first") else 0
        return "batch_first" in seen.arguments and operand in ("input", "hx") and dim == batch
    if name in ON_ROWS:
        return operand in (ON_ROWS[name], "self") and dim < rank - 1
    if ON_IMAGES.fullmatch(name):
        return dim == 0 and operand not in ("weight", "bias")
    if ON_MATRICES.fullmatch(name):
        return dim < rank - 2
    if name == "ctc_loss":
        return seen.arguments["reduction"] == 0 and dim == (operand == "log_probs")
    along = [seen.arguments[key] for key in ALONG if key in seen.arguments]
    if not along or ACROSS.fullmatch(name) or any(each is None or each in ([], ()) for each in along):
        return False
    # Some count their `dim` among the dimensions of their result.
    ranks = {rank, *map(len, seen.outputs)} if name in ("stack", "diag_embed") else {rank}
    dims = [number for each in along for number in ([each] if isinstance(each, int) else each)]
    return all(number % size != dim for number in dims for size in ranks)


def keeps_apart(whole: Sequence[Seen], part: Sequence[Seen]) -> bool:
    """Given the calls for all samples and for some of them, in which only the samples' dimensions differ."""
    if [seen.op for seen in whole] != [seen.op for seen in part]:
        return False
    mixed: set[int] = set()
    for number, (seen, other) in enumerate(zip(whole, part, strict=True)):
        if seen.op is with_values or not hasattr(seen.op, "_schema"):
            continue
        name = name_of(seen.op).removesuffix("_")
        pairs = zip(seen.inputs, other.inputs, strict=False)
        inputs = [(key, len(a), dims) for (key, a), (_, b) in pairs if (dims := changed_dims(a, b))]
        outputs = [changed_dims(a, b) for a, b in zip(seen.outputs, other.outputs, strict=False)]
        if "empty" in name or len(seen.outputs) != len(other.outputs) or any(len(dims) > 1 for dims in outputs):
            return False
        if not mixed.isdisjoint(seen.sources) or (inputs and seen.is_backward and not any(outputs)):
            if any(outputs) or name not in (SUMS | LINEAR if mixed.isdisjoint(seen.sources) else LINEAR):
                return False
            mixed.add(number)
        elif (inputs and (seen.op.namespace != "aten" or not any(outputs))) or not all(
            len(dims) == 1 and _spares(seen, key, rank, dims[0]) for key, rank, dims in inputs
        ):
            return False
    return True
