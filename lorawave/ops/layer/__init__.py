"""A transformer layer's halves, which `patch` runs. These names may change between releases."""

from lorawave.ops.layer.records import Dropout, Heads, Hidden, Linear, Norm, Output

__all__ = ["Dropout", "Heads", "Hidden", "Linear", "Norm", "Output"]
