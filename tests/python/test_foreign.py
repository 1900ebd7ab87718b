"""Ops that have no rule, which PyTorch's own kernels compute on a worker's tile."""

import inspect

import pytest
import torch
import torch.nn.functional as F
import torchvision
from test_ops import N, check
from torch import nn
from twins import Twins, check_training, classify, mlp, sgd, values_of, vectors, with_norm

import soybean


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.weight = weight
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -context.weight * gradient, None


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(x, scales):
        return x.tanh() * scales

    @staticmethod
    def setup_context(context, inputs, output):
        context.save_for_backward(*inputs)

    @staticmethod
    def backward(context, gradient):
        x, scales = context.saved_tensors
        return gradient * scales, (gradient * x.tanh()).sum((0, 1))


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return torch.from_numpy(x.detach().numpy().cumsum(0))

    @staticmethod
    def backward(context, gradient):
        return gradient.flip(0).cumsum(0).flip(0)


class Attaching(torch.autograd.Function):
    """As a mixture of experts attaches its balancing loss."""

    @staticmethod
    def forward(context, x, penalty):
        return x

    @staticmethod
    def backward(context, gradient):
        return gradient, torch.ones(())


def lowest_modes(h, weights):
    spectrum = torch.fft.rfft(h)
    kept = torch.zeros_like(spectrum)
    kept[..., :3] = spectrum[..., :3] * torch.view_as_complex(weights.view(3, 2))
    return torch.fft.irfft(kept)


def best_boxes(h):
    corners = h[..., :2].flatten(0, 1)
    kept = torchvision.ops.nms(torch.cat([corners, corners + 1], 1), h[..., 2].flatten(), 0.3)
    return corners[kept].sum(0)


APART = {
    "rows": lambda h, m, i: [h.cumprod(2), h.sort(1).values, h.logcumsumexp(1), h.median(2).values, h.atan2(m.v)],
    "complex numbers": lambda h, m, i: [torch.fft.irfft(torch.fft.rfft(h) * m.v[:4]), torch.fft.fft2(h).abs()],
    "other types": lambda h, m, i: [
        (h.double() * 1e8 + 1e16 - 1e16).float() / 1e8,
        (h.double() @ m.w.double()).float(),
    ],
    "matrices": lambda h, m, i: [torch.linalg.matrix_exp(h[..., :4] / 4), torch.cdist(h, h.flip(2))],
    "images": lambda h, m, i: [F.unfold(h[:, None], 2), F.grid_sample(h[:, None], h.view(N, 4, 3, 2) / 3, "bicubic")],
    "functions": lambda h, m, i: [Reversed.apply(h, 0.5), Scaled.apply(h, m.v)],
    "decomposed": lambda h, m, i: [F.softsign(h), F.tanhshrink(h), h.diff(dim=2), F.softmin(h, 1), h.fliplr()],
}
TOGETHER = {
    "along the batch": lambda h, m, i: [h.cumprod(0), h.sort(0).values, torch.fft.rfft(h, dim=0).real],
    "as a whole": lambda h, m, i: [h.median(), torch.linalg.svdvals(h[:, 0])],
    "outside PyTorch": lambda h, m, i: [ThroughNumpy.apply(h)],
    "a size from the model": lambda h, m, i: [h[h > 0].sum(), h.masked_select(h < m.v).square().mean()],
    "a spectrum written in place": lambda h, m, i: [lowest_modes(h, m.v)],
    "bags": lambda h, m, i: [F.embedding_bag(i.flatten(), m.w, torch.tensor([0, 3, 3, 9])) * h[0]],
    "sparse gradients": lambda h, m, i: [F.embedding(i, m.w, sparse=True) * h.roll(1, 0)],
    "a sparse matrix": lambda h, m, i: [
        torch.sparse.mm(i.T.float().to_sparse(), h[:, 0]),
        i.T.float().to_sparse_csr() @ h[:, 1],
    ],
    "another library's op": lambda h, m, i: [best_boxes(h)],
    "a loss that is attached": lambda h, m, i: [Attaching.apply(h.detach(), h.square().mean())],
}


@pytest.mark.parametrize("name", APART)
def test_an_op_on_each_sample(name):
    check(APART[name], devices="cpu:3", strategy="random:4", microbatches=2)
    check(APART[name], devices="cpu:2", strategy="data")


@pytest.mark.parametrize("name", TOGETHER)
@pytest.mark.parametrize("strategy", ["data", "random:2"])
def test_an_op_in_which_samples_meet(name, strategy):
    check(TOGETHER[name], devices="cpu:3", strategy=strategy)


def shifted(x):
    """No probe's values are so large."""
    return x + x.roll(1, 0) * (x > 100)


class MixingByValues(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return shifted(x)

    @staticmethod
    def backward(context, gradient):
        return gradient


class MixingByBranch(MixingByValues):
    @staticmethod
    def forward(context, x):
        return x - x.mean(0) if x.max() > 100 else x.clone()


@torch.library.custom_op("tests::shifted", mutates_args=())
def mixing_op(x: torch.Tensor) -> torch.Tensor:
    return shifted(x)


mixing_op.register_autograd(lambda context, gradient: gradient)


@pytest.mark.parametrize("op", [MixingByValues.apply, MixingByBranch.apply, mixing_op])
def test_an_op_that_mixes_samples_only_for_some_values_is_not_split(op):
    def loss(model, x, y):
        return F.cross_entropy(op(model(x) * 1000) / 1000, y)

    twins = check_training(mlp(), loss, [vectors(), vectors()], strategy="data")
    assert [op["split_by_sample"] for op in twins.step.plan.pytorch_ops] == [False]


class Recurrent(nn.Module):
    def __init__(self, kind, packs):
        super().__init__()
        self.first, self.layers, self.packs = nn.Linear(3, 4), kind(4, 4, 2), packs

    def forward(self, x, lengths):
        if not self.packs:
            return self.layers(self.first(x).transpose(0, 1))[0][-1]
        packed = nn.utils.rnn.pack_padded_sequence(self.first(x), lengths, batch_first=True, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(self.layers(packed)[0])[0].sum(0)


@pytest.mark.parametrize(("kind", "packs"), [(nn.GRU, False), (nn.RNN, False), (nn.LSTM, True)])
def test_recurrent_layers(kind, packs):
    batches = [(torch.randn(n, 6, 3), torch.randint(1, 7, (n,)), torch.randint(4, (n,))) for n in (5, 5, 3)]
    twins = check_training(Recurrent(kind, packs), lambda m, x, n, y: F.cross_entropy(m(x, n), y), batches)
    assert packs or all(op["split_by_sample"] for op in twins.step.plan.pytorch_ops)


def test_the_plan_lists_them():
    def loss(model, x, y):
        return F.cross_entropy(model(x).cumprod(1), y)

    plan = Twins(mlp(), loss, vectors()).step.plan
    [op] = plan.pytorch_ops
    assert op["op"] == "cumprod" and 0 < op["share"] <= 1
    assert f"cumprod \u00d7 1, split by sample, at {__file__}:{inspect.getsourcelines(loss)[1] + 1}" in str(plan)


def factorising(model, x, y, shift):
    scores = model(x)
    return F.cross_entropy(scores, y) + torch.linalg.cholesky(scores.T @ scores + shift * torch.eye(4)).sum() / 10


@pytest.mark.parametrize("strategy", ["data", "pipeline"])
def test_an_error_inside_names_the_line_and_loses_nothing(strategy):
    twins = Twins(with_norm(), factorising, (*vectors(), 1.0), strategy=strategy, clip_norm=0.5)
    twins.train((*vectors(), 1.0), (*vectors(), 2.0))
    with pytest.raises(soybean.InputError, match=r"test_foreign.py:\d+: .*not positive-definite"):
        twins.step(*vectors(), -1000.0)
    assert twins.step.steps == 2
    twins.train((*vectors(), 1.0))
    twins.check()


def test_under_a_prepared_model():
    def train(is_ours):
        torch.manual_seed(0)
        optimizer = sgd(model := mlp())
        if is_ours:
            soybean.prepare(model, optimizer, devices="cpu:2", strategy="data")
        for weight in (0.1, 0.2, 0.3):
            for _ in range(2):
                Reversed.apply(model(vectors()[0]), weight).sort().values[:, 0].double().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return values_of(model)

    torch.testing.assert_close(train(True), train(False))


def test_a_function_that_reaches_past_its_arguments_is_refused():
    model = mlp()

    class Reaching(Attaching):
        @staticmethod
        def forward(context, x):
            return x * model[2].bias

    with pytest.raises(soybean.InputError, match="not among its arguments"):
        soybean.parallelize(model, sgd(model), lambda m, x, y: Reaching.apply(m(x)).sum(), vectors())
    soybean.parallelize(model, sgd(model), classify, vectors())(*vectors())


def observed():
    return torch.ao.quantization.FusedMovingAvgObsFakeQuantize()


@pytest.mark.parametrize("make_layer", [lambda: nn.InstanceNorm1d(3, affine=True, track_running_stats=True), observed])
def test_an_op_that_changes_its_buffers_does_so_once(make_layer):
    model = nn.Sequential(nn.Linear(6, 12), nn.Unflatten(1, (3, 4)), make_layer(), nn.Flatten(), nn.Linear(12, 4))
    twins = Twins(model, classify, vectors(), strategy="data")
    twins.train(vectors(), vectors(), vectors(5))
    torch.testing.assert_close(values_of(model), values_of(twins.twin))


def test_a_function_of_pytorchs_sees_which_tensors_require_a_gradient():
    def loss(model, x, y):
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=2)
        return F.linear_cross_entropy(model[0](x), model[2].weight, y, options=options)

    check_training(mlp(), loss, [vectors(), vectors()])


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW])
def test_a_weight_that_is_infinite_stays_so(kind):
    model = mlp()
    model[2].bias.data[0] = -torch.inf
    twins = Twins(model, classify, (x := vectors()[0], y := torch.ones(8).long()), lambda m: kind(m.parameters()))
    twins.train((x, y), (x, y))
    torch.testing.assert_close(values_of(model), values_of(twins.twin))


class Banking(torch.autograd.Function):
    @staticmethod
    def forward(context, x, bank):
        context.bank = bank
        return x + bank

    @staticmethod
    def backward(context, gradient):
        context.bank.data.add_(1)
        return gradient, None


class Counting(Attaching):
    calls = 0

    @staticmethod
    def forward(context, x, other):
        Counting.calls += 1
        return x * Counting.calls


@pytest.mark.parametrize(
    ("function", "cause"), [(Banking, "writes to a parameter, a buffer"), (Counting, "Python object")]
)
def test_a_function_with_side_effects_is_refused(function, cause):
    model, bank = mlp(), torch.zeros(())
    with pytest.raises(soybean.InputError, match=cause):
        soybean.parallelize(model, sgd(model), lambda m, x, y: function.apply(m(x), bank).sum(), vectors())
    assert bank == 0
