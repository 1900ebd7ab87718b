"""Tests the rows of scripts/gpu-check: what each runs, how it is judged, and how they share the time."""

import re
import signal
import time
import unittest
from pathlib import Path

from gpu_check_support import MockMachineTest, write_wheel

BATCHES = {"alexnet": 256, "vgg16": 64, "resnet50": 128}


class GpuCheckTest(MockMachineTest):
    def test_a_default_run_on_one_gpu(self) -> None:
        write_wheel(self.checkout / "dist")
        self.check()
        self.assertIn("1 x Mock H1 (80 GiB, capability 9.0)", self.table)
        self.assertIn("33 passed, 1 skipped", self.table)
        self.assertEqual(self.results("skipped"), ["over NCCL"])
        self.assertIn("bench/resnet50/bf16/eager", list(self.rows)[:3])
        self.assertRegex(self.log, r"provide_cudnn_frontend\n.*\ncmake --build --preset release .* soybean gpu-tests")
        for model, batch in BATCHES.items():
            for precision in ("fp32", "tf32", "bf16"):
                self.assertRegex(self.log, rf"verify {model} --batch \d --devices cuda:0 .* --precision {precision} ")
            options = f"--batch {batch} --devices cuda:0 --steps 30"
            for flags, peer in (("", ""), (" --precision bf16", ""), (" --precision bf16", " --compile")):
                self.assertEqual(self.log.count(f"bench {model} {options}{flags} --resident --strategies auto --j"), 1)
                self.assertIn(
                    f"{model}.yaml {options}{flags} --resident --warmup 10{peer} --memory-format ch", self.log
                )
        for row, expected in {
            "verify/vgg16/tf32": "at worst 3.0e-06 of 2.0e-04 allowed, in fc",
            "bench/vgg16/default/eager": "2.00x, target 1.1x: 10.0 ms, PyTorch 2.0 20.0 ms",
            "bench/resnet50/bf16/no-fast-paths": "1.30x: 10.0 ms, without fast paths 13.0 ms",
        }.items():
            self.assertEqual(self.rows[row], f"passed: {expected}; 0 dropped")
        self.assertNotIn("--devices cuda ", self.log)
        self.assertNotIn("compute-sanitizer", self.log)
        self.assertNotIn("build-wheel", self.log)

    def test_gpt2_keeps_its_dropout_on_both_sides(self) -> None:
        self.check("--only", "bench/gpt2,verify/gpt2/bf16")
        options = "--batch 16 --devices cuda:0 --steps 30 --precision bf16 --resident"
        self.assertIn(f"soybean bench gpt2 {options} --strategies auto --json |", self.log)
        self.assertIn(f"gpt2.yaml {options} --warmup 10 --compile --memory-format channels_last |", self.log)
        self.assertIn("--precision bf16 --context 128 --json |", self.log)

    def lora_row(self, status: int = 0, **machine: str) -> str:
        self.check("--only", "bench/lora", status=status, **machine)
        return self.rows["bench/lora/bf16/compiled"]

    def test_lora_runs_through_the_wheel_beside_compiled_pytorch(self) -> None:
        self.assertIn("skipped: no wheel", self.lora_row())
        write_wheel(self.checkout / "dist")
        self.assertEqual(
            self.lora_row(fail="yaml"),
            "passed: 1.25x, target 1.0x: 16.0 ms, PyTorch 2.0 20.0 ms; "
            "the loss went from 6.030 to 5.100, and PyTorch's from 6.000 to 5.000; 0 dropped",
        )
        sides = re.findall(r"padded_lora.py (\w+) --device cuda:0 --steps 30 --warmup 10 \| \n", self.log)
        self.assertEqual(sides, ["soybean", "compiled"])
        self.assertIn("missed: 0.99x", self.lora_row(pytorch="0.0159"))
        self.assertIn("skipped: 16.0 ms; PyTorch: status 1", self.lora_row(fail="lora.py compiled"))
        self.assertIn("FAILED: status 1", self.lora_row(status=1, fail="lora.py soybean"))

    def test_a_fast_lora_step_with_other_losses_fails(self) -> None:
        write_wheel(self.checkout / "dist")
        for losses, expected in {
            "6.1, 5.9, 5.6, 5.3, 5.1": "from 6.100 to 5.100, and PyTorch's from 6.000 to 5.000",
            "6, 5.8, 5.6, 5.4, 5.2": "from 6.000 to 5.200, and PyTorch's from 6.000 to 5.000",
            "6, 5.8, 5.5, 5.2, 5, NaN": "not finite",
        }.items():
            with self.subTest(losses):
                self.assertRegex(self.lora_row(status=1, losses=losses), f"^FAILED: .*{expected}")

    def test_several_gpus_add_nccl_and_ddp_at_the_same_batch_and_precision(self) -> None:
        self.check("--only", "verify/resnet50,bench/vgg16", "--precision", "fp32", gpus=16)
        self.assertEqual(self.results("passed"), list(self.rows))
        self.assertIn("verify resnet50 --batch 16 --devices cuda --strategy data --precision bf16", self.log)
        self.assertEqual([name for name in self.rows if "bench" in name][1:], ["bench/vgg16/fp32/ddp"])
        # In float32 the mock's contiguous layout is the faster.
        self.assertIn("1.50x, target 1.1x: 10.0 ms (data 25.0 ms), PyTorch 2.0 15.0", self.rows["bench/vgg16/fp32/ddp"])
        options = "--batch 64 --devices cuda --steps 30 --precision fp32 --resident"
        self.assertIn(f"soybean bench vgg16 {options}", self.log)
        self.assertIn(f"pytorch_step.py configs/models/vgg16.yaml {options}", self.log)

    def test_the_example_gets_the_wheel_unpacked_once_and_none_of_the_programs_libraries(self) -> None:
        write_wheel(self.checkout / "dist")
        self.environment["PYTHONPATH"] = "mine"
        self.check("--only", "python", fail="yaml")
        names = ["python/fp32", "python/bf16", "python/fp32-4-workers"]
        self.assertEqual(self.rows.pop("over NCCL"), "skipped: two GPUs are needed for 2 of the rows")
        self.assertEqual(self.rows, dict.fromkeys(names, "passed: trained with cp312-abi3; 0 dropped"))
        calls = re.findall(r"transformer.py --devices (\S+) --precision (\S+) \| \n", self.log)
        self.assertEqual(calls, [("cuda:0", "fp32"), ("cuda:0", "bf16"), ("cuda:0,0,0,0", "fp32")])
        (unpacked,) = set(re.findall(r"PYTHONPATH=(.*):mine\n", self.log))
        self.assertFalse(Path(unpacked).exists())

    def test_with_several_gpus_the_example_also_runs_on_all(self) -> None:
        write_wheel(self.checkout / "dist")
        self.check("--only", "python", gpus=2)
        self.assertEqual(self.results("passed")[3:], ["python/fp32-nccl", "python/bf16-nccl"])
        self.assertEqual(re.findall(r"transformer.py --devices cuda --precision (\S+)", self.log), ["fp32", "bf16"])

    def test_the_example_needs_pytorch_and_a_wheel_that_suits_the_interpreter(self) -> None:
        def row(**machine: str) -> str:
            self.check("--only", "python/fp32", **machine)
            return self.rows["python/fp32"]

        write_wheel(self.checkout / "dist", "cp311-cp311")
        self.assertRegex(row(), "skipped: no wheel in dist/ suits .*; run scripts/build-wheel")
        write_wheel(self.checkout / "dist")
        self.assertIn("passed: trained with cp311-cp311", row(version="311"))
        self.assertIn("passed: trained with cp312-abi3", row(version="314"))
        self.assertIn("skipped: no wheel", row(version="310"))
        self.assertIn("skipped: no wheel", row(version="314t"))
        self.assertIn("skipped: no PyTorch", row(fail="import sys, torch"))

    def test_an_example_that_breaks_or_is_silent_fails_and_so_does_a_damaged_wheel(self) -> None:
        wheel = write_wheel(self.checkout / "dist")
        self.check("--only", "python", status=1, fail="bf16", silent="cuda:0,0")
        self.assertEqual(self.results("FAILED"), ["python/bf16", "python/fp32-4-workers"])
        wheel.write_bytes(wheel.read_bytes()[:50])
        self.check("--only", "python", status=1)
        self.assertEqual(self.results("FAILED: cannot unpack"), list(self.rows)[:-1])

    def test_the_longer_parts(self) -> None:
        self.check("--only", "sanitizer,plans/vgg16,input")
        self.assertEqual(self.rows["sanitizer"], "passed: 0 errors; 0 dropped")
        for strategy in ("auto", "data", "model", "owt", "random:1"):
            self.assertIn(f"verify vgg16 --batch 4 --devices cuda:0,0,0,0 --strategy {strategy} ", self.log)
        self.assertIn("input/alexnet/bf16", self.results("passed"))
        self.assertNotIn("--resident", self.log)

    def test_the_list_needs_no_build_and_each_name_picks_one_row(self) -> None:
        self.check("--list", "--only", "verify,bench,python,tests,sanitizer,plans,input")
        self.assertEqual(self.log, "")
        names = self.table.split()
        self.assertIn("bench/resnet50/bf16/compiled", names)
        for name in names:
            self.assertEqual([other for other in names if f"{other}/".startswith(f"{name}/")], [name])

    def test_no_gpu(self) -> None:
        self.assertIn("there is no GPU, since there is no driver", self.check(status=1, gpus=0))
        self.assertEqual(self.table, "")

    def test_an_old_gpu_skips_the_precisions_that_it_lacks(self) -> None:
        self.check("--only", "verify/vgg16,bench/vgg16", capability="7.5")
        self.assertEqual(self.results("passed"), ["bench/vgg16/default/eager", "verify/vgg16/fp32"])
        self.assertEqual(self.rows["verify/vgg16/bf16"], "skipped: bf16 needs compute capability 8.0")

    def test_a_failed_verify_is_repeated_without_fast_paths_and_the_rest_still_run(self) -> None:
        errors = self.check("--only", "verify/vgg16", status=1, fail="bf16 --json")
        self.assertEqual(self.results("passed"), ["verify/vgg16/fp32", "verify/vgg16/tf32"])
        self.assertIn(
            "FAILED: status 1: the mock broke; with --no-fast-paths it passes", self.rows["verify/vgg16/bf16"]
        )
        self.assertIn("--precision bf16 --json failed:", errors)
        self.check("--only", "verify/vgg16/bf16", status=1, fail="bf16")
        self.assertIn("with --no-fast-paths it fails too", self.rows["verify/vgg16/bf16"])

    def test_a_failed_bench_runs_once_and_the_plain_paths_are_still_timed(self) -> None:
        self.check("--only", "bench/resnet50/bf16", status=1, fail="bench*auto --json")
        self.assertEqual(len(self.results("FAILED")), 3)
        self.assertEqual(self.log.count("auto --json"), 1)
        self.assertIn("13.0 ms without fast paths; with them: status 1", self.rows["bench/resnet50/bf16/no-fast-paths"])

    def test_dropped_fast_paths_show_in_every_row_that_they_bear_on(self) -> None:
        self.check("--only", "verify/vgg16,bench/vgg16", drop="soybean*bf16")
        dropped = [name for name, row in self.rows.items() if '2 dropped, the first: "soybean: Dropped' in row]
        self.assertEqual(dropped, ["verify/vgg16/bf16", "bench/vgg16/bf16/eager", "bench/vgg16/bf16/compiled"])
        self.assertNotIn("conv2", self.table)

    def test_status_0_is_not_enough(self) -> None:
        self.check("--only", "tests,sanitizer,verify/vgg16", status=1, silent="same-run", errors="3", passed="false")
        self.assertEqual(self.results("passed"), ["tests/ops", "tests/pytorch", "tests/transformers"])

    def test_a_hang_is_ended_and_fails(self) -> None:
        self.check("--only", "tests", "--timeout", "2", status=1, hang="gpu-tests ?ops")
        self.assertIn("FAILED: no end after 2 s", self.rows["tests/ops"])
        self.assertEqual(self.results("passed"), ["tests/same-run", "tests/pytorch", "tests/transformers"])

    def test_rows_past_the_budget_are_not_run_and_the_last_line_asks_for_them(self) -> None:
        self.check("--only", "bench/resnet50,tests", "--budget", "3", status=3, hang="--compile")
        left = ["bench/resnet50/bf16/compiled", "tests/same-run", "tests/pytorch", "tests/transformers"]
        self.assertEqual(self.results("not run"), left)
        self.assertIn("10.0 ms; PyTorch: the budget ended", self.rows[left[0]])
        self.assertNotIn("same-run", self.log)
        self.check(*self.table.splitlines()[-1].split())
        self.assertEqual(self.results(""), left)

    def test_an_error_before_the_budget_ends_is_a_failure(self) -> None:
        error = "========= Invalid __global__ read of size 16 bytes"
        self.check("--only", "sanitizer", "--budget", "2", status=1, hang="memcheck", last_words=error)
        self.assertIn("FAILED: Invalid __global__ read of size 16 bytes; then the budget ended", self.rows["sanitizer"])

    def test_a_run_that_is_killed_has_printed_its_rows(self) -> None:
        process = self.start(hang="soybean bench")
        hung = self.home / "hung"
        while process.poll() is None and not (hung.exists() and hung.read_text()):
            time.sleep(0.02)
        # Read while it still runs, since leaving would flush what it had held back.
        rows = [process.stdout.readline() for _ in range(5)][3:]
        self.assertIsNone(process.poll())
        process.terminate()
        self.finish(process, 128 + signal.SIGTERM)
        self.assertTrue(all(re.search(r"verify/\S+ +passed", row) for row in rows), rows)
        self.assertFalse(Path("/proc", hung.read_text().strip()).exists())

    def test_without_pytorch_our_time_is_still_shown(self) -> None:
        self.check("--only", "bench/alexnet/bf16", fail="import sys, torch")
        self.assertEqual(self.results("skipped: 10.0 ms; no PyTorch"), list(self.rows)[:2])
        self.check("--only", "bench/alexnet/bf16", status=1, fail="pytorch_step")
        self.assertIn("FAILED: 10.0 ms; PyTorch: status 1", self.rows["bench/alexnet/bf16/eager"])
        self.assertIn("skipped: 10.0 ms; PyTorch: status 1", self.rows["bench/alexnet/bf16/compiled"])

    def test_without_the_sanitizer_it_is_skipped(self) -> None:
        prefixes = [*Path("/usr/local").glob("cuda*"), Path("/opt/cuda"), Path("/usr")]
        if any((prefix / "bin/compute-sanitizer").exists() for prefix in prefixes):
            self.skipTest("this machine has a real one")
        (self.home / "bin/compute-sanitizer").unlink()
        self.check("--only", "sanitizer")
        self.assertEqual(self.rows, {"sanitizer": "skipped: compute-sanitizer was not found"})

    def test_each_peer_has_its_own_target(self) -> None:
        self.check("--only", "bench/alexnet/bf16", pytorch="0.01098")
        self.assertIn("missed: 1.09x, target 1.1x", self.rows["bench/alexnet/bf16/eager"])
        self.assertIn("passed: 1.09x, target 1.0x", self.rows["bench/alexnet/bf16/compiled"])

    def test_bad_arguments_are_refused_before_building(self) -> None:
        cases = (
            "--only test",
            "--only bench/vgg",
            "--python none",
            "--timeout 0",
            "--budget 0",
            "--bundle system",
            "x",
        )
        for words in cases:
            with self.subTest(words):
                self.check(*words.split(), status=2)
                self.assertEqual(self.log, "")

    def test_a_failed_or_missing_build(self) -> None:
        self.assertIn("cannot build", self.check(status=1, fail="cmake --build"))
        self.assertIn("nowhere/bin/soybean", self.check("--build", "nowhere", status=1))


if __name__ == "__main__":
    unittest.main()
