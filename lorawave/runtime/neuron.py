"""What AWS's Neuron devices are, and how they are set up, by the rules of AWS's documentation."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from lorawave.codegen import targets
from lorawave.dsl.errors import TargetError

NATIVE, LAZY = "neuron", "xla"  # The types of torch's devices. Lazy tensors have no true strides.
DRIVER = Path("/sys/devices/virtual/neuron_device")
CORES_VARIABLE, TARGET_VARIABLE = "NEURON_LOGICAL_NC_CONFIG", "NEURON_PLATFORM_TARGET_OVERRIDE"

_GENERATIONS = {"gen2": "trn1", "gen3": "trn2", "gen4": "trn3"}


def holds(tensor: torch.Tensor) -> bool:
    return tensor.device.type in (NATIVE, LAZY)


def target(device: torch.device) -> str:
    """NKI's own variable decides, and else what the driver says of the first device."""
    if device.type == LAZY:
        from torch_xla import runtime  # type: ignore[import-not-found]

        if (kind := runtime.device_type()) != "NEURON":
            raise TargetError(f"Of torch-xla's devices, lorawave runs on Neuron, not on {kind}.")
    files = sorted(DRIVER.glob("neuron*/info/architecture/instance_type"))[:1]
    said = os.environ.get(TARGET_VARIABLE) or "".join(file.read_text() for file in files)
    if not (found := re.match(r"[a-z]+\d", said.strip().lower())):
        raise TargetError(
            f"Cannot tell which Neuron device this is. Set {TARGET_VARIABLE}, as to trn2."
        )
    if (name := _GENERATIONS.get(found[0], found[0])) not in targets.NEURON:
        raise TargetError(
            f"This Neuron device is {name}, but lorawave needs {' or '.join(targets.NEURON)}."
        )
    return name


def on_all_cores(kernel: Any) -> Callable[..., Any]:
    """Without its variable, NKI would build for one core, and AWS's compiler for two."""
    count = cores()
    return kernel if os.environ.get(CORES_VARIABLE) else kernel[count]


def cores() -> int:
    """The cores of a logical NeuronCore. A kernel must have as many as AWS's compiler is given."""
    flags = os.environ.get("NEURON_CC_FLAGS", "")
    flagged = re.findall(r"(?:--lnc|--logical-nc-config)[= ]+(\S+)", flags)[-1:]
    given = {*flagged, os.environ.get(CORES_VARIABLE, "")} - {""} or {"2"}
    if given not in ({"1"}, {"2"}):
        raise TargetError(
            f"A logical NeuronCore has 1 core or 2, but {CORES_VARIABLE} and NEURON_CC_FLAGS ask "
            f"for {' and '.join(sorted(given))}."
        )
    return int(*given)
