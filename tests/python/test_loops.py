"""What a training loop really does."""

import copy
import gc
import io
import math
import warnings

import numpy
import pytest
import torch
import torch.nn.functional as F
from families import gpt2, llama, resnet18, text, towers
from torch import nn, optim
from twins import (
    Twins,
    assert_same_changes,
    check_training,
    classify,
    mlp,
    pytorch_step,
    sgd,
    values_of,
    vectors,
    with_norm,
)

import soybean
from soybean import _compiler, _engine
from soybean._packing.packer import OFTEN


def grouped(kind, first, second):
    return lambda model: kind([{"params": model[0].parameters(), **first}, {"params": model[2].parameters(), **second}])


OPTIMIZERS = {
    "plain": lambda model: optim.SGD(model.parameters(), 0.1, weight_decay=0.1),
    "sgd": grouped(
        optim.SGD, {"lr": 0.1, "momentum": 0.8, "dampening": 0.3}, {"lr": 0.05, "momentum": 0.9, "nesterov": True}
    ),
    "partly plain": grouped(
        optim.SGD, {"lr": 0.1, "dampening": 0.3, "weight_decay": 0.2}, {"lr": 0.05, "momentum": 0.9}
    ),
    "adam": grouped(optim.Adam, {"lr": 0.02, "weight_decay": 0.3, "eps": 0.01}, {"lr": 0.01, "betas": (0.0, 0.9)}),
    "adamw": grouped(optim.AdamW, {"lr": torch.tensor(0.02), "weight_decay": 0.5}, {"weight_decay": 0, "fused": True}),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_pytorch_and_soybean_take_turns(name):
    twins = Twins(mlp(), classify, vectors(), OPTIMIZERS[name], strategy="random:3", devices="cpu:3")
    for _ in range(2):
        twins.train(vectors(), vectors())
        twins.check()
        ours, theirs = (optimizer.state_dict()["state"] for _, optimizer in twins.pairs())
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-6)
        batch = vectors()
        for model, optimizer in twins.pairs():
            pytorch_step(model, optimizer, classify, batch)
    twins.check()


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_a_scheduler_may_change_any_number_of_any_group(name):
    twins = Twins(mlp(), classify, vectors(), OPTIMIZERS[name], clip_norm=0.3)
    schedulers = [optim.lr_scheduler.OneCycleLR(each, [0.1, 0.03], 8, final_div_factor=2) for _, each in twins.pairs()]
    for i in range(6):
        twins.train(vectors())
        for scheduler in schedulers:
            with warnings.catch_warnings(action="error"):
                scheduler.step()
            scheduler.optimizer.param_groups[1]["weight_decay"] = 0.1 * i
    assert twins.step.grad_norm > 0.3
    twins.check()


def test_a_checkpoint_resumes_on_other_devices():
    twins = Twins(with_norm(), classify, vectors(), lambda model: optim.AdamW(model.parameters(), eps=1e-3))
    twins.train(vectors(), vectors())
    twins.step.sync()
    torch.save([twins.model.state_dict(), twins.optimizer.state_dict()], file := io.BytesIO())
    twins.model = with_norm()
    optimizer = optim.AdamW(twins.model.parameters())
    twins.step = soybean.parallelize(twins.model, optimizer, classify, vectors(), devices="cpu:3", strategy="fsdp")
    for owner, saved in zip((twins.model, optimizer), torch.load(io.BytesIO(file.getvalue())), strict=True):
        owner.load_state_dict(saved)
    twins.train(vectors(), vectors())
    twins.check()
    assert twins.model[1].num_batches_tracked == 4


def test_parameters_may_thaw_and_join_the_optimizer():
    model = mlp()
    model[0].weight.requires_grad_(False)
    twins = Twins(model, classify, vectors(), lambda model: optim.Adam(model[0].parameters(), 0.05))
    twins.train(vectors(), vectors())
    for each, optimizer in twins.pairs():
        each[0].weight.requires_grad_(True)
        each[0].bias.requires_grad_(False)
        optimizer.add_param_group({"params": each[2].parameters(), "lr": 0.02})
        each.zero_grad()
    twins.train(vectors(), vectors())
    twins.check()
    assert [int(twins.optimizer.state[p]["step"]) for p in model.parameters()] == [2, 2, 2, 2]


def test_a_parameter_that_the_loss_never_reads_is_left_alone():
    model = mlp()
    model.spare = nn.Parameter(torch.ones(3))
    twins = check_training(model, classify, [vectors()], lambda model: optim.AdamW(model.parameters()))
    assert model.spare not in twins.optimizer.state


def test_a_loss_may_have_parameters_of_its_own():
    model, scale = mlp(), nn.Parameter(torch.tensor(0.5))
    weights = [model[0].weight]

    def loss(model, x, y):
        return F.cross_entropy(model(x) * scale, y) + 0.1 * weights[0].square().sum()

    step = soybean.parallelize(model, optim.SGD([*model.parameters(), scale], 0.1), loss, batch := vectors())
    expected = [p.detach() - 0.1 * torch.autograd.grad(loss(model, *batch), p)[0] for p in (scale, *weights)]
    step(*batch)
    step.sync()
    torch.testing.assert_close([scale.data, weights[0].data], expected)


@pytest.mark.parametrize(("family", "strategy", "packed"), [(gpt2, "tensor", 4), (llama, "pipeline", 3)])
def test_each_other_shape_is_compiled_once(family, strategy, packed, compiled):
    model, loss, _ = family()
    batches = [text(*shape) for shape in [(6, 9), (1, 9), (6, 5), (7, 20)]]
    twins = Twins(model, loss, batches[0], strategy=strategy)
    # A shape may share a packed program until it has come often.
    twins.train(*batches * (OFTEN + 1))
    first = list(compiled)
    twins.train(*batches)
    twins.check()
    assert compiled == first
    assert (len(first), sum(query.is_packed for query in first)) == (7, packed)


def test_shapes_are_unlimited_in_number_and_the_oldest_are_forgotten(monkeypatch):
    monkeypatch.setattr(_compiler, "MOST_QUESTIONS", 4)
    twins = Twins(with_norm(), classify, vectors(12))
    twins.train(*(vectors(samples) for samples in [*range(3, 13), 3, 12]))
    twins.check()
    assert len(twins.step._trainer.engine._captures) <= 5
    assert len(twins.step._trainer.compiler.root.children) <= 4


def test_a_packed_shape_is_kept_only_once_it_comes_again():
    model, loss, _ = llama()
    twins = Twins(model, loss, text(6, 40))
    shapes, thresholds = twins.step._trainer.compiler.root.children, gc.get_threshold()
    twins.train(*(text(6, length) for length in range(30, 34)))
    assert len(shapes) == 1
    twins.train(text(6, 31))
    twins.check()
    assert len(shapes) == 2 and gc.get_threshold() == thresholds


def test_a_number_that_keeps_changing_is_compiled_for_twice(compiled):
    batches = [(*vectors(), 1 + i / 7) for i in range(12)]
    check_training(mlp(), lambda model, x, y, heat: F.cross_entropy(model(x) / heat, y), batches)
    assert len(compiled) == 2


@pytest.mark.parametrize(("family", "strategy"), [(resnet18, "model"), (gpt2, "pipeline"), (towers, "auto")])
def test_evaluation_changes_nothing(family, strategy):
    model, loss, batch = family()
    twins = Twins(model, loss, batch(), strategy=strategy)
    twins.train(batch())
    held_out = batch(9)
    with torch.inference_mode():
        assert twins.step.evaluate(*held_out) == pytest.approx(loss(twins.twin.eval(), *held_out).item(), rel=1e-4)
    assert model.training
    twins.check()


def test_noise_is_the_same_under_any_plan_and_new_at_each_step():
    class Noisy(nn.Sequential):
        def forward(self, x):
            h = F.dropout1d(F.dropout(self[0](F.dropout(x, 0.2)), 0.3).view(-1, 3, 3), 0.3).flatten(1)
            return self[2](h * h.new_empty(len(h), 1).bernoulli_(0.7) + torch.randn_like(h))

    model, batch = Noisy(*mlp()), vectors()

    def losses(**options):
        step = soybean.parallelize(model, optim.SGD(model.parameters(), 0), classify, batch, **options)
        assert step.verify(*batch)
        return [step(*batch) for _ in range(3)]

    state = torch.get_rng_state()
    first = losses(devices="cpu:1", seed=1)
    assert len(set(first)) == 3
    assert losses(devices="cpu:3", strategy="random:2", microbatches=3, seed=1) == pytest.approx(first, rel=1e-5)
    assert losses(devices="cpu:1", seed=2) != pytest.approx(first, rel=1e-3)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_refused_batch_loses_nothing():
    twins = Twins(mlp(), classify, vectors())
    twins.train(vectors())
    x, y = vectors()
    for batch, cause in [
        ((x, y + 4), "labels must be from 0 to 3"),
        ((x[:, :5], y), "twins.py"),
        ((x.numpy(), y.numpy()), "at least one tensor"),
    ]:
        with pytest.raises(soybean.InputError, match=cause):
            twins.step(*batch)
    twins.train(vectors())
    twins.check()


def test_inputs_on_the_workers_devices_are_cut_into_their_tiles(monkeypatch):
    monkeypatch.setattr(_engine, "_lies_on_workers", lambda *_: True)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(36, 4))
    batches = [(torch.randn(n, 3, 5, 5), torch.arange(n) % 4) for n in (8, 5)]
    check_training(model, classify, batches, strategy="data", microbatches=2)


def test_micro_batches_accumulate_as_pytorch_would():
    model, (x, y) = with_norm(), vectors(9)
    start, twin = values_of(model), copy.deepcopy(model)
    step = soybean.parallelize(model, sgd(model), classify, (x, y), microbatches=2)
    assert step.verify(x, y)
    step(x, y)
    step.sync()
    (classify(twin, x[:5], y[:5]) * 5 / 9 + classify(twin, x[5:], y[5:]) * 4 / 9).backward()
    sgd(twin).step()
    assert_same_changes(start, values_of(model), values_of(twin))


def test_verify_takes_a_mean_over_the_whole_batch_beside_a_batch_norm():
    model, (x, y) = with_norm(), vectors()
    y[:3] = -100
    assert soybean.parallelize(model, sgd(model), classify, (x, y), microbatches=2).verify(x, y)


def test_a_batch_whose_labels_are_all_ignored_has_no_gradient():
    model, (x, y) = mlp(), vectors()
    start = values_of(model)
    step = soybean.parallelize(model, sgd(model), lambda m, x, y: F.cross_entropy(m(x), y, label_smoothing=0.1), (x, y))
    assert math.isnan(step(x, torch.full_like(y, -100)))
    step.sync()
    torch.testing.assert_close(values_of(model), start)


def test_a_batch_may_have_attributes_and_numpy_numbers():
    class Record(dict):
        def __getattr__(self, key):
            return self[key] if key in self else object.__getattribute__(self, key)

    batch = (Record(zip("xy", vectors(), strict=True), share=numpy.float32(0.5)),)
    twins = check_training(mlp(), lambda m, b: classify(m, b.x, b.y) * b.share, [batch], clip_norm=math.inf)
    assert twins.step.grad_norm > 0


def test_a_model_in_channels_last_with_a_hook_that_returns():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(36, 4)).to(memory_format=torch.channels_last)
    model[0].register_forward_hook(lambda module, given, result: result.tanh())
    batches = [(torch.randn(4, 3, 5, 5).to(memory_format=torch.channels_last), torch.arange(4)) for _ in range(2)]
    check_training(model, classify, batches, strategy="fsdp", devices="cpu:3")
