"""Each family gives PyTorch's updates, whatever the plan."""

import re

import pytest
from families import FAMILIES, bert, check_family, gpt2, llama, vit
from twins import Twins
from wide_families import WIDE_FAMILIES, deepseek_v3, gpt_oss, mamba2, qwen3_5, qwen3_moe

PLANS = [("cpu:1", "auto"), ("cpu:2", "random:{}"), ("cpu:3", "auto"), ("cpu:4", "random:{}")]


@pytest.mark.parametrize("plan", range(len(PLANS)))
@pytest.mark.parametrize("family", FAMILIES)
def test_updates_are_pytorchs(family, plan):
    devices, strategy = PLANS[plan]
    check_family(family, devices=devices, strategy=strategy.format(FAMILIES.index(family) + plan))


@pytest.mark.parametrize("plan", range(len(PLANS)))
@pytest.mark.parametrize("family", WIDE_FAMILIES)
def test_so_are_those_with_experts_scans_and_pytorchs_kernels(family, plan):
    devices, strategy = PLANS[plan]
    check_family(family, devices=devices, strategy=strategy.format(WIDE_FAMILIES.index(family) + plan))


@pytest.mark.parametrize(
    ("family", "ops"),
    [
        (qwen3_moe, {"experts"}),
        (deepseek_v3, {"experts", "attention"}),
        (gpt_oss, {"experts", "attention"}),
        (qwen3_5, {"scan", "attention"}),
        (mamba2, {"scan"}),
    ],
)
def test_their_blocks_are_the_engines_own(family, ops):
    model, loss, batch = family()
    plan = Twins(model, loss, batch(), devices="cpu:1").step.plan
    assert ops <= set(re.findall(r"= (\w+)\(", plan.graph)) and not plan.pytorch_ops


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
