"""`soybean eval` and `soybean predict`."""

import unittest
from pathlib import Path

from image_support import ImageTest, png, write_weights
from support import Tensor, column, cross_entropy, softmax, write_safetensors, write_samples

PLANS = (
    ["--devices", "cpu:1", "--batch", 64],
    ["--devices", "cpu:3", "--batch", 4, "--strategy", "data"],
    ["--devices", "cpu:5", "--batch", 2, "--strategy", "data"],
    ["--devices", "cpu:2", "--batch", 1, "--strategy", "model"],
    ["--devices", "cpu:4", "--batch", 3, "--strategy", "random:1"],
)
NAMES = ["ant", "bee", "cat", "dog", "eel", "émeu"]
# The model file has two outputs, and the weights have six. Dropout and augmentation must both be off.
ECHO = """\
input: [3, 1, 2]
layers: [{type: flatten}, {type: dropout, p: 0.5}, {name: fc, type: linear, out: 2, bias: false}]
data: {augment: [random_resized_crop, flip]}
"""
# Every image's scores are a rotation of these.
LEVELS = [250, 200, 150, 100, 50, 0]


def levels(best):
    return [LEVELS[(index - best) % 6] for index in range(6)]


def scores(best):
    return [level / 255 for level in levels(best)]


class EchoTest(ImageTest):
    """A model whose six scores are the values of an image's two pixels."""

    def setUp(self):
        super().setUp()
        self.write("echo.yaml", ECHO)
        identity = {"fc.weight": Tensor([6, 6], [float(row == other) for row in range(6) for other in range(6)])}
        write_weights(self.folder / "named", identity, NAMES)
        write_safetensors(self.folder / "nameless", identity)

    def put_image(self, name, best):
        self.put(name, png(2, 1, [levels(best)[0::2] + levels(best)[1::2]]))


class EvalTest(EchoTest):
    def assert_scores(self, report, samples):
        """Each sample is its best class and its label."""
        count = len(samples)
        ranks = [(label - best) % 6 for best, label in samples]
        loss = sum(cross_entropy(scores(best), label) for best, label in samples) / count
        expected = [count, 0, ranks.count(0) / count, 1 - ranks.count(5) / count, loss]
        self.assert_close([report[key] for key in ("samples", "skipped_images", "accuracy", "top5", "loss")], expected)

    def test_every_sample_counts_once_under_any_plan(self):
        samples = [(0, 0), (1, 1), (2, 2), (0, 1), (0, 2), (0, 3), (1, 5), (1, 0), (5, 4), (3, 3), (4, 4)]
        for number, (best, label) in enumerate(samples):
            self.put_image(f"data/{NAMES[label]}/{number}.png", best)
        write_samples(self.folder / "tensors", [3, 1, 2], [scores(b) for b, _ in samples], [y for _, y in samples])
        for flags in PLANS:
            for data in ("data", "tensors"):
                with self.subTest(flags=flags, data=data):
                    self.assert_scores(self.evaluate("named", *flags, model="echo.yaml", data=data), samples)

    def test_classes_are_matched_with_the_stored_names(self):
        self.put_image("data/cat/0.png", 2)
        self.put_image("data/émeu/0.png", 5)
        self.assert_scores(self.evaluate("named", model="echo.yaml"), [(2, 2), (5, 5)])
        self.put_image("data/zebra/0.png", 0)
        self.assert_refused(["eval", "echo.yaml", "--weights", "named", "--data", "data"], "zebra")

    def test_without_stored_names_classes_count_in_sorted_order(self):
        for label, name in enumerate(NAMES):
            self.put_image(f"data/{name}/0.png", label)
        self.assertEqual(self.evaluate("nameless", model="echo.yaml")["accuracy"], 1)

    def test_the_held_out_part_is_scored_if_there_is_one(self):
        self.write_quadrants("idx", 16, held_out=5)
        self.write_quadrants("whole", 11)
        self.write_colours("images/train", 2)
        self.write_colours("images/val", 1)
        for model, data, other, count in (("net.yaml", "idx", "whole", 11), ("rgb.yaml", "images", "images/train", 6)):
            run = self.train(model=model, data=data)
            report = self.evaluate(run / "model.safetensors", model=model, data=data)
            for key in ("loss", "accuracy", "top5", "samples"):
                self.assert_close([report[key]], column(run, f"val_{key}"))
            self.assertEqual(self.evaluate(run / "model.safetensors", model=model, data=other)["samples"], count)

    def test_text_gives_the_accuracy_and_nothing_is_written(self):
        self.put_image("data/ant/0.png", 0)
        self.put_image("data/bee/0.png", 0)
        before = self.snapshot()
        text = self.soybean("eval", "echo.yaml", "--weights", "named", "--data", "data", "--devices", "cpu").stdout
        self.assertRegex(text, r"\b50(\.0+)?%")
        self.assertEqual(self.snapshot(), before)

    def test_bad_input(self):
        self.put_image("data/ant/0.png", 0)
        self.assert_refused(["eval", "echo.yaml", "--data", "data"], "--weights")
        self.assert_refused(["eval", "echo.yaml", "--weights", "named"], "--data")
        self.assert_refused(["eval", "echo.yaml", "--weights", "named", "--data", "synthetic"], "synthetic")
        self.assert_refused(["eval", "rgb.yaml", "--weights", "named", "--data", "data"], "features.0.weight")


class PredictTest(EchoTest):
    def test_each_image_gets_its_five_best_in_order_under_any_plan(self):
        bests = {f"{name}.png": number % 6 for number, name in enumerate(["z", "a b", "é", 'q"', "c", "y", "d"])}
        for name, best in bests.items():
            self.put_image(name, best)
        for flags in PLANS:
            with self.subTest(flags):
                lines = self.predict("named", *flags, *bests, model="echo.yaml")
                self.assertEqual([line["file"] for line in lines], list(bests))
                for line, best in zip(lines, bests.values(), strict=True):
                    order = [(best + rank) % 6 for rank in range(5)]
                    self.assertEqual([(g["index"], g["class"]) for g in line["top"]], [(i, NAMES[i]) for i in order])
                    self.assert_close([guess["probability"] for guess in line["top"]], softmax(scores(0))[:5])

    def test_without_stored_names_a_class_is_its_index(self):
        self.put_image("image.png", 4)
        (line,) = self.predict("nameless", "image.png", model="echo.yaml")
        self.assertEqual([guess["class"] for guess in line["top"]], ["4", "5", "0", "1", "2"])

    def test_fewer_than_five_classes_are_all_given(self):
        self.write_colours("data", 1)
        (line,) = self.predict(self.train_rgb() / "model.safetensors", "data/red/0.png")
        self.assertCountEqual([guess["class"] for guess in line["top"]], ["blue", "green", "red"])
        self.assert_close([sum(guess["probability"] for guess in line["top"])], [1])

    def test_a_folder_stands_for_its_images(self):
        bests = {"single.png": 0, "photos/a.png": 1, "photos/b.JPG": 2, "photos/trip/c.png": 3}
        for name, best in (bests | {"photos/.hidden.png": 4}).items():
            self.put_image(name, best)
        self.put("photos/notes.txt", b"not an image")
        lines = self.predict("named", "single.png", "photos", model="echo.yaml")
        found = [(Path(line["file"]), line["top"][0]["index"]) for line in lines]
        self.assertEqual(found, [(Path(name), best) for name, best in bests.items()])

    def test_text_names_the_file_and_the_class(self):
        self.put_image("image.png", 3)
        text = self.soybean("predict", "echo.yaml", "--weights", "named", "--devices", "cpu", "image.png").stdout
        self.assertRegex(text, r"(?s)image\.png.*dog")

    def test_bad_input(self):
        self.put_image("image.png", 0)
        (self.folder / "nothing").mkdir()
        predict = ["predict", "echo.yaml", "--weights", "named"]
        self.assert_refused(predict)
        self.assert_refused(["predict", "echo.yaml", "image.png"], "--weights")
        self.assert_refused([*predict, "image.png", "absent.png"], "absent.png")
        self.assert_refused([*predict, "net.yaml"], "net.yaml")
        self.assert_refused([*predict, "nothing"], "nothing")


if __name__ == "__main__":
    unittest.main()
