"""GPT-2 on several CPU ranks, in each of the ways that PyTorch offers.

Every rank starts with the same weights and is given the whole batch. Each split takes the step that one process would.
"""

from collections.abc import Sequence
from itertools import combinations_with_replacement, pairwise
from typing import Any

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module
from torch.nn import functional
from torch.nn.utils import get_total_norm

from pytorch_gpt2 import Gpt2
from pytorch_hybrid import local_part

MICROBATCHES_PER_STAGE = 4  # at most; with more, the products get small and the bubble hardly shrinks


class Whole:
    """One process's training, which each split overrides. It takes over `network`; `shape` is the batch's."""

    def __init__(self, network: Gpt2, shape: tuple[int, int]) -> None:
        self.network = network
        self.updated = list(network.parameters())  # what this rank's optimizer gets

    def backward(self, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Gives `updated` the gradients of the batch's mean loss, and returns that loss, or this rank's term of it."""
        loss = self.network(ids, labels)
        loss.backward()
        return loss.detach()

    def gradient_norm(self) -> torch.Tensor:
        return get_total_norm([tensor.grad for tensor in self.updated], foreach=True)


def norm_over_ranks(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Of the gradients of `tensors`, which must hold each element on one rank only."""
    square = get_total_norm([tensor.grad for tensor in tensors], foreach=True).square()
    distributed.all_reduce(square)
    return square.sqrt()


class ByRows(Whole):
    """Each rank takes an equal share of the rows, and `network` averages their gradients."""

    def __init__(self, network: Gpt2, shape: tuple[int, int]) -> None:
        super().__init__(network, shape)
        self.rank, self.ranks = distributed.get_rank(), distributed.get_world_size()
        if shape[0] % self.ranks:
            raise ValueError(f"a batch of {shape[0]} does not divide among {self.ranks} ranks")

    def backward(self, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return super().backward(ids.chunk(self.ranks)[self.rank], labels.chunk(self.ranks)[self.rank]) / self.ranks


class Ddp(ByRows):
    def __init__(self, network: Gpt2, shape: tuple[int, int]) -> None:
        super().__init__(network, shape)
        self.network = nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True, init_sync=False)


class MeanByAllToAll:
    """FSDP's reduce-scatter. Gloo's own is an all-reduce, which sends twice as much."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, op: Any) -> None:
        assert op == distributed.ReduceOp.AVG
        terms = torch.empty_like(input_tensor)
        distributed.all_to_all_single(terms, input_tensor, group=group)
        torch.mean(terms.view(group.size(), -1), dim=0, out=output_tensor)


class Fsdp(ByRows):
    """Weights stay gathered from the forward pass to the backward, which saves a third of the traffic."""

    def __init__(self, network: Gpt2, shape: tuple[int, int]) -> None:
        super().__init__(network, shape)
        mesh = init_device_mesh("cpu", (self.ranks,))
        for module in (*network.blocks(), network):
            fully_shard(module, mesh=mesh, reshard_after_forward=False).set_custom_reduce_scatter(MeanByAllToAll())
        self.updated = list(network.parameters())


class TensorParallel(Whole):
    """Megatron's split: attention by heads, the MLP by its hidden features, and the tied table and loss by vocabulary.

    The ranks must draw the same random numbers, since each repeats the dropout of the activations that all hold.
    """

    def __init__(self, network: Gpt2, shape: tuple[int, int]) -> None:
        self.network = network
        rank, ranks = distributed.get_rank(), distributed.get_world_size()
        self.mesh = init_device_mesh("cpu", (ranks,))
        for block in network.blocks():
            if block.heads % ranks:
                raise ValueError(f"{block.heads} heads do not divide among {ranks} ranks")
            for tensor in block.qkv[1].parameters():  # each rank's share must hold q, k and v of the same heads
                tensor.data = tensor.data.unflatten(0, (3, ranks, -1)).transpose(0, 1).flatten(0, 2)
            styles = {name: ColwiseParallel() for name in ("qkv.1", "mlp.1")}
            styles |= {name: RowwiseParallel() for name in ("projection.0", "mlp.3")}
            parallelize_module(block, self.mesh, styles, src_data_rank=None)
        self.first_word = rank * len(network.words.chunk(ranks)[0])
        network.words = nn.Parameter(distribute_tensor(network.words.data, self.mesh, [Shard(0)], src_data_rank=None))

        # Plain tensors spare the optimizer DTensor's dispatch.
        self.updated, self.counted = [], []
        for parameter in network.parameters():
            is_distributed = isinstance(parameter, DTensor)
            self.updated.append(local_part(parameter) if is_distributed else parameter)
            if rank == 0 or (is_distributed and parameter.placements[0].is_shard()):
                self.counted.append(self.updated[-1])

    def look_up(self, ids: torch.Tensor) -> torch.Tensor:
        """As Megatron does it. DTensor's own embedding would make the whole table's gradient on every rank."""
        words, rows = self.network.words.to_local(), ids - self.first_word
        held = rows.clamp(0, len(words) - 1)
        found = functional.embedding(held, words) * (held == rows).unsqueeze(-1)
        return DTensor.from_local(found, self.mesh, [Partial()]).full_tensor()

    def backward(self, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        hidden = self.network.body(self.look_up(ids) + self.network.places[: ids.shape[1]]).flatten(0, 1)
        scores = functional.linear(DTensor.from_local(hidden, self.mesh, [Replicate()]), self.network.words)
        with loss_parallel():
            loss = functional.cross_entropy(scores, labels.flatten())
            loss.backward()
        return loss.detach().to_local() / self.mesh.size()

    def gradient_norm(self) -> torch.Tensor:
        return norm_over_ranks(self.counted)


def balanced_stages(network: Gpt2, context: int, stages: int) -> list[range]:
    """Each stage's blocks, such that the busiest has the fewest FLOPs. The last also has the head."""
    (vocabulary, width), blocks = network.words.shape, len(network.blocks())
    head = vocabulary / (12 * width + 2 * context)  # in blocks
    choices = (
        [range(*ends) for ends in pairwise((0, *cuts, blocks))]
        for cuts in combinations_with_replacement(range(1, blocks + 1), stages - 1)
    )
    return min(choices, key=lambda parts: sorted([*map(len, parts[:-1]), len(parts[-1]) + head], reverse=True))


class Stage(nn.Module):  # type: ignore[misc]
    """Some blocks, after the embedding in the first stage and before the head in the last. Both hold the table."""

    def __init__(self, network: Gpt2, blocks: range, is_first: bool, is_last: bool) -> None:
        super().__init__()
        self.is_first, self.is_last = is_first, is_last
        self.words: nn.Parameter = network.words if is_first or is_last else None
        self.places = network.places if is_first else None
        # The body has a dropout before the blocks, and a layer norm after them.
        self.body = network.body[0 if is_first else blocks.start + 1 : None if is_last else blocks.stop + 1]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.places is not None:
            x = functional.embedding(x, self.words, sparse=True) + self.places[: x.shape[1]]
        return functional.linear(self.body(x), self.words) if self.is_last else self.body(x)


class Pipeline(Whole):
    """1F1B, with a stage on each rank.

    The tied table's gradient is summed with half the traffic of the usual all-reduce. The last stage sends its dense
    term while the first is still in its backward pass, and the first sends back only the rows that the batch named.
    """

    def __init__(self, network: Gpt2, shape: tuple[int, int]) -> None:
        rank, ranks = distributed.get_rank(), distributed.get_world_size()
        self.last_rank = ranks - 1
        self.stage = Stage(network, balanced_stages(network, shape[1], ranks)[rank], rank == 0, rank == self.last_rank)
        self.updated = list(self.stage.parameters())
        self.counted = [tensor for tensor in self.updated if rank == 0 or tensor is not network.words]
        self.tied = distributed.new_group([0, self.last_rank])
        self.received = torch.empty(network.words.shape if rank == 0 else 0)  # the last stage's term
        parts = max(count for count in range(1, MICROBATCHES_PER_STAGE * ranks + 1) if shape[0] % count == 0)

        def loss(scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            return functional.cross_entropy(scores.flatten(0, 1), labels.flatten()) / parts

        stage = PipelineStage(self.stage, rank, ranks, torch.device("cpu"))
        self.schedule = Schedule1F1B(stage, parts, loss, scale_grads=False)

    def backward(self, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        words, named = self.stage.words, ids.unique()
        losses: list[torch.Tensor] = []
        if self.stage.is_first:
            arrival = distributed.irecv(self.received, self.last_rank, self.tied)
            self.schedule.step(ids, return_outputs=False)
            rows = words.grad.coalesce().values()
            distributed.send(rows, self.last_rank, self.tied)
            arrival.wait()
            words.grad = self.received.index_add_(0, named, rows)
        elif self.stage.is_last:
            self.schedule.step(target=labels, losses=losses, return_outputs=False)
            rows = words.new_empty(len(named), words.shape[1])
            arrival = distributed.irecv(rows, 0, self.tied)
            distributed.send(words.grad, 0, self.tied)
            arrival.wait()
            words.grad.index_add_(0, named, rows)
        else:
            self.schedule.step(return_outputs=False)
        return sum(losses, torch.zeros(())).detach()

    def gradient_norm(self) -> torch.Tensor:
        return norm_over_ranks(self.counted)


SPLITS: dict[str, type[Whole]] = {"ddp": Ddp, "fsdp2": Fsdp, "tp": TensorParallel, "pp": Pipeline}
