"""As families.py, for the models that need experts, scans, images among their tokens, or PyTorch's own kernels."""

import torch
import torch.nn.functional as F
import transformers
from families import SAMPLES, text
from tiny_models import settings_of, tiny_config
from torch import nn
from twins import disturbed, own_loss

IMAGE, VISION_START = 90, 91


def causal(kind, **changes):
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(kind, **changes))
    return disturbed(model).train(), own_loss, text


def qwen3_moe():
    return causal("qwen3_moe", output_router_logits=True, router_aux_loss_coef=0.1)


def mixtral():
    return causal("mixtral")


def gpt_oss():
    return causal("gpt_oss")


def deepseek_v3():
    return causal("deepseek_v3", v_head_dim=6)


def qwen3_5():
    return causal("qwen3_5_text")


def mamba2():
    return causal("mamba2")


def mamba():
    return causal("mamba")


def bloom():
    return causal("bloom")


def with_images(counts):
    """Text whose rows have so many tokens that stand for patches."""
    [batch] = text(len(counts), 14)
    batch["attention_mask"][:, :11] = 1
    for row, count in enumerate(counts):
        batch["input_ids"][row, 1 : 1 + count] = IMAGE
        batch["labels"][row, 1 : 1 + count] = -100
    return batch


def llava():
    vision = transformers.CLIPVisionConfig()
    vision = transformers.CLIPVisionConfig(**settings_of(vision) | {"image_size": 8, "patch_size": 4})
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny_config("llama"), image_token_index=IMAGE)

    def make_batch(samples=SAMPLES):
        images = [2, *torch.randint(3, (samples - 1,)).tolist()]
        return (with_images([4 * count for count in images]) | {"pixel_values": torch.randn(sum(images), 3, 8, 8)},)

    return disturbed(transformers.LlavaForConditionalGeneration(config)), own_loss, make_batch


def qwen2_5_vl():
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 20, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [1], "initializer_range": 0.1}
    config = transformers.Qwen2_5_VLConfig(
        vision_config=vision, text_config=tiny_config("qwen2_5_vl_text").to_dict(), image_token_id=IMAGE
    )

    def make_batch(samples=SAMPLES):
        grids = F.pad(2 * torch.randint(1, 4, (samples, 2)), (1, 0), value=1)
        batch = with_images((grids.prod(1) // 4).tolist())
        patches = torch.randn(int(grids.prod(1).sum()), 3 * 2 * 2 * 2)
        kinds = (batch["input_ids"] == IMAGE).int()
        return (batch | {"pixel_values": patches, "image_grid_thw": grids, "mm_token_type_ids": kinds},)

    return disturbed(transformers.Qwen2_5_VLForConditionalGeneration(config)), own_loss, make_batch


def wav2vec2():
    waves = {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (6, 3), "num_conv_pos_embeddings": 4}
    config = tiny_config("wav2vec2", **waves, num_conv_pos_embedding_groups=2, mask_time_prob=0.0, num_hidden_layers=2)

    def make_batch(samples=SAMPLES):
        labels = torch.randint(2, 20, (samples, 5)).masked_fill(
            torch.arange(5) >= torch.randint(1, 6, (samples, 1)), -100
        )
        return ({"input_values": torch.randn(samples, 200), "labels": labels},)

    return disturbed(transformers.Wav2Vec2ForCTC(config)), own_loss, make_batch


class Tagger(nn.Module):
    def __init__(self, words=20, width=8):
        super().__init__()
        self.words = nn.Embedding(words, width)
        self.layers = nn.LSTM(width, width, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * width, words)

    def forward(self, ids):
        return self.head(self.layers(self.words(ids))[0]).mT


def by_class(model, x, y):
    return F.cross_entropy(model(x), y)


def lstm():
    return Tagger(), by_class, lambda n=SAMPLES: (torch.randint(20, (n, 7)), torch.randint(20, (n, 7)))


class VolumeNet(nn.Module):
    def __init__(self, width=4):
        super().__init__()

        def block(inputs, outputs):
            return nn.Sequential(nn.Conv3d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.GELU())

        self.top, self.bottom, self.out = block(1, width), block(width, 2 * width), block(2 * width, width)
        self.up, self.head = nn.ConvTranspose3d(2 * width, width, 2, 2), nn.Conv3d(width, 3, 1)

    def forward(self, x):
        skipped = self.top(x)
        return self.head(self.out(torch.cat([skipped, self.up(self.bottom(F.max_pool3d(skipped, 2)))], 1)))


def unet_3d():
    return disturbed(VolumeNet()), by_class, lambda n=3: (torch.randn(n, 1, 4, 6, 8), torch.randint(3, (n, 4, 6, 8)))


class GraphNet(nn.Module):
    """Messages are summed along the edges, weighed by a softmax over each node's own."""

    def __init__(self, width=8):
        super().__init__()
        self.first, self.message, self.score = nn.Linear(5, width), nn.Linear(width, width), nn.Linear(width, 1)
        self.head = nn.Linear(width, 3)

    def forward(self, nodes, edges):
        h = self.first(nodes).tanh()
        sources, targets = edges
        scores = self.score(h)[sources].squeeze(1)
        top = scores.new_zeros(len(h)).scatter_reduce(0, targets, scores, "amax", include_self=False)
        weights = (scores - top[targets]).exp()
        weights = weights / weights.new_zeros(len(h)).scatter_add(0, targets, weights)[targets]
        return self.head(h.index_add(0, targets, self.message(h)[sources] * weights[:, None]).tanh())


def graph_network():
    def make_batch(nodes=12):
        return torch.randn(nodes, 5), torch.randint(nodes, (2, 30)), torch.randint(3, (nodes,))

    return GraphNet(), lambda model, x, edges, y: F.cross_entropy(model(x, edges), y), make_batch


WIDE_FAMILIES = [qwen3_moe, mixtral, gpt_oss, deepseek_v3, qwen3_5, mamba2, mamba, llava, qwen2_5_vl, bloom, wav2vec2]
WIDE_FAMILIES += [lstm, unet_3d, graph_network]
