"""Model files as people save and type them give the same run, or an error that names the cause."""

import resource
import subprocess
import unittest

from support import NET, PROGRAMS, TIMEOUT_SECONDS, ProgramTest, weights


def edited(*changes):
    text = NET
    for old, new in changes:
        assert old in text, old
        text = text.replace(old, new)
    return text


class SameModelTest(ProgramTest):
    def trained(self, content):
        (self.folder / "net.yaml").write_bytes(content)
        return weights(self.train("--steps", 2, devices=1))

    def assert_same(self, *texts):
        expected = self.trained(NET.encode())
        for text in texts:
            with self.subTest(text):
                self.assertEqual(self.trained(text.encode() if isinstance(text, str) else text), expected)

    def test_encodings(self):
        self.assert_same(NET.replace("\n", "\r\n").encode("utf-16"), f"# café\n{NET}".encode("latin-1"), NET.rstrip())

    def test_numbers(self):
        self.assert_same(
            edited(("0.02", "2e-2"), ("0.9", ".9"), ("0.1", "1E-01"), ("out: 16", "out: 16.0")),
            edited(("0.02", '"2e-2"'), ("out: 16", "out: '16'"), ("[1, 8, 8]", '["1", "8", "8"]')),
        )

    def test_letter_case(self):
        self.assert_same(edited(("relu", "ReLU"), ("linear", "Linear"), ("sgd", "SGD"), ("16", "16, bias: True")))

    def test_comments_and_document_marks(self):
        self.assert_same("# mine\n---\n" + edited(("\n", "  # why: [not, {this\n\n")) + "...\n")

    def test_anchors_and_merges(self):
        self.assert_same(
            edited(
                ("{type: relu}\n  - {type: max_pool", "&relu {type: relu}\n  - {type: max_pool"),
                ("- {type: relu}", "- *relu"),
                ("{name: fc1", "&fc {name: fc1"),
                ("{name: fc2, type: linear", "{<<: *fc, name: fc2"),
            )
        )


class CauseTest(ProgramTest):
    def assert_causes(self, *cases):
        for text, *causes in cases:
            with self.subTest(causes):
                self.write("net.yaml", text)
                self.assert_refused(["show", "net.yaml"], "net.yaml", *causes)

    def test_characters_that_an_editor_does_not_show(self):
        self.assert_causes(
            (edited(("  batch", "\tbatch")), "tabs"),
            (edited(("  batch", "\xa0\xa0batch")), "no-break"),
            (edited(("\n", "\r")), "line ends"),
        )

    def test_slips(self):
        self.assert_causes(
            (edited(("out: 16", "out:16")), ":9:", "space after the colon"),
            (edited(("kernel: 3", "kernel_size: 3")), ":5:", "'kernel'"),
            (edited(("max_pool", "MaxPool2d")), ":7:", "'max_pool'"),
            (edited(("batch: 8", "batch: *size")), ":14:", "anchor"),
            (f"```yaml\n{NET}```\n", "```"),
            (f"{NET}---\n{NET}", "second YAML document"),
        )

    def test_a_duplicate_key_at_any_depth(self):
        self.assert_causes(
            (NET + "train: {batch: 4}\n", ":17:", "'train'", "twice"),
            (edited(("out: 16", "out: 16, out: 16")), ":9:", "'out'", "twice"),
            (edited(("lr: 0.02", 'lr: 0.02, "lr": 0.1')), ":16:", "'lr'", "twice"),
        )

    def test_limits(self):
        aliases = "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]\n" for n in range(1, 12))
        self.assert_causes(
            ("input: [2]\nlayers: [&relu {type: relu}" + ", *relu" * 10000 + "]\n", "10,000"),
            (f"input: {'[' * 40}{']' * 40}\n", "32 deep"),
            ("input: &self [*self]\n", "32 deep"),
            (f"a0: &a0 {'x' * 1000}\n{aliases}", "aliases"),
        )

    def show_in_a_gibibyte(self):
        return subprocess.run(
            [PROGRAMS / "soybean", "show", "net.yaml"],
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30)),
        )

    def test_a_stray_comma_at_the_start(self):
        # yaml-cpp can read documents from this without end, so the memory is capped.
        if self.show_in_a_gibibyte().returncode != 0:
            self.skipTest("a sanitizer needs more address space")
        self.write("net.yaml", f",{NET}")
        result = self.show_in_a_gibibyte()
        self.assertEqual(result.returncode, 2, result.stderr)
        self.assertIn("net.yaml", result.stderr)


if __name__ == "__main__":
    unittest.main()
