"""The build back end that pyproject.toml names: scikit-build-core's, with what depends on the machine that builds.

It has no hook that prepares metadata, since the licence expression is known only once the wheel is built.
"""

import os
import shutil
from pathlib import Path

from scikit_build_core import build
from scikit_build_core.build import build_sdist, get_requires_for_build_sdist

from wheel_notices import revising

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
]

Settings = dict[str, str | list[str]] | None

# The version in cudnn_frontend.sh.
CUDNN_FRONTEND = "nvidia-cudnn-frontend==1.35.1"


def gpu_requirements(settings: Settings) -> list[str]:
    """cudnn-frontend is a large download, so it is asked for only where cmake/cuda.cmake will find a compiler."""
    settings = settings or {}
    is_off = str(settings.get("cmake.define.SOYBEAN_CUDA")).upper() in ("OFF", "FALSE", "NO", "0")
    toolkits = filter(None, (os.environ.get("CUDAToolkit_ROOT"), os.environ.get("CUDA_HOME"), "/usr/local/cuda"))  # noqa: SIM112
    is_named = "CUDACXX" in os.environ or "cmake.define.CMAKE_CUDA_COMPILER" in settings
    has_nvcc = is_named or any(map(shutil.which, ["nvcc", *(f"{toolkit}/bin/nvcc" for toolkit in toolkits)]))
    return [CUDNN_FRONTEND] if has_nvcc and not is_off and not os.environ.get("CUDNN_FRONTEND_PATH") else []


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return [*build.get_requires_for_build_wheel(config_settings), *gpu_requirements(config_settings)]


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return [*build.get_requires_for_build_editable(config_settings), *gpu_requirements(config_settings)]


def with_true_metadata(folder: str, name: str) -> str:
    with revising(Path(folder, name)):
        return name


def build_wheel(wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
    return with_true_metadata(wheel_directory, build.build_wheel(wheel_directory, config_settings))


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    return with_true_metadata(wheel_directory, build.build_editable(wheel_directory, config_settings))
