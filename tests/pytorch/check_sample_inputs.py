"""Runs PyTorch's own sample inputs for its differentiable ops through a step on two workers, against PyTorch's step.

Usage: python check_sample_inputs.py [--samples N] [--part I/N] [NAME]...

It needs the wheel and expecttest, which torch.testing._internal imports. It fails if any op is wrong.
"""

import argparse
import copy
import sys
import warnings
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

import soybean
from soybean._record import dispatch

TIERS = ("SoyBean's own", "decomposed", "PyTorch's kernel")
# They draw masks, which differ from PyTorch's, or leave memory as they find it.
NOT_COMPARABLE = ("dropout", "rrelu", "empty")


class Sample(torch.nn.Module):
    """Each tensor that wants a gradient is a parameter plus a batch of zeros, whose samples are its first dimension."""

    def __init__(self, op, sample):
        super().__init__()
        self.op = op
        self.leaves, self.tree = _pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        self.places = [i for i, x in enumerate(self.leaves) if isinstance(x, torch.Tensor) and x.requires_grad]
        self.weights = torch.nn.ParameterList(self.leaves[i].detach().clone() for i in self.places)
        for i in self.places:
            self.leaves[i] = None

    def forward(self, zeros):
        leaves = list(self.leaves)
        for i, weight in zip(self.places, self.weights, strict=True):
            has_samples = weight.shape[:1] == zeros.shape
            leaves[i] = weight + (zeros.view(-1, *[1] * (weight.ndim - 1)) if has_samples else 0)
        x, args, kwargs = _pytree.tree_unflatten(leaves, self.tree)
        results = [y for y in _pytree.tree_leaves(self.op(x, *args, **kwargs)) if isinstance(y, torch.Tensor)]
        return [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in results]


def loss(model, zeros):
    results = model(zeros)
    terms = [(y * torch.arange(1.0, y.numel() + 1).sin().view(y.shape)).sum() for y in results if y.requires_grad]
    return sum(terms), dict(enumerate(results))


def agree(a, b):
    size = float(b.double().abs().nan_to_num(0, 0, 0).max()) if b.numel() else 0
    return a.shape == b.shape and torch.allclose(a.double(), b.double(), 0, 1e-3 * size + 1e-5, equal_nan=True)


class RefusingDropout(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert not any(word in op.name() for word in ("bernoulli", "dropout"))
        return op(*args, **(kwargs or {}))


def in_pytorch(twin, zeros):
    """The results and the gradients."""
    value, results = loss(twin, zeros)
    value.backward()
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in twin.parameters()]
    assert all(x.numel() and x.isfinite().all() for x in [value, *gradients])
    assert any(y.numel() for y in results.values() if y.requires_grad)
    return [*results.values(), *gradients]


def is_only_rounding(model, zeros, expected):
    """Whether PyTorch's own float32 differs from its float64 by more than ours may differ from it."""
    try:
        twin = copy.deepcopy(model, {id(model.op): model.op}).double()
        return not all(map(agree, expected, in_pytorch(twin, zeros.double())))
    except Exception:
        return False


def check(op, sample, decomposed):
    """The verdict, and the tier or the fault; None for a sample with dropout, or with no finite gradient."""
    try:
        model = Sample(op, sample)
        zeros = torch.zeros(model.weights[0].shape[:1] or 1)
        with RefusingDropout():
            loss(copy.deepcopy(model, {id(op): op}), zeros)
        expected = in_pytorch(copy.deepcopy(model, {id(op): op}), zeros)
    except Exception:
        return None
    decomposed.clear()
    try:
        optimizer = torch.optim.SGD(model.parameters(), 0, momentum=0.5)
        step = soybean.parallelize(model, optimizer, loss, zeros, devices="cpu:2", threads=1, strategy="data")
        step(zeros)
    except Exception as error:
        return "refused", f"{type(error).__name__}: {error}"
    ours = [optimizer.state[p].get("momentum_buffer", torch.zeros_like(p)) for p in model.parameters()]
    if not all(map(agree, found := [*step.results.values(), *ours], expected)):
        words = f"{sample.summary()} gives {found}, not {expected}"
        return "only rounding" if is_only_rounding(model, zeros, expected) else "wrong", words
    return "right", TIERS[2 if step.plan.pytorch_ops else any(decomposed)]


def noting_decompositions():
    noted, find = [], dispatch.decomposition_of

    def noting(*call):
        noted.append(found := find(*call))
        return found

    dispatch.decomposition_of = noting
    return noted


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*")
    parser.add_argument("--samples", type=int, default=1000, help="the most for each op, spread over all that it has")
    parser.add_argument("--part", default="0/1")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    first, parts = map(int, args.part.split("/"))
    ops = [op for op in op_db if op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")]
    ops = [op for op in ops if not any(word in op.name for word in NOT_COMPARABLE)]
    decomposed, counts, samples = noting_decompositions(), Counter(), Counter()
    for op in [op for op in ops if not args.names or op.name in args.names][first::parts]:
        torch.manual_seed(0)
        given = [sample for sample in op.sample_inputs("cpu", torch.float32, requires_grad=True)]  # noqa: C416
        some = given[:: -(-len(given) // args.samples) or 1]
        found = [verdict for sample in some if (verdict := check(op, sample, decomposed)) is not None]
        samples.update(verdict for verdict, _ in found)
        faults = sorted(each for each in found if each[0] in ("refused", "wrong"))
        tier = max((words for verdict, words in found if verdict == "right"), key=TIERS.index, default=None)
        counts[verdict := faults[-1][0] if faults else tier or "no usable sample"] += 1
        print(f"{op.full_name}: {verdict} {' '.join(faults[-1][1].split())[:2000] if faults else ''}", flush=True)
    print("ops:", dict(counts), "samples:", dict(samples))
    return counts["wrong"] > 0


if __name__ == "__main__":
    sys.exit(main())
