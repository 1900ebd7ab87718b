"""Each rule gives PyTorch's value and gradient, in micro-batches too where it keeps the samples apart."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from twins import check_training, disturbed

import soybean

N = 5
MASK = torch.tensor([[1, 0, 1, 1, 0, 1]], dtype=torch.bool)
PLACES = torch.tensor([[3, 0], [1, 1]])


def written(h):
    h = h.clone()
    row = h[:, 1]
    h[:, :, 2:4] *= 3
    h.transpose(1, 2)[:, 0] += 1
    h.view(N, -1)[:, :5] = 0.5
    return h + row[:, None]


def filled(h):
    out = torch.zeros(N, 4, 8)
    out[:, :, 1:7] = h
    out[:, 0, 0] = h[:, 1, 1]
    out[out.new_ones(N, 4).triu() > 0] = 2
    return out


def partly_without_gradient(h):
    with torch.no_grad():
        scale = h.tanh()
    return h * scale + h.detach().square()


def heads(x):
    return x.view(N, 4, 2, 3).transpose(1, 2)


def image(h):
    return h.view(N, 2, 3, 4)


# Each takes h[5, 4, 6], the model for its weights w[6, 6] and v[6], and whole numbers i[5, 4] below 4.
APART = {
    "activations": lambda h, m, i: [
        f(h * 3)
        for f in (F.relu, F.relu6, F.silu, F.gelu, F.mish, F.selu, F.elu, F.hardswish, F.hardsigmoid, F.hardtanh)
    ],
    "more activations": lambda h, m, i: [
        *(f(h * 3) for f in (F.softplus, F.logsigmoid, F.leaky_relu, F.glu, torch.erf, torch.sigmoid, torch.exp)),
        F.gelu(h, approximate="tanh"),
        F.prelu(h, m.v[:4]),
        F.softplus(h, 2, 1),
    ],
    "roots": lambda h, m, i: [
        f(h.abs() + 1) for f in (torch.sqrt, torch.rsqrt, torch.log, torch.log1p, torch.reciprocal)
    ],
    "arithmetic": lambda h, m, i: [
        torch.add(h, m.v, alpha=2),
        1 - h,
        h - h[:, :1],
        2 / (h * h + 1),
        h / (m.v.exp()),
        2**h,
        h**3,
        torch.addcmul(h, h, m.v, value=2),
        torch.lerp(h, m.v.expand_as(h), 0.3),
        h * i[..., None],
    ],
    "choices": lambda h, m, i: [
        torch.where((h > 0) & ~(h >= m.v), h, 0.5),
        h.masked_fill(MASK, -2),
        h.masked_fill((i == 1)[..., None], 3),
        h.clamp(-0.5, 0.2),
        (h - h.detach()).clamp(min=0),
        (h - h.detach()).clamp(max=torch.zeros(())),
        torch.maximum(h, m.v),
        torch.min(h, -h),
        h * (h < 0).float(),
    ],
    "reductions": lambda h, m, i: [
        h.sum(1),
        h.mean((1, 2), keepdim=True),
        h.amax(2),
        h.min(1).values,
        (h - h.detach()).max(1).values,
        F.adaptive_max_pool1d(h - h.detach(), 1),
        h.logsumexp(1),
        h.var(2),
        h.std((1, 2), correction=0),
        *torch.var_mean(h, 1),
        h.norm(dim=1),
        h.norm(1, 2),
        F.cosine_similarity(h, m.v, -1),
        h[:, :1].expand(N, 3, 6).sum(1),
    ],
    "rows": lambda h, m, i: [
        h.softmax(1),
        h.transpose(0, 2).log_softmax(0),
        F.layer_norm(h, (4, 6)),
        F.rms_norm(h, (6,), m.v),
        F.group_norm(h, 2, m.v[:4], m.v[2:]),
        F.instance_norm(h),
        F.normalize(h, dim=2),
    ],
    "views": lambda h, m, i: [
        h.transpose(1, 2).reshape(N, 4, 6).tanh(),
        h.permute(1, 0, 2).reshape(4, N * 2, 3).softmax(-1),
        h.movedim(0, -1).flatten(1).relu(),
        h.repeat(1, 2, 3),
        h.repeat_interleave(2, 1).reshape(N, 6, 8),
        h.repeat(1, 4, 2).tanh().view(N, 2, 2, 2, 2, 2, 2, 3).permute(6, 4, 0, 2, 7, 1, 5, 3).flatten(3).softmax(-1),
        F.pixel_shuffle(h.view(N, 4, 2, 3), 2),
    ],
    "parts": lambda h, m, i: [
        h[:, 1:, ::2],
        h[..., -1],
        h[:, 2],
        h.narrow(2, -3, 2),
        *h.split([1, 5], 2),
        *h.chunk(3, -1),
        *h.unbind(2),
        h.flip(1, 2),
        h.roll((1, -2), (1, 2)),
    ],
    "joins": lambda h, m, i: [
        torch.cat([m.v.expand(N, 1, 6), h, torch.ones(N, 2, 6), i[:, :1, None].expand(N, 1, 6)], 1),
        torch.stack([h, h * 2], 0),
        torch.cat([h, h[..., 6:]], -1),
        h * torch.cat([m.v[:2], m.v[2:]]),
        F.pad(h, (1, -2, 0, 3), value=0.5),
        *(F.pad(h, (2, 1), mode) for mode in ("reflect", "replicate", "circular")),
    ],
    "indices": lambda h, m, i: [
        h[:, PLACES],
        h[:, PLACES, PLACES.T - 2],
        h.index_select(2, PLACES[0]),
        h.gather(2, i[..., None]),
        h.gather(1, i[:, :2, None].expand(N, 2, 6)),
        h[torch.arange(N), i[:, 0]],
        m.w[i],
        F.embedding(i.T, m.w, padding_idx=1),
    ],
    "products": lambda h, m, i: [
        h @ m.w,
        h @ m.w.T,
        h @ m.v,
        h @ h.mT,
        m.w[:3, :4] @ h,
        torch.addmm(m.v, h.view(-1, 6), m.w, beta=2, alpha=0.5),
        torch.baddbmm(h[..., :4], h, h.mT),
        F.linear(h, m.w[:1], m.v[:1]),
        torch.einsum("...td,...sd->...ts", h, h),
        torch.einsum("btd,de,e->bt", h, m.w, m.v),
    ],
    "attention": lambda h, m, i: [
        F.scaled_dot_product_attention(heads(h), heads(h @ m.w), heads(h * 2), **settings)
        for settings in (
            {},
            {"is_causal": True, "scale": 0.3},
            {"attn_mask": (i > 1)[:, None, None]},
            {"attn_mask": (i > 0)[:, None, None] & torch.ones(4, 4, dtype=torch.bool).tril()},
            {"attn_mask": i[:, None, :, None] >= i[:, None, None]},
            {"attn_mask": torch.ones(4, 4, dtype=torch.bool).triu()},
            {"attn_mask": m.w[:4, :4]},
        )
    ],
    "other attention": lambda h, m, i: [
        F.scaled_dot_product_attention(heads(h), heads(h)[:, :1], heads(h)[:, 1:], enable_gqa=True),
        F.scaled_dot_product_attention(h, h[:, :3], h[:, 1:]),
        F.scaled_dot_product_attention(h, h, h[..., :2], is_causal=True),
    ],
    "images": lambda h, m, i: [
        F.conv1d(h, m.w.view(3, 4, 3), m.v[:3], 2, 1),
        F.conv2d(image(h), m.w.view(6, 1, 2, 3), padding="same", groups=2),
        F.conv_transpose2d(image(h), m.w.view(2, 2, 3, 3), None, 2, 1, 1),
        F.max_pool2d(image(h), 2, ceil_mode=True),
        F.max_pool1d(h, 3, 2, 1),
        F.avg_pool2d(image(h), 3, 1, 1, count_include_pad=False),
        F.adaptive_avg_pool1d(h, 4),
        F.adaptive_max_pool2d(image(h), 1),
        F.adaptive_max_pool2d(image(h), (3, 2)),
        F.interpolate(image(h), scale_factor=1.7),
        F.interpolate(image(h), (5, 3), mode="bilinear"),
        F.interpolate(image(h), (2, 7), mode="bicubic", antialias=True),
        F.interpolate(image(h), scale_factor=(1.5, 0.8), mode="bicubic"),
        F.interpolate(h, 9, mode="linear", align_corners=True),
    ],
    "labels": lambda h, m, i: [
        F.cross_entropy(h.view(-1, 6), i.view(-1), ignore_index=2),
        F.cross_entropy(h.transpose(1, 2), i, torch.arange(1.0, 7), ignore_index=0, label_smoothing=0.2),
        F.cross_entropy(h.transpose(0, 1).flatten(0, 1), i.T.flatten(), reduction="none"),
        F.cross_entropy(h[:, 0], i[:, 0], reduction="sum"),
        F.cross_entropy(h, h.detach().flip(2).softmax(1), label_smoothing=0.1),
        F.nll_loss(h.transpose(1, 2), i, torch.arange(1.0, 7), ignore_index=3),
    ],
    "distances": lambda h, m, i: [
        F.mse_loss(h[..., 0], i.float()),
        F.l1_loss(h, m.v.expand_as(h), reduction="sum"),
        F.huber_loss(h[..., 0], i.float(), delta=0.7),
        F.smooth_l1_loss(h[..., 0], i.float(), beta=0.6, reduction="none"),
        F.binary_cross_entropy_with_logits(h[..., 0], i / 3, torch.arange(4.0), pos_weight=torch.arange(1.0, 5)),
        F.binary_cross_entropy(h[..., 0].sigmoid(), i / 3),
        F.binary_cross_entropy((h[..., 0] - 50).sigmoid(), i / 3) / 50,
        F.margin_ranking_loss(h[..., 0], h[..., 1], i % 2 * 2 - 1.0, margin=0.3),
        F.cosine_embedding_loss(h[:, 0], h[:, 1], i[:, 0] % 2 * 2 - 1, margin=0.1),
        torch.stack([h.mean(), -h.square().sum() / 9]).mean() * m.v.exp().sum(),
        F.kl_div(h[..., 0], i / 3, reduction="batchmean"),
        F.triplet_margin_loss(h[:, 0], h[:, 1], h[:, 2], swap=True),
        (h[..., 0] * (i > 0)).sum() / (i > 0).sum(),
    ],
    "rankings": lambda h, m, i: [
        h.topk(2).values,
        h.topk(3, 1, largest=False).values,
        h.tanh().gather(2, h.topk(3).indices),
        torch.zeros_like(h).scatter(2, *h.topk(2)[::-1]),
        h * F.one_hot(h.argmax(2), 6),
        m.w[h.argmax(2)],
        F.embedding(h.argmin(2), m.w),
    ],
    "sums by indices": lambda h, m, i: [
        h.cumsum(1),
        h.scatter_add(2, i[..., None], h[..., 1:2]),
        h.index_add(2, PLACES[1], h[..., :2], alpha=2),
        h.tril(1) + h.triu(),
        h.sin() * (3 * h).cos(),
    ],
    "volumes": lambda h, m, i: [
        F.conv3d(h.view(N, 2, 2, 2, 3), m.w.view(3, 2, 3, 1, 2), m.v[:3], (1, 2, 1), 1),
        F.conv_transpose3d(h.view(N, 3, 2, 2, 2), m.w.view(3, 2, 2, 1, 3), m.v[:2], (2, 1, 3)),
        F.max_pool3d(h.view(N, 1, 4, 2, 3), 2, 1, 1),
        F.avg_pool3d(h.view(N, 1, 4, 2, 3), (3, 2, 2), 1, (1, 0, 1), count_include_pad=False),
    ],
    "in place": lambda h, m, i: [written(h)],
    "without gradient": lambda h, m, i: [partly_without_gradient(h)],
}
TOGETHER = {
    "across the batch": lambda h, m, i: [
        h - h.mean(0),
        h[1:] * h[:-1],
        h[0],
        torch.cat([h, h * 2]),
        h.max(),
        h.roll(1, 0),
    ],
    "pairs": lambda h, m, i: [h[:, 0] @ h[:, 1].T, h[:, None] - h[None], h.reshape(8, 15).softmax(1), h[i[:, 0]]],
    "the root of a mean": lambda h, m, i: [h.square().mean().sqrt()],
    "a ratio of sums": lambda h, m, i: [h.sum() / (h.sigmoid().sum() + 1)],
    "a product of means": lambda h, m, i: [(h.mean() + 1) * h.square().mean()],
    "a mean beside the samples": lambda h, m, i: [(h - h.mean()).abs()],
    "the spread of all": lambda h, m, i: [h.std()],
    "by position": lambda h, m, i: [h * torch.arange(N)[:, None, None], h * m.v[:N, None, None], filled(h)],
}


class Weights(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(3, 6)
        self.w = nn.Parameter(torch.randn(6, 6))
        self.v = nn.Parameter(torch.randn(6))


def weighed(outputs):
    """Every element of a sample counts differently, so one that is out of place shows."""
    total = 0
    for y in outputs:
        # The samples' dimension keeps one weight, or the batch could not run in parts.
        shape = [1 if size % N == 0 else size for size in y.shape]
        total = total + (y * torch.arange(1.0, 1 + torch.Size(shape).numel()).cos().view(shape)).sum()
    return total / N


def check(function, **options):
    def loss(model, x, i):
        return weighed(function(model.first(x), model, i))

    check_training(disturbed(Weights()), loss, [(torch.randn(N, 4, 3), torch.randint(4, (N, 4)))], **options)


@pytest.mark.parametrize("name", APART)
def test_an_op_on_each_sample(name):
    check(APART[name], devices="cpu:3", strategy="random:4", microbatches=2)


@pytest.mark.parametrize("name", TOGETHER)
def test_an_op_in_which_samples_meet(name):
    check(TOGETHER[name], devices="cpu:3", strategy="random:4")
    with pytest.raises(soybean.InputError, match="mixes the samples"):
        check(TOGETHER[name], microbatches=2)


@pytest.mark.parametrize("seed", range(6))
def test_any_chain_of_views(seed):
    def chain(h, draw):
        for _ in range(4):
            h = h.permute(draw.sample(range(h.ndim), h.ndim))
            sizes = [1] * draw.randint(1, 4)
            for factor in (2, 2, 2, 3, N):
                sizes[draw.randrange(len(sizes))] *= factor
            h = draw.choice([torch.tanh, lambda x: x.softmax(-1), lambda x: x * x.flip(0), torch.clone])(
                h.reshape(sizes)
            )
        return h * torch.arange(h.numel()).view(h.shape).cos()

    check(lambda h, m, i: [chain(h, random.Random(4 * seed + k)) for k in range(4)], strategy=f"random:{seed}")
