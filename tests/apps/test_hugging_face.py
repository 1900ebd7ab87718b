"""Hugging Face folders in and out, and the plans of transformers."""

import json
import math
import shutil
import unittest

from fixture_support import FIXTURES, FixtureTest, changed, read_json, state
from support import column, read_safetensors, write_safetensors

FOLDERS = FIXTURES / "transformers"
RECORDED = ["--set", "train={batch: 5, clip_norm: 0.5, optimizer: {type: sgd, lr: 0.2}}", "--no-shuffle"]


class FolderTest(FixtureTest):
    def copy(self, name, **keys):
        """A fixture's folder as `model`, with these keys in its config. Returns its data."""
        shutil.rmtree(self.folder / "model", ignore_errors=True)
        shutil.copytree(FOLDERS / name, self.folder / "model")
        self.write("model/config.json", json.dumps(read_json(FOLDERS / name / "config.json") | keys))
        return FOLDERS / name / "data.safetensors"

    def loss(self, model, data):
        return self.json("eval", model, "--data", data, "--devices", "cpu:1")["loss"]


class RunTest(FolderTest):
    def test_a_run_has_transformers_weights_names_and_config(self):
        for name in ("gpt2", "llama_grouped", "llama_one_head", "vit"):
            with self.subTest(name):
                data = self.copy(name, dtype="bfloat16")
                self.write("model/tokenizer.json", "{}")
                run = self.train(*RECORDED, model="model", data=data, devices=3)
                self.assert_losses(column(run, "loss"), read_json(FOLDERS / name / "losses.json"))
                final = read_safetensors(FOLDERS / name / "final.safetensors")
                self.assert_same_updates(state(run), final, state(FOLDERS / name))
                self.assertLessEqual(
                    {key: str(value) for key, value in read_json(FOLDERS / name / "config.json").items()}.items(),
                    {key: str(value) for key, value in read_json(run / "config.json").items()}.items(),
                )
                self.assertEqual((run / "tokenizer.json").read_text(), "{}")
                shutil.rmtree(self.folder / "model")
                self.assertTrue(math.isfinite(self.loss(run, data)))

    def test_frozen_weights_of_a_16_bit_folder_are_kept_so_with_the_same_run(self):
        data = self.copy("llama_grouped")
        self.soybean("export", "model", "--safetensors", "narrow", "--dtype", "bf16")
        self.soybean("export", "narrow", "--safetensors", "wide")
        frozen = ["--freeze", "*proj*", "--freeze", "*embed*", "--freeze", "lm_head*"]
        plans = [
            self.json("plan", name, *frozen, "--devices", 1, "--batch", 1, "--context", 2)
            for name in ("narrow", "wide")
        ]
        self.assertLess(plans[0]["peak_memory_bytes"], 0.9 * plans[1]["peak_memory_bytes"])
        narrow, wide = (self.train(*RECORDED, *frozen, model=name, data=data, devices=2) for name in ("narrow", "wide"))
        self.assert_losses(column(narrow, "loss"), column(wide, "loss"))
        for name, tensor in state(narrow).items():
            if "proj" in name:
                self.assertEqual(tensor, state(self.folder / "wide")[name])

    def test_the_default_recipe_is_trainer_s(self):
        data = self.copy("gpt2")
        result = self.soybean("train", "model", "--data", data, "--devices", "cpu:1", "--out", "run")
        run = self.folder / "run"
        self.assert_close(column(run, "lr"), [5e-5 * (9 - step) / 9 for step in range(9)], 1e-12)
        self.assertEqual(len(column(run, "grad_norm")), 9)
        self.assertIn("adamw", (run / "config.yaml").read_text())
        self.assertIn("tokens/s", result.stdout)
        self.assertIn("tokens/s", result.stderr)
        self.assertNotIn("warning", result.stderr)

    def test_a_resumed_run_on_other_devices_is_the_same(self):
        data = self.copy("gpt2", attn_pdrop=0.2, resid_pdrop=0.2)
        whole = self.train(*RECORDED, model="model", data=data, devices=1)
        common = ["train", "model", "--data", data, *RECORDED, "--out", "parts", "--resume"]
        self.soybean(*common, "--devices", "cpu:2", "--steps", 2)
        self.assert_refused([*common, "--set", "config.layer_norm_epsilon=0.1"], "layer_norm_epsilon")
        self.soybean(*common, "--devices", "cpu:3", "--strategy", "tensor")
        self.assert_same_run(self.folder / "parts", whole, state(FOLDERS / "gpt2"))

    def test_weights_may_be_sharded_without_the_prefix_and_with_buffers_and_the_tied_head(self):
        data = self.copy("gpt2")
        tensors = {name.removeprefix("transformer."): tensor for name, tensor in state(self.folder / "model").items()}
        tensors |= {"lm_head.weight": tensors["wte.weight"], "h.0.attn.bias": tensors["ln_f.bias"]}
        (self.folder / "model" / "model.safetensors").unlink()
        self.assertIn("start at random", self.warnings_of_training("model", "--data", data, "--steps", 1))
        shards = {name: f"part{number % 2}.safetensors" for number, name in enumerate(tensors)}
        for shard in set(shards.values()):
            write_safetensors(self.folder / "model" / shard, {n: t for n, t in tensors.items() if shards[n] == shard})
        self.write("model/model.safetensors.index.json", json.dumps({"weight_map": shards}))
        self.assertEqual(self.loss("model", data), self.loss(FOLDERS / "gpt2", data))

    def test_a_folder_that_says_tied_and_has_its_own_head_keeps_both_matrices(self):
        for name, table in (("gpt2", "transformer.wte.weight"), ("llama_grouped", "model.embed_tokens.weight")):
            losses = []
            for tied in (False, True):
                data = self.copy(name, tie_word_embeddings=tied)
                tensors = state(FOLDERS / name)
                tensors["lm_head.weight"] = tensors[table]._replace(values=tensors[table].values[::-1])
                write_safetensors(self.folder / "model" / "model.safetensors", tensors)
                losses.append(self.loss("model", data))
            self.assertEqual(losses[1], losses[0])
            self.assertIn("tie_word_embeddings", self.warnings_of_training("model", "--data", data, "--steps", 1))
            self.assertIs(read_json(self.folder / f"run{self.runs}" / "config.json")["tie_word_embeddings"], False)

    def test_another_model_type_points_to_python(self):
        self.copy("llama_grouped", model_type="qwen3")
        self.assert_refused(["show", "model"], "qwen3", "soybean.parallelize")

    def test_a_vit_takes_new_classes_and_says_so_in_its_config(self):
        data = self.copy("vit", id2label=dict(enumerate("abcd🐈")))
        self.assertEqual(self.json("eval", "model", "--data", data)["per_class"][4]["class"], "🐈")
        headless = {name[4:]: tensor for name, tensor in state(FOLDERS / "vit").items() if name.startswith("vit.")}
        write_safetensors(self.folder / "model" / "model.safetensors", headless)
        self.assert_train_refused([], "classifier.weight", "--classes", model="model", data=data)
        run = self.train("--classes", 6, "--lr", 0, "--steps", 1, model="model", data=data)
        self.assertEqual(changed(state(FOLDERS / "vit"), state(run)), {"classifier.weight", "classifier.bias"})
        self.assertEqual(len(read_json(run / "config.json")["id2label"]), 6)

    def test_a_key_that_would_change_the_arithmetic_is_refused_by_name(self):
        for name, key, value in (
            ("gpt2", "add_cross_attention", True),
            ("gpt2", "activation_function", "relu2"),
            ("gpt2", "architectures", ["GPT2ForSequenceClassification"]),
            ("gpt2", "model_type", "mistral"),
            ("llama_grouped", "sliding_window", 4),
            ("llama_grouped", "partial_rotary_factor", 0.5),
            ("llama_grouped", "quantization_config", {"bits": 4}),
            ("llama_grouped", "rope_scaling", {"rope_type": "yarn", "factor": 2}),
            ("llama_grouped", "num_key_value_heads", 2),
            ("vit", "pruned_heads", {"0": [1]}),
        ):
            with self.subTest(key):
                self.copy(name, **{key: value})
                self.assert_refused(["show", "model"], key)
        data = self.copy("gpt2", add_cross_attention=False, note="mine")
        self.assertIn("note", self.warnings_of_training("model", "--data", data, "--steps", 1))
        self.assert_refused(["show", "model", "--set", "config.n_layers=1"], "n_layers", "'n_layer'")
        self.write("model/config.json", '{"model_type": "gpt2",')
        self.assert_refused(["show", "model"], "config.json", "JSON")

    def test_a_folder_s_config_is_not_written_over(self):
        data = self.copy("gpt2")
        (self.folder / "model" / "model.safetensors").unlink()
        before = (self.folder / "model" / "config.json").read_text()
        self.assert_refused(["train", FOLDERS / "gpt2", "--data", data, "--out", "model"], "config.json")
        self.assertEqual((self.folder / "model" / "config.json").read_text(), before)
        self.copy("gpt2")
        for flags in ([], ["--overwrite"], ["--resume"]):
            self.assert_refused(["train", "model", "--data", data, "--out", "model", *flags], "no run's folder")
        self.assertEqual(state(self.folder / "model"), state(FOLDERS / "gpt2"))

    def test_weights_that_cannot_be_read_never_give_way_to_random_ones(self):
        for name in ("model.fp16.safetensors", "pytorch_model-00001-of-00002.bin", "tf_model.h5"):
            data = self.copy("gpt2")
            (self.folder / "model" / "model.safetensors").rename(self.folder / "model" / name)
            self.assert_train_refused([], name, "save_pretrained", model="model", data=data)
        (self.folder / "model" / "pytorch_model.bin").write_bytes(b"\x80\2" + bytes(20))
        self.assert_train_refused([], "pickle", "model/model.safetensors'", model="model", data=data)
        self.write("model/adapter_config.json", "{}")
        self.assert_train_refused([], "merge_and_unload", model="model", data=data)
        self.assert_refused(["show", "some-lab/some-model-1.5B"], "hf download some-lab/some-model-1.5B")
        run = self.train("--steps", 1, model=FOLDERS / "gpt2", data=data)
        for file in run.glob("*.safetensors"):
            file.unlink()
        self.assert_train_refused([], "neither weights nor a checkpoint", model=run, data=data)

    def test_typed_rotary_settings_change_only_themselves(self):
        folder = FOLDERS / "llama_grouped"
        stored = read_json(folder / "config.json")["rope_parameters"]
        for flag, rope in (
            ("rope_theta=3", stored | {"rope_theta": 3}),
            ("rope_parameters.factor=64", stored | {"factor": 64}),
            ("rope_scaling={type: linear, factor: 9}", {"rope_type": "linear", "factor": 9, "rope_theta": 50}),
        ):
            data = self.copy("llama_grouped", rope_parameters=rope)
            run = self.train("--set", f"config.{flag}", "--lr", 0, "--steps", 1, model=folder, data=data)
            (run / "config.yaml").unlink()
            self.assertEqual(self.loss(run, data), self.loss("model", data), flag)
            self.assertNotEqual(self.loss(folder, data), self.loss("model", data), flag)

    def test_a_run_that_replaces_another_has_only_its_own_files(self):
        data = self.copy("gpt2")
        self.write("model/tokenizer.json", "{}")
        self.soybean("train", "model", "--data", data, "--steps", 1, "--out", "run")
        flags = ["--data", self.copy("vit"), "--steps", 1, "--set", "data={mean: 0.25, std: [1, 2]}"]
        self.soybean("train", "model", *flags, "--out", "run", "--overwrite")
        self.assertFalse((self.folder / "run" / "tokenizer.json").exists())
        processor = read_json(self.folder / "run" / "preprocessor_config.json")
        self.assertEqual([processor["image_mean"], processor["image_std"]], [[0.25] * 2, [1, 2]])


class PlanTest(FolderTest):
    def test_the_built_in_models_have_the_originals_parameters(self):
        for name, count in (("gpt2", 124_439_808), ("vit_b_16", 86_567_656)):
            shown = self.json("show", name)
            self.assertEqual([shown["parameters"], sum(layer["parameters"] for layer in shown["layers"])], [count] * 2)

    def test_gpt2_on_two_devices_sends_the_bytes_of_the_arithmetic(self):
        for batch, context, megatron in ((2, 128, 38e6), (4, 1024, 604e6)):
            plan = self.json(
                "plan", "gpt2", "--devices", 2, "--batch", batch, "--context", context, "--objective=bytes"
            )
            data, tensor = (plan["baselines"][name]["bytes_per_step"] for name in ("data", "tensor"))
            self.assert_close([data / 2 / 498e6, tensor / 2 / megatron], [1, 1], 0.2)
            self.assertLessEqual(plan["bytes_per_step"], min(data, tensor))

    def test_a_repeated_block_is_printed_once(self):
        table = self.soybean("plan", "gpt2", "--devices", 2, "--strategy", "tensor").stdout
        self.assertEqual(table.count("c_attn"), 1)
        self.assertRegex(table, r"transformer\.h\.0-11\.attn +attention +heads 2")

    def test_memory_grows_with_the_positions_and_not_their_square(self):
        def peak(context):
            flags = ["--context", context, "--set", "config.n_positions=5120", "--batch", 1, "--devices", 1]
            return self.json("plan", "gpt-small", *flags)["peak_memory_bytes"]

        self.assertAlmostEqual((peak(5120) - peak(512)) / (peak(1024) - peak(512)), 9, delta=0.5)


if __name__ == "__main__":
    unittest.main()
