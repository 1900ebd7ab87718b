"""Builds the PyTorch network and optimizer that a SoyBean model file describes."""

from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import nn

# A layer's keys are its PyTorch module's arguments, apart from these.
ARGUMENT_NAMES = {"kernel": "kernel_size", "ceil": "ceil_mode"}
NOT_ARGUMENTS = ("name", "type", "from", "split", "init", "out", "tie")
# These give a new tensor and do not read it going backwards, so a ReLU that is its only reader may overwrite it.
OVERWRITABLE = ("conv", "linear", "batch_norm", "add")


class Function(nn.Module):  # type: ignore[misc]
    def __init__(self, function: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.forward = function


class Branches(nn.Module):  # type: ignore[misc]
    """Runs `layers` in order. `sources` lists what each reads: 0 is the input, and i the output of the i-th layer."""

    def __init__(self, layers: list[nn.Module], sources: list[list[int]]) -> None:
        super().__init__()
        self.layers, self.sources = nn.ModuleList(layers), sources
        self.last_reader = {source: number for number, reads in enumerate(sources, 1) for source in reads}

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        values = {0: x}
        for number, (layer, reads) in enumerate(zip(self.layers, self.sources, strict=True), 1):
            values[number] = layer(*(values[source] for source in reads))
            # Freed as early as in a hand-written network, so that peak memory compares fairly.
            values = {source: value for source, value in values.items() if self.last_reader.get(source) != number}
        return values[len(self.layers)]


class Model:
    """`layers` holds the modules by name, and `network` runs them: an nn.Sequential if they form a chain."""

    label_shape: tuple[int, ...] = ()

    def __init__(self, path: Path) -> None:
        self.file: dict[str, Any] = yaml.safe_load(path.read_text())
        entries = self.file["layers"]
        names = [str(entry.get("name", position)) for position, entry in enumerate(entries)]
        sources = find_sources(entries, names)
        readers = Counter(source for reads in sources for source in reads)
        spare = {i for i, entry in enumerate(entries, 1) if entry["type"] in OVERWRITABLE and readers[i] == 1}

        self.layers: dict[str, nn.Module] = {}
        values = [torch.zeros(1, *self.file["input"])]
        for name, entry, reads in zip(names, entries, sources, strict=True):
            module = make_module(entry, values[reads[0]].shape, inplace=reads[0] in spare)
            if "tie" in entry:
                module.weight = self.layers[str(entry["tie"])].weight
            self.layers[name] = module
            with torch.no_grad():  # in evaluation mode, which leaves running statistics alone
                values.append(module.eval()(*(values[source] for source in reads)))
        self.classes: int = values[-1].shape[1]

        modules = list(self.layers.values())
        is_chain = all(reads == [position] for position, reads in enumerate(sources))
        self.network = (nn.Sequential(*modules) if is_chain else Branches(modules, sources)).train()
        self.parameters: dict[str, nn.Parameter] = {
            name: tensor for name, tensor in self.state_dict().items() if isinstance(tensor, nn.Parameter)
        }

    def draw_samples(self, batch: int) -> torch.Tensor:
        return torch.randn(batch, *self.file["input"])

    def loss(self, network: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """`network` is this model's, perhaps compiled or wrapped."""
        return nn.functional.cross_entropy(network(x), y)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The parameters and running statistics themselves, under the names SoyBean gives them."""
        return {
            f"{name}.{key}": tensor
            for name, module in self.layers.items()
            for key, tensor in module.state_dict(keep_vars=True).items()
        }

    def load_state_dict(self, tensors: dict[str, torch.Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.detach().copy_(tensors[name])

    def make_optimizer(self, fused: bool = False, tensors: Iterable[torch.Tensor] = ()) -> torch.optim.Optimizer:
        """Updates `tensors`, or else the network's parameters."""
        settings = dict(self.file["train"]["optimizer"])
        kinds = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
        optimizer = kinds[settings.pop("type")]
        return optimizer(tensors or self.network.parameters(), fused=fused, **settings)


def find_sources(entries: list[dict[str, Any]], names: list[str]) -> list[list[int]]:
    numbers = {name: number for number, name in enumerate(["input", *names])}
    reads = [entry.get("from", before) for entry, before in zip(entries, ["input", *names], strict=False)]
    return [[numbers[str(name)] for name in (read if isinstance(read, list) else [read])] for read in reads]


def make_pad(padding: int | list[int], value: float = 0) -> nn.Module:
    sides = [padding] if isinstance(padding, int) else padding
    top, left, bottom, right = sides * (4 // len(sides))
    return nn.ConstantPad2d((left, right, top, bottom), value)


def make_module(layer: dict[str, Any], shape: torch.Size, inplace: bool) -> nn.Module:
    """`shape` is that of the layer's first input, with the batch."""
    arguments = {ARGUMENT_NAMES.get(k, k): v for k, v in layer.items() if k not in NOT_ARGUMENTS}
    match layer["type"]:
        case "conv":
            return nn.Conv2d(shape[1], layer["out"], **arguments)
        case "linear":
            return nn.Linear(shape[1], layer["out"], **arguments)
        case "batch_norm":
            return (nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d)(shape[1], **arguments)
        case "max_pool":
            return nn.MaxPool2d(**arguments)
        case "avg_pool":
            return nn.AvgPool2d(**arguments)
        case "adaptive_avg_pool":
            return nn.AdaptiveAvgPool2d(layer["size"])
        case "global_avg_pool":
            return nn.AdaptiveAvgPool2d(1)
        case "lrn":
            return nn.LocalResponseNorm(**arguments)
        case "dropout":
            return nn.Dropout(**arguments)
        case "relu":
            return nn.ReLU(inplace=inplace, **arguments)
        case "sigmoid":
            return nn.Sigmoid(**arguments)
        case "tanh":
            return nn.Tanh(**arguments)
        case "clip":
            return Function(lambda x: x.clamp(**arguments))
        case "flatten":
            return nn.Flatten(**arguments)
        case "pad":
            return make_pad(**arguments)
        case "transpose":
            return Function(lambda x: x.permute(0, *(dimension + 1 for dimension in layer["order"])))
        case "add":
            return Function(lambda first, *others: sum(others, first))
        case "multiply":
            return Function(torch.mul)
        case "concat":
            return Function(lambda *parts: torch.cat(parts, dim=1))
        case other:
            raise ValueError(f"no PyTorch module is known for layer type '{other}'; add it to {__file__}")
