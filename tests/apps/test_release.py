"""What release 0.1 wrote still opens and means the same, and its flags and JSON keys are still there."""

import shutil
import unittest

import release_surface
from fixture_support import FIXTURES, read_json
from support import ProgramTest, column

RELEASE = FIXTURES / "release-0.1"
RECORDED = read_json(RELEASE / "recorded.json")
MODEL, DATA = RELEASE / "model.yaml", RELEASE / "data.safetensors"


class StoredFilesTest(ProgramTest):
    def test_the_checkpoint_and_config_resume_with_the_same_losses(self):
        for devices in (1, 4):
            with self.subTest(devices):
                run = self.folder / f"on{devices}"
                run.mkdir()
                shutil.copy(RELEASE / "checkpoint.safetensors", run)
                flags = ["--data", DATA, "--devices", f"cpu:{devices}", "--out", run, "--resume"]
                self.soybean("train", RELEASE / "config.yaml", *flags)
                self.assertEqual(column(run, "step"), [5, 6, 7, 8, 9])
                self.assert_close(column(run, "loss"), RECORDED["losses"][4:])

    def test_the_plan_has_the_same_splits_bytes_and_losses(self):
        plan = ["--plan", RELEASE / "plan.json"]
        layers = self.json("plan", MODEL, *plan)["layers"]
        self.assertEqual([[layer["name"], layer["op"], layer["split"]] for layer in layers], RECORDED["splits"])
        run = self.train("--seed", 5, *plan, model=MODEL, data=DATA, devices=6)
        # The norm's two statistics of 4 channels cross 5 links each way as float64, where they were float32.
        wider = 2 * 4 * 5 * 2 * 4
        self.assertEqual(column(run, "bytes_sent")[0], read_json(RELEASE / "plan.json")["bytes_per_step"] + wider)
        self.assert_close(column(run, "loss"), RECORDED["losses"])

    def test_the_topology_is_planned_for(self):
        plan = self.json("plan", MODEL, "--topology", RELEASE / "topology.yaml")
        self.assertEqual(plan["devices"], 2)
        self.assertIn("2 CPU workers", plan["machine"])

    def test_the_weights_and_the_export_score_the_same(self):
        for model in ([MODEL, "--weights", RELEASE / "model.safetensors"], [RELEASE / "export.onnx"]):
            with self.subTest(model[0].name):
                scores = self.json("eval", *model, "--data", DATA, "--devices", "cpu:2")
                for key, value in RECORDED["evaluation"].items():
                    self.assertAlmostEqual(scores[key], value, delta=1e-5)


class SurfaceTest(ProgramTest):
    def assert_keeps(self, found, recorded):
        self.assertEqual(
            {name: sorted(set(words) - set(found[name])) for name, words in recorded.items()},
            {name: [] for name in recorded},
        )

    def test_every_flag_is_there(self):
        self.assert_keeps(release_surface.flags(self), RECORDED["flags"])

    def test_every_json_key_is_there(self):
        self.assert_keeps(release_surface.json_keys(self, RELEASE), RECORDED["keys"])


if __name__ == "__main__":
    unittest.main()
