"""A program that has only the public API, examples/two_losses, on workers and ranks, stopped and resumed."""

import math
import unittest

from mpi_support import Job, MpiTest, launcher
from support import PROGRAMS, ProgramTest, read_safetensors

PROGRAM = PROGRAMS.parent / "tests" / "two_losses"
STEPS = 30


class ExampleTest(ProgramTest):
    def launch(self, *arguments_of_ranks):
        words, environment = launcher(False, "none") if len(arguments_of_ranks) > 1 else ([], None)
        for rank, arguments in enumerate(arguments_of_ranks):
            words += [*([":"] if rank else []), *(["-np", 1] if words else []), PROGRAM, *arguments]
        with Job([str(word) for word in words], environment, self.folder) as job:
            return job.wait()

    def steps(self, workers, last, checkpoint, ranks=1):
        """Each step's number, loss, norm, bytes sent and bytes planned."""
        result = self.launch(*[[f"cpu:{workers}", last, checkpoint]] * ranks)
        self.assertEqual(result.returncode, 0, result.stderr)
        return [[float(word) for word in line.split()[1::2]] for line in result.stdout.splitlines()]

    def assert_one_workers_run(self, steps, checkpoint):
        alone = self.steps(1, STEPS, "alone")
        self.assertLess(alone[-1][1], alone[0][1] / 4)
        self.assertEqual([step[0] for step in steps], list(range(1, STEPS + 1)))
        for column in (1, 2):
            self.assert_close([step[column] for step in steps], [step[column] for step in alone], 1e-4)
        for step in steps:
            self.assertGreater(step[3], 0)
            self.assertEqual(step[3], step[4])
        found, expected = (read_safetensors(self.folder / name) for name in (checkpoint, "alone"))
        self.assertEqual(found.keys(), expected.keys())
        for name, tensor in expected.items():
            self.assertLess(math.dist(found[name].values, tensor.values), 1e-4 * math.hypot(*tensor.values), name)


class WorkersTest(ExampleTest):
    def test_three_workers_stop_and_resume(self):
        self.assert_one_workers_run(self.steps(3, 11, "saved") + self.steps(3, STEPS, "saved"), "saved")


class RanksTest(ExampleTest, MpiTest):
    def test_two_ranks_stop_and_resume(self):
        steps = (
            self.steps(1, 11, "saved", ranks=2) + self.steps(3, 17, "saved") + self.steps(2, STEPS, "saved", ranks=2)
        )
        self.assert_one_workers_run(steps, "saved")

    def test_a_damaged_checkpoint_is_an_error_and_not_a_hang(self):
        self.write("saved", "not a checkpoint")
        result = self.launch(*[["cpu:1", 1, "saved"]] * 2)
        self.assertNotEqual(result.returncode, 0)
        self.assertIn("the checkpoint is damaged", result.stderr)

    def test_ranks_that_differ_are_an_error(self):
        result = self.launch(["cpu:1", 1, "saved"], ["cpu:2", 1, "saved"])
        self.assertNotEqual(result.returncode, 0)
        self.assertIn("the ranks disagree on the devices", result.stderr)


if __name__ == "__main__":
    unittest.main()
