"""A small run with all that a checkpoint must carry, for the tests of step.save."""

import torch
import torch.nn.functional as F

import soybean


class Net(torch.nn.Module):
    """It has a tie, a frozen layer, a scalar, running statistics, a buffer that it moves itself, and dropout."""

    def __init__(self, width=12):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 5, 3, bias=False)
        self.norm = torch.nn.BatchNorm2d(5)
        self.frozen = torch.nn.Linear(20, width).requires_grad_(False)
        self.first, self.second = torch.nn.Linear(width, width), torch.nn.Linear(width, width)
        self.second.weight = self.first.weight
        self.scale = torch.nn.Parameter(torch.tensor(1.5))
        self.register_buffer("centre", torch.zeros(3, 1, 1))

    def forward(self, x):
        if self.training:
            self.centre.lerp_(x.mean((0, 2, 3))[:, None, None], 0.1)
        x = self.frozen(self.norm(self.conv(x - self.centre)).tanh().flatten(1))
        return self.scale * self.second(F.dropout(self.first(x).tanh(), 0.25, self.training))


def adam(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.003)


def batch_of(number):
    noise = torch.Generator().manual_seed(number)
    return torch.randn(6, 3, 4, 4, generator=noise), torch.randint(12, (6,), generator=noise)


class Resumable:
    """Runs with other `seed`s differ in their dropout and in all but their frozen weights."""

    def __init__(self, seed=0, make_optimizer=adam, width=12, **options):
        torch.manual_seed(0)
        frozen = Net(width).frozen
        torch.manual_seed(seed)
        self.model = Net(width)
        self.model.frozen = frozen
        self.optimizer = make_optimizer(self.model)
        options = {"devices": "cpu", "threads": 1} | options
        self.step = soybean.parallelize(
            self.model, self.optimizer, lambda model, x, y: F.cross_entropy(model(x), y), batch_of(0), **options
        )

    def train(self, steps):
        for _ in range(steps):
            self.step(*batch_of(self.step.steps))
        return self

    def own_values(self):
        """Copies of the model's and the optimizer's tensors, as this rank finds them."""
        values = dict(self.model.state_dict())
        for name, parameter in self.model.named_parameters():
            values |= {f"{name}.{key}": x for key, x in self.optimizer.state.get(parameter, {}).items()}
        return {name: x.detach().clone() for name, x in values.items()}

    def values(self):
        self.step.sync()
        return self.own_values()


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def assert_agree(ours, theirs):
    """As runs under different plans do."""
    assert ours.keys() == theirs.keys()
    for name, x in theirs.items():
        assert (ours[name].double() - x.double()).norm() <= 1e-4 * x.double().norm(), name
