"""soybean.plan, and how a plan shows itself."""

import html
import resource

import pytest
import torch
import transformers
from torch import nn
from twins import classify, mlp, own_loss, sgd, vectors

import soybean


def test_a_model_on_the_meta_device_is_planned_without_its_weights():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=64, **sizes)
        )
    ids = torch.zeros(8, 256, dtype=torch.long)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    plan = soybean.plan(
        model, torch.optim.AdamW(model.parameters()), own_loss, {"input_ids": ids, "labels": ids}, topology="nvlink-8"
    )
    # In KiB. The smallest of its large matrices has 256 MiB.
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 200 * 1024
    assert plan.parameters == sum(p.numel() for p in model.parameters())
    assert plan.devices == 8
    assert plan.bytes_per_step < plan.baselines["data"]["bytes_per_step"]


def test_a_plan_is_that_of_the_step():
    model = mlp()
    arguments = (model, sgd(model), classify, vectors())
    plan = soybean.plan(*arguments, devices="cpu:2", strategy="data")
    assert str(plan) == str(soybean.parallelize(*arguments, devices="cpu:2", strategy="data").plan)
    assert "Sequential: 103 parameters, batch 8, on 2 devices" in str(plan)
    with pytest.raises(AttributeError):
        _ = plan.speed


def test_a_notebook_gets_a_page_in_which_names_stay_text(tmp_path):
    model = nn.Sequential()
    model.add_module('"><script>', mlp())
    plan = soybean.plan(model, sgd(model), classify, vectors(), devices=4)
    plan.save_html(tmp_path / "plan.html")
    page = (tmp_path / "plan.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert html.escape(page) in plan._repr_html_()
