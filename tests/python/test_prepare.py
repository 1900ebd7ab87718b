"""Plain training loops, with and without soybean.prepare."""

import copy
import io
import pickle
import signal
from pathlib import Path

import accelerate
import bitsandbytes as bnb
import pytest
import torch
import torch.nn.functional as F
from families import llama
from launch import run_python
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_
from twins import assert_same_changes, classify, mlp, sgd, values_of, vectors, with_norm
from wide_families import wav2vec2

import soybean


def compare(script, tolerance=1e-3, **options):
    """A script is given what prepares a model, and returns all that it has seen."""
    runs = []
    for is_ours in (False, True):
        torch.manual_seed(0)
        starts = {}

        def prepare(model, optimizer=None, is_ours=is_ours, starts=starts):
            starts[model] = values_of(model)
            if is_ours:
                soybean.prepare(model, optimizer, **{"devices": "cpu:2", "threads": 1} | options)
            return model, optimizer

        seen = script(prepare)
        runs.append((starts, seen))
    (theirs, expected), (ours, seen) = runs
    torch.testing.assert_close(seen, expected, rtol=tolerance, atol=tolerance / 100)
    for (model, start), twin in zip(ours.items(), theirs, strict=True):
        assert_same_changes(start, values_of(model), values_of(twin), tolerance)
    soybean.plan_of(next(iter(ours)))
    return next(iter(ours))


def matrices(model):
    return [p for p in model.parameters() if p.ndim == 2]


OPTIMIZERS = {
    "SGD": lambda model: [sgd(model)],
    "AdamW": lambda model: [optim.AdamW(model.parameters(), 0.01, eps=1e-4)],
    "fused Adam": lambda model: [optim.Adam(model.parameters(), 0.01, eps=1e-4, fused=True)],
    "Adafactor": lambda model: [optim.Adafactor(model.parameters(), eps=(1e-4, 1e-3))],
    "RMSprop": lambda model: [optim.RMSprop(model.parameters(), 0.003, eps=1e-4, foreach=True)],
    "8-bit AdamW": lambda model: [bnb.optim.AdamW8bit(model.parameters(), 0.01, eps=1e-4)],
    "SGD and Adam": lambda model: [
        optim.SGD(matrices(model), 0.1),
        optim.Adam([p for p in model.parameters() if p.ndim < 2], 0.01, eps=1e-4),
    ],
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_accumulating_and_clipping_under_any_optimizer_and_plan(name):
    number = list(OPTIMIZERS).index(name)

    def script(prepare):
        model, _, batch = llama()
        model, optimizers = prepare(model, OPTIMIZERS[name](model))
        schedulers = [optim.lr_scheduler.ExponentialLR(each, 0.8) for each in optimizers]
        seen = []
        for step in range(3):
            for length in (9, 5):
                output = model(**batch(length=length)[0])
                (output.loss / 2).backward()
                seen += [output.loss.item(), output.logits.detach().sum(-1)]
            seen.append(clip_grad_norm_(model.parameters(), 1.0))
            for each in (*optimizers, *schedulers):
                each.step()
            model.zero_grad(set_to_none=step != 1)
        return seen

    compare(
        script,
        devices=f"cpu:{1 + number % 3}",
        strategy=["auto", f"random:{number}", "pipeline"][number % 3 if number < 6 else 1],
    )


@pytest.mark.parametrize("strategy", ["data", "tensor", "fsdp"])
def test_sgd_and_adam_leave_all_on_the_devices(strategy, monkeypatch):
    model = with_norm()
    # Its gradient is only rounding.
    model[0].bias.requires_grad_(False)
    twin, start = copy.deepcopy(model), values_of(model)
    soybean.prepare(model, devices="cpu:2", strategy=strategy)
    fetched, read = [], soybean._state.State._read
    monkeypatch.setattr(
        soybean._state.State, "_read", lambda *given, **named: fetched.append(1) or read(*given, **named)
    )
    for each in (model, twin):
        torch.manual_seed(1)
        optimizers = OPTIMIZERS["SGD and Adam"](each)
        for _ in range(6):
            classify(each, *vectors()).backward()
            clip_grad_norm_(each.parameters(), 0.3)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    assert not fetched
    assert_same_changes(start, values_of(model), values_of(twin))


def test_a_gradient_that_is_read_changed_or_kept_is_the_true_one():
    def script(prepare):
        model = mlp()
        model, optimizer = prepare(model, sgd(model))
        first, bias = model[0].weight, model[2].bias
        changes = [
            lambda: first.grad.clone(),
            lambda: first.grad,
            lambda: first.grad.data.mul_(2).clone(),
            lambda: setattr(bias, "grad", torch.ones(4)),
            lambda: setattr(first, "grad", first.grad.__itruediv__(3)),
            lambda: setattr(bias, "grad", None),
            lambda: torch.nn.utils.clip_grad_value_(model.parameters(), 0.01),
            lambda: clip_grad_norm_(model[0].parameters(), 0.01, norm_type=1),
            lambda: (clip_grad_norm_(model.parameters(), 0.01), first.grad.clone()),
            lambda: [clip_grad_norm_(model.parameters(), limit) for limit in (0.1, 0.01, float("inf"))],
            lambda: model[0].weight.square().sum().backward(),
        ]
        seen = []
        for change in changes:
            for _ in range(2):
                classify(model, *vectors()).backward()
                seen.append(change())
            optimizer.step()
            optimizer.zero_grad()
        return seen

    compare(script, strategy="data")


def test_skipped_steps_reads_and_validation():
    def script(prepare):
        model = with_norm()
        model, optimizer = prepare(model, sgd(model))
        seen = []
        for step in range(7):
            x, y = vectors()
            scores = model.train()(x)
            loss = F.cross_entropy(scores, y) + 0.01 * model[0].weight.square().sum()
            if step % 2:
                seen.append(loss.item())
            if step == 3:
                continue
            optimizer.zero_grad()
            loss.backward()
            if step != 4:
                optimizer.step()
            seen.append((scores.argmax(1) == y).sum())
            with torch.inference_mode() if step == 2 else torch.no_grad():
                seen.append(model.eval()(vectors(5)[0]))
        return seen

    compare(script)


def test_a_validation_that_lacks_no_grad_does_not_grow(compiled):
    model, _ = soybean.prepare(model := mlp(), sgd(model), devices="cpu")
    twin = copy.deepcopy(model)
    counts = []
    for _ in range(12):
        loss = classify(model, *(batch := vectors()))
        assert loss.item() == pytest.approx(classify(twin, *batch).item(), rel=1e-5)
        counts.append(len(compiled))
    assert counts[-1] == counts[-5]
    classify(model, *vectors()).backward()


@pytest.mark.parametrize("prepares_both", [False, True])
def test_two_models_that_feed_each_other(prepares_both):
    def script(prepare):
        maker = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 6))
        made, judged = sgd(maker), sgd(judge := with_norm())
        prepare(maker, made)
        if prepares_both:
            prepare(judge, judged)
        seen = []
        for _ in range(3):
            judge.zero_grad()
            judge(torch.randn(8, 6)).square().mean().backward()
            fake = maker(torch.randn(8, 3))
            (judge(fake.detach()) - 1).square().mean().backward()
            judged.step()
            maker.zero_grad()
            (loss := judge(fake).square().mean()).backward()
            made.step()
            seen += [loss.item(), fake.detach(), copy.deepcopy(judge.state_dict())]
        return seen

    compare(script)


def test_other_forms_of_backward():
    def script(prepare):
        model = with_norm()
        model, optimizer = prepare(model, optim.SGD(model.parameters(), 0.05))
        scores = model(vectors()[0])
        scores.square().mean().backward(retain_graph=True)
        scores.backward(torch.randn(8, 4))
        first, second = (model(vectors()[0]).tanh().mean() for _ in range(2))
        second.backward()
        torch.autograd.backward([first * 2, first.exp()])
        optimizer.step()

        def closure():
            optimizer.zero_grad()
            (loss := classify(model, *batch)).backward()
            return loss

        batch = vectors()
        seen = [optimizer.step(closure).item(), optimizer.step(closure=closure).item()]
        return [*seen, optim.LBFGS(model.parameters(), 0.1, max_iter=3).step(closure).item()]

    compare(script)


def test_accelerate():
    def script(prepare):
        model = mlp()
        model, optimizer = prepare(model, optim.AdamW(model.parameters(), 0.01, eps=1e-4))
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, optimizer = accelerator.prepare(model, optimizer)
        seen = []
        for _ in range(6):
            with accelerator.accumulate(model):
                accelerator.backward(classify(model, *vectors()))
                if accelerator.sync_gradients:
                    seen.append(accelerator.clip_grad_norm_(model.parameters(), 0.1))
                optimizer.step()
                optimizer.zero_grad()
        return seen

    accelerate.state.AcceleratorState._reset_state(True)
    compare(script)


def test_autocast_means_bf16():
    def script(prepare):
        model, loss, batch = llama()
        model, optimizer = prepare(model, sgd(model))
        scaler = torch.amp.GradScaler("cpu")
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16):
                value = loss(model, *batch())
            scaler.scale(value).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return value.item()

    model = compare(script, 0.2)
    assert ("bfloat16" in soybean.plan_of(model).graph) == torch.cpu._is_avx512_bf16_supported()


def test_generating_copying_and_saving_between_steps():
    def script(prepare):
        model, loss, batch = llama()
        model, optimizer = prepare(model, optim.AdamW(model.parameters(), 0.01, eps=1e-4))
        seen = []
        for _ in range(2):
            loss(model, *batch()).backward()
            optimizer.step()
            optimizer.zero_grad()
            seen.append(model.generate(torch.tensor([[3, 4]]), max_new_tokens=3, do_sample=False))
            assert b"soybean" not in pickle.dumps(model)
            seen.append(loss(copy.deepcopy(model), *batch()).item())
            torch.save(optimizer.state_dict(), file := io.BytesIO())
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        return seen

    compare(script)


def test_an_output_that_is_left_over_stands_in_no_ones_way():
    def script(prepare):
        model = with_norm()
        model, optimizer = prepare(model, sgd(model))
        best, seen = copy.deepcopy(model.state_dict()), []
        for after in (
            lambda: model.load_state_dict(best),
            lambda: model.to("cpu"),
            lambda: nn.init.constant_(model[2].bias, 0.1),
            lambda: seen.append(torch.no_grad()(model.eval())(vectors()[0])),
        ):
            model.train()(vectors()[0])
            seen.append(model(vectors()[0]))
            after()
            classify(model.train(), *vectors()).backward()
            optimizer.step()
        return [x.detach() for x in seen]

    compare(script)


def test_an_input_that_numpy_overwrites():
    def script(prepare):
        model = mlp()
        model, optimizer = prepare(model, sgd(model))
        observed = vectors()[0].numpy()
        first = model(torch.from_numpy(observed)).detach()
        observed[:] = 1
        (first - model(torch.from_numpy(observed))).square().mean().backward()
        optimizer.step()

    compare(script)


def test_ctrl_c_during_an_update_leaves_the_optimizer_whole(monkeypatch):
    model, optimizer = soybean.prepare(model := mlp(), sgd(model), devices="cpu")
    classify(model, *vectors()).backward()
    update = soybean._accumulator.Accumulator.update
    monkeypatch.setattr(
        soybean._accumulator.Accumulator, "update", lambda *given: signal.raise_signal(signal.SIGINT) or update(*given)
    )
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    assert len(optimizer.state_dict()["state"]) == len(optimizer.param_groups[0]["params"]) == 4


def test_ranks_with_batches_of_their_own():
    run_python(Path(__file__).with_name("prepared_on_ranks.py"), ranks=2, launcher="torchrun")


def test_what_a_prepared_model_refuses():
    model, optimizer = soybean.prepare(model := mlp(), sgd(model), devices="cpu")
    with pytest.raises(soybean.InputError, match="first backward pass"):
        soybean.plan_of(model)
    with pytest.raises(soybean.InputError, match="requires a gradient"):
        model(nn.Linear(6, 6)(vectors()[0])).sum().backward()
    with pytest.raises(soybean.InputError, match="retain_grad"):
        (scores := model(vectors()[0])).retain_grad()
        scores.sum().backward()
    with pytest.raises(soybean.InputError, match="on a detached output"):
        ((scores := model(vectors()[0])) * scores.detach().requires_grad_()).sum().backward()
    old = classify(model, *vectors())
    classify(model, *vectors()).backward()
    optimizer.step()
    with pytest.raises(soybean.InputError, match="history is gone"):
        old.backward()
    with pytest.raises(soybean.InputError, match="has not been given"):
        soybean.sync(mlp())
    assert not torch._C._len_torch_function_stack()


def test_a_refusal_leaves_pytorch_alone():
    model = soybean.prepare(mlp())
    with pytest.raises(soybean.InputError, match="a backward pass"):
        torch.autograd.grad(model(vectors()[0]).sum(), model[0].weight)
    classify(other := mlp(), *vectors()).backward()
    assert type(other[0].weight.grad) is torch.Tensor


def test_a_model_may_set_its_input_to_require_a_gradient():
    def script(prepare):
        model, loss, batch = wav2vec2()
        model, optimizer = prepare(model, sgd(model))
        loss(model, *batch()).backward()
        optimizer.step()
        return []

    compare(script)
