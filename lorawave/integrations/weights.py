"""A module's weights, and whether the operators take them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lorawave.dsl.errors import ArgumentError
from lorawave.integrations.verdicts import reason_of
from lorawave.ops import Experts, PackedWeight
from lorawave.ops.arguments import FLOATS
from lorawave.ops.layer import Linear
from lorawave.ops.packed import NAMES
from lorawave.runtime import private

_PLAIN = ("Parameter", "Tensor", "FakeTensor", "FunctionalTensor")
_PLAIN_AT_REST = (*_PLAIN, "DTensor")  # FSDP gathers a weight before its layer runs.
_FOUR_BIT = tuple(f"bitsandbytes.nn.modules.Linear{x}" for x in ("4bit", "NF4", "FP4"))
PARAMETRIZING = "bitsandbytes.nn.parametrize"
_FLOAT8 = "transformers.integrations.finegrained_fp8.FP8Linear"


def linear_parameters(linear: Any) -> tuple[Any, Any]:
    held = linear._parameters
    if "weight" in held and "bias" in held:
        return held["weight"], held["bias"]
    return linear.weight, linear.bias


def weight_obstacle(weights: Iterable[Tensor], at_rest: bool) -> str | None:
    plain = _PLAIN_AT_REST if at_rest else _PLAIN
    for tensor in weights:
        if type(tensor) is not nn.Parameter and type(tensor).__name__ not in plain:
            return f"a weight is a {type(tensor).__name__}, which may be quantised or sharded"
        if tensor.dtype not in FLOATS:
            return f"a weight has dtype {tensor.dtype}"
    return None


def plain_linear(module: Any, at_rest: bool) -> Linear | str:
    weight, bias = linear_parameters(module)
    return weight_obstacle([weight], at_rest) or Linear(weight, bias)


def arriving(x: Any) -> torch.dtype | None:
    """The dtype in which a product gets `x`."""
    if not isinstance(x, Tensor):
        return None
    if torch.compiler.is_compiling() or private.any_autocast():
        kind = x.device.type
        if not x.is_meta and torch.is_autocast_enabled(kind):
            return torch.get_autocast_dtype(kind)
    return x.dtype


def kind_of(module: Any) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def _quant_state(module: Any, weight: Any) -> Any:
    """FSDP drops the weight's own state."""
    return getattr(weight, "quant_state", None) or module.quant_state


def packed_sources(module: Any) -> list[Any]:
    """The tensors and records that `packed_linear` looks into, beside the module."""
    if (kind := kind_of(module)) == _FLOAT8:
        return [x for x in module._parameters.values() if x is not None]
    if kind not in _FOUR_BIT:
        return []
    state = _quant_state(module, module.weight)
    return [module.weight, state, *([state.state2] if state.nested else [])]


def packed_linear(module: Any, at_rest: bool, dtype: torch.dtype | None) -> Linear | str | None:
    """None unless it is a quantised layer that is known here. `dtype` is from `arriving`.

    A product of 16-bit inputs sums in float32 anyway, so only others follow `compute_dtype`.
    """
    kind, state = kind_of(module), None
    if kind != _FLOAT8 and kind not in _FOUR_BIT:
        return None
    weight, bias = linear_parameters(module)
    if kind != _FLOAT8:
        if (state := _quant_state(module, weight)) is None:
            return "its 4-bit weight is not quantised yet"
        if getattr(state, "packing_format_for_cpu", False):
            return "bitsandbytes has repacked its weight for inference on the CPU"
        dtype = module.compute_dtype or dtype if dtype == torch.float32 else dtype
    elif weight.itemsize > 1:
        return plain_linear(module, at_rest)
    if type(weight).__name__ not in ("Params4bit", *(_PLAIN_AT_REST if at_rest else _PLAIN)):
        return f"a weight is a {type(weight).__name__}, which may be sharded"
    try:
        if state is None:
            codes, packing = PackedWeight.float8(weight, module.weight_scale_inv, module.block_size)
        else:
            codes, packing = PackedWeight.four_bit(weight, state)
    except ArgumentError as error:
        return reason_of(error)
    if state is not None and packing.shape[-1] % 2:
        return "the rows of its 4-bit weight are not whole bytes"
    return Linear(codes, bias, packing=packing._replace(dtype=NAMES.get(dtype, "float32")))


def stored_experts(module: Any, name: str, at_rest: bool) -> Experts | str:
    """One of the experts' layers. bitsandbytes quantises its weight by a parametrization.

    PEFT merges an adapter by another, for the length of a call.
    """
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    if bias is not None and (reason := weight_obstacle([bias], at_rest)):
        return reason
    parametrized = module._modules.get("parametrizations", ())
    steps: Any = parametrized[name] if name in parametrized else ()  # noqa: SIM401
    if len(steps) == 1 and type(steps[0]).__module__ == PARAMETRIZING:
        if module.is_transposed:
            return "its 4-bit weights are stored transposed"
        try:
            codes, packing = PackedWeight.four_bit(steps.original, steps[0].quant_state)
        except ArgumentError as error:
            return reason_of(error)
        dtype = NAMES.get(arriving(codes), packing.dtype)  # Autocast's, if that is on.
        return Experts(codes, bias, packing=packing._replace(dtype=dtype))
    if at_rest and len(steps):
        return "its weights are parametrized, and may be quantised"
    weight = getattr(module, name)
    if reason := weight_obstacle([weight], at_rest):
        return reason
    return Experts(weight.mT if module.is_transposed and not at_rest else weight, bias)
