"""Each family gives PyTorch's updates, whatever the plan."""

import re

import pytest
from families import FAMILIES, bert, check_family, gpt2, llama, vit
from twins import Twins

PLANS = [("cpu:1", "auto"), ("cpu:2", "random:{}"), ("cpu:3", "auto"), ("cpu:4", "random:{}")]


@pytest.mark.parametrize("plan", range(len(PLANS)))
@pytest.mark.parametrize("family", FAMILIES)
def test_updates_are_pytorchs(family, plan):
    devices, strategy = PLANS[plan]
    check_family(family, devices=devices, strategy=strategy.format(FAMILIES.index(family) + plan))


@pytest.mark.parametrize(
    ("family", "ops"),
    [
        (gpt2, {"attention", "head", "gelu_tanh", "unbind"}),
        (llama, {"attention", "head", "rms_norm", "rotary"}),
        (bert, {"attention", "layer_norm"}),
        (vit, {"attention", "unbind"}),
    ],
)
def test_transformers_get_the_fused_ops(family, ops):
    model, loss, batch = family()
    graph = Twins(model, loss, batch(), devices="cpu:1").step.plan.graph
    found = set(re.findall(r"= (\w+)\(", graph))
    assert ops <= found
    assert not found & {"softmax", "matmul", "power", "split", "concat"} - ({"concat"} if family is vit else set())
