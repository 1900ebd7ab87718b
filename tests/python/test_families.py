"""Each family gives PyTorch's updates, whatever the plan."""

import pytest
from families import FAMILIES, bert, gpt2, llama, vit
from support import Twins, check_training

PLANS = [("cpu:1", "auto"), ("cpu:2", "random:{}"), ("cpu:3", "auto"), ("cpu:4", "random:{}")]


@pytest.mark.parametrize("plan", range(len(PLANS)))
@pytest.mark.parametrize("family", FAMILIES)
def test_updates_are_pytorchs(family, plan):
    model, loss, batch = family()
    devices, strategy = PLANS[plan]
    check_training(model, loss, [batch()], devices=devices, strategy=strategy.format(FAMILIES.index(family) + plan))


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
    assert not [op for op in ops if f":{op}." not in graph]
    assert not [op for op in ("softmax", "matmul", "power") if f":{op}." in graph]
