"""The Python of a loss runs at every step, with its draws, its checkpoints, its logs and its results."""

import collections
import copy
import gc
import random
import types

import numpy
import pytest
import torch
import torch.nn.functional as F
import transformers
from families import gpt2, llama, text
from torch import nn, optim
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from twins import PlainStep, Twins, check_training, classify, mlp, own_loss, sgd, values_of, vectors, with_norm

import soybean

LAST = None


def test_the_run_on_the_example_carries_nothing_over():
    def train(parallelize):
        global LAST
        torch.manual_seed(0)
        model, criterion, (x, y) = mlp(), nn.Module(), vectors()
        criterion.register_buffer("centre", torch.zeros(4))
        model.states, homes, bank = [torch.zeros(4)], {}, collections.deque(maxlen=3)
        LAST = closed = torch.zeros(4)
        generator, numbers = torch.Generator().manual_seed(1), numpy.random.default_rng(1)

        def loss(model, batch):
            global LAST
            nonlocal closed
            carried = sum([criterion.centre, model.states[0], homes.get("last", 0), LAST, closed, *bank])
            scores = model(batch["x"] * torch.rand(6, generator=generator) * numbers.random())
            criterion.centre = model.states[0] = homes["last"] = LAST = closed = scores.detach().mean(0)
            bank.append(closed)
            return F.cross_entropy(scores + carried, batch.pop("y"))

        batches = [{"x": x, "y": y} for _ in range(3)]
        step = parallelize(model, sgd(model), loss, batches[0])
        return [(step.verify(batch), step(batch))[1] for batch in batches]

    assert train(soybean.parallelize) == pytest.approx(train(PlainStep), rel=1e-5)


def test_a_cache_of_keys_may_be_carried_from_step_to_step():
    def train(parallelize):
        torch.manual_seed(0)
        model, cache = llama()[0], transformers.DynamicCache()

        def loss(model, ids):
            value = model(ids, labels=ids, past_key_values=cache).loss
            for layer in cache.layers:
                layer.keys, layer.values = layer.keys.detach(), layer.values.detach()
            return value

        batches = torch.randint(53, (3, 2, 5))
        return list(map(parallelize(model, sgd(model), loss, batches[0]), batches))

    assert train(soybean.parallelize) == pytest.approx(train(PlainStep), rel=1e-5)


def test_a_copy_of_a_statistic_keeps_its_old_values():
    def loss(model, x, y):
        before = model[1].running_mean.clone()
        return classify(model, x, y) + (model[0](x) * before).mean()

    check_training(with_norm(), loss, [vectors(), vectors()])


@pytest.mark.parametrize("source", ["torch", "random", "numpy", "own"])
def test_a_loss_draws_what_it_would_in_pytorch(source):
    def train(parallelizes):
        generator = numpy.random.default_rng(0)
        draws = {"torch": lambda: torch.rand(6), "random": random.random, "numpy": numpy.random.rand}
        draw = draws.get(source, generator.random)
        torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
        model, batch = mlp(), vectors()

        def loss(model, x, y):
            return classify(model, x * draw(), y)

        step = soybean.parallelize(model, optim.SGD(model.parameters(), 0), loss, batch) if parallelizes else None
        generator.bit_generator.state = numpy.random.default_rng(1).bit_generator.state
        return [step(*batch) if step else loss(model, *batch).item() for _ in range(4)]

    assert train(True) == pytest.approx(train(False), rel=1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_runs_its_batch_norm_twice_as_pytorchs_does(reentrant):
    def loss(model, x, y):
        h = checkpoint(model[1], model[0](x), use_reentrant=reentrant)
        return F.cross_entropy(checkpoint_sequential([nn.Tanh(), model[2]], 2, h, use_reentrant=reentrant), y)

    check_training(with_norm(), loss, [vectors(), vectors()])


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_reentrant_checkpoint_of_inputs_without_a_gradient_trains_nothing_inside():
    twins = check_training(
        mlp(), lambda m, x, y: F.cross_entropy(m[2](checkpoint(m[0], x, use_reentrant=True)), y), [vectors()]
    )
    assert torch.equal(twins.model[0].weight, twins.start["0.weight"])


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_in_transformers(reentrant):
    model, loss, batch = llama()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check_training(model, loss, [batch(), batch()])


def test_layer_drop_skips_other_layers_at_each_step(compiled):
    sizes = {"hidden_size": 8, "ffn_dim": 8, "num_attention_heads": 2, "num_hidden_layers": 3, "word_embed_proj_dim": 8}
    model = transformers.OPTForCausalLM(transformers.OPTConfig(vocab_size=53, layerdrop=0.5, dropout=0.0, **sizes))
    twins = Twins(model, own_loss, batch := text(), lambda model: optim.AdamW(model.parameters(), 0.01, eps=0.01))
    for _ in range(6):
        twins.train(batch)
    twins.check()
    assert len(compiled) > 2


def test_prints_hooks_and_lists_happen_at_each_step(capsys):
    model, seen = mlp(), types.SimpleNamespace(losses=[], hidden=[])
    model[1].register_forward_hook(lambda module, given, result: seen.hidden.append(result.detach()))

    def loss(model, x, y):
        value = classify(model, x, y)
        seen.losses.append(value.detach())
        print(f"{value:.3f}", value.item() > 0, value.detach().round())
        return value

    twins = Twins(model, loss, vectors())
    assert len(seen.losses) == len(capsys.readouterr().out.splitlines()) == 1
    twins.train(vectors(), vectors(5))
    # PyTorch and SoyBean have taken turns.
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 4 and lines[::2] == lines[1::2]
    for kept in (seen.losses, seen.hidden):
        assert all(type(x) is torch.Tensor for x in kept)
        torch.testing.assert_close(kept[1::2], kept[2::2])


@pytest.mark.parametrize("options", [{}, {"microbatches": 2}, {"strategy": "tensor"}, {"strategy": "pipeline"}])
def test_results_come_out_as_tensors(options):
    def loss(model, batch):
        output = model(**batch)
        labels = batch["labels"][:, 1:]
        right = (output.logits[:, :-1].argmax(-1) == labels)[labels >= 0]
        best = output.logits.topk(3).indices
        results = {"accuracy": right.float().mean(), "right": right.sum(), "best": best, "loss": output.loss}
        return output.loss, results | {"nested": [output.logits[:, 0].double()], "name": "batch"}

    model, _, batch = gpt2()
    twin = copy.deepcopy(model)
    step = soybean.parallelize(model, sgd(model), loss, batch(), devices="cpu:2", **options)
    for run in (step.evaluate, step):
        run(*(each := batch()))
        expected = loss(twin, *each)[1]
        assert step.results.pop("name") == expected.pop("name")
        torch.testing.assert_close(step.results, expected, rtol=1e-4, atol=1e-5)


def test_accuracy_over_many_classes_leaves_the_scores_on_the_devices():
    def loss(model, x, y):
        scores = model(x)
        return F.cross_entropy(scores, y), {"best": scores.argmax(1)}

    model, (x, y) = nn.Linear(6, 20_000), vectors()
    expected = model(x).argmax(1)
    step = soybean.parallelize(model, sgd(model), loss, (x, y), devices="cpu:2", strategy="model")
    step(x, y)
    assert "argmax" in step.plan.graph
    assert torch.equal(step.results["best"], expected)


def test_a_loss_that_raises_changes_nothing():
    def loss(model, x, y):
        model.count += 1
        log.append(value := classify(model, x, y))
        model.mean = (model.mean + model(x).mean().detach()) / 2
        if len(x) == 5:
            raise KeyError("the script's own")
        return value

    model, log = with_norm(), []
    model.register_buffer("count", torch.zeros(()))
    model.register_buffer("mean", torch.zeros(()))
    step = soybean.parallelize(model, sgd(model), loss, vectors())
    step(*vectors())
    before = values_of(model)
    with pytest.raises(KeyError, match="script's own"):
        step(*vectors(5))
    with pytest.raises(soybean.InputError, match="labels must be"):
        step(vectors()[0], torch.full([8], 4))
    torch.testing.assert_close(values_of(model), before, rtol=0, atol=0)
    with pytest.raises(soybean.InputError, match="did not run"):
        log[-1] + 1
    step(*vectors())


def test_a_result_that_fails_says_that_the_step_has_trained():
    def loss(model, x, y, table):
        return classify(model, x, y), {"names": table[model(x).argmax(1) + 1]}

    model = mlp()
    step = soybean.parallelize(model, sgd(model), loss, (*vectors(), torch.arange(5)))
    with pytest.raises(soybean.InputError, match="has trained"):
        step(*vectors(), torch.arange(1))
    assert step.steps == 1


def test_a_step_holds_no_batch_once_it_is_over():
    model, (x, y) = mlp(), vectors()
    step = soybean.parallelize(model, sgd(model), classify, vectors())
    step(*vectors())
    memory = StorageWeakRef(x.untyped_storage())
    gc.disable()
    try:
        step(x, y)
        del x
        assert memory.expired()
    finally:
        gc.enable()


def test_a_compiled_model_trains_and_compiles_nothing():
    def backend(*given):
        raise AssertionError

    model, batch = mlp(), vectors()
    expected = classify(model, *batch).item()
    wrapped = torch.compile(model, backend=backend)
    assert soybean.parallelize(wrapped, sgd(model), classify, batch)(*batch) == pytest.approx(expected)


@pytest.mark.parametrize("wrap", [nn.utils.parametrizations.weight_norm, nn.utils.parametrizations.spectral_norm])
def test_a_parametrized_weight(wrap):
    model = mlp()
    wrap(model[0])
    check_training(model, lambda m, x, y: classify(m, x, y) + classify(m, -x, y), [vectors(), vectors(), vectors()])
