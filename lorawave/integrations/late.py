"""Patches the adapters that PEFT adds to a model that is patched already, as a trainer may."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from lorawave.integrations.report import SITE, Candidate, Site

_PLACE = "_lorawave_place"


class _Place(NamedTuple):
    """Kept on each module that has children. The patch's reports read `sites`."""

    prefix: str
    site_of: Callable[[Candidate], Site]
    sites: dict[str, Site]


def watch(model: nn.Module, site_of: Callable[[Candidate], Site]) -> dict[str, Site]:
    """Gives the sites of later adapters, which fill in as these are added."""
    sites: dict[str, Site] = {}
    for name, module in model.named_modules():
        if module._modules:
            vars(module)[_PLACE] = _Place(name and f"{name}.", site_of, sites)
    return sites


def restore(module: nn.Module) -> None:
    vars(module).pop(_PLACE, None)


def _adopt(parent: nn.Module, name: str, child: Any) -> None:
    if (place := vars(parent).get(_PLACE)) is None or sys.modules.get("peft") is None:
        return
    from lorawave.integrations import peft_lora

    if child is parent._modules.get(name):
        return
    place.sites.pop(name := place.prefix + name, None)
    if (found := peft_lora.candidate(name, child)) is not None and SITE not in vars(child):
        place.sites[name] = site = place.site_of(found)
        if found.install is not None:
            found.install()
            vars(child)[SITE] = site


register_module_module_registration_hook(_adopt)
