"""Puts the notices of other projects' code into SoyBean's wheel, from the packages that the build used.

    wheel_notices.py compiled LICENSES BUILD...   for the headers that these CMake builds read, into a folder
    wheel_notices.py bundled PLAIN REPAIRED       for the libraries that auditwheel added to PLAIN, into REPAIRED

Each project gets a folder under the wheel's .dist-info/licenses, and the metadata is written from those folders.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Project:
    name: str
    # SPDX, for the code that ends up in a program, and not for the project's tools, tests or packaging.
    licence: str
    # Patterns for its shared libraries' names between "lib" and ".so", and for the end of one of its headers' paths.
    library: str = ""
    header: str = ""
    # Where its notices lie if no Debian or conda package has them: globs within some folder above its file.
    beside: tuple[str, ...] = ()
    # Whether its package leaves its notice to the comment that opens that header.
    opens_header: bool = False


def from_pip(distribution: str) -> tuple[str, ...]:
    return tuple(f"{above}{distribution}*.dist-info/**/[LN][IiO][CcT]*" for above in ("", "*/"))


# libgomp's. The exception lets a program under any licence use it, as PyTorch and NumPy do.
GCC_RUNTIME = "GPL-3.0-or-later WITH GCC-exception-3.1"
PROJECTS = (
    Project("abseil", "Apache-2.0", r"absl_\w+", "absl/base/config.h"),
    Project("bzip2", "bzip2-1.0.6", "bz2"),
    Project("cli11", "BSD-3-Clause", header="CLI/CLI.hpp"),
    Project("cub", "BSD-3-Clause", header=r"cub/(block|device|warp)/\w+\.cuh", opens_header=True),
    Project(
        "cuda-runtime",
        "LicenseRef-NVIDIA-Proprietary",
        header="cuda_runtime_api.h",
        beside=("EULA.txt", *from_pip("nvidia_cuda_runtime")),
    ),
    Project(
        "cudnn-frontend",
        "Apache-2.0 AND MIT",
        header="cudnn_frontend.h",
        beside=(*from_pip("nvidia_cudnn_frontend"), "LICENSE*.txt"),
    ),
    Project("eigen", "Apache-2.0 AND BSD-3-Clause AND MPL-2.0", header="Eigen/Core"),
    Project("fmt", "MIT", "fmt", "fmt/format.h"),
    Project("giflib", "ISC AND MIT", "gif", "gif_lib.h"),
    Project("highway", "Apache-2.0", "hwy", "hwy/base.h"),
    Project("jbigkit", "GPL-2.0-or-later", "jbig"),
    Project("libcudacxx", "Apache-2.0 WITH LLVM-exception", header="cuda/std/type_traits", opens_header=True),
    Project("libgomp", GCC_RUNTIME, "gomp", beside=("share/licenses/gcc*/*",)),
    Project("libjpeg-turbo", "BSD-3-Clause AND IJG AND Zlib", "jpeg", "jpeglib.h"),
    Project("libpng", "libpng-2.0", "png16", "png.h"),
    Project("libwebp", "BSD-3-Clause", "webp|sharpyuv", "webp/decode.h"),
    Project("libzip", "BSD-3-Clause", "zip", "zip.h"),
    Project("llvm-openmp", "Apache-2.0 WITH LLVM-exception", "omp"),
    Project("nanobind", "BSD-3-Clause", header="nanobind/nanobind.h", beside=from_pip("nanobind")),
    Project("nlohmann-json", "MIT", header="include/nlohmann/json.hpp"),
    Project("nvtx", "Apache-2.0 WITH LLVM-exception", header="nvtx3/nvToolsExt.h", opens_header=True),
    Project("ocl-icd", "BSD-2-Clause", "OpenCL"),
    Project("onednn", "Apache-2.0 AND BSD-3-Clause", "dnnl", "dnnl_config.h"),
    Project("onnx", "Apache-2.0", "onnx(_proto)?", r"onnx/onnx[-\w]*\.pb\.h"),
    Project("openssl", "Apache-2.0", r"(crypto|ssl)(?=\.so\.[3-9])"),
    Project("protobuf", "BSD-3-Clause", "protobuf|utf8_(range|validity)", "google/protobuf/message_lite.h"),
    Project("robin-map", "MIT", header="tsl/robin_map.h", opens_header=True),
    Project("spdlog", "MIT", "spdlog", "spdlog/common.h"),
    Project("tbb", "Apache-2.0", "tbb"),
    Project("utf8proc", "MIT AND Unicode-DFS-2015", "utf8proc", "utf8proc.h"),
    Project("xz", "0BSD", "lzma"),  # in the public domain before version 5.6
    Project("yaml-cpp", "MIT", "yaml-cpp", "yaml-cpp/dll.h"),
    Project("zlib", "Zlib", "z", "zlib.h"),
    Project("zstd", "BSD-3-Clause", "zstd"),
)
# In place of a notice.
NOT_FOUND = "NOT-FOUND"
# Debian's notices point here for the long licences.
COMMON_LICENCES = Path("/usr/share/common-licenses")


class NoticeError(Exception):
    pass


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def conda_notices(file: Path) -> list[Path]:
    for prefix in file.parents:
        for record in prefix.glob("conda-meta/*.json"):
            package = json.loads(record.read_text())
            if str(file.relative_to(prefix)) in package.get("files", ()):
                # They stay in conda's cache of packages.
                return list(Path(package["extracted_package_dir"]).glob("info/licenses/**/*"))
    return []


def debian_notices(file: Path) -> list[Path]:
    if not shutil.which("dpkg-query"):
        return []
    # A package may know the file by its path from before /lib became a link to /usr/lib.
    query = ["dpkg-query", "--search", str(file), str(file).removeprefix("/usr")]
    owners = re.findall(r"^([a-z0-9.+-]+)[:,]", subprocess.run(query, capture_output=True, text=True).stdout, re.M)
    return [Path("/usr/share/doc", owner, "copyright") for owner in owners]


def notices_of(project: Project, file: Path) -> dict[str, bytes]:
    """The texts by their names, for the copy of `project` that `file` belongs to."""

    def places() -> Iterator[Iterable[Path]]:
        yield conda_notices(file)
        yield debian_notices(file)
        yield from (folder.glob(pattern) for folder in file.parents[:-1] for pattern in project.beside)

    texts: dict[str, bytes] = {}
    if project.opens_header:
        if comment := re.match(rb"\s*(/\*.*?\*/|(//[^\n]*\n)+)", file.read_bytes(), re.DOTALL):
            texts["NOTICE"] = comment[0]
    else:
        found = next(filter(None, ([path for path in paths if path.is_file()] for paths in places())), [])
        for path in sorted(found):
            name = f"{path.parent.name}-{path.name}" if path.name in texts else path.name
            texts[name] = path.read_bytes()
    for name in re.findall(r"Apache-2\.0|MPL-2\.0|GPL-3", project.licence):
        if texts and (COMMON_LICENCES / name).is_file():
            texts[name] = (COMMON_LICENCES / name).read_bytes()
    return texts


def add_notices(licenses: Path, project: Project, file: Path) -> None:
    folder = licenses / project.name
    folder.mkdir(parents=True, exist_ok=True)
    # Whoever compiles for their own use, on a system whose packages we cannot read, must still get a wheel.
    apology = f"No notice was found for {file}. Do not pass this wheel on without it.\n"
    for name, text in (notices_of(project, file.resolve()) or {NOT_FOUND: apology.encode()}).items():
        (folder / name).write_bytes(text)


def headers_read(build: Path) -> list[Path]:
    cache = (build / "CMakeCache.txt").read_text()
    if "CMAKE_GENERATOR:INTERNAL=Ninja" in cache:
        ninja = re.findall(r"^CMAKE_MAKE_PROGRAM:\w+=(.*)", cache, re.M)[0]
        names = re.findall(r"^    (.+)", output_of(ninja, "-C", build, "-n", "-t", "deps"), re.M)
    else:
        words = (re.findall(r"(?:\\ |\S)+", rules.read_text()) for rules in build.rglob("*.o.d"))
        names = [name.replace("\\ ", " ") for rule in words for name in rule]
    if not names:
        raise NoticeError(f"{build} does not say which headers it read; build it first, with Ninja or Make")
    return [build / name for name in sorted(set(names))]


def add_compiled(licenses: Path, builds: list[Path]) -> None:
    headers = [header for build in builds for header in headers_read(build)]
    for project in PROJECTS:
        pattern = re.compile(f"/{project.header}$")
        if header := next((path for path in headers if pattern.search(str(path)) and path.is_file()), None):
            add_notices(licenses, project, header)


def write_metadata(info: Path) -> None:
    """Makes the metadata in the folder `info` name every licence and notice that is there."""
    licenses = info / "licenses"
    head, _, description = (info / "METADATA").read_text("utf-8").partition("\n\n")
    terms = set(re.findall(r"^License-Expression: (.*)", head, re.M)[0].split(" AND "))
    terms.update(*(project.licence.split(" AND ") for project in PROJECTS if (licenses / project.name).is_dir()))
    lines = [line for line in head.splitlines() if not line.startswith("License-")]
    lines.append("License-Expression: " + " AND ".join(sorted(terms)))
    lines += [f"License-File: {path.relative_to(licenses)}" for path in sorted(licenses.rglob("*")) if path.is_file()]
    (info / "METADATA").write_text("\n".join([*lines, "", description]), "utf-8")


@contextmanager
def unpacked(wheel: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        output_of(sys.executable, "-m", "wheel", "unpack", "--dest", folder, wheel)
        yield next(Path(folder).iterdir())


@contextmanager
def revising(wheel: Path) -> Iterator[Path]:
    """Gives the wheel's files, and then packs them in its place, with metadata that fits their notices."""
    with unpacked(wheel) as root, tempfile.TemporaryDirectory() as folder:
        yield root
        write_metadata(next(root.glob("*.dist-info")))
        output_of(sys.executable, "-m", "wheel", "pack", "--dest-dir", folder, root)
        shutil.move(next(Path(folder).iterdir()), wheel)


def linked_libraries(wheel: Path) -> dict[str, Path]:
    """Those of this machine that the wheel's programs and modules link, by the names of their real files."""
    with unpacked(wheel) as root:
        binaries = [path for path in root.rglob("*") if path.is_file() and path.read_bytes().startswith(b"\x7fELF")]
        paths = [Path(path).resolve() for path in re.findall(r"=> (/.*) \(0x", output_of("ldd", *binaries))]
    return {path.name: path for path in paths}


def project_of(library: str) -> Project:
    for project in PROJECTS:
        if project.library and re.match(rf"lib({project.library})\.so", library):
            if "GPL" in project.licence and project.licence != GCC_RUNTIME:
                raise NoticeError(f"it would hold {library}, which is under {project.licence}; build without it")
            return project
    raise NoticeError(f"it would hold {library}, whose licence is unknown; add it to PROJECTS in {__file__}")


def add_bundled(root: Path, originals: dict[str, Path]) -> None:
    licenses = next(root.glob("*.dist-info")) / "licenses"
    for copy in sorted(root.glob("*.libs/*")):
        # auditwheel puts a hash in each name.
        name = re.sub(r"-[0-9a-f]{8}(?=\.)", "", copy.name)
        add_notices(licenses, project_of(name), originals[name])
    if missing := sorted(licenses.glob(f"*/{NOT_FOUND}")):
        raise NoticeError("it lacks notices:\n" + "".join(path.read_text() for path in missing).rstrip())


def main() -> None:
    try:
        match sys.argv[1:]:
            case ["compiled", licenses, *builds]:
                add_compiled(Path(licenses), [Path(build) for build in builds])
            case ["bundled", plain, repaired]:
                with revising(Path(repaired)) as root:
                    add_bundled(root, linked_libraries(Path(plain)))
            case _:
                sys.exit(__doc__)
    except NoticeError as error:
        sys.exit(f"the wheel is refused, since {error}")


if __name__ == "__main__":
    main()
