"""Each loss from outside: its targets, its scores and its predictions, beside values that are worked out here."""

import json
import math
import statistics
import unittest

from support import ProgramTest, Tensor, column, softmax, write_safetensors, write_samples

SCORES = [[1, -1, 0.5], [-2, 2, 0.5], [0.5, 1, -1], [3, -0.5, 1], [-1, -1, 2]]
LABELS = [0, 1, 1, 1, 2]
TARGETS = [[1, 0, 0], [0, 1, 1], [1, 1, 0], [0, 0, 1], [0, 0, 1]]
PAIRS = [pair for rows in zip(SCORES, TARGETS, strict=True) for pair in zip(*rows, strict=True)]


class LossTest(ProgramTest):
    """The model gives its input."""

    def setUp(self):
        super().setUp()
        self.write("net.yaml", "{input: [3], layers: [{name: fc, type: linear, out: 3, bias: false}]}")
        write_safetensors(self.folder / "w", {"fc.weight": Tensor([3, 3], [1, 0, 0, 0, 1, 0, 0, 0, 1])})
        write_samples(self.folder / "labels", [3], SCORES, LABELS)
        x, y = (Tensor([5, 3], list(values)) for values in zip(*PAIRS, strict=True))
        write_safetensors(self.folder / "targets", {"x": x, "y": y})

    def fit(self, loss, data, *flags):
        return self.train("--weights", "w", "--lr", 0, "--set", f"train.loss={loss}", "--val", data, *flags, data=data)

    def test_balanced_weights_divide_by_their_sum_in_training_and_in_any_batches_of_eval(self):
        weights = [5 / 3, 5 / 9, 5 / 3]
        terms = [-weights[label] * math.log(softmax(row)[label]) for row, label in zip(SCORES, LABELS, strict=True)]
        loss = sum(terms) / sum(weights[label] for label in LABELS)
        run = self.fit("{class_weights: balanced}", "labels", "--set", "train.microbatches=2")
        scored = self.json("eval", run, "--data", "labels", "--batch", 2)
        self.assert_close([*column(run, "loss"), *column(run, "val_loss"), scored["loss"]], [loss] * 3)

    def test_a_regression_has_a_loss_and_values(self):
        for name, power in (("l1", 1), ("mse", 2)):
            run = self.fit(name, "targets")
            self.assert_close(column(run, "val_loss"), [statistics.fmean(abs(x - y) ** power for x, y in PAIRS)])
            self.assertEqual(column(run, "val_accuracy"), [])
        lines = self.soybean("predict", "net.yaml", "--weights", run, "--data", "targets", "--json").stdout
        self.assertEqual([json.loads(line)["values"] for line in lines.splitlines()], SCORES)

    def test_bce_scores_each_output_by_itself(self):
        run = self.fit("bce", "targets")
        report = self.json("eval", run, "--data", "targets")
        loss = statistics.fmean(math.log1p(math.exp(x)) - x * y for x, y in PAIRS)
        self.assert_close([report["loss"], report["accuracy"]], [loss, 13 / 15])
        self.assertEqual(report["per_class"][0], {"class": "0", "samples": 2, "precision": 2 / 3, "recall": 1})
        line = self.soybean("predict", run, "--data", "targets", "--json").stdout.splitlines()[0]
        chances = [guess["probability"] for guess in json.loads(line)["top"]]
        self.assert_close(chances, [1 / (1 + math.exp(-x)) for x in (1, 0.5, -1)])

    def test_bce_takes_labels_as_one_hot(self):
        terms = [
            math.log1p(math.exp(x)) - x * (k == LABELS[n]) for n, row in enumerate(SCORES) for k, x in enumerate(row)
        ]
        self.assert_close(column(self.fit("bce", "labels"), "loss"), [statistics.fmean(terms)])

    def test_an_image_may_be_the_target(self):
        self.write("net.yaml", "{input: [2, 1, 3], layers: [{name: fc, type: conv, out: 2, kernel: 1, bias: false}]}")
        write_safetensors(self.folder / "w", {"fc.weight": Tensor([2, 2, 1, 1], [1, 0, 0, 1])})
        x, y = Tensor([1, 2, 1, 3], [1, 2, 3, 4, 5, 6]), Tensor([1, 2, 1, 3], [1, 2, 3, 4, 5, 9])
        write_safetensors(self.folder / "images", {"x": x, "y": y})
        self.assert_close(column(self.fit("l1", "images"), "loss"), [0.5])

    def test_verify_allows_for_the_signs_that_l1_and_adam_take(self):
        conv = "{name: conv, type: conv, out: 4, kernel: 3, padding: 1}, {name: bn, type: batch_norm}, {type: relu}"
        head = "{type: max_pool, kernel: 2}, {type: flatten}, {name: fc, type: linear, out: 3}"
        self.write("net.yaml", f"{{input: [3, 8, 8], init: kaiming, layers: [{conv}, {head}]}}")
        verify = ["verify", "net.yaml", "--batch", 8, "--set", "train.optimizer=adam", "--lr", 0.01]
        verify += ["--set", "train.loss=l1"]
        split = ["--set", "train.microbatches=3", "--devices", "cpu:3", "--strategy", "random:1"]
        for seed in range(4):
            self.soybean(*verify, *split, "--seed", seed)
            self.soybean(*verify, "--devices", "cpu", "--precision", "bf16", "--seed", seed)

    def test_settings_that_do_not_fit_are_refused(self):
        cases = {
            "train.loss={class_weights: [1, 2]}": ("labels", "2 weights"),
            "train.loss={type: mse, label_smoothing: 0.1}": ("targets", "label_smoothing"),
            "train.loss=mse": ("labels", "1 target"),
            "train.loss=cross_entropy": ("targets", "bce"),
            "train.optimizer.groups=[{match: fx, lr_scale: 2}]": ("labels", "'fx' matches no parameter"),
            "train.ema=1": ("labels", "below 1"),
        }
        for setting, (data, cause) in cases.items():
            with self.subTest(setting):
                self.assert_train_refused(["--set", setting], cause, data=data)


if __name__ == "__main__":
    unittest.main()
