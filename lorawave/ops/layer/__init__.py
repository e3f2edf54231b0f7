"""A transformer layer's halves, which `patch` runs. These names may change between releases."""

from lorawave.ops.layer.attention import attention_half, project_output
from lorawave.ops.layer.decoding import decoding_half
from lorawave.ops.layer.heads import project_heads
from lorawave.ops.layer.mlp import mlp_half
from lorawave.ops.layer.norms import normalize
from lorawave.ops.layer.records import Dropout, Heads, Hidden, Kept, Linear, Norm, Output, Several

__all__ = [
    "Dropout",
    "Heads",
    "Hidden",
    "Kept",
    "Linear",
    "Norm",
    "Output",
    "Several",
    "attention_half",
    "decoding_half",
    "mlp_half",
    "normalize",
    "project_heads",
    "project_output",
]
