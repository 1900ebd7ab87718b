"""Experts and scans, in the forms that fine-tuning gives them."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from families import WORDS, llama, text
from narrow import Pair, dequantised, trained_of, with_lora
from twins import check_training, own_loss
from wide_families import causal, llava, qwen2_5_vl

import soybean


def ops_of(plan):
    return set(re.findall(r"= (\w+)\(", plan.graph))


@pytest.mark.parametrize("strategy", ["data", "tensor", "fsdp", "pipeline"])
def test_all_tokens_go_to_the_same_experts(strategy):
    model, loss, batch = causal("deepseek_v3", n_group=1)
    for layer in model.model.layers[1:]:
        layer.mlp.gate.e_score_correction_bias[3:5] = 100
    check_training(model, loss, [batch(), batch(3, 5)], strategy=strategy)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize(("quantize", "strategy"), [(None, "random:1"), ("nf4", "tensor"), ("nf4", "random:2")])
def test_adapters_on_experts_of_16_or_4_bits(kind, quantize, strategy):
    sizes = {"hidden_size": 64, "moe_intermediate_size" if kind == "qwen3_moe" else "intermediate_size": 128}
    model = causal(kind, **sizes)[0].to(torch.bfloat16)
    twin = copy.deepcopy(model).float()
    for name, x in twin.named_parameters() if quantize else ():
        if re.search(r"_proj(\.weight)?$", name):
            x.data = dequantised(x)
    config = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "lora_alpha": 6}
    model, twin = (with_lora(each, target_modules=["q_proj"], **config) for each in (model, twin))
    twin.load_state_dict(trained_of(model), strict=False)
    pair = Pair(model, twin, own_loss, text, quantize=quantize, devices="cpu:2", strategy=strategy)
    pair.check()
    # No op makes a matrix for every expert.
    assert "experts" in ops_of(pair.step.plan) and not ops_of(pair.step.plan) & {"matmul", "from_nf4"}


def test_adapters_on_experts_leave_the_frozen_weights_where_they_are():
    model = with_lora(causal("qwen3_moe")[0], target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    optimizer, batch = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], 0.1), text()
    step = soybean.parallelize(model, optimizer, own_loss, batch)
    step(*batch)
    with torch.profiler.profile(record_shapes=True) as profile:
        step(*batch)
    shape = list(model.base_model.model.model.layers[0].mlp.experts.base_layer.down_proj.shape)
    touched = {event.name for event in profile.events() if shape in event.input_shapes}
    assert touched and not touched & {"aten::clone", "aten::copy_"}


@pytest.mark.parametrize("kind", ["qwen3_5_text", "mamba2"])
def test_no_state_passes_between_packed_documents(kind):
    lengths = [5, 1, 70, 9]
    ids = torch.randint(3, WORDS, (1, sum(lengths)))
    ends = F.pad(torch.tensor(lengths).cumsum(0), (1, 0)).int()
    packing = {
        "position_ids": torch.cat(list(map(torch.arange, lengths)))[None],
        "seq_idx": torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[None].int(),
        "cu_seq_lens_q": ends,
    }

    def loss(model, ids):
        if model is not ours:
            logits = torch.cat([model(part, use_cache=False).logits for part in ids.split(lengths, 1)], 1)
        else:
            logits = model(ids, use_cache=False, **packing).logits
        return F.cross_entropy(logits[0], ids[0].roll(1))

    ours = causal(kind)[0]
    check_training(ours, loss, [(ids,)], strategy="random:1")


@pytest.mark.parametrize("family", [llava, qwen2_5_vl])
def test_the_images_differ_from_batch_to_batch(family):
    model, loss, batch = family()
    check_training(model, loss, [batch(4), batch(4), batch(2), text(3)], strategy="random:5")


@pytest.mark.parametrize("options", [{"microbatches": 3}, {"strategy": "pipeline"}, {"strategy": "data"}])
def test_a_loss_on_pairs_runs_in_parts(options):
    def preference(model, batch, margins):
        logs = model(batch["input_ids"]).logits.log_softmax(-1).gather(2, batch["input_ids"][..., None]).sum((1, 2))
        chosen, rejected = logs.chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected) - margins).mean()

    model, _, batch = llama()
    check_training(model, preference, [(*batch(12), torch.randn(6)) for _ in range(2)], **options)


def test_verify_knows_the_blocks():
    for kind in ("gpt_oss", "qwen3_5_text"):
        model, loss, make_batch = causal(kind)
        batch = make_batch()
        assert soybean.parallelize(model, torch.optim.SGD(model.parameters()), loss, batch).verify(*batch)


def test_sinks_under_a_mask_from_the_model():
    model, loss, batch = causal("hy_v4")
    check_training(model, loss, [batch()])
