"""Products of matrices."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from soybean._native import InputError, ops
from soybean._rules.arithmetic import plus, reduce, times
from soybean._rules.table import rule
from soybean._trace.alignment import Alignment
from soybean._trace.value import Value

if TYPE_CHECKING:
    from soybean._trace.reading import Reading


def product(a: Value, b: Value) -> Value:
    """As torch.matmul. It works in the run's precision, so a cast before it would be undone at once."""
    a, b = a.map(ops.before_casts), b.map(ops.before_casts)
    if b.rank == 1:
        return product(a, b.unsqueeze(1)).squeeze(-1)
    if a.rank == 1:
        return product(a.unsqueeze(0), b).squeeze(-2)
    if b.rank > 2 or b.is_batched:
        aligned = Alignment([a, b], [-2, -1], last=True, full=True)
        return aligned.leave(ops.matmul(*aligned.entered()))
    aligned = Alignment([a], [-1], last=True)
    # A weight is read as it lies.
    inputs, outputs = (dim[0].stride if dim else 0 for dim in b.dims)
    lies_by_outputs = outputs > inputs if inputs and outputs else list(b.tensor.shape) == list(b.shape[::-1])
    if lies_by_outputs:
        return aligned.leave(ops.linear(aligned.enter(), b.transpose(0, 1).dense()))
    return aligned.leave(ops.project(aligned.enter(), b.dense()))


@rule("linear")
def _linear(r: Reading, x: Value, weight: Value, bias: Value | None = None) -> Value:
    y = product(x, weight.transpose(0, -1))
    return y if bias is None else plus(y, bias)


@rule("matmul", "mm", "bmm", "mv", "dot", "vdot")
def _matmul(
    r: Reading,
    x: Value,
    other: Value | None = None,
    mat2: Value | None = None,
    vec: Value | None = None,
    tensor: Value | None = None,
) -> Value:
    second = other or mat2 or vec or tensor
    assert second is not None
    return product(x, second)


@rule("addmm")
def _addmm(r: Reading, x: Value, mat1: Value, mat2: Value, beta: float = 1, alpha: float = 1) -> Value:
    y = times(product(mat1, mat2), alpha)
    return y if beta == 0 else plus(y, times(x, beta))


@rule("baddbmm")
def _baddbmm(r: Reading, x: Value, batch1: Value, batch2: Value, beta: float = 1, alpha: float = 1) -> Value:
    return _addmm(r, x, batch1, batch2, beta, alpha)


def _letters_of(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """Each operand's and the result's, with digits for the dimensions of an ellipsis."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    spans = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    digits = "0123456789"[: max(spans)]
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1))
    terms = [term.replace("...", digits[len(digits) - span :]) for term, span in zip(terms, spans, strict=True)]
    return terms, output.replace("...", digits)


def _only(x: Value, letters: str, wanted: str) -> tuple[Value, str]:
    """Sums over the letters that are not wanted."""
    kept = "".join(letter for letter in letters if letter in wanted)
    if kept == letters:
        return x, letters
    y = reduce(ops.sum, x, [dim for dim, letter in enumerate(letters) if letter not in wanted])
    return y.reshape(*(x.shape[letters.index(letter)] for letter in kept)), kept


def _contract(a: Value, left: str, b: Value, right: str, wanted: str) -> tuple[Value, str]:
    a, left = _only(a, left, wanted + right)
    b, right = _only(b, right, wanted + left)
    sizes = {x: max(y.shape[z.index(x)] for y, z in ((a, left), (b, right)) if x in z) for x in left + right}
    shared = "".join(x for x in left if x in right and x in wanted)
    summed = "".join(x for x in left if x in right and x not in wanted)
    rows, columns = ("".join(x for x in own if x not in other) for own, other in ((left, right), (right, left)))

    def matrices(x: Value, letters: str, *sides: str) -> Value:
        order = shared + "".join(sides)
        full = x.permute(*map(letters.index, order)).expand(*(sizes[letter] for letter in order))
        return full.reshape(*full.shape[: len(shared)], *(math.prod(sizes[x] for x in side) for side in sides))

    y = product(matrices(a, left, rows, summed), matrices(b, right, summed, columns))
    return y.reshape(*(sizes[letter] for letter in shared + rows + columns)), shared + rows + columns


@rule("einsum")
def _einsum(r: Reading, equation: str, tensors: list[Value], path: Any = None) -> Value:
    terms, output = _letters_of(equation, [x.rank for x in tensors])
    if any(len(set(term)) < len(term) for term in terms):
        raise InputError("a diagonal")
    y, letters = tensors[0], terms[0]
    for i in range(1, len(tensors)):
        y, letters = _contract(y, letters, tensors[i], terms[i], output + "".join(terms[i + 1 :]))
    y, letters = _only(y, letters, output)
    return y.permute(*map(letters.index, output))
