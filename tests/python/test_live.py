"""The model and the optimizer always show the latest values, and what is written to them is trained on."""

import copy
import gc
import pickle

import numpy
import peft
import pytest
import torch
import torch.nn.functional as F
from families import llama, lora, text
from torch import nn, optim
from twins import Twins, assert_same_changes, classify, mlp, pytorch_step, sgd, values_of, vectors, with_norm

import soybean

READS = {
    "item": lambda model: model[0].weight[0, 0].item(),
    "data": lambda model: model[0].weight.data.clone(),
    "numpy": lambda model: model[0].weight.detach().numpy().copy(),
    "in a list": lambda model: torch.cat([p.flatten() for p in model.parameters()]),
    "as a keyword": lambda model: F.linear(torch.ones(6), weight=model[0].weight),
    "constructor": lambda model: torch.tensor(model[0].bias),
    "foreach": lambda model: torch._foreach_norm(list(model.parameters())),
    "statistics": lambda model: model[1].running_var.clone(),
    "deepcopy": lambda model: copy.deepcopy(model).state_dict(),
    "pickle": lambda model: pickle.loads(pickle.dumps(model)).state_dict(),
    "parameter": lambda model: nn.Parameter(model[0].weight).clone(),
    "cast": lambda model: copy.copy(model[2].weight).double(),
    "text": lambda model: [float(word.strip(",[]")) for word in str(model[1].bias).split()[3:7]],
    "storage": lambda model: torch.empty(0).set_(model[0].bias.untyped_storage()).clone(),
    "forward": lambda model: model.eval()(torch.ones(1, 6)),
    "compiled": lambda model: torch.compile(model.eval(), backend="eager")(torch.ones(1, 6)),
    "averaged": lambda model: optim.swa_utils.AveragedModel(model).state_dict(),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", READS)
def test_any_read_has_the_latest_values(name):
    twins = Twins(with_norm(), classify, vectors(), strategy="fsdp")
    twins.train(vectors(), vectors())
    torch.testing.assert_close(
        READS[name](twins.model), READS[name](twins.twin), rtol=1e-4, atol=2e-4 * (name == "text") + 1e-6
    )
    twins.train(vectors())
    twins.check()


def tie(model):
    model[1].bias = model[0].bias


WRITES = {
    "in place": lambda model: model[0].weight.mul_(0.5),
    "data in place": lambda model: model[0].weight.data[1:].mul_(0.5),
    "new data": lambda model: setattr(model[0].weight, "data", torch.ones(9, 6) / 7),
    "transposed data": lambda model: setattr(model[0].weight, "data", torch.eye(6, 9).T),
    "numpy": lambda model: numpy.negative(model[2].bias.detach().numpy(), out=model[2].bias.detach().numpy()),
    "out": lambda model: torch.ones(4, out=model[2].bias),
    "init": lambda model: nn.init.eye_(model[2].weight),
    "statistics": lambda model: model[1].reset_running_stats(),
    "load": lambda model: model.load_state_dict({k: torch.ones_like(x) for k, x in model.state_dict().items()}),
    "vector": lambda model: nn.utils.vector_to_parameters(torch.arange(121.0).cos(), model.parameters()),
    "there and back": lambda model: model.bfloat16().float(),
    "shared memory": lambda model: model.share_memory(),
    "tie": tie,
}


@pytest.mark.parametrize("name", WRITES)
def test_any_write_is_trained_on(name):
    twins = Twins(with_norm(), classify, vectors(), strategy="fsdp")
    twins.train(vectors(), vectors())
    with torch.no_grad():
        for model, _ in twins.pairs():
            WRITES[name](model)
    twins.train(vectors(), vectors())
    torch.testing.assert_close(values_of(twins.model), values_of(twins.twin), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("steps_before", [0, 2])
def test_an_alias_follows_the_weight_both_ways(steps_before):
    twins = Twins(mlp(), classify, vectors())
    twins.train(*(vectors() for _ in range(steps_before)))
    kept = [model.state_dict() for model, _ in twins.pairs()]
    for _ in range(3):
        twins.train(vectors())
        torch.testing.assert_close(*kept)
        for each in kept:
            each["2.bias"].add_(0.1)


@pytest.mark.parametrize("reaches", ["data", "parameter"])
def test_another_tensor_may_be_given_a_weights_memory(reaches):
    twins = Twins(mlp(), classify, vectors())
    twins.train(vectors())
    mirror = nn.Parameter(torch.zeros(4))
    mirror.data = twins.model[2].bias.data if reaches == "data" else twins.model[2].bias
    torch.testing.assert_close(mirror, twins.twin[2].bias)
    twins.train(vectors())
    torch.testing.assert_close(mirror, twins.twin[2].bias)


def test_a_parameter_on_the_same_memory_follows():
    model = nn.ModuleList([mlp(), mlp()])
    model[1].load_state_dict(model[0].state_dict(), assign=True)
    step = soybean.parallelize(model, sgd(model[0]), lambda m, x, y: classify(m[0], x, y), vectors())
    twin = copy.deepcopy(model[0])
    pytorch_step(twin, sgd(twin), classify, batch := vectors())
    step(*batch)
    torch.testing.assert_close(values_of(model[1]), values_of(twin))


def test_an_average_moves():
    twins = Twins(mlp(), classify, vectors())
    ema = optim.swa_utils.get_ema_multi_avg_fn(0.5)
    averages = [optim.swa_utils.AveragedModel(model, multi_avg_fn=ema) for model, _ in twins.pairs()]
    for _ in range(4):
        twins.train(vectors())
        for average, (model, _) in zip(averages, twins.pairs(), strict=True):
            average.update_parameters(model)
    assert_same_changes(twins.start, *(values_of(average.module) for average in averages))


def test_a_language_model_generates_saves_and_merges_midway(tmp_path):
    model, loss, batch = lora()
    twins = Twins(model, loss, batch(), lambda model: optim.SGD(model.parameters(), 0.5), strategy="tensor")
    prompt = {"input_ids": torch.tensor([[3, 4, 5]]), "max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    twins.train(batch())
    assert torch.equal(model.generate(**prompt), twins.twin.generate(**prompt))
    twins.train(batch())
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(peft.load_peft_weights(tmp_path), peft.get_peft_model_state_dict(twins.twin))
    for each, _ in twins.pairs():
        each.merge_adapter()
        each.unmerge_adapter()
    twins.train(batch())
    torch.testing.assert_close(*(values_of(each.merge_and_unload()) for each, _ in twins.pairs()))


def test_a_vocabulary_may_grow():
    model, loss, batch = llama()
    twins = Twins(model, loss, batch(), lambda model: optim.SGD(model.parameters(), 0.1))
    twins.train(batch())
    for each, _ in twins.pairs():
        torch.manual_seed(1)
        each.resize_token_embeddings(60, mean_resizing=False)
    twins.train(text())
    torch.testing.assert_close(values_of(model), values_of(twins.twin))


def test_two_steps_train_against_each_other():
    def train(parallelize):
        torch.manual_seed(0)
        maker, judge, x = nn.Linear(6, 6), nn.Sequential(mlp(), nn.Linear(4, 1)), vectors()[0]
        losses = {
            judge: lambda judge, x: (F.softplus(-judge(x)) + F.softplus(judge(maker(-x).detach()))).mean(),
            maker: lambda maker, x: F.softplus(-judge(maker(-x))).mean(),
        }
        steps = [parallelize(model, optim.SGD(model.parameters(), 0.3), loss, x) for model, loss in losses.items()]
        return [step(x) for _ in range(5) for step in steps], values_of(maker), values_of(judge)

    def in_pytorch(model, optimizer, loss, example):
        return lambda *batch: pytorch_step(model, optimizer, loss, batch)

    torch.testing.assert_close(train(soybean.parallelize), train(in_pytorch), rtol=1e-4, atol=1e-6)


def test_a_dropped_step_leaves_plain_tensors_with_the_latest_values():
    twins = Twins(with_norm(), classify, vectors(), lambda model: optim.Adam(model.parameters(), eps=0.01))
    twins.train(vectors(), vectors())
    del twins.step
    gc.collect()
    assert {type(x) for x in (*twins.model.parameters(), *twins.model.buffers())} == {nn.Parameter, torch.Tensor}
    assert_same_changes(twins.start, values_of(twins.model), values_of(twins.twin))
    torch.testing.assert_close(*(optimizer.state_dict()["state"] for _, optimizer in twins.pairs()))


def test_outlines_fetch_nothing_and_discard_goes_back_to_the_last_use():
    twins = Twins(with_norm(), classify, vectors(), lambda model: optim.Adam(model.parameters(), eps=0.01))
    twins.train(vectors())
    twins.check()
    twins.step(*vectors())
    assert sum(p.numel() for p in twins.model.parameters() if p.requires_grad and p.dtype == torch.float32) == 121
    twins.optimizer.zero_grad()
    twins.step.discard()
    assert twins.step.steps == 1
    twins.train(vectors())
    twins.check()


def test_a_resumed_run_draws_the_masks_that_it_would_have():
    def start():
        torch.manual_seed(0)
        model = nn.Sequential(mlp(), nn.Dropout())
        return model, (optimizer := sgd(model)), soybean.parallelize(model, optimizer, classify, batch)

    batch = vectors()
    model, optimizer, step = start()
    step(*batch)
    saved = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    expected = [step(*batch), step(*batch)]
    model, optimizer, step = start()
    model.load_state_dict(saved[0]), optimizer.load_state_dict(saved[1])
    assert [step(*batch), step(*batch)] == expected
