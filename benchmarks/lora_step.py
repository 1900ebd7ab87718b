"""Trains a language model with LoRA for lora_lengths.py, one line of its input at a time.

A line is JSON: a call, and the lengths of a batch's rows. The answer has the seconds, and the resident bytes after.
"""

import argparse
import json
import sys
import time
from typing import Any

import peft
import torch
import transformers

from harness import resident_bytes
from pytorch_llama import padded_batch


def loss(model: Any, batch: dict[str, torch.Tensor]) -> Any:
    return model(**batch).loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--plain", action="store_true", help="train in PyTorch")
    args = parser.parse_args()
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4)
    step: Any = None
    if not args.plain:
        import soybean

    for line in sys.stdin:
        call, lengths = json.loads(line)
        batch = padded_batch(lengths, model.config.vocab_size)
        start = time.perf_counter()
        if args.plain:
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
        else:
            step = step or soybean.parallelize(model, optimizer, loss, batch, devices="cpu")
            (step.evaluate if call == "evaluate" else step)(batch)
        print(json.dumps([time.perf_counter() - start, resident_bytes()]), flush=True)


if __name__ == "__main__":
    main()
