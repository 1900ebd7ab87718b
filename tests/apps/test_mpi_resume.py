"""Under MPI, one signal stops every rank at the same step, and the run resumes on other ranks."""

import signal
import unittest

from mpi_support import MpiTest
from resume_support import ResumeTest, saved_step, steps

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


if __name__ == "__main__":
    unittest.main()
