"""Gradient modes, writes, reads and branches inside a loss mean what they mean in PyTorch."""

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from twins import check_training, classify, mlp, vectors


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
