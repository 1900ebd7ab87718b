"""Finds a model's layers that are, or are to be, quantised."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from soybean._blocks import experts
from soybean._live import plainly
from soybean._native import InputError
from soybean._stored import Nf4

HEADS = {"head", "lm_head", "classifier", "score"}
ADVICE = "Load it in 16 bits and pass quantize='nf4', or load it with bitsandbytes and bnb_4bit_quant_type='nf4'."


def _is_of_bitsandbytes(module: torch.nn.Module, kind: str) -> bool:
    return isinstance(module, getattr(sys.modules.get("bitsandbytes.nn"), kind, ()))


def is_packed(module: Any) -> bool:
    return _is_of_bitsandbytes(module, "Linear4bit")


def _unknown_kind(module: Any) -> str | None:
    if is_packed(module):
        return None if module.weight.quant_type == "nf4" else f"bitsandbytes' {module.weight.quant_type.upper()}"
    if _is_of_bitsandbytes(module, "Linear8bitLt"):
        return "bitsandbytes' 8-bit form"
    config = vars(module).get("hf_quantizer") and module.hf_quantizer.quantization_config
    if config is not None and config.quant_method != "bitsandbytes" and not getattr(config, "dequantize", False):
        return str(getattr(config.quant_method, "value", config.quant_method))
    libraries = (type(x).__module__.partition(".")[0] for x in module._parameters.values())
    return next((name for name in libraries if name in ("torchao", "optimum")), None)


def require_known(model: torch.nn.Module) -> None:
    for path, module in model.named_modules():
        if (kind := _unknown_kind(module)) is not None:
            raise InputError(f"{path or 'the model'} is quantised with {kind}, and SoyBean has only NF4. {ADVICE}")
        if is_packed(module) and module.weight.quant_state is None:
            raise InputError(f"bitsandbytes has not quantised {path} yet; call model.to(device) first")


def packed_form(weight: Any) -> Nf4:
    outputs, inputs = weight.quant_state.shape
    return Nf4(outputs, inputs, packed_run=weight.quant_state.blocksize)


def _is_conv1d(module: torch.nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ()))


def quantisable(model: torch.nn.Module) -> dict[int, Nf4]:
    """By id, the weights of its linear layers and experts, but for the head's, a table's and an adapter's."""
    layers = [
        module
        for path, module in model.named_modules()
        if (isinstance(module, torch.nn.Linear) or _is_conv1d(module)) and "lora_" not in path
    ]
    # The last is the head, unless it is in one of a list of blocks.
    blocks = {layer for each in model.modules() if isinstance(each, torch.nn.ModuleList) for layer in each.modules()}
    heads = [
        module for path, module in model.named_modules() if path.rpartition(".")[2] in HEADS and module not in blocks
    ]
    kept = heads or [layer for layer in layers[-1:] if layer not in blocks]
    kept += [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    kept += [
        module.get_output_embeddings() for module in model.modules() if hasattr(type(module), "get_output_embeddings")
    ]
    left_out = {id(x) for module in kept if module is not None for x in module.parameters()}
    forms = {}
    for layer in layers:
        x = layer._parameters.get("weight")
        if x is None or id(x) in left_out or is_packed(layer) or torch.nn.parameter.is_lazy(x) or not x.numel():
            continue
        forms[id(x)] = Nf4(x.shape[1], x.shape[0], is_transposed=True) if _is_conv1d(layer) else Nf4(*x.shape)
    for module in filter(experts.is_experts, model.modules()):
        stacks = [x for x in experts.weights_of(module) if x is not None and x.ndim == 3]
        forms |= {id(x): Nf4(x.shape[0] * x.shape[1], x.shape[2], stack=x.shape[0]) for x in stacks}
    return forms


def keep_weight(layer: Any, known: Any) -> None:
    """Puts back a layer's weight if that has only been wrapped anew, as peft's DoRA does at each call."""
    with plainly():
        own = layer.weight
        if own is not known and own.quant_state is known.quant_state and own.data_ptr() == known.data_ptr():
            layer._parameters["weight"] = known


def _restore_order(layer: Any) -> None:
    """On some CPUs, generating text leaves a layer's codes and scales in another order. Saving it puts back the codes,
    but without double quantisation not the scales."""
    state = layer.weight.quant_state
    if getattr(state, "packing_format_for_cpu", False) or state.absmax.ndim == 2:
        with plainly():
            layer.state_dict()
            state.absmax = state.absmax.T.flatten().float() if state.absmax.ndim == 2 else state.absmax


@contextlib.contextmanager
def as_plain_layers(
    layers: Mapping[Any, Any], matrix_of: Callable[[torch.Tensor], torch.Tensor | None]
) -> Iterator[None]:
    """Makes each of bitsandbytes' layers a plain linear one, on any matrix that `matrix_of` gives for its weight."""

    def forward(layer: Any, own: Any, x: torch.Tensor) -> torch.Tensor:
        keep_weight(layer, layers[layer])
        _restore_order(layer)
        matrix = matrix_of(layer.weight)
        return own(x) if matrix is None else torch.nn.functional.linear(x, matrix, layer.bias)

    with contextlib.ExitStack() as undo:
        for layer in layers:
            undo.callback(keep_weight, layer, layers[layer])
            attributes = vars(layer)
            # Accelerate's hooks call the method under this name.
            key = "_old_forward" if "_old_forward" in attributes else "forward"
            own = getattr(layer, key)
            if getattr(own, "__func__", None) is sys.modules["bitsandbytes.nn"].Linear4bit.forward:
                undo.callback(*((attributes.__setitem__, key, own) if key in attributes else (attributes.pop, key)))
                attributes[key] = functools.partial(forward, layer, own)
        yield
