#!/usr/bin/env python3
"""Fine-tunes a published model with QLoRA in SoyBean and in peft with bitsandbytes, and compares the losses.

    benchmarks/qlora_curve.py README.md

It then loads SoyBean's adapter on bitsandbytes' model. The interpreter needs the wheel, transformers, peft and
bitsandbytes.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import soybean
from harness import table
from lora_step import loss


def base_of(name: str, is_packed: bool) -> Any:
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, **{"quantization_config": config} if is_packed else {}
    )


def with_adapter(base: Any) -> tuple[Any, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    return model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 5e-4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    ids = transformers.AutoTokenizer.from_pretrained(args.model)(args.text.read_text(), return_tensors="pt").input_ids
    parts = ids[0, : ids.shape[1] // 256 * 256].view(-1, 2, 128)
    *batches, held_out = ({"input_ids": x, "labels": x} for x in parts[: args.steps + 1])

    model, optimizer = with_adapter(base_of(args.model, is_packed=True))
    expected = []
    for batch in batches:
        (value := loss(model, batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(value.item())
    before = loss(base_of(args.model, is_packed=True).train(), held_out).item()
    rows = [["peft and bitsandbytes", f"{expected[-1]:.4f}", "", f"{loss(model, held_out).item():.4f}"]]
    for name, is_packed in (("quantize='nf4'", False), ("bitsandbytes' model", True)):
        model, optimizer = with_adapter(base_of(args.model, is_packed))
        step = soybean.parallelize(model, optimizer, loss, batches[0], quantize=None if is_packed else "nf4")
        losses = [step(batch) for batch in batches]
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            loaded = peft.PeftModel.from_pretrained(base_of(args.model, is_packed=True), folder).train()
        furthest = max(abs(ours / theirs - 1) for ours, theirs in zip(losses, expected, strict=True))
        rows.append([name, f"{losses[-1]:.4f}", f"{furthest:.2%}", f"{loss(loaded, held_out).item():.4f}"])
    print(f"{len(batches)} steps; before them, the held-out loss is {before:.4f}")
    print(table(["trained by", "last loss", "furthest from peft's", "held out, in peft"], rows))


if __name__ == "__main__":
    main()
