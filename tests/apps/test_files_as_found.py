"""Weights as hubs store them, files of the wrong kind, and values as PyTorch's users type them."""

import json
import unicodedata
import unittest
import zipfile

from support import ProgramTest, Tensor, weights, write_safetensors

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


class WeightsTest(ProgramTest):
    def setUp(self):
        super().setUp()
        self.write_quadrants("data", 8)
        self.tensors = weights(self.train("--steps", 1, "--classes", 5))
        self.loss = self.loss_with("run1/model.safetensors")

    def loss_with(self, path):
        return self.json("eval", "net.yaml", "--weights", path, "--data", "data", "--devices", "cpu:1")["loss"]

    def save(self, rename, **more):
        write_safetensors(self.folder / "w", {rename(name): tensor for name, tensor in self.tensors.items()} | more)
        return "w"

    def test_any_wrapper_s_prefix_is_dropped(self):
        for prefix in ("_orig_mod.", "module._orig_mod.", "model.backbone."):
            self.assertEqual(self.loss_with(self.save(prefix.__add__)), self.loss)
        self.assertEqual(self.loss_with(self.save(lambda name: name.replace("fc1.", "fc1._orig_mod."))), self.loss)
        self.save("model.".__add__, **{"loss.weight": Tensor([1], [1])})
        self.assertIn("loss.weight", self.warnings_of("eval", "net.yaml", "--weights", "w", "--data", "data"))

    def test_two_copies_of_the_model_are_refused(self):
        self.save("model.".__add__, **{f"ema.{name}": tensor for name, tensor in self.tensors.items()})
        self.assert_train_refused(["--weights", "w"], "'ema.', 'model.'")

    def test_shards_load_by_their_index_or_their_folder(self):
        (self.folder / "hub").mkdir()
        shards = {name: f"model-0000{1 + name.endswith('bias')}-of-00002.safetensors" for name in self.tensors}
        for number, shard in enumerate(set(shards.values())):
            write_safetensors(
                self.folder / f"blob{number}", {n: t for n, t in self.tensors.items() if shards[n] == shard}
            )
            (self.folder / "hub" / shard).symlink_to(f"../blob{number}")
        self.write("hub/model.safetensors.index.json", json.dumps({"weight_map": shards}))
        self.assertEqual([self.loss_with("hub"), self.loss_with("hub/model.safetensors.index.json")], [self.loss] * 2)
        self.assert_train_refused(["--weights", f"hub/{shards['fc1.bias']}"], "one shard of 2", "index.json")

    def test_another_library_s_names_get_a_short_hint(self):
        names = {f"resnet.encoder.stages.{i}.convolution.weight": Tensor([1], [0]) for i in range(300)}
        write_safetensors(self.folder / "w", names)
        error = self.soybean("verify", "net.yaml", "--weights", "w", status=2).stderr
        self.assertIn("transformers'", error)
        self.assertLess(len(error), 500)

    def test_names_may_differ_in_their_unicode_form(self):
        self.write("net.yaml", (self.folder / "net.yaml").read_text().replace("fc1", "tête"))
        apart = unicodedata.normalize("NFD", "tête")
        self.assertEqual(self.loss_with(self.save(lambda name: name.replace("fc1", apart))), self.loss)
        self.soybean("show", "net.yaml", "--graph", "--freeze", apart, "--set", f"layers.{apart}.out=3")


class WrongKindTest(ProgramTest):
    def test_each_is_called_what_it_is_wherever_it_is_given(self):
        files = {"a.safetensors": (LFS, "git-lfs"), "a.h5": (b"\x89HDF\r\n\x1a\n" + bytes(99), "HDF5")}
        files["a.bin"] = (b"<!DOCTYPE html><title>Log in</title>", "web page")
        for name, (content, _) in files.items():
            (self.folder / name).write_bytes(content)
        for name, kind in {"a.zip": "zip archive", "a.keras": "Keras"}.items():
            with zipfile.ZipFile(self.folder / name, "w") as archive:
                archive.writestr("config.json", "{}")
            files[name] = (None, kind)
        for name, (_, kind) in files.items():
            with self.subTest(name):
                self.assert_refused(["show", name], name, kind)
                self.assert_train_refused(["--weights", name], name, kind)
                self.assert_train_refused([], name, kind, data=name)

    def test_weights_given_as_the_model(self):
        self.assert_refused(["show", self.train("--steps", 1) / "model.safetensors"], "safetensors", "--weights")


class TypedTest(ProgramTest):
    def test_underscores_in_numbers(self):
        self.assertEqual(self.json("plan", "net.yaml", "--set", "train.batch=1_024")["batch"], 1024)
        self.assert_refused(["show", "net.yaml", "--set", "train.batch=1__0"], "1__0")

    def test_padding_by_name(self):
        def first_output(*settings):
            flags = [word for setting in settings for word in ("--set", f"layers.conv1.{setting}")]
            return self.json("show", "net.yaml", *flags)["layers"][0]["output"]

        self.assertEqual(first_output("padding=same", "kernel=[4, 3]", "dilation=[1, 2]"), [4, 8, 8])
        self.assertEqual(first_output("padding=valid"), [4, 6, 6])
        self.assert_refused(["show", "net.yaml", "--set", "layers.2.padding=same"], "stride")


if __name__ == "__main__":
    unittest.main()
