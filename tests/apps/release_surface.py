"""What scripts can rely on: each command's flags and JSON keys."""

import json
import re

COMMANDS = ("train", "eval", "predict", "export", "plan", "verify", "bench", "profile", "show", "devices")


def key_paths(value, prefix=""):
    """Each key, with those that lead to it: 'layers.name' for the items of a list."""
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, prefix)}
    if not isinstance(value, dict):
        return set()
    return {path for key, item in value.items() for path in {prefix + key} | key_paths(item, f"{prefix}{key}.")}


def flags(test):
    helps = {command: test.soybean(command, "--help") for command in COMMANDS}
    helps |= {program: test.soybean("--help", program=program) for program in ("train_alexnet", "train_vgg")}
    return {name: sorted(set(re.findall(r"--[a-z][a-z-]+", result.stdout))) for name, result in helps.items()}


def json_keys(test, fixtures):
    model, data = fixtures / "model.yaml", ["--data", fixtures / "data.safetensors"]
    trained, devices = [model, "--weights", fixtures / "model.safetensors"], ["--devices", "cpu:2"]
    commands = {
        "train": ["train", model, *data, "--val", data[1], "--steps", 1, "--out", "keys", *devices],
        "eval": ["eval", *trained, *data, *devices],
        "predict": ["predict", *trained, *data, *devices],
        "export": ["export", *trained, "--onnx", "keys.onnx"],
        "plan": ["plan", model, *devices],
        "verify": ["verify", model, *devices],
        "bench": ["bench", model, "--steps", 1, "--layers", *devices],
        "bench --loader": ["bench", model, "--loader", data[1]],
        "profile": ["profile", *devices],
        "show": ["show", model],
        "devices": ["devices"],
    }
    texts = {name: test.soybean(*command, "--json").stdout for name, command in commands.items()}
    texts["metrics.jsonl"] = (test.folder / "keys" / "metrics.jsonl").read_text()
    return {name: sorted(key_paths([json.loads(line) for line in text.splitlines()])) for name, text in texts.items()}
