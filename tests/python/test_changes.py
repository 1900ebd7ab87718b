"""What a script changes between steps."""

import functools
import types

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from twins import Twins, classify, mlp, vectors, with_norm

import soybean

DECAY = 0.0


def test_a_script_may_change_modes_numbers_and_buffers_between_steps():
    class Scaled(nn.Sequential):
        def forward(self, x):
            return self.squash(super().forward(x)) * (self.factor or 1) * self.heat.exp()

    model = Scaled(*with_norm())
    model.factor, model.squash = None, torch.tanh
    model.register_buffer("heat", torch.zeros(4))
    twins = Twins(model, classify, vectors())
    for change in (
        lambda model: model[1].eval(),
        lambda model: setattr(model, "factor", 0.5),
        lambda model: setattr(model, "factor", numpy.float32(2)),
        lambda model: setattr(model, "squash", torch.sigmoid),
        lambda model: model.heat[1:].add_(0.3),
        lambda model: model.heat[2:].add_(0.3),
        lambda model: setattr(model, "heat", torch.ones(4)),
        lambda model: model.train(),
    ):
        for each, _ in twins.pairs():
            change(each)
        twins.train(vectors())
    twins.check()


def test_weights_of_another_type_are_noticed():
    twins = Twins(mlp(), classify, vectors())
    twins.model.double()
    with pytest.raises(soybean.InputError, match="float64"):
        twins.step(*vectors())


def penalty(model):
    return sum(DECAY * p.square().sum() for p in model.parameters())


def test_the_variables_of_helpers_and_objects_are_followed(monkeypatch):
    class Trainer:
        def __init__(self):
            self.criterion = nn.CrossEntropyLoss()

        def loss(self, model, x, y, settings):
            output = types.SimpleNamespace(loss=self.criterion(model(x) / settings.temperature, y))
            return output.loss + penalty(model)

    trainer, settings = Trainer(), types.SimpleNamespace(temperature=1)
    twins = Twins(mlp(), functools.partial(trainer.loss, settings=settings), vectors())
    for home, key in (
        (globals(), "DECAY"),
        (vars(trainer.criterion), "label_smoothing"),
        (vars(settings), "temperature"),
    ):
        monkeypatch.setitem(home, key, 0.5)
        twins.train(vectors())
    twins.check()


@pytest.mark.parametrize("in_place", [False, True])
def test_a_teacher_may_follow_the_model_through_data(in_place, compiled):
    teacher = mlp()

    def distil(model, x, y):
        return F.mse_loss(model(x), (teacher(x) + 2 * teacher[2].bias).detach())

    twins = Twins(mlp(), distil, vectors())
    for _ in range(4):
        twins.train(vectors())
        twins.check()
        for mean, latest in zip(teacher.parameters(), twins.model.parameters(), strict=True):
            if in_place:
                mean.data.lerp_(latest.data, 0.5)
            else:
                mean.data = mean.data.lerp(latest.data, 0.5)
    assert len(compiled) == 1


def test_a_forward_pass_may_keep_a_result_or_fill_a_cache():
    def keeping(model, x, y):
        if model.scale is None:
            model.scale = torch.arange(1.0, 5)
        model.scores = model(x) * model.scale
        return F.cross_entropy(model.scores, y)

    model = mlp()
    model.scale = None
    twins = Twins(model, keeping, vectors())
    twins.train(vectors(), vectors())
    twins.check()
    torch.testing.assert_close(model.scores, twins.twin.scores)


def test_evaluation_undoes_what_a_modules_own_eval_does():
    class Sharpened(nn.Linear):
        def train(self, mode=True):
            self.factor = 1 if mode else 5
            return super().train(mode)

        def forward(self, x):
            return super().forward(x) * self.factor

    twins, batch = Twins(Sharpened(6, 4).train(), classify, vectors()), vectors()
    assert twins.step.evaluate(*batch) == pytest.approx(classify(twins.twin.eval(), *batch).item())
    twins.twin.train()
    twins.train(batch)
    twins.check()


def test_a_module_may_merge_weights_for_evaluation():
    class Merging(nn.Linear):
        def train(self, mode=True):
            if mode != self.training:
                self.weight.data += torch.eye(4, 6) * (-1 if mode else 1)
            return super().train(mode)

    twins, batch = Twins(Merging(6, 4), classify, vectors()), vectors()
    twins.train(batch)
    assert twins.step.evaluate(*batch) == pytest.approx(classify(twins.twin.eval(), *batch).item())
    twins.twin.train()
    twins.train(batch)
    twins.check()
