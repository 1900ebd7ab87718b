"""Reads changed paths, one on a line, and prints what to run for them: a preset, a pattern for its CTest tests, and any
files of tests/python."""

import re
import sys

# The first row that matches a path counts. A row has the tests of that code and of its nearest users, not of all that
# stands on it, which for the engine would be everything. Each takes a minute or so on two cores.
PYTHON_ROWS = [
    (r"tests/python/(test_.*)", r"\1"),
    (r"python/soybean/_rules/(attention|masks)", "test_masks.py"),
    (r"python/soybean/(_blocks/|_rules/blocks)|tests/python/(tiny_models|wide_families)", "test_blocks.py"),
    (r"python/(soybean/(_foreign/|_record/(functions|decomposing))|native/foreign)", "test_foreign.py"),
    (r"python/soybean/_packing/", "test_packing.py"),
    (r"python/soybean/_rules/losses", "test_losses.py"),
    (r"python/(soybean/(_rules|_trace)/|native/op_calls)", "test_ops.py"),
    (r"python/soybean/_record/", "test_recording.py"),
    (r"python/soybean/_(live|state|catalogue|hooks)", "test_live.py"),
    (r"python/soybean/_(verify|reference)", "test_verify.py"),
    (r"python/(soybean/_|native/)(checkpoint|background|snapshot)", "test_checkpoints.py"),
    (r"tests/python/(resumable|kill_saves|checkpoints_on_ranks)", "test_checkpoints.py"),
    (
        r"python/soybean/_(stored|quantised|pages|loading|copies|scope|memory|precision)|python/native/weight_",
        "test_stored.py",
    ),
    (r"tests/python/(narrow|stored_on_ranks)", "test_stored.py"),
    (r"python/soybean/_(accumulator|stepping|open_run|prepared|local)|tests/python/prepared_on", "test_prepare.py"),
    (r"python/soybean/_(hugging_face|trl)|tests/python/trainers", "test_trainers.py"),
    (r"python/soybean/_plan", "test_plans.py"),
    (r"python/soybean/_ranks|tests/python/on_ranks", "test_ranks.py"),
    (r"examples/pytorch/", "test_examples.py"),
    (r"pyproject|python/(CMakeLists|soybean_command)|scripts/(build-wheel|test-python|lib/wheel_)", "test_wheel.py"),
    (r"python/|tests/python/", "test_loops.py"),
]
GPU_TESTS = "standin|gpu-tests"
ROWS = [
    (r"tests/(apps|scripts)/test_.*", r"\g<0>"),
    (r"docs/contributing/adding-an-op.md|tests/docs/", "new-op"),
    (r"docs/library.md", "documented-program"),
    (r"(docs|benchmarks|tests/pytorch|\.ci)/|.*\.md$", "test_includes"),
    (r"scripts/", "^scripts/"),
    (r"engine/device/cuda/|engine/.*(nccl|cuda|gpus)|ops/.*_(cudnn|cublas|frontend)", GPU_TESTS),
    (r"train/self_test/|tests/(cuda|standin)/", GPU_TESTS),
    (r"engine/comm/|train/ranks", "cpu-tests:engine|test_mpi|test_session"),
    (r"engine/core/(yaml|fields|text|file)", "cpu-tests:(engine|readers)|test_(model_text|bad_files|run_folder)"),
    (r"engine/|tiling/lower/", "cpu-tests:(engine|ops|same-run|bf16|pytorch|tiling|api)"),
    (
        r"ops/(attention|gather|norm|rotary|view)/|ops/loss/(head|label)",
        "cpu-tests:(ops|transformers)",
    ),
    (r"ops/|tests/ops/", "cpu-tests:(ops|fast-conv|pytorch|same-run|bf16)"),
    (r"tiling/|configs/topologies/|tests/tiling/", "cpu-tests:(tiling|search|planner|pytorch)|test_(plan|machines)"),
    (r"data/formats/token", "cpu-tests:readers|test_token_data"),
    (r"data/", "cpu-tests:(data|readers)|test_(data|cifar|image|bad_|damage|val_fraction|layouts|label_|arrays)"),
    (r"models/hugging_face/", "cpu-tests:(readers|transformers)|test_hugging_face"),
    (r"models/(onnx|rewrite)/", "cpu-tests:readers|test_(onnx|general_onnx|stored_runs)"),
    (
        r"models/|configs/",
        "cpu-tests:(pytorch|api|readers)|test_(model_text|show|branches|recipe|fine_tuning|advice|files_as)",
    ),
    (r"train/run/", "test_(training|resume|run_|interruptions|eval_|fine_tuning|mpi_resume|long_runs|losses)"),
    (r"train/|tests/training/", "cpu-tests:(same-run|bf16|pytorch|api|engine)|test_(session|recipe|resume|precision)"),
    (r"soybean/|examples/|tests/api/", "cpu-tests:api|documented-program|test_session"),
    (r"apps/|tests/apps/", "test_(command_line|release|show|plans|training|eval_predict|terminal)"),
    (r"", "cpu-tests|documented-program"),
]


def tests_for(path: str, rows: list[tuple[str, str]]) -> str:
    found = (match.expand(tests) for pattern, tests in rows if (match := re.match(pattern, path)))
    return next(found, "").removeprefix("tests/")


def select(paths: list[str]) -> tuple[str, str, list[str]]:
    python = {path: tests for path in paths if (tests := tests_for(path, PYTHON_ROWS))}
    others = {tests_for(path, ROWS) for path in paths if path not in python}
    preset = "release" if GPU_TESTS in others else "dev"
    return preset, "|".join(sorted({"test_includes", *others})), sorted(set(python.values()))


if __name__ == "__main__":
    preset, pattern, files = select(sys.stdin.read().splitlines())
    print(preset, pattern, *files)
