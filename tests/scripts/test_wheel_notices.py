"""A wheel gets the notices of what it holds, and is refused if it cannot."""

import email
import json
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "scripts/lib"))

import wheel_notices  # noqa: E402


class Notices(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory())).resolve()
        self.info = self.write("wheel/a.dist-info/METADATA", "Name: a\nLicense-Expression: MIT\n\nOne\n\nTwo\n").parent
        self.licenses = self.write("wheel/a.dist-info/licenses/LICENSE", "ours").parent

    def write(self, name, text=""):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def from_conda(self, name, notice):
        cache = self.write("cache/package/info/licenses/COPYING", notice).parents[2]
        self.write("env/conda-meta/package.json", json.dumps({"files": [name], "extracted_package_dir": str(cache)}))
        return self.write(f"env/{name}")

    def bundle(self, original):
        self.write("wheel/a.libs/" + original.name.replace(".so", "-0123abcd.so"))
        wheel_notices.add_bundled(self.folder / "wheel", {original.name: original})

    def compile(self, generator, *headers):
        self.write("source/a.c", "".join(f'#include "{header}"\n' for header in headers) + "int a;\n")
        self.write("source/CMakeLists.txt", "cmake_minimum_required(VERSION 3.25)\nproject(a C)\nadd_library(a a.c)\n")
        build = self.folder / "build"
        for arguments in (["-S", self.folder / "source", "-B", build, "-G", generator], ["--build", build]):
            subprocess.run(["cmake", *arguments], check=True, capture_output=True)
        wheel_notices.add_compiled(self.licenses, [build])

    def test_a_bundled_library_brings_its_notice_and_its_licence(self):
        self.bundle(self.from_conda("lib/libzstd.so.1.5", "theirs"))
        wheel_notices.write_metadata(self.info)
        metadata = email.message_from_string((self.info / "METADATA").read_text())
        self.assertEqual(metadata.get_all("License-Expression"), ["BSD-3-Clause AND MIT"])
        self.assertEqual(metadata.get_all("License-File"), ["LICENSE", "zstd/COPYING"])
        self.assertEqual(metadata.get_payload(), "One\n\nTwo\n")
        self.assertEqual((self.licenses / "zstd/COPYING").read_text(), "theirs")

    def test_a_library_under_the_gpl_is_refused_though_it_has_a_notice(self):
        with self.assertRaisesRegex(wheel_notices.NoticeError, "libjbig.so.0, which is under GPL-2.0"):
            self.bundle(self.from_conda("lib/libjbig.so.0", "theirs"))

    def test_an_unknown_library_is_refused(self):
        with self.assertRaisesRegex(wheel_notices.NoticeError, "libzebra.so.1, whose licence is unknown"):
            self.bundle(self.from_conda("lib/libzebra.so.1", "theirs"))

    def test_an_openssl_from_before_the_apache_licence_is_refused(self):
        with self.assertRaisesRegex(wheel_notices.NoticeError, "whose licence is unknown"):
            self.bundle(self.from_conda("lib/libcrypto.so.1.1", "theirs"))

    def test_a_library_with_no_notice_is_refused(self):
        with self.assertRaisesRegex(wheel_notices.NoticeError, "No notice was found for .*/libzstd.so.1"):
            self.bundle(self.write("lib/libzstd.so.1"))

    def test_only_the_headers_that_were_read_bring_notices(self):
        self.write("site packages/nanobind-3.0.dist-info/licenses/LICENSE", "theirs")
        self.write("site packages/nanobind/include/fmt/format.h")
        self.compile(
            "Ninja",
            self.write("site packages/nanobind/include/nanobind/nanobind.h"),
            self.write("site packages/nanobind/ext/tsl/robin_map.h", "/* A notice. */\n/* A comment. */\n"),
        )
        files = [path for path in self.licenses.rglob("*") if path.is_file()]
        self.assertEqual(
            {str(path.relative_to(self.licenses)): path.read_text() for path in files},
            {"LICENSE": "ours", "nanobind/LICENSE": "theirs", "robin-map/NOTICE": "/* A notice. */"},
        )

    def test_a_header_with_no_notice_is_marked_and_its_wheel_is_not_made_portable(self):
        self.compile("Ninja", self.write("include/fmt/format.h"))
        self.assertIn("Do not pass this wheel on", (self.licenses / "fmt/NOT-FOUND").read_text())
        with self.assertRaisesRegex(wheel_notices.NoticeError, "fmt/format.h"):
            wheel_notices.add_bundled(self.folder / "wheel", {})

    def test_the_headers_that_make_read_are_known(self):
        self.write("build/CMakeCache.txt", "CMAKE_GENERATOR:INTERNAL=Unix Makefiles\n")
        self.write("build/part/a.cpp.o.d", "a.cpp.o: /a.cpp \\\n /with\\ space/b.h\n")
        self.assertIn(Path("/with space/b.h"), wheel_notices.headers_read(self.folder / "build"))

    def test_every_cpp_library_that_the_product_includes_is_listed(self):
        """One that is all headers would otherwise get into the wheel unseen."""
        listed = {project.header.removeprefix("include/").split("/")[0] for project in wheel_notices.PROJECTS}
        # The system's folders, oneDNN's, and one of the CUDA toolkit's.
        listed |= {"sys", "linux", "oneapi", "cooperative_groups"}
        included = {
            name.split("/")[0]
            for folder in ("engine", "ops", "tiling", "data", "models", "train", "apps", "python")
            for source in (ROOT / folder).rglob("*")
            if source.suffix in (".h", ".cpp", ".cu", ".cuh")
            for name in re.findall(r"^#include <(.*/.*|.*\.hpp)>", source.read_text(), re.MULTILINE)
        }
        self.assertIn("Eigen", included)
        self.assertEqual(included - listed, set(), "add it to PROJECTS in scripts/lib/wheel_notices.py")


if __name__ == "__main__":
    unittest.main()
