"""The run folders, plans and topology of commit 31f3876 still open, and train to the losses that it gave."""

import json
import shutil
import unittest

from fixture_support import FIXTURES, FixtureTest
from support import column, weights

RELEASE = FIXTURES / "release-31f3876"
RECORDED = json.loads((RELEASE / "recorded.json").read_text(encoding="utf-8"))
LAYERED = ("squeezenet", "keras", "crafted")
# A node's op_type, as protobuf spells it.
RELU, TANH = b"\x22\x04Relu", b"\x22\x04Tanh"


def shapes(run):
    return {name: tensor.shape for name, tensor in weights(run).items()}


class StoredRunsTest(FixtureTest):
    def restore(self, name):
        """A copy of a stored run, with the files that are stored elsewhere among the fixtures."""
        self.runs += 1
        run = shutil.copytree(RELEASE / "runs" / name, self.folder / f"run{self.runs}")
        for copy, original in RECORDED["runs"][name]["copies"].items():
            (run / copy).parent.mkdir(exist_ok=True)
            shutil.copy(FIXTURES / original, run / copy)
        return run

    def resuming(self, case, run, *model, devices=1):
        flags = ["--data", FIXTURES / case["data"], "--steps", len(case["losses"]), "--devices", f"cpu:{devices}"]
        return ["train", *model, *flags, "--out", run, "--resume"]

    def assert_resumes(self, name, run, *model, devices=1):
        case = RECORDED["runs"][name]
        log = self.soybean(*self.resuming(case, run, *model, devices=devices)).stderr
        # A run that began afresh would not have kept the stored steps' times.
        stored = RELEASE / "runs" / name
        self.assertEqual(column(run, "seconds")[: case["stopped_at"]], column(stored, "seconds"), log)
        self.assert_losses(column(run, "loss"), case["losses"])
        self.assertEqual(shapes(run), shapes(stored))

    def test_the_first_command_resumes_with_the_same_losses(self):
        for name, case in RECORDED["runs"].items():
            for devices in (1, 3):
                with self.subTest(name, devices=devices):
                    model = [FIXTURES / case["model"], *case["flags"]]
                    self.assert_resumes(name, self.restore(name), *model, devices=devices)

    def test_the_folder_alone_resumes_with_the_same_losses(self):
        for name in RECORDED["runs"]:
            for devices in (1, 3):
                with self.subTest(name, devices=devices):
                    run = self.restore(name)
                    self.assert_resumes(name, run, run / "config.yaml", devices=devices)

    def test_a_checkpoint_of_onnx_layers_resumes_without_its_config(self):
        for name in LAYERED:
            case, run = RECORDED["runs"][name], self.restore(name)
            (run / "config.yaml").unlink()
            self.assert_resumes(name, run, FIXTURES / case["model"], *case["flags"])

    def test_the_weights_score_the_same(self):
        for name, case in RECORDED["runs"].items():
            run = self.restore(name)
            (run / "checkpoint.safetensors").unlink()
            for devices, model in ((1, [run]), (3, [FIXTURES / case["model"], "--weights", run / "model.safetensors"])):
                with self.subTest(name, devices=devices):
                    scores = self.json("eval", *model, "--data", FIXTURES / case["data"], "--devices", f"cpu:{devices}")
                    self.assert_losses([scores["loss"]], [case["eval_loss"]])

    def test_a_file_with_another_activation_does_not_resume(self):
        for name in LAYERED:
            with self.subTest(name):
                case, run = RECORDED["runs"][name], self.restore(name)
                original = FIXTURES / case["model"]
                other = self.folder / original.name
                other.write_bytes(original.read_bytes().replace(RELU, TANH, 1))
                self.assertNotEqual(other.read_bytes(), original.read_bytes())
                # The stored weights fit it, so only the checkpoint's account of the model tells the two apart.
                data = ["--data", FIXTURES / case["data"], "--devices", "cpu:1"]
                self.soybean("eval", other, "--weights", run / "model.safetensors", *data)
                self.assert_refused(self.resuming(case, run, other, *case["flags"]), "checkpoint.safetensors")


class StoredPlansTest(FixtureTest):
    def assert_trains(self, case, *flags, devices):
        files = {"model": FIXTURES / case["model"], "data": FIXTURES / case["data"]}
        run = self.train("--seed", 5, "--steps", len(case["losses"]), *case["flags"], *flags, devices=devices, **files)
        self.assert_losses(column(run, "loss"), case["losses"])

    def test_a_plan_keeps_the_splits_of_its_products(self):
        for name, case in RECORDED["plans"].items():
            with self.subTest(name):
                plan = ["--plan", RELEASE / "plans" / f"{name}.json"]
                layers = self.json("plan", FIXTURES / case["model"], *case["flags"], *plan)["layers"]
                splits = [[row["name"], row["op"], row["split"]] for row in layers if row["op"] in ("conv", "linear")]
                self.assertEqual(splits, case["splits"])

    def test_a_plan_trains_to_the_same_losses(self):
        for name, case in RECORDED["plans"].items():
            with self.subTest(name):
                self.assert_trains(case, "--plan", RELEASE / "plans" / f"{name}.json", devices=case["devices"])

    def test_the_faster_of_unequal_devices_gets_more_work(self):
        case, topology = RECORDED["topology"], ["--topology", RELEASE / "unequal.yaml"]
        plan = self.json("plan", FIXTURES / case["model"], *topology)
        self.assertEqual(plan["devices_used"], 2)
        [[slower, faster]] = plan["shares"]
        self.assertGreater(faster, slower)
        self.assert_trains(case, *topology, devices=2)


if __name__ == "__main__":
    unittest.main()
