"""Predicting with, training and exporting ONNX files from PyTorch and Keras."""

import math
import shutil
import unittest

from fixture_support import ONNX, PYTORCH, FixtureTest, beside, changed, data_of, read_json, read_state, state
from support import NET, column, read_safetensors, share_of, write_safetensors

MODELS = sorted(ONNX.glob("*.onnx"))
# Between them, they have every operator and every way to write one.
VARIED = [
    ONNX / f"{name}.onnx"
    for name in (
        "alexnet-dynamo-external",
        "vgg-torchscript",
        "resnet-dynamo",
        "resnet-recipe",
        "squeezenet-recipe",
        "squeezenet-recipe-opset9",
        "mobilenet-dynamo",
        "view-torchscript-dynamic",
        "gated-torchscript",
        "keras_residual-export",
        "keras_grey-tf2onnx",
        "sum_of_three-crafted",
        "lrn-recipe",
        "uneven-dynamo",
        "habits-recipe",
    )
]
RESNET = ONNX / "resnet-recipe.onnx"
RECORDED = ["--batch", 4, "--steps", 2, "--lr", 0.01, "--no-shuffle"]


def expected(model):
    return read_json(beside(model, "expected.json"))


class OnnxTest(FixtureTest):
    def fit(self, model, *flags, devices=1):
        return self.train(*RECORDED, *flags, model=model, data=data_of(model), devices=devices)

    def own_weights(self, model, *flags):
        """As a run stores them. Running statistics move even at a rate of 0."""
        return state(self.fit(model, "--lr", 0, "--steps", 1, *flags))


class OutputTest(OnnxTest):
    def test_every_export_gives_its_framework_s_probabilities(self):
        self.assertLessEqual(set(VARIED), set(MODELS))
        for model in MODELS:
            with self.subTest(model.name):
                # The files fix a batch of 1, or none. Four samples make a batch of 3 and a short one.
                actual = self.probabilities(model, data_of(model), "--devices", "cpu:2", "--batch", 3)
                self.assert_probabilities(actual, expected(model))

    def test_the_loss_is_the_framework_s_with_or_without_a_final_softmax(self):
        for model in (ONNX / "vgg-dynamo.onnx", ONNX / "keras_residual-export.onnx"):
            with self.subTest(model.name):
                labels = read_safetensors(data_of(model))["y"].values
                loss = -sum(math.log(row[label]) for row, label in zip(expected(model), labels, strict=True)) / 4
                report = self.json("eval", model, "--data", data_of(model), "--devices", "cpu:1")
                self.assert_losses([report["loss"], column(self.fit(model), "loss")[0]], [loss, loss])

    def test_the_other_commands_take_an_onnx_file(self):
        self.assertEqual(self.json("show", RESNET)["input"], [3, 20, 17])
        plan = self.json("plan", RESNET, "--devices", 4, "--batch", 6)
        trained = read_state(beside(RESNET, "trained.safetensors"))
        parameters = sum(len(tensor.values) for name, tensor in trained.items() if "running_" not in name)
        self.assertEqual((plan["batch"], plan["parameters"]), (6, parameters))
        report = self.json("verify", RESNET, "--devices", "cpu:3", "--batch", 5, "--strategy", "random:2")
        self.assertEqual((report["passed"], report["bytes_sent"]), (True, report["bytes_per_step"]))
        self.json("bench", RESNET, "--devices", "cpu:2", "--batch", 4, "--steps", 1)


class TrainingTest(OnnxTest):
    def test_three_workers_give_the_result_of_one(self):
        for number, model in enumerate(share_of(VARIED)):
            start, alone = self.own_weights(model), self.fit(model)
            for strategy in ("auto", f"random:{number}"):
                with self.subTest(model.name, strategy=strategy):
                    self.assert_same_run(self.fit(model, "--strategy", strategy, devices=3), alone, start)

    def test_the_recipe_s_export_takes_pytorch_s_steps_under_pytorch_s_names(self):
        # bn1's momentum is 0.3 in PyTorch and 0.7 in the file.
        for name in ("resnet-recipe", "resnet-recipe-opset9", "lrn-recipe", "habits-recipe"):
            with self.subTest(name):
                model = ONNX / f"{name}.onnx"
                theirs = read_state(beside(model, "trained.safetensors"))
                run = self.fit(model, devices=3)
                self.assert_losses(column(run, "loss"), read_json(beside(model, "losses.json")))
                self.assert_same_updates(state(run), theirs, self.own_weights(model))

    def test_weights_biases_and_scales_train_and_constants_do_not(self):
        # The others are shapes, axes, clip bounds, pads, a pad's value, dropout's ratio and Rescaling's two numbers.
        counts = {"mobilenet-dynamo": 16, "gated-dynamo": 10, "squeezenet-recipe": 16, "keras_residual-tf2onnx": 14}
        for name, count in {**counts, "keras_grey-export": 8}.items():
            with self.subTest(name):
                model = ONNX / f"{name}.onnx"
                start, end = self.own_weights(model), state(self.fit(model))
                self.assertEqual(len(end), count, sorted(end))
                self.assertEqual(changed(start, end), set(end))

    def test_constants_are_neither_trained_nor_saved(self):
        model = ONNX / "constants-crafted.onnx"
        run = self.fit(model, devices=3)
        self.assertEqual(set(state(run)), {"fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"})
        resumed = self.fit(model, "--weights", run / "model.safetensors", "--steps", 1)
        self.assert_losses(column(resumed, "loss"), column(self.fit(model, "--steps", 3), "loss")[2:])

    def test_running_statistics_escape_the_optimizer(self):
        decayed = state(self.fit(RESNET, "--steps", 1, "--set", "train.optimizer.weight_decay=10"))
        self.assertEqual(changed(self.own_weights(RESNET), decayed), {n for n in decayed if "running_" not in n})

    def test_a_matmul_s_weight_is_stored_with_its_outputs_first(self):
        tensors = self.own_weights(ONNX / "keras_residual-export.onnx")
        self.assertEqual(tensors["net/fc1/Cast/ReadVariableOp:0"].shape, [8, 60])

    def test_a_bias_aliased_through_identity_is_not_tied(self):
        model = ONNX / "alias-crafted.onnx"
        start, end = self.own_weights(model), state(self.fit(model))
        self.assertEqual(start["fc1.bias"], start["fc2.bias"])
        self.assertNotEqual(end["fc1.bias"], end["fc2.bias"])
        self.assertEqual(changed(start, end), {"fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"})

    def test_dropout_acts_in_training(self):
        for model in (ONNX / "squeezenet-recipe.onnx", ONNX / "squeezenet-recipe-opset9.onnx"):
            with self.subTest(model.name):
                first, second = column(self.fit(model, "--lr", 0), "loss")
                self.assertNotAlmostEqual(first, second, delta=1e-4)

    def test_weights_replace_the_file_s_own(self):
        model = ONNX / "vgg-dynamo.onnx"
        tensors = self.own_weights(model)
        for name in ("classifier.3.weight", "classifier.3.bias"):
            tensors[name] = tensors[name]._replace(values=[0] * len(tensors[name].values))
        write_safetensors(self.folder / "zeros", tensors)
        self.assert_probabilities(self.probabilities(model, data_of(model), "--weights", "zeros"), [[0.2] * 5] * 4)

    def test_classes_renews_the_last_layer_alone(self):
        # This SqueezeNet ends in a convolution, then a Reshape to the old count of classes.
        for name, last in (("resnet-dynamo", "fc"), ("squeezenet-dynamo", "classifier.1")):
            with self.subTest(name):
                model = ONNX / f"{name}.onnx"
                start, resized = self.own_weights(model), self.own_weights(model, "--classes", 7)
                self.assertEqual(changed(start, resized), {f"{last}.weight", f"{last}.bias"})
                self.assertEqual(resized[f"{last}.bias"].shape, [7])
                self.assertEqual(self.own_weights(model, "--classes", 5), start)

    def test_freeze_takes_the_file_s_names(self):
        flags = ["--freeze", "layer1.*"]
        start, end = self.own_weights(RESNET, *flags), state(self.fit(RESNET, *flags, devices=3))
        self.assertEqual(changed(start, end), {name for name in end if not name.startswith("layer1.")})


class WarningTest(OnnxTest):
    def warnings(self, name):
        flags = ["--data", "synthetic", "--devices", "cpu:1", "--batch", 2, "--steps", 1, "--out", name]
        log = self.soybean("train", ONNX / f"{name}.onnx", *flags).stderr
        return [line for line in log.splitlines() if line.startswith("warning:")]

    def test_folded_batch_norm_gets_the_recipe(self):
        for name in (
            "resnet-dynamo",
            "resnet-torchscript",
            "mobilenet-dynamo",
            "mobilenet-torchscript",
            "training-mode/mobilenet",
        ):
            with self.subTest(name):
                (warning,) = self.warnings(name)
                self.assertIn("TrainingMode.TRAINING", warning)

    def test_the_recipe_s_exports_get_none(self):
        for name in (
            "resnet-recipe",
            "resnet-recipe-opset9",
            "squeezenet-recipe",
            "squeezenet-recipe-opset9",
            "habits-recipe",
        ):
            with self.subTest(name):
                self.assertEqual(self.warnings(name), [])

    def test_parameters_that_will_not_train_are_named(self):
        (warning,) = self.warnings("tempered-recipe")
        self.assertRegex(warning, "neither trained nor saved.*: conv.weight, mask, temperature$")


class SettingsTest(OnnxTest):
    def test_a_yaml_file_names_the_model_from_its_own_folder(self):
        (self.folder / "project" / "exports").mkdir(parents=True)
        shutil.copy(RESNET, self.folder / "project" / "exports" / "net.onnx")
        self.write(
            "project/tune.yaml",
            "onnx: exports/net.onnx\ntrain: {batch: 4, epochs: 2, optimizer: {type: sgd, lr: 0.01}}\n",
        )
        run = self.train("--no-shuffle", model="project/tune.yaml", data=data_of(RESNET))
        again = self.train("--no-shuffle", model=run / "config.yaml", data=data_of(RESNET))
        for folder in (run, again):
            self.assert_losses(column(folder, "loss"), read_json(beside(RESNET, "losses.json")))

    def test_a_run_s_config_repeats_a_run_that_flags_set_up(self):
        shutil.copy(RESNET, self.folder / "net.onnx")
        run = self.train(*RECORDED, model="net.onnx", data=data_of(RESNET))
        again = self.train("--steps", 2, "--no-shuffle", model=run / "config.yaml", data=data_of(RESNET))
        self.assertEqual(state(again), state(run))


class ExportTest(OnnxTest):
    def assert_exports(self, model, data, *flags):
        self.runs += 1
        out = f"export{self.runs}.onnx"
        self.soybean("export", model, "--onnx", out, *flags)
        self.assert_probabilities(self.probabilities(out, data, "--batch", 3), self.probabilities(model, data, *flags))

    def test_a_trained_onnx_model_reads_back(self):
        for model in share_of(VARIED):
            with self.subTest(model.name):
                self.assert_exports(model, data_of(model), "--weights", self.fit(model) / "model.safetensors")

    def test_constants_stay_constant(self):
        model = ONNX / "constants-crafted.onnx"
        self.soybean("export", model, "--onnx", "again.onnx")
        run = self.train(*RECORDED, model="again.onnx", data=data_of(model), devices=1)
        self.assertEqual(state(run), state(self.fit(model)))

    def test_the_weights_default_to_the_file_s_own(self):
        self.assert_exports(RESNET, data_of(RESNET))

    def test_preprocessing_and_pools_that_round_up_read_back(self):
        self.write_quadrants("digits", 5)
        for kind in ("max_pool", "avg_pool"):
            for window in ("kernel: 3, stride: 2, padding: 1", "kernel: 2, stride: 3, padding: 1", "kernel: [3, 5]"):
                with self.subTest(kind, window=window):
                    pool = NET.replace("max_pool, kernel: 2", f"{kind}, {window}, ceil: true")
                    self.write("pool.yaml", pool + "data: {mean: 0.4, std: 0.2}\n")
                    run = self.train(model="pool.yaml", data="digits", devices=1)
                    self.assert_exports("pool.yaml", "digits", "--weights", run / "model.safetensors")

    def test_a_bias_joins_only_a_convolution_that_nothing_else_reads(self):
        self.write_quadrants("digits", 5)
        layers = (
            "{name: c, type: conv, out: 2, kernel: 1, bias: false}, {type: affine, scale: 1}, {name: b, type: bias}, "
            "{type: multiply, from: [c, b]}, {type: flatten}, {type: linear, out: 4}"
        )
        self.write("gate.yaml", f"{{input: [1, 8, 8], layers: [{layers}]}}")
        run = self.train("--steps", 4, "--epochs", 4, "--lr", 0.1, model="gate.yaml", data="digits", devices=1)
        self.assert_exports("gate.yaml", "digits", "--weights", run / "model.safetensors")

    def test_a_yaml_model_reads_back(self):
        for folder in (PYTORCH / "residual", PYTORCH / "alexnet_momentum"):
            with self.subTest(folder.name):
                flags = ["--weights", folder / "final.safetensors"]
                self.assert_exports(folder / "model.yaml", folder / "data.safetensors", *flags)


if __name__ == "__main__":
    unittest.main()
