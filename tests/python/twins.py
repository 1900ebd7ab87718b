"""Trains a model twice, in PyTorch and in SoyBean, and compares what changed."""

import copy

import torch
import torch.nn.functional as F

import soybean

TOLERANCE = 1e-3


def classify(model, x, y):
    return F.cross_entropy(model(x), y)


def own_loss(model, batch):
    return model(**batch).loss


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.02, momentum=0.9)


def disturbed(model):
    """Weights that start at zero or one, as biases and layer scales do, would hide faults."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.numel() == 1 or parameter.std() == 0:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.Tanh(), torch.nn.Linear(9, 4))


def with_norm():
    return torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.BatchNorm1d(9), torch.nn.Linear(9, 4))


def vectors(samples=8):
    return torch.randn(samples, 6), torch.randint(4, (samples,))


def pytorch_step(model, optimizer, loss, batch, clip_norm=None):
    optimizer.zero_grad()
    value = loss(model, *batch)
    value.backward()
    if clip_norm:
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
    optimizer.step()
    return value.item()


class PlainStep:
    """What a Step stands for."""

    def __init__(self, model, optimizer, loss, example=None, clip_norm=None, **placement):
        self.model, self.optimizer, self.loss, self.clip_norm = model, optimizer, loss, clip_norm

    def value_of(self, batch):
        returned = self.loss(self.model, *batch)
        value, self.results = returned if isinstance(returned, tuple) else (returned, {})
        return value

    def __call__(self, *batch):
        (value := self.value_of(batch)).backward()
        if self.clip_norm:
            trained = [p for group in self.optimizer.param_groups for p in group["params"]]
            torch.nn.utils.clip_grad_norm_(trained, self.clip_norm)
        self.optimizer.step()
        self.model.zero_grad()
        return value.item()

    def evaluate(self, *batch):
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        with torch.no_grad():
            value = self.value_of(batch).item()
        for module, mode in modes.items():
            module.training = mode
        return value

    def sync(self):
        pass

    def verify(self, *batch):
        pass


def values_of(model):
    return {name: x.detach().clone() for name, x in model.state_dict().items()}


def assert_same_changes(start, ours, theirs, tolerance=TOLERANCE):
    """Tensor by tensor. The floor is for a gradient that is only rounding, and for the last bit of a weight."""
    changes = {name: theirs[name].double() - x.double() for name, x in start.items()}
    total = torch.stack(
        [change.norm() for name, change in changes.items() if "running" not in name and start[name].is_floating_point()]
    ).norm()
    assert total > 0
    for name, change in changes.items():
        distance = (ours[name].double() - theirs[name].double()).norm()
        assert distance <= tolerance * (change.norm() + 1e-3 * total) + 2e-7 * start[name].double().norm(), name


class Twins:
    """A model for SoyBean to train, and a copy for PyTorch."""

    def __init__(self, model, loss, example, make_optimizer=sgd, **options):
        self.model, self.loss, self.start = model, loss, values_of(model)
        self.twin = copy.deepcopy(model)
        self.optimizer, self.twins_optimizer = make_optimizer(model), make_optimizer(self.twin)
        self.clip_norm = options.get("clip_norm")
        self.step = soybean.parallelize(model, self.optimizer, loss, example, **{"devices": "cpu:2"} | options)

    def pairs(self):
        return (self.model, self.optimizer), (self.twin, self.twins_optimizer)

    def train(self, *batches):
        for batch in batches:
            with torch.random.fork_rng():
                expected = pytorch_step(self.twin, self.twins_optimizer, self.loss, batch, self.clip_norm)
            assert abs(self.step(*batch) - expected) <= 1e-4 * max(abs(expected), 1)

    def check(self):
        if soybean.ranks() > 1:
            self.step.sync()
        assert_same_changes(self.start, values_of(self.model), values_of(self.twin))


def check_training(model, loss, batches, make_optimizer=sgd, **options):
    twins = Twins(model, loss, batches[0], make_optimizer, **options)
    twins.train(*batches)
    twins.check()
    return twins
