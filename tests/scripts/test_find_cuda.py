"""cmake/cuda.cmake finds PyTorch's libraries from within an isolated build, and says why if it builds no back end."""

import os
import re
import shutil
import subprocess
import tempfile
import unittest
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROJECT = f"""
cmake_minimum_required(VERSION 3.25)
project(a CXX)
include("{ROOT}/cmake/cuda.cmake")
file(WRITE ${{CMAKE_BINARY_DIR}}/reason "${{SOYBEAN_WHY_NO_CUDA}}")
"""
# As pip isolates a build.
HIDE_SITE_PACKAGES = "import site, sys\nsys.path[:] = [p for p in sys.path if p not in site.getsitepackages()]\n"
needs_nvcc = unittest.skipUnless(shutil.which("nvcc"), "there is no nvcc")


class FindCuda(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory())).resolve()
        venv.create(self.folder / "user", symlinks=True)
        self.site = next(self.folder.glob("user/lib/*/site-packages"))
        self.write("CMakeLists.txt", PROJECT)
        self.write("overlay/sitecustomize.py", HIDE_SITE_PACKAGES)

    def write(self, name, text=""):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def install_libraries(self, nccl_version):
        for name in ("cudnn/include/cudnn.h", "cudnn/lib/libcudnn.so.9", "nccl/lib/libnccl.so.2"):
            self.write(self.site / "nvidia" / name)
        self.write(self.site / "nvidia/nccl/include/nccl.h", f"#define NCCL_VERSION_CODE {nccl_version}\n")

    def install_frontend(self, site, minor):
        text = f"#define CUDNN_FRONTEND_MAJOR_VERSION 1\n#define CUDNN_FRONTEND_MINOR_VERSION {minor}\n"
        self.write(site / "include/cudnn_frontend_version.h", text)

    def configure(self, *options, **variables):
        """Returns the cache, and the reason for having no back end."""
        unwanted = ("CUDNN_FRONTEND_PATH", "CUDAARCHS", "CONDA_PREFIX", "CMAKE_PREFIX_PATH")
        environment = {name: value for name, value in os.environ.items() if name not in unwanted}
        environment |= {"PYTHONPATH": str(self.folder / "overlay"), **variables}
        build = self.folder / "build"
        command = ["cmake", "-G", "Ninja", "-S", self.folder, "-B", build, "-DSKBUILD=2", "-DSOYBEAN_CUDA=ON", *options]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        self.assertEqual(result.returncode, 0, result.stderr)
        cache = dict(re.findall(r"^(\w+):\w+=(.*)", (build / "CMakeCache.txt").read_text(), re.MULTILINE))
        return cache, (build / "reason").read_text()

    @needs_nvcc
    def test_under_pip_the_users_libraries_and_the_newer_frontend_are_taken(self):
        self.install_libraries(22809)
        self.install_frontend(self.site, 9)
        self.install_frontend(self.folder / "overlay", 35)
        python = self.folder / "user/bin/python"
        cache, reason = self.configure(f"-DPython3_EXECUTABLE={python}", f"-DCMAKE_PREFIX_PATH={self.site}")
        self.assertEqual(reason, "")
        self.assertEqual(cache["SOYBEAN_cudnn_LIBRARY"], f"{self.site}/nvidia/cudnn/lib/libcudnn.so.9")
        self.assertEqual(cache["SOYBEAN_nccl_LIBRARY"], f"{self.site}/nvidia/nccl/lib/libnccl.so.2")
        self.assertEqual(cache["SOYBEAN_CUDNN_FRONTEND_INCLUDE"], f"{self.folder}/overlay/include")
        supported = subprocess.run(["nvcc", "--list-gpu-code"], capture_output=True, text=True, check=True).stdout
        architectures = cache["CMAKE_CUDA_ARCHITECTURES"].split(";")
        self.assertIn("90", architectures)
        for blackwell in (100, 120):
            self.assertEqual(f"{blackwell}-real" in architectures, f"sm_{blackwell}" in supported.split())

    @needs_nvcc
    def test_under_uv_the_active_environment_is_searched_and_an_old_nccl_is_named(self):
        self.install_libraries(21000)
        venv.create(self.folder / "isolated", symlinks=True)
        python = self.folder / "isolated/bin/python"
        path = f"{python.parent}:{self.folder}/user/bin:{os.environ['PATH']}"
        _, reason = self.configure(f"-DPython3_EXECUTABLE={python}", PATH=path)
        self.assertIn(f"{self.site}/nvidia/nccl/lib/libnccl.so.2 was older than NCCL 2.22", reason)

    def test_a_compiler_that_fails_is_named_with_the_way_to_install_again(self):
        self.write("nvcc", "#!/bin/sh\nexit 1\n")
        (self.folder / "nvcc").chmod(0o700)
        _, reason = self.configure(CUDACXX=str(self.folder / "nvcc"))
        self.assertRegex(reason, f"^{self.folder}/nvcc could not compile .* --no-cache-dir`$")

    def test_pip_and_the_scripts_take_one_version_of_the_frontend(self):
        version = re.findall(r"CUDNN_FRONTEND_VERSION=(.+)", (ROOT / "scripts/lib/cudnn_frontend.sh").read_text())[0]
        self.assertIn(f'"nvidia-cudnn-frontend=={version}"', (ROOT / "scripts/lib/wheel_backend.py").read_text())


if __name__ == "__main__":
    unittest.main()
