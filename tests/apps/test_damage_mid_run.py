"""An image that turns out bad in the middle of a run ends it with a checkpoint of every step before."""

import shutil
import unittest

from image_support import ImageTest
from mpi_support import MpiTest
from resume_support import ResumeTest, saved_step, steps

# In name order, with a batch of 4, green/8.png is in step 6, and green/11.png is the last of step 4, which goes to the
# last worker. Neither is in the data's fingerprint.
TRAIN = ["train", "rgb.yaml", "--no-shuffle", "--epochs", 2, "--strategy", "data"]


class DamageTest(ImageTest, ResumeTest):
    def setUp(self):
        super().setUp()
        self.write_colours("data", 12)

    def damage(self, name):
        """Leaves the header and the end, which are all that is read before a run. Returns what the file held."""
        whole = (self.folder / name).read_bytes()
        self.put(name, whole[:60] + bytes(40) + whole[100:])
        return whole


class OneProcessTest(DamageTest):
    def test_the_run_resumes_once_the_image_is_replaced(self):
        train = [*TRAIN, "--data", "data", "--devices", "cpu:2"]
        unbroken = self.unbroken(*train)
        whole = self.damage("data/green/8.png")
        result = self.soybean(*train, "--out", self.out, status=2)
        self.assertRegex(result.stderr, r"(?s)after step 5, with a checkpoint.*--resume.*error: .*green/8\.png")
        self.assertEqual((saved_step(self.out), len(steps(self.out))), (5, 5))

        self.assertIn("green/8.png", self.soybean(*train, "--out", self.out, "--resume", status=2).stderr)
        self.assertEqual(saved_step(self.out), 5)

        self.put("data/green/8.png", whole)
        self.resume(*train)
        self.assert_identical(self.out, unbroken)

    def test_one_in_the_first_batch_promises_no_checkpoint(self):
        self.damage("data/blue/1.png")
        result = self.soybean(*TRAIN, "--data", "data", "--out", self.out, status=2)
        self.assertIn("blue/1.png", result.stderr)
        self.assertNotIn("checkpoint", result.stderr)

    def test_eval_names_it_and_gives_no_score(self):
        weights = self.train_rgb("--steps", 1) / "model.safetensors"
        self.damage("data/green/8.png")
        self.assert_refused(["eval", "rgb.yaml", "--weights", weights, "--data", "data"], "green/8.png")


class RanksTest(MpiTest, DamageTest):
    def test_one_that_only_the_last_rank_has(self):
        train = [*TRAIN, "--devices", "cpu:1"]
        shutil.copytree(self.folder / "data", self.folder / "copy")
        self.damage("copy/green/11.png")
        job = self.start(*([*train, "--data", data, "--out", self.out] for data in ("data", "copy")))
        self.assertRegex(self.only_error(self.finish(job, status=2)), r"rank 1 .*copy/green/11\.png")
        self.assertEqual(saved_step(self.out), 3)
        self.resume(*train, "--data", "data")
        self.assert_agrees(self.out, self.unbroken(*train, "--data", "data"))


if __name__ == "__main__":
    unittest.main()
