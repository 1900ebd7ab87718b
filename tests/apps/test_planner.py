"""Topologies, predictions, memory limits and pins, and the page, trace and profile that explain a plan."""

import json
import os
import re
import unittest
from collections import Counter
from html.parser import HTMLParser
from unittest import mock

from support import NET, ProgramTest, column

TOPOLOGY = """\
version: 1
name: desk
device: {kind: gpu, flops: 1e9, memory_bandwidth: 1e10, kernel_latency: 1e-6}
links:
  - {name: cable, parts: 3, bandwidth: 1e8, latency: 1e-5}
  - {name: bus, parts: 2, bandwidth: 1e9, latency: 1e-6}
"""
PLAN = ["plan", "net.yaml"]
PLAN_ON_4 = [*PLAN, "--devices", 4]
LAYERS = ["conv1", "1", "2", "3", "fc1", "5", "6", "fc2", "loss"]


class TopologyTest(ProgramTest):
    def test_built_in_ones_have_eight_devices(self):
        seconds = {}
        for name in ("nvlink-8", "pcie-8", "ethernet-2x4"):
            plan = self.json(*PLAN, "--topology", name)
            self.assertEqual(plan["devices"], 8)
            self.assertIn(name, plan["machine"])
            seconds[name] = plan["baselines"]["data"]["predicted_seconds"]
        self.assertLess(seconds["nvlink-8"], seconds["pcie-8"])
        self.assertLess(seconds["pcie-8"], seconds["ethernet-2x4"])

    def test_a_file_gives_the_device_count_unless_the_flag_does(self):
        self.write("desk.yaml", TOPOLOGY)
        plan = self.json(*PLAN, "--topology", "desk.yaml")
        self.assertEqual(plan["devices"], 6)
        self.assertEqual(self.json(*PLAN, "--topology", "desk.yaml", "--strategy", "data")["cuts"], [3, 2])
        self.assertIn("desk", plan["machine"])
        self.assertEqual(self.json(*PLAN, "--topology", "desk.yaml", "--devices", 2)["devices"], 2)

    def test_small_kernels_run_at_the_speed_of_the_cache(self):
        def predicted(bandwidths):
            self.write("desk.yaml", TOPOLOGY.replace("memory_bandwidth: 1e10", bandwidths))
            return self.json(*PLAN, "--topology", "desk.yaml", "--devices", 1)["predicted_seconds"]

        cached = predicted("memory_bandwidth: 1e8, cache_bandwidth: 1e10")
        self.assertAlmostEqual(cached / predicted("memory_bandwidth: 1e10"), 1)
        self.assertLess(cached, predicted("memory_bandwidth: 1e8"))

    def test_a_slower_link_costs_time_and_not_bytes(self):
        self.write("fast.yaml", TOPOLOGY)
        self.write("slow.yaml", TOPOLOGY.replace("bandwidth: 1e8", "bandwidth: 1e6"))
        fast, slow = (self.json(*PLAN, "--strategy", "data", "--topology", f"{name}.yaml") for name in ("fast", "slow"))
        self.assertGreater(slow["predicted_seconds"], fast["predicted_seconds"])
        self.assertEqual(slow["bytes_per_step"], fast["bytes_per_step"])

    def test_a_mistyped_name_gets_a_suggestion(self):
        self.assert_refused([*PLAN, "--topology", "pcie8"], "pcie8", "pcie-8")

    def test_mistakes_are_refused_with_their_line(self):
        for right, wrong, *causes in (
            ("links:", "linsk:", "desk.yaml:4", "linsk", "'links'"),
            ("flops:", "flop:", "desk.yaml:3", "'flops'"),
            ("bandwidth: 1e8", "bandwith: 1e8", "desk.yaml:5", "bandwith", "'bandwidth'"),
            ("kind: gpu", "kind: gpuu", "desk.yaml:3", "gpuu", "'gpu'"),
            ("flops: 1e9", "flops: fast", "desk.yaml:3", "flops", "fast"),
            ("bandwidth: 1e8", "bandwidth: 0", "desk.yaml:5", "bandwidth"),
            ("latency: 1e-5", "latency: -1", "desk.yaml:5", "latency"),
            ("parts: 2", "parts: 0", "desk.yaml:6", "parts"),
            ("parts: 2, ", "", "desk.yaml:6", "parts"),
            ("version: 1", "version: 3", "desk.yaml:1", "version"),
        ):
            with self.subTest(right=right, wrong=wrong):
                self.write("desk.yaml", TOPOLOGY.replace(right, wrong))
                self.assert_refused([*PLAN, "--topology", "desk.yaml"], *causes)

    def test_a_saved_profile_is_planned_for(self):
        profile = self.json("profile", "--devices", "cpu:2", "--save", "here.yaml")
        self.assertGreater(profile["device"]["flops"], 0)
        self.assertEqual([link["parts"] for link in profile["links"]], [2])
        plan = self.json(*PLAN, "--topology", "here.yaml")
        self.assertEqual(plan["devices"], 2)
        self.assertIn(profile["name"], plan["machine"])
        bench = self.json("bench", "net.yaml", "--devices", "cpu:2", "--topology", "here.yaml", "--strategies", "auto")
        self.assertEqual(bench["results"][0]["predicted_seconds"], plan["predicted_seconds"])


class PredictionTest(ProgramTest):
    def test_baselines_are_the_strategies_own_plans(self):
        baselines = self.json(*PLAN_ON_4)["baselines"]
        self.assertEqual(set(baselines), {"data", "model", "owt", "tensor", "fsdp", "pipeline", "single"})
        alone = self.json(*PLAN, "--devices", 1)
        self.assertEqual(baselines.pop("single"), {key: alone[key] for key in baselines["data"]})
        for strategy, baseline in baselines.items():
            plan = self.json(*PLAN_ON_4, "--strategy", strategy)
            self.assertGreater(
                set(baseline), {"bytes_per_step", "peak_memory_bytes", "predicted_seconds", "transfers_per_step"}
            )
            self.assertEqual(baseline, {key: plan[key] for key in baseline})

    def test_auto_is_no_worse_than_a_baseline_on_its_objective(self):
        for objective, key in (("time", "predicted_seconds"), ("bytes", "bytes_per_step")):
            for devices in (2, 3, 8):
                with self.subTest(objective=objective, devices=devices):
                    plan = self.json(*PLAN, "--devices", devices, "--objective", objective)
                    self.assertGreater(plan[key], 0)
                    rivals = set(plan["baselines"]) - {"single"} - ({"pipeline"} if objective == "bytes" else set())
                    self.assertLessEqual(plan[key], min(plan["baselines"][name][key] for name in rivals))


class MemoryLimitTest(ProgramTest):
    def test_units(self):
        for size in ("1000000", "900KiB", "900kB", "1MiB", "1MB", "0.5GiB", "16GB"):
            with self.subTest(size):
                self.soybean(*PLAN_ON_4, "--memory-limit", size)
        self.assert_refused([*PLAN_ON_4, "--memory-limit", "2KiB"], "2.0 KiB")
        self.assert_refused([*PLAN_ON_4, "--memory-limit", "5kB"], "4.9 KiB")
        for size in ("lots", "1x", "MiB", "-1MiB"):
            with self.subTest(size):
                self.assert_refused([*PLAN_ON_4, f"--memory-limit={size}"], "--memory-limit", "512MiB")

    def test_a_limit_that_the_best_plan_meets_changes_nothing(self):
        free = self.json(*PLAN_ON_4)
        self.assertEqual(self.json(*PLAN_ON_4, "--memory-limit", free["peak_memory_bytes"])["layers"], free["layers"])

    def test_a_tighter_limit_gives_a_plan_that_fits(self):
        free = self.json(*PLAN, "--devices", 8)
        limit = min(baseline["peak_memory_bytes"] for baseline in free["baselines"].values())
        self.assertLess(limit, free["peak_memory_bytes"])
        plan = self.json(*PLAN, "--devices", 8, "--memory-limit", limit)
        self.assertLessEqual(plan["peak_memory_bytes"], limit)
        self.assertFalse(plan["optimal"])

    def test_a_refusal_names_the_largest_tensors_and_a_peak_that_can_be_had(self):
        message = self.soybean(*PLAN_ON_4, "--memory-limit", "1KiB", status=2).stderr
        self.assertRegex(message, r"no plan fits 1\.0 KiB.*\(\S+ holds [^,]+, \S+ holds ")
        smallest = float(re.search(r"smallest found needs ([\d.]+) KiB", message)[1])
        limit = round(1024 * (smallest + 0.05))
        self.assertLessEqual(self.json(*PLAN_ON_4, "--memory-limit", limit)["peak_memory_bytes"], limit)

    def test_auto_trains_where_data_parallelism_is_refused(self):
        limit = self.json(*PLAN, "--devices", "cpu:2", "--strategy", "data")["peak_memory_bytes"] - 1024
        self.assert_train_refused(["--strategy", "data", "--memory-limit", limit], "data plan needs", "--strategy auto")
        self.assertEqual(column(self.train("--steps", 2, "--memory-limit", limit), "step"), [1, 2])


class PinTest(ProgramTest):
    def pin(self, split):
        self.write("net.yaml", NET.replace("name: fc1,", f"name: fc1, split: {split},"))

    def test_a_pin_is_kept(self):
        for split, words in (
            ("batch", "batch 4"),
            ("input features", "input features 4"),
            ("output_features", "output features 4"),
            ("[batch, output features]", "batch 2 \N{MULTIPLICATION SIGN} output features 2"),
        ):
            for objective in ("time", "bytes"):
                with self.subTest(split=split, objective=objective):
                    self.pin(split)
                    layers = self.json(*PLAN_ON_4, "--objective", objective)["layers"]
                    self.assertEqual(layers[LAYERS.index("fc1")]["split"], words)

    def test_a_pinned_model_trains_as_it_does_on_one_worker(self):
        self.pin("[batch, input features]")
        one, four = (column(self.train("--steps", 3, devices=devices), "loss") for devices in (1, 4))
        self.assert_close(four, one)

    def test_mistakes_are_refused_with_their_line(self):
        for split, *causes in (
            ("bacth", "bacth", "'batch'"),
            ("height", "cannot be split by 'height'"),
            ("[batch, batch, batch]", "3 entries", "2 cuts"),
            ("{batch: 2}", "split"),
        ):
            with self.subTest(split):
                self.pin(split)
                self.assert_refused(PLAN_ON_4, "net.yaml:9", *causes)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = Counter(), set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


class PageTest(ProgramTest):
    def page(self):
        self.soybean(*PLAN_ON_4, "--html", "plan.html")
        return Page(self.folder / "plan.html")

    def test_it_is_self_contained(self):
        page = self.page()
        self.assertGreater(page.tags["svg"], 0)
        self.assertFalse(page.attributes & {"src", "srcset", "href", "xlink:href", "data"})
        self.assertNotRegex(page.text, r"@import|url\((?!#)")
        for word in ("conv1", "fc1", "fc2", "auto", "data", "owt"):
            self.assertIn(word, page.text)

    def test_names_stay_text(self):
        plain = self.page()
        name = "<script>\"a\"='b'&amp;</script>"
        self.write("net.yaml", re.sub(r"name: (fc1|net)", f"name: {json.dumps(name)}", NET))
        page = self.page()
        self.assertIn(name, page.text)
        self.assertEqual((page.tags, page.attributes), (plain.tags, plain.attributes))

    def test_another_kind_of_file_is_left_alone(self):
        self.assert_refused([*PLAN_ON_4, "--html", "net.yaml"], "net.yaml", "not a page")


class TraceTest(ProgramTest):
    def events(self, name, phase):
        return [event for event in json.loads((self.folder / name).read_text())["traceEvents"] if event["ph"] == phase]

    def test_each_worker_has_a_compute_and_a_transfer_lane(self):
        self.train("--steps", 2, "--strategy", "data", "--trace", "trace.json")
        names = [event for event in self.events("trace.json", "M") if event["name"] == "thread_name"]
        lanes = {(event["pid"], event["tid"]): event["args"]["name"] for event in names}
        self.assertEqual(Counter(lanes.values()), {"compute": 2, "transfer": 2})
        spans = self.events("trace.json", "X")
        self.assertEqual({span["cat"] for span in spans}, {"kernel", "transfer"})
        ends = {}
        for span in sorted(spans, key=lambda span: (span["ts"], span["dur"])):
            lane = span["pid"], span["tid"]
            self.assertTrue(span["name"])
            self.assertGreaterEqual(span["dur"], 0)
            self.assertGreaterEqual(span["ts"] + 1e-3, ends.get(lane, 0), "spans overlap in one lane")
            ends[lane] = span["ts"] + span["dur"]
        self.assertEqual(set(ends), set(lanes))

    def test_bytes_add_up_to_those_sent(self):
        for strategy in ("auto", "data", "model"):
            with self.subTest(strategy):
                run = self.train("--steps", 3, "--strategy", strategy, "--trace", "trace.json", devices=3)
                sent = Counter()
                for span in self.events("trace.json", "X"):
                    sent[span["args"]["step"]] += span["args"]["bytes_sent"]
                self.assertEqual(dict(sent), dict(enumerate(column(run, "bytes_sent"), 1)))

    def test_the_first_twenty_steps_go_into_a_new_run_folder(self):
        self.soybean(
            *("train", "net.yaml", "--data", "synthetic", "--devices", "cpu:2", "--steps", 22),
            *("--out", "new/run", "--trace", "new/run/trace.json"),
        )
        self.assertEqual({span["args"]["step"] for span in self.events("new/run/trace.json", "X")}, set(range(1, 21)))

    def test_the_run_folder_may_be_spelled_another_way(self):
        self.train("--steps", 1, "--trace", "run1/trace.json")  # --out is absolute
        self.assertTrue(self.events("run1/trace.json", "X"))

    def test_another_kind_of_file_is_left_alone(self):
        self.assert_train_refused(["--trace", "net.yaml"], "net.yaml", "not a trace")


class LayerProfileTest(ProgramTest):
    BENCH = ("bench", "net.yaml", "--devices", "cpu:2", "--strategies", "data", "--layers")

    def test_json(self):
        report = self.json(*self.BENCH)
        layers = report["results"][0]["layers"]
        self.assertEqual([layer["name"] for layer in layers], LAYERS)
        self.assertAlmostEqual(sum(layer["share"] for layer in layers), 1)
        self.assertGreater(min(layers[0]["seconds"], layers[0]["flops"]), 0)
        self.assertGreater(sum(layer["transfer_seconds"] for layer in layers), 0)
        self.assertGreater(min(report["device"]["flops"], report["device"]["memory_bandwidth"]), 0)

    def test_a_limit_is_set_by_arithmetic_or_by_memory(self):
        report = self.json(*self.BENCH)
        result, device = report["results"][0], report["device"]
        self.assertAlmostEqual(sum(layer["limit_seconds"] for layer in result["layers"]) / result["limit_seconds"], 1)
        for layer in result["layers"]:
            self.assertGreaterEqual(layer["limit_seconds"] * (1 + 1e-9), layer["flops"] / device["flops"])
        pool = next(layer for layer in result["layers"] if "pool" in layer["op"])
        self.assertGreater(pool["limit_seconds"], 1.01 * pool["flops"] / device["flops"])

    def test_table(self):
        text = self.soybean(*self.BENCH).stdout
        self.assertRegex(text, r"layer +op .*GFLOP/s +of limit +share")
        self.assertRegex(text, r"conv1 +conv .*%")
        self.assertIn("GB/s", text)


class WithoutGpuTest(ProgramTest):
    def setUp(self):
        super().setUp()
        self.enterContext(mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""))

    def test_cuda_is_refused_with_the_way_out(self):
        train = ["train", "net.yaml", "--data", "synthetic", "--steps", 1]
        for command in (train, ["bench", "net.yaml"], ["verify", "net.yaml"], ["profile"]):
            for devices in ("cuda", "cuda:0,1"):
                with self.subTest(command=command[0], devices=devices):
                    self.assert_refused([*command, "--devices", devices], "--devices cuda", "cpu:N")

    def test_an_unknown_precision_is_refused(self):
        self.assert_train_refused(["--precision", "fp16"], "--precision", "fp16", "fp32", "tf32")
        self.assert_refused(["profile", "--precision", "fp16"], "--precision", "fp16", "fp32", "tf32")

    def test_precision_changes_nothing_on_the_cpu(self):
        fp32, tf32 = (column(self.train("--steps", 2, "--precision", name), "loss") for name in ("fp32", "tf32"))
        self.assertEqual(tf32, fp32)


if __name__ == "__main__":
    unittest.main()
