"""Tied weights, a limit on the gradients' norm and micro-batches, through the programs."""

import unittest

from fixture_support import ONNX, PYTORCH, FixtureTest, read_json, read_state, state
from mpi_support import MpiTest, devices
from support import Tensor, column, metrics, read_safetensors, weights, write_safetensors

TIED, NORMED = PYTORCH / "tied_clipped", PYTORCH / "accumulated_batch_norm"
MODEL, DATA = TIED / "model.yaml", TIED / "data.safetensors"
NAMES = ["fc2.weight", "fc3.weight", "head.weight"]


class RecordedTest(FixtureTest):
    def flags(self, case, steps=5):
        files = [case / "model.yaml", "--data", case / "data.safetensors", "--weights", case / "initial.safetensors"]
        return ["train", *files, "--no-shuffle", "--steps", steps, "--out", "run"]

    def assert_pytorchs_run(self, case):
        run = self.folder / "run"
        self.assert_losses(column(run, "loss"), read_json(case / "losses.json"))
        self.assert_losses(column(run, "grad_norm"), read_json(case / "grad_norms.json"))
        start, final = (read_state(case / f"{name}.safetensors") for name in ("initial", "final"))
        self.assert_same_updates(state(run), final, start)


class TrainingTest(RecordedTest):
    def test_follows_pytorch_and_sends_the_plans_bytes(self):
        self.soybean(*self.flags(TIED), "--devices", "cpu:3", "--strategy", "random:5")
        self.assert_pytorchs_run(TIED)
        planned = self.json("plan", MODEL, "--plan", "run/plan.json")
        self.assertEqual((planned["batch"], planned["microbatches"]), (7, 3))
        self.assertEqual(column(self.folder / "run", "bytes_sent")[0], planned["bytes_per_step"])

    def test_batch_norm_counts_micro_batches_across_a_resumption(self):
        self.soybean(*self.flags(NORMED, 2), "--devices", "cpu:3")
        self.soybean(*self.flags(NORMED), "--devices", "cpu:2", "--resume")
        self.assert_pytorchs_run(NORMED)
        counter = "bn.num_batches_tracked"
        self.assertEqual(weights(self.folder / "run")[counter], read_safetensors(NORMED / "final.safetensors")[counter])

    def test_a_limit_of_zero_is_none(self):
        runs = [self.train("--steps", 3, "--set", f"train.clip_norm={limit}") for limit in (0, 1e9, 0.01)]
        self.assertNotIn("grad_norm", metrics(runs[0])[0])
        self.assert_close(column(runs[1], "loss"), column(runs[0], "loss"))
        self.assertEqual(column(runs[2], "grad_norm")[0], column(runs[1], "grad_norm")[0])
        self.assertNotAlmostEqual(column(runs[2], "loss")[2], column(runs[0], "loss")[2], 3)

    def test_every_command_takes_the_recipe(self):
        self.assertTrue(self.json("verify", MODEL, "--devices", "cpu:5", "--strategy", "random:1")["passed"])
        timed = self.json("bench", MODEL, "--devices", "cpu:2", "--strategies", "data", "--steps", 1, "--layers")
        flops = {layer["name"]: layer["flops"] for layer in timed["results"][0]["layers"]}
        self.assertAlmostEqual(flops["fc3"], 3 * 2 * 7 * 9 * 9 / 2, delta=100)
        listing = self.soybean("plan", MODEL, "--devices", 2, "--program", 0, "--html", "plan.html").stdout
        self.assertRegex(
            listing, r"(?s)batch 7 in 3 micro-batches.*clip_norm +replicated.*A micro-batch of 3:.*accumulate"
        )
        self.train("--steps", 1, "--trace", "trace.json", model=MODEL)
        events = read_json(self.folder / "trace.json")["traceEvents"]
        self.assertEqual(sum(event["name"] == "loss cross-entropy" for event in events), 2 * 3)

    def test_micro_batches_save_memory(self):
        whole, parts = (
            self.json("plan", "vgg16", "--batch", 256, "--devices", 2, "--set", f"train.microbatches={count}")
            for count in (1, 8)
        )
        self.assertLess(parts["peak_memory_bytes"], whole["peak_memory_bytes"] / 3)

    def test_a_saved_plan_serves_any_limit_but_only_its_own_micro_batches(self):
        self.soybean("plan", "net.yaml", "--devices", "cpu:2", "--save", "plan.json")
        self.train("--steps", 1, "--plan", "plan.json", "--set", "train.clip_norm=1")
        flags = ["--plan", "plan.json", "--set", "train.microbatches=2"]
        self.assert_train_refused(flags, "made for train.microbatches 1, and this run has 2")

    def test_bad_values_are_refused(self):
        self.assert_train_refused(["--set", "train.microbatches=9"], "a batch of 8", "not 9")
        self.assert_train_refused(["--set", "train.microbatches=0"], "'microbatches' must be")
        self.assert_train_refused(["--set", "train.clip_norm=-1"], "'clip_norm' must be")


class RanksTest(RecordedTest, MpiTest):
    def test_two_ranks_follow_pytorch(self):
        self.mpirun(*self.flags(TIED), "--strategy", "random:2", workers=2)
        self.assert_pytorchs_run(TIED)


class TieTest(FixtureTest):
    def test_is_saved_under_all_its_names_and_loads_from_any_one(self):
        run = self.train("--steps", 1, model=MODEL)
        saved = weights(run)
        self.assertEqual([saved[name] for name in NAMES], [saved[NAMES[0]]] * 3)
        expected = self.json("eval", MODEL, "--weights", run / "model.safetensors", "--data", DATA)["loss"]
        for kept in NAMES:
            write_safetensors(
                self.folder / "one", {name: t for name, t in saved.items() if name == kept or name not in NAMES}
            )
            self.assertEqual(self.json("eval", MODEL, "--weights", "one", "--data", DATA)["loss"], expected)

    def test_names_that_differ_or_are_all_missing_are_refused(self):
        saved = read_safetensors(TIED / "initial.safetensors")
        write_safetensors(self.folder / "differs", saved | {"head.weight": Tensor([9, 9], [0.5] * 81)})
        self.assert_train_refused(["--weights", "differs"], "'fc2.weight' and 'head.weight' are tied", model=MODEL)
        write_safetensors(self.folder / "lacks", {name: t for name, t in saved.items() if name not in NAMES})
        self.assert_train_refused(["--weights", "lacks"], "'fc2.weight' or 'fc3.weight' or", model=MODEL)

    def test_a_bad_tie_names_both_layers(self):
        for other, cause in (
            ("fc3", "no earlier layer"),
            ("fc2", "no earlier layer"),
            ("fc1", "[16, 64]"),
            ("5", "no weight"),
        ):
            self.assert_refused(
                ["show", "net.yaml", "--set", f"layers.fc2.tie={other}"], "linear 'fc2'", f"'{other}'", cause
            )

    def test_freezing_either_name_freezes_it(self):
        start = read_safetensors(TIED / "initial.safetensors")
        run = self.train("--steps", 1, "--weights", TIED / "initial.safetensors", "--freeze", "fc3", model=MODEL)
        self.assertEqual(weights(run)["fc2.weight"], start["fc2.weight"])
        self.assertNotEqual(weights(run)["fc2.bias"], start["fc2.bias"])

    def test_is_shown_and_counted_once(self):
        shown = self.json("show", MODEL)
        self.assertEqual(shown["parameters"], (144 + 4 + 4) + (24 * 9 + 9) + (81 + 9 + 9))
        self.assertEqual(shown["layers"][-1]["tie"], "fc3")

    @unittest.skipUnless(devices()["onnx"], "this build has no ONNX")
    def test_stays_tied_through_onnx(self):
        start = ["--weights", TIED / "initial.safetensors"]
        self.soybean("export", MODEL, *start, "--onnx", "tied.onnx")
        recipe = ["--batch", 7, "--lr", 0.3, "--set", "train.clip_norm=0.5", "--steps", 5, "--no-shuffle"]
        run = self.train(*recipe, model="tied.onnx", data=DATA)
        self.assert_losses(column(run, "loss"), read_json(TIED / "losses.json"))

    @unittest.skipUnless(devices()["onnx"], "this build has no ONNX")
    def test_a_module_that_an_export_applies_twice_shares_all_its_tensors(self):
        case = ONNX / "shared"
        flags = ["--weights", case / "initial.safetensors", "--batch", 5, "--lr", 0.2, "--steps", 3]
        run = self.train(
            *flags, "--strategy", "random:3", model=case / "twice.onnx", data=case / "data.safetensors", devices=3
        )
        self.assert_losses(column(run, "loss"), read_json(case / "losses.json"))
        self.assert_same_updates(
            state(run), read_state(case / "final.safetensors"), read_state(case / "initial.safetensors")
        )


class GraphTest(FixtureTest):
    def test_show_prints_the_training_graph(self):
        self.write(
            "tiny.yaml", "{input: [4], layers: [{name: fc, type: linear, out: 3, bias: false}], train: {batch: 2}}"
        )
        self.assertEqual(
            self.soybean("show", "tiny.yaml", "--graph").stdout,
            """\
input samples: float32[2, 4]
input labels: int32[2]
parameter fc.weight: float32[3, 4]
group 0 (fc)
  %2: float32[2, 3] = linear(samples, fc.weight)
group 1 (loss)
  %4: float32[2] = log-sum-exp(%2)
  %5: float32[] = cross-entropy(%2, %4, labels)
  %7: float32[2, 3] = cross-entropy dx(%2, %4, labels, 1)
group 0 (fc)
  %8: float32[3, 4] = linear dw(%7, samples)
parameter fc.weight
  fc.weight = sgd(fc.weight, %8)
result %5
""",
        )


if __name__ == "__main__":
    unittest.main()
