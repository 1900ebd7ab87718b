"""Fine-tunes a language model with LoRA on the paragraphs of a text file, and saves the adapter."""

import argparse
import re
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import soybean

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
parser.add_argument("--out", default="adapter")
parser.add_argument("--context", type=int, default=128)
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--lr", type=float, default=5e-4)
parser.add_argument("--dtype", default="auto", help="of the weights; by default the folder's own")
parser.add_argument("--quantize", choices=["nf4"])
parser.add_argument("--devices")
args = parser.parse_args()

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")).train()
paragraphs = [
    words for each in re.split(r"\n\s*\n", args.text.read_text("utf-8-sig")) if len(words := each.split()) > 3
]
if not paragraphs:
    parser.error("the text has no paragraph of over three words")


def collate(rows: list[list[str]]) -> Any:
    """Each batch is padded to its own longest row."""
    texts = [" ".join(words) for words in rows]
    return tokenizer(texts, padding=True, truncation=True, max_length=args.context, return_tensors="pt")


def loss(model: torch.nn.Module, batch: Any) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    output = model(**batch, labels=labels)
    right = output.logits.argmax(-1)[:, :-1] == labels[:, 1:]
    return output.loss, {"accuracy": right.sum() / (labels[:, 1:] >= 0).sum()}


loader = DataLoader(paragraphs, args.batch, shuffle=True, collate_fn=collate)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], args.lr)
scheduler = get_cosine_schedule_with_warmup(optimizer, len(loader) // 10, len(loader))
example = collate(sorted(paragraphs, key=len)[-args.batch :])
step = soybean.parallelize(model, optimizer, loss, example, devices=args.devices, quantize=args.quantize, clip_norm=1.0)
for number, batch in enumerate(loader, 1):
    value = step(batch)
    scheduler.step()
    print(
        f"step {number}: length {batch.input_ids.shape[1]}, loss {value:.5f}, accuracy {step.results['accuracy']:.1%}"
    )
    if number == len(loader) // 2:
        tokens = model.eval().generate(**collate([paragraphs[0][:4]]), max_new_tokens=24, do_sample=False)
        print(f"a sample: {tokenizer.decode(tokens[0])!r}")
        model.train()
model.save_pretrained(args.out)
