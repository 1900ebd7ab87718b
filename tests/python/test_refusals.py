"""Nothing is silently different from PyTorch."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from twins import Twins, classify, mlp, pytorch_step, sgd, values_of, vectors, with_norm

import soybean


def refusal(model, loss=classify, optimizer=None, example=None, **options):
    with pytest.raises(soybean.InputError) as caught:
        soybean.parallelize(model, optimizer or sgd(model), loss, example or vectors(), **options)
    assert isinstance(caught.value, ValueError)
    return str(caught.value)


def line_of(function, offset=0):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + offset}"


def test_all_causes_come_at_once_with_their_lines(capfd):
    def loss(model, x, y):
        scores = model(x)
        scores.register_hook(print)
        scores.retain_grad()
        return F.cross_entropy(scores, y)

    def logs(*given):
        pass

    model = mlp()
    model[2].register_full_backward_hook(logs)
    model[2].bias.register_hook(logs)
    message = refusal(model, loss)
    for cause, line in [
        ("a hook on a tensor's gradient", line_of(loss, 2) + ": scores.register_hook(print)"),
        ("no tensor gets a .grad", line_of(loss, 3)),
        ("a backward hook on 2", line_of(logs)),
        ("a hook on the gradient of 2.bias", line_of(logs)),
    ]:
        assert f"{cause}\n    at {line}" in message
    assert capfd.readouterr() == ("", "")


def changing_a_used_weight(model, x, y):
    loss = classify(model, x, y)
    model[2].weight.data.mul_(2)
    return loss


def freezing_a_used_weight(model, x, y):
    loss = classify(model, x, y)
    model[0].requires_grad_(False)
    return loss


def writing_through_numpy(model, x, y):
    (scores := model(x)).detach().numpy()[:] *= 2
    return F.cross_entropy(scores, y)


def penalising_a_gradient(model, x, y):
    return torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)[0].square().sum()


def in_half_precision(model, x, y):
    with torch.autocast("cpu"):
        return classify(model, x, y)


def rounding_unseen(model, x, y):
    scores = model(x).tanh()
    with torch.no_grad():
        scores.clamp_(-1, 1)
    return F.cross_entropy(scores, y)


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (in_half_precision, "precision='bf16'"),
        (rounding_unseen, "a write that autograd does not see"),
        (changing_a_used_weight, "a change to 2.weight after the loss has used it"),
        (freezing_a_used_weight, "freezing 0.weight after"),
        (writing_through_numpy, "a write to the array"),
        (penalising_a_gradient, "a backward pass inside the loss"),
        (lambda model, x, y: torch.add(model(x).detach(), 1, out=torch.empty(0)), "out="),
        (lambda model, x, y: model(x).argmax(1).float().mean(), "no trained parameter"),
        (lambda model, x, y: torch.vmap(model)(x).sum(), "torch.func"),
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
    start = values_of(model)
    assert cause in refusal(model, loss)
    torch.testing.assert_close(values_of(model), start, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"devices": "cpu:0"}, "count must be"),
        ({"devices": ["cpu"]}, "devices must be"),
        ({"strategy": "dta"}, "did you mean 'data'"),
        ({"precision": "fp16"}, "fp32, tf32, bf16"),
        ({"threads": 10**6}, "threads must be"),
        ({"timeout": 0}, "timeout must be"),
        ({"microbatches": 9}, "8 samples"),
        ({"clip_norm": float("nan")}, "clip_norm must be"),
        ({"memory_limit": "100B"}, "no plan fits 100 B"),
        ({"topology": "missing.yaml"}, "missing.yaml"),
    ],
)
def test_a_bad_keyword(options, cause):
    assert cause in refusal(mlp(), **options)


def test_weights_that_cannot_train():
    assert "weights of type torch.float64" in refusal(mlp().double())
    assert "none of the parameters" in refusal(mlp(), optimizer=sgd(mlp()))
    assert "all frozen" in refusal(nn.Identity(), optimizer=optim.SGD([{"params": []}]))
    assert "soybean.plan" in refusal(mlp().to("meta"))
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    model[1].weight.data = model[0].weight.data
    assert "1.weight, which shares its memory with 0.weight" in refusal(model)


@pytest.mark.parametrize(
    "add_hook",
    [
        lambda model, optimizer: model[2].register_full_backward_hook(print),
        lambda model, optimizer: model[2].register_backward_hook(print),
        lambda model, optimizer: model[0].weight.register_hook(print),
        lambda model, optimizer: model[0].weight.register_post_accumulate_grad_hook(print),
    ],
)
def test_a_hook_that_comes_later_is_refused_too(add_hook):
    twins = Twins(mlp(), classify, vectors())
    twins.train(vectors(), vectors())
    with add_hook(twins.model, twins.optimizer), pytest.raises(soybean.InputError, match="hook"):
        twins.step(*vectors())
    twins.train(vectors())
    twins.check()


@pytest.mark.parametrize("use", [torch.Tensor.tolist, lambda x: x.sum().item()])
def test_a_statistic_that_the_step_has_moved(use):
    assert "after the step" in refusal(with_norm(), lambda m, x, y: (classify(m, x, y), use(m[1].running_mean))[0])


def test_another_optimizer_is_told_that_it_has_no_gradients():
    model = mlp()
    step = soybean.parallelize(model, own := sgd(model[0]), classify, vectors())
    step(*vectors())
    with pytest.raises(soybean.InputError, match="has no gradients"):
        (other := sgd(model[2])).step()
    own.step()
    pytorch_step(model, other, classify, vectors())


def test_weights_that_come_to_share_memory():
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 4))
    step = soybean.parallelize(model, sgd(model), classify, vectors())
    step(*vectors())
    model[1].weight.data = model[0].weight.data[2:]
    with pytest.raises(soybean.InputError, match="shares its memory"):
        step(*vectors())


def test_a_tensor_that_was_computed_from_a_weight_outside_the_loss():
    model = mlp()
    scale = model[0].weight.norm()
    assert "from 0.weight outside the loss" in refusal(model, lambda m, x, y: classify(m, x, y) * scale)


def test_a_batch_norm_needs_two_values_in_each_micro_batch():
    model = nn.Sequential(mlp(), nn.BatchNorm1d(4))
    step = soybean.parallelize(model, sgd(model), classify, vectors(), microbatches=4)
    with pytest.raises(soybean.InputError, match="only one value for each channel"):
        step(*vectors(7))
