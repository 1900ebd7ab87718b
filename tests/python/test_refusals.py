"""Nothing is silently different from PyTorch."""

import inspect
import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from twins import classify, mlp, sgd, vectors

import soybean


def refusal(model, loss=classify, optimizer=None, example=None, **options):
    with pytest.raises(soybean.InputError) as caught:
        soybean.parallelize(model, optimizer or sgd(model), loss, example or vectors(), **options)
    assert isinstance(caught.value, ValueError)
    return str(caught.value)


def line_of(function, offset=0):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + offset}"


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Odd(nn.Sequential):
    def forward(self, x):
        h = self[0](x).cumprod(1)
        h = Reversed.apply(h.sort(1).values)
        return self[2](h)


def test_all_causes_come_at_once_with_their_lines():
    def loss(model, x, y):
        scores = model(x)
        scores.register_hook(print)
        return F.cross_entropy(torch.div(scores, 2, rounding_mode="floor"), y)

    def logs(*given):
        pass

    model = Odd(*mlp())
    model[0].register_forward_hook(logs)
    model[2].register_full_backward_hook(logs)
    model[2].bias.register_hook(logs)
    optimizer = optim.Adam(model.parameters(), amsgrad=True)
    optimizer.register_step_post_hook(logs)
    message = refusal(model, loss, optimizer)
    for cause, line in [
        ("the op cumprod", line_of(Odd.forward, 1) + ": h = self[0](x).cumprod(1)"),
        ("the op sort", line_of(Odd.forward, 2)),
        ("Reversed, which has a backward of its own", line_of(Reversed.backward)),
        ("a hook on a tensor's gradient", line_of(loss, 2)),
        ("div with rounding_mode='floor'", line_of(loss, 3)),
        ("a forward hook on 0 that returns nothing", line_of(logs)),
        ("a backward hook on 2", line_of(logs)),
        ("a hook on the gradient of 2.bias", line_of(logs)),
        ("a hook on the optimizer's step", line_of(logs)),
    ]:
        assert f"{cause}\n    at {line}" in message
    assert "amsgrad" in message


def test_a_branch_on_values_is_named_with_the_other_causes():
    def loss(model, x, y):
        if model(x).sum() > 0:
            return classify(model, x, y)
        return classify(model, -x, y)

    model = mlp()
    message = refusal(model, loss, optim.RMSprop(model.parameters()))
    assert f"depends on a tensor's values\n    at {line_of(loss, 1)}" in message
    assert "RMSprop" in message


def counting(model, x, y):
    model.calls += 1
    return classify(model, x, y)


def averaging(model, x, y):
    model.average.lerp_(model(x).mean(0).detach(), 0.1)
    return classify(model, x, y)


def replacing(model, x, y):
    model.average = 0.9 * model.average + 0.1 * model(x).mean(0).detach()
    return F.cross_entropy(model(x) - model.average, y)


def remembering(model, x, y):
    scores = model(x) + getattr(model, "last", 0)
    model.last = scores.detach()
    return F.cross_entropy(scores, y)


def in_half_precision(model, x, y):
    with torch.autocast("cpu"):
        return classify(model, x, y)


def rounding_unseen(model, x, y):
    scores = model(x)
    with torch.no_grad():
        scores.clamp_(-1, 1)
    return F.cross_entropy(scores, y)


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (counting, "changes calls"),
        (averaging, "a change to average"),
        (replacing, "a change to average"),
        (remembering, "a change to last"),
        (lambda model, x, y: classify(model, x * random.random(), y), "drawn only once"),
        (lambda model, x, y: classify(model, x * numpy.random.beta(1, 1), y), "drawn only once"),
        (lambda model, x, y: classify(model, x + torch.rand(6, generator=torch.Generator()), y), "torch.Generator"),
        (lambda model, x, y: model[2](model[0](x).data).sum(), "use .detach()"),
        (in_half_precision, "precision='bf16'"),
        (rounding_unseen, "a write under no_grad"),
        (lambda model, x, y: model(x)[y > 0].sum(), "its size depends on a tensor's values"),
        (lambda model, x, y: model(x).sum() / y.sum().item(), "depends on a tensor's values"),
        (lambda model, x, y: model(x).half().sum(), "dtype=torch.float16"),
        (lambda model, x, y: model(x).max(1).indices.float().mean(), "the indices that max gives"),
        (lambda model, x, y: model(x), r"returns shape [8, 4]"),
        (lambda model, x, y: (classify(model, x, y), 1), "returns tuple"),
        (lambda model, x, y: x.sum(), "none of the model's parameters"),
        (lambda model, x, y: model(x).detach().sum(), "no trained parameter"),
        (lambda x, y: 0, "takes 2 positional arguments"),
        (nn.CrossEntropyLoss(), "a function of the model and a batch"),
    ],
)
def test_a_loss_that_cannot_be_honoured(loss, cause):
    model = mlp()
    model.calls = 0
    model.register_buffer("average", torch.zeros(4))
    assert cause in refusal(model, loss)
    assert not hasattr(model, "last") and not model.average.any()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"devices": "cpu:0"}, "count must be"),
        ({"devices": ["cpu"]}, "devices must be"),
        ({"strategy": "dta"}, "did you mean 'data'"),
        ({"precision": "fp16"}, "fp32, tf32, bf16"),
        ({"microbatches": 9}, "8 samples"),
        ({"clip_norm": float("nan")}, "clip_norm must be"),
        ({"memory_limit": "100B"}, "no plan fits 100 B"),
        ({"topology": "missing.yaml"}, "missing.yaml"),
    ],
)
def test_a_bad_keyword(options, cause):
    assert cause in refusal(mlp(), **options)


def test_weights_that_cannot_train():
    assert "model.float()" in refusal(mlp().bfloat16())
    assert "none of the parameters" in refusal(mlp(), optimizer=sgd(mlp()))
    assert "all frozen" in refusal(nn.Identity(), optimizer=optim.SGD([{"params": []}]))
    assert "soybean.plan" in refusal(mlp().to("meta"))
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    model[1].weight.data = model[0].weight.data
    assert "1.weight, which shares its memory with 0.weight" in refusal(model)


def test_a_hook_that_comes_later_is_refused_too():
    model = mlp()
    step = soybean.parallelize(model, sgd(model), classify, vectors())
    step(*vectors())
    handle = model[0].register_forward_hook(lambda *given: None)
    with pytest.raises(soybean.InputError, match="forward hook"):
        step(*vectors())
    handle.remove()
    step(*vectors())
    step.sync()
    assert len(step._state.updates.optimizer.state) == 4


def test_a_batch_norm_needs_two_values_in_each_micro_batch():
    model = nn.Sequential(mlp(), nn.BatchNorm1d(4))
    step = soybean.parallelize(model, sgd(model), classify, vectors(), microbatches=4)
    with pytest.raises(soybean.InputError, match="only one value for each channel"):
        step(*vectors(7))
