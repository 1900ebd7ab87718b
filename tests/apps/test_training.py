"""How the flags of `train` shape a run: its length, learning rates, seed and weights."""

import math
import re
import unittest

from support import (
    ProgramTest,
    Tensor,
    column,
    cross_entropy,
    quadrants,
    softmax,
    weights,
    write_safetensors,
    write_samples,
)

LINEAR = "input: [2]\nlayers: [{name: fc, type: linear, out: 3}]\n"


class LearningTest(ProgramTest):
    def test_learns_which_quadrant_is_bright(self):
        self.write_quadrants("data", 96, held_out=21, gzipped=True)
        arguments = ["--data", "data", "--devices", "cpu:2", "--epochs", 4, "--out", "run"]
        result = self.soybean("train", "net.yaml", *arguments)
        run = self.folder / "run"
        self.assertGreater(column(run, "loss")[0], 1)
        self.assertLess(column(run, "val_loss")[-1], 0.1)
        self.assertEqual(column(run, "val_samples"), [21] * 4)
        self.assertEqual(column(run, "val_accuracy")[-1], 1)
        self.assertIn("100.00%", result.stdout)

    def test_follows_sgd_through_a_short_last_batch(self):
        samples, labels = [[1, 2], [-1, 0.5], [0, -2], [3, 1], [-2, -1]], [0, 1, 2, 1, 0]
        rate, momentum = 0.1, 0.5
        # fc.weight as [out, in], then fc.bias.
        state = [0.5, -0.25, 0.125, 0.75, -0.5, 0.25, 0.0, 0.25, -0.125]
        self.write("linear.yaml", LINEAR)
        write_samples(self.folder / "data", [2], samples, labels)
        start = {"fc.weight": Tensor([3, 2], state[:6]), "fc.bias": Tensor([3], state[6:])}
        write_safetensors(self.folder / "start", start)

        losses, velocity = [], [0.0] * 9
        for batch in [range(4), [4]] * 2:
            losses.append(0)
            velocity = [momentum * value for value in velocity]
            for i in batch:
                x = samples[i]
                scores = [state[2 * k] * x[0] + state[2 * k + 1] * x[1] + state[6 + k] for k in range(3)]
                losses[-1] += cross_entropy(scores, labels[i]) / len(batch)
                for k, probability in enumerate(softmax(scores)):
                    for place, factor in ((2 * k, x[0]), (2 * k + 1, x[1]), (6 + k, 1)):
                        velocity[place] += (probability - (k == labels[i])) * factor / len(batch)
            state = [value - rate * change for value, change in zip(state, velocity, strict=True)]

        flags = ["--weights", "start", "--batch", 4, "--epochs", 2, "--no-shuffle", "--lr", rate]
        flags += ["--set", f"train.optimizer.momentum={momentum}"]
        for devices, strategy in ((1, "auto"), (3, "data"), (2, "model")):
            with self.subTest(devices=devices, strategy=strategy):
                run = self.train(*flags, "--strategy", strategy, model="linear.yaml", data="data", devices=devices)
                self.assert_close(column(run, "loss"), losses)
                self.assert_close(weights(run)["fc.weight"].values + weights(run)["fc.bias"].values, state)


class LengthTest(ProgramTest):
    def test_epochs_and_steps(self):
        self.write_quadrants("data", 20, held_out=3)
        for flags, epochs, evaluations in (
            ([], [1, 1, 1], 1),
            (["--epochs", 2], [1, 1, 1, 2, 2, 2], 2),
            (["--steps", 2], [1, 1], 1),
            (["--steps", 7], [1, 1, 1, 2, 2, 2, 3], 3),
            (["--steps", 4, "--epochs", 5], [1, 1, 1, 2], 2),
            (["--steps", 9, "--epochs", 1], [1, 1, 1], 1),
            (["--batch", 64, "--epochs", 2], [1, 2], 2),
        ):
            with self.subTest(flags):
                run = self.train(*flags, data="data")
                self.assertEqual(column(run, "epoch"), epochs)
                self.assertEqual(len(column(run, "val_loss")), evaluations)
                self.assertEqual(column(run, "step")[-2:], [len(epochs)] * 2)


class ScheduleTest(ProgramTest):
    def rates(self, schedule, *flags):
        """The learning rates of three epochs of two steps."""
        self.write_quadrants("data", 16)
        run = self.train("--epochs", 3, "--lr", 0.01, "--set", f"train.schedule={schedule}", *flags, data="data")
        return [rate / 0.01 for rate in column(run, "lr")]

    def test_warm_up(self):
        self.assert_close(self.rates("{warmup_steps: 4}"), [0.25, 0.5, 0.75, 1, 1, 1])

    def test_step(self):
        self.assert_close(self.rates("{type: step, every_epochs: 1, gamma: 0.5}"), [1, 1, 0.5, 0.5, 0.25, 0.25])
        self.assert_close(self.rates("{type: step, every_epochs: 2}"), [1, 1, 1, 1, 0.1, 0.1])

    def test_cosine(self):
        self.assert_close(self.rates("cosine"), [(1 + math.cos(math.pi * i / 6)) / 2 for i in range(6)])

    def test_cosine_after_warm_up(self):
        self.assert_close(self.rates("{type: cosine, warmup_steps: 2}"), [0.5, 1, 1, 0.85355, 0.5, 0.14645])

    def test_stopping_early_keeps_the_schedule(self):
        self.assertEqual(self.rates("cosine", "--steps", 3), self.rates("cosine")[:3])


class SeedTest(ProgramTest):
    def test_the_same_command_gives_the_same_bits_and_another_seed_does_not(self):
        self.write_quadrants("data", 20)
        flags = ["--epochs", 2, "--objective", "bytes", "--set", "data.augment=[random_resized_crop, flip]"]
        runs = [self.train(*flags, "--seed", seed, data="data", devices=3) for seed in (7, 7, 8)]
        first, again, other = ((column(run, "loss"), (run / "model.safetensors").read_bytes()) for run in runs)
        self.assertEqual(again, first)
        self.assertNotEqual(other[0], first[0])
        self.assertNotEqual(other[1], first[1])

    def test_the_worker_count_does_not_change_the_losses(self):
        self.write_quadrants("data", 20)
        flags = ["--epochs", 2, "--set", "data.augment=[random_resized_crop, flip]"]
        one, four = (column(self.train(*flags, data="data", devices=count), "loss") for count in (1, 4))
        self.assert_close(four, one, 1e-4)

    def test_each_epoch_takes_every_sample_once_in_a_new_order(self):
        self.write_quadrants("data", 12)
        # With nothing learnt or dropped, a step's loss tells which sample it took.
        flags = ["--epochs", 2, "--batch", 1, "--lr", 0, "--set", "layers.6.p=0"]
        stored = column(self.train(*flags, "--no-shuffle", data="data"), "loss")
        shuffled = column(self.train(*flags, data="data"), "loss")
        self.assertEqual(stored[:12], stored[12:])
        self.assertEqual(len({tuple(order) for order in (stored[:12], shuffled[:12], shuffled[12:])}), 3)
        self.assertCountEqual(shuffled[:12], stored[:12])
        self.assertCountEqual(shuffled[12:], stored[:12])


class WeightsTest(ProgramTest):
    def setUp(self):
        super().setUp()
        self.saved = self.train("--steps", 2, "--seed", 5) / "model.safetensors"
        self.start = weights(self.saved.parent)

    def changed(self, *flags):
        end = weights(self.train("--steps", 2, "--weights", self.saved, *flags, devices=3))
        return {name for name in end if end[name] != self.start[name]}

    def test_weights_come_back_unchanged_under_any_plan(self):
        for strategy in ("data", "model", "random:1"):
            self.assertEqual(self.changed("--lr", 0, "--strategy", strategy), set())

    def test_every_parameter_is_trained(self):
        self.assertEqual(self.changed(), set(self.start))

    def test_frozen_parameters_escape_even_weight_decay(self):
        decay = ["--set", "train.optimizer.weight_decay=0.1"]
        self.assertEqual(self.changed(*decay, "--freeze", "fc*"), {"conv1.weight", "conv1.bias"})
        trained = self.changed(*decay, "--freeze", "conv1", "--freeze", "*.bias")
        self.assertEqual(trained, {"fc1.weight", "fc2.weight"})

    def test_classes_renews_the_last_layer_only_if_its_size_differs(self):
        self.assertEqual(self.changed("--lr", 0, "--classes", 7), {"fc2.weight", "fc2.bias"})
        self.assertEqual(self.changed("--lr", 0, "--classes", 4), set())

    def test_doubles_saved_from_a_wrapped_module_are_read(self):
        write_safetensors(self.saved, {f"module.{name}": t._replace(dtype="F64") for name, t in self.start.items()})
        self.assertEqual(self.changed("--lr", 0), set())


class NanTest(ProgramTest):
    def stopped(self, *flags):
        """The step that the one error names. The steps before it are recorded, and no weights are."""
        result = self.soybean("train", "net.yaml", "--devices", "cpu:3", "--out", "run", *flags, status=1)
        (error,) = (line for line in result.stderr.splitlines() if line.startswith("error:"))
        self.assertRegex(error, r"(NaN|infinite) at step \d+")
        step = int(re.search(r"at step (\d+)", error)[1])
        self.assertEqual(result.stdout, "")
        self.assertEqual(column(self.folder / "run", "step"), list(range(1, step)))
        self.assertFalse((self.folder / "run" / "model.safetensors").exists())
        return step

    def test_a_diverging_run_stops(self):
        self.assertEqual(self.stopped("--data", "synthetic", "--steps", 50, "--lr", 1e30), 2)

    def test_a_diverged_run_points_to_its_last_sound_checkpoint(self):
        def train(*flags, status=0):
            common = ["--data", "synthetic", "--devices", "cpu:1", "--out", "sound", "--resume"]
            return self.soybean("train", "net.yaml", *common, *flags, status=status).stderr

        train("--steps", 3)
        self.assertRegex(train("--steps", 9, "--lr", 1e30, status=1), "sound/checkpoint.safetensors, of step 3")
        log = train("--steps", 9, "--lr", 1e30, "--checkpoint-every", 1, status=1)
        self.assertRegex(log, "sound/checkpoint.previous.safetensors: remove sound/checkpoint.safetensors")
        (self.folder / "sound" / "checkpoint.safetensors").unlink()
        train("--steps", 9)
        self.assertEqual(column(self.folder / "sound", "loss"), column(self.train("--steps", 9, devices=1), "loss"))

    def test_a_nan_in_the_data_stops_the_step_that_takes_it(self):
        images, labels = quadrants(32)
        samples = [[pixel / 255 for pixel in image] for image in images]
        samples[19][27] = math.nan
        write_samples(self.folder / "data", [1, 8, 8], samples, labels)
        self.assertEqual(self.stopped("--data", "data", "--no-shuffle"), 3)

    def test_a_run_that_diverges_in_its_last_step_fails_on_the_held_out_loss(self):
        self.write_quadrants("data", 8, held_out=8)
        flags = ["--data", "data", "--devices", "cpu:2", "--lr", 1e30, "--out", "run"]
        result = self.soybean("train", "net.yaml", *flags, status=1)
        self.assertRegex(result.stderr, r"error: .*(NaN|infinite).* step 1\b")


if __name__ == "__main__":
    unittest.main()
