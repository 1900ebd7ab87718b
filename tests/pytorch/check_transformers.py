#!/usr/bin/env python3
"""Checks SoyBean against transformers, on pretrained models and on the test suite's small ones.

    tests/pytorch/check_transformers.py build/bin/soybean --text book.txt
    tests/pytorch/check_transformers.py build/bin/soybean --text book.txt --only curve --models downloads

    losses   GPT-2, SmolLM2 and ViT give transformers' loss on the text, or on the suite's photos, within 1e-4
    curve    20 steps of GPT-2 on two workers, without dropout, follow those of Trainer's recipe in PyTorch
    folders  each small model's run folder loads with from_pretrained, and gives there the loss of `soybean eval`

Needs torch, torchvision, transformers and safetensors, and downloads the models, so scripts/test does not run it.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image
from program import run
from safetensors.torch import load_file, save_file

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
GPT2, LLAMA, VIT = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google/vit-base-patch16-224"
TWO_WORKERS = ["--devices", "cpu:2"]
# What was compared, how far apart it is, and the limit.
Figure = tuple[str, float, float]


def fetch(args: argparse.Namespace, name: str) -> Path:
    folder = args.models / name.split("/")[1]
    if not folder.exists():
        snapshot_download(name, local_dir=folder, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    return folder


def load(folder: Path, **config: object) -> torch.nn.Module:
    is_vit = json.loads((folder / "config.json").read_text())["model_type"] == "vit"
    kind = transformers.AutoModelForImageClassification if is_vit else transformers.AutoModelForCausalLM
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **config)
    if report["missing_keys"] or report["mismatched_keys"]:
        raise SystemExit(f"{folder} does not load: {report}")
    return model


def token_rows(folder: Path, text: Path, rows: int, length: int) -> torch.Tensor:
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text.read_text()).input_ids
    return torch.tensor(ids[: rows * length]).view(rows, length)


@torch.no_grad()
def compare_loss(args: argparse.Namespace, folder: Path, data: Path) -> Figure:
    batch = load_file(data)
    if "x" in batch:
        batch = {"pixel_values": batch["x"], "labels": batch["y"]}
    elif "labels" not in batch:
        batch["labels"] = batch["input_ids"].masked_fill(batch.get("attention_mask", torch.tensor(1)) == 0, -100)
    theirs = load(folder)(**batch).loss.item()
    ours = run(args.soybean, "eval", folder, "--data", data, *TWO_WORKERS)[0]["loss"]
    return f"{folder.name}: {ours:.6f} against {theirs:.6f}", abs(ours - theirs), 1e-4


def losses(args: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    for name in args.language_models:
        save_file({"input_ids": token_rows(fetch(args, name), args.text, 3, 300)}, scratch / "data")
        yield compare_loss(args, fetch(args, name), scratch / "data")
    photos = [Image.open(path).convert("RGB") for path in sorted((FIXTURES / "images" / "photos").glob("*.jpg"))]
    x = transformers.AutoImageProcessor.from_pretrained(fetch(args, VIT))(photos, return_tensors="pt").pixel_values
    save_file({"x": x.contiguous(), "y": 100 * torch.arange(len(x))}, scratch / "data")
    yield compare_loss(args, fetch(args, VIT), scratch / "data")


def curve(args: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    steps, batch, folder, out = 20, 2, fetch(args, GPT2), scratch / "tuned"
    rows, no_dropout = token_rows(folder, args.text, steps * batch, 128), ("embd_pdrop", "attn_pdrop", "resid_pdrop")
    save_file({"input_ids": rows}, scratch / "data")
    flags = [f"--set=config.{key}=0" for key in no_dropout] + ["--batch", batch, "--epochs", 1, "--no-shuffle"]
    run(args.soybean, "train", folder, "--data", scratch / "data", "--out", out, *flags, *TWO_WORKERS)
    ours = [json.loads(line)["loss"] for line in (out / "metrics.jsonl").read_text().splitlines()]

    model, theirs = load(folder, **dict.fromkeys(no_dropout, 0)).train(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, weight_decay=0)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, steps)
    for ids in rows.split(batch):
        optimizer.zero_grad()
        # In float32, PyTorch's sum over 50,257 words loses enough of its small terms to move the curve by 0.02.
        loss = torch.nn.functional.cross_entropy(model(ids).logits[:, :-1].flatten(0, 1).double(), ids[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        theirs.append(loss.item())
    gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    yield f"from {ours[0]:.4f} to {ours[-1]:.4f}, at the worst step", gap, 1e-3
    save_file({"input_ids": token_rows(out, args.text, 2, 128)}, scratch / "data")
    yield compare_loss(args, out, scratch / "data")


def folders(args: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    for config in sorted((FIXTURES / "transformers").glob("*/config.json")):
        out, data = scratch / config.parent.name, config.parent / "data.safetensors"
        run(args.soybean, "train", config.parent, "--data", data, "--lr", 0.01, "--out", out, *TWO_WORKERS)
        yield compare_loss(args, out, data)


def main() -> None:
    checks = {check.__name__: check for check in (losses, curve, folders)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("soybean", type=Path, help="the soybean program")
    parser.add_argument("--text", type=Path, required=True, help="English text of at least 6,000 words")
    parser.add_argument("--models", type=Path, default=Path("build/models-from-hub"), help="where downloads are kept")
    parser.add_argument("--language-models", nargs="+", default=[GPT2, LLAMA], help="those whose losses are compared")
    parser.add_argument("--only", nargs="+", choices=checks, default=list(checks))
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    passed = True
    for name in args.only:
        with tempfile.TemporaryDirectory() as scratch:
            for text, gap, limit in checks[name](args, Path(scratch)):
                passed = passed and gap <= limit
                print(f"{'ok' if gap <= limit else 'FAILED':6} {name:8} {text}: {gap:.1e} apart", flush=True)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
