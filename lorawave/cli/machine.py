"""Where a command's kernels run."""

from __future__ import annotations

import torch

from lorawave.runtime.launch import target_of


def native_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def native_target() -> str:
    return target_of(native_device())
