"""Trains many of torchvision's, timm's and transformers' models through the package, each against PyTorch's own step.

Usage: python check_python_models.py [--strategy S] [--devices D] [torchvision|timm|transformers|NAME]...

It needs the wheel, torchvision, timm and transformers, and downloads nothing.
"""

import argparse
import sys
import time
import warnings

import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers

import soybean

TORCHVISION = """
    alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3 maxvit_t mnasnet0_5
    mobilenet_v2 mobilenet_v3_large regnet_y_400mf resnet50 resnext50_32x4d shufflenet_v2_x0_5 squeezenet1_1 swin_t
    swin_v2_t vgg11_bn vit_b_32
""".split()  # noqa: SIM905
TIMM = """
    beit_base_patch16_224 cait_xxs24_224 convmixer_768_32 convnextv2_atto deit_tiny_distilled_patch16_224 dm_nfnet_f0
    ecaresnet26t edgenext_xx_small efficientformer_l1 eva02_tiny_patch14_224 ghostnet_050 gmlp_ti16_224 lcnet_035
    levit_128s mixer_s32_224 mobilenetv4_conv_small mobilevit_xxs pit_ti_224 poolformer_s12 pvt_v2_b0 repvgg_a0
    resnest14d resnetv2_50x1_bit swin_tiny_patch4_window7_224 tf_efficientnet_b0 vit_small_patch14_dinov2
    vit_tiny_patch16_224 xcit_nano_12_p16_224
""".split()  # noqa: SIM905
TRANSFORMERS = {
    "CausalLM": "falcon gemma gemma2 gemma3_text gpt2 gpt_neo gpt_neox gptj llama mistral olmo2 opt "
    "phi phi3 qwen2 qwen3",
    "MaskedLM": "albert bert deberta-v2 distilbert electra modernbert mpnet roberta",
    "SequenceClassification": "bert gpt2 llama roberta",
    "TokenClassification": "bert",
    "QuestionAnswering": "bert",
    "Seq2SeqLM": "bart t5",
    "ImageClassification": "beit convnext dinov2 mobilenet_v2 resnet swin vit",
}
SMALL = {
    **dict.fromkeys(
        ["hidden_size", "d_model", "n_embd", "dim", "embedding_size", "word_embed_proj_dim", "pooler_hidden_size"], 32
    ),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "d_ff", "hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim"], 48),
    **dict.fromkeys(["num_attention_heads", "encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(
        ["num_hidden_layers", "encoder_layers", "decoder_layers", "num_decoder_layers", "num_key_value_heads"], 2
    ),
    **{"head_dim": 8, "d_kv": 8, "rotary_dim": 4, "sliding_window": 5, "vocab_size": 99, "pad_token_id": 1},
    **{"bos_token_id": 0, "eos_token_id": 2, "attention_types": [[["global", "local"], 1]]},
}


def classify(model, x, y):
    scores = model(x)
    return sum(F.cross_entropy(each, y) for each in (scores if isinstance(scores, tuple) else [scores]))


def images(model, size):
    return model, classify, (torch.randn(3, 3, size, size), torch.randint(10, (3,)))


def of_torchvision(name):
    size = 299 if name == "inception_v3" else 224 if "vit" in name else 96
    return images(torchvision.models.get_model(name, num_classes=10), size)


def of_timm(name):
    settings = {"depth": 2} if name.startswith(("beit", "vit", "eva", "deit", "cait")) else {}
    model = timm.create_model(name, num_classes=10, **settings)
    return images(model, model.default_cfg["input_size"][-1] if model.default_cfg.get("fixed_input_size") else 96)


def of_transformers(name):
    kind, task = name.split(":")
    default = transformers.AutoConfig.for_model(kind)
    is_staged = hasattr(default, "depths") or kind == "mobilenet_v2"
    small = {key: value for key, value in SMALL.items() if hasattr(default, key) and not is_staged}
    small = {key: value for key, value in small.items() if not isinstance(getattr(type(default), key, None), property)}
    config = transformers.AutoConfig.for_model(kind, **small, num_labels=2, decoder_start_token_id=0)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    mask = (torch.arange(12) < torch.tensor([[12], [7], [9]])).long()
    ids = torch.randint(3, 99, (3, 12)).masked_fill(mask == 0, 1)
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    if task == "ImageClassification":
        batch = {"pixel_values": torch.randn(3, 3, 224, 224)}
    if task == "QuestionAnswering":
        batch = {"input_ids": ids, "start_positions": torch.tensor([1, 2, 3]), "end_positions": torch.tensor([4, 2, 5])}
    if task.endswith("Classification"):
        batch["labels"] = torch.randint(2, (3, 12) if task.startswith("Token") else (3,))
    return model, lambda model, batch: model(**batch).loss, (batch,)


SOURCES = {
    "torchvision": (of_torchvision, TORCHVISION),
    "timm": (of_timm, TIMM),
    "transformers": (
        of_transformers,
        [f"{kind}:{task}" for task, kinds in TRANSFORMERS.items() for kind in kinds.split()],
    ),
}


def check(make, name, options):
    torch.manual_seed(0)
    model, loss, batch = make(name)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.numel() > 1 and parameter.std() == 0:
                parameter.add_(0.05 * torch.randn_like(parameter))
    step = soybean.parallelize(model.train(), torch.optim.SGD(model.parameters(), 0.1), loss, batch, **options)
    verification = step.verify(*batch)
    step.evaluate(*batch)
    return (
        f"{verification.verdict}: error {verification.error:.1g}, allowance {max(verification.allowances.values()):.2g}"
    )


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("names", nargs="*", default=list(SOURCES))
    parser.add_argument("--strategy", default="auto")
    parser.add_argument("--devices", default="cpu:2")
    options = vars(parser.parse_args())
    wanted = options.pop("names")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    failures = 0
    for source, (make, names) in SOURCES.items():
        for name in (name for name in names if {source, name} & {*wanted}):
            start = time.monotonic()
            try:
                outcome = check(make, name, options)
            except Exception as error:
                failures += 1
                outcome = f"FAILED: {type(error).__name__}: {error}"
            print(f"{name:40} {time.monotonic() - start:4.0f} s  {outcome}", flush=True)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
