"""The best weights, stopping early, the average and the event file, in runs that are whole and that are broken."""

import os
import shutil
import signal
import struct
import subprocess
import unittest

from resume_support import FOR_EVER, ResumeTest, logged_lines
from support import PROGRAMS, column, quadrants, write_idx

AUGMENT = "[random_resized_crop, flip, color_jitter, {rotation: 20}, erasing, mixup, cutmix]"
RECIPE = ["train.ema=0.9", "train.keep_best=val_loss", "train.patience=2", f"data.augment={AUGMENT}"]
WEIGHTS = ("model.safetensors", "model.ema.safetensors", "model.best.safetensors")


def crc32c(content):
    crc = 0xFFFFFFFF
    for byte in content:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def records(path):
    content = path.read_bytes()
    while content:
        length = struct.unpack_from("<Q", content)[0]
        for first, end in ((0, 8), (12, 12 + length)):
            crc = crc32c(content[first:end])
            assert struct.unpack_from("<I", content, end)[0] == ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
        yield content[12 : 12 + length]
        content = content[16 + length :]


class RecipeTest(ResumeTest):
    def setUp(self):
        super().setUp()
        self.write_quadrants("data", 24)
        # With some of its labels wrong, the validation loss soon stops falling.
        images, labels = quadrants(16, seed=1)
        write_idx(self.folder / "data", "val", [8, 8], images, [(y + i % 2) % 4 for i, y in enumerate(labels)])
        self.command = ["train", "net.yaml", "--data", "data", "--devices", "cpu:2", "--epochs", 60]
        self.command += [word for setting in RECIPE for word in ("--set", setting)]

    def test_it_keeps_the_best_and_stops_when_patience_ends(self):
        report = self.json(*self.command, "--out", self.out)
        losses = column(self.out, "val_loss")
        best = losses.index(min(losses))
        self.assertEqual((report["best_step"], report["stopped_early"], len(losses)), (3 * best + 3, True, best + 3))
        scored = self.json("eval", self.out, "--weights", self.out / WEIGHTS[2], "--data", "data")
        self.assert_close([scored["loss"]], [min(losses)])
        before = self.snapshot()
        self.assertEqual(self.json(*self.command, "--out", self.out, "--resume")["steps"], report["steps"])
        self.assertEqual(self.snapshot(), before)

    def test_a_run_that_is_resumed_after_every_step_has_the_same_bits(self):
        whole = self.unbroken(*self.command)
        for step in range(1, column(whole, "step")[-1] + 3):
            self.soybean(*self.command, "--steps", step, "--out", self.out, "--resume")
        self.assertEqual(column(self.out, "loss"), column(whole, "loss"))
        contents = [[(run / name).read_bytes() for name in WEIGHTS] for run in (self.out, whole)]
        self.assertTrue(contents[0] == contents[1])
        self.assertEqual(len(set(contents[0])), 3)

    def test_the_plan_does_not_change_an_augmented_run(self):
        one = self.unbroken(*self.command, "--steps", 6, "--devices", "cpu:1")
        self.assert_agrees(
            self.unbroken(*self.command, "--steps", 6, "--devices", "cpu:3", "--strategy", "random:1"), one
        )
        for step in ("color_jitter", "rotation", "erasing", "mixup", "cutmix"):
            runs = [self.train("--set", f"data.augment=[{steps}]", data="data") for steps in ("", step)]
            self.assertNotEqual(*(column(run, "loss") for run in runs), step)

    def test_watching_a_score_needs_validation_data(self):
        self.assert_train_refused(["--set", "train.patience=1"], "patience", "--val")

    def test_the_event_file_has_every_loss(self):
        self.assertEqual(crc32c(b"123456789"), 0xE3069283)
        for _ in range(2):
            self.soybean(*self.command, "--steps", 4, "--out", self.out, "--overwrite")
        (path,) = self.out.glob("events.out.tfevents.*")
        events = list(records(path))
        self.assertTrue(events[0].endswith(b"brain.Event:2"))
        for key in ("loss", "val_accuracy"):
            tag = bytes([10, len(key)]) + key.encode() + b"\x15"
            values = [struct.unpack_from("<f", event.partition(tag)[2])[0] for event in events if tag in event]
            self.assert_close(values, column(self.out, key))


class OwnFilesTest(ResumeTest):
    TRAIN = ("train", "net.yaml", "--data", "synthetic", "--devices", "cpu:1", "--out", "run")

    def test_closed_streams_do_not_become_the_run_s_files(self):
        command = [str(PROGRAMS / "soybean"), *self.TRAIN, "--steps", "3"]
        subprocess.run(command, cwd=self.folder, preexec_fn=lambda: os.closerange(0, 3), check=False)
        self.assertEqual(column(self.out, "step"), [1, 2, 3])

    def test_a_run_whose_folder_was_replaced_leaves_the_new_one_alone(self):
        old = self.launch(*self.TRAIN, "--steps", FOR_EVER)
        self.wait_until(old, lambda: logged_lines(self.out) > 0)
        shutil.rmtree(self.out)
        self.soybean(*self.TRAIN, "--steps", 2)
        before = self.snapshot()
        old.send_signal(signal.SIGTERM)
        self.assertEqual(old.wait(), 1)
        self.assertIn("replaced", self.output(old))
        self.assertEqual(self.snapshot(), before)


if __name__ == "__main__":
    unittest.main()
