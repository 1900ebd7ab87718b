"""The check on the direction of includes finds each kind of fault, and none in the project."""

import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def check(root):
    script = ROOT / "scripts/lib/check_includes.py"
    return subprocess.run([sys.executable, script, root], capture_output=True, text=True, check=False)


class Includes(unittest.TestCase):
    def test_the_project_keeps_to_its_order(self):
        result = check(ROOT)
        self.assertEqual((result.returncode, result.stderr), (0, ""))

    def test_no_two_headers_define_one_type(self):
        """The linker would take one's inline members for both, which shows only in some builds."""
        homes = {}
        for folder in ("engine", "ops", "tiling", "data", "models", "train", "soybean", "apps"):
            for header in (ROOT / folder).rglob("*.h"):
                for name in re.findall(
                    r"^(?:struct|class|enum class) (\w+) [^;\n]*\{", header.read_text(), re.MULTILINE
                ):
                    self.assertEqual(homes.setdefault(name, header), header, name)
        self.assertIn("Session", homes)

    def test_an_include_upwards_or_sideways_is_named(self):
        for file, included in [
            ("engine/core/a.h", "ops/b.h"),
            ("data/a.cpp", "tiling/plan/b.h"),
            ("engine/graph/a.cpp", "engine/device/b.h"),
            ("tiling/lower/a.h", "tiling/search/b.h"),
        ]:
            with self.subTest(file), tempfile.TemporaryDirectory() as root:
                (Path(root) / file).parent.mkdir(parents=True)
                (Path(root) / file).write_text(f'#include "{included}"\n')
                result = check(root)
                self.assertEqual(result.returncode, 1)
                self.assertRegex(result.stderr, f"{file}: .* may not include {included}")


if __name__ == "__main__":
    unittest.main()
