"""Tests how scripts/gpu-check makes a bundle, and how it finds the programs' libraries."""

import os
import shlex
import shutil
import sys
import unittest
from pathlib import Path

from gpu_check_support import MockMachineTest, write, write_wheel


class GpuBundleTest(MockMachineTest):
    def library_path(self) -> list[str]:
        call = next(line for line in self.log.splitlines() if line.startswith("soybean bench"))
        return [str(Path(folder).relative_to(self.home)) for folder in call.split(" | ")[1].split(":")]

    def test_a_build_gets_the_libraries_that_it_was_made_with_unless_the_user_names_others(self) -> None:
        self.check("--only", "bench/alexnet/bf16/eager", cached="libcudnn.so.9")
        self.assertEqual(self.library_path(), ["cuda", "cudnn", "nccl"])
        write(self.home / "mine/libcudnn.so.9")
        self.environment["LD_LIBRARY_PATH"] = str(self.home / "mine")
        self.check("--only", "bench/alexnet/bf16/eager")
        self.assertEqual(self.library_path(), ["mine", "cuda", "nccl"])

    def test_a_bundle_runs_alone_and_finds_its_libraries(self) -> None:
        bundle = self.home / "bundle"
        self.check("--bundle", bundle)
        self.assertRegex(self.log, r"provide_cudnn_frontend\ncmake --preset bundle.*\ncmake --build --preset bundle")
        write(bundle / "lib/libstale.so")
        self.check("--bundle", bundle)
        libraries = sorted(str(path.relative_to(bundle)) for path in bundle.rglob("*.so*"))
        self.assertEqual(libraries, ["lib/libfmt.so.9", "lib/spare/libstdc++.so.6"])

        shutil.rmtree(self.checkout)
        moved = bundle.rename(self.home / "moved")
        self.assertIn("missing or too old: libz.so.9.", self.check(root=moved, status=1, missing="libz.so.9"))
        errors = self.check("--only", "tests/ops", root=moved)
        self.assertIn("cannot find libcublasLt.so.99. Add its folder", errors)
        self.assertNotIn("nvrtc", errors)

        for name in ("cublas", "cublasLt"):
            write(self.home / f"site/nvidia/cublas/lib/lib{name}.so.99")
        for name in ("cuda_nvrtc/lib/libnvrtc.so.99", "cudnn/lib/libcudnn.so.9", "nccl/lib/libnccl.so.2"):
            write(self.home / "site/nvidia" / name)
        machine = {"missing": "libfmt.so.9 libstdc++.so.6", "cached": "libnccl.so.2"}
        self.assertEqual(self.check("--only", "tests,bench/alexnet", root=moved, **machine), "")
        self.assertIn("7 passed", self.table)
        self.assertNotIn("cmake", self.log)
        wheels = [f"site/nvidia/{name}/lib" for name in ("cublas", "cuda_nvrtc", "cudnn")]
        self.assertEqual(self.library_path(), ["moved/lib", *wheels, "moved/lib/spare"])
        self.assertIn("channels_last | \n", self.log)
        self.check("--bundle", moved, root=moved, status=2)

    def test_a_bundle_runs_the_example_and_lora_with_its_own_wheel(self) -> None:
        bundle = self.home / "bundle"
        self.assertIn("cannot build the wheel", self.check("--bundle", bundle, status=1, fail="build-wheel"))
        self.check("--bundle", bundle)
        out = self.checkout / "build/bundle-build/dist"
        self.assertIn(f"build-wheel --preset bundle --python {self.home}/bin/torch --out {out} |", self.log)
        shutil.rmtree(self.checkout)
        self.check("--only", "python,bench/lora", root=bundle)
        self.assertIn("4 passed", self.table)
        self.check("--only", "python", root=bundle, version="311")
        self.assertIn("skipped: the bundle's wheel needs Python 3.12", self.rows["python/fp32"])

    def test_the_wheel_is_built_by_the_first_working_python_that_is_new_enough(self) -> None:
        python3 = self.home / "bin/python3"
        python3.unlink()
        real = shlex.quote(sys.executable)
        write(python3, f'#!/bin/bash\n[[ $* == *cache_tag* ]] && echo cpython-311 || exec {real} "$@"')
        for minor in (12, 13, 14):
            write(self.home / f"bin/python3.{minor}", "#!/bin/bash\nexit 127")
        write(self.home / "bin/pyenv", '#!/bin/bash\necho "$MOCK_HOME/pyenv"')
        self.assertIn("needs Python 3.12 or later", self.check("--bundle", "bundle", status=1, version="311"))
        self.assertNotIn("cmake", self.log)

        in_pyenv = self.home / "pyenv/versions/3.13.0/bin/python3"
        for file, name in ((in_pyenv, in_pyenv), (self.home / "bin/python3.13", "python3.13")):
            write(file, "#!/bin/bash\necho cpython-313")
            self.check("--bundle", "bundle", version="311")
            self.assertIn(f"--python {name} --out", self.log)

    def test_a_bundle_of_a_given_build_takes_its_wheel_if_it_has_one(self) -> None:
        bundle, build = self.home / "bundle", self.checkout / "build"
        write_wheel(build / "dist", "cp311-cp311")
        self.assertIn("has no wheel for Python 3.12", self.check("--bundle", bundle, "--build", build))
        self.check("--only", "python/fp32", root=bundle)
        self.assertEqual(self.rows, {"python/fp32": "skipped: the bundle was made without a wheel"})
        wheel = write_wheel(build / "dist")
        self.check("--bundle", bundle, "--build", build, version="311")
        self.assertNotRegex(self.log, "cmake|build-wheel")
        self.assertEqual([path.name for path in (bundle / "dist").iterdir()], [wheel.name])

    def test_a_bundle_of_60_mib_fails(self) -> None:
        os.truncate(self.home / "system/libfmt.so.9", 60 << 20)
        errors = self.check("--bundle", self.home / "bundle", status=1)
        self.assertIn("under 60; its largest file is libfmt.so.9", errors)


if __name__ == "__main__":
    unittest.main()
