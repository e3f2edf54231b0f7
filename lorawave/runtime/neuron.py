"""What AWS's Neuron devices are, and how they are set up, by the rules of AWS's documentation."""

from __future__ import annotations

import os
import re

from lorawave.dsl.errors import TargetError

CORES_VARIABLE = "NEURON_LOGICAL_NC_CONFIG"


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
