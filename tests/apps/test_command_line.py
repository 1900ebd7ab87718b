"""Help, the two shortcuts, `devices` and mistyped commands."""

import os
import unittest
from unittest import mock

from support import ProgramTest

COMMANDS = ("train", "plan", "verify", "bench", "show", "devices")


class HelpTest(ProgramTest):
    def assert_help(self, program, *command):
        """The help has examples of this command, and lists every flag that they use."""
        result = self.soybean(*command, "--help", program=program)
        self.assertEqual(result.stderr, "")
        usage, examples = result.stdout.split("Examples:\n")
        self.assertTrue(examples.strip())
        for example in examples.strip().splitlines():
            words = example.split()
            self.assertEqual(words[: 1 + len(command)], [program, *command])
            for flag in (word for word in words if word.startswith("--")):
                self.assertIn(flag, usage)
        return usage

    def test_the_program_lists_its_commands(self):
        usage, examples = self.soybean("--help").stdout.split("Examples:\n")
        self.assertIn("soybean train ", examples)
        for command in COMMANDS:
            self.assertRegex(usage, rf"(?m)^ +{command} ")

    def test_every_command_has_examples(self):
        for command in COMMANDS:
            with self.subTest(command):
                self.assert_help("soybean", command)

    def test_the_shortcuts_have_examples(self):
        self.assertNotIn("--depth", self.assert_help("train_alexnet"))
        self.assertIn("--depth", self.assert_help("train_vgg"))

    def test_version(self):
        self.assertRegex(self.soybean("--version").stdout, r"\Asoybean \d+\.\d+\.\d+\n\Z")


class ShortcutTest(ProgramTest):
    def trained(self, program, *flags):
        """The name of the model that is trained, with its layers replaced to keep it small."""
        small = ["--set", "input=[3, 4, 4]", "--set", "layers=[{type: flatten}, {type: linear, out: 2}]"]
        run = ["--data", "synthetic", "--devices", "cpu:2", "--batch", 2, "--steps", 1]
        log = self.soybean(*small, *run, *flags, program=program).stderr
        return log.partition(": 98 parameters")[0].splitlines()[-1]

    def test_each_trains_its_model(self):
        self.assertEqual(self.trained("train_alexnet"), "alexnet")
        self.assertEqual(self.trained("train_vgg"), "vgg16")
        for depth in (11, 13, 19):
            self.assertEqual(self.trained("train_vgg", "--depth", depth), f"vgg{depth}")

    def test_another_depth_is_refused(self):
        self.assert_refused(["--depth", 12, "--data", "synthetic"], "--depth", "12", "19", program="train_vgg")


class DevicesTest(ProgramTest):
    def test_the_cpu_is_described(self):
        cpu = self.json("devices")["cpu"]
        self.assertIn(cpu["cores"], range(1, os.cpu_count() + 1))
        self.assertGreater(cpu["memory_bytes"], 0)
        self.assertRegex(cpu["kernels"], "AVX|SSE4|128-bit|scalar")
        self.assertIn(cpu["kernels"], self.soybean("devices").stdout)


class MistakeTest(ProgramTest):
    def test_commands(self):
        self.assert_refused([], "--help")
        self.assert_refused(["trian", "net.yaml"], "'trian'", "'train'")
        self.assert_refused(["plan"], "MODEL")
        self.assert_refused(["plan", "alexnt"], "'alexnt'", "'alexnet'")
        self.assert_refused(["plan", "net.yaml", "extra"], "'extra'")
        self.assert_refused(["train", "net.yaml", "--devices", "cpu:1"], "--data")
        self.assert_refused(["train", "net.yaml", "--devices", "cpu:1", "--data", "synthetic"], "--steps")

    def test_flags(self):
        for flags, *causes in (
            (["--epoch", 2], "--epoch;", "'--epochs'"),
            (["--batch", 0], "--batch", "'0'"),
            (["--steps", "1.5"], "--steps", "'1.5'"),
            (["--seed", -1], "--seed", "'-1'"),
            (["--lr", "fast"], "--lr", "'fast'"),
            (["--lr", "nan"], "--lr", "'nan'"),
            (["--devices", "cpu:0"], "--devices cpu:0"),
            (["--devices", 2], "cpu:2"),
            (["--strategy", "modle"], "'modle'", "'model'"),
            (["--objective", "byte"], "--objective", "'bytes'"),
            (["--classes", 0], "--classes", "'0'"),
            (["--classes", "auto"], "--classes auto"),
            (["--set", "train.batch"], "--set", "KEY=VALUE"),
            (["--set", "train.optimizer.momentun=0.8"], "--set", "'momentum'"),
            (["--set", "layers.fc3.out=2"], "--set", "'fc3'"),
            (["--freeze", "features.*"], "--freeze", "'features.*'"),
            (["--freeze", "*"], "frozen"),
            (["--out", ""], "--out"),
        ):
            with self.subTest(flags):
                self.assert_train_refused(flags, *causes)

    def test_an_unknown_instruction_set(self):
        with mock.patch.dict(os.environ, SOYBEAN_ISA="avx"):
            self.assert_train_refused([], "SOYBEAN_ISA", "'avx'")

    def test_a_launcher_that_cannot_be_joined(self):
        with mock.patch.dict(os.environ, WORLD_SIZE="2", RANK="1"):
            self.assert_train_refused([], "WORLD_SIZE is 2", "mpirun")
            with mock.patch.dict(os.environ, SOYBEAN_ALONE="1"):
                self.soybean("train", "net.yaml", "--data", "synthetic", "--steps", 1)


if __name__ == "__main__":
    unittest.main()
