"""Small models of the families that users bring. Each function gives a model, its loss and a maker of batches."""

import peft
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from corners import batch_clear_of_corners
from torch import nn
from twins import check_training, classify, disturbed, own_loss

SAMPLES = 6
WORDS = 53
TOKENS = {"vocab_size": WORDS, "bos_token_id": 0, "eos_token_id": 0}
LAYERS = {"num_hidden_layers": 2, "hidden_size": 24, "num_attention_heads": 4, "intermediate_size": 20}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def images(model, size=32):
    return disturbed(model), classify, lambda n=SAMPLES: (torch.randn(n, 3, size, size), torch.randint(5, (n,)))


def text(samples=SAMPLES, length=9, classes=None):
    ids = torch.randint(1, WORDS, (samples, length))
    mask = (torch.arange(length) < torch.randint(2, length + 1, (samples, 1))).long()
    labels = torch.randint(classes, (samples,)) if classes else ids.masked_fill(mask == 0, -100)
    return ({"input_ids": ids, "attention_mask": mask, "labels": labels},)


def resnet18():
    return images(torchvision.models.resnet18(num_classes=5), 40)


def mobilenet_v3():
    return images(torchvision.models.mobilenet_v3_small(num_classes=5, dropout=0.0), 48)


def convnext():
    stages = [torchvision.models.convnext.CNBlockConfig(*sizes) for sizes in ((8, 12, 1), (12, None, 2))]
    return images(torchvision.models.ConvNeXt(stages, num_classes=5))


def vit():
    return images(torchvision.models.VisionTransformer(32, 8, 2, 4, 24, 20, num_classes=5))


def swin():
    return images(
        torchvision.models.SwinTransformer([4, 4], 8, [2, 1], [2, 2], [3, 3], stochastic_depth_prob=0, num_classes=5)
    )


def timm_vit():
    return images(timm.create_model("test_vit", img_size=32, depth=2, num_classes=5))


def gpt2(**settings):
    still = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(n_layer=2, n_embd=24, n_head=4, n_positions=40, **TOKENS, **still | settings)
    return disturbed(transformers.GPT2LMHeadModel(config)), own_loss, text


def llama():
    config = transformers.LlamaConfig(**LAYERS, **TOKENS, num_key_value_heads=2, initializer_range=0.2)
    return disturbed(transformers.LlamaForCausalLM(config)), own_loss, text


def bert():
    config = transformers.BertConfig(**LAYERS, **NO_DROPOUT, vocab_size=WORDS, num_labels=3, initializer_range=0.2)
    model = disturbed(transformers.BertForSequenceClassification(config))
    return model, own_loss, lambda n=SAMPLES: text(n, classes=3)


def lora():
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return disturbed(peft.get_peft_model(llama()[0], config)), own_loss, text


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.picture = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.GELU(), nn.Flatten(), nn.Linear(64, 8))
        self.words = nn.Embedding(WORDS, 8)
        self.temperature = nn.Parameter(torch.tensor(0.5))

    def forward(self, pictures, ids, mask):
        words = (self.words(ids) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return F.normalize(self.picture(pictures)) @ F.normalize(words).T * self.temperature.exp()


def towers():
    """Several inputs, and a loss of its own in which the samples meet."""

    def loss(model, pictures, batch):
        scores = model(pictures, batch["input_ids"], batch["attention_mask"])
        own = torch.arange(len(scores))
        return (F.cross_entropy(scores, own) + F.cross_entropy(scores.T, own)) / 2

    return disturbed(Towers()), loss, lambda n=SAMPLES: (torch.randn(n, 3, 6, 6), *text(n))


FAMILIES = [resnet18, mobilenet_v3, convnext, vit, swin, timm_vit, gpt2, llama, bert, lora, towers]


def check_family(family, **options):
    """One step, from the same weights."""
    model, loss, make_batch = family()
    batch = batch_clear_of_corners(model, loss, make_batch)
    check_training(model, loss, [batch], lambda model: torch.optim.SGD(model.parameters(), 0.1), **options)
