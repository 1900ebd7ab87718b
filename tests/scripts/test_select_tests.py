"""The table behind `scripts/test --changed`."""

import re
import sys
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "scripts" / "lib"))

from select_tests import PYTHON_ROWS, ROWS, select  # noqa: E402


class SelectionTest(unittest.TestCase):
    def test_a_change_selects_its_own_tests_and_not_all(self):
        names = ["apps/test_onnx.py", "apps/test_mpi.py", "apps/test_data.py", "cpu-tests:ops", "standin-tests:cuda"]
        for paths, expected in (
            (["models/onnx/fold.cpp"], ["apps/test_onnx.py"]),
            (["ops/relu/relu.cpp", "tests/apps/test_data.py"], ["apps/test_data.py", "cpu-tests:ops"]),
            (["engine/comm/nccl_network.cpp"], ["standin-tests:cuda"]),
            (["CMakeLists.txt"], ["cpu-tests:ops"]),
            (["python/soybean/_step.py"], []),
            ([], []),
        ):
            self.assertEqual([name for name in names if re.search(select(paths)[1], name)], expected, paths)

    def test_only_gpu_code_needs_the_release_build_and_python_has_its_own_files(self):
        self.assertEqual(select(["engine/comm/nccl_network.cpp"])[0], "release")
        preset, _, files = select(["ops/relu/relu.cpp", "python/soybean/_live.py", "tests/python/test_ops.py"])
        self.assertEqual((preset, files), ("dev", ["test_live.py", "test_ops.py"]))

    def test_every_script_that_a_row_names_exists(self):
        scripts = [path.name for path in (ROOT / "tests").glob("*/test_*.py")]
        for _, tests in ROWS + PYTHON_ROWS:
            for several, one in re.findall(r"test_(?:\((.*?)\)|(\w+))", tests):
                for name in (several or one).split("|"):
                    self.assertTrue(any(script.startswith(f"test_{name}") for script in scripts), name)


if __name__ == "__main__":
    unittest.main()
