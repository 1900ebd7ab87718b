"""The part of search_time.py that plans Llama 3 8B, from its config alone, for cards of 24 GiB."""

import argparse
import json
import statistics
from pathlib import Path

import harness
from harness import duration, mebibytes, say, soybean, table, verdict

CONFIG = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
}
LAYERS, CONTEXT = 32, 2048
CARD_GIB, CARDS_PER_MACHINE = 24, 8
# Round figures for an RTX 3090 in BF16, PCIe 4 without peer access, and 25 Gbit/s Ethernet; none is a measurement.
CARD = f"{{kind: gpu, flops: 60e12, memory_bandwidth: 900e9, kernel_latency: 5e-6, memory: {CARD_GIB}GiB}}"
PCIE = f"{{name: PCIe, parts: {CARDS_PER_MACHINE}, bandwidth: 12e9, latency: 15e-6}}"
ETHERNET = "{{name: Ethernet, parts: {machines}, bandwidth: 3e9, latency: 60e-6}}"
TARGET_SECONDS = {8: 5, 64: 30}  # by devices, each of which brings a row to the batch
DEPTHS, DEPTH_DEVICES = (8, 16, LAYERS, 64), 8


def write_model(folder: Path, layers: int) -> Path:
    model = folder / f"llama-{layers}"
    model.mkdir(exist_ok=True)
    (model / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": layers}))
    return model


def write_topology(folder: Path, devices: int) -> Path:
    machines = devices // CARDS_PER_MACHINE
    links = [ETHERNET.format(machines=machines), PCIE] if machines > 1 else [PCIE]
    path = folder / f"cards-{devices}.yaml"
    path.write_text(f"version: 1\nname: {path.stem}\ndevice: {CARD}\nlinks: [{', '.join(links)}]\n")
    return path


def plan_row(args: argparse.Namespace, folder: Path, layers: int, devices: int, refusals: list[str]) -> list[object]:
    """A model too deep for the cards is refused. That is a result, whose reason is added to `refusals`."""
    say(f"planning Llama with {layers} layers on {devices} devices")
    options = ["--devices", devices, "--topology", write_topology(folder, devices), "--objective", args.objective]
    options += ["--batch", devices, "--context", CONTEXT, "--precision", "bf16", "--set", "train.optimizer.type=adamw"]
    try:
        runs = [soybean(args, "plan", write_model(folder, layers), *options) for _ in range(args.rounds)]
    except harness.ProgramError as error:
        refusals.append(f"{layers} layers on {devices} devices: {error.reason}")
        return [layers, devices, "", duration(error.wall_seconds), "", "", "", "", "", "refused", ""]
    plan = runs[0].report
    search = statistics.median(run.report["search_seconds"] for run in runs)
    wall = statistics.median(run.wall_seconds for run in runs)
    held = plan["peak_memory_bytes"] + plan["workspace_bytes"]
    target = TARGET_SECONDS[devices]
    return [
        *(layers, devices, duration(search), duration(wall), duration(search / layers)),
        *(mebibytes(max(run.peak_resident_bytes for run in runs)), duration(plan["predicted_seconds"])),
        *(plan["devices_used"], f"{held / (1 << 30):.1f} GiB", verdict(held <= CARD_GIB << 30)),
        f"{target} s: {verdict(search < target)}" if layers == LAYERS else "",
    ]


def llama_table(args: argparse.Namespace, folder: Path) -> str:
    cases = {(layers, DEPTH_DEVICES) for layers in DEPTHS} | {(LAYERS, devices) for devices in TARGET_SECONDS}
    refusals: list[str] = []
    rows = [
        plan_row(args, folder, layers, devices, refusals)
        for layers, devices in sorted(cases, key=lambda case: case[::-1])
        if devices <= args.most_devices
    ]
    header = ["Llama's layers", "devices", "search", "wall", "search per layer", "peak resident", "predicted step"]
    header += ["devices used", "a card holds", f"fits {CARD_GIB} GiB", "target"]
    legend = (
        f"Llama 3 8B has {LAYERS} layers. AdamW in BF16, with a row of {CONTEXT:,} tokens for each device.\n"
        "What a card holds includes its workspace."
    )
    return "\n\n".join([table(header, rows, labels=0), legend, *refusals])
