"""--precision bf16 from outside, alone and under mpirun, and a CPU run's freedom from NVIDIA's libraries."""

import os
import subprocess
import unittest

from mpi_support import MpiTest
from support import NET_PARAMETERS, PROGRAMS, ProgramTest, column, read_safetensors, weights

BF16 = ("--precision", "bf16")
NET_BIASES = 4 + 16 + 4


class Bf16Test(ProgramTest):
    def test_a_run_follows_float32_and_sends_what_its_plan_says(self):
        self.write_quadrants("data", 256, held_out=64)
        flags = ("--epochs", 2, "--strategy", "data")
        wide, narrow = self.train(*flags, data="data"), self.train(*flags, *BF16, data="data")
        self.assertNotEqual(column(narrow, "loss"), column(wide, "loss"))
        self.assert_close(column(narrow, "loss")[:10], column(wide, "loss")[:10], 0.02)
        self.assertGreater(column(narrow, "val_accuracy")[-1], 0.95)
        plan = self.json("plan", "net.yaml", "--devices", 2, "--strategy", "data", *BF16)
        self.assertEqual(plan["bytes_per_step"], 2 * (2 * (NET_PARAMETERS - NET_BIASES) + 4 * NET_BIASES))
        self.assertEqual(set(column(narrow, "bytes_sent")), {plan["bytes_per_step"]})

    def test_files_hold_the_float32_masters(self):
        run = self.train("--steps", 3, *BF16)
        stored = read_safetensors(run / "checkpoint.safetensors") | weights(run)
        self.assertEqual({tensor.dtype for tensor in stored.values()}, {"F32"})
        # A bfloat16 has 8 significant bits, which are two hexadecimal digits after the point.
        finer = [value for value in weights(run)["fc1.weight"].values if value.hex().split(".")[1][2:6] != "0000"]
        self.assertGreater(len(finer), 1000)

    def test_a_run_resumes_bit_for_bit_and_in_another_precision(self):
        whole = column(self.train("--steps", 6, *BF16), "loss")
        for flags, tolerance in ((BF16, 0), ((), 0.02)):
            with self.subTest(flags):
                run = self.train("--steps", 3, *BF16)
                train = ["train", "net.yaml", "--data", "synthetic", "--devices", "cpu:2", "--out", run]
                self.soybean(*train, "--steps", 6, "--resume", *flags)
                self.assert_close(column(run, "loss"), whole, tolerance)
                self.assertEqual(column(run, "loss") == whole, flags == BF16)

    def test_verify_has_a_wider_bound(self):
        verify = ["verify", "net.yaml", "--devices", "cpu:3", "--strategy", "random:2"]
        wide, narrow = self.json(*verify), self.json(*verify, *BF16)
        self.assertTrue(wide["passed"] and narrow["passed"])
        self.assertLess(wide["tolerance"], narrow["worst_error"])
        self.assertLess(narrow["tolerance"], 0.1)

    def test_bench_takes_it_with_a_resident_batch(self):
        flags = ["net.yaml", "--devices", "cpu:2", *BF16]
        (result,) = self.json("bench", *flags, "--strategies", "data", "--steps", 2, "--resident")["results"]
        self.assertEqual(result["bytes_per_step"], self.json("plan", *flags, "--strategy", "data")["bytes_per_step"])

    def test_another_word_is_refused_with_the_choices(self):
        self.assert_train_refused(["--precision", "fp16"], "fp16", "bf16")


class Bf16AcrossRanksTest(MpiTest):
    def test_ranks_agree_with_float32_and_with_the_plan(self):
        for ranks, workers, strategy in ((3, 1, "data"), (2, 2, "random:4"), (4, 1, "model")):
            with self.subTest(strategy):
                result = self.mpi_json(
                    "verify", "net.yaml", "--strategy", strategy, *BF16, ranks=ranks, workers=workers
                )
                self.assertIs(result["passed"], True)
                self.assertEqual(result["bytes_sent"], result["bytes_per_step"])

    def test_ranks_that_differ_in_precision_are_refused(self):
        verify = ["verify", "net.yaml", "--devices", "cpu:1"]
        self.assertIn("--precision", self.only_error(self.finish(self.start(verify, [*verify, *BF16]), status=2)))


class LibrariesTest(ProgramTest):
    def test_a_cpu_run_loads_none_of_nvidias(self):
        command = [PROGRAMS / "soybean", "verify", "net.yaml", "--devices", "cpu:2"]
        environment = os.environ | {"LD_DEBUG": "files"}
        loaded = subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True, check=True)
        self.assertIn("file=libc.so", loaded.stderr)
        self.assertNotRegex(loaded.stderr, r"file=\S*lib(cudart|cudnn|cublas|nccl)")


class TransfersTest(ProgramTest):
    def test_the_count_is_that_of_the_listing(self):
        plan = ["plan", "resnet18", "--devices", 8, "--topology", "nvlink-8", "--batch", 16, "--strategy", "data"]
        listing = self.soybean(*plan, "--program", 0).stdout.splitlines()
        self.assertEqual(self.json(*plan)["transfers_per_step"], sum(", sends " in line for line in listing))


if __name__ == "__main__":
    unittest.main()
