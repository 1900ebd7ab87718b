"""Fine-tunes a Hugging Face language model on a text file, and saves it for from_pretrained."""

import argparse
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import soybean

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
parser.add_argument("--out", default="tuned")
parser.add_argument("--context", type=int, default=128)
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--lr", type=float, default=5e-5)
parser.add_argument("--devices")
parser.add_argument("--precision")
args = parser.parse_args()

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
tokens = torch.tensor(tokenizer(args.text.read_text(encoding="utf-8-sig"), verbose=False)["input_ids"])
if len(tokens) < 2 * args.batch * args.context:
    parser.error(f"the text has {len(tokens)} tokens, which is less than two batches; lower --batch or --context")
rows = tokens[: len(tokens) // args.context * args.context].view(-1, args.context)
held_out, loader = rows[: args.batch], DataLoader(rows[args.batch :], args.batch, shuffle=True)

optimizer = torch.optim.AdamW(model.parameters(), args.lr)
steps = args.epochs * len(loader)
scheduler = get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)


def loss(model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    return model(input_ids=ids, labels=ids).loss


def say(message: object) -> None:
    if soybean.rank() == 0:
        print(message)


step = soybean.parallelize(
    model, optimizer, loss, held_out, devices=args.devices, precision=args.precision, clip_norm=1.0
)
say(step.plan)
say(f"held-out loss at the start: {step.evaluate(held_out):.4f}")
for epoch in range(1, args.epochs + 1):
    for ids in loader:
        step(ids)
        scheduler.step()
    say(f"held-out loss after epoch {epoch}: {step.evaluate(held_out):.4f}")
step.sync()
if soybean.rank() == 0:
    model.save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)
