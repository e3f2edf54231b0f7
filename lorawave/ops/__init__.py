"""Torch operators over the library's kernels. All are differentiable in every float tensor."""

from lorawave.ops.adapter import Lora
from lorawave.ops.attend import attention
from lorawave.ops.bias import Alibi, RelativeBias, T5Bias
from lorawave.ops.dropout import dropout_mask
from lorawave.ops.experts import Gate, routed_experts
from lorawave.ops.grouped import Experts
from lorawave.ops.lora import lora_linear
from lorawave.ops.loss import linear_cross_entropy
from lorawave.ops.output import fused_output_projection_residual
from lorawave.ops.packed import PackedWeight
from lorawave.ops.qkv import fused_qkv_projection
from lorawave.ops.quantize import asymmetric_quantize_lora, symmetric_quantize_lora

__all__ = [
    "Alibi",
    "Experts",
    "Gate",
    "Lora",
    "PackedWeight",
    "RelativeBias",
    "T5Bias",
    "asymmetric_quantize_lora",
    "attention",
    "dropout_mask",
    "fused_output_projection_residual",
    "fused_qkv_projection",
    "linear_cross_entropy",
    "lora_linear",
    "routed_experts",
    "symmetric_quantize_lora",
]
