"""Keeps the ranks of a job in agreement. In a job of one, each call returns at once."""

import json
import math
import pickle
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from soybean import _native, _pages
from soybean._batch import Batch

Shared = TypeVar("Shared")
# Of a tensor that is still as in its file, so many runs of so many bytes are compared.
SAMPLES, SAMPLE_BYTES = 8, 256


def are_several() -> bool:
    return _native.ranks() > 1


def _bytes_of(x: torch.Tensor) -> torch.Tensor:
    return x.detach().cpu().contiguous().reshape(-1).view(torch.uint8)


def digest(value: Any) -> str:
    """Of text, of bytes, or of a tensor's or an array's elements."""
    data = (
        _bytes_of(value).numpy()
        if isinstance(value, torch.Tensor)
        else value.encode()
        if isinstance(value, str)
        else value
    )
    return f"{zlib.crc32(data):08x}"


def _gathered(own: Any, activity: str) -> list[Any]:
    return [json.loads(text) for text in _native.all_gather(json.dumps(own), activity)]


def require_same(what: str, value: object) -> None:
    if are_several():
        _native.require_same(what, str(value))


def differ(values: Sequence[bytes]) -> list[bool]:
    each = _gathered(list(map(digest, values)), "comparing the generators")
    return [len(set(digests)) > 1 for digests in zip(*each, strict=True)]


def leaders(number: int) -> int:
    return int(_native.all_gather(str(number), "agreeing on a number")[0])


def least(number: int) -> int:
    return min(map(int, _native.all_gather(str(number), "agreeing on a number")))


def leaders_object(own: Shared) -> Shared:
    return (
        pickle.loads(bytes.fromhex(_native.all_gather(pickle.dumps(own).hex(), "sharing a result")[0]))
        if are_several()
        else own
    )


def union(names: set[str], activity: str = "comparing the weights") -> set[str]:
    """Ranks that give different activities are told that they make different calls."""
    return {name for each in _gathered(sorted(names), activity) for name in each} if are_several() else names


def _fingerprints(values: Sequence[Any]) -> Iterator[list[float]]:
    """Two processors may round one formula differently, so they are sums, which can be compared loosely."""
    # Each block of a model may take a view of its own of one tensor.
    known: dict[Hashable, list[float]] = {}
    for x in values:
        if not isinstance(x, torch.Tensor):
            yield [x, abs(x)]
            continue
        if (key := (x.data_ptr(), x.shape, x.stride(), x.dtype, x.device)) not in known:
            flat = x.flatten().float().nan_to_num(0, 0, 0).clamp(-1e6, 1e6)
            weights = torch.arange(len(flat), device=flat.device) % 7 - 3.5
            known[key] = torch.stack([flat @ weights, flat.norm()]).tolist()
        yield known[key]


def meet(recording: str, given: Sequence[Any], line: Callable[[], Any] | None) -> None:
    """Before the engine runs a recording, or for a read at a `line` a part of one. Raises InputError on every rank,
    unless all have recorded the same calls on the same values."""
    if not are_several():
        return
    place = f"reads a value at {line()}" if line else "is at the end of its loss"
    others = _gathered(
        {"place": place, "calls": recording, "values": list(_fingerprints(given))}, "comparing the steps"
    )
    for rank, other in enumerate(others):
        if "error" in other:
            raise _native.InputError(f"the loss failed on rank {rank}: {other['error']}")
    first = others[0]
    for rank, other in enumerate(others):
        if other["calls"] != first["calls"]:
            raise _native.InputError(
                f"the ranks' losses differ: rank 0 {first['place']}, and rank {rank} {other['place']}. Every rank "
                "must make the same calls, and read and keep the same tensors; choose by rank only what is printed."
            )
        for (a, size), (b, _) in zip(first["values"], other["values"], strict=True):
            if not math.isclose(a, b, abs_tol=1e-3 * size) and not (math.isnan(a) and math.isnan(b)):
                raise _native.InputError(
                    f"the loss has other numbers on rank {rank} than on rank 0. Give any generator of your own the "
                    "same seed on every rank, and pass what differs between them in the batch."
                )


def report_failure(error: BaseException) -> None:
    """In place of `meet`, so that no other rank waits for this one."""
    if are_several():
        _gathered({"error": f"{type(error).__name__}: {error}"}, "comparing the steps")


def _require_same_batch(what: str, own: str, advice: str) -> None:
    first, *others = _native.all_gather(own, "comparing the batch")
    for rank, other in enumerate(others, 1):
        if other != first:
            raise _native.InputError(
                f"the ranks disagree on {what}: rank 0 has {first}, and rank {rank} has {other}. {advice}"
            )


def whole_batch(own: Batch, is_local: bool) -> Batch:
    """Raises InputError on every rank unless all have the same, or parts of one that can be joined."""
    if not are_several():
        return own
    if not is_local:
        checksums = " ".join(map(digest, own.tensors))
        advice = "Seed the data loaders alike. If each has its own part, as under DDP, pass local_batch=True."
        _require_same_batch("the batch", f"{own.in_words()} with checksums {checksums}", advice)
        return own
    shapes = [(x.dtype, list(x.shape[1:]) if x.ndim else x.item()) for x in own.tensors]
    advice = (
        "Their parts may differ only in the number of samples, so pad the rows of all to one length, or use prepare."
    )
    _require_same_batch("the shapes of a sample", str(shapes), advice)
    counts = _gathered([len(x) if x.ndim else 0 for x in own.tensors], "joining a batch")
    return own.with_tensors(
        [_joined(x, [each[i] for each in counts]) if x.ndim else x for i, x in enumerate(own.tensors)]
    )


def _joined(own: torch.Tensor, rows: list[int]) -> torch.Tensor:
    padded = torch.zeros(len(rows), max(rows), *own.shape[1:], dtype=own.dtype, device="cpu")
    padded[_native.rank(), : len(own)] = own.detach()
    _native.all_gather_bytes(_bytes_of(padded), "joining a batch")
    return torch.cat([part[:count] for part, count in zip(padded, rows, strict=True)])


def _sampled_digest(x: torch.Tensor) -> str:
    data = _bytes_of(x)
    starts = [(len(data) - SAMPLE_BYTES) * i // (SAMPLES - 1) for i in range(SAMPLES)]
    sample = torch.cat([data[start : start + SAMPLE_BYTES] for start in starts])
    _pages.let_go(x)
    return digest(sample)


def adopt_leaders(tensors: Mapping[str, torch.Tensor]) -> None:
    """Gives every rank the values that rank 0 has, as DDP does at its start. Only those that differ travel."""
    if not are_several():
        return
    shapes = json.dumps([(name, list(x.shape), str(x.dtype)) for name, x in tensors.items()])
    require_same("the tensors of the model and the optimizer", f"{len(tensors)} ({digest(shapes)})")
    # What a script has made or changed is in memory already, and may differ in a single row.
    changed = union({name for name, x in tensors.items() if not _pages.is_as_in_file(x)})
    own = (digest(x) if name in changed else _sampled_digest(x) for name, x in tensors.items())
    digests = _native.all_gather(" ".join(own), "comparing the weights")
    for x, *each in zip(tensors.values(), *map(str.split, digests), strict=True):
        if len(set(each)) > 1:
            raw = _bytes_of(x).clone()
            _native.broadcast(raw, "sharing the weights")
            x.detach().copy_(raw.view(x.dtype).view(x.shape))
