"""Trains a small classifier in a plain loop, alone or under torchrun. The call of `prepare` takes the place of DDP."""

import os

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import soybean

torch.manual_seed(0)
points = torch.randn(2048, 16)
data = TensorDataset(points, (points[:, :4] * points[:, 4:8]).argmax(1))
sampler = DistributedSampler(data, int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0)))
loader = DataLoader(data, 128 // sampler.num_replicas, sampler=sampler)
model = nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 4))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
model, optimizer = soybean.prepare(model, optimizer, local_batch=True)

for epoch in range(3):
    sampler.set_epoch(epoch)
    for x, y in loader:
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        loss = nn.functional.cross_entropy(model(points), data.tensors[1])
    if sampler.rank == 0:
        print(f"epoch {epoch + 1}: loss {loss:.5f}")
