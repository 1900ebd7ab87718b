"""The Python of a loss runs at every step, and means what it means in PyTorch."""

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


def hidden(model, x):
    return model[1](model[0](x))


def under(mode):
    def loss(model, x, y):
        with mode():
            target = model(x.flip(0))
        return classify(model, x, y) + F.mse_loss(model(x), target.clone())

    return loss


def enabling_again(model, x, y):
    with torch.no_grad():
        h = hidden(model, x)
        with torch.enable_grad():
            return F.cross_entropy(model[2](h), y)


def freezing(model, x, y):
    model[2].requires_grad_(False)
    first = classify(model, x, y)
    model[2].requires_grad_(True)
    return first + 2 * classify(model, -x, y)


def writing_through_a_detached_alias(model, x, y):
    scores = model(x)
    scores.detach()[:, 0].zero_()
    return F.cross_entropy(scores, y)


def clamping_unseen(model, x, y):
    scores = model(x)
    with torch.no_grad():
        scores.clamp_(-0.1, 0.1)
    return F.cross_entropy(scores, y)


def setting_data(model, x, y):
    scores = model(x)
    scores.data = scores.data.sign()
    return F.cross_entropy(scores, y)


def counting(model, x, y):
    model.calls += 1
    return classify(model, x, y) / model.calls


def averaging(model, x, y):
    scores = model(x)
    model.average.lerp_(scores.mean(0).detach(), 0.4)
    return F.cross_entropy(scores - model.average, y)


def replacing(model, x, y):
    scores = model(x) + model.average
    model.average = scores.detach().mean(0)
    return F.cross_entropy(scores, y)


def queueing(model, x, y):
    scores = model(x)
    place = int(model.place)
    model.average[place] = scores.detach().max()
    model.place[0] = (place + 1) % 4
    return F.cross_entropy(scores * model.average.clone(), y)


def filling_a_new_tensor(model, x, y):
    scores = torch.zeros(len(x), 4)
    for column in range(4):
        scores[:, column] = model(x * column)[:, column]
    return F.cross_entropy(scores, y)


def bounding_weights(model, x, y):
    with torch.no_grad():
        model[0].weight.div_(model[0].weight.norm(dim=1, keepdim=True))
    model[2].bias.data.clamp_(-0.1, 0.1)
    return classify(model, x, y)


def skipping_a_layer(model, x, y):
    h = hidden(model, x)
    return F.cross_entropy(h[:, :4] if model.calls or x.sum() > 0 else model[2](h), y)


def branching_on_outputs(model, x, y):
    scores = model(x)
    while scores.abs().max() > 0.2:
        scores = scores / 2
    return F.cross_entropy(scores, y)


def mining(model, x, y):
    losses = F.cross_entropy(model(x), y, reduction="none")
    return losses[losses > losses.median()].mean() + losses[losses.argsort()[:2]].sum()


def labelling_itself(model, x, y):
    scores = model(x)
    return F.cross_entropy(model(x + 1), scores.argmax(1)) * (scores.argmax(1) != y).float().mean()


def through_numpy(model, x, y):
    scores = model(x)
    return F.cross_entropy(scores * torch.from_numpy(numpy.sort(scores.detach().numpy())), y)


def with_other_weights(model, x, y):
    doubled = {name: 2 * p for name, p in model.named_parameters()}
    return F.cross_entropy(torch.func.functional_call(model, doubled, (x,)), y)


def following_with_a_copy(model, x, y):
    """As a DQN's target does."""
    value = classify(model, x, y) + (model(x) * model.average.clone()).mean()
    model.average.copy_(model[2].bias.detach())
    return value


def following_through_data(model, x, y):
    """As MoCo's key encoder does."""
    model[2].bias.data.mul_(0.5).add_(model[0].bias.data[:4], alpha=0.5)
    return classify(model, x, y)


def aliasing_a_weight(model, x, y):
    if not hasattr(model, "is_ready"):
        model.average.data, model.is_ready = model[2].bias.data, True
    return F.cross_entropy(model(x) * model.average.clone(), y)


def starting_from_the_data(model, x, y):
    if not hasattr(model, "is_ready"):
        with torch.no_grad():
            model[2].bias.copy_(-model(x).mean(0))
        model.is_ready = True
    return classify(model, x, y)


def replacing_a_parameter(model, x, y):
    """As a VQ-VAE's codebook often is."""
    scores = model(x)
    value = F.cross_entropy(scores * model.codes, y)
    model.codes = nn.Parameter((model.codes + scores.mean(0)) / 2)
    return value


def reinforcing(model, x, y):
    scores = model(x)
    actions = torch.multinomial(scores.softmax(1), 1)
    rewards = torch.tensor([float(action == label) for (action,), label in zip(actions.tolist(), y, strict=True)])
    return (
        F.cross_entropy(scores * torch.bernoulli(scores.sigmoid()), actions[:, 0], reduction="none") * (rewards + 1)
    ).mean()


LOSSES = {
    "a distribution": lambda model, x, y: -torch.distributions.Categorical(logits=model(x)).log_prob(y).mean(),
    "no_grad": under(torch.no_grad),
    "inference_mode": under(torch.inference_mode),
    "set_grad_enabled": under(lambda: torch.set_grad_enabled(False)),
    "data": lambda model, x, y: F.cross_entropy(model[2](hidden(model, x).data), y),
    "a mask from the batch": lambda model, x, y: model(x)[y > 0].square().sum() / y.sum().item(),
    "a number read": lambda model, x, y: classify(model, x, y) / float(model(x).std()),
    "a list of outputs": lambda model, x, y: classify(model, x, y) * torch.tensor([model(x).max(), 1.0]).sum(),
    "an overwritten output": lambda model, x, y: model(x).fill_(1).sum() + hidden(model, x).sum(),
    **{
        each.__name__: each
        for each in (
            *(enabling_again, freezing, writing_through_a_detached_alias, clamping_unseen, setting_data, counting),
            *(averaging, replacing, queueing, filling_a_new_tensor, bounding_weights, skipping_a_layer),
            *(following_with_a_copy, following_through_data, starting_from_the_data, replacing_a_parameter),
            *(
                aliasing_a_weight,
                reinforcing,
                branching_on_outputs,
                mining,
                labelling_itself,
                through_numpy,
                with_other_weights,
            ),
        )
    },
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_means_what_it_does_in_pytorch(name):
    model = mlp()
    model.calls, model.codes = 0, nn.Parameter(torch.ones(4))
    model.register_buffer("average", torch.ones(4))
    model.register_buffer("place", torch.zeros(1, dtype=torch.long))
    batches = [vectors() for _ in range(5)]
    twins = check_training(
        model, LOSSES[name], batches, lambda m: optim.SGD(m.parameters(), 0.1, 0.5, weight_decay=0.1)
    )
    assert model.calls == twins.twin.calls
    assert twins.step.verify(*vectors())
    twins.check()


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
