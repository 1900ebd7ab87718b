"""Jobs under mpirun whose ranks disagree, fail, die, stall or are starved of cores."""

import os
import signal
import time
import unittest
from pathlib import Path

from image_support import noisy_png
from mpi_support import Job, MpiTest, devices, launcher, messages, wait_until
from support import NET, PROGRAMS

PROMPTLY = 10  # seconds, on a busy machine


def train(model="net.yaml", data="digits", devices="cpu:1", batch=8, strategy="data"):
    flags = ["--devices", devices, "--batch", batch, "--strategy", strategy]
    return ["train", model, "--data", data, *flags, "--steps", 2, "--out", "refused"]


class RefusalTest(MpiTest):
    def setUp(self):
        super().setUp()
        self.write_quadrants("digits", 32)

    def refusal(self, *arguments_of_ranks):
        """The one error of a job that exits with status 2, and makes or changes no file."""
        before = self.snapshot()
        result = self.finish(self.start(*arguments_of_ranks), status=2)
        self.assertEqual(self.snapshot(), before)
        return self.only_error(result)

    def assert_disagree(self, item, other):
        self.assertRegex(self.refusal(train(), other), rf"^error: the ranks disagree on {item}: rank 0 on .*rank 1 on ")

    def test_another_batch_is_named_with_the_rank_that_has_it(self):
        error = self.refusal(train(), train(), train(batch=16))
        self.assertRegex(error, r"the ranks disagree on the batch: rank 0 on \S+ has 8, and rank 2 on \S+ has 16\. ")

    def test_another_model(self):
        self.write("other.yaml", NET.replace("max_pool", "avg_pool"))
        self.assert_disagree("the model", train(model="other.yaml"))

    def test_another_size_of_data(self):
        self.write_quadrants("fewer", 24)
        self.assert_disagree("the data", train(data="fewer"))

    def test_other_weights(self):
        files = [self.train("--steps", 1, "--seed", seed) / "model.safetensors" for seed in (1, 2)]
        self.assertIn("disagree on the weights", self.refusal(*([*train(), "--weights", file] for file in files)))

    def test_other_images_to_predict(self):
        predict = ["predict", "net.yaml", "--weights", self.train("--steps", 1) / "model.safetensors"]
        for seed in (1, 2):
            (self.folder / f"{seed}.png").write_bytes(noisy_png(seed=seed))
        self.assertIn("disagree on the data", self.refusal([*predict, "1.png"], [*predict, "2.png"]))

    def test_another_strategy(self):
        self.assert_disagree("the plan", train(strategy="model"))

    def test_another_count_of_workers(self):
        self.assert_disagree("the devices", train(devices="cpu:2"))

    def test_another_command(self):
        self.assert_disagree("the command", ["verify", "net.yaml", "--devices", "cpu:1", "--strategy", "data"])

    def test_an_error_on_all_ranks_is_printed_once(self):
        self.assertIn("absent", self.refusal(*[train(data="absent")] * 3))

    def test_an_unknown_flag_is_reported_once(self):
        self.assertIn("--bacth", self.refusal(*[[*train(), "--bacth", 8]] * 2))

    def test_an_error_on_one_rank_names_it(self):
        error = self.refusal(train(), train(data="absent"))
        self.assertIn("rank 1", error)
        self.assertIn("absent", error)

    def test_missing_gpus_are_reported_once(self):
        if devices()["cuda"].get("gpus"):
            self.skipTest("this machine has a GPU")
        self.assertIn("--devices cuda", self.refusal(*[train(devices="cuda")] * 2))


class LostRankTest(MpiTest):
    def assert_fails(self, job, seconds):
        result = job.wait(seconds)
        self.assertNotEqual(result.returncode, 0, result.stderr)
        wait_until(lambda: all(rank.has_ended() for rank in job.ranks().values()), "the ranks to end", PROMPTLY)
        self.assertFalse((self.folder / "run" / "model.safetensors").exists())
        return result

    def test_a_killed_rank_ends_the_job(self):
        job = self.start_training(tcp=True)
        job.ranks()[1].signal(signal.SIGKILL)
        self.assert_fails(job, PROMPTLY)

    def test_a_stopped_rank_trips_the_timeout(self):
        job = self.start_training("--timeout", 2, tcp=True)
        stopped = time.monotonic()
        job.ranks()[1].signal(signal.SIGSTOP)
        result = self.assert_fails(job, 2 + PROMPTLY)
        self.assertGreater(time.monotonic() - stopped, 1.5)
        self.assertRegex(self.only_error(result), r"gave up after 2 s waiting for rank 1 on \S+, in \S.*\. ")

    def test_a_rank_that_never_starts_trips_the_timeout(self):
        words, environment = launcher(tcp=False, binding="none")
        words += ["-np", 1, PROGRAMS / "soybean", "verify", "net.yaml", "--timeout", 1, ":", "-np", 1, "sleep", 600]
        job = self.enterContext(Job([str(word) for word in words], environment, self.folder))
        result = job.wait(10 + 2 * PROMPTLY)
        self.assertNotEqual(result.returncode, 0)
        self.assertIn("waiting for the other ranks to start", self.only_error(result))

    def test_a_pause_of_the_whole_job_is_no_stall(self):
        job = self.start_training("--timeout", 2)
        # The first is surely in a wait when it is stopped, and goes on before its peer.
        for rank in (1, 0):
            job.ranks()[rank].signal(signal.SIGSTOP)
            time.sleep(0.2)
        time.sleep(2.5)
        for rank in (0, 1):
            job.ranks()[rank].signal(signal.SIGCONT)
            time.sleep(0.2)
        self.wait_for_steps(job)

    def test_a_waiting_rank_leaves_its_core_free_and_then_carries_on(self):
        job = self.start_training()
        waiting, peer = job.ranks()[0], job.ranks()[1]
        peer.signal(signal.SIGSTOP)
        time.sleep(0.2)
        before = waiting.cpu_seconds()
        time.sleep(1)
        self.assertLess(waiting.cpu_seconds() - before, 0.25)
        peer.signal(signal.SIGCONT)
        self.wait_for_steps(job)


class BindingTest(MpiTest):
    def warnings(self, binding, workers):
        return messages(self.mpirun("verify", "net.yaml", workers=workers, binding=binding), "warning")

    def test_workers_bound_to_one_core_are_warned_of_once(self):
        cpus = os.sched_getaffinity(0)
        cores = {Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text() for cpu in cpus}
        if len(cpus) < 2:
            self.skipTest("binding takes nothing away from one CPU")
        # A core with two hardware threads has room for two workers.
        (warning,) = self.warnings("core" if len(cores) == len(cpus) else "hwthread", workers=2)
        self.assertIn("--bind-to none", warning)

    def test_unbound_workers_are_not(self):
        self.assertEqual(self.warnings("none", workers=2), [])


if __name__ == "__main__":
    unittest.main()
