"""Under MPI, one signal stops every rank at the same step, and the run resumes on other ranks and plans."""

import json
import random
import signal
import unittest

from mpi_support import MpiTest
from resume_support import ResumeTest, saved_step, steps
from support import write_samples

# With no ReLU or pooling choice to flip, runs under different plans agree however late the signal comes.
SMOOTH_NET = """\
input: [12]
init: kaiming
layers:
  - {name: fc1, type: linear, out: 16}
  - {type: dropout, p: 0.25}
  - {name: fc2, type: linear, out: 4}
train:
  batch: 8
  optimizer: {type: sgd, lr: 1e-4, momentum: 0.9}
"""


class MpiSignalTest(MpiTest, ResumeTest):
    def setUp(self):
        super().setUp()
        self.write("net.yaml", SMOOTH_NET)

    def assert_stops_and_resumes(self, job, ranks):
        self.finish(job, status=75)
        done = steps(self.out)
        self.assertEqual(saved_step(self.out), len(done))
        train = ["train", "net.yaml", "--data", "synthetic", "--steps", len(done) + 5]
        self.mpirun(*train, "--strategy", "model", "--out", self.out, "--resume", ranks=ranks)
        self.assertEqual(steps(self.out)[: len(done)], done)
        self.assert_agrees(self.out, self.unbroken(*train, "--devices", "cpu:1"))

    def test_sigusr1_to_the_launcher(self):
        job = self.start_training(ranks=2)
        job.process.send_signal(signal.SIGUSR1)
        self.assert_stops_and_resumes(job, ranks=3)

    def test_sigterm_to_one_rank_that_is_not_the_first(self):
        job = self.start_training(ranks=3)
        job.ranks()[2].signal(signal.SIGTERM)
        self.assert_stops_and_resumes(job, ranks=2)


TIED_NET = """\
input: [12]
init: kaiming
layers:
  - {name: first, type: linear, out: 12}
  - {type: tanh}
  - {type: dropout, p: 0.25}
  - {type: linear, out: 12}
  - {type: tanh}
  - {type: linear, out: 12, tie: first}
train:
  batch: 7
  clip_norm: 0.3
  optimizer: {type: sgd, lr: 0.05}
"""


class MixedPlanTest(MpiTest, ResumeTest):
    def setUp(self):
        super().setUp()
        self.write("net.yaml", TIED_NET)
        noise = random.Random(0)
        samples = [[noise.gauss(0, 1) for _ in range(12)] for _ in range(18)]
        write_samples(self.folder / "data.safetensors", [12], samples, [noise.randrange(12) for _ in samples])
        self.out = self.folder / "run"

    def strategy_with_everything(self, devices):
        for seed in range(500):
            self.soybean("plan", "net.yaml", "--devices", devices, "--strategy", f"random:{seed}", "--save", "p.json")
            plan = json.loads((self.folder / "p.json").read_text())
            layers = plan["layers"]
            if (
                plan.get("microbatches", 1) > 1
                and any(plan["shares"])
                and len({side for layer in layers for side in layer["split"] if isinstance(side, int)}) > 1
                and all(any(key in layer for layer in layers) for key in ("sharded", "recomputed"))
            ):
                return f"random:{seed}"
        self.fail("no random plan has stages, shares, shards, recomputation and micro-batches")

    def test_a_run_goes_on_under_mixed_plans_on_other_ranks_and_with_one_idle(self):
        train = ["train", "net.yaml", "--data", "data.safetensors", "--steps"]
        again = ["--out", self.out, "--resume"]
        self.mpirun(*train, 4, "--strategy", self.strategy_with_everything(4), *again, ranks=4)
        self.mpirun(*train, 8, "--strategy", self.strategy_with_everything(3), *again, ranks=3, tcp=True)
        self.write(
            "t.yaml",
            "devices: [{flops: 1e9, memory_bandwidth: 1e9}, {flops: 2e9, memory_bandwidth: 2e9}]\n"
            "links: [{parts: 2, bandwidth: 1e3}]\n",
        )
        self.mpirun(*train, 10, "--topology", "t.yaml", *again, ranks=2)
        self.assertEqual(json.loads((self.out / "plan.json").read_text())["seats"], [1])
        self.assert_agrees(self.out, self.unbroken(*train, 10, "--devices", "cpu:1"))


if __name__ == "__main__":
    unittest.main()
