"""`patch` and `unpatch`: asks each library's integration what it can fuse, and applies that."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

from torch import nn

from lorawave.integrations.report import SITE, PatchError, Report, Site
from lorawave.ops.arguments import invalid

# Each has `candidates(model)` and `restore(module)`.
_INTEGRATIONS = {
    "peft": "peft_lora",
    "transformers": "transformers_models",
    "nncf.torch": "nncf_quantizers",
}


def patch(model: nn.Module, strict: bool = False) -> Report:
    """Makes this model's LoRA layers, attention and LoRA quantisers run lorawave's operators.

    Parameters and `state_dict` keys stay as they are. What cannot be fused keeps its own code, and
    the report says why. With `strict` that is a `PatchError` instead: here, leaving the model as it
    was, or in the call that first meets it. Call it again after adding layers.
    """
    _check(model)
    integrations = _integrations()
    found = [c for integration in integrations.values() for c in integration.candidates(model)]
    if "nncf.torch" in integrations:
        found = integrations["nncf.torch"].guarded(model, found)
    sites = [
        Site(c.name or type(c.module).__name__, c.kind, strict, [c.obstacle] if c.obstacle else [])
        for c in found
    ]
    report = Report(sites)
    if strict and (report.unfused or not report.fused):
        raise PatchError(f"The patch is strict, but {report}")
    unpatch(model)
    for candidate, site in zip(found, sites):
        if candidate.install is not None:
            candidate.install()
            vars(candidate.module)[SITE] = site
    return report


def unpatch(model: nn.Module) -> None:
    """Gives every module its own code back. A model that is not patched stays as it is."""
    _check(model)
    integrations = _integrations()
    for module in model.modules():
        for integration in integrations.values():
            integration.restore(module)
        vars(module).pop(SITE, None)


def _check(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise invalid("model", f"must be a torch.nn.Module, not {type(model).__name__}")


def _integrations() -> dict[str, ModuleType]:
    """A library that was never imported has no module in the model."""
    return {
        library: importlib.import_module(f"lorawave.integrations.{integration}")
        for library, integration in _INTEGRATIONS.items()
        if sys.modules.get(library) is not None
    }
