"""What test_ranks.py has each of two ranks do, with every so many of the families of models."""

import random
import sys

import pytest
import torch
import torch.nn.functional as F
from families import FAMILIES, check_family
from test_foreign import factorising
from twins import Twins, classify, mlp, pytorch_step, sgd, values_of, vectors
from wide_families import lstm, mixtral, qwen3_5

import soybean

rank = soybean.rank()
assert soybean.ranks() == 2
for number, family in list(enumerate([*FAMILIES, mixtral, lstm, qwen3_5]))[:: int(sys.argv[1])]:
    torch.manual_seed(0)
    check_family(family, devices="cpu", strategy=f"random:{number}" if number % 2 else "auto")

twins = Twins(mlp(), classify, vectors(), lambda model: torch.optim.Adam(model.parameters(), 0.01), strategy="fsdp")
x, y = vectors()
twins.train((x, y))
assert twins.step.verify(x, y)
assert twins.step.evaluate(x, y) == pytest.approx(classify(twins.twin, x, y).item(), rel=1e-5)
with pytest.raises(soybean.InputError, match="local_batch=True"):
    twins.step(x + rank, y)
twins.optimizer.param_groups[0]["lr"] = 0.01 + rank
with pytest.raises(soybean.InputError, match="rates"):
    twins.step(x, y)
twins.optimizer.param_groups[0]["lr"] = 0.01
with pytest.raises(soybean.InputError, match=r"different calls: rank 0 .* the batch, while rank 1 .* the weights"):
    twins.step.sync() if rank else twins.step(x, y)
twins.train(vectors(3))
twins.check()

# A rank may use the model alone. It gets the latest values or an error, and no other rank waits for it.
for strategy in ("data", "fsdp", "tensor"):
    torch.manual_seed(0)
    twins = Twins(mlp(), classify, vectors(), devices="cpu", strategy=strategy)
    twins.train(vectors(), vectors())
    if rank == 0 and strategy == "data":
        torch.testing.assert_close(values_of(twins.model), values_of(twins.twin))
    elif rank == 0:
        with pytest.raises(soybean.InputError, match=r"step\.sync\(\), .* on every rank"):
            values_of(twins.model)
    twins.train(vectors())
    twins.check()
    if rank == 0:
        twins.model[0].bias.data.add_(1)
    twins.twin[0].bias.data.add_(1)
    twins.train(vectors())
    twins.check()


def reading(model, x, y, trouble):
    scores = model(x * random.random())
    if trouble == "reads" and rank == 1:
        scores.sum().item()
    if trouble == "raises" and rank == 1:
        raise KeyError("the script's own")
    return F.cross_entropy(scores / scores.std().item(), y), {"best": scores.argmax(1)}


# Their generators differ, and so would their losses.
random.seed(rank)
model = mlp()
step = soybean.parallelize(model, sgd(model), reading, (x, y, ""), strategy="fsdp")
with pytest.raises(soybean.InputError, match="losses differ"):
    step(x, y, "reads")
with pytest.raises(KeyError if rank else soybean.InputError, match="script's own"):
    step(x, y, "raises")
assert step(x, y, "") > 0 and step.results["best"].shape == y.shape

# An op of PyTorch's fails on the one rank that runs it.
torch.manual_seed(0)
twins = Twins(mlp(), factorising, (x, y, 1.0), devices="cpu", strategy="data")
with pytest.raises(soybean.InputError, match="not positive-definite"):
    twins.step(x, y, -1000.0)
twins.train((x, y, 1.0))
twins.check()

# As under DDP: each has weights and a part of the batch of its own, here of unequal sizes.
torch.manual_seed(0)
leaders = mlp()
torch.manual_seed(rank)
model = mlp()
own = slice(0, 3) if rank == 0 else slice(3, 8)
step = soybean.parallelize(model, sgd(model), classify, (x[own], y[own]), local_batch=True)
assert step(x[own], y[own]) == pytest.approx(pytorch_step(leaders, sgd(leaders), classify, (x, y)), rel=1e-5)
with pytest.raises(soybean.InputError, match=r"rank 1 has .*\[5\].* pad the rows"):
    step(x[own, : 6 - rank], y[own])
step.sync()
torch.testing.assert_close(values_of(model), values_of(leaders))
print(f"rank {rank} is through")
