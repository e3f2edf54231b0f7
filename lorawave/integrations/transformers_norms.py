"""The norm after a stack of whole layers, on `ops.layer.normalize`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lorawave.integrations import layer_probe, subclasses
from lorawave.integrations.families import Family, family_of
from lorawave.integrations.hooks import nncf_obstacle
from lorawave.integrations.placement import is_replaced
from lorawave.integrations.report import NORM, SITE, Candidate, Site
from lorawave.integrations.weights import weight_obstacle
from lorawave.ops import layer as operators

_FAMILY = "_lorawave_family"


def candidates(model: nn.Module) -> Iterator[Candidate]:
    for prefix, stack in model.named_modules():
        held: Any = stack._modules if isinstance(stack, PreTrainedModel) else {}
        for layers, name in (("layers", "norm"), ("block", "final_layer_norm")):
            if not isinstance(held.get(layers), nn.ModuleList) or held.get(name) is None:
                continue
            if (family := next(map(family_of, held[layers]), None)) is None:
                continue
            norm, name = held[name], f"{prefix}.{name}".removeprefix(".")
            if is_replaced(norm):
                yield Candidate(name, norm, NORM, "its forward was replaced")
            elif reason := layer_probe.norm_obstacle(norm, family):
                yield Candidate(name, norm, NORM, reason)
            else:
                yield Candidate(name, norm, NORM, None, partial(_install, norm, family))


def _install(norm: nn.Module, family: Family) -> None:
    subclasses.install(norm, _forward_of)
    vars(norm)[_FAMILY] = family


def restore(module: nn.Module) -> None:
    if vars(module).pop(_FAMILY, None):
        subclasses.restore(module)


def guesses(norms: list[Any], x: Tensor, learns: bool) -> Iterator[Any]:
    for norm in norms:
        given = x.detach().requires_grad_(learns)
        yield (NORM, norm.weight.requires_grad), partial(_normalize, norm, given)


def _forward_of(own: Any) -> Any:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        site = self.__dict__.get(SITE)
        if site is not None and len(args) == 1 and not torch.compiler.is_compiling():
            x = args[0]
            if reason := _obstacle(self, own, site, x):
                site.decline(reason)
            elif (y := site.attempt((NORM, x.device), partial(_normalize, self, x))) is not None:
                return y
        return own.forward(self, *args, **kwargs)

    return forward


def _obstacle(norm: Any, own: Any, site: Site, x: Tensor) -> str | None:
    if (reason := site.verdicts.get(key := (site.name, own.forward), "")) == "":
        reason = site.verdicts[key] = layer_probe.norm_obstacle(norm, norm.__dict__[_FAMILY])
    if not reason and (weight := norm.weight).dtype != x.dtype:  # Then families differ in theirs.
        return "its weight and its input differ in dtype"
    return reason or weight_obstacle([weight], False) or nncf_obstacle()


def _normalize(norm: Any, x: Tensor) -> Tensor:
    family = norm.__dict__[_FAMILY]
    eps = getattr(norm, family.eps)
    return operators.normalize(x, operators.Norm(norm.weight, None, eps, family.offset))
