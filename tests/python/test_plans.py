"""soybean.plan, and how a plan shows itself."""

import html
import json
import resource

import peft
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


def planned_lora(batch, **options):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 6, "num_attention_heads": 16}
    with torch.device("meta"):
        base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False))
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
    optimizer = torch.optim.AdamW(x for x in model.parameters() if x.requires_grad)
    return model, soybean.plan(model, optimizer, own_loss, batch | {"labels": batch["input_ids"]}, **options)


def test_a_plan_is_short_counts_frozen_weights_and_speaks_python():
    model, plan = planned_lora({"input_ids": torch.zeros(4, 256, dtype=torch.long)}, devices=2, quantize="nf4")
    assert (plan.trained_parameters, plan.parameters) == model.get_nb_trainable_parameters()
    assert len(str(plan).splitlines()) <= 60 and "--" not in str(plan) and "topology=" in str(plan)
    assert "layers.0-5.mlp.act_fn" in planned_lora({"input_ids": torch.zeros(1, 8, dtype=torch.long)})[1].in_full()


@pytest.mark.parametrize("topology", ["rtx-3090", "cpu"])
def test_packed_rows_are_not_predicted_to_be_slower_than_padded_ones(topology):
    lengths = [512, 300, 212, 400, 112]
    mask = (torch.arange(512) < torch.tensor(lengths)[:, None]).long()
    positions = torch.cat(list(map(torch.arange, lengths))).view(3, 512)
    padded, packed = (
        planned_lora(batch, topology=topology, devices=1)[1].predicted_seconds
        for batch in ({"input_ids": mask, "attention_mask": mask}, {"input_ids": positions, "position_ids": positions})
    )
    assert packed < 0.7 * padded


def test_a_plan_is_that_of_the_step():
    model = mlp()
    arguments = (model, sgd(model), classify, vectors())
    plan = soybean.plan(*arguments, devices="cpu:2", strategy="data")
    assert str(plan) == str(soybean.parallelize(*arguments, devices="cpu:2", strategy="data").plan)
    assert "Sequential: 103 parameters, all trained, batch 8, on 2 devices" in str(plan)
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


def test_a_trace_is_whole_after_every_step_and_ends_with_the_twentieth(tmp_path):
    model, path = mlp(), tmp_path / "steps.json"
    step = soybean.parallelize(model, sgd(model), classify, vectors(), devices="cpu:2", strategy="pipeline", trace=path)
    for number in range(1, 23):
        step(*vectors())
        assert number != 2 or step.verify(*vectors())
        spans = [x for x in json.loads(path.read_text())["traceEvents"] if x["ph"] == "X"]
        assert {x["args"]["step"] for x in spans} == set(range(1, min(number, 20) + 1))
    assert {(x["pid"], x["cat"]) for x in spans} == {(pid, kind) for pid in (1, 2) for kind in ("kernel", "transfer")}


def test_a_trace_replaces_no_other_kind_of_file(tmp_path):
    model, path = mlp(), tmp_path / "train.py"
    path.write_text("print()")
    with pytest.raises(soybean.InputError, match="not a trace"):
        soybean.parallelize(model, sgd(model), classify, vectors(), devices="cpu", trace=path)
    assert path.read_text() == "print()"


def test_training_outlasts_the_file_of_its_trace(tmp_path, capfd):
    model, path = mlp(), tmp_path / "steps.json"
    step = soybean.parallelize(model, sgd(model), classify, vectors(), devices="cpu", trace=path)
    step(*vectors())
    path.unlink()
    step(*vectors())
    step(*vectors())
    assert step.steps == 3 and capfd.readouterr().err.count("The trace ends early") == 1
