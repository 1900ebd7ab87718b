"""A copy of the checkout in which scripts/gpu-check finds mocks in place of every program that it starts."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COPIED = ("benchmarks", "configs", "scripts", "tests/fixtures/pytorch", "tests/fixtures/transformers")

# Each logs its call. MOCK_FAIL, MOCK_HANG, MOCK_SILENT and MOCK_DROP are patterns of the calls that should behave so.
PROLOGUE = """#!/bin/bash
call="${0##*/} $*"
echo "$call | $LD_LIBRARY_PATH" >>"$MOCK_HOME/log"
if [[ $call == *${MOCK_DROP:-@}* ]]; then printf 'soybean: Dropped the fast path of conv%s\\n' 1 2 >&2; fi
if [[ $call == *${MOCK_FAIL:-@}* ]]; then echo "the mock broke" >&2; exit 1; fi
if [[ $call == *${MOCK_HANG:-@}* ]]; then echo "$MOCK_LAST_WORDS"; echo $$ >"$MOCK_HOME/hung"; exec sleep 60; fi
if [[ $call == *${MOCK_SILENT:-@}* ]]; then exit 0; fi
"""
SOYBEAN = """
echo "a line of NCCL's log"
case $1 in
  devices) echo "$MOCK_DEVICES" ;;
  verify) echo '{"passed": '"${MOCK_PASSED:-true}"', "worst_tensor": "fc", "worst_error": 3e-6, "tolerance": 2e-4}' ;;
  bench) [[ $call == *auto,data* ]] && data=', {"strategy": "data", "seconds_per_step": 0.025}'
    [[ $call == *--no-fast-paths* ]] && seconds=0.013
    echo '{"results": [{"strategy": "auto", "seconds_per_step": '"${seconds:-0.01}}$data]}" ;;
esac
"""
GPU_TESTS = '[[ -d tests/fixtures/pytorch ]] && echo "All tests passed (9 assertions in 2 test cases)"'
SANITIZER = '"${@: -2}"; echo "========= ERROR SUMMARY: ${MOCK_ERRORS:-0} errors"'
PYTHON = """
case $call in
  *"import nvidia"*) echo "$MOCK_HOME/site/nvidia" ;;
  *cache_tag*) echo "cpython-${MOCK_VERSION:-312}" ;;
  *transformer.py*) echo "PYTHONPATH=$PYTHONPATH" >>"$MOCK_HOME/log"
    [[ -f $1 ]] && echo "step 1" && "${PYTHONPATH%%:*}/soybean/bin/soybean" ;;
  *"padded_lora.py soybean"*) [[ -f $1 && -f ${PYTHONPATH%%:*}/soybean/bin/soybean ]] &&
    echo '{"seconds_per_step": 0.016, "losses": ['"${MOCK_LOSSES:-6.03, 5.8, 5.6, 5.3, 5.1, 4.8}"']}' ;;
  *"padded_lora.py compiled"*)
    echo '{"seconds_per_step": '"${MOCK_PYTORCH:-0.02}"', "losses": [6, 5.8, 5.5, 5.2, 5, 4], "version": "2.0"}' ;;
  *channels_last*) echo '{"seconds_per_step": '"${MOCK_PYTORCH:-0.02}"', "version": "2.0"}' ;;
  *contiguous*) echo '{"seconds_per_step": 0.015, "version": "2.0"}' ;;
esac
"""
LDD = """
for name in libc.so.6 libfmt.so.9 libstdc++.so.6; do
  printf '\\t%s => %s (0x00007f00)\\n' "$name" "$MOCK_HOME/system/$name"
done
IFS=: read -ra folders <<<"$LD_LIBRARY_PATH"
for name in $MOCK_MISSING; do
  for folder in "${folders[@]}"; do [[ -f $folder/$name ]] && continue 2; done
  printf '\\t%s => not found\\n' "$name"
done
"""
LDCONFIG = """for name in $MOCK_CACHED; do printf '\\t%s (libc6,x86-64) => /usr/lib/%s\\n' "$name" "$name"; done"""
BUILD_WHEEL = 'mkdir -p "${@: -1}" && cp "$MOCK_HOME"/wheels/* "${@: -1}"'
CUDNN_FRONTEND = 'provide_cudnn_frontend() { echo provide_cudnn_frontend >>"$MOCK_HOME/log"; }'


def write(path: Path, text: str = "") -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def write_wheel(folder: Path, tags: str = "cp312-abi3") -> Path:
    """The mock of the example runs its program, which says which wheel it is from."""
    wheel = folder / f"soybean_train-0.1.0-{tags}-manylinux_2_36_x86_64.whl"
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("soybean/bin/soybean", f"#!/bin/bash\necho trained with {tags}")
    return wheel


class MockMachineTest(unittest.TestCase):
    """The builds are made against CUDA 99, so that no real library on this machine is taken for theirs."""

    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.home = Path(scratch.name).resolve() / "a home"
        self.checkout = self.home / "checkout"
        for folder in COPIED:
            shutil.copytree(ROOT / folder, self.checkout / folder)
        write(self.checkout / "LICENSE")
        write(self.checkout / "scripts/lib/cudnn_frontend.sh", CUDNN_FRONTEND)
        write(self.checkout / "scripts/build-wheel", PROLOGUE + BUILD_WHEEL)
        write(self.checkout / "examples/pytorch/transformer.py")
        write_wheel(self.home / "wheels")

        for name in ("libc.so.6", "libfmt.so.9", "libstdc++.so.6"):
            write(self.home / "system" / name)
        for name in ("cuda/libcublas.so.99.1", "cuda/libcublasLt.so.99", "cudnn/libcudnn.so.9", "nccl/libnccl.so.2"):
            write(self.home / name)
        for link in ("libcublas.so", "libcublas.so.99"):
            (self.home / "cuda" / link).symlink_to("libcublas.so.99.1")
        cache = (
            f"CUDA_cublas_LIBRARY:FILEPATH={self.home}/cuda/libcublas.so\n"
            f"SOYBEAN_cudnn_LIBRARY:FILEPATH={self.home}/cudnn/libcudnn.so.9\n"
            f"SOYBEAN_nccl_LIBRARY:FILEPATH={self.home}/nccl/libnccl.so.2\n"
        )
        for build in ("build", "build/bundle-build"):
            write(self.checkout / build / "bin/soybean", PROLOGUE + SOYBEAN)
            write(self.checkout / build / "tests/cuda/gpu-tests", PROLOGUE + GPU_TESTS)
            write(self.checkout / build / "CMakeCache.txt", cache)

        tools = {"compute-sanitizer": SANITIZER, "torch": PYTHON, "ldd": LDD, "ldconfig": LDCONFIG}
        for name, body in (tools | {"strip": 'cp "$3" "$2"', "cmake": ""}).items():
            write(self.home / "bin" / name, PROLOGUE + body)
        (self.home / "bin/python3").symlink_to(sys.executable)
        # Inside a conda environment of this name, the scripts install nothing.
        self.environment = {"PATH": f"{self.home}/bin:{os.defpath}", "CONDA_PREFIX": str(self.home / "soybean")}

    def start(
        self, *words: str | Path, root: Path | None = None, gpus: int = 1, capability: str = "9.0", **mock: str
    ) -> subprocess.Popen[str]:
        write(self.home / "log")
        gpu = {"name": "Mock H1", "memory_bytes": 80 << 30, "capability": capability}
        cuda = {"libraries": "CUDA 99.1", "gpus": [gpu] * gpus, "problem": "there is no driver"}
        mock |= {"home": str(self.home), "devices": json.dumps({"cuda": cuda})}
        environment = self.environment | {f"MOCK_{name.upper()}": value for name, value in mock.items()}
        command = [(root or self.checkout) / "scripts/gpu-check", "--python", "bin/torch", *words]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, cwd=self.home, env=environment, stdout=pipe, stderr=pipe, text=True)

    def finish(self, process: subprocess.Popen[str], status: int) -> str:
        """Returns standard error, and keeps the table's rows and the mocks' calls."""
        self.table, errors = process.communicate(timeout=50)
        self.assertEqual(process.returncode, status, self.table + errors)
        self.assertNotIn("Traceback", errors)
        rows = re.findall(r"^ *\d+ s  (.+?)  +(.+?)  +(.*)", self.table, re.MULTILINE)
        self.rows = {name: f"{result}: {detail}" for name, result, detail in rows}
        self.log = (self.home / "log").read_text()
        return errors

    def check(self, *words: str | Path, status: int = 0, **machine: object) -> str:
        return self.finish(self.start(*words, **machine), status)

    def results(self, result: str) -> list[str]:
        return [name for name, row in self.rows.items() if row.startswith(result)]
