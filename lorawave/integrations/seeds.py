"""Dropout's seeds for a stack of layers, drawn all at once.

They travel among the layers' arguments, so that any kind of checkpoint finds them again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lorawave.ops.dropout import seed_tensor, seed_tensors

KEYWORD = "lorawave_seeds"


class Step:
    """The first layer draws them, so a model without dropout leaves the generator alone."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self.places = {id(layer): n for n, layer in enumerate(layers)}
        self.seeds: Sequence[Tensor] = ()


def of_layer(step: Step | None, layer: Any, device: torch.device) -> Tensor:
    if step is not None:
        if (place := step.places[id(layer)]) == 0:
            step.seeds = seed_tensors(len(step.places), device)
        if step.seeds:
            return step.seeds[place].to(device)
    return seed_tensor(None, device)
