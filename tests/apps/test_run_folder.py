"""What `train` writes, and what it will not write over."""

import json
import unittest

from support import NET_SHAPES, ProgramTest, column, metrics, weights

STEP_KEYS = {"step", "epoch", "loss", "lr", "seconds", "data_wait_seconds", "bytes_sent"}
EVALUATION_KEYS = {"step", "val_loss", "val_accuracy", "val_top5", "val_samples"}
TRAIN = ("train", "net.yaml", "--data", "synthetic", "--devices", "cpu:2")


def file_names(run):
    """An event file's name has the time in it."""
    return sorted(path.name.split(".out.tfevents.")[0] for path in run.iterdir())


class RunFolderTest(ProgramTest):
    def test_metrics_have_a_line_per_step_and_per_evaluation(self):
        self.write_quadrants("data", 16, held_out=5)
        lines = metrics(self.train("--epochs", 2, data="data"))
        order = [(line["step"], line.get("epoch")) for line in lines]
        self.assertEqual(order, [(1, 1), (2, 1), (2, None), (3, 2), (4, 2), (4, None)])
        for line in lines:
            if "epoch" in line:
                self.assertLessEqual(STEP_KEYS, set(line))
                self.assertEqual(line["lr"], 0.02)
                self.assertGreater(line["seconds"], 0)
                self.assertGreaterEqual(line["data_wait_seconds"], 0)
            else:
                self.assertLessEqual(EVALUATION_KEYS, set(line))
                self.assertEqual(line["val_samples"], 5)

    def test_weights_are_whole_tensors_with_pytorch_names_and_shapes(self):
        run = self.train("--steps", 1, "--strategy", "model", devices=3)
        self.assertEqual({name: tensor.shape for name, tensor in weights(run).items()}, NET_SHAPES)
        self.assertEqual({tensor.dtype for tensor in weights(run).values()}, {"F32"})
        expected = [
            "checkpoint.safetensors",
            "config.yaml",
            "events",
            "metrics.jsonl",
            "model.safetensors",
            "plan.json",
        ]
        self.assertEqual(file_names(run), expected)

    def test_each_step_sends_the_bytes_of_the_saved_plan(self):
        for strategy in ("auto", "data", "model", "owt", "random:3"):
            with self.subTest(strategy):
                run = self.train("--steps", 2, "--strategy", strategy, "--objective", "bytes", devices=3)
                plan = json.loads((run / "plan.json").read_text())
                self.assertEqual((plan["model"], plan["batch"], plan["devices"]), ("net", 8, 3))
                self.assertGreater(plan["bytes_per_step"], 0)
                self.assertEqual(column(run, "bytes_sent"), [plan["bytes_per_step"]] * 2)

    def test_one_worker_sends_nothing(self):
        self.assertEqual(column(self.train("--steps", 2, devices=1), "bytes_sent"), [0, 0])

    def test_config_holds_every_override_and_repeats_the_run(self):
        self.write_quadrants("data", 12)
        overrides = ["--batch", 5, "--epochs", 2, "--lr", 0.03, "--classes", 6, "--freeze", "conv*"]
        overrides += ["--set", "train.optimizer.momentum=0.5", "--set", "layers.fc1.out=7"]
        first = self.train(*overrides, "--strategy", "data", data="data")
        second = self.train("--strategy", "data", model=first / "config.yaml", data="data")
        self.assertEqual(column(second, "lr"), [0.03] * 6)
        self.assertEqual(weights(second)["fc2.weight"].shape, [6, 7])
        self.assertEqual(weights(second), weights(first))
        self.assertEqual((second / "config.yaml").read_text(), (first / "config.yaml").read_text())

    def test_json_summary_agrees_with_the_metrics(self):
        self.write_quadrants("data", 16, held_out=5)
        summary = self.json("train", "net.yaml", "--data", "data", "--devices", "cpu:2", "--out", "a/b")
        *_, step, evaluation = metrics(self.folder / "a" / "b")
        self.assertEqual((summary["steps"], summary["loss"], summary["out"]), (2, step["loss"], "a/b"))
        for key in EVALUATION_KEYS - {"step"}:
            self.assertEqual(summary[key], evaluation[key])

    def test_without_out_each_run_gets_a_new_folder(self):
        outs = [self.json(*TRAIN, "--steps", steps)["out"] for steps in (1, 2)]
        self.assertEqual(outs, ["runs/net-1", "runs/net-2"])
        self.assertEqual([column(self.folder / out, "step") for out in outs], [[1], [1, 2]])

    def test_a_finished_run_is_replaced_only_with_overwrite(self):
        run = self.train("--steps", 3)
        old = weights(run)
        (run / "notes.txt").write_text("mine")
        files = file_names(run)
        self.assert_refused([*TRAIN, "--steps", 1, "--out", run], str(run), "--overwrite")
        self.soybean(*TRAIN, "--steps", 1, "--out", run, "--overwrite")
        self.assertEqual(column(run, "step"), [1])
        self.assertNotEqual(weights(run), old)
        self.assertEqual(file_names(run), files)

    def test_the_users_own_files_in_out_are_left_alone(self):
        for name in ("config.yaml", "plan.json"):
            run = self.train("--steps", 1)
            (run / "model.safetensors").unlink()
            (run / "checkpoint.safetensors").unlink()
            (run / name).write_text("mine")
            self.assert_refused([*TRAIN, "--steps", 1, "--out", run], name, "left alone")
            self.assertEqual((run / name).read_text(), "mine")

    def test_bad_input_with_overwrite_leaves_the_old_run(self):
        run = self.train("--steps", 1)
        self.assert_train_refused(["--out", run, "--overwrite", "--weights", "absent"], "absent")

    def test_a_run_can_start_from_the_weights_that_it_replaces(self):
        run = self.train("--steps", 2)
        old = weights(run)
        self.soybean(
            *TRAIN, "--steps", 1, "--lr", 0, "--weights", run / "model.safetensors", "--out", run, "--overwrite"
        )
        self.assertEqual(weights(run), old)

    def test_a_failed_overwrite_keeps_the_old_weights(self):
        run = self.train("--steps", 1)
        old = (run / "model.safetensors").read_bytes()
        self.soybean(*TRAIN, "--steps", 9, "--lr", 1e30, "--out", run, "--overwrite", status=1)
        self.assertEqual([path.read_bytes() for path in run.glob("*.safetensors")], [old])

    def test_out_must_be_a_folder(self):
        self.assert_train_refused(["--out", "net.yaml"], "--out", "net.yaml")
        self.assert_train_refused(["--out", "net.yaml/run"], "--out", "net.yaml/run")


if __name__ == "__main__":
    unittest.main()
