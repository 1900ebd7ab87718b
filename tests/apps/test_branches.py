"""Model files with branches and batch norm: against PyTorch, frozen, resumed, refused and planned."""

import unittest

from fixture_support import PYTORCH, FixtureTest, changed, read_json, read_state, state
from support import column

RESIDUAL = PYTORCH / "residual"
OFFSET = PYTORCH / "batch_norm_offset"
GATED = PYTORCH / "gated"


def initial(case):
    return read_state(case / "initial.safetensors")


class RecordedTest(FixtureTest):
    def fit(self, case, *flags, devices=3):
        """Repeats the steps that PyTorch recorded."""
        flags = ["--weights", case / "initial.safetensors", "--steps", 5, "--no-shuffle", *flags]
        return self.train(*flags, model=case / "model.yaml", data=case / "data.safetensors", devices=devices)

    def assert_matches_pytorch(self, run, case):
        self.assert_losses(column(run, "loss"), read_json(case / "losses.json"))
        self.assert_same_updates(state(run), read_state(case / "final.safetensors"), initial(case))


class PyTorchTest(RecordedTest):
    def test_branches_take_pytorch_s_steps_under_any_plan(self):
        plans = ((1, "auto"), (3, "auto"), (3, "data"), (3, "model"), (2, "owt"), (3, "random:1"), (4, "random:2"))
        for case in (RESIDUAL, GATED):
            for devices, strategy in plans:
                with self.subTest(case.name, devices=devices, strategy=strategy):
                    self.assert_matches_pytorch(self.fit(case, "--strategy", strategy, devices=devices), case)

    def test_batch_norm_is_stable_far_from_zero_however_it_is_split(self):
        for split in ("batch", "channels", "height"):
            with self.subTest(split):
                self.assert_matches_pytorch(self.fit(OFFSET, "--set", f"layers.bn.split={split}"), OFFSET)

    def test_the_bytes_sent_are_those_planned(self):
        for strategy in ("auto", "data", "random:3"):
            with self.subTest(strategy):
                report = self.json("verify", RESIDUAL / "model.yaml", "--devices", "cpu:3", "--strategy", strategy)
                self.assertEqual(report["bytes_sent"], report["bytes_per_step"])


class OrderTest(FixtureTest):
    def test_the_images_may_be_joined_to_their_own_transpose(self):
        def losses(first, joined):
            layers = (
                f"{first}{{name: t, type: transpose, order: [2, 0, 1]}}, {{type: concat, from: [t, {joined}]}}, "
                "{type: flatten}, {name: fc, type: linear, out: 3}"
            )
            self.write("net.yaml", f"{{input: [4, 4, 4], layers: [{layers}], train: {{batch: 6}}}}")
            return column(self.train("--steps", 3, model="net.yaml", data="synthetic", devices=2), "loss")

        self.assert_losses(losses("", "input"), losses("{name: same, type: affine, scale: 1}, ", "same"))


class RunningStatisticsTest(RecordedTest):
    def test_evaluation_leaves_them_alone(self):
        self.assert_matches_pytorch(self.fit(RESIDUAL, "--val", RESIDUAL / "data.safetensors"), RESIDUAL)

    def test_a_frozen_batch_norm_runs_on_them(self):
        run = self.fit(OFFSET, "--freeze", "bn", "--batch", 15)
        self.assertEqual(changed(initial(OFFSET), state(run)), {"fc.weight", "fc.bias"})
        flags = ["--weights", OFFSET / "initial.safetensors", "--data", OFFSET / "data.safetensors"]
        self.assert_losses(column(run, "loss")[:1], [self.json("eval", OFFSET / "model.yaml", *flags)["loss"]])

    def test_a_frozen_block_keeps_them_and_passes_gradients_on(self):
        start, flags = initial(RESIDUAL), ["--freeze", "layer1.*"]
        run = self.fit(RESIDUAL, *flags, "--strategy", "random:1")
        self.assertEqual(changed(start, state(run)), {name for name in start if not name.startswith("layer1.")})
        self.assert_same_run(run, self.fit(RESIDUAL, *flags, devices=1), start)

    def test_they_move_if_only_the_scale_and_bias_are_frozen(self):
        run = self.fit(OFFSET, "--freeze", "bn.weight", "--freeze", "bn.bias")
        moved = {"bn.running_mean", "bn.running_var", "fc.weight", "fc.bias"}
        self.assertEqual(changed(initial(OFFSET), state(run)), moved)

    def test_they_survive_a_resume_on_other_devices(self):
        run = self.fit(RESIDUAL, "--steps", 2, devices=4)
        before = column(run, "seconds")
        self.fit(RESIDUAL, "--out", run, "--resume")
        self.assertEqual(column(run, "seconds")[:2], before)
        self.assert_matches_pytorch(run, RESIDUAL)


class RefusalTest(FixtureTest):
    def assert_layers_refused(self, layers, *causes):
        """`layers` start on line 4, after `stem`, whose output is 4x8x8."""
        stem, head = "{name: stem, type: conv, out: 4, kernel: 1}", ["{type: flatten}", "{type: linear, out: 3}"]
        self.write("bad.yaml", "input: [1, 8, 8]\nlayers:\n" + "".join(f"  - {x}\n" for x in (stem, *layers, *head)))
        self.assert_refused(["show", "bad.yaml"], "bad.yaml", *causes)

    def test_from_names_no_layer(self):
        self.assert_layers_refused(["{type: add, from: [stem, stemm]}"], ":4", "stemm")

    def test_from_names_a_later_layer_or_its_own(self):
        self.assert_layers_refused(["{type: add, from: [stem, late]}", "{name: late, type: relu}"], ":4", "late")
        self.assert_layers_refused(["{name: loop, type: add, from: [stem, loop]}"], ":4", "loop")

    def test_a_layer_that_nothing_reads(self):
        self.assert_layers_refused(["{name: stray, type: relu}", "{type: tanh, from: stem}"], "stray")

    def test_shapes_that_differ(self):
        for kind in ("add", "multiply", "concat"):
            with self.subTest(kind):
                join = f"{{name: join, type: {kind}, from: [stem, small]}}"
                self.assert_layers_refused(["{name: small, type: max_pool, kernel: 2}", join], ":5", "join")

    def test_too_many_inputs(self):
        for kind, inputs in (("relu", "[stem, other]"), ("multiply", "[stem, other, stem]")):
            with self.subTest(kind):
                layers = ["{name: other, type: tanh}", f"{{type: {kind}, from: {inputs}}}"]
                self.assert_layers_refused(layers, ":5", "from")

    def test_an_order_that_is_no_permutation(self):
        self.assert_layers_refused(["{type: transpose, order: [0, 1, 1]}"], ":4", "order")


class BuiltInTest(FixtureTest):
    def test_they_have_torchvision_s_sizes(self):
        for name, parameters in {"resnet18": 11_689_512, "resnet50": 25_557_032, "vgg16_bn": 138_365_992}.items():
            with self.subTest(name):
                self.assertEqual(self.json("show", name)["parameters"], parameters)

    def test_resnet50_on_8_devices_is_never_worse_than_data(self):
        for objective, key in (("time", "predicted_seconds"), ("bytes", "bytes_per_step")):
            with self.subTest(objective):
                plan = self.json("plan", "resnet50", "--devices", 8, "--objective", objective)
                self.assertLessEqual(plan[key], plan["baselines"]["data"][key])


if __name__ == "__main__":
    unittest.main()
