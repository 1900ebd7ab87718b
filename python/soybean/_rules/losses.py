"""PyTorch's loss functions."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from soybean._native import InputError, ops
from soybean._rules.arithmetic import (
    Operand,
    clip,
    combine,
    divide,
    mean_of_all,
    minus,
    plus,
    reduce,
    sum_of_all,
    times,
    where,
)
from soybean._rules.elementwise import clamp
from soybean._rules.picking import picked
from soybean._rules.rows import along, length
from soybean._rules.table import rule
from soybean._trace.alignment import Alignment
from soybean._trace.host import Host
from soybean._trace.value import Value

if TYPE_CHECKING:
    from soybean._trace.reading import Reading

NONE, MEAN, SUM = range(3)
# The label that the engine ignores.
IGNORED = -100


def _reduced(losses: Value, reduction: int) -> Value:
    return losses if reduction == NONE else mean_of_all(losses) if reduction == MEAN else sum_of_all(losses)


def _class_dim(x: Value) -> int:
    return min(x.rank - 1, 1)


def _by_class(r: Reading, weight: Host | Value, x: Value) -> Value:
    return r.value(weight).reshape(*weight.shape, *[1] * (x.rank - 1 - _class_dim(x)))


class _Labels:
    """The labels of scores x, with the classes' dimension kept, and what each counts for.

    A mean is over those of the whole batch that are not ignored, so PyTorch works out their shares of it.
    """

    def __init__(
        self, r: Reading, x: Value, target: Host | Value, weight: Host | Value | None, reduction: int, ignored: int
    ) -> None:
        if isinstance(weight, Value):
            raise InputError("class weights that depend on a parameter")
        self.dim = dim = _class_dim(x)
        checked = r.places(target, x.shape[dim], "labels", ignored=ignored)
        self.labels = r.derive(
            r.key("labels"), lambda y: y.long().masked_fill(y == ignored, IGNORED).unsqueeze(dim), checked
        )

        def own_weights(labels: torch.Tensor, *table: torch.Tensor) -> torch.Tensor:
            return (labels >= 0) * (table[0][labels.clamp(min=0)] if table else 1.0)

        def shares(counts: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
            return counts * (1 if reduction == NONE else counts.numel() / (weights.sum() if reduction == MEAN else 1))

        weights = r.derive(r.key("weights"), own_weights, self.labels, *([weight] if weight else []))
        self.shares = r.derive(r.key("shares"), shares, weights, weights)
        # If all are ignored, the mean is NaN but has no gradient.
        self.plain_shares = r.derive(
            r.key("plain shares"), lambda y, w: shares(y >= 0, w).masked_fill(y < 0, 0), self.labels, weights
        )


def _label_losses(r: Reading, x: Value, labels: _Labels) -> Value:
    # The op works in float32 whatever it is given, and a head can join it only if nothing lies between them.
    aligned = Alignment([x.map(ops.before_casts)], [labels.dim], last=True, full=True)
    fed = [
        r.feed(
            r.derive(f"{host.key} for {aligned.outer_shape()}", lambda y: aligned.arrange(y).squeeze(-1), host),
            aligned.is_batched,
            dtype,
        )
        for host, dtype in ((labels.labels, torch.int32), (labels.shares, torch.float32))
    ]
    losses = ops.times(ops.label_losses(aligned.enter(), fed[0], -1), fed[1])
    return aligned.leave(r.graph.reshape(losses, [*losses.shape, 1]))


@rule("cross_entropy_loss", hosts=("target", "weight"))
def _cross_entropy(
    r: Reading,
    x: Value,
    target: Host | Value,
    weight: Host | Value | None = None,
    reduction: int = MEAN,
    ignore_index: int = IGNORED,
    label_smoothing: Operand = 0,
) -> Value:
    dim = _class_dim(x)
    spread: Operand
    rest: Operand
    if isinstance(label_smoothing, Value):
        spread, rest = divide(label_smoothing, x.shape[dim]), minus(1, label_smoothing)
    else:
        spread, rest = label_smoothing / x.shape[dim], 1 - label_smoothing

    def minus_logarithms() -> Value:
        logarithms = times(along(ops.log_softmax, x, dim), -1)
        return logarithms if weight is None else times(logarithms, _by_class(r, weight, x))

    if target.shape == x.shape:
        smoothed = plus(times(r.value(target), rest), spread)
        return _reduced(reduce(ops.sum, times(minus_logarithms(), smoothed), [dim]).squeeze(dim), reduction)
    labels = _Labels(r, x, target, weight, reduction, ignore_index)
    losses = _label_losses(r, x, labels)
    if label_smoothing:
        others = times(reduce(ops.sum, minus_logarithms(), [dim]), r.value(labels.plain_shares))
        losses = plus(times(losses, rest), times(others, spread))
    return losses.squeeze(dim) if reduction == NONE else mean_of_all(losses)


@rule("nll_loss", "nll_loss_nd", "nll_loss2d", hosts=("target", "weight"))
def _nll_loss(
    r: Reading,
    x: Value,
    target: Host | Value,
    weight: Host | Value | None = None,
    reduction: int = MEAN,
    ignore_index: int = IGNORED,
) -> Value:
    labels = _Labels(r, x, target, weight, reduction, ignore_index)
    # An ignored label picks nothing, even of an infinite score.
    places = r.derive(r.key("places"), lambda y, size=x.shape[labels.dim]: y.masked_fill(y < 0, size), labels.labels)
    losses = times(times(picked(x, labels.dim, r.value(places)), -1), r.value(labels.shares))
    return losses.squeeze(labels.dim) if reduction == NONE else mean_of_all(losses)


@rule("mse_loss")
def _mse_loss(r: Reading, x: Value, target: Value, reduction: int = MEAN) -> Value:
    error = minus(x, target)
    return _reduced(times(error, error), reduction)


@rule("l1_loss")
def _l1_loss(r: Reading, x: Value, target: Value, reduction: int = MEAN) -> Value:
    return _reduced(minus(x, target).map(ops.abs), reduction)


@rule("huber_loss")
def _huber_loss(r: Reading, x: Value, target: Value, reduction: int = MEAN, delta: float = 1) -> Value:
    size = minus(x, target).map(ops.abs)
    near = clip(size, most=delta)
    return _reduced(times(near, minus(size, times(near, 0.5))), reduction)


@rule("smooth_l1_loss")
def _smooth_l1_loss(r: Reading, x: Value, target: Value, reduction: int = MEAN, beta: float = 1) -> Value:
    if beta == 0:
        return _l1_loss(r, x, target, reduction)
    return _reduced(divide(_huber_loss(r, x, target, NONE, beta), beta), reduction)


@rule("binary_cross_entropy_with_logits")
def _bce_with_logits(
    r: Reading,
    x: Value,
    target: Value,
    weight: Value | None = None,
    pos_weight: Value | None = None,
    reduction: int = MEAN,
) -> Value:
    missed = times(times(x, -1).map(ops.softplus), target if pos_weight is None else times(target, pos_weight))
    losses = plus(times(x.map(ops.softplus), minus(1, target)), missed)
    return _reduced(losses if weight is None else times(losses, weight), reduction)


@rule("binary_cross_entropy")
def _bce(r: Reading, x: Value, target: Value, weight: Value | None = None, reduction: int = MEAN) -> Value:
    p = x.map(ops.detach)
    # PyTorch's floor.
    hit, missed = clip(p.map(ops.log), -100), clip(times(p, -1).map(ops.log1p), -100)
    losses = times(plus(times(hit, target), times(missed, minus(1, target))), -1)
    # Its slope has a floor of its own.
    slope = divide(minus(p, target.map(ops.detach)), clip(times(p, minus(1, p)), 1e-12))
    losses = plus(losses, times(minus(x, p), slope))
    return _reduced(losses if weight is None else times(losses, weight), reduction)


@rule("kl_div")
def _kl_div(r: Reading, x: Value, target: Value, reduction: int = MEAN, log_target: bool = False) -> Value:
    if log_target:
        return _reduced(times(target.map(ops.exp), minus(target, x)), reduction)
    return _reduced(times(minus(clip(target, 1e-37).map(ops.log), x), target), reduction)


@rule("triplet_margin_loss")
def _triplet_margin_loss(
    r: Reading,
    anchor: Value,
    positive: Value,
    negative: Value,
    margin: float = 1,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: int = MEAN,
) -> Value:
    def distance(a: Value, b: Value) -> Value:
        return length(plus(minus(a, b), eps), [-1], p).squeeze(-1)

    far = distance(anchor, negative)
    far = combine(ops.minimum, far, distance(positive, negative)) if swap else far
    return _reduced(plus(minus(distance(anchor, positive), far), margin).map(ops.relu), reduction)


@rule("margin_ranking_loss")
def _margin_ranking_loss(
    r: Reading, input1: Value, input2: Value, target: Value, margin: float = 0, reduction: int = MEAN
) -> Value:
    return _reduced(clamp(r, plus(times(minus(input2, input1), target), margin), 0), reduction)


@rule("cosine_embedding_loss")
def _cosine_embedding_loss(
    r: Reading, input1: Value, input2: Value, target: Value, margin: float = 0, reduction: int = MEAN
) -> Value:
    def dot(a: Value, b: Value) -> Value:
        return reduce(ops.sum, times(a, b), [-1]).squeeze(-1)

    lengths = times(plus(dot(input1, input1), 1e-12), plus(dot(input2, input2), 1e-12)).map(ops.sqrt)
    cosine = divide(dot(input1, input2), lengths)
    apart = where(combine(ops.equal, target, -1), clamp(r, minus(cosine, margin), 0), 0)
    return _reduced(where(combine(ops.equal, target, 1), minus(1, cosine), apart), reduction)
