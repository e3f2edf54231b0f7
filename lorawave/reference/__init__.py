"""A plain torch twin of each operator, with the same signature. They also take float64."""

from lorawave.reference.attend import attention
from lorawave.reference.dropout import dropout_mask
from lorawave.reference.experts import routed_experts
from lorawave.reference.lora import lora_linear
from lorawave.reference.loss import linear_cross_entropy
from lorawave.reference.projections import fused_output_projection_residual, fused_qkv_projection
from lorawave.reference.quantize import asymmetric_quantize_lora, symmetric_quantize_lora

__all__ = [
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
