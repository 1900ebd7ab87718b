"""Small models and losses, drawn from a seed. All are smooth, so rounding tips no choice."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 6
WORDS = 7


def attend(block, h):
    q, k, v = (x.unflatten(-1, (2, -1)).transpose(1, 2) for x in (block.first(h), block.second(h), h))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def write_in_place(block, h):
    y = block.first(h)
    part = y[..., 1:4]
    y[..., :2] *= block.gain
    y[:, -1] += block.vector
    return y.tanh() + part.mean(-1, keepdim=True)


def follow_a_teacher(mode):
    def forward(block, h):
        with mode():
            target = block.second(h).tanh()
        return block.first(h) * target.clone()

    return forward


def keep_an_average(block, h):
    y = block.first(h).tanh()
    with torch.no_grad():
        block.average.lerp_(y.mean((0, 1)), 0.3)
    return y - block.average.clone()


def carry_a_mean(block, h):
    y = block.first(h) + block.average
    block.average = y.detach().mean((0, 1))
    return y.tanh()


def count_calls(block, h):
    block.calls += 1
    return block.first(h).tanh() * (1 + 1 / block.calls)


def bound_the_weights(block, h):
    block.vector.data.clamp_(-0.6, 0.6)
    return h * block.vector.exp()


def switch_off_a_gradient(block, h):
    block.second.requires_grad_(False)
    y = block.second(h)
    block.second.requires_grad_(True)
    return (y + block.second(h).tanh()) / 2


# These do the same when a checkpoint runs them again.
PURE = [
    lambda b, h: b.first(h).tanh() * b.gain,
    lambda b, h: b.second(F.gelu(b.first(h))),
    lambda b, h: F.silu(b.first(h)) * b.first(h.flip(1)),
    lambda b, h: F.layer_norm(h, [WIDTH], b.vector + 1),
    lambda b, h: b.squash(h @ b.first.weight + b.vector),
    lambda b, h: F.conv1d(h.mT, b.first.weight.view(WIDTH, 2, 3), padding=1, groups=3).mT,
    lambda b, h: b.first(h) * b.second(h).detach().sigmoid(),
    lambda b, h: b.first(h).tanh() + b.second(h.data).tanh() + b.vector.data,
    lambda b, h: b.first(h).tanh() if b.training else b.second(h).tanh(),
    lambda b, h: b.first(h).tanh() if h.shape[1] % 2 else h * b.vector,
    lambda b, h: b.first(h).tanh() * torch.arange(1, h.shape[1] + 1)[:, None].rsqrt(),
    lambda b, h: b.first(h).tanh() + 0.1 * torch.randn_like(h),
    attend,
    write_in_place,
    follow_a_teacher(torch.no_grad),
]
IMPURE = [
    lambda b, h: b.first(h).tanh() if random.random() < 0.5 else b.second(h).tanh(),
    lambda b, h: b.first(h).tanh() if torch.rand(()) < 0.5 else torch.zeros_like(h),
    lambda b, h: b.first(h).tanh() * random.uniform(0.5, 1),
    follow_a_teacher(torch.inference_mode),
    count_calls,
    bound_the_weights,
    switch_off_a_gradient,
]
# In these the samples meet, so micro-batches would change them.
MIXING = [
    lambda b, h: b.norm(b.first(h).flatten(0, 1)).view_as(h),
    lambda b, h: b.first(h).tanh() if h.mean() > 0 else b.second(h).tanh(),
    lambda b, h: b.first(h) / (1 + h.square().mean().item()),
    lambda b, h: b.first(h - h.mean(0)).tanh(),
    keep_an_average,
    carry_a_mean,
]


class Block(nn.Module):
    def __init__(self, function, reentrant):
        super().__init__()
        self.function, self.reentrant = function, reentrant
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.norm = nn.BatchNorm1d(WIDTH, eps=0.1)
        self.vector = nn.Parameter(torch.randn(WIDTH) / 2)
        self.register_buffer("average", torch.zeros(WIDTH))
        self.gain, self.squash, self.calls = 1.0, torch.tanh, 0

    def forward(self, h):
        if self.reentrant is None or not (self.training and h.requires_grad):
            return h + self.function(self, h)
        return h + checkpoint(lambda x: self.function(self, x), h, use_reentrant=self.reentrant)


class Drawn(nn.Module):
    def __init__(self, draw, may_mix):
        super().__init__()
        functions = draw.choices(PURE + IMPURE + MIXING * may_mix, k=draw.randint(1, 4))
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.Sequential(
            *(Block(each, draw.choice([None, None, False, True]) if each in PURE else None) for each in functions)
        )
        if draw.random() < 0.3:
            self.head.weight = self.words.weight
        if draw.random() < 0.2:
            self.blocks[0].register_forward_hook(lambda block, given, result: result * block.gain)
        self.smoothing, self.log = 0.0, []

    def forward(self, ids):
        return self.head(self.blocks(self.words(ids))) / 2


def token_loss(model, ids, labels):
    return F.cross_entropy(model(ids).flatten(0, 1), labels.flatten(), label_smoothing=model.smoothing)


def logged_loss(model, ids, labels):
    scores = model(ids)
    loss = F.cross_entropy(scores.mT, labels)
    model.log.append(loss.detach())
    return loss, {"confidence": scores.softmax(-1).amax(-1).mean(), "scores": scores[:, 0], "count": len(ids)}


def printed_loss(model, ids, labels):
    scores = model(ids)
    loss = F.mse_loss(scores, F.one_hot(ids, WORDS).float()) + 0.01 * model.head.weight.square().sum()
    model.log.append(loss.item())
    return loss


def masked_loss(model, ids, labels):
    return F.cross_entropy(model(ids)[labels >= 0], labels[labels >= 0])


def draw_loss(draw, may_mix):
    return draw.choice([token_loss, logged_loss, printed_loss] + [masked_loss] * may_mix)


def draw_batch(samples, length):
    ids, labels = torch.randint(WORDS, (2, samples, length))
    return ids, labels.masked_fill((torch.rand(samples, length) < 0.3) & (torch.arange(length) > 0), -100)
