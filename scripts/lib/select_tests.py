"""Reads changed paths, one on a line, and prints a pattern for the CTest tests that bear on them most closely."""

import re
import sys

# The first row that matches a path counts. A row has the tests of that code and of its nearest users, not of all that
# stands on it, which for the engine would be everything. Each takes at most a few minutes on two cores.
ROWS = [
    (r"tests/(apps|scripts)/test_.*", r"\g<0>"),
    (r"docs/contributing/adding-an-op.md|tests/docs/", "new-op"),
    (r"(docs|benchmarks|tests/pytorch|\.ci)/|.*\.md$", "test_includes"),
    (r"python/|tests/python/|examples/pytorch/|pyproject|scripts/(build-wheel|test-python)", "python-package"),
    (r"scripts/", "^scripts/"),
    (r"engine/device/cuda/|engine/.*(nccl|cuda|gpus)|ops/.*_cu(dnn|blas)|tests/(cuda|standin)/", "standin|gpu-tests"),
    (r"engine/comm/|train/ranks", "cpu-tests:engine|test_mpi|test_session"),
    (r"engine/core/(yaml|fields|text|file)", "cpu-tests:(engine|readers)|test_(model_text|bad_files|run_folder)"),
    (r"engine/|tiling/lower/", "cpu-tests:(engine|ops|same-run|bf16|pytorch|tiling|api)|standin-tests:(cuda|pytorch)"),
    (
        r"ops/(attention|gather|norm|rotary|view)/|ops/loss/(head|label)",
        "cpu-tests:(ops|transformers)|standin-tests:ops",
    ),
    (r"ops/|tests/ops/", "cpu-tests:(ops|fast-conv|pytorch|same-run|bf16)|standin-tests:ops|new-op-tests:readers"),
    (r"tiling/|configs/topologies/|tests/tiling/", "cpu-tests:(tiling|search|planner|pytorch)|test_(plan|machines)"),
    (r"data/formats/token", "cpu-tests:readers|test_token_data"),
    (r"data/", "cpu-tests:(data|readers)|test_(data|cifar|image|bad_|damage|val_fraction|layouts|label_|arrays)"),
    (r"models/hugging_face/", "cpu-tests:(readers|transformers)|test_hugging_face"),
    (r"models/(onnx/general|rewrite)/", "cpu-tests:readers|test_(general_onnx|onnx_refusals)"),
    (r"models/onnx/", "cpu-tests:readers|test_(onnx|release)"),
    (
        r"models/|configs/",
        "cpu-tests:(pytorch|api|readers)|test_(model_text|show|branches|recipe|fine_tuning|advice|files_as)",
    ),
    (r"train/run/", "test_(training|resume|run_|interruptions|eval_|fine_tuning|mpi_resume|long_runs|losses)"),
    (r"train/|tests/training/", "cpu-tests:(same-run|bf16|pytorch|api|engine)|test_(session|recipe|resume|precision)"),
    (r"soybean/|examples/|tests/api/", "cpu-tests:api|released-program|test_session"),
    (r"apps/|tests/apps/", "test_(command_line|release|show|plans|training|eval_predict|terminal)"),
    (r"", "cpu-tests|released-program"),
]


def tests_for(path: str) -> str:
    match, tests = next((match, tests) for pattern, tests in ROWS if (match := re.match(pattern, path)))
    return match.expand(tests).removeprefix("tests/")


def select(paths: list[str]) -> str:
    return "|".join(sorted({"test_includes", *map(tests_for, paths)}))


if __name__ == "__main__":
    print(select(sys.stdin.read().splitlines()))
