"""The kinds of check that scripts/gpu-check makes: which programs each runs, and how it judges their output."""

import contextlib
import json
import math
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import gpu_libraries
import gpu_wheel
from gpu_libraries import GPU_TESTS, SOYBEAN
from gpu_runner import ROOT, CheckError, OutOfTimeError, Runner, show_failure

ONE_GPU, FOUR_WORKERS, ALL_GPUS = "cuda:0", "cuda:0,0,0,0", "cuda"
DEFAULT_PRECISION = "default"  # float32, with TF32 in convolutions

# The reference of `verify` runs on the CPU.
VERIFY_BATCHES = {"alexnet": 8, "vgg16": 4, "resnet50": 8, "gpt2": 2}
BENCH_BATCHES = {"alexnet": 256, "vgg16": 64, "resnet50": 128, "gpt2": 16}
VERIFY_OPTIONS = {"gpt2": ["--context", "128"]}
BENCH_STEPS, WARM_UP_STEPS = 30, 10
# PyTorch's time over ours.
EAGER_TARGET, COMPILED_TARGET = 1.1, 1.0
TIMEOUT, LONG_TIMEOUT = 90, 200
# LoRA's first loss checks the forward pass, and its fall over a few updates checks the gradients and the optimizer.
# Each may differ from PyTorch's by a share of it.
FIRST_LOSS_TOLERANCE, FALL_TOLERANCE, COMPARED_UPDATES = 0.01, 0.1, 4

PASSED, MISSED, SKIPPED, NOT_RUN, FAILED = "passed", "missed", "skipped", "not run", "FAILED"
Outcome = tuple[str, str]  # one of those, and a few words

# How Catch2 begins to report a failed assertion, and memcheck an error.
SIGN_OF_FAILURE = re.compile(r"^.*: FAILED:.*|^=+ (Invalid|Misaligned|Out-of-range|Illegal) .*", re.MULTILINE)


@dataclass(frozen=True)
class Step:
    """A training step to time."""

    model: str
    precision: str
    devices: str = ONE_GPU
    resident: bool = True
    fast_paths: bool = True

    def options(self) -> list[object]:
        """Those that `soybean bench` and pytorch_step.py share, so both sides do the same work on the same input."""
        options: list[object] = ["--batch", BENCH_BATCHES[self.model], "--devices", self.devices]
        options += ["--steps", BENCH_STEPS]
        options += [] if self.precision == DEFAULT_PRECISION else ["--precision", self.precision]
        return options + (["--resident"] if self.resident else [])


def last_json(output: str) -> Any:
    """NCCL_DEBUG sends NCCL's log to standard output too."""
    for line in reversed(output.splitlines()):
        with contextlib.suppress(ValueError):
            if line.startswith("{"):
                return json.loads(line)
    raise CheckError("it printed no JSON")


def passed_assertions(output: str) -> str:
    """Catch2 2 also exits with 0 where a tag matches no test."""
    summary = re.search(r"All tests passed \((.*)\)", output)
    if not summary:
        raise CheckError("no test ran")
    return summary[1]


def milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:.1f} ms"


def speed_up(theirs: float, ours: float) -> float:
    """Rounded down, so that a ratio that misses its target is never printed as the target."""
    return math.floor(100 * theirs / ours + 1e-9) / 100


def race(seconds: float, ours: str, pytorch: Any, target: float) -> Outcome:
    """Holds our `seconds`, which `ours` puts in words, against the step in PyTorch's report."""
    ratio = speed_up(pytorch["seconds_per_step"], seconds)
    theirs = f"PyTorch {pytorch['version']} {milliseconds(pytorch['seconds_per_step'])}"
    return PASSED if ratio >= target else MISSED, f"{ratio:.2f}x, target {target:.1f}x: {ours}, {theirs}"


def compare_losses(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """Raises CheckError if the two sides did not train alike."""
    (first, later), (their_first, their_later) = ((each[0], each[COMPARED_UPDATES]) for each in (ours, theirs))
    finding = (
        f"the loss went from {first:.3f} to {later:.3f}, and PyTorch's from {their_first:.3f} to {their_later:.3f}"
    )
    starts_alike = math.isclose(first, their_first, rel_tol=FIRST_LOSS_TOLERANCE)
    if not starts_alike or not math.isclose(first - later, their_first - their_later, rel_tol=FALL_TOLERANCE):
        raise CheckError(f"in {COMPARED_UPDATES} updates {finding}")
    return finding


@contextlib.contextmanager
def keeping(finding: str) -> Iterator[None]:
    """Puts what a row has found so far before the message of whatever stops it."""
    try:
        yield
    except (CheckError, OutOfTimeError) as error:
        raise type(error)(f"{finding}: {error}") from None


class Checks:
    """Each check returns an Outcome, or raises CheckError or OutOfTimeError."""

    def __init__(self, runner: Runner, build: Path, python: str) -> None:
        self.runner, self.build, self.python = runner, build, python
        self.prefixes = gpu_libraries.cuda_prefixes(python)
        self.libraries = gpu_libraries.library_environment(build, self.prefixes)
        # Several rows need the same step: its seconds by strategy, or its failure, and the fast paths that it dropped.
        self.timings: dict[Step, tuple[dict[str, float] | CheckError, list[str]]] = {}
        self.cuda = self.soybean("devices")["cuda"]

    def soybean(self, *words: object) -> Any:
        return last_json(self.runner.run([self.build / SOYBEAN, *words, "--json"], self.libraries, TIMEOUT))

    def run_tests(self, tag: str, timeout: float, wrapper: Sequence[object] = ()) -> str:
        command = [*wrapper, self.build / GPU_TESTS, tag]
        try:
            return self.runner.run(command, self.libraries, timeout)
        except OutOfTimeError as error:
            if sign := SIGN_OF_FAILURE.search(error.output):
                show_failure(command, error.output)
                raise CheckError(f"{sign[0].strip('= ')}; then {error}") from None
            raise

    def tests(self, tag: str) -> Outcome:
        return PASSED, passed_assertions(self.run_tests(tag, LONG_TIMEOUT))

    def sanitizer(self) -> Outcome:
        folders = [*os.get_exec_path(), *(str(prefix / "bin") for prefix in self.prefixes)]
        sanitizer = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
        if sanitizer is None:
            return SKIPPED, "compute-sanitizer was not found"
        # SoyBean checks the status of its own calls, and the libraries try calls that they expect to fail.
        options = ["--tool", "memcheck", "--error-exitcode", 1, "--report-api-errors", "no"]
        output = self.run_tests("[ops]", math.inf, [sanitizer, *options])
        passed_assertions(output)
        if "ERROR SUMMARY: 0 errors" not in output:
            raise CheckError("it did not report 0 errors")
        return PASSED, "0 errors"

    def run_verify(self, *words: object) -> str:
        report = self.soybean("verify", *words)
        if not report["passed"]:
            raise CheckError(f"{report['worst_tensor']} differs by {report['worst_error']}")
        return f"at worst {report['worst_error']:.1e} of {report['tolerance']:.1e} allowed, in {report['worst_tensor']}"

    def verify(self, model: str, precision: str, devices: str, strategy: str) -> Outcome:
        batch = max(VERIFY_BATCHES[model], len(self.cuda["gpus"]) if devices == ALL_GPUS else 1)
        words = [model, "--batch", batch, "--devices", devices, "--strategy", strategy, "--precision", precision]
        words += VERIFY_OPTIONS.get(model, [])
        try:
            return PASSED, self.run_verify(*words)
        except CheckError as error:
            failure = str(error)
        try:
            return FAILED, f"{failure}; with --no-fast-paths it passes, {self.run_verify(*words, '--no-fast-paths')}"
        except CheckError as error:
            return FAILED, f"{failure}; with --no-fast-paths it fails too: {error}"
        except OutOfTimeError:
            return FAILED, f"{failure}; there was no time to repeat it with --no-fast-paths"

    def run_bench(self, step: Step) -> dict[str, float]:
        # On one device, all plans are the same.
        options = [*step.options(), "--strategies", "auto" if step.devices == ONE_GPU else "auto,data"]
        report = self.soybean("bench", step.model, *options, *([] if step.fast_paths else ["--no-fast-paths"]))
        return {result["strategy"]: result["seconds_per_step"] for result in report["results"]}

    def time_soybean(self, step: Step) -> dict[str, float]:
        if step in self.timings:
            self.runner.dropped += self.timings[step][1]
        else:
            before = len(self.runner.dropped)
            try:
                self.timings[step] = self.run_bench(step), self.runner.dropped[before:]
            except CheckError as error:
                self.timings[step] = error, self.runner.dropped[before:]
        seconds = self.timings[step][0]
        if isinstance(seconds, CheckError):
            raise seconds
        return seconds

    def probe_pytorch(self, also: str) -> str:
        """What keeps --python from using PyTorch on a GPU and importing `also`, if anything."""
        probe = f"import sys, torch, {also}; torch.cuda.is_available() or sys.exit('its PyTorch finds no GPU')"
        try:
            self.runner.run([self.python, "-c", probe], {}, TIMEOUT)
        except CheckError as error:
            return str(error)
        return ""

    @cached_property
    def why_no_pytorch(self) -> str:
        return self.probe_pytorch("yaml")

    @cached_property
    def wheel(self) -> Path | None:
        minor = gpu_wheel.minor_version(self.python)
        return gpu_wheel.newest_wheel(self.build, minor) or gpu_wheel.newest_wheel(ROOT, minor)

    @cached_property
    def why_no_package(self) -> str:
        if self.wheel:
            problem = self.probe_pytorch("numpy")
            return problem and f"no PyTorch to run it with, see --python: {problem}"
        if not gpu_libraries.is_bundle(ROOT):
            return f"no wheel in dist/ suits {self.python}; run scripts/build-wheel with the same --python"
        if gpu_wheel.newest_wheel(ROOT, gpu_wheel.STABLE_MINOR):
            return f"the bundle's wheel needs Python 3.12 or later, and does not suit {self.python}; see --python"
        return "the bundle was made without a wheel"

    @cached_property
    def wheel_environment(self) -> dict[str, str]:
        """It lacks the programs' library path. The wheel shares a process with PyTorch, and so NVIDIA's libraries."""
        assert self.wheel
        return {"PYTHONPATH": os.pathsep.join(filter(None, [gpu_wheel.unpack(self.wheel), os.getenv("PYTHONPATH")]))}

    def python_example(self, precision: str, devices: str) -> Outcome:
        if self.why_no_package:
            return SKIPPED, self.why_no_package
        command = [self.python, "examples/pytorch/transformer.py", "--devices", devices, "--precision", precision]
        output = self.runner.run(command, self.wheel_environment, TIMEOUT).strip()
        if not output:
            raise CheckError("it printed no summary")
        return PASSED, output.splitlines()[-1]

    def time_pytorch(self, step: Step, compiled: bool) -> Any:
        command = [self.python, "benchmarks/pytorch_step.py", f"configs/models/{step.model}.yaml", *step.options()]
        command += ["--warmup", WARM_UP_STEPS, *(["--compile"] if compiled else [])]
        timeout = LONG_TIMEOUT if compiled else TIMEOUT
        # Tensor cores work channels-last. Plain float32 does not use them, so there either layout may win.
        layouts = ["channels_last", *(["contiguous"] if step.precision == "fp32" else [])]
        reports = [last_json(self.runner.run([*command, "--memory-format", name], {}, timeout)) for name in layouts]
        return min(reports, key=lambda report: report["seconds_per_step"])

    def against_pytorch(self, step: Step, compiled: bool) -> Outcome:
        seconds = self.time_soybean(step)
        ours = milliseconds(seconds["auto"]) + (f" (data {milliseconds(seconds['data'])})" if "data" in seconds else "")
        try:
            with keeping(f"{ours}; PyTorch"):
                if self.why_no_pytorch:
                    return SKIPPED, f"{ours}; no PyTorch to compare with, see --python: {self.why_no_pytorch}"
                report = self.time_pytorch(step, compiled)
        except CheckError as error:
            # torch.compile needs Triton and a C compiler, which a machine that can train may lack.
            return SKIPPED if compiled else FAILED, str(error)
        return race(seconds["auto"], ours, report, COMPILED_TARGET if compiled else EAGER_TARGET)

    def time_lora(self, side: str, environment: dict[str, str]) -> Any:
        command = [self.python, "benchmarks/padded_lora.py", side, "--device", ONE_GPU]
        options = ["--steps", BENCH_STEPS, "--warmup", WARM_UP_STEPS]
        return last_json(self.runner.run([*command, *options], environment, LONG_TIMEOUT))

    def padded_lora(self) -> Outcome:
        if self.why_no_package:
            return SKIPPED, self.why_no_package
        report = self.time_lora("soybean", self.wheel_environment)
        ours = milliseconds(report["seconds_per_step"])
        if not all(map(math.isfinite, report["losses"])):
            raise CheckError("a loss was not finite")
        try:
            with keeping(f"{ours}; PyTorch"):
                pytorch = self.time_lora("compiled", {})
        except CheckError as error:
            return SKIPPED, str(error)
        losses = compare_losses(report["losses"], pytorch["losses"])
        result, times = race(report["seconds_per_step"], ours, pytorch, COMPILED_TARGET)
        return result, f"{times}; {losses}"

    def against_plain_paths(self, step: Step) -> Outcome:
        # The plain paths go first, since their time is worth most when the fast ones fail.
        plain = self.time_soybean(replace(step, fast_paths=False))["auto"]
        with keeping(f"{milliseconds(plain)} without fast paths; with them"):
            fast = self.time_soybean(step)["auto"]
        return PASSED, f"{speed_up(plain, fast):.2f}x: {milliseconds(fast)}, without fast paths {milliseconds(plain)}"
