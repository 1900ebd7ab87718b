"""Which files of a folder are samples, which class each is in, and in what order they come."""

import unittest

from image_support import COLOURS, IMAGES, ImageTest, class_names, noisy_png
from support import column, weights

AUGMENT = ("--set", "data.augment=[random_resized_crop, flip]")


class ListingTest(ImageTest):
    def listed(self):
        """The classes of the folder `data`, and how many samples it has."""
        run = self.train_rgb("--classes", "auto", "--batch", 1, "--lr", 0)
        return class_names(run), len(column(run, "loss"))

    def test_classes_are_sorted_by_code_point(self):
        names = ["10", "9", "Zebra", 'a "b"', "a b", "a-b", "apple", "été", "猫"]
        self.write_classes("data", dict.fromkeys(reversed(names), 1))
        self.assertEqual(self.listed(), (sorted(names), len(names)))

    def test_images_are_found_under_any_name_and_at_any_depth(self):
        names = ["A.PNG", "b.Jpg", "c d.jpeg", "crème.png", "no extension", "e.dat", "x/y/f.png", "g.png/h.png"]
        for name in names:
            self.put(f"data/a/{name}", noisy_png())
        self.write_classes("data", {"b": 1})
        self.assertEqual(self.listed(), (["a", "b"], len(names) + 1))

    def test_clutter_is_neither_a_sample_nor_a_class(self):
        self.write_classes("data", {"a": 2, "b": 1})
        for name in (".git/0.png", "__MACOSX/a/0.png", "a/.0.png", "a/.ipynb_checkpoints/0.png", "b/__MACOSX/0.png"):
            self.put(f"data/{name}", noisy_png())
        for name in (".DS_Store", "README.txt", "Thumbs.db", "a/._0.png", "a/Thumbs.db", "b/desktop.ini", "b/list.csv"):
            self.put(f"data/{name}", b"not an image")
        self.put("data/a/notes.txt", b"BMW, Audi and other cars: a text that starts as a BMP file does, and goes on.\n")
        self.put("data/a/empty.txt", b"")
        self.assertEqual(self.listed(), (["a", "b"], 3))

    def test_links_to_files_and_folders_are_followed(self):
        self.write_classes("data", {"a": 1})
        self.write_classes("elsewhere", {"one": 1, "two": 2, "four": 4})
        (self.folder / "data/a/link.png").symlink_to("../../elsewhere/one/0.png")
        (self.folder / "data/a/more").symlink_to("../../elsewhere/two")
        (self.folder / "data/b").symlink_to("../elsewhere/four")
        self.assertEqual(self.listed(), (["a", "b"], 8))

    def test_the_log_names_the_classes_and_any_link_to_nothing(self):
        self.write_colours("disks/train", 2)
        self.write_colours("disks/val", 1)
        for link in ("train/elk", "val/red/more"):
            (self.folder / "disks" / link).symlink_to("unmounted")
        log = self.soybean("train", "rgb.yaml", "--data", "disks", "--out", "run").stderr
        self.assertRegex(log, r"warning: .*train/elk\nwarning: .*val/red/more\n")
        self.assertIn("6 samples, and 3 held out for validation. Classes: blue, green, red.", log)

    def test_a_cycle_of_links_ends(self):
        self.write_classes("data", {"a": 2, "b/inner": 1})
        (self.folder / "data/a/again").symlink_to(".")
        (self.folder / "data/b/inner/up").symlink_to("..")
        self.assertEqual(self.listed(), (["a", "b"], 3))

    def test_train_is_a_class_only_where_it_looks_like_one(self):
        self.write_classes("data/train", {"a": 1, "b": 2})
        self.put("data/annotations/boxes.csv", b"not an image")
        self.assertEqual(self.listed(), (["a", "b"], 3))
        self.write_classes("data/checking", {"a": 1})
        self.assert_rgb_refused([], "data/train", "--val")
        self.write_classes("data", {"train": 1})
        self.assertEqual(self.listed(), (["checking", "train"], 5))

    def test_a_folder_without_classes_is_refused(self):
        self.put("flat/0.png", noisy_png())
        self.assert_rgb_refused([], "flat", data="flat")


class ClassTest(ImageTest):
    def test_train_goes_with_val_or_test(self):
        for part in ("val", "test"):
            self.write_colours(f"with-{part}/train", 4)
            self.write_colours(f"with-{part}/{part}", 2)
            run = self.train_rgb("--epochs", 8, data=f"with-{part}")
            self.assertEqual(class_names(run), list(COLOURS))
            self.assertEqual(len(column(run, "loss")), 24)
            self.assertEqual((column(run, "val_samples"), column(run, "val_accuracy")[-1]), ([6] * 8, 1))

    def test_a_class_missing_from_val_shifts_nothing(self):
        self.write_colours("data/train", 4)
        self.write_classes("data/val", {"green": 2, "red": 3})
        for run in (
            self.train_rgb("--epochs", 8),
            self.train_rgb("--epochs", 8, "--val", "data/val", data="data/train"),
        ):
            self.assertEqual((column(run, "val_samples")[-1], column(run, "val_accuracy")[-1]), (5, 1))

    def test_an_unknown_class_in_val_is_refused(self):
        self.write_colours("data/train", 1)
        self.write_classes("data/val", {"green": 1, "purple": 1})
        self.assert_rgb_refused([], "purple")
        self.assert_rgb_refused(["--classes", "auto", "--val", "data/val"], "purple", data="data/train")

    def test_more_classes_than_outputs_are_refused(self):
        self.write_classes("data", dict.fromkeys("abcde", 1))
        self.assert_rgb_refused([], "5", "3", "--classes auto")

    def test_fewer_classes_than_outputs_get_a_warning(self):
        self.write_classes("data", {"a": 1, "b": 1})
        result = self.soybean("train", "rgb.yaml", "--data", "data", "--devices", "cpu:2", "--out", "run")
        self.assertRegex(result.stderr, "warning.*--classes auto")
        self.assertEqual(weights(self.folder / "run")["fc.bias"].shape, [3])


class OrderTest(ImageTest):
    def setUp(self):
        super().setUp()
        self.write_colours("data", 3)
        for name in ("jpeg-420.jpg", "webp-lossy.webp"):
            self.put(f"data/red/{name}", (IMAGES / "odd" / name).read_bytes())

    def test_loader_threads_change_nothing(self):
        flags = [*AUGMENT, "--epochs", 3, "--strategy", "data", "--val", "data"]
        one, *others = (self.train_rgb(*flags, "--loader-threads", count) for count in (1, 2, 7))
        for run in others:
            self.assertEqual(weights(run), weights(one))
            self.assertEqual(column(run, "val_loss"), column(one, "val_loss"))

    def test_augmentation_does_not_depend_on_the_plan(self):
        flags = [*AUGMENT, "--epochs", 2, "--lr", 1e-3]
        expected = column(self.train_rgb(*flags, devices=1), "loss")
        for devices, strategy in ((3, "data"), (2, "model"), (4, "random:1"), (5, "random:2")):
            with self.subTest(strategy):
                run = self.train_rgb(*flags, "--strategy", strategy, devices=devices)
                self.assert_close(column(run, "loss"), expected, 1e-4)

    def test_augmentation_follows_the_seed_the_epoch_and_the_sample(self):
        start = self.train_rgb("--lr", 0) / "model.safetensors"
        # With nothing learnt, a step's loss tells which sample it took and how that was cropped.
        flags = [*AUGMENT, "--weights", start, "--lr", 0, "--batch", 1, "--epochs", 2]
        stored, shuffled, reseeded = (
            column(self.train_rgb(*flags, *more), "loss")
            for more in (["--no-shuffle"], [], ["--no-shuffle", "--seed", 1])
        )
        self.assertNotEqual(stored[:11], stored[11:])
        self.assertNotEqual(reseeded, stored)
        self.assertNotEqual(shuffled, stored)
        self.assertCountEqual(shuffled[:11], stored[:11])

    def test_bench_times_the_loader_alone(self):
        report = self.json("bench", "rgb.yaml", "--loader", "data", "--loader-threads", 2, "--batch", 4, "--steps", 9)
        self.assertEqual(report["loader_threads"], 2)
        self.assertGreater(report["images"], 11)
        self.assertGreater(report["images_per_second"], 0)


if __name__ == "__main__":
    unittest.main()
