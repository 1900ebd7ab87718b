"""What test_torchrun.py has each rank do, in the scene that it names."""

import atexit
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from resumable import Resumable
from twins import Twins, classify

import soybean
from soybean import _gloo

rank = soybean.rank()
assert rank == int(os.environ["RANK"])


def count_received():
    """Returns a list of the sizes of all chunks that the workers are sent from now on."""
    sizes, carry = [], _gloo.Links.carry

    def counting(links, is_out, peer, tag, chunks):
        if not is_out and 0 < tag < 32000:
            sizes.extend(map(len, chunks))
        carry(links, is_out, peer, tag, chunks)

    _gloo.Links.carry = counting
    return sizes


def sum_of_ranks(number):
    total = torch.tensor(number)
    dist.all_reduce(total)
    return total.item()


def beside_the_scripts_group(folder):
    received = count_received()
    dist.init_process_group("gloo")
    # Half of the large weight's gradient is more chunks than are under way at once.
    for strategy, devices, width in [("data", "cpu", 2200), ("fsdp", "cpu:2", 64), ("random:1", "cpu", 64)]:
        torch.manual_seed(0)
        layers = torch.nn.Linear(width, width), torch.nn.Tanh(), torch.nn.Linear(width, 5)
        batch = torch.randn(8, width), torch.randint(5, (8,))
        twins = Twins(torch.nn.Sequential(*layers), classify, batch, strategy=strategy, devices=devices)
        twins.train(batch)
        received.clear()
        twins.train(batch)
        if devices == "cpu":
            assert sum_of_ranks(sum(received)) == twins.step.plan.bytes_per_step > 0
        twins.check()
    dist.destroy_process_group()
    run = Resumable(strategy="fsdp").train(2)
    atexit.register(run.step.save, folder)


def ending_early(folder):
    """The script's group comes second here. After a sync, a rank that ends stays to serve its part."""
    run = Resumable(strategy="fsdp").train(1)
    dist.init_process_group("gloo")
    run.train(1).step.sync()
    assert sum_of_ranks(rank + 1) == 3
    dist.destroy_process_group()
    if rank == 0:
        for call in (lambda: run.train(1), lambda: run.step.save(folder)):
            with pytest.raises(soybean.InputError, match=r"different calls: .* rank 1 on \S+ is ending its script"):
                call()
        assert run.own_values()["first.weight.exp_avg"].any()


def killed(folder):
    run = Resumable(strategy="fsdp").train(2)
    if rank == 1:
        (folder / "killed").write_text(str(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        run.train(1)
    finally:
        print(f"stopped after {time.monotonic() - float((folder / 'killed').read_text())} s")


globals()[sys.argv[1]](Path(sys.argv[2]))
