"""Tests how scripts/gpu-check makes a bundle, and how it finds the programs' libraries."""

import os
import shutil
import unittest
from pathlib import Path

from gpu_check_support import MockMachineTest, write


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

    def test_a_bundle_of_60_mib_fails(self) -> None:
        os.truncate(self.home / "system/libfmt.so.9", 60 << 20)
        errors = self.check("--bundle", self.home / "bundle", status=1)
        self.assertIn("under 60; its largest file is libfmt.so.9", errors)


if __name__ == "__main__":
    unittest.main()
