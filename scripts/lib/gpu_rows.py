"""The rows of scripts/gpu-check, in the order in which they run, and how --only chooses among them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpu_measure import ALL_GPUS, DEFAULT_PRECISION, FOUR_WORKERS, ONE_GPU, Checks, Outcome, Step

DEFAULT_PARTS = ("verify", "bench", "python", "tests")
MODELS = ("resnet50", "alexnet", "vgg16")
STRATEGIES = ("auto", "data", "model", "owt", "random:1")
SUFFIXES = {ONE_GPU: "", FOUR_WORKERS: "-4-workers", ALL_GPUS: "-nccl"}


@dataclass(frozen=True)
class Row:
    name: str  # its part, then ever narrower words, joined by slashes. No row's name is the beginning of another's
    perform: Callable[[Checks], Outcome]
    precision: str = "fp32"
    devices: str = ONE_GPU

    def is_under(self, beginning: str) -> bool:
        return f"{self.name}/".startswith(f"{beginning}/")


def tests(tag: str) -> Row:
    return Row(f"tests/{tag}", lambda checks: checks.tests(f"[{tag}]"))


def verify(model: str, precision: str, devices: str = ONE_GPU, strategy: str = "auto", name: str = "") -> Row:
    name = (name or f"verify/{model}/{precision}") + SUFFIXES[devices]
    return Row(name, lambda checks: checks.verify(model, precision, devices, strategy), precision, devices)


def python(precision: str, devices: str = ONE_GPU) -> Row:
    name = f"python/{precision}{SUFFIXES[devices]}"
    return Row(name, lambda checks: checks.python_example(precision, devices), precision, devices)


def versus(model: str, precision: str, rival: str) -> Row:
    step = Step(model, precision, ALL_GPUS if rival == "ddp" else ONE_GPU)
    name = f"bench/{model}/{precision}/{rival}"
    if rival == "no-fast-paths":
        return Row(name, lambda checks: checks.against_plain_paths(step), precision)
    return Row(name, lambda checks: checks.against_pytorch(step, rival == "compiled"), precision, step.devices)


def with_input(model: str, precision: str) -> Row:
    step = Step(model, precision, resident=False)
    return Row(f"input/{model}/{precision}", lambda checks: checks.against_pytorch(step, compiled=False), precision)


def all_rows(only_precision: str | None) -> list[Row]:
    """The most telling come first. ResNet-50 leads, since it has the most kinds of kernel and the most launches.

    Two rows that hang, each twice, still leave time for the first benchmark. Compiling PyTorch's networks is slow and
    tests nothing of ours, so only GPT-2's, LoRA's and ResNet-50's come before the last check of correctness.
    """
    first, *others = precisions = [only_precision] if only_precision else ["bf16", DEFAULT_PRECISION]
    compiled = [
        versus("gpt2", "bf16", "compiled"),
        Row("bench/lora/bf16/compiled", Checks.padded_lora, "bf16"),
        *(versus(model, "bf16", "compiled") for model in MODELS),
    ]
    if first != "bf16":
        compiled.clear()
    return [
        verify("alexnet", "fp32"),
        verify("resnet50", "bf16"),
        versus("resnet50", first, "eager"),
        verify("gpt2", "bf16"),
        verify("resnet50", "fp32"),
        python("fp32"),
        python("bf16"),
        verify("resnet50", "bf16", ALL_GPUS, "data"),
        verify("alexnet", "fp32", ALL_GPUS),
        verify("alexnet", "fp32", FOUR_WORKERS),
        python("fp32", FOUR_WORKERS),
        python("fp32", ALL_GPUS),
        python("bf16", ALL_GPUS),
        *(row for model in MODELS[1:] for row in (verify(model, "bf16"), versus(model, first, "eager"))),
        verify("resnet50", "tf32"),
        *(versus(model, precision, "eager") for precision in others for model in MODELS),
        versus("resnet50", first, "no-fast-paths"),
        tests("ops"),
        *compiled[:3],
        verify("gpt2", "fp32"),
        verify("gpt2", "bf16", FOUR_WORKERS, "tensor"),
        verify("gpt2", "bf16", ALL_GPUS, "tensor"),
        verify("resnet50", "bf16", FOUR_WORKERS, "data"),
        verify("vgg16", "fp32"),
        verify("alexnet", "tf32"),
        verify("vgg16", "tf32"),
        tests("same-run"),
        tests("pytorch"),
        tests("transformers"),
        *compiled[3:],
        *(versus(model, precision, "ddp") for precision in precisions for model in MODELS),
        Row("sanitizer", Checks.sanitizer),
        *(
            verify(model, "fp32", devices, strategy, f"plans/{model}/{strategy}")
            for strategy in STRATEGIES
            for devices in (FOUR_WORKERS, ALL_GPUS)
            for model in MODELS
        ),
        *(with_input(model, first) for model in MODELS),
    ]


def choose(rows: list[Row], beginnings: Sequence[str]) -> list[Row]:
    """Raises ValueError if one of the beginnings fits no row."""
    for beginning in beginnings:
        if not any(row.is_under(beginning) for row in rows):
            part = beginning.split("/")[0]
            choices = [row.name for row in rows if row.is_under(part)] or [row.name.split("/")[0] for row in rows]
            raise ValueError(f"there is no part or row '{beginning}'; choose from {', '.join(dict.fromkeys(choices))}")
    return [row for row in rows if any(map(row.is_under, beginnings))]
