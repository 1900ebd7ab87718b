"""Chooses a batch, by PyTorch alone, on which rounding cannot decide anything.

Where a ReLU's input is zero but for rounding, two right runs may go different ways, and all earlier gradients then
differ by a percent. In ResNet-18 that befalls every second batch, and PyTorch's float32 against its float64 too.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

CORNERS = {nn.ReLU: [0], nn.Hardswish: [-3, 3], nn.Hardsigmoid: [-3, 3]}
SHIFTS = torch.linspace(-0.02, 0.02, 17)


def closest_tie(model, loss, batch):
    """Between the two largest elements of any window of a max-pool."""
    model, gaps = copy.deepcopy(model), []

    def measure(pool, given):
        windows = F.unfold(given[0].flatten(0, 1)[:, None], pool.kernel_size, 1, pool.padding, pool.stride)
        first, second = windows.topk(2, 1).values.unbind(1)
        gaps.append((first - second)[second > 0].min())

    for pool in model.modules():
        if isinstance(pool, nn.MaxPool2d):
            pool.register_forward_pre_hook(measure)
    loss(model, *batch)
    return min(gaps)


def move_biases(model, loss, batch):
    """Shifts the bias before each activation, so that its corners lie in the widest gap among each channel's values."""
    moved, biases = copy.deepcopy(model), []

    def shift(activation, given):
        channels = given[0].transpose(0, 1).flatten(1)
        distances = [(channels + SHIFTS[:, None, None] - at).abs().amin(2) for at in CORNERS[type(activation)]]
        best = SHIFTS[torch.stack(distances).amin(0).argmax(0)]
        biases[-1] += best
        return (given[0].transpose(1, -1) + best).transpose(1, -1)

    for module, own in zip(moved.modules(), model.modules(), strict=True):
        if type(module) in CORNERS:
            module.register_forward_pre_hook(shift)
        elif getattr(own, "bias", None) is not None:
            module.register_forward_hook(lambda *given, bias=own.bias: biases.append(bias))
    loss(moved, *batch)


@torch.no_grad()
def batch_clear_of_corners(model, loss, make_batch):
    """It may change the model's biases a little."""
    kinds = set(map(type, model.modules()))
    if nn.MaxPool2d in kinds:
        batch = max((make_batch() for _ in range(8)), key=lambda batch: closest_tie(model, loss, batch))
    else:
        batch = make_batch()
    if not kinds.isdisjoint(CORNERS):
        move_biases(model, loss, batch)
    return batch
