"""Models with experts, scans, images among their tokens or recurrent layers, at about 100M parameters in use.

Each function gives a model, its loss, and a batch of 512 tokens or of about as much work.
"""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn import functional

Case = tuple[Any, Callable[..., torch.Tensor], tuple[Any, ...]]
WORDS, IMAGE = 16000, 15999
COMMON = {"hidden_size": 768, "num_hidden_layers": 12, "vocab_size": WORDS, "pad_token_id": 0, "eos_token_id": 1}
HEADS = {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64, "intermediate_size": 2048}


def own_loss(model: Any, batch: Any) -> torch.Tensor:
    return model(**batch).loss


def by_class(model: Any, *batch: Any) -> torch.Tensor:
    return functional.cross_entropy(model(*batch[:-1]), batch[-1])


def text(rows: int = 2, length: int = 256) -> dict[str, Any]:
    ids = torch.randint(2, IMAGE, (rows, length))
    return {"input_ids": ids, "labels": ids.clone(), "use_cache": False}


def causal(kind: str, **sizes: Any) -> Case:
    config = transformers.AutoConfig.for_model(kind, **COMMON | sizes)
    return transformers.AutoModelForCausalLM.from_config(config), own_loss, (text(),)


def qwen3_moe(experts: int = 16) -> Case:
    return causal("qwen3_moe", **HEADS, num_experts=experts, num_experts_per_tok=4, moe_intermediate_size=512)


def mixtral() -> Case:
    return causal("mixtral", **HEADS | {"intermediate_size": 1024})


def gpt_oss() -> Case:
    return causal("gpt_oss", **HEADS | {"intermediate_size": 512}, num_local_experts=16, num_experts_per_tok=4)


def deepseek_v3() -> Case:
    experts = {"n_routed_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 384, "n_group": 4}
    heads = {"num_attention_heads": 12, "num_key_value_heads": 12, "q_lora_rank": 384, "kv_lora_rank": 128}
    widths = {"qk_rope_head_dim": 32, "qk_nope_head_dim": 64, "v_head_dim": 64, "intermediate_size": 2048}
    return causal("deepseek_v3", **experts, **heads, **widths, topk_group=2, first_k_dense_replace=1)


def qwen3_5(layers: int = 12) -> Case:
    linear = {"linear_num_key_heads": 6, "linear_num_value_heads": 6, "num_hidden_layers": layers}
    return causal(
        "qwen3_5_text", **HEADS | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 256}, **linear
    )


def mamba2(layers: int = 24) -> Case:
    return causal("mamba2", num_hidden_layers=layers, num_heads=24, n_groups=1, chunk_size=64)


def bloom() -> Case:
    return causal("bloom", n_head=12)


def with_images(count: int) -> dict[str, Any]:
    batch = text()
    batch["input_ids"][:, 1 : 1 + count], batch["labels"][:, 1 : 1 + count] = IMAGE, -100
    return batch


def llava() -> Case:
    vision = transformers.CLIPVisionConfig(num_hidden_layers=4, image_size=224, patch_size=28)
    words = transformers.LlamaConfig(**COMMON, **HEADS)
    config = transformers.LlavaConfig(vision_config=vision, text_config=words, image_token_index=IMAGE)
    batch = with_images(64) | {"pixel_values": torch.randn(2, 3, 224, 224)}
    return transformers.LlavaForConditionalGeneration(config), own_loss, (batch,)


def qwen2_5_vl() -> Case:
    vision = {"depth": 4, "hidden_size": 512, "intermediate_size": 1536, "num_heads": 8, "out_hidden_size": 768}
    rotary = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]}
    config = transformers.Qwen2_5_VLConfig(
        vision_config=vision | {"fullatt_block_indexes": [3]},
        text_config=COMMON | HEADS | {"rope_parameters": rotary},
        image_token_id=IMAGE,
    )
    batch = with_images(64) | {
        "pixel_values": torch.randn(512, 1176),
        "image_grid_thw": torch.tensor([[1, 16, 16]] * 2),
    }
    batch["mm_token_type_ids"] = (batch["input_ids"] == IMAGE).int()
    return transformers.Qwen2_5_VLForConditionalGeneration(config), own_loss, (batch,)


def wav2vec2() -> Case:
    """Its layers are all run in every step, so that steps are alike."""
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(layerdrop=0.0, mask_time_prob=0.0))
    return model, own_loss, ({"input_values": torch.randn(2, 82000), "labels": torch.randint(1, 32, (2, 40))},)


class Tagger(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int = 1500) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, width), nn.Linear(width, WORDS)
        self.layers = nn.LSTM(width, width, 3, batch_first=True)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.words(ids))[0]).flatten(0, 1)


def lstm() -> Case:
    return Tagger(), by_class, (torch.randint(WORDS, (16, 32)), torch.randint(WORDS, (512,)))


class VolumeNet(nn.Module):  # type: ignore[misc]
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()

        def block(inputs: int, outputs: int) -> nn.Module:
            pairs = (inputs, outputs), (outputs, outputs)
            layers = ((nn.Conv3d(*pair, 3, padding=1), nn.GroupNorm(8, outputs), nn.ReLU()) for pair in pairs)
            return nn.Sequential(*(layer for each in layers for layer in each))

        self.down = nn.ModuleList(map(block, (1, *widths), widths))
        self.ups = nn.ModuleList(nn.ConvTranspose3d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.up = nn.ModuleList(block(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv3d(widths[0], 3, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skipped = [self.down[0](x)]
        for block in self.down[1:]:
            skipped.append(block(functional.max_pool3d(skipped[-1], 2)))
        x = skipped.pop()
        for up, block in zip(self.ups, self.up, strict=True):
            x = block(torch.cat([skipped.pop(), up(x)], 1))
        return self.head(x)


def unet_3d() -> Case:
    return VolumeNet(), by_class, (torch.randn(2, 1, 48, 48, 48), torch.randint(3, (2, 48, 48, 48)))


class GraphNet(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int = 512) -> None:
        super().__init__()
        self.own, self.messages = (nn.ModuleList(nn.Linear(width, width) for _ in range(4)) for _ in range(2))
        self.head = nn.Linear(width, 40)

    def forward(self, h: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        for own, message in zip(self.own, self.messages, strict=True):
            h = own(h).index_add(0, edges[1], message(h)[edges[0]]).relu()
        return self.head(h)


def graph_network(nodes: int = 20000) -> Case:
    batch = torch.randn(nodes, 512), torch.randint(nodes, (2, 5 * nodes)), torch.randint(40, (nodes,))
    return GraphNet(), by_class, batch


CASES: list[Callable[[], Case]] = [qwen3_moe, mixtral, gpt_oss, deepseek_v3, qwen3_5, mamba2, llava, qwen2_5_vl, bloom]
CASES += [wav2vec2, lstm, unet_3d, graph_network]
