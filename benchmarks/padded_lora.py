"""Times a LoRA step in BF16 on a padded batch, through SoyBean's package or in PyTorch, and prints JSON.

    python benchmarks/padded_lora.py soybean --device cuda:0
    python benchmarks/padded_lora.py compiled --device cuda:0

On one device every side starts from the same weights and batch, so their losses can be compared. The PyTorch sides
need nothing else, and SoyBean's needs only the wheel and NumPy.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from typing import Any

import torch

from harness import positive
from pytorch_clock import Clock
from pytorch_llama import IGNORED, Llama, Shape, padded_batch

# A model's shape, and the lengths of the batch's rows. A third of the positions are padding.
SIZES = {
    "1b": (Shape(words=128256, width=2048, mlp_width=8192, layers=16, heads=32, kv_heads=8), [611, 1024, 283, 810]),
    "small": (Shape(words=1024, width=256, mlp_width=512, layers=2, heads=4, kv_heads=2), [38, 64, 17, 51]),
}
LEARNING_RATE = 1e-4

Batch = dict[str, torch.Tensor]


def label_with_predictions(model: Llama, batch: Batch) -> None:
    """With these labels a wrong forward pass raises the loss. With random ones it would hardly change it."""
    with torch.no_grad():
        predictions = model.logits(batch["input_ids"], batch["attention_mask"]).argmax(-1)
    batch["labels"] = predictions.roll(1, 1).masked_fill(batch["labels"] == IGNORED, IGNORED)


def soybean_step(
    model: Llama, optimizer: torch.optim.Optimizer, batch: Batch, device: torch.device
) -> Callable[[], Any]:
    import soybean

    step = soybean.parallelize(
        model, optimizer, lambda model, batch: model(**batch), batch, devices=str(device), precision="bf16"
    )
    return lambda: step(batch)


def pytorch_step(model: Any, optimizer: torch.optim.Optimizer, batch: Batch, device: torch.device) -> Callable[[], Any]:
    def step() -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(**batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("side", choices=("soybean", "compiled", "eager"))
    parser.add_argument("--device", type=torch.device, default="cpu", help="cpu (the default), or one GPU as in cuda:0")
    parser.add_argument("--size", choices=SIZES, default="1b", help="1b, the default, has the shape of Llama 3.2 1B")
    parser.add_argument("--steps", type=positive, default=5, help="timed steps (default: %(default)s)")
    parser.add_argument("--warmup", type=positive, default=2, help="untimed steps before them (default: %(default)s)")
    args = parser.parse_args()
    if args.device.type == "cuda" and args.device.index is None:
        parser.error("--device cuda names no single GPU; give one, as in cuda:0")
    shape, lengths = SIZES[args.size]

    torch.manual_seed(0)
    with args.device:
        model, batch = Llama(shape), padded_batch(lengths, shape.words)
    label_with_predictions(model, batch)
    # SoyBean cannot use the memory that PyTorch keeps for itself.
    torch.cuda.empty_cache()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], LEARNING_RATE, fused=True)
    if args.side == "compiled":
        model = torch.compile(model, fullgraph=True)
    step = (soybean_step if args.side == "soybean" else pytorch_step)(model, optimizer, batch, args.device)

    clock, losses = Clock(args.device), []
    for _ in range(args.warmup + args.steps):
        losses.append(step())
        clock.tick()
    seconds = statistics.median(clock.seconds()[args.warmup :])
    print(json.dumps({"seconds_per_step": seconds, "losses": list(map(float, losses)), "version": torch.__version__}))


if __name__ == "__main__":
    main()
