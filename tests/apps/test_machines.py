"""Unequal devices, memory in a topology, pipelines and their saved plans, and weights in shards."""

import json
import struct
import unittest

from fixture_support import FIXTURES
from support import NET_SHAPES, ProgramTest, column, read_safetensors, weights

UNEQUAL = """\
devices:
  - {kind: cpu, flops: 1e7, memory_bandwidth: 1e7}
  - {kind: cpu, flops: 3e7, memory_bandwidth: 3e7}
links: [{name: bus, parts: 2, bandwidth: 1e12}]
"""
SLOW_LINK = UNEQUAL.replace("bandwidth: 1e12", "bandwidth: 1e3, latency: 1")


class TopologyTest(ProgramTest):
    def assert_trains_as_one_worker(self, *flags):
        run = self.train("--steps", 3, *flags)
        self.assert_close(column(run, "loss"), column(self.train("--steps", 3, devices=1), "loss"))
        plan = json.loads((run / "plan.json").read_text())
        self.assertEqual(set(column(run, "bytes_sent")), {plan["bytes_per_step"]})
        again = self.train("--steps", 3, "--plan", run / "plan.json")
        self.assertEqual(weights(again), weights(run))
        return plan

    def test_unequal_devices_get_unequal_shares(self):
        self.write("t.yaml", UNEQUAL)
        plan = self.json("plan", "net.yaml", "--topology", "t.yaml")
        self.assertEqual((plan["devices"], plan["devices_used"], plan["shares"]), (2, 2, [[1, 3]]))
        self.assertLess(plan["predicted_seconds"], plan["baselines"]["single"]["predicted_seconds"])
        self.assertIn("1:3", self.soybean("plan", "net.yaml", "--topology", "t.yaml", "--html", "p.html").stdout)
        self.assertIn("It shares work 1:3.", (self.folder / "p.html").read_text())
        self.assertEqual(self.assert_trains_as_one_worker("--topology", "t.yaml")["version"], 2)

    def test_a_device_behind_a_slow_link_is_left_idle(self):
        self.write("t.yaml", SLOW_LINK)
        plan = self.json("plan", "net.yaml", "--topology", "t.yaml")
        self.assertEqual((plan["devices"], plan["devices_used"], plan["bytes_per_step"]), (2, 1, 0))
        self.assertEqual(self.assert_trains_as_one_worker("--topology", "t.yaml")["seats"], [1])

    def test_an_assumed_topology_uses_every_device_and_warns(self):
        self.assertEqual(self.json("plan", "net.yaml", "--devices", "cpu:2")["devices_used"], 2)
        self.assertIn("One device should be faster", self.soybean("plan", "net.yaml", "--devices", "cpu:2").stdout)
        flags = ("--data", "synthetic", "--steps", 1, "--devices", "cpu:2", "--out", "run")
        self.assertIn("One device should be faster", self.warnings_of("train", "net.yaml", *flags))

    def test_a_pipeline_shows_its_stages_and_micro_batches(self):
        plan = self.json("plan", "net.yaml", "--devices", 2, "--strategy", "pipeline")
        self.assertEqual((plan["stages"], plan["microbatches"]), (2, 8))
        self.assertEqual(sorted({layer["stage"] for layer in plan["layers"]}), [1, 2])
        seconds = {layer["name"]: layer["predicted_seconds"] for layer in plan["layers"]}
        self.assertGreater(min(seconds["conv1"], seconds["fc2"]), 8 * 5e-6)
        self.assertTrue(self.assert_trains_as_one_worker("--strategy", "pipeline")["adds_microbatches"])
        self.train("--steps", 1, "--strategy", "pipeline", "--trace", "trace.json")
        events = json.loads((self.folder / "trace.json").read_text())["traceEvents"]
        self.assertEqual({event["args"]["microbatch"] for event in events if event["ph"] == "X"}, set(range(1, 9)))

    def test_memory_in_a_topology_is_the_default_limit_and_holds_the_workspace_too(self):
        flags = ("plan", "net.yaml", "--batch", 2048, "--topology", "t.yaml")
        self.write("t.yaml", UNEQUAL)
        free = self.json(*flags)
        memory = free["peak_memory_bytes"] + free["workspace_bytes"] - 1
        self.write("t.yaml", UNEQUAL.replace("cpu,", f"cpu, memory: {memory},"))
        held = self.json(*flags)
        self.assertLess(held["peak_memory_bytes"], free["peak_memory_bytes"])
        self.assertLessEqual(held["peak_memory_bytes"] + held["workspace_bytes"], memory)
        self.assertEqual(self.json(*flags, "--memory-limit", "1GiB")["peak_memory_bytes"], free["peak_memory_bytes"])

    def test_memory_that_a_baseline_and_its_workspace_fit_is_enough(self):
        flags = ("plan", "net.yaml", "--batch", 2048, "--topology", "t.yaml")
        self.write("t.yaml", UNEQUAL)
        staged = self.json(*flags, "--strategy", "pipeline")
        memory = staged["peak_memory_bytes"] + staged["workspace_bytes"]
        self.write("t.yaml", UNEQUAL.replace("cpu,", f"cpu, memory: {memory},"))
        held = self.json(*flags)
        self.assertLessEqual(held["peak_memory_bytes"] + held["workspace_bytes"], memory)

    def test_a_plan_under_a_limit_has_room_for_a_short_last_batch(self):
        self.write_quadrants("data", 65)
        free = self.json("plan", "net.yaml", "--batch", 64, "--devices", "cpu:2")["peak_memory_bytes"]
        for percent in (100, 80, 60, 45):
            with self.subTest(percent):
                run = self.train("--batch", 64, "--memory-limit", free * percent // 100, data="data")
                self.assertEqual(column(run, "step"), [1, 2])

    def test_bad_topologies_are_refused(self):
        for old, new, cause in (
            ("parts: 2", "parts: 3", "a list of 3"),
            ("devices:", "device: {flops: 1, memory_bandwidth: 1}\ndevices:", "left out"),
            ("cpu, flops: 3e7", "gpu, flops: 3e7", "cannot mix"),
            ("cpu,", "cpu, memory: lots,", "24GiB"),
        ):
            with self.subTest(cause):
                self.write("t.yaml", UNEQUAL.replace(old, new))
                self.assert_refused(["plan", "net.yaml", "--topology", "t.yaml"], "t.yaml", cause)
        self.write("t.yaml", UNEQUAL)
        self.assert_refused(["plan", "net.yaml", "--topology", "t.yaml", "--devices", 3], "lists 2 devices")

    def test_damaged_plans_are_refused(self):
        self.soybean("plan", "net.yaml", "--devices", 2, "--strategy", "pipeline", "--save", "good.json")
        good = json.loads((self.folder / "good.json").read_text())
        for change, cause in (
            ({"shares": [[1, 0]]}, "shares"),
            ({"state_shares": [[1]]}, "state_shares"),
            ({"seats": [1, 1], "devices": 2}, "seats"),
            ({"microbatches": 9}, "microbatches"),
            ({"layers": [good["layers"][0] | {"split": [2]}, *good["layers"][1:]]}, "side 2"),
        ):
            with self.subTest(cause):
                self.write("bad.json", json.dumps(good | change))
                self.assert_refused(["plan", "net.yaml", "--plan", "bad.json"], cause)


class ExportTest(ProgramTest):
    def test_shards_hold_the_same_weights(self):
        run = self.train("--steps", 1, devices=1)
        self.assertEqual(self.json("export", run, "--safetensors", "out", "--shard-size", "1KiB")["shards"], 3)
        index = json.loads((self.folder / "out/model.safetensors.index.json").read_text())["weight_map"]
        self.assertEqual(index.keys(), NET_SHAPES.keys())
        found = {name: read_safetensors(self.folder / "out" / file)[name] for name, file in index.items()}
        self.assertEqual(found, weights(run))
        self.assert_refused(["export", run, "--safetensors", "out"], "not empty")
        self.assert_refused(["export", run], "--onnx", "--safetensors")

    def test_a_transformer_in_bfloat16_is_a_folder_that_loads(self):
        folder = FIXTURES / "transformers" / "gpt2"
        self.soybean("export", folder, "--safetensors", "out", "--dtype", "bf16")
        content = (self.folder / "out/model.safetensors").read_bytes()
        header = json.loads(content[8 : 8 + struct.unpack_from("<Q", content)[0]])
        self.assertEqual({entry["dtype"] for name, entry in header.items() if name != "__metadata__"}, {"BF16"})
        self.assertEqual(json.loads((self.folder / "out/config.json").read_text())["dtype"], "bfloat16")
        rounded, whole = (
            self.json("eval", model, "--data", folder / "data.safetensors", "--devices", "cpu:1")["loss"]
            for model in ("out", folder)
        )
        self.assertAlmostEqual(rounded, whole, delta=0.01)
        self.assertNotEqual(rounded, whole)


if __name__ == "__main__":
    unittest.main()
