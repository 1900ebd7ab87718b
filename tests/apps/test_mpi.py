"""Runs under a real mpirun: the result is one worker's, the bytes are the plan's, and one rank prints and writes."""

import json
import math
import random
import shutil
import subprocess
import unittest
from collections import Counter

from mpi_support import MpiTest
from support import NET_PARAMETERS, NET_SHAPES, Tensor, column, weights, write_safetensors, write_samples

# Half of fc1's gradient fills two of the transport's 2 MiB chunks and part of a third.
WIDE = """\
name: wide
input: [1201]
init: kaiming
layers:
  - {name: fc1, type: linear, out: 2003}
  - {type: relu}
  - {name: fc2, type: linear, out: 500}
train:
  batch: 128
  optimizer: {type: sgd, lr: 0.001, momentum: 0.9}
"""
WIDE_PARAMETERS = 1202 * 2003 + 2004 * 500


class SameRunTest(MpiTest):
    # Each epoch has two full batches and a short one, which leaves one of four devices without a sample.
    TRAINING, HELD_OUT = 19, 11
    FLAGS = ("--val", "val.safetensors", "--weights", "start.safetensors", "--epochs", 2, "--lr", 1e-3)
    # An update is a small difference of two rounded weights, so it has fewer good digits than a gradient.
    UPDATE_TOLERANCE = 2e-4

    def setUp(self):
        super().setUp()
        noise = random.Random(0)
        for name, count in (("train", self.TRAINING), ("val", self.HELD_OUT)):
            samples = [[noise.gauss(0, 1) for _ in range(64)] for _ in range(count)]
            labels = [noise.randrange(4) for _ in samples]
            write_samples(self.folder / f"{name}.safetensors", [1, 8, 8], samples, labels)
        self.first_weights = {
            name: Tensor(shape, [noise.gauss(0, 0.2) for _ in range(math.prod(shape))])
            for name, shape in NET_SHAPES.items()
        }
        write_safetensors(self.folder / "start.safetensors", self.first_weights)
        self.reference = self.train(*self.FLAGS, data="train.safetensors", devices=1)

    def updates(self, run):
        return {
            name: [new - old for new, old in zip(tensor.values, self.first_weights[name].values, strict=True)]
            for name, tensor in weights(run).items()
        }

    def assert_same_run(self, run):
        actual, expected = self.updates(run), self.updates(self.reference)
        self.assertEqual(actual.keys(), expected.keys())
        floor = 1e-7 * math.hypot(*(value for update in expected.values() for value in update))
        for name, update in expected.items():
            self.assertGreater(math.hypot(*update), 1e-4, f"{name} barely moved")
            allowed = self.UPDATE_TOLERANCE * math.hypot(*update) + floor
            self.assertLessEqual(math.dist(actual[name], update), allowed, name)
        for key in ("step", "loss", "val_loss", "val_accuracy", "val_top5", "val_samples"):
            self.assert_close(column(run, key), column(self.reference, key))

    def check(self, ranks, workers, over_tcp):
        for strategy in ("auto", "data", "model", f"random:{ranks + 10 * workers}"):
            with self.subTest(strategy):
                run = self.folder / strategy.replace(":", "")
                train = ["train", "net.yaml", "--data", "train.safetensors", *self.FLAGS, "--strategy", strategy]
                self.mpirun(*train, "--out", run, ranks=ranks, workers=workers, tcp=strategy.startswith(over_tcp))
                self.assert_same_run(run)
                plan = self.json("plan", "net.yaml", "--devices", ranks * workers, "--plan", run / "plan.json")
                self.assertEqual(column(run, "bytes_sent")[:2], [plan["bytes_per_step"]] * 2)

    def test_two_ranks(self):
        self.check(ranks=2, workers=1, over_tcp=("auto", "model"))

    def test_three_ranks(self):
        self.check(ranks=3, workers=1, over_tcp=("data", "random"))

    def test_four_ranks(self):
        self.check(ranks=4, workers=1, over_tcp=("model",))

    def test_two_ranks_of_two_workers(self):
        self.check(ranks=2, workers=2, over_tcp=("data", "random"))


class CommandTest(MpiTest):
    def test_verify_passes_with_messages_of_several_chunks(self):
        self.write("wide.yaml", WIDE)
        for ranks in (2, 3):
            with self.subTest(ranks=ranks):
                result = self.mpi_json("verify", "wide.yaml", "--strategy", "data", ranks=ranks, tcp=ranks == 2)
                self.assertIs(result["passed"], True)
                self.assertEqual(result["bytes_sent"], 2 * (ranks - 1) * 4 * WIDE_PARAMETERS)

    def test_verify_prints_once(self):
        self.assertEqual(self.mpirun("verify", "net.yaml", workers=2).stdout.count("Passed"), 1)

    def test_plan_cuts_between_the_ranks_first(self):
        plan = self.mpi_json("plan", "net.yaml", "--strategy", "data", "--save", "saved.json", workers=3)
        self.assertEqual((plan["devices"], plan["cuts"]), (6, [2, 3]))
        self.assertEqual(plan["bytes_per_cut"], [2 * 4 * NET_PARAMETERS, 8 * 4 * NET_PARAMETERS])
        self.assertEqual(json.loads((self.folder / "saved.json").read_text())["cuts"], [2, 3])

    def test_bench_reports_on_all_ranks(self):
        bench = self.mpi_json("bench", "net.yaml", "--strategies", "auto,data", "--steps", 2, "--layers")
        auto, data = bench["results"]
        self.assertEqual((bench["devices"], data["bytes_per_step"]), (2, 2 * 4 * NET_PARAMETERS))
        self.assertGreater(bench["device"]["flops"], 0)
        for result in (auto, data):
            self.assertGreater(result["seconds_per_step"], 0)
            self.assertGreater(result["forward_seconds"], 0)

    def test_profile_measures_the_link_between_the_ranks(self):
        profile = self.mpi_json("profile", "--save", "here.yaml")
        self.assertEqual([link["parts"] for link in profile["links"]], [2])
        self.assertEqual(self.json("plan", "net.yaml", "--topology", "here.yaml")["devices"], 2)

    def test_train_writes_one_run_and_one_trace_of_all_workers(self):
        train = ["train", "net.yaml", "--data", "synthetic", "--steps", 3, "--strategy", "data"]
        result = self.mpirun(*train, "--trace", "trace.json", "--json", workers=2)
        json.loads(result.stdout)
        self.assertEqual([line for line, count in Counter(result.stderr.splitlines()).items() if count > 1], [])
        (run,) = (self.folder / "runs").iterdir()
        self.assertEqual(column(run, "step"), [1, 2, 3])
        spans = [e for e in json.loads((self.folder / "trace.json").read_text())["traceEvents"] if e["ph"] == "X"]
        self.assertEqual(len({span["pid"] for span in spans if span["cat"] == "kernel"}), 4)
        self.assertEqual(sum(span["args"]["bytes_sent"] for span in spans), sum(column(run, "bytes_sent")))


class WireTest(MpiTest):
    """The kernel counts what crosses the loopback of a network namespace that holds only the job."""

    WARM_UP_STEPS, TIMED_STEPS = 2, 4
    # The namespace's counters start at zero, and vanish with it.
    COUNT = 'PATH=$PATH:/usr/sbin:/sbin; ip link set lo up && "$@" && grep lo: /proc/net/dev >wire.txt'
    IN_NAMESPACE = ("unshare", "--net", "--map-root-user", "sh", "-c", COUNT, "sh")

    def setUp(self):
        super().setUp()
        probe = [*self.IN_NAMESPACE, "true"]
        if not shutil.which("unshare") or subprocess.run(probe, cwd=self.folder, capture_output=True).returncode:
            self.skipTest("a network namespace cannot be made here")
        self.write("wide.yaml", WIDE)

    def assert_on_the_wire(self, expected, strategy, **options):
        bench = ["bench", "wide.yaml", "--strategies", strategy, "--steps", self.TIMED_STEPS]
        self.mpirun(*bench, tcp=True, wrapper=self.IN_NAMESPACE, **options)
        sent = int((self.folder / "wire.txt").read_text().partition(":")[2].split()[8])
        self.assertAlmostEqual(sent / (self.WARM_UP_STEPS + self.TIMED_STEPS), expected, delta=0.03 * expected)

    def plan(self, strategy, **options):
        return self.mpi_json("plan", "wide.yaml", "--strategy", strategy, **options)

    def test_the_wire_carries_the_planned_bytes(self):
        for strategy, ranks in (("model", 2), ("data", 3)):
            with self.subTest(strategy):
                self.assert_on_the_wire(self.plan(strategy, ranks=ranks)["bytes_per_step"], strategy, ranks=ranks)

    def test_only_the_first_cut_crosses_between_ranks_of_two_workers(self):
        first_cut = {strategy: self.plan(strategy, workers=2)["bytes_per_cut"][0] for strategy in ("data", "model")}
        self.assertEqual(first_cut["data"], 2 * 4 * WIDE_PARAMETERS)
        for strategy, expected in first_cut.items():
            with self.subTest(strategy):
                self.assert_on_the_wire(expected, strategy, workers=2)


if __name__ == "__main__":
    unittest.main()
