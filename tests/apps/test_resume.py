"""--resume continues a run as if it had not stopped, or refuses and changes nothing."""

import shutil
import unittest

from image_support import FIXTURES, ImageTest, class_names
from resume_support import CHECKPOINT, ResumeTest, checkpoint_metadata, saved_step, steps
from support import quadrants, weights, write_idx

TRAIN = ("train", "net.yaml", "--data", "data", "--devices", "cpu:2", "--strategy", "data")
SGD = ("--lr", 1e-3)
ADAMW = ("--set", "train.optimizer={type: adamw, lr: 1e-3, eps: 1e-3}")
AUGMENT = ("--set", "data.augment=[random_resized_crop, flip]")
# Four epochs of three steps, the last of them short.
COSINE = ("--epochs", 4, "--set", "train.schedule={type: cosine, warmup_steps: 2}")


class QuadrantsTest(ResumeTest):
    def setUp(self):
        super().setUp()
        self.write_quadrants("data", 20, held_out=5)

    def begin(self, *arguments):
        self.runs += 1
        self.out = self.folder / f"run{self.runs}"
        self.soybean(*arguments, "--out", self.out)


class ContinueTest(QuadrantsTest):
    def test_five_steps_on_four_workers_and_five_on_three_agree_with_ten(self):
        for optimizer, first, second in ((SGD, "auto", "auto"), (SGD, "data", "model"), (ADAMW, "random:1", "data")):
            with self.subTest(first=first, second=second):
                train = [*TRAIN, *optimizer, *AUGMENT, *COSINE]
                self.begin(*train, "--steps", 5, "--devices", "cpu:4", "--strategy", first)
                self.resume(*train, "--steps", 10, "--devices", "cpu:3", "--strategy", second)
                self.assert_agrees(self.out, self.unbroken(*train, "--steps", 10, "--devices", "cpu:1"))

    def test_stopping_after_every_step_changes_no_bit(self):
        for flags in (["--set", "train.optimizer.dampening=0.5"], [*ADAMW, "--freeze", "conv1"]):
            with self.subTest(flags):
                train = [*TRAIN, *flags, *AUGMENT, *COSINE]
                self.begin(*train, "--steps", 1)
                for count in range(2, 6):
                    self.resume(*train, "--steps", count)
                self.assert_identical(self.out, self.unbroken(*train, "--steps", 5))

    def test_more_epochs(self):
        train = [*TRAIN, "--set", "train.schedule={type: step, every_epochs: 1}"]
        self.begin(*train)
        self.resume(*train, "--epochs", 3)
        self.assert_identical(self.out, self.unbroken(*train, "--epochs", 3))

    def test_without_seed_the_checkpoints_is_taken(self):
        self.begin(*TRAIN, "--steps", 2, "--seed", 9)
        self.resume(*TRAIN, "--steps", 5)
        self.assert_identical(self.out, self.unbroken(*TRAIN, "--steps", 5, "--seed", 9))

    def test_one_command_starts_a_run_and_leaves_a_finished_one_as_it_is(self):
        self.soybean(*TRAIN, "--out", self.out, "--resume")
        self.assert_identical(self.out, self.unbroken(*TRAIN))
        before = self.snapshot()
        self.assertEqual(self.json(*TRAIN, "--out", self.out, "--resume")["steps"], 3)
        self.assertEqual(self.snapshot(), before)

    def test_weights_that_were_not_written_come_from_the_last_checkpoint(self):
        self.begin(*TRAIN)
        (self.out / "model.safetensors").unlink()
        self.resume(*TRAIN)
        self.assert_identical(self.out, self.unbroken(*TRAIN))

    def test_the_checkpoint_wins_over_weights(self):
        train = [*TRAIN, "--weights", self.unbroken(*TRAIN, "--seed", 3) / "model.safetensors", "--classes", 6]
        self.begin(*train, "--steps", 2)
        self.resume(*train, "--steps", 4)
        self.assert_identical(self.out, self.unbroken(*train, "--steps", 4))

    def test_metrics_past_the_checkpoint_and_partial_files_are_dropped(self):
        unbroken = self.unbroken(*TRAIN, "--steps", 7)
        lines = (unbroken / "metrics.jsonl").read_text().splitlines(keepends=True)
        for tail in (lines[2][:20], "".join(lines[2:6]) + lines[6][:-2], "\0" * 50):
            with self.subTest(tail):
                self.begin(*TRAIN, "--steps", 2)
                (self.out / "metrics.jsonl").write_text("".join(lines[:2]) + tail)
                for name in (CHECKPOINT, "model.safetensors"):
                    (self.out / f"{name}.partial").write_text("half")
                self.resume(*TRAIN, "--steps", 7)
                self.assert_identical(self.out, unbroken)


class ElsewhereTest(ResumeTest, ImageTest):
    def test_a_run_on_images_moves_with_its_data(self):
        self.write_colours("data", 5)
        train = ["train", "rgb.yaml", "--devices", "cpu:2", "--strategy", "data", "--val-fraction", 0.2, *AUGMENT]
        self.soybean(*train, "--data", "data", "--steps", 4, "--out", "first", "--loader-threads", 1)
        shutil.copytree(self.folder / "data", self.folder / "copy", copy_function=shutil.copyfile)
        (self.folder / "first").rename(self.out)
        self.resume(*train, "--data", "copy", "--steps", 8, "--loader-threads", 3)
        self.assert_identical(self.out, self.unbroken(*train, "--data", "data", "--steps", 8))
        self.assertEqual(class_names(self.out), ["blue", "green", "red"])

        more = [*train, "--data", "copy", "--steps", 9, "--out", self.out, "--resume"]
        self.assert_refused([*more, "--val-fraction", 0.4], "data")
        (self.folder / "copy/red/0.png").rename(self.folder / "copy/blue/9.png")
        self.assert_refused(more, "data")

    def test_a_version_1_checkpoint_is_all_that_a_run_needs(self):
        fixture = FIXTURES / "checkpoint-v1"
        self.assertEqual(checkpoint_metadata(fixture / CHECKPOINT)["format_version"], "1")
        self.put(f"run/{CHECKPOINT}", (fixture / CHECKPOINT).read_bytes())
        train = ["train", fixture / "model.yaml", "--data", fixture / "data.safetensors", "--devices", "cpu:3"]
        self.soybean(*train, "--out", self.out, "--resume")
        unbroken = self.unbroken(*train, "--seed", 7)
        self.assertEqual([line["step"] for line in steps(self.out)], list(range(6, 13)))
        self.assert_close(
            [line["loss"] for line in steps(self.out)], [line["loss"] for line in steps(unbroken)[5:]], 1e-4
        )
        self.assert_weights_agree(self.out, unbroken)


class RefusalTest(QuadrantsTest):
    def setUp(self):
        super().setUp()
        self.begin(*TRAIN, "--steps", 2)
        self.again = [*TRAIN, "--steps", 4, "--out", self.out.name]

    def test_the_checkpoint_gives_its_version_and_step(self):
        metadata = checkpoint_metadata(self.out / CHECKPOINT)
        self.assertEqual((metadata["format_version"], metadata["step"]), ("1", "2"))

    def test_resume_needs_out(self):
        self.assert_refused([*TRAIN, "--resume"], "--resume", "--out")

    def test_another_model_batch_data_set_or_seed(self):
        self.write_quadrants("longer", 21, held_out=5)
        self.write_quadrants("other", 20, held_out=5)
        write_idx(self.folder / "other", "train", [8, 8], *quadrants(20, seed=2))
        for flags, cause in (
            (["--set", "layers.fc1.out=17"], "model"),
            (["--set", "layers.2.type=avg_pool"], "model"),
            (["--batch", 4], "batch"),
            (["--data", "longer"], "data"),
            (["--data", "other"], "data"),
            (["--data", "synthetic"], "data"),
            (["--seed", 1], "seed"),
        ):
            with self.subTest(flags):
                self.assert_refused([*self.again, "--resume", *flags], cause)

    def test_a_checkpoint_is_replaced_only_with_overwrite(self):
        (self.out / "model.safetensors").unlink()
        self.assert_refused(self.again, "--resume", "--overwrite")
        self.soybean(*self.again, "--steps", 1, "--seed", 1, "--overwrite")
        self.assertEqual(saved_step(self.out), 1)
        self.assert_identical(self.out, self.unbroken(*TRAIN, "--steps", 1, "--seed", 1))

    def test_finished_weights_without_a_checkpoint_are_not_trained_over(self):
        (self.out / CHECKPOINT).unlink()
        before = weights(self.out)
        self.assert_refused([*self.again, "--resume"], "--overwrite")
        self.assertEqual(weights(self.out), before)

    def test_a_finished_run_without_a_checkpoint_needs_nothing(self):
        (self.out / CHECKPOINT).unlink()
        before = self.snapshot()
        self.assertEqual(self.json(*self.again, "--steps", 2, "--resume")["steps"], 2)
        self.assertEqual(self.snapshot(), before)

    def test_a_finished_run_without_a_checkpoint_is_still_told_from_another(self):
        train = ["train", "net.yaml", "--data", "synthetic", "--steps", 2, "--out", "done", "--resume"]
        self.soybean(*train)
        (self.folder / "done" / CHECKPOINT).unlink()
        self.write_quadrants("others", 24)
        for flags in (["--batch", 3], ["--classes", 7], ["--data", "others"]):
            with self.subTest(flags):
                self.assert_refused([*train, *flags], "another model, batch or data set")

    def test_other_pixels_under_the_same_labels_or_other_preprocessing(self):
        write_idx(self.folder / "other", "train", [8, 8], quadrants(20, seed=2)[0], quadrants(20)[1])
        self.assert_refused([*self.again, "--resume", "--data", "other"], "data")
        self.assert_refused([*self.again, "--resume", "--set", "data.mean=0.5"], "mean")

    def test_a_damaged_checkpoint(self):
        path = self.out / CHECKPOINT
        whole = path.read_bytes()
        step_digit = whole.index(b'"2"', whole.index(b'"step"')) + 1
        damaged = {f"cut to {size}": whole[:size] for size in (0, 20, len(whole) // 2, len(whole) - 1)}
        for place in (1, 8, step_digit, len(whole) // 2, len(whole) - 4):
            damaged[f"flipped at {place}"] = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        for name, content in damaged.items():
            with self.subTest(name):
                path.write_bytes(content)
                self.assert_refused([*self.again, "--resume"], CHECKPOINT, "damaged")


if __name__ == "__main__":
    unittest.main()
