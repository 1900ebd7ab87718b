"""Starts runs that a test interrupts, and compares them with unbroken ones."""

import json
import math
import signal
import struct
import subprocess
import tempfile
import time

from support import PROGRAMS, TIMEOUT_SECONDS, ProgramTest, metrics, weights

CHECKPOINT = "checkpoint.safetensors"
PREVIOUS = "checkpoint.previous.safetensors"
FOR_EVER = 10**8  # steps


def checkpoint_metadata(path):
    with path.open("rb") as file:
        return json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))["__metadata__"]


def saved_step(run, name=CHECKPOINT):
    """0 if there is no checkpoint."""
    try:
        return int(checkpoint_metadata(run / name)["step"])
    except FileNotFoundError:
        return 0


def logged_lines(run):
    path = run / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def steps(run):
    """The lines of metrics.jsonl that are not evaluations."""
    return [line for line in metrics(run) if "loss" in line]


class ResumeTest(ProgramTest):
    def setUp(self):
        super().setUp()
        self.out = self.folder / "run"

    def launch(self, *arguments, stderr=None, hangup=signal.SIG_DFL):
        """Runs soybean in the background, until the test ends at the latest."""
        log = self.enterContext(tempfile.TemporaryFile())
        command = [str(PROGRAMS / "soybean"), *map(str, arguments)]
        process = subprocess.Popen(
            command,
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=stderr or log,
            preexec_fn=lambda: signal.signal(signal.SIGHUP, hangup),
        )
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)
        process.log = log
        return process

    def output(self, process):
        process.log.seek(0)
        return process.log.read().decode()

    def wait_until(self, process, condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            if process.poll() is not None or time.monotonic() > deadline:
                self.fail(f"waited in vain for a run whose status is {process.returncode}\n{self.output(process)}")
            time.sleep(0.0005)

    def resume(self, *arguments):
        """Continues the run in self.out. A fresh start would give the same weights, but log other times."""
        step = saved_step(self.out)
        self.assertGreater(step, 0)
        whole_lines = (self.out / "metrics.jsonl").read_text().split("\n")[:-1]
        done = [line for line in map(json.loads, whole_lines) if "loss" in line][:step]
        self.soybean(*arguments, "--out", self.out, "--resume")
        self.assertEqual(steps(self.out)[:step], done)
        self.assertEqual([*self.out.glob("*.partial"), *self.out.glob(PREVIOUS)], [])

    def unbroken(self, *arguments):
        self.runs += 1
        out = self.folder / f"unbroken{self.runs}"
        self.soybean(*arguments, "--out", out)
        return out

    def assert_same_steps(self, run, unbroken, tolerance):
        for key in ("step", "epoch", "lr"):
            self.assertEqual([line[key] for line in steps(run)], [line[key] for line in steps(unbroken)], key)
        self.assert_close([line["loss"] for line in steps(run)], [line["loss"] for line in steps(unbroken)], tolerance)
        evaluations = [line["step"] for line in metrics(run) if "val_loss" in line]
        self.assertEqual(evaluations, sorted(set(evaluations)))
        self.assertLessEqual({line["step"] for line in metrics(unbroken) if "val_loss" in line}, set(evaluations))

    def assert_identical(self, run, unbroken):
        self.assert_same_steps(run, unbroken, 0)
        ours, theirs = ((folder / "model.safetensors").read_bytes() for folder in (run, unbroken))
        self.assertTrue(ours == theirs, "the weights differ")

    def assert_weights_agree(self, run, unbroken, tolerance=1e-4):
        actual, expected = weights(run), weights(unbroken)
        self.assertEqual(set(actual), set(expected))
        floor = 1e-7 * math.hypot(*(value for tensor in expected.values() for value in tensor.values))
        for name, tensor in expected.items():
            bound = tolerance * math.hypot(*tensor.values) + floor
            self.assertLessEqual(math.dist(actual[name].values, tensor.values), bound, name)

    def assert_agrees(self, run, unbroken):
        self.assert_same_steps(run, unbroken, 1e-4)
        self.assert_weights_agree(run, unbroken)
