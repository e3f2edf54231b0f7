"""`patch` and `unpatch`: asks each library's integration what it can fuse, and applies that."""

from __future__ import annotations

import importlib
import sys
import weakref
from functools import partial
from types import ModuleType

from torch import nn

from lorawave.integrations import late
from lorawave.integrations.lookahead import look_ahead
from lorawave.integrations.placement import device_of
from lorawave.integrations.report import APART, LIGHT, SITE, Candidate, PatchError, Report, Site
from lorawave.integrations.verdicts import Verdicts
from lorawave.ops.arguments import invalid

# Each has `candidates(model)` and `restore(module)`.
_INTEGRATIONS = {
    "peft": "peft_lora",
    "transformers": "transformers_models",
    "transformers.modeling_utils": "transformers_loss",
    "nncf.torch": "nncf_quantizers",
}


def patch(model: nn.Module, strict: bool = False) -> Report:
    """Makes this model's layers, attention, adapters, quantisers and loss run our operators.

    Parameters and `state_dict` keys stay as they are. What cannot be fused keeps its own code, and
    the report says why. With `strict` that is a `PatchError` instead: here, leaving the model as it
    was, or in the call that first meets it. A layer that cannot run whole is no error, since its
    modules are still fused, and nor is a loss. Adapters that PEFT adds later are patched too.
    """
    _check(model)
    integrations = _integrations()
    found = [c for integration in integrations.values() for c in integration.candidates(model)]
    if "nncf.torch" in integrations:
        found = integrations["nncf.torch"].guarded(model, found)
    verdicts = Verdicts()
    verdicts.look_ahead = partial(look_ahead, verdicts.modules)
    sites = [_site(candidate, strict, verdicts) for candidate in found]
    if strict and ((report := Report(sites)).unfused or not report.fused):
        raise PatchError(f"The patch is strict, but {report}")
    for n, candidate in enumerate(found):
        if (earlier := vars(candidate.module).pop(SITE, None)) is not None:
            vars(earlier).update(vars(sites[n]), calls=earlier.calls)  # Its report follows on.
            sites[n] = earlier
    unpatch(model)
    for candidate, site in zip(found, sites):
        if candidate.install is not None:
            obstacle = candidate.install()
            site.foreseen = site.foreseen or obstacle
            vars(candidate.module)[SITE] = site
    return Report(sites, late.watch(model, partial(_site, strict=strict, verdicts=verdicts)))


def unpatch(model: nn.Module) -> None:
    """Gives every module its own code back. A model that is not patched stays as it is."""
    _check(model)
    integrations = _integrations()
    for module in model.modules():
        for integration in integrations.values():
            integration.restore(module)
        late.restore(module)
        if (site := vars(module).pop(SITE, None)) is not None:
            site.foreseen = "it was unpatched"


def _site(candidate: Candidate, strict: bool, verdicts: Verdicts) -> Site:
    name, module, kind, obstacle, _ = candidate
    if obstacle is None and (device := device_of(module)) is not None:
        obstacle = verdicts.on(device, kind in LIGHT)
    verdicts.modules.append(weakref.ref(module))
    strict = strict and kind not in APART
    return Site(name or type(module).__name__, kind, strict, verdicts, obstacle)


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
