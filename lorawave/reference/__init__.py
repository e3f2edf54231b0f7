"""A plain torch twin of each operator, with the same signature. They also take float64."""

from lorawave.reference.attend import attention
from lorawave.reference.dropout import dropout_mask
from lorawave.reference.lora import lora_linear

__all__ = ["attention", "dropout_mask", "lora_linear"]
