"""Trains a language model with LoRA for lora_lengths.py, one line of its input at a time.

A line is JSON: the lengths of a batch's rows, and the share of each that is a prompt. The answer has the seconds, and
the most bytes that have been resident.
"""

import argparse
import json
import resource
import sys
import time
from typing import Any

import peft
import torch
import transformers

from pytorch_llama import IGNORED, padded_batch


def loss(model: Any, batch: dict[str, torch.Tensor]) -> Any:
    return model(**batch).loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--plain", action="store_true", help="train in PyTorch")
    parser.add_argument("--nf4", action="store_true", help="keep the base in 4 bits, in PyTorch with bitsandbytes")
    args = parser.parse_args()
    torch.manual_seed(0)
    packing = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    loading = {"quantization_config": packing} if args.nf4 and args.plain else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, **loading)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4, fused=True)
    options: dict[str, Any] = {"devices": "cpu", "precision": "fp32", "quantize": "nf4" if args.nf4 else None}
    step: Any = None
    if not args.plain:
        import soybean

    print("ready", flush=True)
    for line in sys.stdin:
        lengths, prompt = json.loads(line)
        batch = padded_batch(lengths, model.config.vocab_size)
        for labels, length in zip(batch["labels"], lengths, strict=True):
            labels[: int(prompt * length)] = IGNORED
        start = time.perf_counter()
        if args.plain:
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
        else:
            step = step or soybean.parallelize(model, optimizer, loss, batch, **options)
            step(batch)
        seconds, peak = time.perf_counter() - start, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(json.dumps([seconds, peak]), flush=True)


if __name__ == "__main__":
    main()
