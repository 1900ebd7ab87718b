"""Every formula keeps what PyTorch's does of tiny, huge and infinite values, in its result and in its gradient."""

import math

import pytest
import torch
import torch.nn.functional as F
from families import llama, text
from torch import nn, optim
from twins import check_training, classify, mlp, vectors

import soybean

SIZES = [1e-25, 1e-18, 1e-8, 1e-4, 0.3, 1.5, 7, 17, 30, 80, 110, 1e4, 1e10, 1e18, 1e30, 3e38, math.inf]
VALUES = torch.tensor([0, *SIZES, *(-size for size in SIZES)])
OTHERS = torch.tensor([0, 1e-18, 0.7, -2, 1e18, -math.inf, math.inf])
SHARES = torch.tensor([0, 1e-9, 1e-6, 0.3, 0.9, 1 - 1e-6, 1])
ROW = torch.tensor([1, 0.5, -0.25, 0.8])
APART = {"reduction": "none"}


def with_squares_in_range(x):
    """Only PyTorch's CPU kernels work out a variance in more than float32."""
    return torch.where(x.abs() > 1e-15, x.clamp(-1e18, 1e18), 0)


OF_ONE = {
    **{name: getattr(torch, name) for name in ("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "reciprocal")},
    **{name: getattr(torch, name) for name in ("square", "erf", "abs", "neg", "sigmoid", "tanh", "relu")},
    **{name: getattr(F, name) for name in ("relu6", "silu", "mish", "elu", "selu", "gelu", "leaky_relu")},
    **{name: getattr(F, name) for name in ("softplus", "logsigmoid", "hardswish", "hardsigmoid", "hardtanh")},
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "sharp softplus": lambda x: F.softplus(x, 10, 5),
    "prelu": lambda x: F.prelu(x, x.new_tensor([0.2])),
    "clamp": lambda x: x.clamp(-1, 1e-9),
    "cube": lambda x: x**3,
    "root": lambda x: x**0.5,
    "power of two": lambda x: 2**x,
    "tiny divisor": lambda x: x / 1e-30,
    "masked": lambda x: x.masked_fill(x < 0, 1),
}
OF_TWO = {
    **{name: getattr(torch, name) for name in ["add", "sub", "mul", "div", "maximum", "minimum"]},
    "lerp": lambda x, y: torch.lerp(x, y, 0.8),
    "where": lambda x, y: torch.where(x > y, x, y),
    "glu": lambda x, y: F.glu(torch.stack([y, x], -1)).squeeze(-1),
    "mse": lambda x, y: F.mse_loss(x, y, **APART),
    "l1": lambda x, y: F.l1_loss(x, y, **APART),
    "huber": lambda x, y: F.huber_loss(x, y, **APART),
    "smooth l1": lambda x, y: F.smooth_l1_loss(x, y, beta=0.1, **APART),
    "ranking": lambda x, y: F.margin_ranking_loss(x, y, torch.ones_like(x), 0.1, **APART),
}
OF_A_SHARE = {
    "bce with logits": lambda x, p: F.binary_cross_entropy_with_logits(x, p, **APART),
    "bce": lambda x, p: F.binary_cross_entropy(x.sigmoid(), p, **APART),
    "kl": lambda x, p: F.kl_div(x, p, **APART),
}
OF_A_ROW = {
    **{name: lambda x, name=name: getattr(x, name)(-1) for name in ["softmax", "log_softmax", "logsumexp"]},
    **{name: lambda x, name=name: getattr(x, name)(-1) for name in ["sum", "mean", "amax", "amin"]},
    **{name: lambda x, name=name: getattr(with_squares_in_range(x), name)(-1) for name in ("var", "std")},
    "max": lambda x: x.max(-1).values,
    "norm": lambda x: x.norm(dim=-1),
    "normalize": lambda x: F.normalize(x, dim=-1),
    "cosine": lambda x: F.cosine_similarity(x, ROW.flip(0).to(x.dtype), -1),
    "distance": lambda x: F.pairwise_distance(x, ROW.to(x.dtype)),
    "layer norm": lambda x: F.layer_norm(x, [4]),
    "rms norm": lambda x: F.rms_norm(x, [4], eps=1e-6),
    "group norm": lambda x: F.group_norm(x, 1),
    "pool": lambda x: F.max_pool1d(x[:, None], 2) + F.avg_pool1d(x[:, None], 2),
    "cross entropy": lambda x: F.cross_entropy(x, torch.arange(len(x)) % 2, **APART),
    "soft labels": lambda x: F.cross_entropy(x, ROW.square().to(x.dtype).expand_as(x), **APART),
    "nll": lambda x: F.nll_loss(x, torch.ones(len(x), dtype=torch.long), **APART),
}
FROM_SOFTMAX = {"softmax", "log_softmax", "cross entropy", "soft labels"}


def weighed(y):
    return (y * (torch.arange(y.shape[-1]) % 4 + 1 if y.ndim > 1 else 1)).sum()


def in_pytorch(function, x, *others):
    y = function(x := x.clone().requires_grad_(), *others)
    return y.detach().double(), torch.autograd.grad(weighed(y), x)[0].double()


def in_soybean(function, x, *others):
    def loss(model, x, *others):
        y = function(model[0] + x, *others)
        return weighed(y), {"y": y}

    model, batch = nn.ParameterList([torch.zeros_like(x)]), (x, *others)
    optimizer = optim.SGD(model.parameters(), 0, momentum=0.5)
    step = soybean.parallelize(model, optimizer, loss, batch, devices="cpu:1")
    step(*batch)
    return step.results["y"].double(), optimizer.state[model[0]]["momentum_buffer"].double()


def check(function, *operands, cancels=False):
    """Where PyTorch's float32 and float64 differ, anything between them is right, and NaN sets no bound. A gradient
    that `cancels` keeps the rounding of its terms."""
    runs = in_soybean(function, *operands), in_pytorch(function, *operands)
    runs += (in_pytorch(function, *map(torch.Tensor.double, operands)),)
    has_value = ~runs[1][0].isnan().reshape(len(operands[0]), -1).any(1)
    for ours, single, double, floor in zip(*runs, (1e-33, 2**-20 if cancels else 1e-33), strict=True):
        least, most = torch.minimum(single, double), torch.maximum(single, double)
        # A row's elements share the rounding of its largest.
        size = single.abs().amax(-1, keepdim=True) if single.ndim == 2 else single.abs()
        slack = (2e-5 * size + (most - least) + floor).nan_to_num(0, 0)
        is_right = least.isnan() | ((least - slack <= ours) & (ours <= most + slack))
        wrong = (~is_right.reshape(len(ours), -1).all(1) & has_value).nonzero().flatten()
        assert not [[x[i].tolist() for x in (*operands, ours, single)] for i in wrong]


@pytest.mark.parametrize("name", OF_ONE)
def test_a_function_of_one_element(name):
    check(OF_ONE[name], VALUES)


@pytest.mark.parametrize("name", OF_TWO)
def test_a_function_of_two(name):
    check(OF_TWO[name], *torch.cartesian_prod(VALUES, OTHERS).T.contiguous())


@pytest.mark.parametrize("name", OF_A_SHARE)
def test_a_loss_against_a_probability(name):
    check(OF_A_SHARE[name], *torch.cartesian_prod(VALUES, SHARES).T.contiguous())


@pytest.mark.parametrize("name", OF_A_ROW)
def test_a_function_of_a_row(name):
    one_apart = ROW.repeat(len(VALUES), 1).index_copy(1, torch.tensor([2]), VALUES[:, None])
    check(OF_A_ROW[name], torch.cat([VALUES[:, None] * ROW, one_apart]), cancels=name in FROM_SOFTMAX)


def test_under_bf16_a_cast_to_float_is_kept():
    def loss(model, x):
        return ((model(x).float() + 4096) - 4096).sum()

    model, x = nn.Linear(6, 4), vectors()[0]
    expected = loss(model, x).item()
    step = soybean.parallelize(model, optim.SGD(model.parameters()), loss, x, precision="bf16")
    assert step(x) == pytest.approx(expected, abs=0.05)


def test_under_bf16_a_row_that_is_all_masked_stays_finite():
    model, loss, _ = llama()
    model.set_attn_implementation("eager")
    (batch,) = text()
    batch["attention_mask"] = batch["attention_mask"].flip(1)
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"].cumsum(1) < 2, -100)
    expected = loss(model, batch).item()
    step = soybean.parallelize(model, optim.SGD(model.parameters()), loss, batch, precision="bf16")
    assert step(batch) == pytest.approx(expected, rel=0.02)
    assert all(p.isfinite().all() for p in model.parameters())


def test_whole_numbers_and_float64_from_outputs_are_exact():
    def loss(model, x, y):
        scores = model(x)
        results = {"whole": scores.argmax(1) * (2**40 + 1) // 3, "cut": (scores * 9).long()}
        return F.cross_entropy(scores, y), results | {"double": (scores.detach().double() + 1e12) - 1e12}

    model, batch = mlp(), vectors()
    expected = loss(model, *batch)[1]
    step = soybean.parallelize(model, optim.SGD(model.parameters()), loss, batch)
    step(*batch)
    torch.testing.assert_close(step.results, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("zero", [lambda h: h * 0, lambda h: h[:, :0], lambda h: h.clone().zero_()])
def test_a_gradient_of_zero_still_brings_weight_decay(zero):
    def loss(model, x, y):
        return classify(model[0], x, y) + zero(model[1](x)).sum()

    model = nn.ModuleList([mlp(), mlp()])
    twins = check_training(model, loss, [vectors()] * 2, lambda m: optim.AdamW(m.parameters(), 0.1, weight_decay=1))
    assert model[1][0].weight.norm() < 0.9 * twins.start["1.0.weight"].norm()
