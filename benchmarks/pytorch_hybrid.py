"""A hybrid written by hand in PyTorch: DDP for the convolutions, and DTensor for the linear layers after them."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


class Hybrid(nn.Module):  # type: ignore[misc]
    """Maps a rank's samples to their scores, as DDP does, and gives the gradients of the mean loss over all ranks.

    The linear layers pair up as in Megatron-LM: the first splits its outputs and the second its inputs, so nothing is
    sent between them. A pair ends in a reduce-scatter over the batch and the next starts with an all-gather. That
    sends what an all-reduce would, and no rank repeats another's dropout. The layers of `network` are split in place.

    Give the optimizer `updated`: plain tensors, since DTensor has no fused SGD.
    """

    def __init__(self, network: nn.Sequential, batch: int, device: torch.device) -> None:
        super().__init__()
        self.batch = batch
        self.mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
        linears = [position for position, layer in enumerate(network) if isinstance(layer, nn.Linear)]
        if not linears:
            raise ValueError("the hybrid splits linear layers, and this model has none; use DDP")
        self.trunk, self.head = network[: linears[0]], network[linears[0] :]
        if list(self.trunk.parameters()):
            self.trunk = nn.parallel.DistributedDataParallel(self.trunk, gradient_as_bucket_view=True)
        # Activations stay DTensors, which know their whole shape where a size does not divide by the ranks.
        columns = ColwiseParallel(input_layouts=Shard(0), use_local_output=False)
        rows = RowwiseParallel(output_layouts=Shard(0), use_local_output=False)
        for number, position in enumerate(linears):
            parallelize_module(network[position], self.mesh, rows if number % 2 else columns)
        self.updated = [*self.trunk.parameters(), *map(local_part, self.head.parameters())]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # The caller's loss is a mean over this rank's samples, and DDP divides by the ranks. DTensor only sums.
        features = scale_gradient(self.trunk(x).contiguous(), self.mesh.size())
        shape = torch.Size([self.batch, features.shape[1]])
        scores = self.head(DTensor.from_local(features, self.mesh, [Shard(0)], shape=shape, stride=(shape[1], 1)))
        return scale_gradient(scores.redistribute(placements=[Shard(0)]).to_local(), len(x) / self.batch)


def local_part(parameter: DTensor) -> torch.Tensor:
    """A view of this rank's part of the parameter, which takes over its part of each gradient."""
    part = parameter.detach().to_local()

    def hand_over(parameter: DTensor) -> None:
        part.grad = parameter.grad.redistribute(placements=parameter.placements).to_local()
        parameter.grad = None

    parameter.register_post_accumulate_grad_hook(hand_over)
    return part


def scale_gradient(x: torch.Tensor, factor: float) -> torch.Tensor:
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient * factor)
    return x
