"""What test_stored.py has each of two ranks do, in the folder that it names."""

import copy
import sys
from pathlib import Path

import pytest
import torch
from narrow import FORMS, Pair, lora_llama
from safetensors.torch import load_file, save_file
from torch import nn
from twins import classify, sgd, vectors

import soybean
from soybean import _native

folder, rank = Path(sys.argv[1]), soybean.rank()
for seed, form in enumerate(FORMS):
    for strategy in (f"random:{seed}", ["pipeline", "fsdp"][seed % 2]):
        torch.manual_seed(seed)
        lora_llama(form, devices=f"cpu:{1 + seed % 2}", threads=1, strategy=strategy).check()


def mapped(seed):
    """A model whose frozen weight lies in a file of this rank's."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 512), nn.Linear(512, 512), nn.Linear(512, 4))
    path = folder / f"{seed} {len(list(folder.glob(f'* of {rank}')))} of {rank}"
    save_file({"weight": torch.randn(512, 512, generator=torch.Generator().manual_seed(seed)).bfloat16() / 20}, path)
    model[1].weight = nn.Parameter(load_file(path)["weight"], requires_grad=False)
    return model


# Ranks follow rank 0 where their files differ, or where one has changed a single element; otherwise nothing travels.
sent, broadcast = [], _native.broadcast
_native.broadcast = lambda data, activity: sent.append(len(data)) or broadcast(data, activity)
for seed, change, travels in ((0, 0, False), (rank, 0, True), (0, 50 * rank, True)):
    twin, model = copy.deepcopy(mapped(0)).float(), mapped(seed)
    if change:
        model[1].weight[100, 100] = change
    sent.clear()
    Pair(model, twin, classify, vectors, threads=1, strategy="tensor").check()
    assert sent == [512 * 512 * 2] * travels

# Both are told of a value that only one has to quantise.
model = mapped(0)
model[1].weight[-1, -1] = torch.nan
step = soybean.parallelize(model, sgd(model), classify, vectors(), threads=1, strategy="tensor", quantize="nf4")
with pytest.raises(soybean.InputError, match=r"1\.weight cannot be quantised"):
    step(*vectors())
