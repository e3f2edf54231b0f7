"""Torch operators over the library's kernels. All are differentiable in every float tensor."""

from lorawave.ops.attend import attention
from lorawave.ops.bias import Alibi, RelativeBias, T5Bias
from lorawave.ops.dropout import dropout_mask
from lorawave.ops.lora import lora_linear
from lorawave.ops.quantize import asymmetric_quantize_lora, symmetric_quantize_lora

__all__ = [
    "Alibi",
    "RelativeBias",
    "T5Bias",
    "asymmetric_quantize_lora",
    "attention",
    "dropout_mask",
    "lora_linear",
    "symmetric_quantize_lora",
]
