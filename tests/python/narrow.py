"""Models whose frozen weights have 16 or 4 bits, each beside a twin with the same values in float32."""

import copy

import bitsandbytes as bnb
import peft
import torch
import transformers
from families import TOKENS, text
from torch import nn
from twins import assert_same_changes, disturbed, own_loss, pytorch_step, sgd

import soybean

FORMS = ["bfloat16", "float16", "nf4", "bitsandbytes", "bitsandbytes, doubly"]


def dequantised(x):
    return bnb.functional.dequantize_4bit(*bnb.functional.quantize_4bit(x.detach().float(), quant_type="nf4"))


def packed(layer, **options):
    has_bias = layer.bias is not None
    other = bnb.nn.Linear4bit(layer.in_features, layer.out_features, has_bias, **{"quant_type": "nf4"} | options)
    other.load_state_dict(layer.state_dict())
    return other.to("cpu")


def trained_of(model):
    return {name: x.detach().clone() for name, x in model.named_parameters() if x.requires_grad}


class Pair:
    def __init__(self, model, twin, loss, batch, make_optimizer=sgd, **options):
        self.model, self.twin, self.loss, self.batch, self.start = model, twin, loss, batch, trained_of(twin)
        self.twins_optimizer, self.clip_norm = make_optimizer(twin), options.get("clip_norm")
        options = {"devices": "cpu", "precision": "fp32"} | options
        self.step = soybean.parallelize(model, make_optimizer(model), loss, batch(), **options)

    def train(self, tolerance=1e-3):
        for batch in (self.batch(), self.batch()):
            expected = pytorch_step(self.twin, self.twins_optimizer, self.loss, batch, self.clip_norm)
            assert abs(self.step(*batch) - expected) <= tolerance / 10 * max(abs(expected), 1)

    def check(self, tolerance=1e-3):
        self.train(tolerance)
        self.step.sync()
        assert_same_changes(self.start, trained_of(self.model), trained_of(self.twin), tolerance)


def with_lora(model, **settings):
    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


def lora_llama(form, inner=96, **options):
    """Its rows have two blocks of 64, or three of 32."""
    sizes = {"hidden_size": 128, "intermediate_size": inner, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **TOKENS, num_hidden_layers=2, tie_word_embeddings=True)
    config.initializer_range = 0.1
    model = disturbed(transformers.LlamaForCausalLM(config)).to(torch.float16 if form == "float16" else torch.bfloat16)
    twin = copy.deepcopy(model).float()
    for path, layer in twin.model.named_modules(prefix="model"):
        if isinstance(layer, nn.Linear) and form == "nf4":
            layer.weight.data = dequantised(layer.weight)
        elif isinstance(layer, nn.Linear) and form.startswith("bitsandbytes"):
            own = packed(layer, compress_statistics=form.endswith("doubly"))
            model.set_submodule(path, own)
            model.is_loaded_in_4bit = True
            layer.weight.data = bnb.functional.dequantize_4bit(own.weight.data, own.weight.quant_state)
    quantize = "nf4" if form == "nf4" else None
    model, twin = with_lora(model), with_lora(twin)
    twin.load_state_dict(trained_of(model), strict=False)
    return Pair(model, twin, own_loss, text, quantize=quantize, **options)
