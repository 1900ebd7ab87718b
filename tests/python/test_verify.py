"""verify never says "agrees" of a step that is wrong."""

import copy

import pytest
import torch
import torchvision
from families import gpt2, llama
from torch import nn, optim
from twins import classify, disturbed, mlp, values_of, vectors, with_norm

import soybean
from soybean._live import this_thread

FAULTS = {"halved": 0.5, "doubled": 2.0, "negated": -1.0, "missing": 0.0}


def resnet50():
    model = disturbed(torchvision.models.resnet50(num_classes=5))
    return model, classify, lambda: (torch.randn(4, 3, 32, 32), torch.randint(5, (4,)))


def with_fault(loss, name):
    """A loss whose last argument multiplies one gradient, in the engine alone."""

    def faulty(model, *batch):
        *batch, factor = batch
        if this_thread.recorder is None or factor == 1:
            return loss(model, *batch)
        weight = model.get_parameter(name)
        wrong = {name: weight.detach() + factor * (weight - weight.detach())}
        return loss(lambda *given, **named: torch.func.functional_call(model, wrong, given, named), *batch)

    return faulty


def verdict_of(step, *batch):
    try:
        return step.verify(*batch).verdict
    except soybean.RunError:
        return "differs"


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("family", "name"), [(llama, "model.layers.1.input_layernorm.weight"), (resnet50, "layer2.1.bn2.bias")]
)
def test_a_planted_fault_is_never_agreed_with(family, name, precision):
    model, loss, make_batch = family()
    batch, optimizer = make_batch(), optim.SGD(model.parameters(), 0)
    step = soybean.parallelize(model, optimizer, with_fault(loss, name), (*batch, 1), precision=precision)
    is_sharp = family is llama and precision == "fp32"
    assert verdict_of(step, *batch, 1) in (["agrees"] if is_sharp else ["agrees", "inconclusive"])
    for fault, factor in FAULTS.items():
        assert verdict_of(step, *batch, factor) in (["differs"] if family is llama else ["differs", "inconclusive"]), (
            fault
        )


@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW])
def test_a_gradient_that_is_wrong_by_a_hundredth_is_named(kind):
    model = mlp()
    step = soybean.parallelize(model, kind(model.parameters()), with_fault(classify, "0.bias"), (*vectors(), 1))
    verification = step.verify(*vectors(), 1)
    assert verification and verification.error < 1e-4 and max(verification.allowances.values()) < 0.01
    with pytest.raises(soybean.RunError, match=r"differs from PyTorch's.* in the gradient of 0\.bias"):
        step.verify(*vectors(), 1.01)


def test_a_gradient_that_is_only_rounding_is_no_fault():
    model = with_norm()
    assert soybean.parallelize(model, optim.Adam(model.parameters()), classify, vectors()).verify(*vectors())


def test_where_rounding_hides_much_the_answer_is_inconclusive():
    model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(6, 6), nn.BatchNorm1d(6), nn.ReLU())))
    step = soybean.parallelize(model, optim.SGD(model.parameters()), classify, vectors(3), precision="bf16")
    verification = step.verify(*vectors(3))
    assert not verification and "inconclusive" in str(verification)


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_verify_allows_for_dropout_and_changes_nothing(precision):
    model, loss, batch = gpt2(resid_pdrop=0.2, attn_pdrop=0.2)
    batches = [batch(), batch()]

    def train(verifies):
        own = copy.deepcopy(model)
        step = soybean.parallelize(
            own, optim.AdamW(own.parameters()), loss, batches[0], devices="cpu:2", precision=precision
        )
        for each in batches:
            assert not verifies or step.verify(*each) or precision
            step(*each)
        return values_of(own)

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)
