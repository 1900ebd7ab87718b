"""torchvision's networks with random weights under which the scores depend on the input and on every layer.

With torchvision's own initial weights, MobileNetV2 scores every class near 0, whatever the input.
"""

import torch
import torchvision
from torch import nn

SPREAD = 2.0  # of the scores


def draw_images(count: int) -> torch.Tensor:
    """Noise, with a colour for each image, since pooling would average noise alone to the same features."""
    return torch.randn(count, 3, 224, 224) + 0.5 * torch.randn(count, 3, 1, 1)


@torch.no_grad()
def draw_network(name: str) -> tuple[nn.Module, torch.Tensor]:
    """The network in evaluation mode, and four images. The same on every call."""
    torch.manual_seed(0)
    network, x = torchvision.models.get_model(name).eval(), draw_images(4)
    weighted = [module for module in network.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    norms = [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]
    for module in weighted:
        nn.init.kaiming_normal_(module.weight)
        if module.bias is not None:
            nn.init.normal_(module.bias, std=0.1)
    for norm in norms:
        nn.init.uniform_(norm.weight, 0.5, 1.5)
        # Around a mean of 0, a deep stack of batch norms and ReLUs amplifies rounding past any useful tolerance.
        nn.init.normal_(norm.bias, mean=1, std=0.2)

    hooks = [norm.register_forward_pre_hook(adopt_statistics) for norm in norms]
    factor = SPREAD / network(x).std()
    for hook in hooks:
        hook.remove()
    for parameter in weighted[-1].parameters():
        parameter.mul_(factor)
    return network, x


def adopt_statistics(norm: nn.BatchNorm2d, inputs: tuple[torch.Tensor]) -> None:
    variance, mean = torch.var_mean(inputs[0], dim=(0, 2, 3))
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance)
