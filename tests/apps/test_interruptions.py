"""Runs that are signalled, killed or short of disk lose nothing that a checkpoint held."""

import os
import random
import resource
import shutil
import signal
import subprocess
import time
import unittest

from resume_support import CHECKPOINT, FOR_EVER, PREVIOUS, ResumeTest, logged_lines, saved_step, steps
from support import PROGRAMS, TIMEOUT_SECONDS

TRAIN = ("train", "net.yaml", "--data", "synthetic", "--devices", "cpu:2", "--threads", 1, "--strategy", "data")
ENDLESS = (*TRAIN, "--steps", FOR_EVER, "--out", "run")


class SignalTest(ResumeTest):
    def test_a_signal_ends_the_run_with_a_checkpoint_of_its_last_step(self):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
            with self.subTest(number.name):
                shutil.rmtree(self.out, ignore_errors=True)
                process = self.launch(*ENDLESS)
                self.wait_until(process, lambda: logged_lines(self.out) >= 2)
                process.send_signal(number)
                self.assertEqual(process.wait(TIMEOUT_SECONDS), 75, self.output(process))
                self.assertIn("--resume", self.output(process))
                self.assertEqual(saved_step(self.out), len(steps(self.out)))
                self.assertFalse((self.out / "model.safetensors").exists())
                train = [*TRAIN, "--steps", saved_step(self.out) + 3]
                self.resume(*train)
                self.assert_identical(self.out, self.unbroken(*train))

    def test_a_run_outlives_the_reader_of_its_log(self):
        reader, writer = os.pipe()
        os.close(reader)
        process = self.launch(*ENDLESS, stderr=writer)
        os.close(writer)
        self.wait_until(process, lambda: logged_lines(self.out) >= 2)
        process.send_signal(signal.SIGINT)
        self.assertEqual(process.wait(TIMEOUT_SECONDS), 75)
        self.assertEqual(saved_step(self.out), len(steps(self.out)))

    def test_a_run_under_nohup_outlives_its_terminal(self):
        process = self.launch(*ENDLESS, hangup=signal.SIG_IGN)
        self.wait_until(process, lambda: logged_lines(self.out) >= 2)
        process.send_signal(signal.SIGHUP)
        lines = logged_lines(self.out)
        self.wait_until(process, lambda: logged_lines(self.out) >= lines + 20)
        self.assertEqual(saved_step(self.out), 0)


class KillTest(ResumeTest):
    def kill(self, process):
        process.kill()
        self.assertEqual(process.wait(), -signal.SIGKILL, self.output(process))

    def test_checkpoints_come_every_n_steps_and_after_each_epoch(self):
        self.write_quadrants("data", 20)
        for flags, period in ((["--checkpoint-every", 7], 7), (["--data", "data"], 3)):
            with self.subTest(flags):
                shutil.rmtree(self.out, ignore_errors=True)
                process = self.launch(*ENDLESS, *flags)
                self.wait_until(process, lambda period=period: saved_step(self.out) >= 2 * period)
                self.kill(process)
                latest, previous = saved_step(self.out), saved_step(self.out, PREVIOUS)
                self.assertEqual(latest % period, 0)
                # The kill may fall between the replacement of one file and of the other.
                self.assertIn(latest - previous, (0, period))

    def test_the_previous_checkpoint_can_stand_in_for_a_damaged_one(self):
        process = self.launch(*ENDLESS, "--checkpoint-every", 2)
        self.wait_until(process, lambda: saved_step(self.out) >= 4)
        self.kill(process)
        train = [*TRAIN, "--steps", saved_step(self.out) + 1]
        (self.out / CHECKPOINT).unlink()
        (self.out / CHECKPOINT).write_bytes((self.out / PREVIOUS).read_bytes()[:-1])
        self.assert_refused([*train, "--out", "run", "--resume"], "damaged", PREVIOUS)
        (self.out / PREVIOUS).replace(self.out / CHECKPOINT)
        self.resume(*train)
        self.assert_identical(self.out, self.unbroken(*train))

    def test_a_live_run_keeps_its_folder_and_a_dead_one_does_not(self):
        process = self.launch(*ENDLESS, "--checkpoint-every", 5)
        self.wait_until(process, lambda: saved_step(self.out) > 0)
        for flag in ("--resume", "--overwrite"):
            self.assertIn("another run", self.soybean(*ENDLESS, flag, status=2).stderr)
        self.kill(process)
        count = saved_step(self.out) + 2
        self.resume(*TRAIN, "--steps", count)
        self.assertEqual([line["step"] for line in steps(self.out)], list(range(1, count + 1)))

    def test_twenty_kills_change_no_bit(self):
        self.write_quadrants("data", 36, held_out=5)
        # The checkpoint has 4 MB, so that writing it takes long enough to be caught. No run reaches its last epoch.
        train = [*TRAIN, "--data", "data", "--set", "layers.fc1.out=8192", "--lr", 1e-4, "--epochs", 1000]
        train += ["--set", "train.schedule=cosine", "--set", "data.augment=[random_resized_crop, flip]"]
        noise, step, torn = random.Random(0), 0, 0
        for number in range(20):
            process = self.launch(*train, "--checkpoint-every", 2, "--out", "run", "--resume")
            self.wait_until(process, lambda step=step: saved_step(self.out) > step)
            if number % 2:
                self.wait_until(process, lambda: any(self.out.glob("checkpoint*.partial")))
            else:
                time.sleep(noise.uniform(0, 0.03))
            self.kill(process)
            torn += any(self.out.glob("checkpoint*.partial"))
            self.assertGreater(saved_step(self.out), step)
            step = saved_step(self.out)
        self.assertGreaterEqual(torn, 3, "too few kills fell while a checkpoint was being written")
        self.resume(*train, "--steps", step + 3)
        self.assert_identical(self.out, self.unbroken(*train, "--steps", step + 3))


class FullDiskTest(ResumeTest):
    def error_with_files_up_to(self, size, *arguments):
        def limit():
            # A write then fails with an error and no signal, as on a full disk.
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

        command = [PROGRAMS / "soybean", *map(str, arguments), "--out", "run", "--resume"]
        result = subprocess.run(
            command, cwd=self.folder, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, preexec_fn=limit
        )
        self.assertEqual(result.returncode, 1, result.stderr)
        (error,) = (line for line in result.stderr.splitlines() if line.startswith("error:"))
        return error

    def test_a_checkpoint_that_does_not_fit_leaves_the_last_one_whole(self):
        train = [*TRAIN, "--set", "layers.fc1.out=256", "--checkpoint-every", 2]
        self.soybean(*train, "--steps", 2, "--out", "run")
        last = (self.out / CHECKPOINT).read_bytes()
        self.assertIn(CHECKPOINT, self.error_with_files_up_to(len(last) // 2, *train, "--steps", 6))
        self.assertEqual((self.out / CHECKPOINT).read_bytes(), last)
        self.assertEqual(list(self.out.glob("*.partial")), [])
        self.resume(*train, "--steps", 6)
        self.assert_identical(self.out, self.unbroken(*train, "--steps", 6))

    def test_metrics_that_do_not_fit_stop_the_run(self):
        train = [*TRAIN, "--checkpoint-every", 50, "--steps", 400]
        self.assertIn("metrics.jsonl", self.error_with_files_up_to(30_000, *train))
        self.resume(*train)
        self.assert_identical(self.out, self.unbroken(*train))


if __name__ == "__main__":
    unittest.main()
