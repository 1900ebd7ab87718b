"""What test_checkpoints.py has each of two ranks do, in the folder that it names."""

import resource
import sys
import time
from pathlib import Path

import pytest
from resumable import Resumable, assert_agree, assert_equal

import soybean

folder, rank = Path(sys.argv[1]), soybean.rank()
unbroken = Resumable(strategy="data")
after = {steps: unbroken.train(1).values() for steps in range(1, 7)}

run = Resumable(strategy="fsdp").train(2)
with pytest.raises(soybean.InputError, match=r"share no folder: rank 1 .* step\.sync\(\)"):
    run.step.save(folder / f"of rank {rank}")
assert not any((folder / f"of rank {rank}").iterdir())
run.step.save(folder / "shared", wait=True)
with pytest.raises(soybean.InputError, match=r"rank 1 .* holds no checkpoint"):
    run.step.load(folder / ("of rank 1" if rank else "shared"))

# One rank's disk is full.
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]) if rank else limits)
files = sorted((folder / "shared").iterdir())
run.train(1).step.save(folder / "shared")
with pytest.raises(soybean.RunError, match=r"step 3 .* was not written.* rank 1 .* too large"):
    run.step.load(folder / "shared")
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
assert sorted((folder / "shared").iterdir()) == files and len(files) == 2
assert_agree(run.values(), after[3])

# A load is a sync, whatever had been trained before.
other = Resumable(1, strategy="tensor").train(3)
other.step.load(folder / "shared")
other.train(2).step.discard()
assert other.step.steps == 2
assert_agree(other.own_values(), after[2])
assert_agree(other.train(2).values(), after[4])

# A sync leaves the optimizer's state in pieces. One rank fetches it while the other waits elsewhere, and changes it.
run.train(1).step.sync()
held = run.step._trainer.state.held
assert held["first.weight.exp_avg"].is_stale and not held["first.weight"].is_stale
if rank == 0:
    assert_agree(run.own_values(), after[4])
    (folder / "fetched").touch()
while not (folder / "fetched").exists():
    time.sleep(0.01)
assert held["first.weight.exp_avg"].is_stale == (rank == 1)
run.train(1).step.sync()
run.step.discard()
assert_agree(run.own_values(), after[5])
run.train(1).step.sync()
run.train(2).step.discard()
assert_agree(run.own_values(), after[6])
run.train(1).step.sync()
if rank == 0:
    run.optimizer.state[run.model.first.weight]["exp_avg"].zero_()
run.step.save(folder / "changed")
other.step.load(folder / "changed")
assert_equal(other.own_values(), run.values())
assert not other.optimizer.state[other.model.first.weight]["exp_avg"].any()

# The last save is still under way, and rank 1 is gone but for its answers, when rank 0 wants the optimizer.
last = Resumable(strategy="fsdp").train(5)
last.step.sync()
last.step.save(folder / "last")
if rank == 0:
    time.sleep(1)
    assert_agree(last.own_values(), after[5])
print(f"rank {rank} is through")
