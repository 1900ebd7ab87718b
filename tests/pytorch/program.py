"""Runs the soybean program for the checks in this folder, and measures its predictions."""

import json
import subprocess
from pathlib import Path

import torch


class CheckError(Exception):
    pass


def run(soybean: Path, *arguments: object) -> list[dict]:
    """The lines that the command prints under --json."""
    command = [str(word) for word in (soybean.absolute(), *arguments, "--json")]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        raise CheckError(f"soybean {arguments[0]} exited with status {result.returncode}: {result.stderr.strip()}")
    return [json.loads(line) for line in result.stdout.splitlines()]


def prediction_error(reports: list[dict], log_probabilities: torch.Tensor) -> float:
    """The largest, in log-probability. Comparing by rank as well catches a class that is missing from our five."""
    classes = torch.tensor([[entry["index"] for entry in report["top"]] for report in reports])
    ours = torch.tensor([[entry["probability"] for entry in report["top"]] for report in reports]).double().log()
    by_class, by_rank = log_probabilities.gather(1, classes), log_probabilities.topk(5).values
    return torch.stack([ours - by_class, ours - by_rank]).abs().max().item()


def outputs_of(soybean: Path, model: Path, data: Path, *flags: object) -> torch.Tensor:
    """A row of raw outputs for each sample, which is what a regression predicts."""
    reports = run(soybean, "predict", model, "--data", data, "--set", "train.loss=mse", *flags)
    return torch.tensor([report["values"] for report in reports])
