"""Folders of images as they come out of archives: none may give the wrong classes without a word."""

import unicodedata
import unittest

from image_support import COLOURS, ImageTest, class_names, noisy_png, png
from support import Tensor, column, write_idx, write_safetensors

CLASSES = sorted(COLOURS)


class SplitTest(ImageTest):
    def assert_split(self, data, held_out=3):
        run = self.train_rgb(data=data)
        self.assertEqual((class_names(run), column(run, "val_samples")), (CLASSES, [held_out]), data)
        self.assertEqual(column(run, "step")[-1], 2)

    def test_splits_under_any_usual_name_and_at_any_depth(self):
        layouts = [
            ("Training", "Validation"),
            ("training_set", "test_set"),
            ("seg_train/seg_train", "seg_test/seg_test"),
            ("TrainImages", "dev"),
            ("MRITrain", "MRITest"),
            ("train_val", "test"),
            ("archive/flowers/train", "archive/flowers/valid"),
        ]
        for number, (train, val) in enumerate(layouts):
            self.write_colours(f"data{number}/{train}", 2)
            self.write_colours(f"data{number}/{val}", 1)
            self.assert_split(f"data{number}")

    def test_a_test_split_is_called_that_and_any_other_validation(self):
        for part, word in (("test", "Test"), ("val", "Validation")):
            self.write_colours("data/train", 2)
            self.write_colours(f"data/{part}", 1)
            self.assertIn(f"{word} accuracy", self.soybean("train", "rgb.yaml", "--data", "data").stdout)

    def test_classes_whose_names_only_look_like_splits(self):
        for names in (["bullet_train", "cat", "test_tube"], ["test_negative", "test_positive"], ["not_train", "train"]):
            self.write_classes(names[0], dict.fromkeys(names, 1))
            self.assertEqual(class_names(self.train_rgb(data=names[0])), names)

    def test_folders_beside_the_splits_are_named(self):
        for name in ("train", "train_extra", "val", "test", "other"):
            self.write_colours(f"data/{name}", 1)
        self.assertRegex(self.warnings_of_training("rgb.yaml", "--data", "data"), "out: data/other, data/train_extra$")

    def test_held_out_splits_alone_and_several_for_training_are_refused(self):
        for name in ("data/val", "data/test", "parts/train1", "parts/train2"):
            self.write_colours(name, 1)
        self.assert_rgb_refused([], "only test files")
        self.assert_rgb_refused([], "train1, train2", data="parts")

    def test_an_archive_that_was_unpacked_into_itself(self):
        self.write_colours("data", 2)
        self.write_colours("data/data", 2)
        self.assertIn("into itself", self.warnings_of_training("rgb.yaml", "--data", "data"))
        self.assertEqual(class_names(self.folder / "run1"), CLASSES)

    def test_splits_of_unknown_names_get_a_warning(self):
        for name in ("entrenamiento", "prueba"):
            self.write_colours(f"data/{name}", 1)
        self.assertIn("same folders: blue, green, red", self.warnings_of_training("rgb.yaml", "--data", "data"))

    def test_an_unlabelled_test_folder_is_not_scored_but_is_predicted_for(self):
        self.write_colours("data/train", 2)
        self.put("data/test/images/a.png", noisy_png())
        self.assertIn("no labels", self.warnings_of_training("rgb.yaml", "--data", "data"))
        self.assertEqual(column(self.train_rgb("--val-fraction", 0.5), "val_samples"), [3])
        (line,) = self.predict("run1", "--data", "data")
        self.assertEqual((line["file"], line["path"]), ("data#0", "data/test/images/a.png"))

    def test_tiny_imagenet(self):
        for name in CLASSES:
            for number in range(2):
                self.put(f"data/train/{name}/images/{number}.JPEG", noisy_png(COLOURS[name], number))
            self.put(f"data/train/{name}/{name}_boxes.txt", b"0.JPEG\t0\t0\t5\t5\n")
            self.put(f"data/val/images/val_{name}.JPEG", noisy_png(COLOURS[name], 7))
        self.put("data/test/images/test_0.JPEG", noisy_png())
        self.write("data/val/val_annotations.txt", "".join(f"val_{c}.JPEG\t{c}\t0\t1\t5\t5\n" for c in CLASSES[::-1]))
        self.assert_split("data")
        self.assertEqual(column(self.train_rgb("--epochs", 20), "val_accuracy")[-1], 1)

    def test_one_name_in_two_unicode_forms_is_one_class(self):
        apart = unicodedata.normalize("NFD", "café")
        self.write_classes("data/train", {apart: 1, "café": 1, "eau": 1})
        self.write_classes("data/val", {apart: 1})
        self.assertEqual(class_names(self.train_rgb()), ["café", "eau"])

    def test_files_that_cannot_be_read_are_counted_and_named(self):
        self.write_colours("data", 1)
        for name in ("scan.dcm", "shot.tga", "notes.txt"):
            self.put(f"data/red/{name}", b"?")
        self.assertRegex(self.warnings_of_training("rgb.yaml", "--data", "data"), r"2 files .*scan.dcm, \S*shot.tga$")


class NumberedTest(ImageTest):
    """A perfect model whose weights have no names: output k is pixel k."""

    def setUp(self):
        super().setUp()
        self.write("rgb.yaml", "{input: [1, 1, 12], layers: [{type: flatten}, {name: fc, type: linear, out: 12}]}")
        eye = [9.0 * (row == place) for row in range(12) for place in range(12)]
        write_safetensors(self.folder / "w", {"fc.weight": Tensor([12, 12], eye), "fc.bias": Tensor([12], [0] * 12)})

    def write_digits(self, data, names):
        for digit, name in names.items():
            self.put(f"{data}/{name}/a.png", png(12, 1, [[255 * (i == digit) for i in range(12)]], kind=0))

    def test_folders_go_by_their_numbers(self):
        cases = {"all": {k: k for k in range(12)}, "one": {k: k + 1 for k in range(12)}, "some": {3: "03", 10: "10"}}
        for data, names in cases.items():
            self.write_digits(data, names)
            self.assertEqual(self.evaluate("w", data=data)["accuracy"], 1, data)
            self.assertLess(column(self.train_rgb("--weights", "w", data=data), "loss")[0], 0.01)
        self.assertIn("--text-order", self.warnings_of("eval", "rgb.yaml", "--weights", "w", "--data", "all"))
        self.assertEqual(self.evaluate("w", "--text-order", data="all")["accuracy"], 2 / 12)

    def test_plain_labels_meet_numbered_folders_by_number(self):
        self.write_digits("data", {k: k for k in range(12)})
        rows = [[255 * (i == digit) for i in range(12)] for digit in range(12)]
        write_idx(self.folder / "idx", "train", [1, 12], rows, range(12))
        for data, val in (("data", "idx"), ("idx", "data")):
            run = self.train_rgb("--val", val, "--lr", 5, "--epochs", 5, data=data)
            self.assertEqual(column(run, "val_accuracy")[-1], 1)

    def test_some_of_the_classes_get_a_warning(self):
        self.write_digits("data", {3: "cat", 7: "dog"})
        self.assertIn("2 classes", self.warnings_of("eval", "rgb.yaml", "--weights", "w", "--data", "data"))


if __name__ == "__main__":
    unittest.main()
