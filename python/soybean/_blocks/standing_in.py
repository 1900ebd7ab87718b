"""Puts our blocks in place of a model's own, for as long as it is being recorded."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from soybean._blocks import experts
from soybean._blocks.functions import FUSED, VERSIONS, Unsuited, Version
from soybean._foreign.watch import on_own_thread
from soybean._live import this_thread
from soybean._record.deferred import tensors_in


@functools.cache
def _agrees(own: Callable[..., Any], version: Version, number: int) -> bool:
    def compare() -> bool:
        generator = torch.Generator().manual_seed(0)
        args, kwargs = version.samples(lambda *shape: torch.randn(shape, generator=generator))[number]
        try:
            ours, theirs = (tensors_in(function(*args, **kwargs)) for function in (version.function, own))
            return all(
                a.shape == b.shape and torch.allclose(a, b, 1e-4, 1e-5) for a, b in zip(ours, theirs, strict=False)
            )
        except Exception:
            return False

    return on_own_thread(compare, torch.device("cpu"))


def _is_recorded(arguments: Any) -> bool:
    return this_thread.recorder is not None and this_thread.recorder.holds_any(arguments)


@functools.cache
def _plain(own: Callable[..., Any]) -> Any:
    """Without the wrappers that choose another package's kernel. The package `kernels` makes a module of it."""
    inner = inspect.getclosurevars(type(own).forward).nonlocals.get("func") if isinstance(own, torch.nn.Module) else own
    return inspect.unwrap(inner) if inspect.isfunction(inner) else None


def _standing_in(name: str, own: Callable[..., Any]) -> Callable[..., Any]:
    plain = _plain(own)

    def call(*args: Any, **kwargs: Any) -> Any:
        if not _is_recorded((args, kwargs)):
            return own(*args, **kwargs)
        if name in FUSED:
            return plain(*args, **kwargs)
        version = VERSIONS[name]
        if all(_agrees(plain, version, number) for number in version.needs(*args, **kwargs)):
            with contextlib.suppress(Unsuited):
                if len(args) <= version.function.__code__.co_argcount:
                    return version.function(*args, **kwargs)
        return own(*args, **kwargs)

    return call


def _forward_of(module: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
    return experts.forward(module, own, *args, **kwargs) if _is_recorded((args, kwargs)) else own(*args, **kwargs)


class Blocks:
    """Those of one model."""

    def __init__(self, model: torch.nn.Module) -> None:
        modules = list(model.modules())
        self.experts = list(filter(experts.is_experts, modules))
        names = {kind.__module__ for own in set(map(type, modules)) for kind in own.__mro__}
        homes = [vars(sys.modules[name]) for name in names if name.startswith("transformers") and name in sys.modules]
        self._functions = [(home, name) for home in homes for name in (*VERSIONS, *FUSED) if name in home]

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:

            def replace(home: dict[str, Any], key: str, value: Any) -> None:
                undo.callback(*((home.__setitem__, key, home[key]) if key in home else (home.pop, key)))
                home[key] = value

            for home, name in self._functions:
                if _plain(home[name]) is not None:
                    replace(home, name, _standing_in(name, home[name]))
            for module in self.experts:
                # Accelerate's hooks call the method under this name.
                key = "_old_forward" if "_old_forward" in vars(module) else "forward"
                own = getattr(module, key)
                code = getattr(getattr(own, "__func__", None), "__code__", None)
                if code is not None and code.co_filename == sys.modules["transformers.integrations.moe"].__file__:
                    replace(vars(module), key, functools.partial(_forward_of, module, own))
            yield
