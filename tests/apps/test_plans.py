"""`plan`, `verify` and `bench`, and plans saved to a file."""

import json
import unittest

from support import NET, NET_PARAMETERS, ProgramTest, column, weights

BYTES = ("--objective", "bytes")


class PlanTest(ProgramTest):
    def test_json(self):
        plan = self.json("plan", "net.yaml", "--devices", "cpu:6", "--batch", 12, *BYTES)
        self.assertEqual((plan["devices"], plan["batch"], plan["parameters"]), (6, 12, NET_PARAMETERS))
        self.assertEqual(len(plan["bytes_per_cut"]), 2)
        self.assertEqual(sum(plan["bytes_per_cut"]), plan["bytes_per_step"])
        self.assertEqual(sum(layer["bytes"] for layer in plan["layers"]), plan["bytes_per_step"])
        names = [layer["name"] for layer in plan["layers"]]
        self.assertEqual(names, ["conv1", "1", "2", "3", "fc1", "5", "6", "fc2", "loss"])
        self.assertGreaterEqual(plan["search_seconds"], 0)
        self.assertIsInstance(plan["optimal"], bool)
        for name in ("data", "model", "owt", "tensor", "fsdp"):
            baseline = plan["baselines"][name]
            self.assertLessEqual(plan["bytes_per_step"], baseline["bytes_per_step"])
            alone = self.json("plan", "net.yaml", "--devices", "cpu:6", "--batch", 12, "--strategy", name, *BYTES)
            for key in ("bytes_per_step", "peak_memory_bytes"):
                self.assertEqual(alone[key], baseline[key])

    def test_data_parallelism_sends_one_all_reduce_of_the_gradients(self):
        for devices in (1, 2, 4, 7):
            plan = self.json("plan", "net.yaml", "--devices", devices, "--strategy", "data")
            self.assertEqual(plan["bytes_per_step"], 2 * (devices - 1) * 4 * NET_PARAMETERS)
            # A device holds the weights and their momentum.
            self.assertGreater(plan["peak_memory_bytes"], 2 * 4 * NET_PARAMETERS)

    def test_frozen_parameters_send_no_gradients(self):
        plan = self.json("plan", "net.yaml", "--devices", 2, "--strategy", "data", "--freeze", "fc*")
        self.assertEqual(plan["bytes_per_step"], 2 * 4 * 40)

    def test_one_cut_is_optimal(self):
        self.assertIs(self.json("plan", "net.yaml", "--devices", 2, *BYTES)["optimal"], True)

    def test_text_names_the_layers_and_the_baselines(self):
        text = self.soybean("plan", "net.yaml", "--devices", 2).stdout
        for word in ("conv1", "fc1", "fc2", "auto", "data", "model", "owt"):
            self.assertRegex(text, rf"(?m)^\s*{word}\s")

    def test_a_model_too_large_to_run_can_be_planned(self):
        plan = self.json("plan", "net.yaml", "--devices", 8, "--set", "layers.fc1.out=1000000000")
        self.assertEqual(plan["parameters"], 40 + 69 * 10**9 + 4)


class SavedPlanTest(ProgramTest):
    def setUp(self):
        super().setUp()
        self.plan = self.json(
            "plan", "net.yaml", "--devices", "cpu:2", "--strategy", "random:5", "--save", "saved.json"
        )

    def test_a_saved_plan_runs_as_its_strategy_does(self):
        direct = self.train("--steps", 2, "--strategy", "random:5")
        for file in ("saved.json", direct / "plan.json"):
            run = self.train("--steps", 2, "--plan", file)
            self.assertEqual(column(run, "bytes_sent"), [self.plan["bytes_per_step"]] * 2)
            self.assertEqual(weights(run), weights(direct))

    def test_plan_and_verify_take_it_too(self):
        flags = ["net.yaml", "--devices", "cpu:2", "--plan", "saved.json"]
        self.assertEqual(self.json("plan", *flags)["layers"], self.plan["layers"])
        self.assertEqual(self.json("verify", *flags)["bytes_sent"], self.plan["bytes_per_step"])

    def test_a_plan_for_another_run_is_refused(self):
        self.write("other.yaml", NET.replace("max_pool", "avg_pool"))
        plan = ["--plan", "saved.json"]
        self.assert_train_refused([*plan, "--devices", "cpu:3"], "saved.json", "2 devices", "--devices")
        self.assert_train_refused([*plan, "--batch", 4], "saved.json", "batch 8", "batch 4")
        self.assert_train_refused([*plan, "--set", "layers.fc1.out=32"], "saved.json", "fc1", "16", "32")
        self.assert_train_refused(plan, "saved.json", "max_pool", "avg_pool", model="other.yaml")
        self.assert_train_refused([*plan, "--strategy", "data"], "--plan", "--strategy")

    def test_a_damaged_plan_is_refused(self):
        text = (self.folder / "saved.json").read_text()
        saved = json.loads(text)
        first, *rest = saved["layers"]
        for cause, content in {
            "bad.json": text[: len(text) // 2],
            "not a saved plan": json.dumps(self.plan),
            "version 99": json.dumps(saved | {"version": 99}),
            "cuts": json.dumps(saved | {"cuts": [0]}),
            "cannot split": json.dumps(saved | {"layers": [first | {"split": ["z"]}, *rest]}),
            "11 ops": json.dumps(saved | {"layers": saved["layers"][:-1]}),
        }.items():
            with self.subTest(cause):
                self.write("bad.json", content)
                self.assert_train_refused(["--plan", "bad.json"], "bad.json", cause)
        self.assert_train_refused(["--plan", "absent.json"], "absent.json")


class VerifyTest(ProgramTest):
    def test_json(self):
        flags = ["net.yaml", "--devices", "cpu:3", "--strategy", "random:2"]
        result = self.json("verify", *flags)
        self.assertIs(result["passed"], True)
        self.assertEqual(result["tolerance"], 2e-4)
        self.assertLessEqual(result["worst_error"], 2e-4)
        self.assertGreater(result["loss"], 0.5)
        self.assertAlmostEqual(result["loss"], result["reference_loss"], delta=1e-4)
        planned = self.json("plan", *flags)["bytes_per_step"]
        self.assertEqual((result["bytes_sent"], result["bytes_per_step"]), (planned, planned))

    def test_text(self):
        self.assertIn("Passed", self.soybean("verify", "net.yaml", "--devices", "cpu:2").stdout)


class BenchTest(ProgramTest):
    def test_json(self):
        flags = ["net.yaml", "--devices", "cpu:2", *BYTES]
        plan = self.json("plan", *flags)
        auto, data, owt = self.json("bench", *flags, "--strategies", "auto,data,owt")["results"]
        for result, name, planned in (
            (auto, "auto", plan),
            (data, "data", plan["baselines"]["data"]),
            (owt, "owt", plan["baselines"]["owt"]),
        ):
            self.assertEqual((result["strategy"], result["bytes_per_step"]), (name, planned["bytes_per_step"]))
            self.assertGreater(result["seconds_per_step"], 0)
            self.assertAlmostEqual(result["speedup"], data["seconds_per_step"] / result["seconds_per_step"])

    def test_there_is_no_speedup_without_data(self):
        (result,) = self.json("bench", "net.yaml", "--devices", "cpu:2", "--strategies", "model")["results"]
        self.assertIsNone(result["speedup"])

    def test_a_misspelt_strategy_is_refused_before_any_is_timed(self):
        self.assert_refused(["bench", "net.yaml", "--devices", "cpu:2", "--strategies", "auto,dta"], "'dta'", "'data'")


if __name__ == "__main__":
    unittest.main()
