"""Cards by name, topologies of several machines, hybrids, and how a plan reads."""

import json
import unittest

from support import ProgramTest, column

THREE = """\
version: 2
network: {bandwidth: 117e6, latency: 100e-6}
machines:
  - {devices: [rtx-3090, rtx-3060]}
  - {devices: [rtx-3090]}
"""
LLAMA = {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}
LLAMA |= {"num_hidden_layers": 20, "vocab_size": 32000}
BIG = ("plan", "llama", "--batch", 12, "--context", 1024, "--precision", "bf16")


class CardsTest(ProgramTest):
    def setUp(self):
        super().setUp()
        self.write("three.yaml", THREE)
        (self.folder / "llama").mkdir()
        self.write("llama/config.json", json.dumps(LLAMA))

    def test_every_card_is_a_topology(self):
        cards = {card["name"]: card for card in self.json("devices", "--cards")["cards"]}
        self.assertGreater(set(cards), {"rtx-3060", "rtx-3090", "rtx-4090", "rtx-5090", "t4", "a100", "h100"})
        self.assertRegex(self.soybean("devices", "--cards").stdout, r"h100 +NVLink 4 +80\.0 GiB")
        for name, card in cards.items():
            devices = self.json("plan", "net.yaml", "--topology", name, "--devices", 2)["per_device"]
            self.assertEqual([(d["name"], d["memory_bytes"]) for d in devices], [(name, card["memory_bytes"])] * 2)

    def test_each_precision_has_its_rate(self):
        device = "{flops: {fp32: 1e9, tf32: 2e9, bf16: 8e9}, memory_bandwidth: 1e20}"
        self.write("t.yaml", f"version: 2\nmachines: [{{devices: [{device}]}}]")
        fp32, tf32, bf16 = (
            self.json("plan", "mlp", "--topology", "t.yaml", "--precision", name)["per_device"][0]["product_seconds"]
            for name in ("fp32", "tf32", "bf16")
        )
        self.assert_close([fp32 / tf32, fp32 / bf16], [2, 8], 1e-2)

    def test_mistakes_are_named(self):
        for old, new, cause in (
            ("rtx-3060", "rtx3060", "did you mean 'rtx-3060'?"),
            ("version: 2", "version: 3", "2, the format"),
            ("network: {bandwidth: 117e6, latency: 100e-6}\n", "", "network"),
            ("{devices: [rtx-3090]}", "{devices: []}", "needs a list of 'devices'"),
            ("rtx-3060", "{kind: cpu, flops: 1, memory_bandwidth: 1}", "cannot mix"),
            ("rtx-3060", "{flops: {fp16: 1}, memory_bandwidth: 1}", "fp16"),
            ("machines:", "links: []\nmachines:", "left out"),
        ):
            with self.subTest(cause):
                self.write("t.yaml", THREE.replace(old, new))
                self.assert_refused(["plan", "net.yaml", "--topology", "t.yaml"], "t.yaml", cause)
        self.assert_refused(["plan", "net.yaml", "--topology", "h10"], "did you mean")
        self.assert_refused(["plan", "net.yaml", "--topology", "t4", "--precision", "bf16"], "t4 has no BF16")
        self.assert_refused(["plan", "net.yaml", "--topology", "three.yaml", "--devices", 4], "lists 3 devices")

    def test_a_plan_for_unlike_machines_reads_on_one_screen(self):
        plan = self.json(*BIG, "--topology", "three.yaml")
        self.assertEqual([device["name"] for device in plan["per_device"]], ["rtx-3090", "rtx-3060", "rtx-3090"])
        for device in plan["per_device"]:
            self.assertLess(device["peak_memory_bytes"], device["memory_bytes"])
            self.assertLessEqual(device["busy_seconds"], plan["predicted_seconds"])
        self.assertAlmostEqual(plan["tokens_per_second"] * plan["predicted_seconds"], 12 * 1024)
        lines = self.soybean(*BIG, "--topology", "three.yaml").stdout.splitlines()
        self.assertLessEqual(len(lines), 60)
        self.assertRegex(lines[1], r"^Predicted: .* tokens a second")
        self.assertGreater(
            len(self.soybean(*BIG, "--topology", "three.yaml", "--layers").stdout.splitlines()), len(lines)
        )

    def test_no_device_is_busy_for_longer_than_a_step(self):
        plan = self.json("plan", "gpt2", "--topology", "nvlink-8", "--devices", 2, "--batch", 2, "--strategy", "fsdp")
        self.assertLessEqual(plan["per_device"][0]["busy_seconds"], plan["predicted_seconds"])

    def test_no_speed_up_involves_a_plan_that_does_not_fit(self):
        text = self.soybean(*BIG, "--topology", "rtx-3060", "--devices", 4).stdout
        rows = {line.split()[0]: line for line in text.splitlines() if "too much" in line}
        self.assertIn("data", rows)
        self.assertEqual([row for row in rows.values() if not row.endswith(("-", " s", " ms"))], [])

    def test_trained_parameters_are_counted_apart(self):
        whole, frozen = (self.json("plan", "net.yaml", *flags) for flags in ((), ("--freeze", "conv1")))
        self.assertEqual(whole["trained_parameters"], whole["parameters"])
        self.assertEqual(frozen["parameters"], whole["parameters"])
        self.assertLess(frozen["trained_parameters"], whole["parameters"])

    def test_tensor_parallelism_sends_what_megatrons_does(self):
        plan = self.json(*BIG, "--topology", "h100", "--devices", 2, "--strategy", "tensor=2")
        sent = sum(layer["bytes"] for layer in plan["layers"] if ".layers.5." in layer["name"])
        # A block gathers its tokens twice and sums them twice, and so does its backward pass. Its norms have weights.
        self.assertEqual(sent, 8 * 12 * 1024 * 2048 * 2 + 2 * 2 * 2048 * 4)


class HybridTest(ProgramTest):
    def test_one_trains_as_one_worker_in_the_micro_batches_that_were_set(self):
        flags = ("--steps", 2, "--set", "train.microbatches=2")
        alone = column(self.train(*flags, devices=1), "loss")
        for strategy, devices in (("data=2,tensor=2,pipeline=2", 8), ("tensor=3, fsdp=2, recompute", 6)):
            run = self.train(*flags, "--strategy", strategy, devices=devices)
            self.assert_close(column(run, "loss"), alone)
            self.assertEqual(json.loads((run / "plan.json").read_text())["microbatches"], 2)

    def test_stages_are_outermost_and_tensors_innermost(self):
        plan = self.json("plan", "mlp", "--devices", 12, "--strategy", "tensor=3,data=2,pipeline=2")
        self.assertEqual(plan["layers"][0]["split"], "stage 1 of 2 \u00d7 batch 2 \u00d7 output features 3")
        self.assertEqual(plan["microbatches"], 1)
        flags = ("--devices", 2, "--strategy", "pipeline", "--set", "train.microbatches=1")
        self.assertEqual(self.json("plan", "mlp", *flags)["microbatches"], 1)

    def test_one_that_cuts_through_machines_pays_for_the_network_also_when_saved(self):
        def seconds(last_link, *flags):
            machines = [{"devices": ["t4"] * 3, "link": {"bandwidth": rate}} for rate in (1e10, last_link)]
            self.write("t.yaml", json.dumps({"network": {"bandwidth": 1e6}, "machines": machines}))
            return self.json("plan", "net.yaml", "--topology", "t.yaml", *flags)["predicted_seconds"]

        hybrid = ("--strategy", "data=3,tensor=2")
        alike = seconds(1e10, *hybrid, "--save", "plan.json")
        self.assert_close([seconds(1.0001e10, *hybrid), seconds(1e10, "--plan", "plan.json")], [alike] * 2, 1e-4)

    def test_bench_takes_several(self):
        flags = ("--devices", "cpu:2", "--steps", 1, "--strategies", "data=1,tensor=2,data=2,recompute,auto")
        names = [result["strategy"] for result in self.json("bench", "net.yaml", *flags)["results"]]
        self.assertEqual(names, ["tensor=2", "data=2,recompute", "auto"])

    def test_mistakes_are_named(self):
        for strategy, cause in (
            ("data=2,tensor=4", "is for 8 devices, and this run has 4"),
            ("data=2,tenser=2", "did you mean 'tensor'?"),
            ("data=2,fsdp=2", "twice"),
            ("data=0", "a number of devices"),
            ("data,tensor", "a number of devices"),
        ):
            with self.subTest(strategy):
                self.assert_refused(["plan", "net.yaml", "--devices", 4, "--strategy", strategy], cause)


if __name__ == "__main__":
    unittest.main()
