"""Padding, packed documents and windows are found in masks, and attention then runs fused with PyTorch's result."""

import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from families import LAYERS, TOKENS, WORDS
from twins import Twins, check_training, disturbed, own_loss

LENGTH = 12


def is_fused(twins):
    graph = twins.step.plan.graph
    return "= attention(" in graph and "softmax" not in graph


def positions(rows):
    return torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])


def packed(*rows):
    places = positions(rows)
    ids = torch.randint(1, WORDS, places.shape)
    return ({"input_ids": ids, "position_ids": places, "labels": ids.masked_fill(places == 0, -100)},)


def padded(*lengths, left=False):
    mask = torch.arange(LENGTH) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if left else mask
    ids = torch.randint(1, WORDS, mask.shape)
    # The padding's own outputs count too, so they must be PyTorch's.
    return ({"input_ids": ids, "attention_mask": mask.long(), "labels": ids},)


def decoder(kind, **settings):
    config = transformers.AutoConfig.for_model(
        kind, num_key_value_heads=2, head_dim=6, use_cache=False, pad_token_id=0, **TOKENS, **LAYERS, **settings
    )
    return disturbed(transformers.AutoModelForCausalLM.from_config(config)).train()


BATCHES = {
    "packed": lambda: [packed((7, 5), (1, 9, 2), (12,)), packed((2, 2, 8), (6, 6), (11, 1))],
    "padded on the right": lambda: [padded(12, 3, 9), padded(7, 12, 12)],
    "padded on the left": lambda: [padded(12, 3, 9, left=True), padded(7, 12, 1, left=True)],
}


@pytest.mark.parametrize("batches", BATCHES)
@pytest.mark.parametrize("window", [None, 4])
def test_a_decoder_runs_fused_on_what_people_feed_it(window, batches):
    seed = list(BATCHES).index(batches) + (window or 0)
    model = decoder("mistral", sliding_window=window)
    twins = check_training(model, own_loss, BATCHES[batches](), devices="cpu:3", strategy=f"random:{seed}")
    assert is_fused(twins)


def test_batches_of_every_kind_may_follow_each_other():
    model = decoder("qwen3", use_sliding_window=True, sliding_window=5, max_window_layers=1)
    assert set(model.config.layer_types) == {"full_attention", "sliding_attention"}
    batches = [packed((4, 4, 4), (3, 9)), packed((12,), (12,)), packed((4, 4, 4), (2, 5, 5)), padded(5, 12)]
    assert is_fused(check_training(model, own_loss, batches))


def test_documents_of_other_lengths_need_no_new_program(compiled):
    twins = check_training(decoder("llama"), own_loss, BATCHES["packed"]())
    before = len(compiled)
    twins.train(packed((3, 3, 3, 3), (10, 2), (5, 7)))
    assert len(compiled) == before


class Attending(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = torch.nn.Linear(4, 12)

    def forward(self, x, mask):
        q, k, v = (part.unflatten(-1, (2, 2)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        return (F.scaled_dot_product_attention(q, k, v, attn_mask=mask) * x[:, None, :, :2]).sum() / len(x)


def drawn_mask(draw):
    """Of any of the forms, as [3, 1, LENGTH, LENGTH]."""
    place = torch.arange(LENGTH)
    mask = torch.ones(3, 1, LENGTH, LENGTH, dtype=torch.bool)
    if draw.random() < 0.5:
        mask &= place[:, None] >= place
    if draw.random() < 0.5:
        mask &= (place[:, None] - place).abs() < draw.randint(1, 8)
    if draw.random() < 0.5:
        segments = (torch.rand(3, 1, LENGTH) < 0.25).cumsum(-1)
        mask &= segments[..., None] == segments[..., None, :]
    if draw.random() < 0.5:
        mask &= place < torch.randint(6, LENGTH + 1, (3, 1, 1, 1))
    return mask


@pytest.mark.parametrize("seed", range(16))
def test_a_drawn_mask_is_fused_and_a_spoilt_one_is_still_right(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    mask = drawn_mask(draw)
    twins = Twins(Attending(), lambda model, *batch: model(*batch), (torch.randn(3, LENGTH, 4), mask))
    twins.train((torch.randn(3, LENGTH, 4), mask))
    assert is_fused(twins)
    for _ in range(2):
        spoilt = mask.clone()
        spoilt[draw.randrange(3), 0, draw.randrange(LENGTH), draw.randrange(LENGTH)] ^= True
        twins.train((torch.randn(3, LENGTH, 4), spoilt))
    twins.check()
