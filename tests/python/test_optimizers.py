"""Optimizers that the engine does not have, under parallelize."""

import copy
import functools
import types

import pytest
from torch import optim
from twins import Twins, assert_same_changes, classify, mlp, sgd, values_of, vectors

import soybean


def step_and_clamp(self):
    optim.AdamW.step(self)
    for parameter in self.param_groups[0]["params"]:
        parameter.data.clamp_(-0.3, 0.3)


def patched(model):
    optimizer = optim.AdamW(model.parameters(), 0.05, eps=1e-4)
    optimizer.step = types.MethodType(step_and_clamp, optimizer)
    return optimizer


def subclass(model):
    step = functools.wraps(optim.AdamW.step)(lambda self: step_and_clamp(self))
    return type("Clamping", (optim.AdamW,), {"step": step})(model.parameters(), 0.05, eps=1e-4)


def triple_a_gradient(optimizer, args, kwargs):
    optimizer.param_groups[0]["params"][0].grad.mul_(3)


def hooked(model):
    (optimizer := sgd(model)).register_step_pre_hook(triple_a_gradient)
    return optimizer


class Wrapper(optim.Optimizer):
    def __init__(self, *inner):
        self.inner, self.state, self.defaults = inner, inner[0].state, inner[0].defaults
        self.param_groups = [group for each in inner for group in each.param_groups]

    def step(self):
        for each in self.inner:
            each.step()

    def zero_grad(self):
        for each in self.inner:
            each.zero_grad()


@pytest.mark.parametrize(
    "make_optimizer",
    [
        patched,
        subclass,
        hooked,
        lambda model: Wrapper(sgd(model)),
        lambda model: optim.Adam(model.parameters(), amsgrad=True),
    ],
)
def test_it_runs_as_it_is(make_optimizer):
    twins = Twins(mlp(), classify, vectors(), make_optimizer, clip_norm=0.2, strategy="fsdp")
    twins.train(vectors(), vectors(5), vectors())
    twins.check()
    assert twins.step.steps == 3 and twins.step.grad_norm > 0.2 and twins.step.verify(*vectors())
    assert all(parameter.grad is None for parameter in twins.model.parameters())
    with pytest.raises(soybean.InputError, match="save the state_dicts"):
        twins.step.save("nowhere")


def test_muon_beside_adamw():
    def optimizers_of(model):
        weights, biases = ([p for p in model.parameters() if p.ndim == rank] for rank in (2, 1))
        return [optim.Muon(weights, 0.02), optim.AdamW(biases, 0.01)]

    model = mlp()
    twin, start, batch = copy.deepcopy(model), values_of(model), vectors()
    soybean.parallelize(model, optimizers_of(model), classify, batch, devices="cpu:2")(*batch)
    classify(twin, *batch).backward()
    Wrapper(*optimizers_of(twin)).step()
    # Muon rounds the gradient to bfloat16.
    assert_same_changes(start, values_of(model), values_of(twin), 2**-5)


def test_a_hook_may_come_later():
    twins = Twins(mlp(), classify, vectors())
    twins.train(vectors(), vectors())
    for _, optimizer in twins.pairs():
        optimizer.register_step_pre_hook(triple_a_gradient)
    twins.train(vectors(), vectors())
    twins.check()
    assert twins.step.steps == 4


def test_the_plan_counts_what_it_copies_and_keeps():
    model = mlp()
    size = sum(p.nbytes for p in model.parameters())
    own, other = (
        soybean.plan(model, kind(model.parameters()), classify, vectors()) for kind in (optim.SGD, optim.Rprop)
    )
    assert (own.optimizer_bytes_per_step, other.optimizer_bytes_per_step) == (0, 2 * size)
    assert other.host_bytes == own.host_bytes + 3 * size
    assert "PyTorch runs the optimizer" in str(other) and "PyTorch runs" not in str(own)
