"""Finds the shared libraries of the programs that scripts/gpu-check runs: those they link, and those they open."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from gpu_runner import SetupError, say

# Within a build folder. A bundle holds them in the same places, so it is its own build folder.
SOYBEAN = Path("bin/soybean")
GPU_TESTS = Path("tests/cuda/gpu-tests")
PROGRAMS = (SOYBEAN, GPU_TESTS)
# Within a bundle.
MARKER = "BUNDLE.txt"
SPARES = Path("lib/spare")

CACHE_ENTRIES = ("CUDA_cublas_LIBRARY", "SOYBEAN_cudnn_LIBRARY", "SOYBEAN_nccl_LIBRARY")
# Only several GPUs need NCCL, and only the cuDNN engines that compile their kernels need NVRTC.
OPTIONAL = ("libnccl", "libnvrtc")


def is_bundle(folder: Path) -> bool:
    return (folder / MARKER).is_file()


def ldd(program: Path, environment: dict[str, str]) -> str:
    run = subprocess.run(["ldd", program], env=os.environ | environment | {"LC_ALL": "C"}, capture_output=True)
    return os.fsdecode(run.stdout + run.stderr)


def missing_libraries(listing: str) -> set[str]:
    """Those that ldd did not find, or found too old."""
    return set(re.findall(r"([^\s/:]+)(?: => |: version \S+ )not found", listing))


def system_libraries() -> set[str]:
    """The names in the loader's cache."""
    ldconfig = shutil.which("ldconfig") or shutil.which("ldconfig", path="/usr/sbin:/sbin")
    listing = subprocess.run([ldconfig, "-p"], capture_output=True).stdout if ldconfig else b""
    return set(re.findall(r"^\s+(\S+) .*=> ", os.fsdecode(listing), re.MULTILINE))


def built_against(build: Path) -> list[Path]:
    """The files of cuBLAS, cuDNN and NCCL that CMake found. A bundle has none."""
    cache = build / "CMakeCache.txt"
    text = cache.read_text(errors="replace") if cache.is_file() else ""
    return [Path(path) for path in re.findall(rf"^(?:{'|'.join(CACHE_ENTRIES)}):\w+=(/.*)", text, re.MULTILINE)]


def opened_libraries(build: Path) -> list[str]:
    """The names that the programs, or cuDNN for them, give to dlopen. ldd shows none of these."""
    if is_bundle(build):
        return re.findall(r"^lib\S+$", (build / MARKER).read_text(), re.MULTILINE)
    names = ["libcudnn.so.9", "libnccl.so.2"]
    # CMake records libcublas.so, which is a link to the file with CUDA's major version in its name, or a copy of it.
    for cublas in (path for path in built_against(build) if path.name.startswith("libcublas.")):
        for file in (cublas.resolve(), *sorted(cublas.parent.glob("libcublas.so.*"))):
            if major := re.match(r"libcublas\.so\.(\d+)", file.name):
                return [*(f"lib{name}.so.{major[1]}" for name in ("cublas", "cublasLt", "nvrtc")), *names]
    return names


def cuda_prefixes(python: str) -> list[Path]:
    """Folders that may hold part of CUDA in lib, lib64 or bin: those the user named, pip's, then the system's."""
    names = ("CUDA_HOME", "CUDA_PATH", "CUDAToolkit_ROOT", "CONDA_PREFIX")
    prefixes = [Path(os.environ[name]) for name in names if os.environ.get(name)]
    listing = "import nvidia; print(*nvidia.__path__, sep='\\n')"
    for line in subprocess.run([python, "-c", listing], capture_output=True, text=True).stdout.splitlines():
        prefixes += sorted(Path(line).glob("*"))
    return [*prefixes, Path("/usr/local/cuda"), *sorted(Path("/usr/local").glob("cuda-*")), Path("/opt/cuda")]


def first_holding(name: str, folders: list[Path]) -> Path | None:
    return next((folder for folder in folders if (folder / name).is_file()), None)


def library_environment(build: Path, prefixes: list[Path]) -> dict[str, str]:
    """What the programs need in order to load. It is for them alone: PyTorch must keep its own libraries.

    Each of NVIDIA's libraries comes from the first of these that has it: the user's LD_LIBRARY_PATH, the folders that
    the build found, the loader's cache, and `prefixes`.
    """
    path = [build / "lib"] if is_bundle(build) else []
    path += [Path(folder) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
    built = [file.parent for file in built_against(build)]
    elsewhere = [prefix / name for prefix in prefixes for name in ("lib64", "lib")]
    in_cache = system_libraries()
    for name in opened_libraries(build):
        if first_holding(name, path):
            continue
        if folder := first_holding(name, built if name in in_cache else [*built, *elsewhere]):
            path.append(folder)
        elif name not in in_cache and not name.startswith(OPTIONAL):
            # The loader has a few more places to look, so the programs have the last word.
            say(f"cannot find {name}. Add its folder to LD_LIBRARY_PATH, or give a --python with NVIDIA's pip packages")

    for folders in (path, [*path, build / SPARES]):
        environment = {"LD_LIBRARY_PATH": ":".join(map(str, folders))}
        missing = missing_libraries("".join(ldd(build / program, environment) for program in PROGRAMS))
        if not missing:
            return environment
    raise SetupError(
        f"these libraries are missing or too old: {', '.join(sorted(missing))}. "
        "Build the programs on a system no newer than this one."
    )
