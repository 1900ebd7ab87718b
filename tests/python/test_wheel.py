"""The package as it is installed."""

import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import soybean

PACKAGE = Path(soybean.__file__).parent
# Every Linux has these.
SYSTEM = re.compile(r"linux-vdso|ld-linux|lib(c|m|dl|rt|pthread|z|stdc\+\+|gcc_s)\.so")


def test_it_holds_every_library_that_it_links():
    for file in (PACKAGE / "bin" / "soybean", *PACKAGE.glob("_native*.so")):
        listing = subprocess.run(["ldd", file], capture_output=True, text=True, check=True).stdout
        others = [line for line in listing.splitlines() if not SYSTEM.search(line)]
        assert others
        assert all(str(PACKAGE.parent) in line for line in others), listing
        assert not re.search("libtorch|libmpi", listing)


def test_mpi_is_not_opened_without_a_launcher():
    assert (soybean.rank(), soybean.ranks()) == (0, 1)
    assert "libmpi" not in Path("/proc/self/maps").read_text()


def test_it_brings_the_command_and_its_types(tmp_path):
    command = Path(sys.executable).with_name("soybean")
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
    subprocess.run([command, *arguments], check=True, capture_output=True)
    assert (tmp_path / "run" / "model.safetensors").is_file()
    assert soybean.__version__ == importlib.metadata.version("soybean-train")
    assert (PACKAGE / "py.typed").is_file()
    assert (PACKAGE / "_native.pyi").is_file()
