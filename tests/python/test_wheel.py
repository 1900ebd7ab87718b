"""The package as it is installed."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import soybean

PACKAGE = Path(soybean.__file__).parent
COMMAND = Path(sys.executable).with_name("soybean")
TIFF = Path(__file__).parents[1] / "fixtures/images/odd/tiff-lzw.tif"
# Every Linux has these.
SYSTEM = re.compile(r"linux-vdso|ld-linux|lib(c|m|dl|rt|pthread|z|stdc\+\+|gcc_s)\.so")


def devices():
    return json.loads(subprocess.run([COMMAND, "devices", "--json"], capture_output=True, check=True).stdout)


def test_it_holds_every_library_that_it_links():
    for file in (PACKAGE / "bin" / "soybean", *PACKAGE.glob("_native*.so")):
        listing = subprocess.run(["ldd", file], capture_output=True, text=True, check=True).stdout
        others = [line for line in listing.splitlines() if not SYSTEM.search(line)]
        assert others
        assert all(str(PACKAGE.parent) in line for line in others), listing
        assert not re.search("libtorch|libmpi|libtiff|libjbig", listing)


def test_it_carries_the_notices_of_what_it_holds_and_names_their_licences():
    distribution = importlib.metadata.distribution("soybean-train")
    notices = {
        name: distribution.read_text(f"licenses/{name}") for name in distribution.metadata.get_all("License-File")
    }
    assert all(re.search("copyright|licen[cs]e", text, re.IGNORECASE) for text in notices.values())
    assert not [name for name in notices if "NOT-FOUND" in name]
    projects = {name.split("/")[0] for name in notices}
    assert projects >= {"LICENSE", "cli11", "eigen", "highway", "nanobind", "nlohmann-json", "robin-map"}

    other_names = {"OpenCL": "ocl-icd", "bz2": "bzip2", "crypto": "openssl", "dnnl": "onednn", "hwy": "highway"}
    other_names |= {"lzma": "xz", "absl": "abseil", "sharpyuv": "webp"}
    libraries = list(PACKAGE.with_name("soybean_train.libs").iterdir())
    assert libraries
    for library in libraries:
        name = re.match("lib([A-Za-z]+2?)", library.name)[1]
        assert any(other_names.get(name, name) in project for project in projects), library.name

    licences = set(distribution.metadata["License-Expression"].split(" AND "))
    assert licences >= {"Apache-2.0", "BSD-3-Clause", "MIT", "MPL-2.0"}
    assert {licence for licence in licences if "GPL" in licence} <= {"GPL-3.0-or-later WITH GCC-exception-3.1"}
    has_cuda = devices()["cuda"]["built"]
    assert ("LicenseRef-NVIDIA-Proprietary" in licences) == has_cuda
    assert projects & {"cuda-runtime", "cub"} == ({"cuda-runtime", "cub"} if has_cuda else set())


def test_it_opens_only_the_c_library_of_mpi():
    for file in (PACKAGE / "bin" / "soybean", *PACKAGE.glob("_native*.so")):
        names = set(re.findall(rb"libmpi[\w+]*(?=\.so)", file.read_bytes()))
        assert names in ({b"libmpi"}, {b"libmpich"}) if devices()["mpi"]["built"] else not names


def test_it_reads_tiff_with_the_machines_library_and_says_if_there_is_none(tmp_path):
    for name in ("a", "b"):
        (tmp_path / "data" / name).mkdir(parents=True)
        shutil.copy(TIFF, tmp_path / "data" / name)

    def train(out, **variables):
        flags = [
            "--data",
            tmp_path / "data",
            "--batch",
            "2",
            "--steps",
            "1",
            "--skip-bad-images",
            "--out",
            tmp_path / out,
        ]
        command = [COMMAND, "train", "alexnet-small", *flags]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)

    result = train("with")
    assert result.returncode == 0, result.stderr
    # The loader stops at the first file of the name, though it is no library.
    (tmp_path / re.search(rb"libtiff\.so\.\d+", (PACKAGE / "bin" / "soybean").read_bytes())[0].decode()).touch()
    result = train("without", LD_LIBRARY_PATH=str(tmp_path))
    assert result.returncode == 2
    assert "TIFF images need libtiff 4.5 or later" in result.stderr


def test_mpi_is_not_opened_without_a_launcher():
    assert (soybean.rank(), soybean.ranks()) == (0, 1)
    assert "libmpi" not in Path("/proc/self/maps").read_text()


def test_it_brings_the_command_and_its_types(tmp_path):
    arguments = [
        "train",
        "alexnet-small",
        "--data",
        "synthetic",
        "--batch",
        "4",
        "--steps",
        "1",
        "--out",
        tmp_path / "run",
    ]
    subprocess.run([COMMAND, *arguments], check=True, capture_output=True)
    assert (tmp_path / "run" / "model.safetensors").is_file()
    assert soybean.__version__ == importlib.metadata.version("soybean-train")
    assert (PACKAGE / "py.typed").is_file()
    assert (PACKAGE / "_native.pyi").is_file()
